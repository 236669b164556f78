"""A sum of GEMMs, such as `da @ w1 + db @ w3`, as one kernel that goes through every K with the same accumulators."""

from collections.abc import Iterator
from functools import reduce

from kforge.compiler.ir import Edge, Kind, Node, Size
from kforge.compiler.ir.sizes import count
from kforge.compiler.kernels import epilogue, expressions
from kforge.compiler.kernels.gemm.config import Engine
from kforge.compiler.kernels.gemm.joined import JoinedGemm
from kforge.compiler.kernels.printer import home
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region, merged
from kforge_toolchain.device import Device

_MOST_TERMS = 4


class SummedGemm(JoinedGemm):
    """Each part has one term, and all but the last have nothing else."""

    ENGINES = (Engine.MMA, Engine.TF32X3, Engine.TF32, Engine.SKINNY, Engine.WGMMA)
    IDEA = "GEMMs that are added share their accumulators"

    def __init__(self, program: Program, fusion: Fusion, device: Device) -> None:
        super().__init__(program, fusion, device)
        self._terms = {term: count(term.over) for term in self.region.anchors}
        self.k = reduce(lambda total, k: total.combine("+", k), self._terms.values())

    @classmethod
    def match(cls, program: Program, device: Device) -> Iterator[Fusion | Refusal]:
        gemms, by_sum = program.regions(cls.KIND), dict[Node, list[Region]]()
        for each in gemms:
            by_sum.setdefault(_whole_sum(program, each.anchors[0]), []).append(each)
        for last in reversed(gemms):
            addends, terms = by_sum[_whole_sum(program, last.anchors[0])], []
            for other in addends[: addends.index(last)]:
                if reason := _objection(program, other, last):
                    yield Refusal([other, last], reason)
                else:
                    terms.append(other)
            if terms := terms[1 - _MOST_TERMS :]:
                region = merged([*terms, last], last, f"{terms[-1].name}_into_{last.name}")
                yield Fusion(region, [*terms, last], forwarded={(last, term.members[0]) for term in terms})

    @property
    def _lengths(self) -> list[Size]:
        own = ((self.left_k_major, self.m), (self.right_k_major, self.n))
        return [k if k_major else size for k in self._terms.values() for k_major, size in own]

    def _can_prefetch(self) -> bool:
        return False

    def _epilogue(self, tma: bool) -> str:
        region = self.region
        return epilogue.functor(self.program, region, None, self.stored, region.anchors[1:], self._source, tma)

    def _operands(self) -> str:
        return f"kforge::Added<{super()._operands()}, {len(self._terms)}>"

    def _pointers(self) -> list[str]:
        def terms(side: int) -> str:
            own = ((self._pointer(term.operands[side].node), k) for term, k in self._terms.items())
            return ", ".join(f"{{{pointer}, {expressions.size(k)}}}" for pointer, k in own)

        return ["{{" + terms(side) + "}}" for side in (0, 1)]


def _objection(program: Program, region: Region, last: Region) -> str | None:
    """Its result must only ever be added to that of `last`, in the epilogue of that."""
    (term,), (other,) = region.anchors, last.anchors
    if _layout(program, term) != _layout(program, other):
        return "their operands differ in layout or type"
    if region.members != [term] or program.needed(region, [region, last]) or other in program.buffers:
        return "a term of the sum is needed by itself"
    return None


def _layout(program: Program, gemm: Node) -> list[object]:
    return [(edge.axes, program.buffers[edge.node].dtype) for edge in gemm.operands]


def _whole_sum(program: Program, term: Node) -> Node:
    """The last of a run of additions that it goes into, of which nothing else sees a part."""
    while len(program.readers[term]) == 1 and (term.kind is Kind.CONTRACT or term not in program.buffers):
        (reader,) = program.readers[term]
        adds = reader.kind is Kind.MAP and reader.op == "add" and reader.shape == term.shape
        if not adds or Edge(term, home(term)) not in reader.operands:
            break
        term = reader
    return term
