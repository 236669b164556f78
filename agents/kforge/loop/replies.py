"""Takes a kernel or a piece of advice out of a model's reply."""

import contextlib
import json
import re

from pydantic import ValidationError

from kforge.record.types import Advice

_BLOCK = re.compile(r"^[ \t]*(`{3,}|~{3,})[^\n`]*\n(.*?)^[ \t]*\1[`~]*[ \t]*$", re.MULTILINE | re.DOTALL)
_FENCE = re.compile(r"^[ \t]*(```|~~~)", re.MULTILINE)
_ENTRY = re.compile(r"\bvoid\s+launch\s*\([^;{]*\)\s*(//[^\n]*\s*)?\{")
_MOST_TRIES = 200


def without_thinking(reply: str) -> str:
    """Some servers drop the opening tag, and a reply may end before the closing one."""
    answer = re.split(r"</think(?:ing)?>", reply.replace("\r\n", "\n"))[-1]
    return re.split(r"<think(?:ing)?>", answer)[0]


def kernel_in(reply: str) -> str | None:
    """The last complete code block that defines `launch`, unless a later block was left open."""
    answer = without_thinking(reply)
    blocks = list(_BLOCK.finditer(answer))
    if not blocks or _FENCE.search(answer, blocks[-1].end()):
        return None
    return next((block[2] for block in reversed(blocks) if _ENTRY.search(block[2])), None)


def prose_in(reply: str) -> str:
    return " ".join(_BLOCK.sub("", without_thinking(reply)).split())


def advice_in(reply: str) -> Advice | None:
    """The last JSON object that is valid advice."""
    answer, decoder = without_thinking(reply), json.JSONDecoder(strict=False)
    for brace in reversed(list(re.finditer(r'\{\s*"', answer))[-_MOST_TRIES:]):
        with contextlib.suppress(ValueError, ValidationError, RecursionError):
            fields = decoder.raw_decode(answer, brace.start())[0]
            if isinstance(fields.get("evidence"), str):
                fields["evidence"] = [fields["evidence"]]
            return Advice.model_validate_json(json.dumps({**fields, "targets": {}}))
    return None
