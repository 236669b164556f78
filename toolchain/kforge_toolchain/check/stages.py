"""The stages of a check: which shapes and which data a kernel meets in each."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Sequence
from pathlib import Path

from kforge_toolchain.backends.base import Backend, Watch
from kforge_toolchain.check import shapes, variety
from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.harness import POISONS, Harness
from kforge_toolchain.check.scalars import other_scalars
from kforge_toolchain.check.settings import choose_setting, fitting_tiling
from kforge_toolchain.check.switches import switches
from kforge_toolchain.check.trials import GRID_LIMIT, Trials
from kforge_toolchain.jobs import Check, Sized
from kforge_toolchain.outcomes import UNREACHED, Checked, Rejected, TooLong, Unchecked
from kforge_toolchain.task import Signature, Sizes, fit_shape
from kforge_toolchain.task.draw import Data
from kforge_toolchain.task.fields import describe
from kforge_toolchain.task.reference import ReferenceFailed

_HUGE_BYTES = 28 << 30
_TALL_SECONDS, _HUGE_SECONDS = 3, 10  # of the kernel's own time, for one tall shape and for all the huge ones
# What a CPU may spend on one long shape, its reference included: for a dimension that is timed long, and for another.
_LONG_SECONDS, _SPARE_SECONDS = 4, 1


class Checker:
    def __init__(self, backend: Backend, watch: Watch, folder: Path, job: Check) -> None:
        job = job.model_copy(update={"task": job.source.narrowed(job.task)})
        self._backend, self._watch, self._folder, self._job, self._task = backend, watch, folder, job, job.task
        self._rng = random.Random(f"{job.seed} {job.stage}")
        self._trials = Trials(backend, watch, folder, job, self._rng)

    def run(self) -> Checked:
        """Raises `Rejected` at the first fault."""
        if self._job.only == "workspace":
            return self._workspace()
        if (entry := self._job.source.entry) and entry.fixed:
            self._trials.note(f"the module is made for {describe(entry.fixed)}, so no other value was tried")
        stages = {"small": self._small, "timed": self._timed, "audit": self._audit}
        stages |= {"timed shapes": self._timed_shapes, "shapes": self._named_shapes}
        stages[self._job.only or self._job.stage]()
        if self._trials.kernel.unsupported:
            raise Unchecked(f"the CPU cannot run {', '.join(self._trials.kernel.unsupported)}")
        if self._trials.unrunnable:
            raise self._trials.unrunnable
        if not self._trials.result.launches and (self._job.stage != "audit" or self._backend.device.is_gpu):
            raise Unchecked("the task allows no shape small enough to run here")
        return self._trials.result

    def _small(self) -> None:
        for sizes in shapes.small_shapes(self._task, self._rng, self._trials.budget):
            self._trials.run_untimed(sizes)
        if ragged := shapes.ragged_shape(self._task, self._rng, self._trials.budget):
            with self._trials.optional(Setting(self._task, self._folder, ragged)):
                if self._trials.affordable(ragged):
                    self._try_everything(choose_setting(self._backend, self._task, self._folder, ragged))
        self._switches()
        if not self._backend.device.is_gpu:
            self._note_unreached("sizes past some thousands")

    def _try_everything(self, setting: Setting) -> None:
        """Every kind of data, and other scalars."""
        task, rng = self._task, self._rng
        spoiled = (variety.spoiled_cases(setting, rng, self._floats, value) for value in (math.nan, math.inf))
        self._trials.run(setting, itertools.chain(variety.varied_cases(setting, rng), *spoiled))
        for scalars in other_scalars(setting, rng):
            self._try_scalars(setting, scalars)
        for name in (each for each in task.scalars if each not in (*task.fixed, *self._trials.result.varied)):
            self._trials.note(
                f"`{name}` was only passed at its stated value: the reference fails or is not finite at others"
            )

    def _try_scalars(self, setting: Setting, scalars: dict[str, float]) -> None:
        varied = setting.with_scalars(scalars)
        try:
            with self._trials.optional(varied):
                self._trials.run(varied, variety.scalar_cases(varied, self._rng))
                self._trials.result += Checked(varied=varied.varied)
        except Rejected as fault:
            remedy = "Any scalar may be passed, unless the task writes it as `{value: ..., fixed: true}`"
            raise Rejected(f"{fault}\nIt is right with the task's own scalars. {remedy}") from None

    @property
    def _floats(self) -> list[str]:
        return [tensor.name for tensor in self._task.inputs if tensor.dtype.is_float]

    def _switches(self) -> None:
        """Only for accesses out of bounds: a CPU can neither finish such shapes nor afford their reference."""
        for sizes in switches(self._task, self._workspace_bytes):
            setting, data = Setting(self._task, self._folder, sizes, self._backend.xp), Data(self._rng.getrandbits(32))
            with self._trials.optional(setting):
                harness = Harness(
                    self._backend, self._watch, setting, [self._trials.kernel], self._trials.placement(setting)
                )
                harness.prepare(setting.draw(data), POISONS[0])
                with harness.running(data.name):
                    harness.graphs[0].begin()
                harness.check_guards(data)

    def _timed(self) -> None:
        self._timed_shapes()
        for sizes in shapes.shortened_shapes(self._task, self._rng, 1000):
            self._trials.run_untimed(sizes)

    def _timed_shapes(self) -> None:
        """A CPU tries stand-ins for those that are too large for it."""
        task, rng, on_gpu = self._task, self._rng, self._backend.device.is_gpu
        timed = list(task.shapes.values()) if on_gpu else shapes.stand_ins(task)
        if not on_gpu and self._job.source.entry:  # Triton's interpreter takes milliseconds for each program
            timed = shapes.valid(task, (shapes.shorten(task, sizes, 128) for sizes in timed))
        if not timed:
            return
        # A small shape tells cheaply which scalars will do, and from which inputs a NaN reaches an output.
        small = shapes.ragged_shape(task, rng, shapes.EMULATED_WORK) or timed[0]
        others, carriers = list[dict[str, float]](), list[str]()
        with contextlib.suppress(ReferenceFailed):
            trial = choose_setting(self._backend, task, self._folder, min(small, timed[0], key=task.nbytes))
            others = other_scalars(trial, rng)
            carriers = [each for each in self._floats if any(variety.spoiled_cases(trial, rng, [each], math.nan))]
        for sizes in timed:
            setting = choose_setting(self._backend, task, self._folder, sizes)
            names = carriers[:1] + rng.sample(carriers[1:], min(len(carriers[1:]), 1))
            spoiled = variety.spoiled_cases(setting, rng, names, math.nan)
            # Inputs change alone only to show a cached result. With many of them, that is most of a large check.
            varied = variety.varied_cases(setting, rng, both_ways=False, alone=not self._job.stateless)
            self._trials.run(setting, itertools.chain(varied, spoiled))
            for scalars in others:
                self._try_scalars(setting, scalars)

    def _named_shapes(self) -> None:
        for sizes in self._job.shapes:
            self._trials.run_untimed(sizes)

    def _workspace(self) -> Sized:
        return Sized(workspace_bytes={name: self._workspace_bytes(sizes) for name, sizes in self._task.shapes.items()})

    def _workspace_bytes(self, sizes: Sizes) -> int:
        with self._watch("in `workspace_bytes`"):
            return Signature(self._task).workspace_size(self._trials.kernel.library, sizes)

    def _audit(self) -> None:
        if not self._backend.device.is_gpu:
            self._long()
            return
        for sizes in shapes.neighbours(self._task, self._rng):
            self._trials.run_untimed(sizes)
        self._tall()
        self._huge()

    def _long(self) -> None:
        """A CPU's audit: each dimension as long as is cheap, and the timed shapes that are."""
        task, timed, reached = self._task, list(self._task.shapes.values()), {}
        for name in task.dimensions:
            longest = max(sizes[name] for sizes in timed)
            ladder = shapes.lengthened(task, self._rng, name, max(longest, GRID_LIMIT + 1))
            self._climb(ladder, longest)
            if lengths := [sizes[name] for sizes in ladder if sizes in self._trials.passed]:
                reached[name] = max(lengths)
        for sizes in filter(self._trials.fits, timed):
            self._climb(shapes.leading_up_to(task, sizes), max(sizes.values()))
        short = ", ".join(name for name in task.dimensions if name not in reached)
        limits = [describe(reached), short and f"some thousands in {short}"]
        self._note_unreached(f"sizes past {' and '.join(filter(None, limits))}")

    def _climb(self, ladder: Sequence[Sizes], timed_length: int) -> None:
        """Tries shapes of four times the size in turn, until the next would take too long."""
        spent, most_seconds = 0.0, _LONG_SECONDS if timed_length > GRID_LIMIT else _SPARE_SECONDS
        for sizes in itertools.takewhile(self._trials.fits, ladder):
            start = time.process_time()
            if sizes in self._task.shapes.values():  # here a fault of the reference is the task's, as on a GPU
                setting = Setting(self._task, self._folder, sizes)
                with contextlib.suppress(TooLong):
                    self._trials.run(setting, variety.long_cases(setting, self._rng), slow=True)
            else:
                self._trials.run_untimed(sizes, variety.long_cases, slow=True)
            before, spent = spent, time.process_time() - start
            growth = 16 if before and spent > 10 * before else 4  # work may go with the square of a size
            if sizes not in self._trials.passed or spent * growth > most_seconds:
                return

    def _note_unreached(self, others: str) -> None:
        missed = [
            f"{name} ({describe(sizes)})"
            for name, sizes in self._task.shapes.items()
            if sizes not in self._trials.passed
        ]
        timed = f"the timed shape{'s' * (len(missed) > 1)} {', '.join(missed)}, or " * bool(missed)
        self._trials.note(f"{UNREACHED} {timed}{others}: the kernel and the reference are untried there")

    def _tall(self) -> None:
        """Each dimension past the grid's limit: first with one entry a block, and then with 128."""
        for sizes in shapes.tall_shapes(self._task, self._rng, GRID_LIMIT):
            seconds = self._trials.run_untimed(sizes, variety.long_cases, slow=True)
            longest = max(sizes, key=sizes.__getitem__)
            taller = fit_shape(self._task, sizes | {longest: 128 * sizes[longest] + 1})
            if not taller or taller[longest] <= sizes[longest]:
                continue
            if 128 * seconds < _TALL_SECONDS:
                self._trials.run_untimed(taller, variety.long_cases, slow=True)
                continue
            setting = Setting(self._task, self._folder, taller)
            with self._trials.optional(setting):
                Harness(self._backend, self._watch, setting, [self._trials.kernel])  # too large a grid fails here
                self._trials.note(
                    f"past {128 * GRID_LIMIT} in {longest}, only its launch was checked: it would run too long"
                )

    def _huge(self) -> None:
        task, passed, offered, spent = self._task, set[str](), False, 0.0
        for dimension, sizes in shapes.huge_shapes(task, self._rng):
            offered = True
            large = {tensor.name for tensor in task.tensors if tensor.count(sizes) > 2**31}
            if large <= passed or task.nbytes(sizes) > min(_HUGE_BYTES, self._backend.free_bytes() // 2):
                continue
            if spent > _HUGE_SECONDS:
                self._trials.note(f"only {', '.join(sorted(passed))} went past 2^31 elements: more would run too long")
                return
            room = (self._backend.free_bytes() - task.nbytes(sizes)) // 2
            tiling = fitting_tiling(task, self._folder, sizes, dimension, room)
            if tiling and not tiling.split.passes and self._trials.affordable(tiling.block(sizes)):
                setting = Setting(task, self._folder, sizes, self._backend.xp, tiling)
                with self._trials.optional(setting):
                    spent += self._trials.run(setting, [variety.rising_case(setting, self._rng)], slow=True)
                    passed |= large
        if offered and not passed:
            self._trials.note(
                "no tensor past 2^31 elements was tried: the card lacks room, or the reference cannot be split"
            )
