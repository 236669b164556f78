"""A group's `result.json`: its runs' results, added up."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from kforge.runs import events as ev
from kforge.runs.group.state import Group
from kforge.runs.history import History
from kforge.runs.result import Awaited, GroupResult, Result, benchmark_of, eager_of, result_of
from kforge.runs.usage import Usage
from kforge_toolchain.evaluator import Verdict
from kforge_toolchain.outcomes import Times
from kforge_toolchain.timing import Ratio

_RESAMPLES = 2000
_GRAVEST_FIRST: tuple[ev.Status, ...] = ("stopped", "failed", "waiting", "running", "finished")
_WORST_FIRST: tuple[Verdict, ...] = ("rejected", "unchecked", "correct")


def group_result(group: Group, run: str) -> GroupResult:
    histories = list(group.histories.values())
    runs = {name: result_of(history, group.folders[name]) for name, history in group.histories.items()}
    parts, settings = list(runs.values()), (histories[-1] if histories else group.started).settings
    status = min((each.status for each in parts), key=_GRAVEST_FIRST.index, default="running")
    why = [f"in the {name} {group.noun}, {x.message}" for name, x in runs.items() if x.message and x.status == status]
    usage = sum((history.total_usage for history in histories), Usage())
    roles = dict.fromkeys(role for each in parts for role in each.usage)
    result = GroupResult(
        run=run,
        task=group.name,
        status=group.end.status if group.end else status,
        message=group.end.message if group.end else "; ".join(why) or None,
        waiting_for=tuple(
            Awaited(prompt=f"{each.run}/{awaited.prompt}", reply=f"{each.run}/{awaited.reply}")
            for each in parts
            for awaited in each.waiting_for
        ),
        model=settings.model,
        judge_model=settings.models["judge"],
        replay_of=group.started.replay_of if settings.replay_of else None,
        rounds=sum(each.rounds for each in parts),
        minutes=round(running_minutes(histories) + group.own_minutes, 3),
        tokens=usage.tokens,
        cost_usd=usage.cost_usd,
        usage={role: sum((each.usage[role] for each in parts if role in each.usage), Usage()) for role in roles},
        tool_calls=sum(each.tool_calls for each in parts),
        notes=(*group.notes, *merged_notes({name: each.notes for name, each in runs.items()})),
        runs=runs,
    )
    return group.extended(result.model_copy(update=_measured(group, parts, histories)) if parts else result)


def _measured(group: Group, parts: Sequence[Result], histories: Sequence[History]) -> dict[str, object]:
    """Times from two kinds of device are not added up."""
    limited = [each.stop_reason for each in parts if each.stop_reason in (None, "cost", "minutes")]
    facts: dict[str, object] = {"device": parts[0].device, "arch": parts[0].arch}
    facts["stop_reason"] = limited[0] if limited else parts[-1].stop_reason
    if len({(each.device, each.arch) for each in parts}) > 1:
        return facts
    facts["floors_us"] = added(*(each.floors_us for each in parts))
    if all(each.verdict for each in parts):
        repeats = [each.repeats for each in parts]
        facts["verdict"] = worse(*filter(None, (each.verdict for each in parts)))
        facts["repeats"] = None if None in repeats else all(repeats)
        facts["sanitized"] = all(each.sanitized for each in parts)
    if all(each.speedup_over for each in parts):
        facts["speedup_over"] = " + ".join(dict.fromkeys(str(each.speedup_over) for each in parts))
    if times := added(*(each.times_us for each in parts)):
        reports = [history.here.audit.report for history in histories if history.here.audit]
        own = [report.times for report in reports if report.times]
        origin = [report.rival_times or report.times for report in reports if report.times]
        ratio = step_speedup(own, origin)
        facts |= {"speedup": ratio.value, "speedup_interval": (ratio.low, ratio.high), "times_us": times}
        facts["baseline_times_us"] = added(*(each.baseline_times_us for each in parts))
        facts["shape_speedups"] = {shape: step_speedup(own, origin, [shape]) for shape in times}
        facts["eager"] = eager_of(benchmark_of(group.benchmarks, histories))
    return facts


def added(*times: Mapping[str, float] | None) -> dict[str, float] | None:
    """The sum of these times by shape, or None unless all have times for the same shapes."""
    known = [each for each in times if each]
    if len(known) < len(times) or any(each.keys() != known[0].keys() for each in known):
        return None
    return {shape: round(sum(each[shape] for each in known), 3) for shape in known[0]}


def worse(*verdicts: Verdict) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index)


def merged_notes(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """The runs' notes, each once. One that not all runs have starts with its run's name."""
    said = (
        note if all(note in each for each in notes.values()) else f"{name}: {note}"
        for name, own in notes.items()
        for note in own
    )
    return list(dict.fromkeys(said))


def running_minutes(histories: Collection[History]) -> float:
    """The wall time of these runs together. Time in which several ran counts once."""
    spans = sorted(
        (before.at, after.at)
        for history in histories
        for before, after in itertools.pairwise(history.events)
        if not isinstance(after, ev.Configured | ev.Benchmarked)
    )
    ends = itertools.accumulate((end for _, end in spans), max)
    later = zip(spans[1:], ends, strict=False)
    twice = sum(max((min(end, reached) - start).total_seconds(), 0) for (start, end), reached in later)
    each = [history.minutes for history in histories]
    return max([sum(each) - twice / 60, *each])


def step_speedup(of: Sequence[Times], over: Sequence[Times], shapes: Collection[str] | None = None) -> Ratio:
    """As `timing.speedup`, for the sum of the runs' medians. Samples of one benchmark are resampled by index."""
    rng, logs, resampled = np.random.default_rng(0), [], []
    for shape in shapes or of[0].samples:
        sums, draws = np.zeros(2), np.zeros((2, _RESAMPLES))
        for timed in zip(of, over, strict=True):
            samples = [np.array(times.samples[shape]) for times in timed]
            picks = {len(each): rng.integers(len(each), size=(_RESAMPLES, len(each))) for each in samples}
            sums += [np.median(each) for each in samples]
            draws += [np.median(each[picks[len(each)]], axis=1) for each in samples]
        logs.append(math.log(sums[1] / sums[0]))
        resampled.append(np.log(draws[1] / draws[0]))
    low, high = np.exp(np.quantile(np.mean(resampled, axis=0), [0.025, 0.975]))
    return Ratio(value=round(math.exp(np.mean(logs)), 4), low=round(low, 4), high=round(high, 4))
