"""A graph's distinct regions, the tensors that the model gives each, and the time that each could save."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kforge.pytorch import graphs
from kforge.pytorch.hold import misread
from kforge.pytorch.kernels import Kernel
from kforge.pytorch.operators import Role
from kforge.pytorch.outline import Outline, Unfit, outline
from kforge.pytorch.regions import Site, sites_in
from kforge.pytorch.steps import Feed, Tensor, same_modes
from kforge.runs.group.model import RegionResult, RegionStatus
from kforge.workflows.model.store import Found, digest
from kforge.workflows.optimize.step_memory import Memory

NO_TIME = "the budget of minutes was spent"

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
    has_failed: bool = False  # by a fault that another start may not meet

    @property
    def identity(self) -> str:
        """Within its graph."""
        return f"{self.outline.key}-{self.sites[0].place}"

    @contextlib.contextmanager
    def alone(self) -> Iterator[Feed]:
        """Its first call's inputs, and the modes in which its function and its kernels take them."""
        with torch._C._DisableAutocast(), torch.set_grad_enabled(self.outline.trains):
            yield self.calls[0]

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
        try:
            region.reason = region.reason or misread(region.outline, inputs, outputs)
        except Exception as error:  # the other regions go on
            region.reason, region.has_failed = f"as it was read, it fails with a {type(error).__name__}", True
        pairs = zip(inputs, region.outline.inputs, strict=True)
        region.calls.append(Feed([_leaf(x if own.is_parameter else x.clone(), own.learns) for x, own in pairs]))

    for region, own in sites.items():
        for site in {own[0], own[-1]}:
            graphs.watch(site, region.outline, functools.partial(keep, region))
    graphs.unhook(copy)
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


def _layer(site: Site) -> str:
    """The submodule of its first GEMM or reduction, such as `blocks.0.up`."""
    node = [*site.of_role(Role.GEMM), *site.of_role(Role.REDUCTION)][0]
    path = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1][0]
    words = re.findall(r"\w+", re.sub(r"^\w+\['\w+'\](\[\d+\])?", "", path))
    return ".".join([word for word in words if word not in ("_modules", "__dict__")][-5:])
