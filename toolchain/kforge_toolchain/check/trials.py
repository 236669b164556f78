"""Launches one kernel on the shapes and data that a stage chooses, and keeps what came of it."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from kforge_toolchain.backends.base import Backend, Watch
from kforge_toolchain.backends.loading import load_kernel
from kforge_toolchain.check import shapes, variety
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.check.harness import POISONS, Harness, WorkspaceTooLarge
from kforge_toolchain.check.settings import choose_setting
from kforge_toolchain.errors import MachineError
from kforge_toolchain.jobs import Check
from kforge_toolchain.outcomes import HIDES, Checked, Rejected, TooLong, Unchecked
from kforge_toolchain.task import Sizes, Tensor
from kforge_toolchain.task.reference import ReferenceFailed

GRID_LIMIT = 65535  # of gridDim.y and gridDim.z
_GPU_ELEMENTS, _CPU_ELEMENTS, _OPERATIONS = 1 << 28, 5 << 20, 20_000
_LOOSE = 0.05
_HUGE_PATIENCE = 8  # times the deadline of a launch
_EMULATED_BATCH = 2000  # matrices of a batched GEMM that earn one more deadline on a CPU
_EMULATED_ELEMENTS = 1 << 20  # and elements of an intermediate, such as attention's scores

Cases = Callable[[Setting, random.Random], Iterable[Case]]


class Trials:
    """`passed` are the shapes that it has been right at. `unrunnable` is why the back end could not run it at one."""

    def __init__(self, backend: Backend, watch: Watch, folder: Path, job: Check, rng: random.Random) -> None:
        self._backend, self._watch, self._folder, self._job, self._task = backend, watch, folder, job, job.task
        self._rng = rng
        self.budget = shapes.SMALL_WORK if backend.device.is_gpu else shapes.EMULATED_WORK
        self.result, self._harnesses = Checked(), 0
        self.unrunnable: Unchecked | None = None
        self.passed: list[Sizes] = []
        self._hides = False
        self.kernel = load_kernel(backend, job.task, job.source, watch)

    def run_untimed(self, sizes: Sizes, cases: Cases = variety.usual_cases, slow: bool = False) -> float:
        """As `run`, but 0 for a shape that is left out."""
        with self.optional(Setting(self._task, self._folder, sizes)):
            if self.affordable(sizes):
                setting = choose_setting(self._backend, self._task, self._folder, sizes)
                return self.run(setting, cases(setting, self._rng), slow)
        return 0

    def affordable(self, sizes: Sizes) -> bool:
        if not (fits := self.fits(sizes)):
            self.note("some shapes were left out, since the reference would take too long at them")
        return fits

    def fits(self, sizes: Sizes) -> bool:
        """A long dimension makes some references loop for minutes, or hold its square. Constraints can force one."""
        cost, timed = (partial(reference_cost, self._task, self._folder), self._task.shapes.values())
        if self._backend.device.is_gpu:
            elements = max(_GPU_ELEMENTS, *(2 * cost(shape).elements for shape in timed))
            operations = max(_OPERATIONS, *(2 * cost(shape).operations for shape in timed))
            return cost(sizes).elements <= elements and cost(sizes).operations <= operations
        return cost(sizes).elements <= _CPU_ELEMENTS and shapes.work(sizes) <= 64 * self.budget

    @contextlib.contextmanager
    def optional(self, setting: Setting) -> Iterator[None]:
        """A shape that is not timed is left out where the reference or the machine cannot do it."""
        try:
            yield
        except ReferenceFailed as error:
            self.note(f"{setting} was left out, since {error}")
        except (MemoryError, MachineError):
            self.note(f"{setting} was left out for lack of memory")
        except WorkspaceTooLarge:
            if max(setting.sizes.values()) <= GRID_LIMIT and self._task.nbytes(setting.sizes) < 2**31:
                raise
            self.note(f"{setting} was left out, since the kernel's workspace does not fit")
        except TooLong as reason:
            self.note(f"some shapes were left out, since {reason}")
        except Unchecked as error:
            self.unrunnable = error  # other shapes may still show a fault

    def run(self, setting: Setting, cases: Iterable[Case], slow: bool = False) -> float:
        """Returns the seconds of a launch. Each case runs twice, with another poison and another order of threads.

        At a `slow` shape it runs once, with a longer deadline. So does a case with a NaN or an infinity, whose other
        elements are not judged: a kernel may spread it further than the reference does.
        """
        self._harnesses += 1
        patience, poisons, seconds = _HUGE_PATIENCE if slow else 1, POISONS[:1] if slow else POISONS, 0.0
        if not self._backend.device.is_gpu:  # the emulator runs a whole tile for each matrix, however small that is
            cost = reference_cost(self._task, self._folder, setting.sizes)
            patience *= 1 + int(cost.batch // _EMULATED_BATCH + cost.elements // _EMULATED_ELEMENTS)
        harness = Harness(self._backend, self._watch, setting, [self.kernel], self.placement(setting), patience)
        self.result += Checked(notes=harness.graphs[0].notes)
        for case in cases:
            approved, repeats = None, True
            for order, poison in enumerate(POISONS[1:] if case.data.spoiled else poisons):
                harness.prepare(case.inputs, poison)
                with harness.running(case.data.name):
                    start = time.monotonic()
                    harness.graphs[0].run(order)
                    seconds = time.monotonic() - start
                harness.check_memory(case)
                if not case.data.spoiled:
                    approved, same = harness.check_outputs(case, poison, approved)
                    repeats = same or order == 0
                if not self._hides and (tensor := harness.hiding(case)):
                    self._blame_for_hiding(case, tensor)
                self.result += Checked(launches=1, repeats=repeats)
            loose = [name for name, error in case.looseness.items() if error > _LOOSE]
            if loose and case.data.real and case.data.name == "usual":
                self.note(
                    f"rounding alone moves `{loose[0]}` by over {_LOOSE:.0%}, so its check is no tighter than that"
                )
            if self._task.deterministic and not repeats:
                raise Rejected(f"at {setting}: two launches on the same data differ, and the task is `deterministic`")
        self.passed.append(setting.sizes)
        return seconds

    def _blame_for_hiding(self, case: Case, tensor: Tensor) -> None:
        what = "infinite" if case.data.spoiled and math.isinf(case.data.spoiled[1]) else "NaN"
        fault = f"on {case.data.name} data, `{tensor.name}` is finite at every element where the reference is {what}"
        if self._job.strict:
            remedy = "`fmaxf`, `fminf` and `v > 0 ? v : 0` drop a NaN; `v < 0 ? 0 : v` and `max.NaN.f32` keep it"
            raise Rejected(f"{HIDES}: at {case.setting} {fault}. {remedy}")
        self._hides = True
        self.note(f"{HIDES}, so a diverged run would look sound: {fault}")

    def placement(self, setting: Setting) -> int:
        ends_at_guard = all(size % 4 == 0 for size in setting.sizes.values())
        return 1 if ends_at_guard else self._harnesses % 2

    def note(self, note: str) -> None:
        self.result += Checked(notes=(note,))
