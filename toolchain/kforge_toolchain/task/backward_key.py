"""Reads a task file's `backward`."""

import textwrap
from collections.abc import Collection
from pathlib import Path

from kforge_toolchain.task.backward import Backward, Saved, gradient_name
from kforge_toolchain.task.document import Value, quote
from kforge_toolchain.task.fields import read_path
from kforge_toolchain.task.model import Task
from kforge_toolchain.task.names import name_problem
from kforge_toolchain.task.passes import backward_task, forward_task, in_forward_problem, incoming, outgoing
from kforge_toolchain.task.tensors import Declared, read_output
from kforge_toolchain.task.trial import parse_code, try_reference
from kforge_toolchain.text import suggest

KEYS = ("gradients", "constant", "saved", "inputs", "reference", "baseline", "in_forward", "max_mib")


def read_backward(value: Value, task: Task, folder: Path, has_baseline: bool) -> tuple[Backward, Path | None]:
    """Also gives the backward pass's baseline, relative to `folder`. `has_baseline` is about the forward pass."""
    if not value.is_mapping and (value.is_list or not value.flag()):
        value.fail("write `backward: true` or `backward: {gradients: [x, w]}`, or remove it for a task that is no pair")
    fields = value.fields(KEYS, "", "`backward`") if value.is_mapping else {}
    gradients = _gradients(fields.get("gradients"), task)
    floats = [tensor.name for tensor in task.outputs if tensor.dtype.is_float]
    constant = _listed(fields.pop("constant"), floats, "output of floats") if "constant" in fields else ()
    plain = Backward(gradients=gradients, constant=constant)
    pair = task.model_copy(update={"backward": plain})
    taken = _taken_names(fields.get("gradients", value), pair)
    max_mib = _positive(fields.pop("max_mib")) if "max_mib" in fields else None
    if "in_forward" in fields and (place := fields.pop("in_forward")).flag():
        if other := next((key for key in ("saved", "inputs", "reference") if key in fields), None):
            place.fail(f"`in_forward` decides what is saved and how it is used; remove it, or `{other}`")
        if problem := in_forward_problem(pair):
            place.fail(f"this pair cannot have `in_forward`: {problem}; remove it")
        baseline = read_path(fields["baseline"], folder) if "baseline" in fields else None
        return plain.model_copy(update={"max_mib": max_mib, "in_forward": True}), baseline
    saved = _saved(fields["saved"], pair, folder, taken) if "saved" in fields else ()
    forward = forward_task(pair, saved)
    known = [tensor.name for tensor in forward.tensors]
    inputs = _listed(fields["inputs"], known, "tensor of the forward pass") if "inputs" in fields else None
    reference = textwrap.dedent(fields["reference"].text()).rstrip() + "\n" if "reference" in fields else None
    if reference:
        parse_code(reference, "reference", place := fields["reference"])
        own = backward_task(pair, forward, reference, inputs)
        given, wanted = ({t.name: Declared(t, place, {"from": place}) for t in ts} for ts in (own.inputs, own.outputs))
        try_reference(own, folder, place, given, wanted)
    elif "baseline" in fields and inputs is None:
        fields["baseline"].fail(
            "a backward kernel fixes what it takes, so `backward` needs `inputs`; list them, like `inputs: [x, w]`, "
            f"from {', '.join(known)}, and declare any other under `saved`"
        )
    is_fixed = has_baseline or fields.keys() - {"gradients"}
    backward = Backward(
        gradients=gradients,
        constant=constant,
        saved=saved if is_fixed else None,
        inputs=inputs,
        reference=reference,
        max_mib=max_mib,
    )
    return backward, read_path(fields["baseline"], folder) if "baseline" in fields else None


def _positive(value: Value) -> float:
    if not (number := value.number()) > 0:
        value.fail(f"{value.what} must be above 0; give the step's memory in MiB, like `max_mib: 2048`")
    return number


def _gradients(value: Value | None, task: Task) -> tuple[str, ...]:
    floats = [tensor.name for tensor in task.inputs if tensor.dtype.is_float]
    return _listed(value, floats, "input of floats") if value else tuple(floats)


def _listed(value: Value, known: Collection[str], kind: str) -> tuple[str, ...]:
    names: list[str] = []
    for entry in value.entries("[x, w]"):
        name = entry.text().strip()
        if name not in known:
            entry.fail(f"{value.what} names {quote(name)}, which is no {kind}; {suggest(name, known)}")
        if name in names:
            entry.fail(f"{value.what} names {quote(name)} twice; remove one")
        names.append(name)
    return tuple(names)


def _taken_names(place: Value, pair: Task) -> set[str]:
    """Those of both passes. It fails where the task can have no backward pass."""
    if updated := [tensor.name for tensor in pair.inputs if pair.writes(tensor.name)]:
        place.fail(f"a pair cannot update {quote(updated[0])} in place; give the output a name of its own")
    if not incoming(pair) or not outgoing(pair):
        place.fail("a backward pass needs an output of floats, and an input of floats that gets a gradient")
    taken = {*pair.dimensions, *pair.scalars, *(tensor.name for tensor in pair.tensors)}
    gradients = {tensor.name for tensor in (*incoming(pair), *outgoing(pair))}
    for tensor in pair.tensors:
        name = gradient_name(tensor.name)
        if name in gradients and (name in taken or name_problem(name)):
            why = "is taken" if name in taken else "is no valid name"
            place.fail(f"the gradient of {tensor.name!r} would be called {name!r}, which {why}; rename {tensor.name!r}")
    return taken | gradients


def _saved(value: Value, pair: Task, folder: Path, taken: Collection[str]) -> tuple[Saved, ...]:
    if value.is_list and not value.node.value:
        return ()
    declared = {}
    for name, each in value.items("saved: {h: [B, H]}", "saved tensor").items():
        if name in taken:
            each.fail(f"{each.what} has a name that is taken; the task's own tensors go under `inputs` alone")
        if problem := name_problem(name):
            each.fail(f"{each.what} {problem}")
        declared[name] = read_output(name, each, pair.dtype, pair.shapes, None)
    saved = tuple(Saved.model_validate(vars(each.tensor)) for each in declared.values())
    if saved:
        try_reference(forward_task(pair, saved), folder, value, {}, declared)
    return saved
