"""Talks to a model behind any endpoint that speaks OpenAI's chat protocol."""

import os
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from kforge.record import events as ev
from kforge.record.folder import Run
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.process import excerpt

_RETRIES = 5  # of 429, 5xx and lost connections, with the SDK's growing waits
_SECONDS = 900


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False
    prompt_tokens: int = 0
    reply_tokens: int = 0


class Client(Protocol):
    model: str

    def complete(self, prompt: str) -> Reply:
        """Raises `MachineError` where the endpoint cannot answer."""


def checked_url(url: str) -> str:
    """A run stores its endpoint's address, so that may hold no secret."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("the endpoint's address must look like http://localhost:8000/v1")
    if parts.username or parts.query:
        raise InputError("the endpoint's address may hold no password and no query; give the key in OPENAI_API_KEY")
    return url


class OpenAIClient:
    """Sends the model's name and one message, and no other parameter: each is refused by some endpoint."""

    def __init__(self, model: str, base_url: str | None, retries: int = _RETRIES, seconds: float = _SECONDS) -> None:
        import openai  # it takes half a second, and most runs have no model

        self.model, self._key = model, os.environ.get("OPENAI_API_KEY", "").strip()
        if not self._key and not base_url:
            raise InputError(f"the model {model!r} needs OPENAI_API_KEY, or --base-url for a server that takes no key")
        self._sdk = openai.OpenAI(api_key=self._key or "none", base_url=base_url, max_retries=retries, timeout=seconds)

    def complete(self, prompt: str) -> Reply:
        import openai

        try:
            answer = self._sdk.chat.completions.create(model=self.model, messages=[{"role": "user", "content": prompt}])
        except openai.APIStatusError as error:
            hint = {401: " Check OPENAI_API_KEY.", 404: " Check --model and --base-url."}.get(error.status_code, "")
            raise self._error(f"answers HTTP {error.status_code}: {excerpt(error.response.text, 400)}{hint}") from None
        except openai.APIConnectionError as error:
            raise self._error(f"cannot be reached: {error.__cause__ or error}") from None
        except (openai.OpenAIError, ValueError) as error:
            raise self._error(f"answers with no chat completion: {excerpt(str(error), 400)}") from None
        try:  # the SDK hands over whatever came with HTTP 200
            choice, usage = answer.choices[0], answer.usage
            text = (choice.message.content or "").encode(errors="replace").decode()
            counts = (usage.prompt_tokens or 0, usage.completion_tokens or 0) if usage else (0, 0)
        except (AttributeError, LookupError, TypeError):
            body = getattr(answer, "error", None) or answer
            raise self._error(f"answers with no chat completion: {excerpt(str(body), 400)}") from None
        return Reply(self._without_key(text), choice.finish_reason == "length", *counts)

    def _error(self, what: str) -> MachineError:
        return MachineError(self._without_key(f"the endpoint {self._sdk.base_url} {what}"))

    def _without_key(self, text: str) -> str:
        """Some servers quote the key back. A short one is a placeholder, and may be any word."""
        return text.replace(self._key, "[key]") if len(self._key) >= 12 else text


class Conversation:
    """Asks each question once: a reply that the log holds is never paid for again."""

    def __init__(self, client: Client, run: Run) -> None:
        self.model, self._client, self._run = client.model, client, run

    def ask(self, call: str, prompt: str) -> ev.Replied:
        if call not in self._run.history.replies:
            self._run.write(f"prompts/{call}.md", prompt)
            self._run.log(ev.Replied(call=call, model=self.model, **vars(self._client.complete(prompt))))
        return self._run.history.replies[call]
