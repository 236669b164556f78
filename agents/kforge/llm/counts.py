"""A reply's `usage`, as the different providers and both APIs write it."""

from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field, NonNegativeInt

from kforge.llm.client import Tokens

_TICKS_A_DOLLAR = 1e10  # xAI's unit

_Count = NonNegativeInt | None
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None


def _at(*paths: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*path.split(".")) for path in paths)))


class Counts(BaseModel):
    prompt: _Count = _at("prompt_tokens", "input_tokens")
    reply: _Count = _at("completion_tokens", "output_tokens")
    total: _Count = _at("total_tokens")
    thinking: _Count = _at("completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens")
    cached: _Count = _at(
        "prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens", "cache_read_input_tokens"
    )
    written: _Count = _at(
        "prompt_tokens_details.cache_write_tokens",
        "input_tokens_details.cache_write_tokens",
        "prompt_tokens_details.cache_creation_input_tokens",
        "cache_creation_input_tokens",
    )
    dollars: _Amount = _at("cost.total_cost", "cost", "estimated_cost")
    ticks: _Amount = _at("cost_in_usd_ticks")
    own_key: bool | None = _at("is_byok")  # OpenRouter's cost is then only its fee
    upstream: _Amount = _at("cost_details.upstream_inference_cost")

    def tokens(self, prompt: str, characters: int, whole: bool) -> Tokens:
        """The counts, with estimates for missing ones. If the reply is not `whole`, they may lag behind its text."""
        estimate = Tokens.estimate(prompt, characters, self._cost)
        if not self.prompt:
            return estimate
        cached, written = self.cached or 0, self.written or 0
        # Some proxies count as Anthropic does, with the cache apart.
        asked = self.prompt + (cached + written) * (cached + written > self.prompt)
        reply, thinking = self.reply or 0, self.thinking or 0
        # xAI and Gemini count thinking only in the total.
        reply = max(reply + thinking * (thinking > reply), (self.total or 0) - asked)
        if estimate.reply > reply and not (whole and reply):
            return Tokens(asked, estimate.reply, cached, written, self._cost if whole else None, estimated=True)
        return Tokens(asked, reply, cached, written, self._cost)

    @property
    def _cost(self) -> float | None:
        if self.dollars is None:
            return None if self.ticks is None else self.ticks / _TICKS_A_DOLLAR
        return self.dollars + (self.upstream or 0) * bool(self.own_key)
