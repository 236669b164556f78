"""Turns a user's options into a run's settings: who plays, where, and within what budget."""

import json
import math
import os
import re
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from kforge.coder.command import without_secrets
from kforge.llm import addresses
from kforge.llm.endpoint import OPENAI_URL, checked_url, holds_key
from kforge.llm.prices import probe_costs
from kforge.llm.replay import Recording
from kforge.loop.selection import BUILTIN_ROUNDS
from kforge.runs.history import History
from kforge.runs.types import AGENT, BUILTIN, PATIENCE, Allowance, Price, Settings
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError

_MODEL_ROUNDS, _UNTIMED_ROUNDS = 6, 3
_DOLLARS = 2.0
_WIDEST, _MOST_STEPS = 16, 1000
_INLINE_SECRET = re.compile(
    r"""((KEY|TOKEN|SECRET|PASSWORD)=|(-(KEY|TOKEN|SECRET|PASSWORD)|Bearer) +)["']?[\w-]{12}""", re.IGNORECASE
)
_SECRETS = ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_CUSTOM_HEADERS")  # that the SDK puts into a request

Texts = str | Sequence[str] | None


@dataclass(frozen=True)
class Options:
    """Those that `optimize` and `resume` share. None is an option that was not given."""

    model: str | None = None
    judge_model: str | None = None
    base_url: str | None = None
    model_param: Texts = None
    price: Texts = None
    max_rounds: int | None = None
    max_cost: float | None = None
    max_minutes: float | None = None
    no_lessons: bool = False
    no_builtin: bool = False
    width: int | None = None
    max_steps: int | None = None
    agent: str | None = None
    agent_minutes: float | None = None

    def __post_init__(self) -> None:
        limits = {"--max-rounds": self.max_rounds, "--max-cost": self.max_cost, "--max-minutes": self.max_minutes}
        for option, limit in limits.items():
            if limit is not None and not 0 <= limit < math.inf:
                raise InputError(f"{option} must be 0 or more, not {limit}")
        if self.width is not None and not (isinstance(self.width, int) and 1 <= self.width <= _WIDEST):
            raise InputError(f"--width must be a whole number from 1 to {_WIDEST}, not {self.width}")
        if self.max_steps is not None and not (isinstance(self.max_steps, int) and 1 <= self.max_steps <= _MOST_STEPS):
            raise InputError(f"--max-steps must be a whole number from 1 to {_MOST_STEPS}, not {self.max_steps}")
        if self.agent_minutes is not None and not 0 < self.agent_minutes < math.inf:
            raise InputError(f"--agent-minutes must be more than 0, not {self.agent_minutes}")
        if self.agent is not None:
            self._check_command(self.agent)
        for text in (self.model or "", self.judge_model or "", *_each(self.model_param), *_each(self.price)):
            if holds_key(text):
                raise InputError("an option holds the key, and options are stored in the run; OPENAI_API_KEY is enough")
            if not " ".join(text.split()).isprintable():
                raise InputError(f"{text!r} holds a character that cannot be printed")

    def _check_command(self, command: str) -> None:
        if not command.strip() or not " ".join(command.split()).isprintable():
            raise InputError("--agent takes a shell command, of characters that can be printed")
        if self.model:
            raise InputError("--agent and --model both name the Coder. To have a model judge, give --judge-model")
        if without_secrets(command) != command or _INLINE_SECRET.search(command):
            raise InputError("--agent holds a key, and is stored in the run. Set the key in the environment instead")

    @property
    def coder(self) -> str | None:
        return AGENT if self.agent else self.model

    @property
    def adds_budget(self) -> bool:
        return bool(self.max_rounds or self.max_cost or self.max_minutes)


def chosen_model(option: str | None) -> str:
    """A key in the environment chooses nothing."""
    return option or os.environ.get("KFORGE_MODEL", "").strip() or BUILTIN


