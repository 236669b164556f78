"""Chooses what each region saves so that the step's peak does not grow, which a pair's own search cannot see.

It is an estimate, from the plans of the built-in Coder and from PyTorch's measured memory. The trial has the last word.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kforge.compiler.frontend.passes import choices
from kforge.runs.group.pair import fixing_key
from kforge.workflows.optimize.saved_tensors import ranked
from kforge.workflows.optimize.step_memory import Memory, memory_of
from kforge_toolchain.device import Device
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.task import load_task

_MEASURED = 3  # of its choices, a pair picks among so many


class Saving(Frozen):
    """One way to split a region's pair. `key` is the `backward` of a task file that fixes it."""

    estimate_us: float
    memory: Memory
    key: str


class Claim(NamedTuple):
    """A region's memory alone under PyTorch, and its ways to save, the fastest first."""

    pytorch: Memory
    savings: Sequence[Saving]


def savings_of(path: Path, device: Device) -> list[Saving]:
    """Nothing for a task that leaves no choice."""
    loaded, found = load_task(path), []
    for choice in ranked(choices(loaded.task, loaded.folder), device) if loaded.task.backward else ():
        if choice.estimate_us:
            memory, key = memory_of(choice.halves, device), fixing_key(choice.halves, loaded.task)
            found.append(Saving(estimate_us=sum(choice.estimate_us.values()), memory=memory, key=key))
    return found


def fix(path: Path, saving: Saving) -> None:
    text = re.sub(r"^backward:\n(  .*\n)*", "", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    path.write_text(f"{text}{saving.key}\n", encoding="utf-8")


def within(calls: Sequence[str], claims: Mapping[str, Claim], step: Memory, extra: float) -> dict[str, Saving]:
    """What to fix for those regions whose own search could take the step's memory beyond the share `extra`.

    `calls` names them in the order of the forward pass, and `step` is PyTorch's. Nothing where no choices suffice.
    """

    def excess(chosen: Mapping[str, Saving]) -> float:
        """When a call's backward pass runs, what later calls have kept is free again."""
        held, grown, worst = step.kept - sum(claims[name].pytorch.kept for name in calls), 0, 0.0
        for name in calls:
            own, theirs = chosen[name].memory, claims[name].pytorch
            worst = max(
                worst, min(held + theirs.peak, step.peak) + own.peak - theirs.peak + grown - (1 + extra) * step.peak
            )
            held, grown = held + theirs.kept, grown + own.kept - theirs.kept
        return max(worst, grown - extra * step.peak)

    chosen = {name: claim.savings[0] for name, claim in claims.items()}
    while (over := excess(chosen)) > 0:
        prices = [
            (calls.count(name) * (each.estimate_us - chosen[name].estimate_us) / relief, name, at)
            for name, claim in claims.items()
            for at, each in enumerate(claim.savings)
            if (relief := over - excess(chosen | {name: each})) > 0
        ]
        if not prices:
            return {}
        _, name, at = min(prices)
        chosen = chosen | {name: claims[name].savings[at]}
    return {
        name: own
        for name, own in chosen.items()
        if any(excess(chosen | {name: each}) > 0 for each in claims[name].savings[:_MEASURED])
    }
