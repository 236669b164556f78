"""A graph's distinct regions, the tensors that the model gives each, and the time that each could save."""

import functools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kforge.pytorch import graphs, inductor
from kforge.pytorch.hold import misread
from kforge.pytorch.kernels import Kernel
from kforge.pytorch.machine import Machine
from kforge.pytorch.operators import Role
from kforge.pytorch.outline import Outline, Unfit, outline
from kforge.pytorch.regions import Site, sites_in
from kforge.pytorch.steps import Feed, Tensor, same_modes
from kforge.runs.group.model import RegionResult, RegionStatus
from kforge.workflows.model.memory import Memory
from kforge.workflows.model.store import Found, digest

_SCALE_SAMPLE = 1 << 20  # elements


@dataclass(eq=False)
class Region:
    """Like sites, and what is known of them so far. `reason` says why it is out of the running.

    `calls` are the inputs of its first and its last site. `peer` is the region alone, as Inductor compiles it.
    """

    outline: Outline
    sites: list[Site]
    name: str = ""
    calls: list[Feed] = field(default_factory=list)
    found: Found | None = None
    kernel: Kernel | None = None
    peer: Callable[..., Any] | None = None
    pytorch_us: float | None = None
    pytorch_memory: Memory | None = None
    kforge_us: float | None = None
    gain_us: float = 0
    run: str | None = None
    reason: str | None = None
    status: RegionStatus = "left"

    @property
    def identity(self) -> str:
        """Within its graph."""
        return f"{self.outline.key}-{self.sites[0].place}"

    def result(self, step_us: float | None) -> RegionResult:
        share = self.pytorch_us and step_us and min(len(self.sites) * self.pytorch_us / step_us, 1)
        return RegionResult(
            name=self.name or self.outline.name,
            layer=_layer(self.sites[0]),
            calls=len(self.sites),
            share=share and round(share, 4),
            pytorch_us=self.pytorch_us and round(self.pytorch_us, 1),
            kforge_us=self.kforge_us and round(self.kforge_us, 1),
            run=self.run,
            reason=self.reason,
            status=self.status,
        )


def regions_in(module: Any) -> list[Region]:
    """In the order of their first sites. Every copy of a graph has the same."""
    found: dict[str, Region] = {}
    for site in sites_in(module):
        try:
            own = outline(site)
        except Unfit:
            continue
        found.setdefault(digest(own.key, own.shapes), Region(own, [])).sites.append(site)
    return list(found.values())


def on_copy(module: Any, regions: Sequence[Region], chosen: Iterable[Region]) -> tuple[Any, dict[Region, list[Site]]]:
    """A copy of the graph, with the sites in it of the `chosen` among its `regions`."""
    copy = graphs.copied(module)
    sites = {region: twin.sites for region, twin in zip(regions, regions_in(copy), strict=True)}
    return copy, {region: sites[region] for region in chosen}


def record(module: Any, regions: Sequence[Region], chosen: Sequence[Region], feed: Feed, kind: str) -> None:
    """Runs the graph once in eager PyTorch, and keeps what it gives each of the `chosen`."""
    copy, sites = on_copy(module, regions, chosen)

    def keep(region: Region, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        region.reason = region.reason or misread(region.outline, inputs, outputs)
        pairs = zip(inputs, region.outline.inputs, strict=True)
        region.calls.append(Feed([_leaf(x if own.is_parameter else x.clone(), own.learns) for x, own in pairs]))

    for region, own in sites.items():
        for site in {own[0], own[-1]}:
            graphs.watch(site, region.outline, functools.partial(keep, region))
    with same_modes(kind):
        graphs.finished(copy)(*(x.detach() if isinstance(x, torch.Tensor) else x for x in feed.inputs))


def _leaf(tensor: Tensor, learns: bool) -> Tensor:
    return tensor.detach().requires_grad_() if learns else tensor.detach()


def scales(region: Region) -> list[float]:
    """The root mean square of each input, or without real ones that of a new layer's."""
    if not region.calls:
        return [x.shape[-1] ** -0.5 if x.is_parameter and x.shape[1:] else 1 for x in region.outline.inputs]
    samples = (
        each.detach().flatten()[:: each.numel() // _SCALE_SAMPLE | 1].double() for each in region.calls[0].inputs
    )
    return [float(each.nan_to_num(0, 0, 0).square().mean().sqrt()) for each in samples]


def floor_us(outline: Outline, machine: Machine) -> float:
    """Each pass does its GEMMs at cuBLAS's rate, or moves its inputs and outputs at a copy's."""
    computing = outline.flops and outline.flops / machine.flops_per_us(outline.dtype)
    sizes = [(math.prod(x.shape) * x.dtype.itemsize, x.learns) for x in (*outline.inputs, *outline.outputs)]
    forward = max(computing, sum(size for size, _ in sizes) / machine.bytes_per_us())
    if not outline.trains:
        return forward
    is_frozen = not any(each.learns and each.is_parameter for each in outline.inputs)
    moving = sum(size for size, learns in sizes if learns) / machine.bytes_per_us()
    return forward + max(computing * (1 if is_frozen else 2), moving)


def spare_us(outline: Outline, machine: Machine) -> float:
    """An estimate of what fusion could save: each stored value is written and read, and so is its gradient."""
    return outline.stored_bytes * (5 if outline.trains else 2) / machine.bytes_per_us()


def profile(region: Region, machine: Machine) -> None:
    """Times it alone under Inductor, outside the trace that is under way."""
    feed = region.calls[0]
    with torch._guards.tracing(None), torch._C._DisableAutocast(), torch.set_grad_enabled(region.outline.trains):
        region.peer = inductor.lowering({}, both_passes=True)(
            torch.fx.symbolic_trace(region.outline.function()), feed.inputs
        )
        region.pytorch_us = statistics.median(machine.times(feed, [region.peer], with_host=False)[0])
        region.pytorch_memory = machine.memory(feed, region.peer)


def _layer(site: Site) -> str:
    """The submodule of its first GEMM or reduction, such as `blocks.0.up`."""
    node = [*site.of_role(Role.GEMM), *site.of_role(Role.REDUCTION)][0]
    path = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1][0]
    words = re.findall(r"\w+", re.sub(r"^\w+\['\w+'\](\[\d+\])?", "", path))
    return ".".join(word for word in words if word != "_modules")
