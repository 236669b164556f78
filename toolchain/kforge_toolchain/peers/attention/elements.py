"""One element of a node as a function of its indices, which is how FlexAttention takes a score or a mask."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from kforge_toolchain.peers.attention.match import CASTS, is_pointwise, shape_of
from kforge_toolchain.peers.fuse import name_of

_RESHAPES = frozenset("view reshape _unsafe_view unsqueeze squeeze flatten unflatten alias".split())
_FILLS = {"ones": 1, "zeros": 0}


class Elements:
    """Builds a function of `parameters` and then of the `tables`: the tensors that it cannot compute, and so reads."""

    def __init__(self, parameters: int) -> None:
        self._graph = Graph()
        self._tracer = GraphAppendingTracer(self._graph)
        self.parameters = [Proxy(self._graph.placeholder(f"given{at}"), self._tracer) for at in range(parameters)]
        self._last = self.parameters[-1].node
        self.tables: dict[Node, Any] = {}
        self.known: dict[Node, Any] = {}

    def function(self, result: Any) -> Any:
        self._graph.output(result.node)
        self._graph.eliminate_dead_code()
        return GraphModule({}, self._graph)

    def of(self, node: Node, indices: Sequence[Any]) -> Any:
        """`indices` are broadcast, as to an operand."""
        if node in self.known:
            return self.known[node]
        shape, name, value = shape_of(node), name_of(node), node.meta["val"]
        at: list[Any] = [
            index if size > 1 else 0 for size, index in zip(shape, indices[len(indices) - len(shape) :], strict=True)
        ]
        if is_pointwise(node):
            operands, options = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: self.of(each, at))
            return self._tracer.create_proxy("call_function", node.target, operands, options)
        if node.target in CASTS or name == "expand":
            return self.of(node.args[0], at).to(value.dtype)
        if name in _FILLS or name == "full":
            fill = _FILLS[name] if name in _FILLS else node.args[1]
            return (self.parameters[-1] * 0 + fill).to(value.dtype)
        if name == "arange" and len(node.args) == 1 and shape[0] > 1:
            return at[0].to(value.dtype)
        if name in ("tril", "triu") and min(shape[-2:]) > 1:
            above = at[-1] - at[-2] - (*node.args, node.kwargs.get("diagonal", 0))[1]
            zero = False if value.dtype == torch.bool else 0
            return torch.where(above <= 0 if name == "tril" else above >= 0, self.of(node.args[0], at), zero)
        if name in _RESHAPES and _long(shape) == _long(inner := shape_of(node.args[0])):
            kept = (index for size, index in zip(shape, at, strict=True) if size > 1)
            return self.of(node.args[0], [next(kept) if size > 1 else 0 for size in inner])
        if name == "slice" and shape_of(node.args[0]) == shape:
            return self.of(node.args[0], at)
        return self._table(node)[tuple(at)] if at else self._table(node)

    def _table(self, node: Node) -> Any:
        if node not in self.tables:
            with self._graph.inserting_after(self._last):
                self._last = self._graph.placeholder(f"table{len(self.tables)}")
            self.tables[node] = Proxy(self._last, self._tracer)
        return self.tables[node]


def unravelled(index: Any, sizes: Sequence[int]) -> list[Any]:
    inner = [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]
    return [index // step % size if sizes[1:] else index for size, step in zip(sizes, inner, strict=True)]


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size > 1]
