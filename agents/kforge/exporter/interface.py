"""What the PyTorch part of an export needs to know beside its kernels' own specs: `pytorch/interface.json`."""

import keyword
from typing import Any

from kforge.exporter.batch import find_batch
from kforge.exporter.formulas import equations
from kforge.exporter.operators import constructor_numbers, has_modes
from kforge.exporter.package.sizes import solve
from kforge.exporter.prepared import Prepared
from kforge_toolchain.task import Task, patterns
from kforge_toolchain.task.backward import gradient_name

_OWN_NAMES = ("run", "op", "backward_op")


def interface(name: str, task: Task, prepared: Prepared, *kernels: tuple[Task, str]) -> dict[str, Any]:
    """`kernels` are the task itself or a pair's two, each with the path of its spec.json in the export."""
    batch = _batch(task, prepared)
    forward, *backward = ({"spec": spec, "open": _open_dimensions(own)} for own, spec in kernels)
    results = [tensor.name for tensor in task.outputs]
    moving = (
        [*task.backward.gradients, *(x for x in results if x not in task.backward.constant)] if task.backward else []
    )
    gradients = {each: gradient_name(each) for each in moving}
    return {
        "name": name,
        "results": results,
        "batch": batch,
        "forward": forward,
        "backward": backward[0] | {"gradients": gradients} if backward else None,
        "module": _module(task, batch["name"] if batch else None),
    }


def drop_in_name(task: Task) -> str | None:
    """The name of the export's module: the original's, where Python and the export leave it free."""
    if task.module is None or task.module.obstacle:
        return None
    name = task.module.name
    if not name.isidentifier():
        return "Module"
    return f"{name}Module" if name in _OWN_NAMES or name.startswith("_") or keyword.iskeyword(name) else name


def drop_in_call(task: Task) -> str:
    """The arguments of a call, as Python."""
    if task.module is None or not task.module.signature:
        return ", ".join(task.module.arguments if task.module else ())
    return ", ".join(f"{name}={text}" for name, text in task.module.signature.items() if patterns.names(text))


def module_notes(task: Task) -> list[str]:
    if task.module and task.module.obstacle:
        return [f"It has no drop-in: {task.module.obstacle}"]
    if task.module and task.module.modes is None:
        return ["Its task does not say which modes of the module matter; `sharing` finds that out from the original."]
    return []


def _batch(task: Task, prepared: Prepared) -> dict[str, Any] | None:
    """A module's word on leading axes stands, since it may take none where its rows are independent all the same."""
    stated = task.module and task.module.batch
    name = stated or find_batch(task, prepared.rowwise)
    if not any(tensor.shape[:1] == (name,) for tensor in task.inputs):
        return None
    return {
        "name": name,
        "size": next(iter(task.shapes.values()))[str(name)],
        "many": bool(stated) or task.module is None,
        "empty": all(tensor.shape[:1] == (name,) for tensor in task.outputs),
    }


def _open_dimensions(task: Task) -> list[str]:
    """Those that the inputs' shapes do not settle."""
    spec = {"dimensions": task.dimensions, "equations": equations(task)}
    spec["tensors"] = {tensor.name: {"shape": tensor.shape} for tensor in task.inputs}  # type: ignore[assignment]
    known = [solve(spec, {t.name: t.extent(sizes) for t in task.inputs}, {}) for sizes in task.shapes.values()]
    return [name for name in task.dimensions if not all(name in each for each in known)]


def _module(task: Task, batch: str | None) -> dict[str, Any] | None:
    if task.module is None or task.module.obstacle:
        return None
    peer = task.stated_peer
    floats = {tensor.name: tensor.scale for tensor in task.inputs if tensor.dtype.is_float}
    learning = task.backward.gradients if task.backward else floats
    return {
        **vars(task.module),
        "unused": {key: each.model_dump() for key, each in task.module.unused.items()},
        "modes": _modes(task),
        "numbers": constructor_numbers(peer or task.reference),
        "peer": peer,
        "derived": bool(task.backward and not task.backward.reference),  # its gradients are autograd's
        "reference": task.reference if task.dialect == "numpy" else None,
        "expressions": {tensor.name: tensor.expression.strip() for tensor in task.inputs if tensor.expression},
        "batch": batch,
        "sizes": next(iter(task.shapes.values())),
        "scales": floats,
        "trained": [name for name in learning if name not in task.module.frozen],
    }


def _modes(task: Task) -> dict[str, str]:
    """Where the task does not say, its operators show a module that was read in evaluation mode."""
    assert task.module
    if task.module.modes is not None:
        return dict(task.module.modes)
    statistics = any(key.endswith("running_mean") for key in task.module.buffers.values())
    return {"": "eval"} if statistics or has_modes(task.stated_peer or "") else {}
