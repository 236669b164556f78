"""What a task computes, in float64 and on PyTorch's tensors."""

import math
import re
from collections.abc import Mapping

import numpy as np
import torch

from ..arrays import host_erf, scope
from ..sizes import extent
from .export import Export
from .habits import run_peer
from .launcher import Tensor
from .samples import Draw, Samples

WITH_CONSTANTS = 1e-6  # a tolerance: a task has a float32 constant by its shortest digits
_ROUNDING = re.compile(r"""\.astype\((np\.|")?b?float16"?\)""")


class Truth:
    """The kernels were checked against the reference. The `peer`, which has gradients, serves if it is the same.

    In float64 a module's casts do nothing, so those of a reference that `rounds` are left out too.
    """

    def __init__(self, export: Export, samples: Samples) -> None:
        self._export, self._module = export, export.interface["module"]
        self._reference, count = _ROUNDING.subn("", self._module["reference"] or "")
        self.rounds = count > 0
        self.peer: str | None = self._module["peer"]
        if self.peer and self._reference:
            if (sizes := tuple(samples.small.values())) not in export.faithful_peer:
                export.faithful_peer[sizes] = all(self._is_faithful(samples, draw) for draw in (Draw(), Draw(1e-3)))
            self.peer = self.peer if export.faithful_peer[sizes] else None

    def outputs(self, sizes: Mapping[str, int], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._evaluated(self.peer, sizes, inputs)

    def _is_faithful(self, samples: Samples, draw: Draw) -> bool:
        inputs = samples.inputs(samples.small, samples.state(draw), draw)
        try:
            peers, references = (self._evaluated(peer, samples.small, inputs) for peer in (self.peer, None))
        except Exception:
            return False
        return all(gap(values, references[name]) <= WITH_CONSTANTS for name, values in peers.items())

    def _evaluated(self, peer: str | None, sizes: Mapping[str, int], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        forward, outputs = self._export.forward, self._export.interface["results"]
        numbers = {**sizes, **forward.scalars}
        if peer:
            copies = {name: inputs[name].clone() for name in self._module["arguments"]}
            names = run_peer(peer, numbers, {**inputs, **copies})
        else:
            wide = {name: x.long() if _is_integer(x) else x for name, x in inputs.items()}
            names = scope(np, host_erf, numbers, {name: x.numpy(force=True).copy() for name, x in wide.items()})
            with np.errstate(all="ignore"):
                exec(self._reference, names)
            names = {name: torch.as_tensor(np.array(names[name])) for name in outputs}
        return {name: names[name].reshape(extent(forward.spec, name, sizes)) for name in outputs}


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


def gap(values: Tensor, truth: Tensor, floor: float = 0) -> float:
    """The largest difference over the largest true value. What is not finite must be the same."""
    values, truth = values.detach().double(), truth.detach().double()
    same = (values == truth) | (values.isnan() & truth.isnan())
    if same.all():
        return 0.0
    largest = max(float(truth.nan_to_num(0, 0, 0).abs().max()), floor)
    gap = float(torch.where(same, 0, values - truth).abs().nan_to_num(math.inf, math.inf).max())
    return gap / largest if largest else math.inf
