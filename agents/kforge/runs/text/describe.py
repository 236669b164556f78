"""Diagnoses and verdicts in words: the same for the transcript, the terminal and the prompts."""

import itertools
import shlex
from collections.abc import Callable, Sequence

from kforge.runs.events import Selected, Used
from kforge.runs.result import STOP_REASONS, GroupResult, PairResult, Result
from kforge.runs.text.markdown import inline, text_table
from kforge.runs.text.metrics import sections
from kforge.runs.types import BASELINE, BUILTIN, Advice, Diagnosis, Direction, Settings, label
from kforge.runs.usage import Usage
from kforge_toolchain.evaluator import Report

_MOST_KERNELS = 12


def diagnosis_text(diagnosis: Diagnosis) -> str:
    """In Markdown, for a prompt."""
    parts = []
    for shape, text, rows in sections(diagnosis, _MOST_KERNELS):
        parts += [f"**{inline(shape)}**: " * bool(shape) + inline(text), text_table(rows)]
    return "\n\n".join(filter(None, parts))


def passed_line(launches: int, repeats: bool, on_cpu: bool) -> str:
    """A file may add by atomics only at the timed shapes, which a CPU seldom reaches."""
    limit = " in those; at larger sizes they may not" * (repeats and on_cpu)
    verb = "repeat" if repeats else "do not repeat"
    return f"It passed {launches} checked launches. Its results {verb} bit for bit{limit}."


def verdict_line(report: Report, rival: int | None = None) -> str:
    """The verdict and the times. A failure's reason is left to the caller, since it may be long."""
    if report.partial:
        right = (
            f"the timed shapes ({times_text(report.times.medians)})" if report.times else "shapes like the timed ones"
        )
        return f"right at {right}, and rejected in stage {report.stage}"
    if report.verdict != "correct":
        return f"{report.verdict} in stage {report.stage}"
    if not report.times:
        return f"correct in {report.checked.launches} launches on the CPU; not timed"
    times = times_text(report.times.medians)
    ratio = f"; {speedup} over {label(rival)}" if rival is not None and (speedup := report.speedup) else ""
    return f"correct; {times}{ratio}{f'; not believed, as {report.flag}' if report.flag else ''}"


def use_line(use: Used) -> str:
    """The tool, and the gist of its answer."""
    lines = use.output.splitlines() or [""]
    gist = f"{lines[0]} {next((x for x in lines[1:] if 'error' in x), '')}" if not use.ok else lines[0]
    what = f"{use.tool} {use.subject}".strip()
    return what if use.ok and use.tool == "read" else f"{what}: {gist.strip()[:240]}"


def partial_warning(on_gpu: bool) -> str:
    shapes = "the timed shapes" if on_gpu else "the timed shapes, as far as a CPU can try them,"
    return (
        f"the baseline is right at {shapes} and wrong at others. It is refined, and speedups are stated over it, "
        "but it cannot be the winner"
    )


def times_text(times: dict[str, float]) -> str:
    return ", ".join(f"{shape} {time:.1f} µs" for shape, time in times.items())


def aim_text(direction: Direction, name: Callable[[int], str] = label) -> str:
    if direction.aim == "submit":
        return "checking a file that was submitted"
    if direction.parent is None:
        return "writing a first kernel"
    if direction.aim == "merge":
        return f"merging {name(direction.parent)} with {' and '.join(map(name, direction.beside))}"
    verbs = {"redesign": "redesigning", "tune": "tuning the constants of"}
    verb = "repairing" if direction.repair else verbs.get(direction.aim, "refining")
    return f"{verb} {name(direction.parent)}"


def stage_name(event: Selected) -> str:
    if event.aim == "submit":
        return f"submission {event.attempt}"
    return f"built-in attempt {event.attempt}" if event.opening else f"round {event.round}"


def moves_text(advice: Advice) -> str:
    return ", ".join(advice.moves)


def saved_text(names: Sequence[str]) -> str:
    return ", ".join(names) or "nothing"


def rounds(count: int) -> str:
    return f"{count} round{'s' * (count != 1)}"


def minutes(count: float) -> str:
    text = f"{count:.3g}" if count < 100 else f"{count:.0f}"
    return f"{text} minute{'s' * (text != '1')}"


def agents_text(settings: Settings, builtin: str = BUILTIN) -> str:
    coder, judge = (builtin if model == BUILTIN else model for model in settings.models.values())
    coder = f"the command {shlex.quote(settings.agent)}" if settings.agent else coder
    who = f"Coder and Judge: {coder}" if coder == judge else f"Coder: {coder}; Judge: {judge}"
    return who + (f", replayed from {settings.replay_of}" if settings.replay_of else "")


def summary(result: Result) -> str:
    """How a run ended, in a few sentences."""
    usage = sum(result.usage.values(), Usage())
    return _outcome(result).removesuffix(".") + f". The replies took {usage}." if usage.tokens else _outcome(result)


