"""Reductions along rows, with all that follows from them: a team of threads passes over each row a few times."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kforge.codegen.expressions import C_TYPES
from kforge.codegen.kinds.base import StepKind, operator_of
from kforge.codegen.moves import Move
from kforge.codegen.names import Names
from kforge.codegen.plan import Step
from kforge.codegen.printer import Body
from kforge.ops import Node
from kforge.ops.graph import in_order
from kforge_toolchain.task import Sizes

_SPAN, _LARGEST_TEAM = 8, 512  # as in rows.cuh
_USUAL_SPANS = 4


class _Total(NamedTuple):
    name: str
    c_type: str
    operator: str
    term: str


class Rows(StepKind):
    def space(self, sizes: Sizes) -> list[Step]:
        by_team = {self._team(spans, sizes): spans for spans in (32, 16, 8, 1, 2, _USUAL_SPANS)}
        return [self.step(tile=(spans,)) for spans in by_team.values()]

    def _team(self, spans: int, sizes: Sizes) -> int:
        return min(1 << (math.ceil(self.columns.at(sizes) / (spans * _SPAN)) - 1).bit_length(), _LARGEST_TEAM)

    def cost(self, step: Step, sizes: Sizes) -> float:
        """A few spans a thread pay for the reductions, as long as there are threads enough to fill the GPU."""
        threads = self.rows.at(sizes) * self._team(step.tile[0], sizes)
        idle = max(1.0, 512 * self.device.multiprocessors / threads)
        return idle * (1 + 0.1 * abs(math.log2(step.tile[0] / _USUAL_SPANS)))

    def general(self, timed: Sequence[Step]) -> Step:
        return self.step(tile=(_USUAL_SPANS,))

    def leads_to(self, step: Step, move: Move, option: Step) -> bool:
        return {Move.LARGER_TILES: option.tile > step.tile, Move.SMALLER_TILES: option.tile < step.tile}.get(
            move, False
        )

    def headers(self, step: Step) -> set[str]:
        return {"rows.cuh"}

    def definitions(self, steps: Sequence[Step]) -> str:
        program, group, names = self.program, self.group, Names()
        known = {anchor: names.claim(program.name_of(anchor)) for anchor in group.anchors}
        passes = []
        for anchors in self._passes():
            body = Body(program, group, known)
            totals = [_Total(known[a], C_TYPES[a.number], operator_of(a), body.term(a).text) for a in anchors]
            passes.append((body, totals))
        stores = program.stores(group)
        by_row = Body(program, group, known).store_by_row(each for each in stores if each.shape != group.shape)
        last = Body(program, group, known).store(each for each in stores if each.shape == group.shape)
        return self.fill("rows", passes=passes, by_row=by_row, last=last)

    def _passes(self) -> list[list[Node]]:
        """Reductions share a pass unless one needs the other."""
        level: dict[Node, int] = {}
        for anchor in self.group.anchors:
            level[anchor] = max((level[each] + 1 for each in in_order([anchor]) if each in level), default=0)
        return [[anchor for anchor in level if level[anchor] == each] for each in range(max(level.values()) + 1)]

    def call(self, step: Step) -> str:
        return f"run_{self.name}(p, queue, /*spans_per_thread=*/{step.tile[0]});"

    def describe(self, step: Step) -> str:
        return f"a team of threads for each row, {step.tile[0] * _SPAN} elements a thread"
