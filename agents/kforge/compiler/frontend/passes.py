"""Splits a pair into its two tasks, for each set of saved tensors that is worth a thought."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kforge.compiler.frontend.attention import Attentions
from kforge.compiler.frontend.numpy.numpy_text import AGAIN, needed, numpy_text
from kforge.compiler.frontend.numpy.tracer import input_of, trace, trace_as_written
from kforge.compiler.ir import views
from kforge.compiler.ir.dimensions import Dimensions
from kforge.compiler.ir.errors import Underivable, Untraceable
from kforge.compiler.ir.gradients import Reverse, shifts
from kforge.compiler.ir.graph import PRODUCTS, Kind, Node, Number
from kforge.compiler.ir.sizes import ONE
from kforge.compiler.ir.terms import number
from kforge.compiler.ir.views import View
from kforge.compiler.schedule.chunks import chunked, is_wide
from kforge_toolchain.check.gradients import gradient_fault
from kforge_toolchain.task import DType, Task
from kforge_toolchain.task.backward import Saved, gradient_name
from kforge_toolchain.task.names import name_problem
from kforge_toolchain.task.passes import (
    Passes,
    backward_task,
    differentiated,
    forward_task,
    in_forward_problem,
    incoming,
)

_DEEP, _NARROW = 4, 256  # operands, and their columns
_REMEDY = "Write the backward pass yourself, as `reference` under `backward`"


def split_pair(pair: Task, folder: Path) -> Passes:
    """With the saved tensors that the task fixes, or else with none. `folder` has the task's data files.

    Raises `Underivable`. A derived reference is held against finite differences, and so is the user's own.
    """
    return next(_choices(pair, folder))


def choices(pair: Task, folder: Path) -> list[Passes]:
    """`split_pair`, and the other ways to split the pair where it leaves that open."""
    return list({each.saved: each for each in _choices(pair, folder)}.values())


def _choices(pair: Task, folder: Path) -> Iterator[Passes]:
    backward = pair.backward
    assert backward
    if pair.dialect != "numpy" and not backward.reference:
        yield _by_autograd(pair)
        return
    if backward.reference:
        forward = forward_task(pair, backward.saved or ())
        own = Passes(forward=forward, backward=backward_task(pair, forward, backward.reference, backward.inputs))
        fault = gradient_fault(pair, own, folder)  # a straight-through estimator means to have one
        warning = f"the `reference` under `backward` is taken as it stands, and may not be the true gradient: {fault}"
        yield own.model_copy(update={"warnings": (warning,) if fault else ()})
        return
    try:
        deriver = _Deriver(pair, folder)
    except Untraceable as error:
        cause = str(error).removeprefix("the built-in Coder ")
        raise Underivable(f"no backward pass can be derived, as kforge {cause}. {_REMEDY}") from None
    if backward.in_forward:
        if (asked := deriver.in_forward()) is None:
            raise Underivable("the gradients failed their check in the forward pass. Remove `in_forward`")
        yield asked
        return
    yield deriver.first
    if backward.saved is None:
        yield from deriver.others()
        if not in_forward_problem(pair) and (early := deriver.in_forward(only_in_chunks=True)):
            yield early


def _by_autograd(pair: Task) -> Passes:
    """For a reference in PyTorch. The backward pass runs the forward one again, and so reads nothing that is saved."""
    assert pair.backward
    wanted, taken = pair.backward.gradients, [tensor.name for tensor in pair.inputs]
    if pair.backward.saved or set(pair.backward.inputs or taken) != set(taken):
        raise Underivable(f"autograd takes all of the task's inputs, and nothing that is saved. {_REMEDY}")
    results = [tensor.name for tensor in differentiated(pair)]
    outputs, given, found = (", ".join(x) for x in (results, map(gradient_name, results), map(gradient_name, wanted)))
    text = "".join(f"{name} = {name}.detach().requires_grad_()\n" for name in wanted)
    text += f"_wanted = [{', '.join(wanted)}]\n{pair.reference}"
    if results[1:]:  # autograd refuses a result that has no gradient
        text += f"_moved = [each for each in zip([{outputs}], [{given}]) if each[0].requires_grad]\n"
        outputs, given = "each[0] for each in _moved", "each[1] for each in _moved"
    text += f"[{found}] = torch.autograd.grad([{outputs}], _wanted, [{given}], materialize_grads=True)\n"
    forward = forward_task(pair, ())
    return Passes(forward=forward, backward=backward_task(pair, forward, text, taken))


class _Deriver:
    def __init__(self, pair: Task, folder: Path) -> None:
        assert pair.backward
        self._pair, self._backward, self._folder = pair, pair.backward, folder
        self._graph, self._variables, dimensions = trace_as_written(pair)
        self._attentions = Attentions(pair, self._graph)
        self._leaves = {tensor.name: input_of(tensor, dimensions) for tensor in (*pair.inputs, *incoming(pair))}
        self._statistics = {each.shape for each in self._graph.nodes if each.kind is Kind.REDUCE}
        self._taken = {*pair.dimensions, *pair.scalars, *(tensor.name for tensor in pair.tensors)}
        self._taken |= {gradient_name(tensor.name) for tensor in pair.tensors}
        saved, inputs = self._backward.saved or (), self._backward.inputs
        kept = [*(each.name for each in saved), *(each.name for each in pair.outputs if each.name in (inputs or ()))]
        for steady in dict.fromkeys([shifts(self._graph), frozenset[Node]()]):
            self._steady = steady
            self.first = self._split(saved, [name for name in kept if inputs is None or name in inputs])
            if not (fault := gradient_fault(pair, self.first, folder)):
                return
        raise Underivable(f"the derived backward pass failed its check: {fault}. {_REMEDY}")

    def others(self) -> Iterator[Passes]:
        """The GEMMs' results, their operands, each row's statistics, the outputs, and all of those."""
        usable = {each: name for each, name in self._savable().items() if each not in self._attentions.unsaved}
        always = self._attentions.worth_saving(usable)
        roots = [view.node for view in self._reverse({}).gradients.values()]
        forward, readers = set(self._graph.nodes), defaultdict(set)
        for each in needed(roots, ()):
            for edge in each.operands:
                readers[edge.node].add(each)

        def latest(kind: Kind) -> Iterator[Node]:
            """From each such node, the last value on the one way by which the backward pass depends on it."""
            for each in (each for each in self._graph.nodes if each.kind is kind and each in readers):
                way = [each]
                while len(after := readers[way[-1]]) == 1 and (step := next(iter(after))) in forward:
                    if step.kind is not Kind.MAP or step.shape != each.shape:
                        break
                    way.append(step)
                yield from [step for step in way if step in usable][-1:]

        operands = [each for each in usable if any(x.kind in PRODUCTS and x not in forward for x in readers[each])]
        outputs = [each for each in self._graph.outputs.values() if each in usable]
        sets = [[*latest(Kind.CONTRACT), *latest(Kind.CONV)], operands, list(latest(Kind.REDUCE)), outputs]
        seen: set[frozenset[str]] = {frozenset()}
        thinned = [[*part, *sets[0][-1:]] for part in self._thinned(operands)]
        for nodes in ({*own, *always} for own in (*sets, [each for part in sets for each in part], *thinned)):
            names = self._read([usable[each] for each in self._graph.nodes if each in nodes])
            if frozenset(names) not in seen:
                seen.add(frozenset(names))
                split = self._split([self._saved(name) for name in names if not self._pair.writes(name)], names)
                if not gradient_fault(self._pair, split, self._folder):
                    yield split

    def in_forward(self, only_in_chunks: bool = False) -> Passes | None:
        """The forward pass goes on to the gradients for an incoming one of 1, and the backward pass scales them.

        That spares a GEMM where logits are made in chunks. Elsewhere it would only slow a call that needs no gradient.
        """
        if only_in_chunks and not any(is_wide(self._pair, each) for each in self._graph.nodes):
            return None
        pair, (loss,) = self._pair, differentiated(self._pair)
        taken = self._taken | set(re.findall(r"\w+", pair.reference))
        wanted = [tensor for name in self._backward.gradients for tensor in pair.inputs if tensor.name == name]
        kept = {tensor.name: _claimed(f"{tensor.name}_gradient", taken) for tensor in wanted}

        # The reference may have given an input's name to something else
        leaves = {tensor.name: self._leaves[tensor.name] for tensor in pair.inputs}
        moved = {name: _claimed(f"{name}_given", taken) for name in leaves if self._variables.get(name) != leaves[name]}
        given = {moved.get(name, name): view for name, view in leaves.items()} | self._given(self._variables)
        reverse = Reverse(self._graph, {loss.name: number(1).node}, self._backward.gradients, (), self._steady)
        outputs = {kept[name]: view for name, view in self._gradients(reverse).items()}
        text = "".join(f"{new} = {name}.copy()\n" for name, new in moved.items()) + pair.reference.rstrip() + "\n"
        text += numpy_text(outputs, given, {**reverse.names, **self._graph.names}, taken)

        saved = [Saved(name=kept[tensor.name], shape=tensor.shape, dtype=DType.FLOAT32) for tensor in wanted]
        forward = forward_task(pair, saved, text)
        if only_in_chunks and not _has_chunks(forward):
            return None
        scaled = "".join(f"{gradient_name(name)} = {gradient_name(loss.name)} * {own}\n" for name, own in kept.items())
        backward = backward_task(pair, forward, scaled)
        drawn = tuple(each.model_copy(update={"expression": None}) for each in backward.inputs)  # any values will do
        backward = _with_axes_of(pair, backward.model_copy(update={"inputs": drawn}))
        split = Passes(forward=forward, backward=backward, in_forward=True)
        return None if gradient_fault(pair, split, self._folder) else split

    def _gradients(self, reverse: Reverse) -> dict[str, View]:
        """By the name of each input that gets one, and with that input's axes."""
        found = {}
        for name in self._backward.gradients:
            leaf = self._leaves[name]
            view = reverse.gradients.get(name) or views.broadcast(number(0), leaf.node.shape)
            found[name] = View(view.node, leaf.shape, tuple(leaf.axes[axis] for axis in view.axes))
        return found

    def _thinned(self, operands: list[Node]) -> list[list[Node]]:
        """In a deep, narrow chain, a kernel can compute an operand again from the one before, which it has on chip."""
        casts = [each for each in operands if each.op == self._pair.dtype.value]  # of inputs, such as weights
        layers = [each for each in operands if each not in casts]
        widths = (each.shape[-1].at(sizes) for each in layers for sizes in self._pair.shapes.values())
        is_chain = len(layers) >= _DEEP and max(widths) <= _NARROW
        return [casts + part for part in (layers[1:-1], layers[1::2], layers[::2])] if is_chain else []

    def _savable(self) -> dict[Node, str]:
        """An extreme that has a gradient is not: rounded, it would equal none of the values that are computed again."""
        found = {}
        for name, view in self._variables.items():
            each, is_free = view.node, self._pair.writes(name) or not (name in self._taken or name_problem(name))
            is_extreme = each.kind is Kind.REDUCE and each.op in ("max", "min") and each not in self._steady
            in_any_order = (self._pair.writes(name) or each.kind is Kind.REDUCE) and each in self._attentions.anchors
            axes = tuple(sorted(view.axes)) if in_any_order else view.axes
            is_dense = axes == views.long_axes(view.shape) and each.shape and each.number is Number.FLOAT
            if is_free and is_dense and each.operands and not is_extreme and (each not in found or name in self._taken):
                found[each] = name
        return found

    def _saved(self, name: str) -> Saved:
        """Statistics are small, and are kept in float32."""
        view = self._variables[name]
        is_small = view.node.shape in self._statistics
        return Saved(
            name=name, shape=tuple(map(str, view.shape)), dtype=DType.FLOAT32 if is_small else self._pair.dtype
        )

    def _given(self, names: Iterable[str]) -> dict[str, View]:
        """Those that hold a computed node whole."""
        found = {name: self._variables[name] for name in names if name in self._variables}
        return {
            name: x for name, x in found.items() if len(x.axes) == len(views.long_axes(x.shape)) and x.node.operands
        }

    def _reverse(self, given: Mapping[str, View]) -> Reverse:
        floats = (tensor.name for tensor in differentiated(self._pair))
        seeds = {name: self._leaves[gradient_name(name)].node for name in floats}
        saved = {view.node for view in given.values()}
        reverse = Reverse(self._graph, seeds, self._backward.gradients, saved, self._steady, self._pair.dtype)
        return self._attentions.shorten(reverse, saved)

    def _read(self, names: Sequence[str]) -> list[str]:
        """Those that the backward pass reads, if it is given them all."""
        given = self._given(names)
        roots = [view.node for view in self._reverse(given).gradients.values()]
        read = set(needed(roots, {view.node for view in given.values()}))
        return [name for name, view in given.items() if view.node in read]

    def _split(self, saved: Sequence[Saved], kept: Sequence[str]) -> Passes:
        pair, given = self._pair, self._given(kept)
        reverse = self._reverse(given)
        outputs = {gradient_name(name): view for name, view in self._gradients(reverse).items()}
        names = {each: name for each, name in self._graph.names.items() if not pair.writes(name)}
        names |= {each: name + AGAIN for name, each in self._graph.outputs.items()}
        names |= {each: name for each, name in reverse.names.items() if each not in names}
        forward = forward_task(pair, saved)
        text = numpy_text(outputs, self._leaves | given, names, self._taken | {each.name for each in saved})
        backward = backward_task(pair, forward, text)
        if (inputs := self._backward.inputs) is not None:
            if lacking := [t.name for t in backward.inputs if t.name not in inputs and t not in incoming(pair)]:
                raise Underivable(
                    f"the backward pass needs {', '.join(lacking)}, which `inputs` under `backward` leaves out; "
                    f"add {'it' if len(lacking) == 1 else 'them'} there, or save more. It was derived as:\n{text}"
                )
            backward = backward_task(pair, forward, text, inputs)
        return Passes(forward=forward, backward=_with_axes_of(pair, backward))


def _claimed(wanted: str, taken: set[str]) -> str:
    numbered = (f"{wanted[:60]}_{count}" for count in itertools.count(2))
    name = next(each for each in itertools.chain([wanted], numbered) if each not in taken and not name_problem(each))
    taken.add(name)
    return name


def _has_chunks(task: Task) -> bool:
    try:
        return bool(chunked(task, trace(task))[1])
    except Untraceable:
        return False


def _with_axes_of(pair: Task, backward: Task) -> Task:
    """An axis such as `H - 1` is a constraint too, which a backward pass that does not read the tensor still needs."""
    known = Dimensions(backward)
    own = {axis for tensor in backward.tensors for axis in tensor.shape}
    axes = dict.fromkeys(axis for tensor in pair.tensors for axis in tensor.shape if axis not in own)
    lost = [f"{axis} >= 1" for axis in axes if not ONE.never_above(known.size(axis))]
    return backward.model_copy(update={"constraints": (*backward.constraints, *lost)})
