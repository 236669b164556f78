"""What autograd does with an op: a pair's backward pass, or a refusal that says why there is none."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .custom_op import packed, unpacked
from .habits import Habits
from .launcher import Launcher, Tensor
from .layout import Dimensions
from .route import is_direct


class Gradients:
    """`names` maps each input that gets a gradient, and each result, to that gradient's name in the backward pass."""

    def __init__(
        self,
        name: str,
        forward: Launcher,
        backward: Launcher,
        op: Any,
        names: Mapping[str, str],
        results: int,
        habits: Habits | None,
    ) -> None:
        self._name, self._forward, self._backward, self._op, self._results = name, forward, backward, op, results
        self._habits, self._names = habits, names
        self._constant = [at for at, each in enumerate(forward.made[:results]) if each not in names]
        known = [*forward.inputs, *forward.made]
        self.kept = [known.index(each) for each in backward.inputs if each in known]
        # The backward pass's inputs, as places among the kept tensors and then the results' gradients.
        at_hand = [*(known[place] for place in self.kept), *(names.get(each) for each in forward.made[:results])]
        self._sources = [at_hand.index(each) for each in backward.inputs]
        self._targets = [backward.made.index(names[each]) if each in names else None for each in forward.inputs]

    def register(self, library: Any, op: Any) -> None:
        """Makes these the gradients of the forward pass's op."""

        def setup_context(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
            made, numbers = unpacked(output), keyword_only_inputs or {}
            ctx.mark_non_differentiable(*made[self._results :], *(made[at] for at in self._constant))
            self._keep(ctx, [*inputs, *made], numbers, self._forward.dimensions(inputs, numbers))

        torch.library.register_autograd(op, self._propagate, setup_context=setup_context, lib=library)

    def direct(self) -> Any:
        """A function of the inputs and then the numbers, which gives the results and never meets the dispatcher."""

        def forward(ctx: Any, *arguments: Any) -> Any:
            tensors, numbers = arguments[:-1], arguments[-1]
            plan = self._forward.plan(tensors, numbers)
            made = self._forward.launch(plan, tensors, numbers)
            self._keep(ctx, [*tensors, *made], numbers, plan.dimensions)
            if self._constant:
                ctx.mark_non_differentiable(*(made[at] for at in self._constant))
            return packed(made[: self._results])

        def backward(ctx: Any, *gradients: Tensor) -> Any:
            return *self._propagate(ctx, *gradients), None

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function = type(self._name, (torch.autograd.Function,), methods)
        # Function.apply first prepares for torch.func, whose calls do not come this way.
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def _keep(self, ctx: Any, tensors: Sequence[Tensor], numbers: Mapping[str, Any], dimensions: Dimensions) -> None:
        ctx.set_materialize_grads(False)  # or each saved tensor would get a gradient of zeros
        ctx.save_for_backward(*[tensors[place] for place in self.kept])
        ctx.call = numbers, dimensions, tensors[0].device

    def _propagate(self, ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            # A saved tensor hides what it was made from, so a later refusal could be passed by, and terms be lost.
            raise RuntimeError(second_derivative(self._name))
        forward, backward, (numbers, dimensions, device) = self._forward, self._backward, ctx.call
        at_hand, is_whole = list(ctx.saved_tensors), True
        for name, gradient in zip(forward.made[: self._results], gradients, strict=False):
            if gradient is None and name in self._names:
                is_whole = False
                gradient = torch.zeros(
                    forward.layout.extent(name, dimensions), dtype=forward.dtypes[name], device=device
                )
            at_hand.append(gradient)
        tensors = [at_hand[place] for place in self._sources]
        if numbers or backward.open:
            numbers = {name: numbers[name] for name in backward.scalars if numbers.get(name) is not None}
            numbers |= {name: dimensions[name] for name in backward.open}
        if is_direct(tensors):
            made: Sequence[Tensor] = backward.launch(backward.plan(tensors, numbers), tensors, numbers)
        else:
            made = unpacked(self._op(*tensors, **numbers))
        found: list[Tensor] = []
        for name, place, needed in zip(forward.inputs, self._targets, ctx.needs_input_grad, strict=False):
            if needed and (place is None or not is_whole):
                needed = self._reaches(gradients, len(found), device)
            if needed and place is None:
                raise RuntimeError(
                    f"{self._name} gives no gradient for {name}, which requires one; detach it, or name it among the "
                    "task's gradients and optimize again"
                )
            found.append(made[place] if needed and place is not None else None)
        return tuple(found)

    def _reaches(self, gradients: Sequence[Tensor], place: int, device: Any) -> bool:
        """Whether autograd would give that input a gradient, from the results that have one."""
        reached = self._habits.reached(device) if self._habits else None
        if reached is None:
            return True
        return any(place in each for each, gradient in zip(reached, gradients, strict=False) if gradient is not None)


def second_derivative(name: str) -> str:
    return (
        f"{name} has no second derivative, as its backward pass is a kernel that autograd cannot see into. "
        "Leave out create_graph=True, or use the original PyTorch code for this call"
    )


def refuse_gradients(library: Any, op: Any, launcher: Launcher, reason: str) -> None:
    """The op fails when a gradient is asked for. One that updates in place fails as soon as an input requires one."""

    def backward(*_: Any) -> None:
        raise RuntimeError(reason)

    def updating(*tensors: Tensor, **numbers: Any) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(reason)
        for place in launcher.updated:
            torch.autograd.graph.increment_version(tensors[place])
        with torch._C._AutoDispatchBelowAutograd():
            return op(*tensors, **numbers)

    if launcher.updated:
        library.impl(op, updating, "Autograd")
    else:
        torch.library.register_autograd(op, backward, lib=library)