def first_settings(options: Options, device: Device, recording: Recording | None) -> Settings:
    if recording:
        coder, judge = recording.model_of("coder"), recording.model_of("judge")
        start = Settings(model=coder, judge_model=judge, replay_of=recording.run, last_round=0)
        start = start.model_copy(update={"no_builtin": recording.no_builtin, "steps": recording.steps})
    else:
        start = Settings(model=chosen_model(options.coder), agent=options.agent, last_round=0)
    settings = _with_models(options, start, bool(recording))
    if options.base_url and not settings.served:
        raise InputError("--base-url needs --model, to name the model that the endpoint serves")
    if settings.served:
        addresses.remember(settings.base_url or OPENAI_URL)
    return _vouched(_budgeted(settings, options, device, recording, None), options, asks=True)


def next_settings(options: Options, history: History, device: Device, recording: Recording | None) -> Settings:
    """`--model` or `--agent` names both agents anew, and leaves the last model's parameters behind."""
    start = history.settings
    if options.coder and (options.coder != start.model or start.replay_of):
        start = start.model_copy(update={"model_params": {}, "patience": PATIENCE})
    if options.coder:
        models = {"model": options.coder, "agent": options.agent, "judge_model": None, "replay_of": None}
        start = start.model_copy(update=models | ({"width": 1} if options.agent else {}))
    settings = _budgeted(_with_models(options, start, bool(recording)), options, device, recording, history)
    asks = settings.last_round > history.rounds
    if settings.served:
        _guard_key(settings, options, asks)
    return _vouched(settings, options, asks)


def _vouched(settings: Settings, options: Options, asks: bool) -> Settings:
    """A command is run only where this user has named it for this run."""
    if options.agent:
        settings = settings.model_copy(update={"agent_nonce": secrets.token_hex(16)})
        addresses.remember(addresses.of_command(options.agent, settings.agent_nonce))
    elif (
        (command := settings.agent)
        and asks
        and not addresses.is_named(addresses.of_command(command, settings.agent_nonce))
    ):
        raise InputError(
            "this run's Coder is a command that you have not named for it, so it was not run. To run it, give "
            f"--agent {shlex.quote(command)}. Or go on with --model builtin"
        )
    return settings


def _guard_key(settings: Settings, options: Options, asks: bool) -> None:
    """The run may be someone else's, and so may the address in it. A model that is named implies OpenAI's."""
    address = settings.base_url or OPENAI_URL
    usual = os.environ.get("OPENAI_BASE_URL", "").removesuffix("/chat/completions").rstrip("/")
    is_implied = not settings.base_url and {options.model, options.judge_model} & {*settings.served}
    if options.base_url or address.rstrip("/") == usual or is_implied:
        addresses.remember(address)
    elif asks and any(map(os.environ.get, _SECRETS)) and not addresses.is_named(address):
        raise InputError(
            f"this run asks {' and '.join(settings.served)} at {address}, an address that you have not named, so your "
            f"key was not sent. To send it there, give --base-url {shlex.quote(address)}. "
            "Or name another address, or go on with --model builtin"
        )


def is_over(history: History) -> bool:
    return history.end is not None and (history.end.status in ("finished", "failed") or history.had_no_time)


def _with_models(options: Options, start: Settings, replays: bool) -> Settings:
    if replays and (options.coder or options.judge_model or options.base_url):
        raise InputError(
            "a replay takes the place of the models, so it has no --model, --agent, --judge-model or --base-url"
        )
    if replays and (options.width or options.max_steps):
        raise InputError("a replay keeps the rounds of the run that it plays, so it has no --width and no --max-steps")
    if start.agent and (options.width or start.width) > 1:
        raise InputError("--agent makes one attempt at a time, so that nothing is judged while its command runs")
    if options.agent_minutes and not start.agent:
        raise InputError("--agent-minutes is for a run with --agent")
    if start.model == BUILTIN and options.max_steps:
        raise InputError("--max-steps is for a run with --model or --agent")
    if start.model == BUILTIN and (options.no_builtin or (options.width or 1) > 1):
        raise InputError("--no-builtin and --width are for a run with a model; name one with --model")
    settings = start.model_copy(update={"judge_model": options.judge_model or start.judge_model})
    if settings.model == BUILTIN and settings.models["judge"] != BUILTIN:
        raise InputError("the built-in Coder follows only the built-in Judge; --judge-model needs --model")
    if not settings.served and (options.model_param or options.price):
        raise InputError("--model-param and --price are for a model behind an endpoint; name one with --model")
    url = options.base_url or start.base_url or os.environ.get("OPENAI_BASE_URL")
    return settings.model_copy(
        update={
            "base_url": checked_url(url) if url and settings.served else None,
            "model_params": dict(map(_parameter, _each(options.model_param))) or start.model_params,
            "no_lessons": options.no_lessons or start.no_lessons,
            "no_builtin": options.no_builtin or start.no_builtin,
            "width": options.width or start.width,
            "steps": options.max_steps or start.steps,
            "agent_minutes": options.agent_minutes or start.agent_minutes,
            "prices": start.prices | dict(_price(text, settings) for text in _each(options.price)),
        }
    )


