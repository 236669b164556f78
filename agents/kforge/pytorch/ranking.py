"""Ranks a graph's regions by the time that each could save: by estimate, and then by timing them under Inductor."""

import math
import statistics
import time
from collections.abc import Collection, Sequence

import torch

from kforge.pytorch import inductor
from kforge.pytorch.faults import costing_only
from kforge.pytorch.machine import Machine
from kforge.pytorch.outline import Outline
from kforge.pytorch.survey import NO_TIME, Region
from kforge.workflows.model.search import Say

_MOST_REGIONS = 8  # are profiled, each of which Inductor must compile
_OVER_FLOOR = 0.2  # how far above its floor PyTorch is taken to be, where there is nothing to fuse
# cuDNN's grouped convolutions take several times their floor. Its dense ones have wgmma, and kforge's only mma.sync,
# which reaches about half of that rate.
_GROUPED_OVER_FLOOR, _DENSE_RATE = 2, 0.5
_LEAST_GAIN, _LEAST_OWN_GAIN = 0.005, 0.05  # of the step's time, and of the region's


def shortlist(regions: Sequence[Region], machine: Machine) -> list[Region]:
    """The most promising first. One with a stored winner is on it in any case."""
    for region in regions:
        region.gain_us = len(region.sites) * _spare_us(region.outline, machine)

    def promise(region: Region) -> float:
        over = 0 if region.outline.convolution else _OVER_FLOOR
        return region.gain_us + over * len(region.sites) * _floor_us(region.outline, machine)

    order = sorted(regions, key=promise, reverse=True)
    for region in order[_MOST_REGIONS:]:
        region.reason = None if region.found else f"{_MOST_REGIONS} others promise more"
    return [each for each in order if not each.reason]


def profile(
    regions: Sequence[Region], due: Collection[Region], machine: Machine, step_us: float | None, end: float, say: Say
) -> None:
    """Leaves those that are `due` for a search and have too little to gain, or whose turn comes after the `end`."""
    for at, region in enumerate(each for each in regions if not each.reason):
        if step_us is None:
            region.reason = None if region.gain_us or region.found else "it has nothing to fuse"
        elif at and not region.found and time.monotonic() > end:
            region.reason = NO_TIME
        else:
            with costing_only(region, say):
                own, floor = _timed(region, machine), _floor_us(region.outline, machine)
                region.pytorch_us, region.gain_us = own, len(region.sites) * (own - floor)
                say(f"  {region.name}: {len(region.sites)} x {own:.1f} µs in PyTorch; floor {floor:.1f}")
                if region in due and own - floor < _LEAST_OWN_GAIN * own:
                    region.reason = "PyTorch is near the floor"
                elif region in due and region.gain_us < _LEAST_GAIN * step_us:
                    region.reason = f"it could save at most {region.gain_us / step_us:.1%} of the step"


def _timed(region: Region, machine: Machine) -> float:
    """It is compiled alone, outside the trace that is under way."""
    with torch._guards.tracing(None), region.alone() as feed:
        graph = torch.fx.symbolic_trace(region.outline.function())
        region.peer = peer = inductor.trial_lowering({})(graph, feed.inputs)
        (samples,) = machine.times(feed, [peer], with_host=False)
        region.pytorch_memory = machine.memory(feed, peer)
    return statistics.median(samples)


def _floor_us(outline: Outline, machine: Machine) -> float:
    """Each pass does its GEMMs at cuBLAS's rate, or moves its inputs and outputs at a copy's."""
    computing = outline.flops and outline.flops / machine.flops_per_us(outline.dtype)
    computing /= _DENSE_RATE if outline.convolution == "dense" else 1
    sizes = [(math.prod(x.shape) * x.dtype.itemsize, x.learns) for x in (*outline.inputs, *outline.outputs)]
    forward = max(computing, sum(size for size, _ in sizes) / machine.bytes_per_us())
    if not outline.trains:
        return forward
    is_frozen = not any(each.learns and each.is_parameter for each in outline.inputs)
    moving = sum(size for size, learns in sizes if learns) / machine.bytes_per_us()
    return forward + max(computing * (1 if is_frozen else 2), moving)


def _spare_us(outline: Outline, machine: Machine) -> float:
    """An estimate of what fusion could save: each stored value is written and read, and so is its gradient."""
    if outline.convolution == "grouped":
        return _GROUPED_OVER_FLOOR * _floor_us(outline, machine)
    return outline.stored_bytes * (5 if outline.trains else 2) / machine.bytes_per_us()
