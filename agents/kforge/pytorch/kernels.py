"""A stored winner as an op of PyTorch's, with autograd. It is the export's own runtime that loads and launches it."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from kforge.exporter.package.dims import names_in
from kforge.exporter.package.pytorch.custom_op import unpacked
from kforge.exporter.package.pytorch.export import Export
from kforge.exporter.package.pytorch.launcher import Launcher
from kforge.exporter.package.pytorch.layout import value_of
from kforge.pytorch.outline import Outline, hint
from kforge.workflows.model.store import EXPORT, Found

_EQUATION = re.compile(r"[^%]*==[^%]*")
_loaded: dict[tuple[str, str], Export] = {}  # an op can be defined only once


class Kernel:
    """Call it with the outline's inputs. `op` takes those at `places`, and gives `count` tensors."""

    def __init__(self, found: Found, outline: Outline, launcher: Callable[..., Launcher]) -> None:
        self._export = export = _load(found.folder / EXPORT / str(found.entry.package) / "pytorch", launcher)
        names, self._outputs = [each.name for each in outline.inputs], len(outline.outputs)
        self.op, self.count = export.op, len(export.forward.made)
        self.places = [names.index(name) for name in export.forward.inputs]
        self.launchers = [each for each in (export.forward, export.backward) if each]

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return unpacked(self.op(*(inputs[at] for at in self.places)))[: self._outputs]

    def refusal(self, shapes: Sequence[Sequence[Any]]) -> str | None:
        """Why it does not take inputs of these shapes. A bound on a symbolic size becomes a guard of the graph.

        No guard fixes a size, or the graph would be compiled again at every other.
        """
        forward = self._export.forward
        given = dict(zip(forward.inputs, (shapes[at] for at in self.places), strict=True))
        if forward.open:
            return f"the size of {forward.open[0]} does not follow from its inputs"
        try:  # by this call's numbers, as an error about symbolic sizes would fix them
            forward.layout.measure({name: [*map(hint, shape)] for name, shape in given.items()}, {})
        except ValueError as error:
            return f"its kernels do not take these sizes: {error}"
        if axis := _unsolved([each["shape"] for each in map(forward.spec["tensors"].get, given)], given.values()):
            return f"its kernels cannot tell their sizes from an axis of {axis} that varies"
        dimensions = forward.layout.read_off(given, {})
        for name, shape in given.items():
            wanted = forward.layout.extent(name, dimensions)
            if len(shape) != len(wanted) or not all(map(_are_equal, shape, wanted)):
                return f"its kernels take `{name}` only as [{', '.join(forward.spec['tensors'][name]['shape'])}]"
        for condition in dict.fromkeys(each for launcher in self.launchers for each in launcher.spec["conditions"]):
            holds, is_equation = value_of(condition, forward.layout.flat(dimensions)), _EQUATION.fullmatch(condition)
            if not (statically_known_true(holds) if is_equation and not isinstance(holds, int) else holds):
                return f"its kernels need {condition}"
        return None


def _unsolved(axes: Iterable[Sequence[str]], shapes: Iterable[Sequence[Any]]) -> str | None:
    """A formula such as `2 * T`, with a dimension that no other axis gives. Solving for that would fix its size."""
    pairs = [each for pair in zip(axes, shapes, strict=True) for each in zip(*pair, strict=False)]
    known = {name for axis, size in pairs if axis.isidentifier() or is_concrete_int(size) for name in names_in(axis)}
    return next((axis for axis, _ in pairs if not known.issuperset(names_in(axis))), None)


def _are_equal(first: Any, second: Any) -> bool:
    both_vary = not (is_concrete_int(first) or is_concrete_int(second))
    return bool(first == second if both_vary else statically_known_true(first == second))


def _load(package: Path, launcher: Callable[..., Launcher]) -> Export:
    interface = json.loads((package / "interface.json").read_bytes())
    if (key := (interface["name"], interface["overload"])) not in _loaded:
        _loaded[key] = Export(package, launcher)
    return _loaded[key]
