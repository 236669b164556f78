"""Deals a schedule's steps out to streams, so that those which do not depend on each other overlap."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kforge.codegen.fusion import Group
from kforge.codegen.plan import Step

LANES, MOST_STEPS = 4, 24  # within the streams and events of queue.cuh


class Placed(NamedTuple):
    """`waits` names steps on other lanes."""

    step: Step
    lane: int
    waits: list[str]


def needs(steps: Sequence[Step], groups: Mapping[str, Group]) -> dict[str, list[str]]:
    """For each step, those that must have finished before it starts."""
    owner = {name: step.name for step in steps for name in (step.name, step.rider) if name}
    earlier: dict[str, dict[str, None]] = {step.name: {} for step in steps}
    for name, step in owner.items():
        earlier[step] |= {owner[group.name]: None for group in groups[name].after}
    return {name: list(others) for name, others in earlier.items()}


def place(steps: Sequence[Step], groups: Mapping[str, Group]) -> list[Placed]:
    """A step follows one that it needs if that is the last of a lane, and else takes the emptiest lane."""
    earlier = needs(steps, groups)
    lanes: list[list[str]] = [[] for _ in range(LANES)]
    placed = []
    for step in steps:
        following = (lane for lane in lanes if lane and lane[-1] in earlier[step.name])
        lane = next(following, None) or min(lanes, key=len)
        index = next(index for index, each in enumerate(lanes) if each is lane)
        placed.append(Placed(step, index, [name for name in earlier[step.name] if name not in lane]))
        lane.append(step.name)
    return placed
