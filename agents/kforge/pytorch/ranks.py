"""Lets one rank search while the others wait. They meet in the process group's store, and in no collective.

A collective that one rank has entered times out. So the first searches only once all have come to the same graph.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

_LOOK_SECONDS = 0.05
_MOST_PATIENCE, _PATIENCE_SHARE = 60, 0.25  # seconds; of the time after which a collective gives up
_OVERTIME = 3600  # seconds beyond its budget, after which the first rank is taken for dead

_meetings = Counter[str]()
_missed: list[str] = []  # since the last meeting. A rank that runs many graphs alone waits less at each.


def is_first() -> bool:
    return not _is_distributed() or torch.distributed.get_rank() == 0


def are_several() -> bool:
    return _is_distributed() and torch.distributed.get_world_size() > 1


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


@contextlib.contextmanager
def meeting(graph: str | None, has_work: bool, seconds: float) -> Iterator[bool]:
    """Gives whether all ranks have come to that `graph` with work.

    If so, the others enter when the first is through, and all leave together.
    """
    if not (graph and are_several()):
        yield has_work
        return
    _meetings[graph] += 1
    store, size = torch.distributed.distributed_c10d._get_default_store(), torch.distributed.get_world_size()
    key = f"kforge/{graph}/{_meetings[graph]}"
    has_all = has_work and store.add(f"{key}/here", 1) == size
    if has_work and not has_all:
        _wait(lambda: store.check([f"{key}/met"]), _patience() / 4 ** len(_missed))
    if store.compare_set(f"{key}/met", "", "yes" if has_all else "no") != b"yes":
        _missed.extend([key] * has_work)
        yield False
        return
    _missed.clear()
    if not is_first():
        _wait(lambda: store.add(f"{key}/through", 0) > 0, seconds + _OVERTIME)
    try:
        yield True
    finally:
        store.add(f"{key}/through", 1)
    _wait(lambda: store.add(f"{key}/through", 0) == size, _OVERTIME)


def _patience() -> float:
    """Meanwhile a rank that has gone on may be waiting in a collective."""
    timeouts = []
    for group in torch.distributed.distributed_c10d._world.pg_map:
        for device in group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):  # a back end need not say
                timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return float(min([_MOST_PATIENCE, *(_PATIENCE_SHARE * each for each in timeouts)]))


def _wait(is_over: Callable[[], Any], seconds: float) -> None:
    end = time.monotonic() + seconds
    while not is_over() and time.monotonic() < end:
        time.sleep(_LOOK_SECONDS)
