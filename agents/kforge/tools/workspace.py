"""One attempt's working file, and the tools that act on it. All of its state is in the run's log."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kforge.profiler.diagnosis import diagnose
from kforge.runs import events as ev
from kforge.runs.archive import measured
from kforge.runs.errors import Spent, Waiting
from kforge.runs.folder import Run
from kforge.runs.history import Attempt
from kforge.runs.text.describe import times_text
from kforge.runs.types import BASELINE, label
from kforge.tools import requests, results
from kforge.tools.edits import NoPlace, edited
from kforge_toolchain.evaluator import Evaluator, Report
from kforge_toolchain.source import LIBRARY, MAIN, MAX_BYTES, Source
from kforge_toolchain.text import suggest

_LAST = ("submit", "skip")
_ALWAYS_RUN = ("write", "edit", *_LAST)  # so that the last reply is not left half done
_FEW_STEPS, _MOST_LISTED = 5, 30
_OUTSIDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<](/[^">\n]*|[^">\n]*\.\./[^">\n]*)', re.MULTILINE)


class Tools(NamedTuple):
    """What all of a run's attempts share. `allows` says whether its budget has time left."""

    run: Run
    evaluator: Evaluator
    has_gpu: bool
    allows: Callable[[], bool]


class _Answer(NamedTuple):
    ok: bool
    output: str
    text: str | None = None
    report: Report | None = None


