"""A module with the tensors that it is called on, and how it is run on others."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kforge.compiler.frontend.torch.names import Names
from kforge.compiler.frontend.torch.recurrence import Recurrences
from kforge.compiler.frontend.torch.sampling import sample_of
from kforge_toolchain.dialect.wide import Tensor, Wide, defaults
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import DType

Role = Literal["argument", "parameter", "buffer"]

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_COUNTS = (0, 1 << 40)  # of batches
_DROPOUTS = tuple(getattr(torch.nn.functional, f"dropout{rank}") for rank in ("", "1d", "2d", "3d"))


@dataclass(frozen=True)
class Given:
    """A tensor that `forward` reads. `key` is its path in the module, and `values` is the real tensor, where known.

    A large one may have only a `sample`, unless it `keeps_values`.
    `span` is the [low, high) that the user gave for integers. A `frozen` argument has no gradient.
    """

    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: Any
    key: str = ""
    values: Tensor | None = None
    slots: tuple[str, ...] = ()  # `key`, and the paths that are tied to it
    span: tuple[int, int] | None = None
    frozen: bool = False

    @property
    def keeps_values(self) -> bool:
        """A buffer, such as a mask or a table of angles, is also checked with the values that it has."""
        return self.role == "buffer" and not self.key.endswith(STATISTICS)

    @property
    def sample(self) -> Tensor | None:
        return None if self.values is None else sample_of(self.values)

    @property
    def learns(self) -> bool:
        """Whether it can have a gradient."""
        wants = self.role == "argument" or (self.values is not None and self.values.requires_grad)
        return bool(wants and self.dtype.is_floating_point and not self.frozen)

    @property
    def stored(self) -> DType:
        return stored_type(self.dtype, f"`{self.key or self.name}`")


def stored_type(dtype: Any, what: str) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in tuple(DType):
        raise InputError(f"{what} is {name}, and a task's tensors are one of {', '.join(DType)}")
    return DType(name)


@dataclass(frozen=True)
class Example:
    """`call` has `forward`'s arguments: a `Given`, a tuple of them or a plain value, by position or keyword.

    With `batched`, the first axis of each argument and result stands for any leading axes. `returned` gathers the
    forms of what `forward` has returned, with `{}` for a tensor. `updated` names the arguments and running
    statistics that it overwrites, and `untracked` the batch norms whose statistics were taken away. `dtype` is
    the task's, where known.
    """

    path: Path
    module: Any
    call: dict[int | str, Any]
    state: tuple[Given, ...]
    batched: bool = False
    returned: set[str] = field(default_factory=set)
    updated: tuple[str, ...] = ()
    untracked: tuple[str, ...] = ()
    dtype: DType | None = None

    @classmethod
    def of(cls, path: Path, module: Any, call: dict[int | str, Any]) -> Self:
        """Parameters take the type of 16-bit arguments, as under autocast, but for a norm that keeps statistics."""
        example = cls(path, module, call, ())
        if not example.arguments:
            raise InputError("its `forward` is given no tensor")
        narrow = next((each.dtype for each in example.arguments if each.dtype in (torch.float16, torch.bfloat16)), None)
        names, state = Names(*(each.name for each in example.arguments)), []
        _attributes_to_buffers(module)
        parameters = dict(module.named_parameters())
        for key, values in (parameters | dict(module.named_buffers())).items():
            owner = module.get_submodule(key.rpartition(".")[0])
            is_tracking = owner.training and getattr(owner, "running_mean", None) is not None
            dtype = narrow if narrow and values.dtype == torch.float32 and not is_tracking else values.dtype
            span = _COUNTS if key.endswith(STATISTICS[-1]) else None
            role: Role = "parameter" if key in parameters else "buffer"
            slots = tuple(slot for slot, held in _slots(module) if held is values)
            state.append(Given(names.fresh(key), role, tuple(values.shape), dtype, key, values, slots, span))
        return replace(example, state=tuple(state))

    @property
    def name(self) -> str:
        return type(self.module).__name__

    @property
    def arguments(self) -> tuple[Given, ...]:
        return tuple(each for each in tree_leaves(self.call) if isinstance(each, Given))

    @property
    def tensors(self) -> tuple[Given, ...]:
        return self.arguments + self.state

    def run(self, *calls: Mapping[str, Tensor]) -> list[Tensor]:
        """The results of the last of these calls. Each has tensors in place of the module's arguments and its own."""
        with restored(self.module):
            return [self.call_once(tensors) for tensors in calls][-1]

    def call_once(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """What `forward` returns, and then each tensor that it has overwritten and not returned."""
        call = tree_map_only(Given, lambda each: tensors[each.name], self.call)
        positional = tuple(value for at, value in call.items() if isinstance(at, int))
        named = {at: value for at, value in call.items() if isinstance(at, str)}
        state = {key: tensors[each.name] for each in self.state if each.name in tensors for key in each.slots}
        with _Plain(), Recurrences():
            result = torch.func.functional_call(self.module, state, positional, named, tie_weights=False)
        results: list[Tensor] = []
        self.returned.add(_form(result, results))
        if not results:
            raise InputError("its `forward` returns no tensor; return one, or a tuple of them")
        return results + [tensors[name] for name in self.updated if all(x is not tensors[name] for x in results)]

    def run_wide(self, *calls: Mapping[str, Tensor]) -> list[Tensor]:
        """In float64, on float64 and int64 tensors. Arguments are left as they are. Integers take their own types.

        The calls may leave out the module's tensors that no result depends on.
        """
        own = {each.name: each.dtype for each in self.tensors if not each.dtype.is_floating_point}
        arguments = {*(each.name for each in self.arguments), *self.updated}
        idle = {each.name: _idle(each) for each in self.state if each.name not in calls[0]}

        def given(call: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return idle | {name: x.to(own.get(name, x.dtype), copy=name in arguments) for name, x in call.items()}

        with defaults("cpu"), Wide():
            return self.run(*map(given, calls))

    def reshaped(self, shapes: Sequence[tuple[int, ...]]) -> Self:
        """With arguments of these shapes."""
        new = {each.name: replace(each, shape=shape) for each, shape in zip(self.arguments, shapes, strict=True)}
        return replace(self, call=tree_map_only(Given, lambda each: new[each.name], self.call))


def _form(result: Any, tensors: list[Tensor]) -> str:
    """The result as Python, with `{}` for each tensor. Those are added to `tensors`."""
    if isinstance(result, torch.Tensor):
        tensors.append(result)
        return "{}"
    if isinstance(result, tuple | list):
        return f"({', '.join([_form(each, tensors) for each in result])}{',' * (len(result) == 1)})"
    if result is not None:
        what = type(result).__name__
        raise InputError(f"its `forward` returns a {what} where a tensor is needed; return one, or a tuple of them")
    return "None"


def _idle(given: Given) -> Tensor:
    """`forward` may still compute with it, and drop what that gives."""
    assert given.values is not None
    values = sample_of(given.values)[0] if given.values.is_meta else given.values.detach()
    return (values.double() if values.is_floating_point() else values).expand(given.shape)


@contextlib.contextmanager
def restored(module: Any) -> Iterator[None]:
    """A table that the module caches in one trial would have the wrong type or size in the next."""
    before = [(held, dict(held)) for part in module.modules() for held in (vars(part), part._buffers)]
    try:
        yield
    finally:
        for held, contents in before:
            held.clear()
            held.update(contents)


def _slots(module: Any) -> Iterator[tuple[str, Tensor]]:
    """Each place that holds a tensor, once. PyTorch would not restore a layer that it is given under two names."""
    for path, part in module.named_modules():
        yield from part.named_parameters(path, recurse=False, remove_duplicate=False)
        yield from part.named_buffers(path, recurse=False, remove_duplicate=False)


def _attributes_to_buffers(module: Any) -> None:
    """A tensor that is a plain attribute becomes an input like any other."""
    for part in module.modules():
        for name, value in list(vars(part).items()):
            if isinstance(value, torch.Tensor) and value.ndim:
                delattr(part, name)
                part.register_buffer(name, value.detach(), persistent=False)


class _Plain(TorchFunctionMode):  # type: ignore[misc]
    """Frees a norm's sizes where its weight gives them, and RMSNorm's default `eps` from the type that it runs in.

    `.data` becomes `detach`, since a trace would take it for a constant. A dropout that is off gives its
    very operand, as it does in PyTorch, where a trace would give a copy and so lose a write to it.
    """

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function in _DROPOUTS and not (kwargs["training"] and kwargs["p"]):
            return args[0]
        if function in (torch.nn.functional.layer_norm, torch.nn.functional.rms_norm):
            x, sizes, *rest = args
            if (weight := kwargs.get("weight")) is not None:
                is_traced = any(isinstance(size, torch.SymInt) for size in x.shape)
                args = (x, (x if is_traced else weight).shape[-len(sizes) :], *rest)
            if kwargs.get("eps", 0) is None:
                kwargs["eps"] = torch.finfo(torch.float32).eps
        return function(*args, **kwargs)
