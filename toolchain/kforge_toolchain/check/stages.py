"""The stages of a check: which shapes and which data a kernel meets in each."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from kforge_toolchain.backends.base import Backend, Watch
from kforge_toolchain.check import shapes
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.check.rig import POISONS, Rig, WorkspaceTooLarge
from kforge_toolchain.check.settings import choose_setting, fitting_tiling
from kforge_toolchain.check.switches import switches
from kforge_toolchain.errors import MachineError
from kforge_toolchain.jobs import Check, Sized
from kforge_toolchain.outcomes import Checked, Rejected, Unchecked
from kforge_toolchain.task import Signature, Sizes, fit_shape
from kforge_toolchain.task.draw import Data
from kforge_toolchain.task.reference import ReferenceFailed

# Gain and shift. Each is weakened until the task's values stay in their type's range.
_STRESSES = {"large": (64, 0), "small": (1 / 1024, 0), "shifted": (1, 4), "large negative": (64, -6)}
_STRENGTHS = (1, 0.5, 0.25)
_GRID_LIMIT = 65535  # of gridDim.y and gridDim.z
_GPU_ELEMENTS, _CPU_ELEMENTS, _OPERATIONS = 1 << 28, 1 << 22, 20_000
_LOOSE = 0.05
_HUGE_BYTES = 28 << 30
_HUGE_PATIENCE = 8  # times the deadline of a launch
_TALL_SECONDS, _HUGE_SECONDS = 3, 10  # of the kernel's own time, for one tall shape and for all the huge ones


class Checker:
    def __init__(self, backend: Backend, watch: Watch, folder: Path, job: Check) -> None:
        self._backend, self._watch, self._folder, self._job, self._task = backend, watch, folder, job, job.task
        self._rng = random.Random(f"{job.seed} {job.stage}")
        self._budget = shapes.SMALL_WORK if backend.device.is_gpu else shapes.EMULATED_WORK
        self._result, self._rigs = Checked(), 0
        self._unrunnable: Unchecked | None = None
        self._kernel = backend.load(job.task, job.source, watch)

    def run(self) -> Checked:
        """Raises `Rejected` at the first fault."""
        if self._job.only == "workspace":
            return self._workspace()
        stages = {"small": self._small, "timed": self._timed, "audit": self._audit, "timed shapes": self._timed_shapes}
        stages[self._job.only or self._job.stage]()
        if self._kernel.unsupported:
            raise Unchecked(f"the CPU cannot run {', '.join(self._kernel.unsupported)}")
        if self._unrunnable:
            raise self._unrunnable
        if not self._result.launches:
            raise Unchecked("the task allows no shape small enough to run here")
        return self._result

    def _small(self) -> None:
        for sizes in shapes.small_shapes(self._task, self._rng, self._budget):
            self._try_untimed(sizes)
        if ragged := shapes.ragged_shape(self._task, self._rng, self._budget):
            self._try_untimed(ragged, varied=True)
        self._switches()

    def _switches(self) -> None:
        """Only for accesses out of bounds: a CPU can neither finish such shapes nor afford their reference."""
        for sizes in switches(self._task, self._workspace_bytes):
            setting, data = Setting(self._task, self._folder, sizes, self._backend.xp), Data(self._rng.getrandbits(32))
            with self._optional(setting):
                rig = Rig(self._backend, self._watch, setting, [self._kernel], self._placement(setting))
                rig.prepare(setting.draw(data), POISONS[0])
                with rig.running(data.name):
                    rig.graphs[0].begin()
                rig.check_guards(data)

    def _timed(self) -> None:
        self._timed_shapes()
        for sizes in shapes.shortened_shapes(self._task, self._rng, 1000):
            self._try_untimed(sizes)

    def _timed_shapes(self) -> None:
        """A CPU tries stand-ins for those that are too large for it."""
        on_gpu = self._backend.device.is_gpu
        for sizes in self._task.shapes.values() if on_gpu else shapes.stand_ins(self._task):
            setting = choose_setting(self._backend, self._task, self._folder, sizes)
            self._try(setting, varied_cases(setting, self._rng))

    def _workspace(self) -> Sized:
        return Sized(workspace_bytes={name: self._workspace_bytes(sizes) for name, sizes in self._task.shapes.items()})

    def _workspace_bytes(self, sizes: Sizes) -> int:
        with self._watch("in `workspace_bytes`"):
            return Signature(self._task).workspace_size(self._kernel.library, sizes)

    def _audit(self) -> None:
        for sizes in shapes.neighbours(self._task, self._rng):
            self._try_untimed(sizes)
        self._tall()
        self._huge()

    def _tall(self) -> None:
        """Each dimension past the grid's limit: first with one entry a block, and then with 128."""
        for sizes in shapes.tall_shapes(self._task, self._rng, _GRID_LIMIT):
            seconds = self._try_untimed(sizes, slow=True)
            longest = max(sizes, key=sizes.__getitem__)
            taller = fit_shape(self._task, sizes | {longest: 128 * sizes[longest] + 1})
            if not taller or taller[longest] <= sizes[longest]:
                continue
            if 128 * seconds < _TALL_SECONDS:
                self._try_untimed(taller, slow=True)
                continue
            setting = Setting(self._task, self._folder, taller)
            with self._optional(setting):
                Rig(self._backend, self._watch, setting, [self._kernel])  # a grid that is too large fails here
                self._note(f"past {128 * _GRID_LIMIT} in {longest}, only its launch was checked: it would run too long")

    def _huge(self) -> None:
        task, passed, offered, spent = self._task, set[str](), False, 0.0
        for dimension, sizes in shapes.huge_shapes(task, self._rng):
            offered = True
            large = {tensor.name for tensor in task.tensors if tensor.count(sizes) > 2**31}
            if large <= passed or task.nbytes(sizes) > min(_HUGE_BYTES, self._backend.free_bytes() // 2):
                continue
            if spent > _HUGE_SECONDS:
                self._note(f"only {', '.join(sorted(passed))} went past 2^31 elements: more would run too long")
                return
            room = (self._backend.free_bytes() - task.nbytes(sizes)) // 2
            tiling = fitting_tiling(task, self._folder, sizes, dimension, room)
            if tiling and self._affordable(tiling.block(sizes)):
                setting = Setting(task, self._folder, sizes, self._backend.xp, tiling)
                with self._optional(setting):
                    spent += self._try(setting, [Case(setting, Data(self._rng.getrandbits(32)))], slow=True)
                    passed |= large
        if offered and not passed:
            self._note("no tensor past 2^31 elements was tried: the card lacks room, or the reference cannot be split")

    def _try_untimed(self, sizes: Sizes, varied: bool = False, slow: bool = False) -> float:
        """As `_try`, but 0 for a shape that is left out."""
        with self._optional(Setting(self._task, self._folder, sizes)):
            if self._affordable(sizes):
                setting = choose_setting(self._backend, self._task, self._folder, sizes)
                return self._try(
                    setting, varied_cases(setting, self._rng) if varied else self._usual_cases(setting), slow
                )
        return 0

    def _affordable(self, sizes: Sizes) -> bool:
        """A long dimension makes some references loop for minutes, or hold its square. Constraints can force one."""
        cost, timed = (partial(reference_cost, self._task, self._folder), self._task.shapes.values())
        if self._backend.device.is_gpu:
            elements = max(_GPU_ELEMENTS, *(2 * cost(shape).elements for shape in timed))
            operations = max(_OPERATIONS, *(2 * cost(shape).operations for shape in timed))
            fits = cost(sizes).elements <= elements and cost(sizes).operations <= operations
        else:
            fits = cost(sizes).elements <= _CPU_ELEMENTS and shapes.work(sizes) <= 64 * self._budget
        if not fits:
            self._note("some shapes were left out, since the reference would take too long at them")
        return fits

    @contextlib.contextmanager
    def _optional(self, setting: Setting) -> Iterator[None]:
        """A shape that is not timed is left out where the reference or the machine cannot do it."""
        try:
            yield
        except ReferenceFailed as error:
            self._note(f"{setting} was left out, since {error}")
        except (MemoryError, MachineError):
            self._note(f"{setting} was left out for lack of memory")
        except WorkspaceTooLarge:
            if max(setting.sizes.values()) <= _GRID_LIMIT and self._task.nbytes(setting.sizes) < 2**31:
                raise
            self._note(f"{setting} was left out, since the kernel's workspace does not fit")
        except Unchecked as error:
            self._unrunnable = error  # other shapes may still show a fault

    def _try(self, setting: Setting, cases: Iterable[Case], slow: bool = False) -> float:
        """Returns the seconds of a launch. Each case runs twice, with another poison and another order of threads.

        At a `slow` shape it runs once, with a longer deadline.
        """
        self._rigs += 1
        patience, poisons, seconds = _HUGE_PATIENCE if slow else 1, POISONS[:1] if slow else POISONS, 0.0
        rig = Rig(self._backend, self._watch, setting, [self._kernel], self._placement(setting), patience)
        for case in cases:
            approved, repeats = None, True
            for order, poison in enumerate(poisons):
                rig.prepare(case.inputs, poison)
                with rig.running(case.data.name):
                    start = time.monotonic()
                    rig.graphs[0].run(order)
                    seconds = time.monotonic() - start
                rig.check_memory(case)
                approved, same = rig.check_outputs(case, poison, approved)
                repeats = same or order == 0
                self._result += Checked(launches=1, repeats=repeats)
            loose = [name for name, error in case.looseness.items() if error > _LOOSE]
            if loose and case.data.real and case.data.name == "usual":
                self._note(
                    f"rounding alone moves `{loose[0]}` by over {_LOOSE:.0%}, so its check is no tighter than that"
                )
            if self._task.deterministic and not repeats:
                raise Rejected(f"at {setting}: two launches on the same data differ, and the task is `deterministic`")
        return seconds

    def _placement(self, setting: Setting) -> int:
        ends_at_guard = all(size % 4 == 0 for size in setting.sizes.values())
        return 1 if ends_at_guard else self._rigs % 2

    def _usual_cases(self, setting: Setting) -> Iterator[Case]:
        yield Case(setting, Data(self._rng.getrandbits(32)))
        yield from _skewed_cases(setting, self._rng)

    def _note(self, note: str) -> None:
        self._result += Checked(notes=(note,))


def _skewed_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    if not all(tensor.dtype.is_float for tensor in setting.task.inputs):
        yield Case(setting, Data(rng.getrandbits(32), "skewed", skewed=True))


def varied_cases(setting: Setting, rng: random.Random) -> Iterator[Case]:
    """The usual data; each input changed alone; all changed together, in each of the unusual ways."""
    inputs, data = setting.task.inputs, Data(rng.getrandbits(32), real=True)
    case = Case(setting, data, ranged=True)
    escapes = case.escapes
    yield case
    for tensor in inputs:
        name = f"usual (with only `{tensor.name}` changed since the last launch)"
        data = dataclasses.replace(data, name=name, redrawn=(*data.redrawn, tensor.name))
        yield (case := Case(setting, data))
    yield from _skewed_cases(setting, rng)
    for name, (gain, shift) in _STRESSES.items():
        for strength in _STRENGTHS:
            label = f"{name} ((normal {shift * strength:+g}) * {gain**strength:.3g})"
            try:
                case = Case(setting, Data(rng.getrandbits(32), label, gain**strength, shift * strength), ranged=True)
            except ReferenceFailed:
                continue
            if case.escapes <= escapes:
                yield case
                break
