"""The key `module` of a task: what a drop-in must know of the module that it stands for."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kforge.compiler.frontend.torch import effects
from kforge.compiler.frontend.torch.capture import Node, is_aten, operands_of
from kforge.compiler.frontend.torch.draft import Draft
from kforge.compiler.frontend.torch.example import Example, Given
from kforge.compiler.frontend.torch.ranges import range_of
from kforge.compiler.frontend.torch.source import parameters_of
from kforge_toolchain.task.dims import names_in
from kforge_toolchain.task.module import Module, Unused, Widened

# Operands that no constructor works out from a size.
_PLAIN = {*"dim dim0 dim1 dims start_dim end_dim eps reduction ignore_index momentum p dropout_p exponent".split()}
_PLAIN |= {"chunks", "ord", "correction", "padding_idx"}
_ENDLESS = 2**62


def module_of(draft: Draft, widened: Widened | None) -> Module:
    """`widened` is None where the module fails under autocast."""
    example, inputs = draft.example, draft.program.inputs.values()
    arguments = [node for node, each in draft.program.inputs.items() if each.role == "argument"]
    leading = {(*draft.axes.shape(node), "")[0] for node in (*arguments, *draft.program.results)}
    is_batched = example.batched and len(leading) == 1 and leading <= draft.axes.sizes.keys()
    state = example.module.state_dict(keep_vars=True)
    held = {id(each.values): each for each in inputs if each.role != "argument"}
    returned = effects.returned(example)
    results = draft.outputs[: len(returned)]
    updated = _updated(draft, returned)
    return Module(
        name=example.name if example.name.isascii() and example.name.isidentifier() else "Module",
        arguments=tuple(each.name for each in example.arguments),
        results=results,
        parameters={each.name: each.key for each in inputs if each.role == "parameter"},
        buffers={each.name: each.key for each in inputs if each.role == "buffer"},
        batch=leading.pop() if is_batched else None,
        tied={key: each.name for key, x in state.items() if (each := held.get(id(x))) and each.key != key},
        widened=widened or {},
        modes=effects.modes(example),
        signature=_signature(example),
        declared=_declared(example.module),
        returns=_returns(example, results),
        non_persistent=tuple(each.name for each in inputs if each.keeps_values and each.key not in state),
        frozen=tuple(x.name for x in inputs if x.role == "parameter" and x.dtype.is_floating_point and not x.learns),
        updated=updated,
        aliases=_aliases(results, returned, updated),
        clamped=_clamped(draft),
        fixed=_fixed(draft),
        unused={key: _unused(x) for key, x in state.items() if id(x) not in held and isinstance(x, torch.Tensor)},
        obstacle=next(_obstacles(draft), "`forward` fails under autocast" if widened is None else None),
    )


def _signature(example: Example) -> dict[str, str]:
    """Empty where `forward` takes just the task's arguments, or names no parameters."""
    parameters = parameters_of(example.module)
    names = list(parameters)
    if any(isinstance(at, int) and at >= len(names) for at in example.call):
        return {}
    given = {names[at] if isinstance(at, int) else at: each for at, each in example.call.items()}
    found = {name: _pattern(given.get(name, each.default)) for name, each in parameters.items()}
    return {} if list(found.items()) == [(each.name, each.name) for each in example.arguments] else found


def _declared(module: Any) -> str | None:
    found = inspect.signature(module.forward).parameters.values()
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in found])
    return None if all(each.kind is each.POSITIONAL_OR_KEYWORD for each in found) else str(bare)[1:-1]


def _pattern(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_pattern, value))}{',' * (len(value) == 1)})"
    is_literal = value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    return value.name if isinstance(value, Given) else repr(value) if is_literal else "..."


def _returns(example: Example, results: Sequence[str]) -> str | None:
    form, flat = min(example.returned), f"({', '.join(results)})" if results[1:] else results[0]
    pattern = form.format(*results) if form.count("{}") == len(results) else flat
    return None if pattern == flat else pattern


def _updated(draft: Draft, returned: Sequence[str | int]) -> dict[str, str]:
    """The new values of an argument that is not returned follow the results."""
    sources = [*returned, *(name for name in draft.example.updated if name not in returned)]
    return {name: draft.outputs[sources.index(name)] for name in draft.example.updated}


def _aliases(results: Sequence[str], returned: Sequence[str | int], updated: Mapping[str, str]) -> dict[str, str]:
    sources = {name: x if isinstance(x, str) else results[x] for name, x in zip(results, returned, strict=True)}
    return {name: source for name, source in sources.items() if source != name and name not in updated.values()}


def _clamped(draft: Draft) -> dict[str, tuple[str, str]]:
    """A drop-in reads the sizes in an end off the axes of its tensors."""
    axes = {axis for node in draft.program.inputs for axis in draft.axes.shape(node)}
    spans = {
        each.name: range_of(node, each, draft.axes, draft.domain.shortest)
        for node, each in draft.program.inputs.items()
        if each.role == "argument" and not each.dtype.is_floating_point and each.dtype != torch.bool
    }
    return {name: x.clamped for name, x in spans.items() if x.clamped and axes.issuperset(names_in(x.clamped[1]))}


def _unused(values: Any) -> Unused:
    dtype = str(values.dtype).removeprefix("torch.")
    return Unused(shape=tuple(values.shape), dtype=dtype, parameter=isinstance(values, torch.nn.Parameter))


def _fixed(draft: Draft) -> dict[str, int]:
    """Every size of its own tensors, if it computes with a number at all. Nothing tells where that came from."""
    program = draft.program
    if not (program.constants or any(map(_has_number, program.steps))):
        return {}
    return {name: size for name, size in draft.axes.sizes.items() if name in draft.held_dimensions}


def _has_number(node: Node) -> bool:
    if not is_aten(node):
        return False
    operands = operands_of(node)
    for declared in node.target._schema.arguments:
        value = operands[declared.name]
        if declared.name not in _PLAIN and value != declared.default_value:
            numbers = [x for x in (value if isinstance(value, list | tuple) else [value]) if type(x) in (int, float)]
            if any(each not in (-1, 0, 1) and abs(each) < _ENDLESS for each in numbers):
                return True
    return False


def _obstacles(draft: Draft) -> Iterator[str]:
    example = draft.example
    if len(example.returned) > 1:
        yield "`forward` does not always return its results in the same form"
    saved = example.module.state_dict()
    for each in draft.program.inputs.values():
        if each.role != "argument" and each.key not in saved and not each.keeps_values:
            yield f"`{each.key}` is not in the state_dict"
    for path in example.untracked:
        yield f"`{path}` updates its running statistics, which the task leaves out"
    yield from effects.obstacles(example)
