"""Puts a reply together from the events of the chat API or the Responses API, as the different servers write them."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from kforge.llm.client import Reply, Tokens
from kforge.llm.counts import Counts
from kforge.llm.refusals import Broken, NoCompletion, Refused
from kforge.runs.types import ToolCall

_MOST_CHARACTERS = 1 << 20  # of a reply with its thinking: a small model may repeat itself without end
_FILTERED = ("content_filter", "refusal")


class _Part(BaseModel):
    text: str | None = None
    refusal: str | None = None


class _Function(BaseModel):
    name: str | None = None
    arguments: JsonValue = None  # some servers give the object itself


class _Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function = _Function()
    extra_content: JsonValue = None  # Gemini's signature of its thoughts


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: object = None  # vLLM, Ollama and OpenRouter
    reasoning_content: object = None  # llama.cpp, and vLLM's earlier releases
    reasoning_details: JsonValue = None  # OpenRouter
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    error: object = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: Counts | None = None


class _Item(BaseModel):
    model_config = ConfigDict(extra="allow")  # reasoning goes back as it came

    type: str = "message"
    content: list[dict[str, JsonValue]] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    encrypted_content: str | None = None


class _Response(BaseModel):
    status: str | None = None
    output: list[_Item] | None = None
    incomplete_details: dict[str, str | None] | None = None
    error: object = None
    usage: Counts | None = None


class _Event(BaseModel):
    type: str = ""
    delta: object = None
    response: _Response | None = None
    item: _Item | None = None


@dataclass
class Reader:
    """Is given a stream's events in turn, or a whole body as one."""

    prompt: str
    begun: bool = False  # from then on the request may be billed
    _characters: int = 0  # with the thinking
    _parts: list[str] = field(default_factory=list)
    _refusal: list[str] = field(default_factory=list)
    _counts: Counts = field(default_factory=Counts)
    _finish: str | None = None
    _calls: list[_Call] = field(default_factory=list)
    _items: list[_Item] = field(default_factory=list)
    _reasoning: list[str] = field(default_factory=list)
    _details: list[dict[str, JsonValue]] = field(default_factory=list)

    def take(self, fields: object) -> bool:
        """Reads one event, and returns whether more are wanted."""
        if not isinstance(fields, dict):
            raise Refused(json.dumps(fields)) if isinstance(fields, list) and fields else NoCompletion(str(fields))
        try:
            if fields.get("object") == "response":
                self._response(_Response.model_validate(fields))
            elif str(fields.get("type")).startswith("response."):
                self._event(_Event.model_validate(fields))
            elif fields.get("error") or "error" in (fields.get("object"), fields.get("type")):
                raise Refused(json.dumps(fields))
            else:
                self._chunk(_Chunk.model_validate(fields))
        except ValidationError:
            raise NoCompletion(json.dumps(fields)) from None
        if self._characters > _MOST_CHARACTERS:
            self._finish = "length"
        return self._characters <= _MOST_CHARACTERS

    def reply(self, ended: bool) -> Reply:
        """The whole reply. `ended` says that the server marked the end, which some do without a finish reason."""
        if not (self._finish or ended):
            raise Broken("its stream ended before the reply did")
        self._finish = self._finish or "stop"
        text, cut_off = _joined(self._parts) or _joined(self._refusal), self._finish in ("length", *_FILTERED)
        calls = () if cut_off else self._tool_calls()
        return Reply(text, cut_off, self.tokens, calls, self._thoughts() if calls else {})

    def _tool_calls(self) -> tuple[ToolCall, ...]:
        items = (each for each in self._items if each.type == "function_call")
        calls = [_Call(id=x.call_id, function=_Function(name=x.name, arguments=x.arguments)) for x in items]
        return tuple(
            ToolCall(
                id=_joined([call.id or f"call_{len(self.prompt)}_{number}"]),
                name=_joined([call.function.name or ""]),
                arguments=_joined([str(call.function.arguments or "{}")]),
                extra=_sound({"extra_content": call.extra_content}),
            )
            for number, call in enumerate(self._calls + calls)
        )

    def _thoughts(self) -> dict[str, Any]:
        items = [each.model_dump(exclude_none=True) for each in self._items if each.encrypted_content]
        thoughts = "".join(self._reasoning)
        return _sound({"items": items, "reasoning_content": thoughts, "reasoning_details": self._details})

    @property
    def refusal(self) -> str | None:
        """Why the model, or its provider, will not answer."""
        return _joined(self._refusal) or ("a content filter stopped the reply" if self._finish in _FILTERED else None)

    @property
    def tokens(self) -> Tokens:
        return self._counts.tokens(self.prompt, self._characters, whole=self._finish is not None)

    def _chunk(self, chunk: _Chunk) -> None:
        self._counts = chunk.usage or self._counts
        for choice in (chunk.choices or [])[:1]:
            message = choice.delta or choice.message
            self.begun |= message is not None
            if message:
                content = message.content or ""
                self._add([_Part(text=content)] if isinstance(content, str) else content)
                self._add([_Part(refusal=message.refusal)])
                self._characters += len(str(message.reasoning or message.reasoning_content or ""))
                self._reasoning.append(str(message.reasoning_content or ""))
                for detail in message.reasoning_details if isinstance(message.reasoning_details, list) else ():
                    if isinstance(detail, dict):
                        self._add_detail(detail)
                for call in message.tool_calls or []:
                    self._add_call(call)
            if choice.error or choice.finish_reason in ("error", "abort"):
                raise Refused(json.dumps({"error": choice.error or "the reply was aborted"}), 502)
            self._finish = choice.finish_reason or self._finish

    def _add_call(self, piece: _Call) -> None:
        """A new id begins a new call, since some servers give every call the index 0, or none."""
        known = (x for x in reversed(self._calls) if x.index == piece.index and piece.id in (None, "", x.id))
        arguments = piece.function.arguments or ""
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self._characters += len(arguments)
        if (call := next(known, None)) and (piece.index is not None or not piece.function.name):
            name, begun = call.function.name or piece.function.name, call.function.arguments
            call.function = _Function(name=name, arguments=f"{begun}{arguments}")
            call.extra_content = call.extra_content or piece.extra_content
        else:
            function = _Function(name=piece.function.name, arguments=arguments)
            self._calls.append(piece.model_copy(update={"function": function}))

    def _add_detail(self, piece: dict[str, JsonValue]) -> None:
        """A signed block of thinking is streamed in pieces, and must go back whole."""
        last = self._details[-1] if self._details else {}
        if piece.get("type") == last.get("type") == "reasoning.text" and piece.get("index") == last.get("index"):
            text = f"{last.get('text') or ''}{piece.get('text') or ''}"
            last.update({name: value for name, value in piece.items() if value}, text=text)
        else:
            self._details.append(dict(piece))

    def _event(self, event: _Event) -> None:
        if event.response:
            self._response(event.response)
        elif event.item and event.type == "response.output_item.done":
            self._items.append(event.item)
        elif isinstance(event.delta, str):
            self.begun = True
            if event.type == "response.output_text.delta":
                self._add([_Part(text=event.delta)])
            elif event.type == "response.refusal.delta":
                self._add([_Part(refusal=event.delta)])
            else:
                self._characters += len(event.delta)

    def _response(self, response: _Response) -> None:
        self._counts = response.usage or self._counts
        self.begun |= response.usage is not None
        if response.error or response.status in ("failed", "cancelled"):
            raise Refused(json.dumps({"error": response.error}) if response.error else "server_error, with no cause")
        if response.status in ("completed", "incomplete"):
            self._items = response.output or self._items
            if not (self._parts or self._refusal):
                messages = (item for item in self._items if item.type == "message")
                self._add([_Part.model_validate(part) for item in messages for part in item.content or []])
            filtered = (response.incomplete_details or {}).get("reason") in _FILTERED
            self._finish = "stop" if response.status == "completed" else _FILTERED[0] if filtered else "length"
            self.begun = True

    def _add(self, parts: list[_Part]) -> None:
        for part in parts:
            for pieces, text in ((self._parts, part.text), (self._refusal, part.refusal)):
                if text:
                    pieces.append(text)
                    self._characters += len(text)


def _sound(fields: dict[str, Any]) -> dict[str, Any]:
    """Those that have a value, with their texts as `_joined` leaves them, so that the log can hold them."""
    text = json.dumps({name: value for name, value in fields.items() if value}, ensure_ascii=False)
    return dict(json.loads(_joined([text])))


def _joined(pieces: list[str]) -> str:
    """A server may split a surrogate pair between two chunks, or send half of one."""
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
