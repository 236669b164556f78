"""The task file of a module, as text."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.numpy
import torch

from kforge.compiler.frontend.torch.axes import Axes
from kforge.compiler.frontend.torch.capture import Program
from kforge.compiler.frontend.torch.draws import Domain, drawing
from kforge.compiler.frontend.torch.example import Example, Given, stored_type
from kforge_toolchain.task import DType
from kforge_toolchain.task.dims import names_in
from kforge_toolchain.task.module import Module

FIXED = "fixed_size"  # the one dimension of a task whose sizes are all numbers


@dataclass(frozen=True)
class Draft:
    """`stem` names the files. Without `numpy`, the reference is `pytorch`, which else is the peer."""

    example: Example
    program: Program
    axes: Axes
    outputs: tuple[str, ...]
    stem: str
    pytorch: str
    domain: Domain
    numpy: str | None = None
    why_not_numpy: str = ""
    constraints: tuple[str, ...] = ()
    backward: bool = False
    module: Module | None = None

    @property
    def file_name(self) -> str:
        return f"{self.stem}.yaml"

    @property
    def data_name(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def data(self) -> bytes | None:
        """The values of its buffers."""
        kept = {each.name: _fitted(each) for each in self.program.inputs.values() if each.keeps_values}
        wide = {
            name: x.detach().to(torch.float32 if x.is_floating_point() else torch.int64) for name, x in kept.items()
        }
        return safetensors.numpy.save({name: x.contiguous().numpy() for name, x in wide.items()}) if kept else None

    @property
    def dtype(self) -> DType:
        """The narrowest of its arguments' float types, or else of its parameters'."""
        floats = [each for each in self.program.inputs.values() if each.dtype.is_floating_point]
        floats = [each for each in floats if each.role == "argument"] or floats
        narrowest = min((each.stored for each in floats), key=lambda dtype: dtype.size, default=DType.FLOAT32)
        return self.example.dtype or narrowest

    @property
    def gradients(self) -> list[str]:
        return [each.name for node, each in self.program.inputs.items() if each.learns and node.users]

    @property
    def held_dimensions(self) -> set[str]:
        """Those of the module's own tensors."""
        own = (node for node, each in self.program.inputs.items() if each.role != "argument")
        return {name for node in own for axis in self.axes.shape(node) for name in names_in(axis)}

    @property
    def dynamic(self) -> list[str]:
        """Batches and lengths: the dimensions that only arguments have, but for the width of a row of floats."""
        varying = set[str]()
        for node, given in self.program.inputs.items():
            shape = self.axes.shape(node)
            axes = shape[:-1] if given.dtype.is_floating_point and shape[1:] else shape
            varying.update(*map(names_in, axes))
        return [name for name in self.axes.sizes if name in varying - self.held_dimensions]

    @property
    def text(self) -> str:
        return "\n".join(self._lines()) + "\n"

    def _lines(self) -> Iterator[str]:
        program, sizes, constraints = self.program, self.axes.sizes, [*self.axes.constraints, *self.constraints]
        if not sizes:  # a task has a dimension
            sizes, constraints = {FIXED: 1}, [f"{FIXED} == 1"]
        about = f"The PyTorch module {self.example.name} of {self.example.path.name}."
        about += f" Its reference is not in NumPy, as {self.why_not_numpy}." * bool(self.why_not_numpy)
        yield f"description: {_scalar(about)}"
        yield f"dtype: {self.dtype}"
        yield from ("shapes:", f"  main: {_flow(sizes)}")
        yield from ["constraints:", *(f"  - {each}" for each in constraints)] if constraints else ()
        yield from [f"dynamic: {_list(self.dynamic)}"] if self.dynamic else ()
        yield "inputs:"
        for node, given in program.inputs.items():
            keys = drawing(node, given, self.axes, self.domain, self.data_name)
            yield self._tensor(given.name, self.axes.shape(node), given.stored, keys)
        yield "outputs:"
        for name, node in zip(self.outputs, program.results, strict=True):
            yield self._tensor(name, self.axes.shape(node), stored_type(node.meta["val"].dtype, "its result"), {})
        if self.numpy:
            yield from (_block("reference", self.numpy), _block("peer", self.pytorch))
        else:
            yield from ("dialect: pytorch", _block("reference", self.pytorch))
        if self.module:
            yield from _module(self.module)
        if self.backward:
            yield from ("backward:", f"  gradients: {_list(self.gradients)}")
            constant = [name for name, x in zip(self.outputs, program.results, strict=True) if x in program.statistics]
            yield from [f"  constant: {_list(constant)}"] if constant else ()

    def _tensor(self, name: str, shape: Sequence[str], dtype: DType, keys: Mapping[str, str]) -> str:
        keys = {**({} if dtype is self.dtype else {"dtype": dtype.value}), **keys}
        return f"  {name}: {_flow({'shape': _list(shape), **keys}) if keys else _list(shape)}"


def _module(module: Module) -> Iterator[str]:
    """A mapping of `state_dict` keys has a line for each."""
    yield "module:"
    for key, value in module.model_dump(mode="json", exclude_none=True).items():
        if value and key in ("parameters", "buffers", "tied", "unused"):
            yield from (f"  {key}:", *(f"    {_scalar(name)}: {_plain(each)}" for name, each in value.items()))
        elif value or key == "modes":
            yield f"  {key}: {_plain(value)}"


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return _flow({_scalar(key): _plain(each) for key, each in value.items()})
    if isinstance(value, list):
        return _list([_plain(each) for each in value])
    return _scalar(value) if isinstance(value, str) else json.dumps(value)


def _scalar(text: str) -> str:
    return (
        text
        if re.fullmatch(r"\w([\w. ]*[\w.])?", text, re.ASCII)
        else json.dumps(text.encode(errors="replace").decode())
    )


def _list(words: Sequence[str]) -> str:
    return f"[{', '.join(words)}]"


def _flow(entries: Mapping[str, object]) -> str:
    return f"{{{', '.join(f'{key}: {value}' for key, value in entries.items())}}}"


def _block(key: str, code: str) -> str:
    return f"{key}: |\n{textwrap.indent(code.rstrip(), '  ')}"


def _fitted(given: Given) -> Any:
    """A mask's fill that its 16-bit type cannot hold becomes -inf, as in PyTorch."""
    values: Any = given.values
    return values.where(values.to(given.dtype) != -torch.inf, -torch.inf) if values.is_floating_point() else values