def _budgeted(
    settings: Settings, options: Options, device: Device, recording: Recording | None, history: History | None
) -> Settings:
    """A limit that is given counts from now. An unfinished run keeps the others, and a finished one renews them."""
    done, paid, taken = (history.rounds, history.dollars, history.minutes) if history else (0, 0.0, 0.0)
    renews = history is None or is_over(history)

    def allowance(given: float | None, old: Allowance | None, spent: float) -> Allowance | None:
        if given is not None:
            return Allowance(amount=given, spent=spent)
        return old.model_copy(update={"spent": spent}) if old and renews else old

    if options.max_rounds is not None:
        last_round = done + options.max_rounds
    else:
        last_round = done + _default_rounds(settings, device, recording) if renews else settings.last_round
    if recording:  # every reply is played, whatever it gains
        last_round = min(last_round, recording.rounds)
        settings = settings.model_copy(update={"patience": recording.rounds})

    costs, dollars = probe_costs(settings), allowance(options.max_cost, settings.dollars, paid)
    if not dollars and (history is None or renews or settings.served != history.settings.served):
        dollars = Allowance(amount=_DOLLARS, spent=paid, is_default=True)
    is_free = all(cost == 0 for cost in costs.values())
    if is_free or (dollars and dollars.is_default and options.max_rounds is not None):
        dollars = None
    minutes = allowance(options.max_minutes, settings.minutes, taken)
    return settings.model_copy(update={"last_round": last_round, "dollars": dollars, "minutes": minutes})


def _default_rounds(settings: Settings, device: Device, recording: Recording | None) -> int:
    if recording:
        return recording.rounds
    return _UNTIMED_ROUNDS if not device.is_gpu else BUILTIN_ROUNDS if settings.model == BUILTIN else _MODEL_ROUNDS


def _each(texts: Texts) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts or ()


def _parameter(text: str) -> tuple[str, JsonValue]:
    """The value is JSON where it can be, and else a string."""
    name, _, value = (part.strip() for part in text.partition("="))
    if not (name.isidentifier() and value):
        raise InputError(f"--model-param takes NAME=VALUE, such as reasoning_effort=high, and not {text!r}")
    if name in ("model", "messages", "n"):
        raise InputError(f"--model-param cannot set `{name}`, which is kforge's to set")
    try:
        return name, json.loads(value, parse_constant=str)
    except ValueError as error:
        if value[0] in '{["':
            raise InputError(f"--model-param {name}: its value begins as JSON, and is none: {error}") from None
        return name, value


def _price(text: str, settings: Settings) -> tuple[str, Price]:
    model, _, figures = (part.strip() for part in text.rpartition("="))
    try:
        prompt, reply = (float(figure.strip().removeprefix("$")) for figure in figures.split(","))
    except ValueError:
        prompt = reply = math.nan
    if not (0 <= prompt < math.inf and 0 <= reply < math.inf):
        raise InputError(
            f"--price takes dollars for a million tokens of prompt and of reply, as in 1.25,10, and not {text!r}"
        )
    model = model or (settings.model if settings.model in settings.served else settings.served[0])
    if model not in settings.served:
        raise InputError(f"--price names {model!r}, and this run's endpoint serves {' and '.join(settings.served)}")
    return model, Price(prompt=prompt, reply=reply)
