"""The task file of a module, as text."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.numpy
import torch

from kforge.ops.pytorch.axes import Axes
from kforge.ops.pytorch.capture import Program
from kforge.ops.pytorch.draws import Domain, drawing
from kforge.ops.pytorch.example import Example, stored_type
from kforge_toolchain.task import DType
from kforge_toolchain.task.module import Widened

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
    names_module: bool = True
    widened: Widened = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return f"{self.stem}.yaml"

    @property
    def data_name(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def data(self) -> bytes | None:
        """The values of its buffers."""
        kept: dict[str, Any] = {each.name: each.values for each in self.program.inputs.values() if each.keeps_values}
        wide = {
            name: x.detach().to(torch.float32 if x.is_floating_point() else torch.int64) for name, x in kept.items()
        }
        return safetensors.numpy.save({name: x.contiguous().numpy() for name, x in wide.items()}) if kept else None

    @property
    def dtype(self) -> DType:
        """The narrowest of its arguments' float types, or else of its parameters'."""
        floats = [each for each in self.program.inputs.values() if each.dtype.is_floating_point]
        floats = [each for each in floats if each.role == "argument"] or floats
        return min((each.stored for each in floats), key=lambda dtype: dtype.size, default=DType.FLOAT32)

    @property
    def gradients(self) -> list[str]:
        return [each.name for node, each in self.program.inputs.items() if each.learns and node.users]

    @property
    def tied(self) -> dict[str, str]:
        """The further keys of the `state_dict` that hold an input, as those of tied weights do."""
        held = {id(each.values): each for each in self.program.inputs.values() if each.role != "argument"}
        state = self.example.module.state_dict(keep_vars=True)
        return {key: each.name for key, x in state.items() if (each := held.get(id(x))) and each.key != key}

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
        if self.names_module:
            yield from self._module()
        if self.backward:
            yield from ("backward:", f"  gradients: {_list(self.gradients)}")

    def _tensor(self, name: str, shape: Sequence[str], dtype: DType, keys: Mapping[str, str]) -> str:
        keys = {**({} if dtype is self.dtype else {"dtype": dtype.value}), **keys}
        return f"  {name}: {_flow({'shape': _list(shape), **keys}) if keys else _list(shape)}"

    def _module(self) -> Iterator[str]:
        inputs, name = self.program.inputs.values(), self.example.name
        yield from ("module:", f"  name: {name if name.isascii() and name.isidentifier() else 'Module'}")
        yield f"  arguments: {_list([each.name for each in self.example.arguments])}"
        yield f"  results: {_list(self.outputs)}"
        for role in ("parameter", "buffer"):
            if held := [f"    {each.name}: {_scalar(each.key)}" for each in inputs if each.role == role]:
                yield from (f"  {role}s:", *held)
        arguments = [node for node, each in self.program.inputs.items() if each.role == "argument"]
        leading = {(*self.axes.shape(node), "")[0] for node in (*arguments, *self.program.results)}
        if self.example.batched and len(leading) == 1 and leading <= self.axes.sizes.keys():
            yield f"  batch: {leading.pop()}"
        if tied := [f"    {_scalar(key)}: {name}" for key, name in self.tied.items()]:
            yield from ("  tied:", *tied)
        if widened := {name: by if isinstance(by, str) else _list(by) for name, by in self.widened.items()}:
            yield f"  widened: {_flow(widened)}"


def _scalar(text: str) -> str:
    return text if re.fullmatch(r"\w[\w. ]*\S", text, re.ASCII) else json.dumps(text.encode(errors="replace").decode())


def _list(words: Sequence[str]) -> str:
    return f"[{', '.join(words)}]"


def _flow(entries: Mapping[str, object]) -> str:
    return f"{{{', '.join(f'{key}: {value}' for key, value in entries.items())}}}"


def _block(key: str, code: str) -> str:
    return f"{key}: |\n{textwrap.indent(code.rstrip(), '  ')}"
