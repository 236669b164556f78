"""Smaller sizes at which a large module is tried. Its graph holds at any sizes that keep the graph's guards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from kforge.compiler.frontend.torch.axes import Axes
from kforge.compiler.frontend.torch.capture import Node, Program, is_aten, operands_of, operator_of
from kforge_toolchain.task import DType, Sizes, Task, fit_shape
from kforge_toolchain.task.dims import evaluate, names_in
from kforge_toolchain.task.model import Tensor

LARGE = 1 << 20  # elements. A trial with no more takes the real sizes.

_WIDTH, _STEP = 64, 8
_BATCH = 5  # the least that a dimension of the arguments alone is in the second trial
_SOFTMAXES = {"softmax", "scaled_dot_product_attention"}
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
# The operand whose axis a GEMM sums over, and that axis.
_SUMMED = dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv"), ("x", -1)) | {"addmm": ("mat1", -1)}
_SUMMED |= {f"conv{kind}{rank}d": ("x", -1 - rank) for kind in ("", "_transpose") for rank in (1, 2, 3)}


@dataclass(frozen=True)
class Reduced:
    """`gains` make up for a weight's shorter sums, so that values reach the clamps and thresholds that they would."""

    sizes: dict[str, int]
    shapes: dict[str, tuple[int, ...]]
    gains: dict[str, float]
    values: frozenset[tuple[str, ...]]

    def largest(self, dimension: str, sizes: Sizes) -> int:
        """The elements of the largest of the computed `values` that have that dimension."""
        own = (shape for shape in self.values if any(dimension in names_in(axis) for axis in shape))
        return max((math.prod(evaluate(axis, sizes) for axis in shape) for shape in own), default=1)


def reduced(program: Program, axes: Axes) -> Reduced | None:
    """Sizes keep their order and their remainders by 8, and stay beyond each place that the code names, as in a slice.

    None where no size can be smaller.
    """
    places, wanted = set(_places(program)), dict(axes.sizes)
    for rank, name in enumerate(sorted((name for name in wanted if wanted[name] > _WIDTH), key=wanted.__getitem__)):
        real = wanted[name]
        floor = max((each for each in places if each <= real), default=0)
        wanted[name] = min(real, floor - floor % _STEP + _WIDTH + _STEP * rank + real % _STEP)
    sizes = fit_shape(_outline(program, axes), wanted) if wanted != axes.sizes else None
    if sizes is None or any(size > axes.sizes[name] for name, size in sizes.items()):
        return None
    shapes = {x.name: tuple(evaluate(axis, sizes) for axis in axes.shape(node)) for node, x in program.inputs.items()}
    gains = {
        each.name: math.sqrt(evaluate(length, axes.sizes) / evaluate(length, sizes))
        for node, each in program.inputs.items()
        if each.role == "parameter" and (length := next(_sums(node, axes), None))
    }
    return Reduced(sizes, shapes, gains, frozenset(_values(program, axes)))


def trial_bytes(program: Program, axes: Axes) -> int:
    """The least that a run in float64 takes: the fixed axes of its largest value, a few times over, in a batch."""
    own = (axes.shape(node) for node, each in program.inputs.items() if each.role != "argument")
    free = axes.sizes.keys() - {name for shape in own for axis in shape for name in names_in(axis)}
    counts = (
        math.prod(int(axis) for axis in shape if axis.isdigit()) * (_BATCH if free.intersection(shape) else 1)
        for shape in _values(program, axes)
    )
    copies = 5 if _SOFTMAXES.intersection(map(operator_of, program.steps)) else 3
    return copies * 8 * max(counts, default=0)


def _values(program: Program, axes: Axes) -> Iterator[tuple[str, ...]]:
    """The shape of each that a run computes."""
    for node in program.steps:
        if isinstance(node.meta.get("val"), torch.Tensor):
            yield tuple(axes.shape(node))
        if operator_of(node) == "scaled_dot_product_attention":
            yield *axes.shape(node)[:-1], axes.shape(operands_of(node)["key"])[-2]


def _outline(program: Program, axes: Axes) -> Task:
    """A task that has only the shapes."""

    def tensors(nodes: tuple[Node, ...]) -> tuple[Tensor, ...]:
        return tuple(Tensor(name=each.name, shape=tuple(axes.shape(each)), dtype=DType.FLOAT32) for each in nodes)

    return Task(
        name="outline",
        dtype=DType.FLOAT32,
        reference="",
        shapes={"main": axes.sizes},
        inputs=tensors(tuple(program.inputs)),
        outputs=tensors(program.results),
        constraints=(*axes.constraints, *axes.doubts),
    )


def _places(program: Program) -> Iterator[int]:
    """The integers that may stand for a place along an axis."""
    for node in program.steps:
        value = node.meta.get("val")
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if not (is_float and operator_of(node).rstrip("_") in _ARITHMETIC):
            yield from (abs(each) for each in tree_leaves((node.args, node.kwargs)) if type(each) is int)
    kept = (each.values for each in program.inputs.values() if each.keeps_values and each.values is not None)
    for values in (*kept, *program.constants.values()):
        if not values.is_floating_point() and values.numel():
            yield int(values.long().abs().max())
    yield from (abs(end) for each in program.inputs.values() for end in each.span or ())


def _sums(node: Node, axes: Axes) -> Iterator[str]:
    """The length of the sums of each GEMM that a weight is an operand of."""
    for user in filter(is_aten, node.users):
        name, operands = operator_of(user), operands_of(user)
        if name == "einsum":
            terms, _, result = operands["equation"].replace(" ", "").partition("->")
            term = terms.split(",")[operands["tensors"].index(node)]
            summed = [f"({size})" for letter, size in zip(term, axes.shape(node), strict=False) if letter not in result]
            yield from [" * ".join(summed)] if summed and result and "." not in term else ()
        elif name in _SUMMED and node is not operands.get("x" if name == "addmm" else "bias"):
            factor, axis = _SUMMED[name]
            yield axes.shape(operands[factor])[axis]
        elif user.target.is_view or name in ("_to_copy", "type_as"):
            yield from _sums(user, axes)