@dataclass
class Workspace:
    """The file begins as `start`. `source_of` gives a text its headers. `known` has earlier candidates by digest."""

    tools: Tools
    attempt: Attempt
    start: str
    source_of: Callable[[str], Source]
    known: Mapping[str, int]
    _checked: tuple[str, Report, int | None] | None = None  # so that a profile need not repeat a check

    @property
    def text(self) -> str:
        return next((use.text for use in reversed(self.attempt.uses) if use.text is not None), self.start)

    @property
    def steps_left(self) -> int:
        uses = self.attempt.uses
        taken = (use.run and not self._goes_on_editing(use.tool, use.turn, at) for at, use in enumerate(uses))
        return self.tools.run.history.settings.steps - sum(taken)

    def _goes_on_editing(self, tool: str, turn: int, at: int) -> bool:
        """Edits that follow each other in one reply are one step, or a whole new file would be the cheaper."""
        before = self.attempt.uses[at - 1] if at and turn else None
        return before is not None and (before.tool, before.turn) == (tool, turn) == ("edit", turn)

    @property
    def best(self) -> str | None:
        """The fastest new version that has passed a check, and where nothing is timed the last.

        After a skip, one that was timed counts only if it beat the leader.
        """
        text, passed = self.start, list[tuple[float, int, str]]()
        is_skipped = any(use.tool == "skip" and use.ok for use in self.attempt.uses)
        for use in self.attempt.uses:
            text = text if use.text is None else use.text
            is_given_up = is_skipped and use.speedup is not None and use.speedup <= 1
            if use.passed and not is_given_up and self.twin_of(text) is None:
                passed.append((use.speedup or 0, len(passed), text))
        return max(passed)[-1] if passed else None

    def _text_before(self, turn: int) -> str:
        earlier = (use.text for use in reversed(self.attempt.uses) if use.turn < turn)
        return next(filter(None, earlier), self.start)

    def twin_of(self, text: str) -> int | None:
        """The earlier candidate that it is the same as."""
        if self.attempt.parent is not None and text.split() == self.start.split():
            return self.attempt.parent
        return self.known.get(self.source_of(text).digest)

    def use(self, request: requests.Request, turn: int = 0, text: str | None = None, whole: bool = False) -> ev.Used:
        """Runs it and logs it. Raises `Spent` or `Waiting`.

        `text` is the file, where a command has edited that itself. With `whole`, the changes of a turn are kept only
        if all can be made, and lead to a new kernel.
        """
        began, text, submits = time.monotonic(), self.text if text is None else text, request.tool == "submit"
        failed = turn and any(use.turn == turn and not use.ok and use.tool != "read" for use in self.attempt.uses)
        runs = not (failed and request.on_file) and (self.steps_left > 0 or request.tool in _ALWAYS_RUN)
        if not runs:
            answer = _Answer(False, f"Not run, as {'an earlier call failed' if failed else 'no step is left'}.")
        elif isinstance(request, requests.Check | requests.Profile) and not self.tools.allows():
            raise Spent
        else:
            answer = self._answer(request, text)
            is_void = not answer.ok and (request.tool == "edit" or (submits and self.twin_of(text) is not None))
            if whole and is_void and (before := self._text_before(turn)) not in ("", text):
                answer = _Answer(False, f"{answer.output} None of this answer's changes are kept.", before)
        cost = not self._goes_on_editing(request.tool, turn, len(self.attempt.uses))
        text, report, left = answer.text or text, answer.report, max(self.steps_left - cost, 0)
        used = ev.Used(
            attempt=self.attempt.id,
            turn=turn,
            tool=request.tool,
            subject=request.subject[:100],
            ok=answer.ok,
            output=answer.output
            + f"\n\nSteps left: {left}." * (runs and left <= _FEW_STEPS and request.tool not in _LAST),
            text=None if text == self.text else text,
            passed=report is not None and report.verdict == "correct" and not report.flag,
            speedup=ratio.value if report and (ratio := report.speedup) else None,
            run=runs,
            seconds=round(time.monotonic() - began, 3),
        )
        self.tools.run.log(used)
        return used

    def _answer(self, request: requests.Request, text: str) -> _Answer:
        match request:
            case requests.Invalid():
                return _Answer(False, request.problem)
            case requests.Read():
                return self._read(request, text)
            case requests.Skip():
                return _Answer(True, " ".join(request.reason.split())[:400] or "No reason is given.")
            case requests.Write():
                return _changed(request.text, text)
            case requests.Edit():
                try:
                    return _changed(edited(text, request.old, request.new), text)
                except NoPlace as error:
                    return _Answer(False, f"Nothing was changed, as its old text {error}.")
            case _ if not text.strip():
                return _Answer(False, f"{MAIN} is empty.")
            case requests.Check():
                return self._check(text)
            case requests.Profile():
                return self._profile(text, request.shape)
            case requests.Submit() if (twin := self.twin_of(text)) is not None:
                return _Answer(False, f"It is the same as {label(twin)}, which has been tried.")
        report = self.tools.evaluator.build(self.source_of(text))
        return _Answer(report.verdict != "rejected", results.build_text(report))

    def _check(self, text: str, again: bool = True) -> _Answer:
        run, evaluator, source = self.tools.run, self.tools.evaluator, self.source_of(text)
        if run.history.here.device.is_gpu and not self.tools.has_gpu:
            if (report := evaluator.build(source)).verdict == "rejected":
                return _Answer(False, results.build_text(report))
            raise Waiting(
                f"the file of attempt {self.attempt.id} is built, and its Coder asks to run it on a GPU. "
                "Copy the run's folder to a machine that has one, and resume it there"
            )
        if again or not self._checked or self._checked[0] != text:
            rival = run.history.leader if self.tools.has_gpu else None
            report = evaluator.screen(source, None if rival is None else run.source(rival), by_agent=True)
            if report.rival_failed:  # to depose the leader is the graph's business
                report, rival = evaluator.screen(source, by_agent=True), None
            self._checked = text, report, rival
        _, report, rival = self._checked
        return _Answer(report.verdict != "rejected", results.check_text(report, rival), report=report)

    def _profile(self, text: str, shape: str) -> _Answer:
        history = self.tools.run.history
        if shape and shape not in history.task.shapes:
            return _Answer(False, f"No shape is named {shape[:60]!r}; {suggest(shape, history.task.shapes)}")
        checked = self._check(text, again=False)
        if not (checked.ok and checked.report):
            return checked
        shapes = [shape] if shape else list(history.task.shapes)
        profile = self.tools.evaluator.profile(self.source_of(text), lines=True, shapes=shapes, sass=True)
        diagnosis = diagnose(checked.report, profile, history.here.floors, history.task.shapes.keys() - shapes)
        return checked._replace(output=f"{checked.output}\n\n{results.profile_text(diagnosis, profile)}")

    def _read(self, request: requests.Read, text: str) -> _Answer:
        """Only by names from a list, so that no path leads anywhere else."""
        run, name = self.tools.run, request.name.strip().removeprefix("candidate").strip()
        headers = {str(path.relative_to(LIBRARY)): path for path in sorted(LIBRARY.rglob("*.cuh"))}
        with run.lock:
            ids = {"baseline" if each == BASELINE else str(each): each for each in sorted(self.known.values())}
            entries = measured(run.history)
        own = self.source_of(text).headers | {MAIN: text}
        if name in ids:
            return _Answer(True, results.page(run.source(ids[name]).text, request.line))
        for each in (name, f"kforge/{name}"):
            if each in own or each in headers:
                found = own[each] if each in own else headers[each].read_text(encoding="utf-8")
                return _Answer(True, results.page(found, request.line))
        if name:
            return _Answer(False, f"Nothing is named {name[:100]!r}; {suggest(name, [*own, *ids, *headers])}")
        kernels = [
            f"- {name}" + (f": {entries[id].kind}, {times_text(entries[id].times)}" if id in entries else "")
            for name, id in list(ids.items())[-_MOST_LISTED:]
        ]
        return _Answer(True, "\n".join(["Candidates:", *kernels, "", f"Files: {', '.join(own | headers)}"]))


def _changed(text: str, old: str) -> _Answer:
    """A compiler's errors quote what is included, and would show a model any of the user's files."""
    if outside := [name for name in _OUTSIDE.findall(text) if name not in _OUTSIDE.findall(old)]:
        return _Answer(False, f"Nothing was changed, as {outside[0][:100]} is no header of the toolkit or the library.")
    if not text.strip() or len(text) > MAX_BYTES:
        return _Answer(False, "Nothing was changed, as the file would be empty or far too long.")
    return _Answer(True, f"{MAIN} now has {len(text.splitlines())} lines.", text)
