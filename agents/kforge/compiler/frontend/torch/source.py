"""Makes the example from a user's file: a class and `--input`s, or a KernelBench problem."""

import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kforge.compiler.frontend.torch.errors import blaming
from kforge.compiler.frontend.torch.example import Example, Given
from kforge.compiler.frontend.torch.names import Names
from kforge.compiler.frontend.torch.sampling import without_data
from kforge_toolchain.dialect.wide import Tensor
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import DType
from kforge_toolchain.text import suggest

# Sizes, type, and integers' [low, high); or None for an argument that is None. `NAME.0` is the first of a tuple.
Inputs = Mapping[str, tuple[tuple[int, ...], DType, tuple[int, int] | None] | None]

_SEED = 0
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def module_example(path: Path, text: str, expression: str, inputs: Inputs) -> Example:
    """`expression` is Python among the file's names. It gives a module, or what makes one when it is called."""
    names = run_file(path, text, beside=True)
    module = _module(path, names, expression)
    if inputs:
        return Example.of(path, module, _call(module, inputs))
    if "get_inputs" not in names:
        first = next(iter(parameters_of(module)), "x")
        raise InputError(f"give the shape and type of each argument, like --input {first}=8192x64:bfloat16")
    return Example.of(path, module, _problem_call(path, names, module))


def problem_example(path: Path, text: str) -> Example:
    """That benchmark looks only at what `forward` returns, so batch norm keeps no statistics here."""
    names = run_file(path, text, beside=False)
    if "get_inputs" not in names:
        raise InputError("it has no `get_inputs`; define it, to return a list of `forward`'s arguments")
    module = _module(path, names, "Model")
    untracked = []
    for name, part in module.named_modules():
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.training and part.track_running_stats:
            part.track_running_stats, part.running_mean, part.running_var = False, None, None
            untracked.append(name)
    return replace(Example.of(path, module, _problem_call(path, names, module)), untracked=tuple(untracked))


def run_file(path: Path, text: str, beside: bool) -> dict[str, Any]:
    """With `beside`, the file may import those beside it, and those of its package."""
    file = types.ModuleType("_kforge_source")
    file.__file__ = str(path)
    if beside:
        root = folder = path.absolute().parent
        while (root / "__init__.py").is_file() and root != root.parent:
            root = root.parent
        file.__package__ = ".".join(folder.relative_to(root).parts)
        sys.path += [str(folder), str(root), str(Path.cwd())]
    sys.modules[file.__name__] = file  # a dataclass looks its module up
    torch.manual_seed(_SEED)
    with blaming("it", path), mock.patch.object(sys, "argv", [str(path)]):  # or its argparse would read kforge's
        exec(compile(text, str(path), "exec"), vars(file))
    return vars(file)


def _module(path: Path, names: dict[str, Any], expression: str) -> Any:
    if expression.isidentifier() and expression not in names:
        classes = [name for name, each in names.items() if isinstance(each, type) and issubclass(each, torch.nn.Module)]
        hint = suggest(expression, classes) if classes else "it defines no nn.Module"
        raise InputError(f"it has no {expression!r}; {hint}")

    def make() -> Any:
        made = eval(expression, names)
        if callable(made) and not isinstance(made, torch.nn.Module):
            arguments = names["get_init_inputs"]() if "get_init_inputs" in names else []
            try:
                inspect.signature(made).bind(*arguments)
            except TypeError as error:
                remedy = f"give its arguments in Python, like --from '{path.name}:{expression}(64, 128)'"
                remedy = "correct `get_init_inputs`" if "get_init_inputs" in names else remedy
                raise InputError(f"{expression} cannot be made: {error}; {remedy}") from None
            made = made(*arguments)
        if not isinstance(made, torch.nn.Module):
            raise InputError(f"`{expression}` gives a {type(made).__name__}, not an nn.Module")
        if any(map(torch.nn.parameter.is_lazy, made.parameters())):
            raise InputError(f"{expression} has lazy parameters; give its layers their sizes")
        return made.cpu()

    with blaming(f"`{expression}`", path):
        return without_data(make, _held)


def _held(module: Any) -> Iterator[tuple[Tensor, bool]]:
    """Its tensors, each with whether a task needs all its values. Of a parameter of floats it needs only the scale."""
    yield from ((each, not each.is_floating_point()) for each in module.parameters())
    attributes = (value for part in module.modules() for value in vars(part).values())
    yield from ((each, True) for each in (*module.buffers(), *attributes) if torch.is_tensor(each))


def parameters_of(module: Any) -> dict[str, inspect.Parameter]:
    """Those of `forward` that have a name of their own."""
    found = inspect.signature(module.forward).parameters.values()
    return {each.name: each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def _call(module: Any, inputs: Inputs) -> dict[int | str, Any]:
    """In the order of `forward`. A sole input is its first argument, by any name."""
    parameters, names = parameters_of(module), Names()
    given: dict[str, Any] = {}
    for key, each in inputs.items():
        name, _, place = key.partition(".")
        value = each and Given(names.fresh(key), "argument", each[0], getattr(torch, each[1].value), span=each[2])
        before = given.get(name, ())
        if not isinstance(before, tuple) or (place or "0") != str(len(before)):
            raise InputError(f"--input names {key!r} out of turn; give a tuple as {name}.0, {name}.1 and so on")
        given[name] = (*before, value) if place else value
    if not parameters:
        return dict(enumerate(given.values()))
    if len(given) == 1 and given.keys().isdisjoint(parameters):
        given = dict(zip(parameters, given.values(), strict=False))
    for name in given.keys() - parameters.keys():
        raise InputError(f"--input names {name!r}, which its `forward` does not take; {suggest(name, parameters)}")
    call: dict[int | str, Any] = {}
    for position, (name, parameter) in enumerate(parameters.items()):
        if given.get(name, ...) is None and parameter.default not in (None, parameter.empty):
            raise InputError(f"--input makes {name!r} None, which is not its default; read a wrapper that passes that")
        if name in given:
            call[position if position == len(call) and parameter.kind in _BY_POSITION else name] = given[name]
        elif parameter.default is parameter.empty:
            remedy = f"add one like --input {name}=8192x64:bfloat16, or --input {name}=None"
            raise InputError(f"its `forward` also takes {name!r}; {remedy}")
    return call


def _problem_call(path: Path, names: dict[str, Any], module: Any) -> dict[int | str, Any]:
    with blaming("`get_inputs`", path):
        values = without_data(names["get_inputs"], lambda made: [(x, False) for x in made if torch.is_tensor(x)])
    if not isinstance(values, list | tuple):
        raise InputError(f"`get_inputs` returns a {type(values).__name__}; return a list of `forward`'s arguments")
    wanted, fresh = [*parameters_of(module), *["x"] * len(values)], Names().fresh

    def given(name: str, x: Tensor) -> Given:
        return Given(fresh(name), "argument", tuple(x.shape), x.dtype, values=x if x.is_meta else x.cpu())

    return {at: given(wanted[at], x) if torch.is_tensor(x) else x for at, x in enumerate(values)}
