"""A chain of groups as one persistent kernel, which keeps a tile of rows on chip through all of them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from kforge.codegen import expressions
from kforge.codegen.chain import Chain
from kforge.codegen.fusion import Group, Program
from kforge.codegen.kinds import tile_model
from kforge.codegen.kinds.base import StepKind
from kforge.codegen.kinds.tile_model import Tiling
from kforge.codegen.kinds.tile_printer import PatchBody
from kforge.codegen.links import Link
from kforge.codegen.moves import Move
from kforge.codegen.names import Names
from kforge.codegen.plan import Step
from kforge.ops import Node
from kforge_toolchain.device import Device
from kforge_toolchain.task import Sizes


class _Value(NamedTuple):
    """`arguments` are those of the template that holds it on chip."""

    name: str
    pointer: str
    arguments: str


class _Phase(NamedTuple):
    """A streamed group: the call that takes its epilogue, and the statements after that."""

    name: str
    call: str
    multiplies: bool
    body: PatchBody
    after: list[str]


class _Sum(NamedTuple):
    name: str
    c_type: str
    operands: str
    rider: str | None


class Tile(StepKind):
    """It belongs to one timed shape, whose widths it is compiled for."""

    def __init__(self, program: Program, chain: Chain, device: Device) -> None:
        super().__init__(program, Group("tile", chain.rows, name=chain.name), device)
        self.chain = chain

    # ---- Planning

    def space(self, sizes: Sizes) -> list[Step]:
        return [
            self.step(tile=(tiling.rows, tiling.warps, tiling.blocks), stages=tiling.stages, fuses=self.chain.groups)
            for tiling in tile_model.tilings(self.chain, self.device)
        ]

    def cost(self, step: Step, sizes: Sizes) -> float:
        return tile_model.microseconds(self.chain, _tiling(step), self.device)

    def general(self, timed: Sequence[Step]) -> Step:
        raise ValueError("a row-tile step is right at its own widths only")

    def knows(self, step: Step) -> bool:
        return step in self.space(self.chain.sizes)

    def leads_to(self, step: Step, move: Move, option: Step) -> bool:
        old, new = _tiling(step), _tiling(option)
        return {
            Move.LARGER_TILES: new.rows > old.rows,
            Move.SMALLER_TILES: new.rows < old.rows,
            Move.MORE_STAGES: new.rows == old.rows and new.stages > old.stages,
            Move.FEWER_STAGES: new.rows == old.rows and new.stages < old.stages,
        }.get(move, False)

    # ---- Rendering

    @property
    def finishes(self) -> list[str]:
        return [link.group.name for link in self.chain.gathering]

    def headers(self, step: Step) -> set[str]:
        return {"gathered.cuh" if self.chain.gathering else "row_tiles.cuh"}

    def definitions(self, steps: Sequence[Step]) -> str:
        chain = self.chain
        return self.fill(
            "tile",
            rows=expressions.product(chain.rows),
            weights=[self._value(each, *chain.extent(each)) for each in chain.weights],
            vectors=[self._value(each)._replace(arguments=str(chain.width(each))) for each in chain.vectors],
            fetched=[self._value(each, chain.width(each)) for each in chain.fetched],
            staged=[self._value(each, chain.width(each)) for each in chain.staged],
            made=[self._value(each, chain.width(each)) for each in chain.made],
            phases=[self._phase(link) for link in chain.streamed],
            summed=[self._tile(each) for each in chain.summed],
            sums=[self._sum(link) for link in chain.accumulators],
            results={link.group.name: [1, *chain.extent(link.group.anchors[0])][-2:] for link in chain.gathering},
        )

    @cached_property
    def _names(self) -> dict[Node, str]:
        """A tensor that is written in place is two values."""
        chain, names = self.chain, Names(["Stage", "stages", "Tiling"])
        values = dict.fromkeys([*chain.made, *chain.fetched, *chain.weights, *chain.vectors])
        return {each: names.claim(self.program.buffers[each].name) for each in values}

    def _value(self, each: Node, *extent: int) -> _Value:
        buffer = self.program.buffers[each]
        arguments = ", ".join(["Tiling", buffer.dtype.c_type, *map(str, extent)])
        return _Value(self._names[each], f"p.{buffer.name}", arguments)

    def _tile(self, each: Node) -> str:
        return f"{'stage' if each in self.chain.fetched else 'chip'}.{self._names[each]}"

    def _phase(self, link: Link) -> _Phase:
        chain, group = self.chain, link.group
        places = {each: self._tile(each) for each in (*chain.fetched, *chain.vectors)}
        places |= {each: f"held.{self._names[each]}" for each in chain.made}
        stores, after = self.program.stores(group), []
        for each in stores:
            if each in chain.staged:
                after.append(f"{self._tile(each)}.put({places[each]});")
            if each in chain.sent:
                source = self._tile(each) if each in chain.staged else places[each]
                after.append(f"{source}.store(p.{self.program.buffers[each].name}, rows);")
        call = f"each_patch<Tiling, {chain.width(stores[0])}>(rows"
        if link.weights:
            left, right = group.anchors[0].operands
            transposed = str(right.axes[0] < right.axes[1]).lower()
            operand = places[left.node] + ".get()" * (left.node in chain.fetched)
            call = f"multiply_rows</*TRANSPOSED=*/{transposed}>(rows, {operand}, chip.{self._names[right.node]}"
        body = PatchBody(self.program, group, places)
        body.store(stores)
        return _Phase(group.name, call, bool(link.weights), body, after)

    def _sum(self, link: Link) -> _Sum:
        arguments, rider = ["Tiling", *map(str, self.chain.extent(link.group.anchors[0]))], self.chain.riders.get(link)
        if rider:
            arguments.append(f"kforge::Summed::{'LEFT' if rider.operands[0] is link.operands[0] else 'RIGHT'}")
        c_type = f"Gathered{'Product' if link.group.kind == 'product' else 'Sum'}<{', '.join(arguments)}>"
        operands = ", ".join(map(self._tile, link.operands))
        return _Sum(link.group.name, c_type, operands, rider.group.name if rider else None)

    def call(self, step: Step) -> str:
        rows, warps, blocks, stages = _tiling(step)
        tiling = f"kforge::Tiling</*ROWS=*/{rows}, /*WARPS=*/{warps}, /*STAGES=*/{stages}, /*BLOCKS=*/{blocks}>"
        return f"run_{self.name}<{tiling}>(p, queue);"

    def describe(self, step: Step) -> str:
        rows, warps, blocks, stages = _tiling(step)
        return (
            f"{', '.join(step.fuses)} in one kernel, on tiles of {rows} rows, {warps} warps, {stages} stages, "
            f"{blocks} block{'s' * (blocks > 1)} a multiprocessor"
        )

    def conditions(self, step: Step) -> list[str]:
        varying = [size for size in self.chain.fixed if not isinstance(size.head, int)]
        return [f"{expressions.size(size)} == {size.at(self.chain.sizes)}" for size in varying]


def _tiling(step: Step) -> Tiling:
    rows, warps, blocks = step.tile
    return Tiling(rows, warps, blocks, step.stages)
