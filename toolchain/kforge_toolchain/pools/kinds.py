"""Picks one kind of card, since times from two kinds cannot be ranked together."""

import re
from collections import Counter
from collections.abc import Sequence

from kforge_toolchain.device import Device
from kforge_toolchain.errors import MachineError

CPU = "cpu"


def kind(device: Device) -> tuple[str, int, int]:
    return device.name, device.capability, device.multiprocessors


def fits(device: Device, card: str | None) -> bool:
    """`card` is an architecture, or whole words of the card's name: A10 is no A100."""
    if not card:
        return True
    wanted = _words(card)
    return f" {wanted} " in f" {_words(device.name)} " or wanted in (_words(device.arch), f"sm {device.capability}")


def pick(devices: Sequence[Device], card: str | None, last: Device | None, owner: str) -> Device:
    """One of those that fit: of the kind that the run was `last` on, or else of the commonest."""
    fitting = [each for each in devices if fits(each, card)]
    if not fitting:
        raise MachineError(f"{owner} has no GPU that fits --card {card}; it has {census(devices)}")
    counts = Counter(map(kind, fitting))
    return max(
        fitting, key=lambda each: (bool(last and kind(each) == kind(last)), counts[kind(each)], kind(each)[::-1])
    )


def roll_call(devices: Sequence[Device], chosen: Device, owner: str) -> str:
    """Says which cards are at work, and which are not."""
    others = [each for each in devices if kind(each) != kind(chosen)]
    left_out = f", and leaves out {census(others)}: a run keeps to one kind, which --card names" if others else ""
    return f"it works on {census([each for each in devices if each not in others])} of {owner}{left_out}"


def census(devices: Sequence[Device]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in Counter(each.name for each in devices).items())


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))
