"""Talks to a model behind any endpoint that speaks OpenAI's chat API or its Responses API."""

import dataclasses
import json
import os
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential, wait_random

from kforge.llm import streams
from kforge.llm.chat import Reader
from kforge.llm.client import Question, Reply, TooLate, TooLong
from kforge.llm.refusals import Broken, NoCompletion, Refused
from kforge.llm.request import Form
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.process import excerpt

OPENAI_URL = "https://api.openai.com/v1"
_RETRIES = 7  # with waits that double from half a second, this outlasts a limit that is counted by the minute
_BACKOFF = wait_exponential(multiplier=0.5) + wait_random(0, 0.25)
_BROKEN_RETRIES = 3
_LONGEST_WAIT = 120
_SILENT_SECONDS = 900
_SHORTEST_SECRET = 12  # a shorter key is a placeholder, and may be any word of a kernel
_HINTS = {
    401: "Check OPENAI_API_KEY",
    404: "Check --model, and that --base-url ends as the server's does, often in /v1",
}


def api_key() -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError("OPENAI_API_KEY holds a line break or a character that no key has; copy it again")
    return key


def holds_key(text: str) -> bool:
    return len(api_key()) >= _SHORTEST_SECRET and api_key() in text


def checked_url(url: str) -> str:
    """Refuses an address that is malformed or holds a secret, since a run stores it."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise InputError("the endpoint's address must look like http://localhost:8000/v1")
    if parts.username or parts.password or parts.query or holds_key(url):
        raise InputError("the endpoint's address may hold no password and no query; give the key in OPENAI_API_KEY")
    return url.removesuffix("/chat/completions").removesuffix("/responses")


class EndpointClient:
    """Asks an HTTP endpoint. It retries passing failures, and removes the key from replies and errors."""

    def __init__(
        self,
        model: str,
        base_url: str | None,
        parameters: Mapping[str, Any] | None = None,
        retries: int = _RETRIES,
        seconds: float = _SILENT_SECONDS,
    ) -> None:
        self.model, self._key, self._retries = model, api_key(), retries
        if not self._key and not base_url:
            raise InputError(f"the model {model!r} needs OPENAI_API_KEY, or --base-url for a server that takes no key")
        import openai  # it takes half a second, and most runs have no model

        # Its own retries would wait on a spent quota and a prompt that is too long, and not on a broken stream.
        timeout = openai.Timeout(seconds, connect=15)
        url = base_url or OPENAI_URL
        try:
            self._sdk = openai.OpenAI(api_key=self._key or "none", base_url=url, max_retries=0, timeout=timeout)
        except Exception as error:  # its HTTP library's own, for a bad address, proxy or file of certificates
            raise InputError(f"no connection to {url} can be set up: {error}") from None
        self._form = Form.first(model, parameters or {})

    def complete(self, question: Question) -> Reply:
        deadline = time.monotonic() + question.seconds

        def sleep(seconds: float) -> None:
            time.sleep(max(min(seconds, deadline - time.monotonic()), 0))
            if time.monotonic() >= deadline:
                raise TooLate

        def tell(state: RetryCallState) -> None:
            what = str(self._explained(_failure(state))).partition(": ")[0]
            question.note(f"{what}, and is asked again after a wait")

        retrying = Retrying(
            sleep, self._gives_up, _wait, retry_if_exception(_may_pass), before_sleep=tell, reraise=True
        )
        try:
            return retrying(self._negotiate, question, deadline)
        except (Refused, Broken, NoCompletion) as failure:
            raise self._explained(failure) from None

    def _gives_up(self, state: RetryCallState) -> bool:
        failure = _failure(state)
        is_dead = isinstance(failure, Broken) and not failure.is_busy
        return state.attempt_number > (min(self._retries, _BROKEN_RETRIES) if is_dead else self._retries)

    def _negotiate(self, question: Question, deadline: float) -> Reply:
        """Asks again at once for as long as the request can be changed to suit the endpoint."""
        form, lasts = self._form, True
        while True:
            try:
                return self._ask(question, form, deadline)
            except Refused as refusal:
                if not (change := form.after(refusal, question)):
                    if bound := form.bound_named(refusal):
                        remedy = "A reply would have no bound without it; to allow that, give another --model-param"
                        raise self._error(f"refuses `{bound}` for {self.model}", refusal.message, remedy) from None
                    raise
                question.note(str(self._error(f"refuses {change.what}", refusal.message, change.remedy)))
                form, lasts = change.form, lasts and change.lasts
                if lasts:
                    self._form = form

    def _ask(self, question: Question, form: Form, deadline: float) -> Reply:
        """In a thread of its own, since a socket's timeout bounds one read and not a whole reply."""
        outcome: Future[Reply] = Future()
        reader, given_up = Reader(question.text), threading.Event()

        def request() -> None:
            try:
                outcome.set_result(self._request(question, form, reader, given_up))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=request, daemon=True).start()
        try:
            reply = outcome.result(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
        except TimeoutError:
            question.lost(reader.tokens)
            raise TooLate from None
        except (Refused, Broken, NoCompletion):
            if reader.begun:
                question.lost(reader.tokens)
            raise
        finally:
            given_up.set()
        if reader.refusal:
            question.note(str(self._error(f"says that {self.model} declines to answer", reader.refusal)))
        calls = tuple(x.model_copy(update={"arguments": self._without_key(x.arguments)}) for x in reply.tool_calls)
        thoughts = json.loads(self._without_key(json.dumps(reply.thoughts)))
        return dataclasses.replace(reply, text=self._without_key(reply.text), tool_calls=calls, thoughts=thoughts)

    def _request(self, question: Question, form: Form, reader: Reader, given_up: threading.Event) -> Reply:
        import openai

        sdk, messages, extras = self._sdk, form.messages(question), form.extras(question.fixed) | form.tools(question)
        try:
            with (
                sdk.responses.with_streaming_response.create(model=self.model, input=messages, extra_body=extras)
                if form.responses
                else sdk.chat.completions.with_streaming_response.create(
                    model=self.model, messages=messages, extra_body=extras
                )
            ) as answer:
                return streams.read(sdk, answer.http_response, reader, given_up)
        except openai.APIStatusError as error:
            raise Refused(error.response.text, error.status_code, error.response.headers) from None
        except (Refused, Broken, NoCompletion):
            raise
        except Exception as error:  # besides its own, the SDK lets through those of its HTTP library and of JSON
            cause = error.__cause__ or error
            raise Broken(str(cause) or type(cause).__name__) from None

    def _explained(self, failure: BaseException | None) -> MachineError:
        if isinstance(failure, NoCompletion):
            return self._error("answers with no chat completion", str(failure), "Check --base-url")
        if not isinstance(failure, Refused):
            return self._error("cannot be reached", str(failure))
        if failure.is_too_long:
            remedy = f"Serve {self.model} with a larger context window, or name another model"
            return TooLong(str(self._error("finds the prompt too long", failure.message, remedy)))
        hint = _HINTS.get(failure.status or 0, "")
        if (failure.wait or 0) > _LONGEST_WAIT:
            hint = f"It asks for a wait of {failure.wait:.0f} s"
        elif failure.is_out_of_credit:
            hint = "Add credit to the account"
        elif failure.is_daily_limit:
            hint = "The day's quota is spent"
        what = f"answers HTTP {failure.status}" if failure.status else "answers with an error"
        return self._error(what, failure.message, hint)

    def _error(self, what: str, words: str, hint: str = "") -> MachineError:
        """The key goes before the words are shortened, or a part of it would stay."""
        words = words.encode(errors="replace").decode()
        if len(self._key) >= 4:
            words = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "[key]", self._without_key(words))
        words = " ".join(excerpt(words, 400).split()).rstrip(".") or "nothing more"
        return MachineError(f"the endpoint {self._sdk.base_url} {what}: {words}{f'. {hint}' if hint else ''}")

    def _without_key(self, text: str) -> str:
        """Some servers quote the key back."""
        return text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text


def _failure(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _may_pass(failure: BaseException) -> bool:
    if isinstance(failure, Refused):
        return failure.may_pass and (failure.wait or 0) <= _LONGEST_WAIT
    return isinstance(failure, Broken)


def _wait(state: RetryCallState) -> float:
    failure = _failure(state)
    return failure.wait if isinstance(failure, Refused) and failure.wait is not None else _BACKOFF(state)
