"""The built-in Coder: it plans a traced task, changes plans by named moves, and renders them as CUDA."""

from kforge.codegen.moves import Move
from kforge.codegen.plan import Engine, Plan, Schedule, Step
from kforge.codegen.planner import Planner, obstacle
from kforge.ops import Untraceable

__all__ = ["Engine", "Move", "Plan", "Planner", "Schedule", "Step", "Untraceable", "obstacle"]
