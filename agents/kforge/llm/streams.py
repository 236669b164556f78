"""Reads the body of an answer: through the SDK's stream, or whole where it turns out to hold no events."""

import json
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kforge.llm.chat import Reader
from kforge.llm.client import Reply
from kforge.llm.refusals import Broken, NoCompletion, Refused

if TYPE_CHECKING:
    import openai

_MOST_BYTES = 16 << 20  # of a body that is no stream, or between two events
_DONE = re.compile(rb"(^|\n)data: ?\[DONE\]\s*$")  # the SDK ends alike with it and without
_KEEP_ALIVE = re.compile(r"^:.*", re.MULTILINE)


def read(sdk: "openai.OpenAI", response: Any, reader: Reader, given_up: threading.Event) -> Reply:
    """Reads a stream or a whole body. It goes by what arrives, as some servers send the wrong content type."""
    import openai

    unread, streamed = bytearray(), False

    def pieces() -> Iterator[bytes]:
        for piece in response.iter_bytes():
            unread.extend(piece)
            if len(unread) > _MOST_BYTES:
                raise NoCompletion(f"more than {_MOST_BYTES >> 20} MiB of something else")
            if given_up.is_set():
                return
            yield piece
        yield b"\n\n"  # some servers leave the last event open

    watched = type(response)(200, content=pieces(), request=response.request)
    try:
        for event in openai.Stream(cast_to=object, response=watched, client=sdk):
            streamed = True
            del unread[:-32]
            if not reader.take(event):
                break
    except openai.APIError as error:
        if error.body is None:
            raise
        raise Refused(json.dumps({"error": error.body})) from None
    done, body = bool(_DONE.search(unread)), unread.decode(errors="replace")
    if not (streamed or done):
        _take_whole(reader, body)
    if reader.begun:
        return reader.reply(ended=done or not streamed)
    if streamed and not done:
        raise Broken("its stream ended before the reply began", is_busy=True)
    raise NoCompletion("an empty stream" if done else body)


def _take_whole(reader: Reader, body: str) -> None:
    text = _KEEP_ALIVE.sub("", body).strip()
    if body and not text:
        raise Broken("it closed the connection after keeping it alive", is_busy=True)
    if text.startswith("error:"):  # llama.cpp's earlier releases
        raise Refused(text.removeprefix("error:"))
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise NoCompletion(body) from None
    reader.take(fields)
