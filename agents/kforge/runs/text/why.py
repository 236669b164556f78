"""Why a run's best kernel is as fast as it is, in a few sentences of plain text. Every figure is the log's."""

from collections.abc import Iterator
from typing import NamedTuple

from kforge.codegen import Move
from kforge.runs.history import History
from kforge.runs.text.changes import opening, sentence, short_changes
from kforge.runs.types import BASELINE, BUILTIN, KernelDiagnosis, label
from kforge_toolchain.timing import NOISE, SHAPE_GAIN, geometric_mean

_MOST_GAINS = 3
_MATRIX = {"mma": "mma.sync", "wgmma": "wgmma", "tcgen05": "tcgen05"}


class Why(NamedTuple):
    """`points` are a list that follows `lead`. Any part may be empty."""

    lead: str = ""
    points: tuple[str, ...] = ()
    close: str = ""


class _Gain(NamedTuple):
    """`made` is the candidate that brought the change, which a repair may have followed."""

    made: int
    ratio: float


def why(history: History) -> Why:
    leader, origin = history.leader, history.origin
    if leader is None or origin is None:
        return Why(_without_leader(history))
    if not (times := _times(history, leader)):
        return Why(
            f"best.cu comes from {_stage(history, leader)}: {_change(history, leader)}" if leader != BASELINE else ""
        )
    audit = history.here.audit.report if history.here.audit and history.here.audit.candidate == leader else None
    if leader == origin:
        parts = ["" if audit else f"So far {label(leader)} leads."]
        parts += [f"It is the first correct kernel: {_change(history, leader)}"] if leader != BASELINE else []
        return Why(" ".join(filter(None, [*parts, _floor(history, times), _runner_up(history, leader)])))
    before = _times(history, origin)
    if audit and audit.times and audit.rival_times:
        before, times = audit.rival_times.medians, audit.times.medians
    ratio = _ratio(before, times) if before else 1
    wins_a_shape = ratio > 1 and any(before[shape] > (1 + SHAPE_GAIN) * time for shape, time in times.items())
    if ratio <= 1 + NOISE and not wins_a_shape:
        return Why(f"{label(leader).capitalize()} is no faster than {label(origin)}. {_floor(history, times)}")
    gains = list(_gains(history, origin, leader))
    best = sorted(sorted(gains, key=lambda gain: -gain.ratio)[:_MOST_GAINS])
    lead = "" if audit else f"So far {label(leader)} leads at {ratio:.2f}x over {label(origin)}, without a final audit."
    if best:
        which = f", by the {len(best)} largest of its {len(gains)} gains" * (len(best) < len(gains))
        lead = f"{lead} Why it is faster{which}:".lstrip()
    points = tuple(f"{gain.ratio:.2f}x in {_stage(history, gain.made)}: {_change(history, gain.made)}" for gain in best)
    close = _contrast(history, origin, leader, sorted(times, key=lambda shape: times[shape] / before[shape]))
    return Why(lead, points, " ".join(filter(None, [close, _floor(history, times)])))


def _times(history: History, candidate: int) -> dict[str, float]:
    evaluation = history.here.evaluations.get(candidate)
    return evaluation.medians if evaluation else {}


def _ratio(before: dict[str, float], after: dict[str, float]) -> float:
    return geometric_mean(before[shape] / time for shape, time in after.items())


def _line(history: History, candidate: int) -> list[int]:
    """Its ancestors by first parents, oldest first, and itself."""
    line = [candidate]
    while (made := history.candidates.get(line[0])) and made.parents and made.parents[0] < line[0]:
        line.insert(0, made.parents[0])
    return line


def _gains(history: History, origin: int, leader: int) -> Iterator[_Gain]:
    """Each over the last timed kernel of its line, and from their benchmark where they had one."""
    line, base, made = _line(history, leader), origin, None
    for candidate in line[line.index(origin) + 1 if origin in line else 0 :]:
        made = candidate if made is None else made
        if (times := _times(history, candidate)) and candidate != BASELINE:
            evaluation = history.here.evaluations[candidate]
            rival = evaluation.report.rival_times if evaluation.rival == base else None
            if (ratio := _ratio(rival.medians if rival else _times(history, base), times)) > 1 + NOISE:
                yield _Gain(made, ratio)
            base, made = candidate, None


def _stage(history: History, candidate: int) -> str:
    attempt = history.attempts.get(candidate)
    return f"round {attempt.round}" if attempt and not attempt.opening else label(candidate)


