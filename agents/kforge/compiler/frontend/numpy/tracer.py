"""Runs a task's reference on symbolic arrays, and keeps the graph that it builds."""

import ast
import contextlib
import sys
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from kforge.compiler.frontend.numpy import stand_ins
from kforge.compiler.frontend.numpy.array import Array, lift
from kforge.compiler.ir import gathers, lowering, moving, picks, refinement, sweeps, views
from kforge.compiler.ir.dimensions import Dimensions
from kforge.compiler.ir.errors import Untraceable
from kforge.compiler.ir.graph import Graph, Kind, Node, Number, in_order
from kforge.compiler.ir.sizes import ONE, show
from kforge.compiler.ir.views import View
from kforge.compiler.schedule.row_slices import sliced_early
from kforge_toolchain.task import DType, Task, Tensor
from kforge_toolchain.task.origin import is_from_file
from kforge_toolchain.task.reference import ReferenceFailed, place_of, run_reference, scope


class _Namespace(dict[str, Any]):
    """Notes the first name that each node is given."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__(names, __builtins__=stand_ins.BUILTINS)
        self.given: dict[Node, str] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, Array):
            self.given.setdefault(value.view.node, name)
        super().__setitem__(name, value)

    def follow(self, new: Mapping[Node, Node]) -> None:
        """Gives each rewritten node the name and the variables of the one that it replaces."""
        changed = {old: each for old, each in new.items() if each is not old}
        self.given = {changed.get(each, each): name for each, name in self.given.items()}
        for name, value in list(self.items()):
            with contextlib.suppress(Untraceable):  # a stale view
                if isinstance(value, Array) and value.view.node in changed:
                    self[name] = Array(value.view._replace(node=changed[value.view.node]))

    @contextlib.contextmanager
    def noting_locals(self) -> Iterator[None]:
        """Also notes the variables of each function that the top level calls, as they are when it returns."""

        def note(frame: FrameType, event: str, _: Any) -> None:
            if event == "return" and frame.f_globals is self and frame.f_back and frame.f_back.f_locals is self:
                for name, value in frame.f_locals.items():
                    if isinstance(value, Array) and value is not self.get(name):
                        with contextlib.suppress(Untraceable):  # a stale view, which nothing has read
                            self.given.setdefault(value.view.node, name)

        with contextlib.ExitStack() as stack:
            if sys.getprofile() is None:
                sys.setprofile(note)
                stack.callback(sys.setprofile, None)
            yield


class Traced(NamedTuple):
    """The graph as the reference wrote it, and the reference's top-level variables as it leaves them."""

    graph: Graph
    variables: dict[str, View]
    dimensions: Dimensions


def trace(task: Task) -> Graph:
    """The graph to plan kernels for. Raises Untraceable, and nothing else."""
    results, names, _ = _run(task)
    read = set(in_order(edge.node for view in results.values() for edge in view.node.operands))
    outputs, given = _outputs(task, {name: _unreshaped(view, read) for name, view in results.items()}), names.given
    for each in in_order(outputs.values()):  # a view's name outlives it, if it becomes one with a GEMM's copy of it
        if each.op == "copy" and each.operands and (view := each.operands[0].node).source and view in given:
            given.setdefault(each, given[view])
    for rewrite in (picks.keyed, refinement.refined, lowering.lowered, sweeps.directed):
        new = rewrite(outputs.values())
        outputs = {name: new[each] for name, each in outputs.items()}
        given = {new[each]: name for each, name in reversed(given.items()) if each in new}
        given = dict(reversed(given.items()))
    lengths = picks.lengths(in_order(outputs.values()))
    if any(each.at(sizes) > picks.LONGEST for each in lengths for sizes in task.shapes.values()):
        raise Untraceable(picks.TOO_LONG)
    return _graph(_outputs(task, {name: views.whole(each) for name, each in outputs.items()}), given)


def trace_as_written(task: Task) -> Traced:
    """The graph to differentiate."""
    results, names, dimensions = _run(task)
    variables = {}
    for name, value in names.items():
        if isinstance(value, Array):
            with contextlib.suppress(Untraceable):  # a stale view
                variables[name] = value.view
    return Traced(_graph(_outputs(task, results), names.given), variables, dimensions)


