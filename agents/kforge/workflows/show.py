"""`kforge show`: a folder of runs, one run, or one of its rounds. It only reads, and takes no lock."""

from pathlib import Path
from typing import Any, NamedTuple

from kforge.report.files import diff_of, prompt_of
from kforge.report.group import group_lines
from kforge.report.lines import Line, Unreadable, list_lines, run_lines, step_lines
from kforge.report.steps import Step, Steps
from kforge.runs.folder import LOG, read_history
from kforge.runs.group.folder import read_group, read_result
from kforge.runs.group.pair import Pair
from kforge.runs.group.result import group_result
from kforge.runs.group.state import Group
from kforge.runs.result import Result, result_of
from kforge.runs.text.metrics import sound
from kforge.runs.types import Call
from kforge_toolchain.errors import InputError

_DEFAULT = Path("runs")


class Shown(NamedTuple):
    """What `show` prints: as lines for a reader, and as JSON."""

    lines: list[Line]
    document: dict[str, Any]


def show(path: Path | None = None, *, round_: int | None = None, attempt: int | None = None) -> Shown:
    if round_ is not None and attempt is not None:
        raise InputError("give --round or --attempt, not both")
    whole = round_ is None and attempt is None
    if path is None:
        if not whole:
            raise InputError("--round and --attempt need a run's folder; `kforge show` lists them")
        if not _DEFAULT.is_dir():
            return _listed(_DEFAULT, [])
    folder = existing_folder(path or _DEFAULT)
    if whole and not _looks_like_run(folder):
        return _listed(folder, runs_in(folder))
    if whole and (group := read_group(folder)):
        return _whole_group(group)
    history = read_history(one_run(folder))
    result, steps = result_of(history, str(folder)), Steps(history)
    if whole:
        document = result.model_dump(mode="json") | {"attempts": [_brief(step) for step in steps.all]}
        return Shown(list(run_lines(history, result)), document)
    chosen = _chosen(steps, round_, attempt)
    lines = [line for step in chosen for line in step_lines(folder, step)]
    return Shown(lines[:-1], {"run": result.run, "attempts": [_brief(s) | _full(folder, s) for s in chosen]})


def existing_folder(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path}: {'this is a file; give the folder of a run' if path.exists() else 'no such folder'}")
    return path.resolve()


def one_run(folder: Path) -> Path:
    if not _looks_like_run(folder) and runs_in(folder):
        raise InputError(f"{folder}: this is a folder of runs; give one of them. `kforge show` lists them")
    return folder


def runs_in(folder: Path) -> list[Path]:
    try:
        return sorted(filter(_looks_like_run, folder.iterdir()))
    except OSError as error:
        raise InputError(f"{folder}: cannot read this folder: {error.strerror}") from None


def _looks_like_run(folder: Path) -> bool:
    """One that has lost its log, or may not be looked into, counts."""
    try:
        return any((folder / name).exists() for name in (LOG, "candidates", "transcript.md"))
    except OSError:
        return True


def _whole_group(group: Group) -> Shown:
    result, key = group_result(group, str(group.folder)), "half" if isinstance(group, Pair) else "run"
    attempts = [{key: name} | _brief(step) for name, each in group.histories.items() for step in Steps(each).all]
    return Shown(list(group_lines(group, result)), result.model_dump(mode="json") | {"attempts": attempts})


def _listed(folder: Path, runs: list[Path]) -> Shown:
    found = [_read(run) for run in runs]
    lines = list(list_lines(found)) if found else [Line(f"There is no run in {folder}. `kforge optimize` makes one.")]
    entries = [each._asdict() if isinstance(each, Unreadable) else each.model_dump(mode="json") for each in found]
    return Shown(lines, {"runs": entries})


def _read(run: Path) -> Result | Unreadable:
    try:
        return read_result(run, str(run))
    except InputError as error:
        return Unreadable(str(run), str(error))


def _chosen(steps: Steps, round_: int | None, attempt: int | None) -> list[Step]:
    word, wanted = ("attempt", attempt) if round_ is None else ("round", round_)
    numbers = [step.id if round_ is None else step.round for step in steps.all]
    if wanted not in numbers:
        known = f"its {word}s go from {numbers[0]} to {numbers[-1]}" if numbers else "it has none yet"
        raise InputError(f"this run has no {word} {wanted}: {known}")
    return [step for step, number in zip(steps.all, numbers, strict=True) if number == wanted]


def _brief(step: Step) -> dict[str, Any]:
    return {
        "attempt": step.id,
        "round": step.round,
        "parents": step.parents,
        "author": step.candidate.author if step.candidate else None,
        "move": step.advice.move if step.advice else None,
        "moves": step.advice.moves if step.advice else [],
        "outcome": step.outcome,
        "verdict": step.report.verdict if step.report else None,
        "times_us": step.times or None,
    }


def _full(folder: Path, step: Step) -> dict[str, Any]:
    evaluation, replies = step.evaluation, step.history.replies
    diff = diff_of(folder, step.history, step.candidate).lines if step.candidate else []
    return {
        "calls": [
            {
                "role": Call.named(name).role,
                "model": asked.model,
                "prompt": prompt_of(folder, name),
                "reply": replies[name].text if name in replies else None,
            }
            for name, asked in step.calls.items()
        ],
        "advice": [each.advice.model_dump(mode="json") for each in step.advised],
        "forecast": step.forecast,
        "tools": [use.model_dump(include={"tool", "subject", "ok", "output", "seconds"}) for use in step.uses],
        "declined": [declined.reason for _, declined in step.exchanges if declined],
        "changes": step.candidate.changes if step.candidate else [],
        "reason": evaluation.report.reason if evaluation else None,
        "rival": evaluation.rival if evaluation else None,
        "speedup": evaluation.speedup.model_dump() if evaluation and evaluation.speedup else None,
        "diagnosis": sound(step.diagnoses[-1][1]).model_dump(mode="json") if step.diagnoses else None,
        "diff": "".join(f"{line}\n" for line in diff) or None,
    }