def _change(history: History, number: int) -> str:
    """The built-in Coder makes named moves. Only a model itself can say what it did."""
    candidate, attempt = history.candidates.get(number), history.attempts.get(number)
    if not candidate:
        return ""
    advice = attempt.advice[-1] if attempt and attempt.advice else None
    changes = short_changes(candidate, history.task.shapes)
    if candidate.author == BUILTIN and advice:
        parent = history.candidates.get(candidate.parents[0]) if candidate.parents else None
        held = [move for move in candidate.moves if move in list(Move) and not (parent and move in parent.moves)]
        said = [Move(move).description for move in held] or [opening(advice.advice)]
        text = sentence("; ".join(each[:1].lower() + each[1:].removesuffix(".") for each in said))
        if changes and not held and advice.move not in list(Move):  # such advice says little
            text += f" At {sentence(changes[0])}" if changes[0].startswith(tuple(history.task.shapes)) else ""
        return text
    if attempt and attempt.tunes:
        return sentence(f"its constants were tuned: {opening('; '.join(changes))}")
    move = sentence(opening(advice.move, 80) if advice else label(number))
    return f'{move} Its Coder says: "{opening(changes[0], 300)}"' if changes else move


def _contrast(history: History, origin: int, leader: int, shapes: list[str]) -> str:
    """By Nsight Compute's figures at the first of `shapes` where both have them, and else by the compiler's."""
    diagnoses = [history.here.diagnoses.get(each) for each in (origin, leader)]
    name = "the baseline" if origin == BASELINE else label(origin)
    for shape in shapes:
        old, new = (each.shapes[shape].kernels if each and shape in each.shapes else () for each in diagnoses)
        if old and new:
            return f"{f'At {shape} it' if shapes[1:] else 'It'} has {_profile(new)}; {name} has {_profile(old)}."
    built = (report.built if (report := history.report(each)) else None for each in (origin, leader))
    was, now = (max((k.matrix or "" for k in each.kernels), default="") if each else None for each in built)
    if now and was is not None and was != now:
        return f"It uses {_MATRIX[now]}, and {name} {_MATRIX.get(was, 'no tensor cores')}."
    return ""


def _profile(launches: tuple[KernelDiagnosis, ...]) -> str:
    text = f"{len(launches)} launch{'es' * (len(launches) > 1)}"
    if all("dram_bytes" in each.metrics for each in launches):
        text += f" with {sum(each.metrics['dram_bytes'] for each in launches) / 1e6:.1f} MB of DRAM traffic"
    longest = max(launches, key=lambda each: each.share or 0)
    return text + (f", {'the longest ' * (len(launches) > 1)}at {peak(longest)}" if longest.roof else "")


def peak(launch: KernelDiagnosis) -> str:
    return f"{launch.roof_percent:.0f}% of the {launch.roof} peak"


def _floor(history: History, times: dict[str, float]) -> str:
    ratios = sorted(time / history.here.floors[shape].us for shape, time in times.items())
    span = " to ".join(dict.fromkeys(f"{each:.1f}" for each in (ratios[0], ratios[-1])))
    return f"It takes {span} times the floor: the task's GEMMs at cuBLAS's rate, or its bytes at a copy's."


def _runner_up(history: History, leader: int) -> str:
    ratios = {
        number: _ratio(evaluation.report.rival_times.medians, evaluation.medians)
        for number, evaluation in history.here.evaluations.items()
        if evaluation.rival == leader and evaluation.report.rival_times and evaluation.medians
        if evaluation.report.verdict == "correct" and not evaluation.report.flag
    }
    if not ratios:
        return ""
    best = max(ratios, key=ratios.__getitem__)
    return f"The closest other kernel was {label(best)}, at {ratios[best]:.2f}x of its speed."


def _without_leader(history: History) -> str:
    evaluations = history.here.evaluations.values() if history.places else ()
    if not (rejected := [each for each in evaluations if each.report.verdict == "rejected"]):
        return ""
    last = rejected[-1]
    reason = opening((last.report.reason or "").partition("\n")[0], 240)
    count = f"{len(rejected)} kernels were rejected. The last, {label(last.candidate)},"
    who = count if rejected[1:] else label(last.candidate).capitalize()
    return sentence(f"{who} failed in stage {last.report.stage}{f': {reason}' if reason else ''}")