def input_of(tensor: Tensor, dimensions: Dimensions) -> View:
    signs = None
    if tensor.range and not tensor.expression and tensor.range[0].isdigit():
        signs = gathers.UNSIGNED if (tensor.ignore_index or 0) >= 0 else gathers.UNSIGNED_BUT_IGNORED
    return views.leaf(Kind.INPUT, tensor.name, _number(tensor), dimensions.shape(tensor), signs, tensor.dtype)


def _run(task: Task) -> tuple[dict[str, View], _Namespace, Dimensions]:
    if task.dialect != "numpy":
        raise Untraceable("a reference in PyTorch")
    dimensions = Dimensions(task)
    values: dict[str, Any] = {name: Array(views.constant(dimensions.size(name))) for name in task.dimensions}
    values |= {name: Array(views.leaf(Kind.SCALAR, name, Number.FLOAT)) for name in task.scalars}
    values |= {tensor.name: Array(input_of(tensor, dimensions)) for tensor in task.inputs}
    names = _Namespace(scope(task, {}, values, np=stand_ins.NUMPY, erf=stand_ins.erf, nn=stand_ins.NN))
    try:
        with names.noting_locals() if is_from_file(task.reference) else contextlib.nullcontext():
            results = run_reference(task, names)
    except ReferenceFailed as failure:
        cause = failure.__cause__
        if not isinstance(cause, Untraceable):
            cause = Untraceable(f"what it computes: {failure.cause}")
        raise Untraceable(cause.operation, failure.line, failure.place, cause.constraint) from failure
    for statement in ast.walk(ast.parse(task.reference)):
        if isinstance(statement, ast.Try):  # its handler may have hidden an operation that was refused
            raise Untraceable("`try`", statement.lineno, place_of(task, statement.lineno))

    found = {}
    for tensor in task.outputs:
        view, shape = lift(results[tensor.name]), dimensions.shape(tensor)
        if [size for size in view.shape if size != ONE] != [size for size in shape if size != ONE]:
            raise Untraceable(f"the output `{tensor.name}`, which is {show(view.shape)} and not {show(shape)}")
        found[tensor.name] = view
    new = sliced_early(task, (view.node for view in found.values()))
    names.follow(new)
    return {name: view._replace(node=new[view.node]) for name, view in found.items()}, names, dimensions


def _number(tensor: Tensor) -> Number:
    return Number.FLOAT if tensor.dtype.is_float else Number.BOOL if tensor.dtype is DType.BOOL else Number.INT


def _unreshaped(output: View, read: Collection[Node]) -> View:
    """An output needs only its elements in the right order, so it can be stored before a reshape.

    One that is also `read` stays whole if it would be a transposed copy, as merged heads are. One copy serves both.
    """
    view = output
    while view.node.kind is Kind.VIEW and view.node.op == "reshape" and view.axes == views.long_axes(view.shape):
        (movement,) = moving.movements_of(view.node)
        view = View(view.node.operands[0].node, movement.before, movement.axes)
    return output if output.node in read and view.axes != views.long_axes(view.shape) else view


def _outputs(task: Task, results: Mapping[str, View]) -> dict[str, Node]:
    """For each, the value's own node where others may read it back from the output, else a copy."""
    found: dict[str, Node] = {}
    for tensor in task.outputs:
        view = views.cast(results[tensor.name], _number(tensor))
        axes, is_precise = views.long_axes(view.shape), tensor.dtype in (task.dtype, DType.FLOAT32)
        is_own = view.node.operands and view.axes == axes and view.node not in found.values()
        is_own = is_own and (is_precise or view.node.value == tensor.name)
        found[tensor.name] = view.node if is_own else views.copy(view, axes, tensor.name).node
    return found


def _graph(outputs: dict[str, Node], given: Mapping[Node, str]) -> Graph:
    nodes = in_order(outputs.values())
    names = {each: each.op if each.kind in (Kind.INPUT, Kind.SCALAR) else given.get(each) for each in nodes}
    named = {each: name for each, name in names.items() if name}
    return Graph(nodes, outputs, named | {each: name for name, each in outputs.items()})
