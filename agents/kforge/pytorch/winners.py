"""Makes stored winners ready for a trial: they must take the graph's sizes, build, and give PyTorch's results."""

import contextlib
from collections.abc import Sequence
from typing import Any

from kforge.exporter.package.pytorch.launcher import Launcher
from kforge.pytorch.faults import costing_only, leave
from kforge.pytorch.hold import fault_of
from kforge.pytorch.machine import Machine
from kforge.pytorch.operators import value_of
from kforge.pytorch.survey import Region
from kforge.workflows.model.search import Say
from kforge_toolchain.threads import side_by_side

_WORTH_BUILDING = 1.25  # times PyTorch's time, by the search's own, which includes a launch and a cold cache
_BUILDS_AT_ONCE = 4


def worth_building(regions: Sequence[Region], machine: Machine) -> list[Region]:
    """The others get their status."""
    found = []
    for region, entry in ((each, each.found.entry) for each in regions if each.found and not each.reason):
        can_run = machine.can_time or (region.calls and entry.emulated and machine.can_run(region.outline))
        own = entry.time_us if entry.shapes == region.outline.shapes else None
        if not entry.package:
            region.reason = entry.reason
        elif not can_run:
            region.status = "untimed"
        elif own and region.pytorch_us and own > _WORTH_BUILDING * region.pytorch_us:
            region.status, region.kforge_us = "slower", own
        else:
            found.append(region)
    return found


def ready(regions: Sequence[Region], machine: Machine, device: Any, say: Say) -> list[Region]:
    """Those whose kernels hold. The others get a reason."""

    def build(launcher: Launcher) -> None:
        with contextlib.suppress(Exception):  # its test may have lacked memory beside the others, and is made again
            launcher.prepare(device)

    for region in (each for each in regions if not each.reason):
        with costing_only(region, say):
            _load(region, machine)
    machine.release()
    loaded = {region: region.kernel for region in regions if region.kernel and not region.reason}
    side_by_side(build, [each for kernel in loaded.values() for each in kernel.launchers], _BUILDS_AT_ONCE)
    for region, kernel in loaded.items():
        with costing_only(region, say):
            for launcher in kernel.launchers:
                launcher.prepare(device)
            faults = (fault_of(region.outline, kernel, feed) for feed in region.calls)
            if fault := next(filter(None, faults), None):
                leave(region, fault, say)
            elif not machine.can_time:
                region.status = "untimed"
    return [each for each in loaded if not each.reason]


def _load(region: Region, machine: Machine) -> None:
    assert region.found
    region.kernel = kernel = machine.kernel(region.found, region.outline)
    for site in region.sites:
        operands = zip(site.inputs, region.outline.inputs, strict=True)
        shapes = [[value_of(node).shape[axis] for axis in own.order] for node, own in operands]
        region.reason = region.reason or kernel.refusal(shapes)
