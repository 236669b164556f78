"""`report.html`: one file with no script, which asks for nothing outside itself."""

from pathlib import Path
from typing import Any, get_args

import jinja2

from kforge.bench import table as bench_table
from kforge.report.files import diff_of, peers_of
from kforge.report.lineage import leaders_line, lineage
from kforge.report.progress import progress
from kforge.report.roofline import roofline
from kforge.report.steps import Outcome, Step, Steps
from kforge.runs.history import History
from kforge.runs.result import Result, result_of
from kforge.runs.text import describe
from kforge.runs.text.markdown import printable
from kforge.runs.text.metrics import sections
from kforge.runs.text.why import why
from kforge.runs.types import label
from kforge.runs.usage import dollars
from kforge_toolchain.process import excerpt
from kforge_toolchain.timing import Ratio, geometric_mean

SIGNATURE = '<!doctype html>\n<!-- A report of kforge. "kforge report" replaces this file. -->\n'

# What a long run's page is held to. The leader's line is shown whole in any case.
_DIFF_LINES, _LEAST_DIFF_LINES = 20_000, 100
_PROFILED_SHAPES, _LEAST_PROFILED_SHAPES = 240, 2
_LAUNCHES = 24
_INTERVALS = 400  # candidates times shapes: each takes milliseconds to resample

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(describe=describe, bench_table=bench_table, label=label, dollars=dollars, excerpt=excerpt)
_ENVIRONMENT.globals.update(outcomes=get_args(Outcome))


class _Details:
    """The parts of an attempt that are costly to work out or to show."""

    def __init__(self, folder: Path, history: History, steps: Steps) -> None:
        self._folder, self._history = folder, history
        self._main = {step.id for step in leaders_line(steps)}
        self._ends = {history.origin, history.leader}

    def diff(self, step: Step) -> dict[str, Any]:
        assert step.candidate
        diff = diff_of(self._folder, self._history, step.candidate)
        kinds, share = diff.kinds(), max(_DIFF_LINES // len(self._history.candidates), _LEAST_DIFF_LINES)
        lines = list(zip(kinds, diff.lines, strict=True))[: _DIFF_LINES if step.id in self._main else share]
        counts = {"added": kinds.count("added"), "removed": kinds.count("removed"), "cut": len(kinds) - len(lines)}
        return {"lines": lines, "note": diff.note, **counts}

    def profile(self, step: Step) -> dict[str, Any] | None:
        """The step's latest profile. Of many shapes, only those furthest from their floor are kept."""
        place = next((each for each in reversed(self._history.places) if step.id in each.diagnoses), None)
        if not place:
            return None
        diagnosis = place.diagnoses[step.id]
        share = max(_PROFILED_SHAPES // len(place.diagnoses), _LEAST_PROFILED_SHAPES)
        worst = sorted(diagnosis.shapes, key=lambda s: diagnosis.shapes[s].floor.us / diagnosis.shapes[s].time_us)
        kept = {s: each for s, each in diagnosis.shapes.items() if step.id in self._ends or s in worst[:share]}
        return {
            "sections": list(sections(diagnosis.model_copy(update={"shapes": kept}), _LAUNCHES)),
            "cut": len(worst) - len(kept),
            "elsewhere": None if place is self._history.here else place.device.name,
        }

    def time_rows(self, step: Step) -> list[list[str]]:
        return step.time_rows(intervals=len(self._history.candidates) * len(step.times) <= _INTERVALS)

    def gain(self, step: Step) -> str | None:
        """The step's speedup over the kernel that it was timed against, as text."""
        evaluation = step.evaluation
        if not (evaluation and evaluation.rival is not None and evaluation.report.rival_times):
            return None
        is_cheap = len(self._history.candidates) * len(step.times) <= _INTERVALS
        ratio = evaluation.speedup if is_cheap or step.id in self._history.here.leaders else f"{step.gain:.2f}x"
        return f"{ratio} over {label(evaluation.rival)}"


def page(folder: Path, history: History) -> str:
    return document("run.html.jinja", **_facts(folder, history))


def run_body(folder: Path, history: History) -> str:
    return _ENVIRONMENT.get_template("run.html.jinja").render(_facts(folder, history))


def document(body: str, **facts: Any) -> str:
    """The whole page around the template `body`."""
    return f"{SIGNATURE}{printable(_ENVIRONMENT.get_template('page.html.jinja').render(body=body, **facts))}\n"


def audited(result: Result) -> Ratio | None:
    low, high = result.speedup_interval or (1, 1)
    return Ratio(value=result.speedup, low=low, high=high) if result.speedup else None


def _facts(folder: Path, history: History) -> dict[str, Any]:
    result, steps = result_of(history, folder.name), Steps(history)
    best, origin = steps.leader or steps.origin, steps.origin
    after = result.times_us or (best.times if best else {})
    before = {} if best is origin or not origin else result.baseline_times_us or origin.times
    return {
        "history": history,
        "task": history.task,
        "device": history.here.device if history.places else None,
        "result": result,
        "audited": audited(result),
        "why": why(history),
        "steps": steps,
        "best": best,
        "before": before,
        "after": after,
        "over_floor": geometric_mean(time / history.here.floors[s].us for s, time in after.items()) if after else None,
        "main": leaders_line(steps),
        "progress": progress(steps, result),
        "lineage": lineage(steps),
        "roofline": roofline(history, before, after),
        "peers": peers_of(folder, history),
        "details": _Details(folder, history, steps),
    }
