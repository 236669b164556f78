"""A pair as two ordinary tasks."""

import ast
from collections.abc import Collection, Sequence

from kforge_toolchain.frozen import Frozen
from kforge_toolchain.task.backward import Backward, Saved, gradient_name
from kforge_toolchain.task.dtypes import DType
from kforge_toolchain.task.model import Task, Tensor
from kforge_toolchain.task.saved_data import drawn_alone


class Passes(Frozen):
    """`warnings` are about a backward reference that the user wrote."""

    forward: Task
    backward: Task
    warnings: tuple[str, ...] = ()
    in_forward: bool = False  # as in `Backward`

    @property
    def saved(self) -> tuple[str, ...]:
        """What the forward pass writes and the backward pass reads. That may be an output of the pair."""
        return tuple(tensor.name for tensor in self.backward.inputs if self.forward.writes(tensor.name))

    def as_key(self, pair: Task) -> Backward:
        """The `backward` that fixes this split of the pair."""
        assert pair.backward
        own = {tensor.name for tensor in self.forward.tensors}
        return Backward(
            gradients=pair.backward.gradients,
            constant=pair.backward.constant,
            saved=tuple(Saved.model_validate(vars(each)) for each in self.forward.outputs[len(pair.outputs) :]),
            inputs=tuple(tensor.name for tensor in self.backward.inputs if tensor.name in own),
            reference=self.backward.reference,
            in_forward=self.in_forward,
            forward_reference=self.forward.reference if self.in_forward else None,
        )


def differentiated(pair: Task) -> tuple[Tensor, ...]:
    """The outputs of floats, but for the constant ones."""
    constant = pair.backward.constant if pair.backward else ()
    return tuple(tensor for tensor in pair.outputs if tensor.dtype.is_float and tensor.name not in constant)


def incoming(pair: Task) -> tuple[Tensor, ...]:
    """The gradients that the backward pass is given."""
    return tuple(map(_gradient, differentiated(pair)))


def outgoing(pair: Task) -> tuple[Tensor, ...]:
    assert pair.backward
    inputs = {tensor.name: tensor for tensor in pair.inputs}
    return tuple(_gradient(inputs[name]) for name in pair.backward.gradients)


def in_forward_problem(pair: Task) -> str | None:
    """Why its gradients cannot be made before the incoming one is known."""
    given = incoming(pair)
    if len(given) != 1 or given[0].shape:
        return "it needs one output of floats, a loss of shape []"
    if DType.FLOAT16 in (pair.dtype, *(tensor.dtype for tensor in pair.inputs)):
        return "in float16, gradients would underflow before a loss scale could lift them"
    return None if pair.dialect == "numpy" else "it needs a reference in NumPy"


def forward_task(pair: Task, saved: Sequence[Saved], reference: str | None = None) -> Task:
    """Its outputs are the pair's, and then the saved tensors. Another `reference` computes more than the pair's."""
    outputs = pair.outputs + tuple(Tensor(**vars(each)) for each in saved)
    return _pass(pair, "forward", outputs=outputs, reference=reference or pair.reference)


def backward_task(pair: Task, forward: Task, reference: str, inputs: Collection[str] | None = None) -> Task:
    """It takes the forward pass's tensors in that pass's order: the `inputs`, or those that its reference reads."""
    taken = _read_by(reference) if inputs is None else inputs
    gradients = outgoing(pair)
    return _pass(
        pair,
        "backward",
        inputs=drawn_alone(forward, taken) + incoming(pair),
        outputs=gradients,
        reference=reference,
        tolerance={each.name: max(pair.tolerance.values()) for each in gradients if pair.tolerance},
    )


def _read_by(code: str) -> set[str]:
    """The names that it reads before it has assigned them."""
    read, assigned = set[str](), set[str]()
    for statement in ast.parse(code).body:
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        read |= {node.id for node in names if isinstance(node.ctx, ast.Load)} - assigned
        if isinstance(statement, ast.Assign):
            assigned |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        elif isinstance(statement, ast.AugAssign):
            read |= {node.id for node in names} - assigned
    return read


def _pass(pair: Task, side: str, **fields: object) -> Task:
    """A stated `flops` holds for both, as the backward pass takes no less. The description is part of stored runs."""
    about = f"The {side} half of a training step. {pair.description}".strip()
    dropped = dict.fromkeys(("peer", "problem", "module", "backward"))
    own = {"name": f"{pair.name}_{side}", "description": about, "half_of_module": pair.stands_in}
    return pair.model_copy(update={**own, **dropped, **fields})


def _gradient(tensor: Tensor) -> Tensor:
    return Tensor(name=gradient_name(tensor.name), shape=tensor.shape, dtype=tensor.dtype)
