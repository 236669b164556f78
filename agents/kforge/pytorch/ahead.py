"""`kforge optimize FILE.py:NAME`: runs one step of a model through the back end, so that training finds its winners."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchRuntimeError
from torch.utils._pytree import tree_leaves, tree_map_only

from kforge.compiler.frontend.torch.errors import blaming
from kforge.compiler.frontend.torch.source import run_file
from kforge.exporter.package.pytorch.habits import quiet
from kforge.pytorch.backend import Compilers, compiled, name_of, refuse_compiled
from kforge.pytorch.operators import value_of
from kforge.pytorch.outline import hint
from kforge.pytorch.session import Session
from kforge.pytorch.steps import is_small
from kforge.runs.group.model import ModelResult
from kforge.workflows.inputs.problems import naming, read_source
from kforge.workflows.model.winners import ending
from kforge_toolchain.errors import InputError, KforgeError
from kforge_toolchain.text import suggest

_AUTOCAST = {"bfloat16": torch.bfloat16, "bf16": torch.bfloat16, "float16": torch.float16, "fp16": torch.float16}


def optimize_model(
    file: Path,
    expression: str,
    autocast: str | None,
    forward: bool,
    keywords: Mapping[str, Any],
    say: Callable[[str], None],
) -> ModelResult:
    """`expression` is Python among the file's names. `keywords` are those of `kforge.compile`."""
    if autocast is not None and autocast.lower() not in _AUTOCAST:
        raise InputError(f"--autocast takes bfloat16 or float16, not {autocast!r}")
    session = Session.of(keywords)
    session.ahead, session.say = True, say
    on_gpu = torch.cuda.is_available() and not session.where.on_cpu
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    machine = session.machine(device)
    assert machine
    text = read_source(file)
    with naming(file):
        module, args, kwargs = _example(file, text, expression, device)
    refuse_compiled(module)
    if isinstance(module, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise InputError(f"`{expression}` gives TorchScript, which Dynamo cannot read; give the module in Python")
    session.name = name_of(module)
    say(
        f"Device: {machine.device.name}"
        if on_gpu
        else "No GPU: building and checking on the CPU. Nothing will be timed."
    )
    compilers = Compilers.of({}) if on_gpu else Compilers({}, _sketch, _sketch)
    casting = torch.autocast(device.type, _AUTOCAST[autocast.lower()]) if autocast else contextlib.nullcontext()
    try:
        with blaming(f"{file}: its step", file), torch.set_grad_enabled(not forward):
            fast = torch.compile(module, backend=functools.partial(compiled, session, compilers))
            with casting, _own_errors():
                result = fast(*args, **kwargs)
            if not forward:
                _backward(result, on_gpu)
    except KforgeError as error:
        session.stopped(str(error))
        raise
    with (run := session.begun(machine)).opened() as writer:
        writer.log(ending(writer))
    if not run.result.regions:
        say("No region was found: Dynamo's graphs have no GEMM or reduction that kforge takes, in 16 or 32 bits.")
    return run.result


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """Dynamo wraps those of a back end and of an operator, and logs a traceback for the latter."""
    try:
        with quiet():
            yield
    except BackendCompilerFailed as error:
        raise error.inner_exception from None
    except TorchRuntimeError as error:
        cause: BaseException = error
        while "FakeTensor(" in str(cause) and (earlier := cause.__cause__ or cause.__context__):
            cause = earlier
        raise cause from None


def _sketch(module: Any, inputs: Any) -> Callable[..., Any]:
    """On the CPU a step is run only to come to its next graph. A large one gives zeros in place of its results."""
    if is_small(module):
        return module.forward  # type: ignore[no-any-return]

    def blank(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return hint(value) if isinstance(value, torch.SymInt) else value
        shape, strides = ([*map(hint, sizes)] for sizes in (value.shape, value.stride()))
        memory = torch.zeros(hint(value.untyped_storage().nbytes()) // value.element_size(), dtype=value.dtype)
        return memory.requires_grad_(value.requires_grad).clone().as_strided(shape, strides)

    values = torch.fx.map_arg(module.graph.output_node().args[0], value_of)
    return lambda *_: [*map(blank, values)]


def _example(file: Path, text: str, expression: str, device: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Made on the device by default, and moved there in any case."""
    names = run_file(file, text, beside=True)
    if expression.isidentifier() and expression not in names:
        own = [name for name in names if not name.startswith("_")]
        raise InputError(f"it has no {expression!r}; {suggest(expression, own) if own else 'it defines nothing'}")
    with blaming(f"`{expression}`", file):
        with device:
            made = eval(expression, names)
            made = made() if callable(made) and not isinstance(made, torch.nn.Module) else made
        if not (isinstance(made, tuple | list) and len(made) == 2 and callable(made[0])):
            raise InputError(f"`{expression}` gives a {type(made).__name__}; it must give (module, inputs)")
        module, inputs = made
        if not isinstance(inputs, tuple | list | Mapping | torch.Tensor):
            raise InputError(
                f"its inputs are a {type(inputs).__name__}; give a tuple of arguments or a dict of keywords"
            )
        args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
        args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _moved(x, device), (args, kwargs))
        return module.to(device) if isinstance(module, torch.nn.Module) else module, args, kwargs


def _moved(tensor: Any, device: Any) -> Any:
    return tensor if tensor.device == device else tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def _backward(result: Any, runs: bool) -> None:
    """That of the result's `loss`, or else of all of it. On the CPU it is only looked for."""
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    leaves = tree_leaves(loss if loss is not None else dict(result) if isinstance(result, Mapping) else result)
    if not (moved := [each for each in leaves if isinstance(each, torch.Tensor) and each.requires_grad]):
        raise InputError("its result has no gradient; for the call alone, give --forward")
    if runs:
        torch.autograd.backward(moved, [torch.randn_like(each) for each in moved])
