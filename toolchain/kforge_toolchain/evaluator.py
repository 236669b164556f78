"""Takes a kernel through the stages, cheapest first, and gives its verdict."""

import re
import secrets
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, Protocol

from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.floor import Floor, floor_of, under_floor
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.jobs import (
    AskWorkspace,
    Build,
    Calibrate,
    Check,
    Inspect,
    Job,
    Result,
    Sanitize,
    Sized,
    Sweep,
    Time,
    Weigh,
)
from kforge_toolchain.outcomes import HIDES, UNREACHED, Built, Checked, Failure, Profile, Stage, Swept, Times, Timings
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task
from kforge_toolchain.threads import side_by_side
from kforge_toolchain.timing import Ratio, earns_lead, speedup

Verdict = Literal["correct", "rejected", "unchecked"]
_How = Literal["screen", "challenge", "audit"]


class Pool(Protocol):
    device: Device

    def run(self, job: Job[Result]) -> Result | Failure: ...


class Report(Frozen):
    """What was found out about one kernel on one device. `stage` is where it failed.

    `rival_times` are those of the kernel that it was timed in turns with. `flag` says why its own cannot be believed.
    With `rival_failed`, `reason` is about the rival. A `partial` kernel is rejected, and yet right at the timed shapes,
    or on a CPU at their stand-ins, on finite data.
    """

    verdict: Verdict
    seed: int
    reason: str | None = None
    stage: Stage | None = None
    built: Built | None = None
    checked: Checked = Checked()
    times: Times | None = None
    rival_times: Times | None = None
    clock_mhz: tuple[int, int] | None = None
    flag: str | None = None
    rival_failed: bool = False
    partial: bool = False

    @property
    def is_workable(self) -> bool:
        """Whether agents may refine it, and need not mend it first."""
        return self.verdict != "rejected" or self.partial

    @property
    def hides_nan(self) -> bool:
        """Whether it is rejected for hiding a NaN or an infinity."""
        return (self.reason or "").startswith(HIDES)

    @property
    def shortfall(self) -> str:
        """What keeps a `partial` kernel from winning."""
        return "hides a NaN" if self.hides_nan else "is right only at the timed shapes"

    @property
    def speedup(self) -> Ratio | None:
        """The speedup over the rival, if both were timed."""
        return speedup(self.times, self.rival_times) if self.times and self.rival_times else None

    @property
    def beats_rival(self) -> bool:
        """Whether it has earned the lead. Without a rival, being correct is enough."""
        is_ahead = not (self.times and self.rival_times) or earns_lead(self.times, self.rival_times)
        return self.verdict == "correct" and not self.flag and is_ahead