def _outcome(result: Result) -> str:
    done = rounds(result.rounds)
    if result.status == "running":
        return f"The run is unfinished after {done}."
    if isinstance(result, GroupResult) and result.status == "finished":
        return _group_outcome(result)
    if result.status != "finished" or result.winner is None or result.stop_reason is None:
        return f"The run {'is waiting' if result.status == 'waiting' else result.status} after {done}: {result.message}"
    stopped, winner = f"Stopped after {done}, as {STOP_REASONS[result.stop_reason]}.", label(result.winner)
    if result.speedup is None or result.speedup_interval is None:
        leads = "The leader is" if result.winner == BASELINE else "best.cu is"  # one in Python leaves no best.cu
        return (
            f"{stopped} Nothing was timed, so no kernel is known to be faster. {leads} {winner}, "
            f"{'the last to pass the checks' if result.verdict == 'correct' else 'which could not be checked'} on the "
            "CPU. Resumed on a machine with a GPU, the run times the candidates and goes on."
        )
    if winner == result.speedup_over:
        return f"Nothing beat {winner} on the {result.device}.{_over_eager(result, 'It is')} {stopped}"
    low, high = result.speedup_interval
    partial = result.speedup_over == label(BASELINE) and partial_warning(True) in result.notes
    return (
        f"The winner is {winner}: {result.speedup:.2f}x [{low:.2f}, {high:.2f}] over "
        f"{result.speedup_over} on the {result.device}, checked and timed afresh."
        + " The baseline is right only at the timed shapes, so it could not win." * partial
        + f"{_over_eager(result, 'It is')} {stopped}"
    )


def _over_eager(result: Result, subject: str) -> str:
    """A sentence with a space before it, or nothing."""
    if not (eager := result.eager):
        return ""
    slower = [shape for shape, ratio in eager.shape_speedups.items() if ratio.is_loss]
    if eager.speedup.is_loss:
        text = f" {subject} slower than eager PyTorch, at {eager.speedup}."
    else:
        text = f" {subject} {eager.speedup} over eager PyTorch{', which is a tie' * (not eager.speedup.is_gain)}"
        text += f", and slower at {', '.join(slower)}." if slower else "."
    return text + f" PyTorch's results miss the task's bounds at {', '.join(eager.misses)}." * bool(eager.misses)


def _group_outcome(result: GroupResult) -> str:
    runs = result.runs.values()
    kernels = " and ".join(f"{each.run}/best.cu" for each in runs)
    done = f"Stopped after {rounds(result.rounds)} in all."
    if isinstance(result, PairResult):
        done += f" The step saves {saved_text(result.saved or ())}."
    if not (result.speedup_over and all(each.times_us for each in runs)):
        return (
            f"{done} Nothing was timed, so {kernels} are not known to be the fastest. Resumed on a machine with a GPU, "
            "the run times the candidates and goes on."
        )
    if all(each.winner is not None and label(each.winner) == each.speedup_over for each in runs):
        return f"Nothing beat {result.speedup_over} on the {result.device}.{_over_eager(result, 'The step is')} {done}"
    if result.speedup is None or result.speedup_interval is None:
        return f"The winners are {kernels}, each checked and timed afresh. {done}"
    low, high = result.speedup_interval
    if result.speedup_over == label(BASELINE) and low <= 1:  # as one that could not lead may stay ahead
        return (
            f"Nothing beat baseline on the {result.device}. The fastest CUDA kernels are {kernels}: together "
            f"{result.speedup:.2f}x [{low:.2f}, {high:.2f}] over it.{_over_eager(result, 'Their step is')} {done}"
        )
    return (
        f"The winners are {kernels}: together {result.speedup:.2f}x [{low:.2f}, {high:.2f}] over "
        f"{result.speedup_over} on the {result.device}, checked and timed afresh."
        f"{_over_eager(result, 'The step is')} {done}"
    )


def summary_rows(result: Result) -> list[list[str]]:
    """The closing table with its head, or nothing where nothing was timed. A group's has its runs' rows too."""
    times, origin, floors, ratios = result.times_us, result.baseline_times_us, result.floors_us, result.shape_speedups
    head = ["shape", f"{result.speedup_over} µs", "winner µs", "floor µs", "speedup [95%]"]
    runs = result.runs if isinstance(result, GroupResult) and result.speedup_over else {}
    parts = [[f"{shape}, {name}", *rest] for name, own in runs.items() for shape, *rest in summary_rows(own)[1:]]
    if not (times and origin and floors and ratios):
        return [head, *parts] if parts and all(each.times_us for each in runs.values()) else []
    rows = [[s, f"{origin[s]:.1f}", f"{times[s]:.1f}", f"{floors[s]:.1f}", str(ratios[s])] for s in times] + parts
    if not (eager := result.eager):
        return [head, *rows]
    beside = [("eager µs", "over eager")]
    beside += [(f"{eager.times_us[s]:.1f}", f"{eager.shape_speedups[s].value:.2f}x") for s in times]
    both = itertools.zip_longest([head, *rows], beside, fillvalue=("-", "-"))
    # Without the intervals, it fits 80 columns.
    return [[*row[:2], time, *row[2:-1], row[-1].partition(" [")[0], ratio] for row, (time, ratio) in both]
