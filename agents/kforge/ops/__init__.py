"""The op graph, and the tracer that reads it off a task's NumPy reference."""

from kforge.ops.errors import Untraceable
from kforge.ops.graph import Edge, Graph, Kind, Node, Number
from kforge.ops.sizes import Size
from kforge.ops.tracer import trace

__all__ = ["Edge", "Graph", "Kind", "Node", "Number", "Size", "Untraceable", "trace"]