class _Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Evaluator:
    """A fault of the machine or of the task is raised, as `MachineError` or `InputError`, and blames no kernel.

    A kernel that hides a NaN is rejected if it is `by_agent` or stands in for a module, and else gets a note.
    Only a caller that generated a kernel itself can know it to be `stateless`: see `Check`.
    """

    def __init__(self, pool: Pool, task: Task) -> None:
        self._pool, self._task = pool, task
        # Not `cached_property`: in Python 3.11 it has one lock for all instances, so runs would wait for each other.
        self._device: Device | None = None
        self._floors: dict[str, Floor] | None = None

    @property
    def device(self) -> Device:
        """With its measured rates, if it is a GPU."""
        if not self._device:
            device = self._pool.device
            self._device = device.model_copy(update={"rates": self._run(Calibrate())}) if device.is_gpu else device
        return self._device

    @property
    def floors(self) -> dict[str, Floor]:
        """The floor at each timed shape. Empty without a GPU."""
        if not (rates := self.device.rates):
            return {}
        if self._floors is None:
            shapes = self._run(Weigh(task=self._task)).shapes
            self._floors = {shape: floor_of(self._task, work, rates) for shape, work in shapes.items()}
        return self._floors

    def refresh(self) -> None:
        """Ends the pool's workers, and with them all that they have read."""
        if refresh := getattr(self._pool, "refresh", None):
            refresh()

    def build_ahead(self, *sources: Source) -> None:
        """Fills the cache, side by side and while the card is measured."""
        with ThreadPoolExecutor() as threads:
            threads.map(self._pool.run, [Build(task=self._task, source=source) for source in sources])
            _ = self.floors

    def build(self, source: Source) -> Report:
        """Only builds the kernel, for a machine that cannot check it."""
        outcome = self._pool.run(Build(task=self._task, source=source))
        if isinstance(outcome, Failure):
            return _failed(_unless_raised(outcome), 0, None)
        return Report(verdict="unchecked", seed=0, built=outcome)

    def challenge(
        self,
        source: Source,
        rival: Source | None = None,
        seed: int | None = None,
        by_agent: bool = False,
        stateless: bool = False,
    ) -> Report:
        """Checks and times a kernel. One that would take the lead from `rival` also meets the sanitizers."""
        return self._evaluate(source, rival, seed, by_agent, "challenge", stateless)

    def screen(
        self, source: Source, rival: Source | None = None, seed: int | None = None, by_agent: bool = False
    ) -> Report:
        """Checks and times a kernel, sanitizers aside."""
        return self._evaluate(source, rival, seed, by_agent, "screen")

    def audit(
        self,
        source: Source,
        rival: Source | None = None,
        seed: int | None = None,
        by_agent: bool = False,
        stateless: bool = False,
    ) -> Report:
        """Every stage, with a seed of its own and the shapes that only the audit tries."""
        return self._evaluate(source, rival, seed, by_agent, "audit", stateless)

    def second_look(self, source: Source, report: Report) -> Report:
        """For a user's own kernel: one that is rejected only for other shapes than the timed ones becomes `partial`.

        So does one that hides a NaN. One that is wrong at a timed shape too gets that as its reason.
        Every other report stays as it is.
        """
        general = not report.hides_nan and self._is_general(report.reason or "")
        if report.verdict != "rejected" or report.stage in ("build", "timing") or general:
            return report
        task, seed, on_gpu = self._task, report.seed, self._pool.device.is_gpu
        try:
            checked = self._run(Check(task=task, source=source, seed=seed, stage="timed", only="timed shapes"))
            if not on_gpu:
                return report.model_copy(update={"partial": True, "checked": checked})
            timings = self._time(source, None, seed)
            times = timings.times[0]
            checked += self._run(Sanitize(task=task, source=source, seed=seed, only_timed=True, times_us=times.medians))
        except _Failed as failed:
            return _failed(failed.failure, seed, report.built) if failed.failure.kind == "rejected" else report
        facts = {"checked": checked + Checked(notes=timings.notes), "times": times, "clock_mhz": timings.clock_mhz}
        return report.model_copy(update={"partial": True, "flag": self._flag(timings), **facts})

    def _is_general(self, fault: str) -> bool:
        """A fault at a timed shape stands, even if it does not come again. So does a data race, at any shape."""
        task = self._task
        timed = (", ".join(f"{name}={sizes[name]}" for name in task.dimensions) for sizes in task.shapes.values())
        return fault.startswith("racecheck") or any(re.search(rf"\bat {sizes}\b", fault) for sizes in timed)

    def time_all(self, sources: Sequence[Source]) -> Timings | Failure:
        """Times kernels that are built, in turns. A failure does not say whose it is."""
        outcome = self._pool.run(Time(task=self._task, sources=tuple(sources), seed=secrets.randbits(32)))
        return _unless_raised(outcome) if isinstance(outcome, Failure) else outcome

    def workspace_bytes(self, source: Source) -> dict[str, int] | None:
        """The workspace at each timed shape, or None if the kernel cannot be asked here."""
        outcome = self._pool.run(AskWorkspace(task=self._task, source=source))
        return outcome.workspace_bytes if isinstance(outcome, Sized) else None

    def sweep(self, source: Source, shape: str, choices: int, alone: bool = False) -> Swept | Failure:
        """Several threads may call it at once: files are built side by side, and timed one at a time."""
        dropped: dict[int, str] = {}
        if isinstance(outcome := self._pool.run(Build(task=self._task, source=source)), Failure):
            return _unless_raised(outcome)
        while True:
            try:
                job = Sweep(
                    task=self._task, source=source, shape=shape, choices=choices, skip=tuple(dropped), alone=alone
                )
                return self._run(job).model_copy(update={"dropped": dropped})
            except _Failed as failed:
                wrong = re.match(r"choice (\d+): (.*)", failed.failure.reason, re.DOTALL)
                if not wrong or int(wrong[1]) in dropped or len(dropped) + 1 == choices:
                    return failed.failure
                dropped[int(wrong[1])] = wrong[2]

    def speedup_over(self, source: Source, rival: Source) -> Ratio | Failure:
        """Its speedup over `rival`, with no check but that of each timed launch. Threads may call it as `sweep`."""
        try:
            self._run(Build(task=self._task, source=source))
            own, other = self._time(source, rival, secrets.randbits(32)).times
            return speedup(own, other)
        except _Failed as failed:
            return failed.failure

    def profile(
        self, source: Source, lines: bool = False, shapes: Collection[str] | None = None, sass: bool = False
    ) -> Profile:
        """Profiles the kernel at the named timed shapes, by default all."""
        if not self._pool.device.is_gpu:
            return Profile(missing="there is no GPU")
        chosen = {name: sizes for name, sizes in self._task.shapes.items() if shapes is None or name in shapes}
        outcome = self._pool.run(
            Inspect(task=self._task.model_copy(update={"shapes": chosen}), source=source, lines=lines, sass=sass)
        )
        return Profile(missing=outcome.reason) if isinstance(outcome, Failure) else outcome

    def _evaluate(
        self, source: Source, rival: Source | None, seed: int | None, by_agent: bool, how: _How, stateless: bool = False
    ) -> Report:
        seed, built, task = secrets.randbits(32) if seed is None else seed, None, self._task
        overlaps = getattr(self._pool, "overlaps", False)

        def check(stage: Literal["small", "timed", "audit"]) -> Checked:
            strict = by_agent or task.stands_in
            return self._run(
                Check(task=task, source=source, seed=seed, stage=stage, strict=strict, stateless=stateless)
            )

        def sanitize(times_us: dict[str, float]) -> Checked:
            return self._run(Sanitize(task=task, source=source, seed=seed, thorough=how == "audit", times_us=times_us))

        def both(first: Callable[[], Checked], second: Callable[[], Checked]) -> Checked:
            return _at_once(first, second) if overlaps else first() + second()

        if how != "screen" and (start_sanitizers := getattr(self._pool, "start_sanitizers", None)):
            start_sanitizers()
        try:
            built = self._run(Build(task=task, source=source))
            if not self._pool.device.is_gpu:
                checked = check("small")
                if how == "audit":  # it says anew how far it got
                    notes = tuple(note for note in checked.notes if not note.startswith(UNREACHED))
                    checked = checked.model_copy(update={"notes": notes}) + check("audit")
                return Report(verdict="correct", seed=seed, built=built, checked=checked)
            # Beside the timed shapes the sanitizers cost little, so they need not wait to see whether the kernel leads.
            early = overlaps and how == "challenge"
            checked = both(lambda: check("small") + (sanitize({}) if early else Checked()), lambda: check("timed"))
            timings = self._time(source, rival, seed)
            if self._flag(timings):
                timings = self._time(source, rival, seed + 1)
            report = Report(
                verdict="correct",
                seed=seed,
                built=built,
                times=timings.times[0],
                rival_times=timings.times[1] if rival else None,
                clock_mhz=timings.clock_mhz,
                flag=self._flag(timings),
            )
            # After the timing: right after the audit has freed its gigabytes, a memory-bound kernel has read 8% slow.
            if how == "audit":
                checked += both(lambda: check("audit"), lambda: sanitize(timings.times[0].medians))
            elif how == "challenge" and not early and (report.beats_rival or not rival):
                checked += sanitize(timings.times[0].medians)
        except _Failed as failed:
            return _failed(failed.failure, seed, built)
        return report.model_copy(update={"checked": checked + Checked(notes=timings.notes)})

    def _flag(self, timings: Timings) -> str | None:
        """Where the rival is under the floor too, it is the floor that is wrong for this task."""
        own, *rivals = (under_floor(times.medians, self.floors) for times in timings.times)
        return None if any(rivals) else own

    def _time(self, source: Source, rival: Source | None, seed: int) -> Timings:
        return self._run(Time(task=self._task, sources=(source, rival) if rival else (source,), seed=seed))

    def _run(self, job: Job[Result]) -> Result:
        outcome = self._pool.run(job)
        if isinstance(outcome, Failure):
            raise _Failed(_unless_raised(outcome))
        return outcome


def _at_once(*checks: Callable[[], Checked]) -> Checked:
    """All run to their end, and the fault of the first that fails is told."""

    def outcome(check: Callable[[], Checked]) -> Checked | Exception:
        try:
            return check()
        except Exception as error:
            return error

    total = Checked()
    for each in side_by_side(outcome, checks):
        if isinstance(each, Exception):
            raise each
        total += each
    return total


def _unless_raised(failure: Failure) -> Failure:
    if failure.kind in ("machine", "task"):
        raise (MachineError if failure.kind == "machine" else InputError)(failure.reason)
    return failure


def _failed(failure: Failure, seed: int, built: Built | None) -> Report:
    verdict: Verdict = "rejected" if failure.kind == "rejected" else "unchecked"
    facts = {"reason": failure.reason, "stage": failure.stage, "rival_failed": failure.kind == "rival"}
    return Report.model_validate({"verdict": verdict, "seed": seed, "built": built, **facts})
