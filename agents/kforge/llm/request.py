"""What is sent to an endpoint, and how that changes when the endpoint refuses it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kforge.llm.client import Question
from kforge.llm.messages import chat_messages, response_items
from kforge.llm.refusals import Refused

_BOUNDS = ("max_tokens", "max_completion_tokens")
_RESPONSES_BOUND = "max_output_tokens"
_ABOVE_ITS_OWN = re.compile(r"too (large|big|high)|at most|less than|maximum|exceed|<=|range", re.IGNORECASE)
_NESTED = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}

# These cache a prompt only up to a mark. Other models find the fixed part alone, and some servers take only a string.
_CACHE_CONTROL = re.compile(r"claude|anthropic|qwen[\d.]*-(coder-)?(max|plus|flash)", re.IGNORECASE)
_BREAKPOINT = re.compile(r"gpt-(5\.([6-9]|\d\d)|[6-9])", re.IGNORECASE)


@dataclass(frozen=True)
class Form:
    """How requests are written. They hold only what is needed and the user's `parameters`, as endpoints differ."""

    model: str
    parameters: Mapping[str, Any]
    responses: bool = False  # the Responses API, in place of that of chat
    marks: bool = True
    calls: bool = True  # tools are offered as functions, and not only in the prompt's words
    refused: frozenset[str] = frozenset()

    @classmethod
    def first(cls, model: str, parameters: Mapping[str, Any]) -> "Form":
        return cls(model, {"stream_options": {"include_usage": True}, "stream": True, **parameters})

    def messages(self, question: Question) -> Any:
        return (response_items if self.responses else chat_messages)(question, self._mark(question.fixed), self.calls)

    def tools(self, question: Question) -> dict[str, Any]:
        """The request's `tools`. Unless `strict` is off, the Responses API takes every argument as required."""
        if not (self.calls and question.tools):
            return {}
        shaped = ({**each, "strict": False} if self.responses else {"function": each} for each in question.tools)
        return {"tools": [{"type": "function", **each} for each in shaped]}

    def extras(self, fixed: int) -> dict[str, Any]:
        extras = dict(self.parameters)
        if not extras.get("stream"):
            extras.pop("stream_options", None)
        if "prompt_cache_breakpoint" in self._mark(fixed):  # or the rest is written to the cache too, at a higher price
            extras.setdefault("prompt_cache_options", {"mode": "explicit"})
        return extras

    def bound_named(self, refusal: Refused) -> str | None:
        """The bound on a reply's tokens, if that is what the endpoint complains of."""
        name = self._named(refusal)
        return name if name in (*_BOUNDS, _RESPONSES_BOUND) else None

    def after(self, refusal: Refused, question: Question) -> "Change | None":
        """The form to try next, if there is one. A bound on tokens is the user's money, and is never just dropped."""
        in_words = Change(replace(self, calls=False), f"function calls for {self.model}", "Tools are asked for in text")
        is_unexplained = refusal.is_of_the_request and not refusal.is_too_long
        if self.tools(question) and refusal.is_of_the_tools and not self._named(refusal):
            return in_words
        if not self.responses and refusal.is_of_the_api:
            return Change(self._for_responses(), f"the chat API for {self.model}", "The Responses API is asked")
        if name := self._named(refusal):
            what, others = f"`{name}` for {self.model}", {k: v for k, v in self.parameters.items() if k != name}
            if not self.bound_named(refusal):
                return Change(replace(self, parameters=others), what, "It is left out")
            if _ABOVE_ITS_OWN.search(refusal.message):
                return Change(replace(self, parameters=others), what, "Its own lower limit holds", lasts=False)
            refused = self.refused | {name}
            if name in _BOUNDS and (other := next((each for each in _BOUNDS if each not in refused), None)):
                renamed = replace(self, parameters={other: self.parameters[name], **others}, refused=refused)
                return Change(renamed, what, f"It is sent as `{other}`")
        elif self._mark(question.fixed) and is_unexplained:
            return Change(replace(self, marks=False), "a prompt that is marked for its cache", "The mark is left out")
        elif self.tools(question) and is_unexplained:  # a guess, so the next question has them again
            return replace(in_words, lasts=False)
        return None

    def _named(self, refusal: Refused) -> str | None:
        # A complaint may name several, and "stream" is a common word.
        names = sorted(self.extras(0), key=lambda name: (name != refusal.parameter, name == "stream"))
        return next(filter(refusal.names, names), None)

    def _mark(self, fixed: int) -> dict[str, Any]:
        if self.marks and fixed and _BREAKPOINT.search(self.model):
            return {"prompt_cache_breakpoint": {"mode": "explicit"}}
        marked = self.marks and fixed and _CACHE_CONTROL.search(self.model)
        return {"cache_control": {"type": "ephemeral"}} if marked else {}

    def _for_responses(self) -> "Form":
        parameters: dict[str, Any] = {"store": False}  # that API keeps prompts and replies unless it is told not to
        parameters["include"] = ["reasoning.encrypted_content"]  # so that reasoning can go on after a tool's result
        for name, value in self.parameters.items():
            if name in _NESTED:
                name, value = _NESTED[name][0], {_NESTED[name][1]: value}
            elif name == "response_format" and isinstance(value, dict):
                name, value = "text", {"format": {"type": value.get("type"), **value.get("json_schema", {})}}
            name = _RESPONSES_BOUND if name in _BOUNDS else name
            both = isinstance(value, dict) and isinstance(parameters.get(name), dict)
            parameters[name] = parameters[name] | value if both else value
        parameters.pop("stream_options", None)
        return replace(self, parameters=parameters, responses=True)


@dataclass(frozen=True)
class Change:
    """`what` was refused, and `remedy` is done about it: from now on if it `lasts`, and else for this question."""

    form: Form
    what: str
    remedy: str
    lasts: bool = True
