"""`kforge lessons`."""

import json
from typing import Annotated

import typer

from kforge.cli.app import Json, reporting


def lessons(
    clear: Annotated[bool, typer.Option("--clear", help="Forget them all.")] = False, as_json: Json = False
) -> None:
    """List the lessons that runs with a model pass on to later ones."""
    with reporting(as_json) as terminal:
        from kforge.loop.lesson_store import LessonStore

        store = LessonStore()
        terminal.say(f"Store: {store.path}", "bold")
        if clear:
            terminal.say(f"Lessons forgotten: {store.clear()}")
        found = store.read()
        for line in [*map(str, found)] or ["It holds no lesson."]:
            terminal.say(line)
        terminal.document(json.dumps({"store": str(store.path), "lessons": [each.model_dump() for each in found]}))
