"""`result.json`."""

from collections.abc import Iterable, Sequence

from pydantic import ConfigDict, Field

from kforge.runs.events import FORMAT, Benchmarked, Status, StopReason
from kforge.runs.history import History
from kforge.runs.types import MANUAL, Call, Role, label
from kforge.runs.usage import Usage
from kforge_toolchain.evaluator import Verdict
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.timing import Ratio, speedup

STOP_REASONS: dict[StopReason, str] = {
    "plateau": "its last rounds brought no real gain",
    "floor": "the leader is near the physical floor at every shape",
    "budget": "its budget of rounds is spent",
    "cost": "another call would pass its budget of dollars",
    "minutes": "its budget of minutes is spent",
    "exhausted": "the Judge sees nothing left to try",
}


class Awaited(Frozen):
    """A prompt's file and the file that its reply is expected in, both within the run's folder."""

    prompt: str
    reply: str


class Eager(Frozen):
    """The winner's interleaved benchmark with eager PyTorch of the version `pytorch`. The speedups are the winner's.

    `misses` are the shapes at which PyTorch's results are outside the bounds that a kernel must meet.
    """

    pytorch: str
    times_us: dict[str, float]
    winner_times_us: dict[str, float]
    speedup: Ratio
    shape_speedups: dict[str, Ratio]
    misses: tuple[str, ...] = ()


class Result(Frozen):
    """How a run stands. Times and speedups are the final audit's, and None until it has timed a winner.

    `run` is the run's folder. `winner` is a candidate's id, and 0 for the baseline. Intervals are [low, high] at 95%.
    """

    format: int = FORMAT
    run: str
    task: str
    status: Status
    message: str | None = None
    stop_reason: StopReason | None = None
    waiting_for: tuple[Awaited, ...] = ()
    model: str
    judge_model: str | None = None
    replay_of: str | None = None
    device: str | None = None
    arch: str | None = None
    rounds: int
    minutes: float = 0
    tokens: int = 0
    cost_usd: float | None = 0
    usage: dict[Role, Usage] = {}
    tool_calls: int = 0
    winner: int | None = None
    verdict: Verdict | None = None
    repeats: bool | None = None
    sanitized: bool = False
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    speedup_over: str | None = None
    shape_speedups: dict[str, Ratio] | None = None
    times_us: dict[str, float] | None = None
    baseline_times_us: dict[str, float] | None = None
    floors_us: dict[str, float] | None = None
    eager: Eager | None = None
    notes: tuple[str, ...] = ()


class Weighed(Frozen):
    """One set of saved tensors. Each mapping is by shape. Times are of untuned kernels, and None if not measured."""

    saved: tuple[str, ...]
    saved_bytes: dict[str, int]
    estimate_us: dict[str, float] | None = None
    forward_us: dict[str, float] | None = None
    backward_us: dict[str, float] | None = None


class GroupResult(Result):
    """Times, floors, rounds and costs are the sums of the `runs`', and only those have a `winner`.

    Times are summed only where all runs name the same shapes. Each one's `run` is its folder within the group's.
    """

    runs: dict[str, Result] = {}


class PairResult(GroupResult):
    """Its runs go by the name `halves`. `saved` is None until the run has made its choice."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    runs: dict[str, Result] = Field({}, alias="halves")
    saved: tuple[str, ...] | None = None
    choices: tuple[Weighed, ...] = ()

    @property
    def halves(self) -> dict[str, Result]:
        return self.runs


def result_of(history: History, run: str) -> Result:
    end, usage = history.end, history.total_usage
    result = Result(
        run=run,
        task=history.task.name,
        status=end.status if end else "running",
        message=end.message if end else None,
        stop_reason=history.conclusion,
        waiting_for=_awaited(history) if end and end.status == "waiting" else (),
        model=history.settings.model,
        judge_model=history.settings.models["judge"],
        replay_of=history.settings.replay_of,
        rounds=history.rounds,
        minutes=round(history.minutes, 3),
        tokens=usage.tokens,
        cost_usd=usage.cost_usd,
        usage=history.usage,
        tool_calls=history.tool_calls,
        notes=tuple(history.notes),
    )
    if not history.places:
        return result
    here, leader = history.here, history.leader
    facts: dict[str, object] = {"device": here.device.name, "arch": here.device.arch, "winner": leader}
    facts["floors_us"] = {shape: floor.us for shape, floor in here.floors.items()} or None
    facts["speedup_over"] = None if history.origin is None else label(history.origin)
    audited = here.audit.report if here.audit and here.audit.candidate == leader else None
    if report := audited or history.report(leader):
        facts |= {"verdict": report.verdict, "repeats": report.checked.repeats if report.checked.launches else None}
        facts["sanitized"] = report.checked.sanitized
    if audited and audited.times:
        own, origin = audited.times, audited.rival_times or audited.times
        ratio = speedup(own, origin)
        facts |= {"speedup": ratio.value, "speedup_interval": (ratio.low, ratio.high)}
        facts |= {"times_us": own.medians, "baseline_times_us": origin.medians}
        facts["shape_speedups"] = {shape: speedup(own, origin, [shape]) for shape in own.samples}
        facts["eager"] = eager_of(benchmark_of(history.events, [history]))
    return result.model_copy(update=facts)


def benchmark_of(events: Iterable[object], histories: Sequence[History]) -> Benchmarked | None:
    """The last of `events` that timed these runs' leaders, on their current kind of device."""
    found = [each for each in events if isinstance(each, Benchmarked)]
    wanted = found and (histories[0].here.device.name, leaders_digests(histories))
    return next((each for each in reversed(found) if (each.device, each.digests) == wanted), None)


def leaders_digests(histories: Sequence[History]) -> tuple[str, ...]:
    return tuple(each.candidates[each.leader].digest for each in histories if each.leader is not None)


def eager_of(benchmark: Benchmarked | None) -> Eager | None:
    if not benchmark:
        return None
    own, eager = benchmark.times, benchmark.eager_times
    return Eager(
        pytorch=benchmark.pytorch,
        times_us=eager.medians,
        winner_times_us=own.medians,
        speedup=speedup(own, eager),
        shape_speedups={shape: speedup(own, eager, [shape]) for shape in own.samples},
        misses=benchmark.misses,
    )


def _awaited(history: History) -> tuple[Awaited, ...]:
    """Of each open attempt only its last question counts: another model may have taken over since an earlier one."""
    last = {Call.named(name).attempt: Call.named(name) for name in history.unanswered}
    calls = [last[each.id] for each in history.open_attempts if each.id in last and not history.is_settled(each)]
    return tuple(
        Awaited(prompt=call.prompt_path, reply=call.reply_path)
        for call in calls
        if history.settings.models[call.role] == MANUAL and not history.conclusion
    )
