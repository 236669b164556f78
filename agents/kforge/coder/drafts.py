"""What a model and a command share as Coders: a workspace for the attempt, and the draft that comes of its file."""

import difflib

from kforge.coder.replies import design_in
from kforge.llm.replay import Origin
from kforge.roles.brief import Brief, Draft
from kforge.tools.workspace import Tools, Workspace
from kforge_toolchain.process import excerpt
from kforge_toolchain.source import Source


def workspace_for(brief: Brief, tools: Tools, origin: Origin) -> Workspace:
    """In a replay, `origin` is what the replies were written for."""
    attempt = tools.run.history.attempts[brief.attempt.id]

    def source_of(text: str) -> Source:
        parents = [origin.library, brief.source]
        if not origin.parent and not any(use.tool == "write" for use in attempt.uses):
            parents.reverse()  # the rest of the text is this run's parent, and needs that one's headers
        return Source.of(text, *filter(None, parents), beside=[other.source for other in brief.beside])

    start = origin.parent or _own_text(brief)
    return Workspace(tools, attempt, start, source_of, brief.known)


def draft_of(source: Source, brief: Brief, summary: str) -> Draft:
    attempt, inherited = brief.attempt, brief.parent.design if brief.parent else None
    design = design_in(source.text) or inherited
    if attempt.aim == "redesign" and design == inherited:
        design = f"design {attempt.id}"
    diffstat = _diffstat(_own_text(brief), source.text)
    return Draft(
        source,
        tuple(filter(None, (excerpt(summary, 600), diffstat))),
        also_from=attempt.beside if attempt.aim == "merge" else (),
        design=design,
    )


def _own_text(brief: Brief) -> str:
    """A parent in Python is only to be read, so the file begins empty."""
    return brief.source.text if brief.source and not brief.source.entry else ""


def _diffstat(old: str, new: str) -> str:
    marks = [line[0] for line in list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=0))[2:]]
    return f"Lines added: {marks.count('+')}; removed: {marks.count('-')}."
