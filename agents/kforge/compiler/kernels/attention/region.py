"""The region of an attention kernel, and what may join it."""

import itertools
from dataclasses import dataclass, field

from kforge.compiler.ir import Node
from kforge.compiler.ir.graph import in_order
from kforge.compiler.kernels import transposed
from kforge.compiler.kernels.attention.frame import Frame
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Refusal, Region, aligned, merged
from kforge.compiler.schedule.scores.matrices import WIDEST_HEAD

_MOST_RESULTS, _MOST_SUMS = 2, 4


@dataclass(eq=False)
class SweepRegion(Region):
    """Its anchors are sweeps, of which the `program` has the operands."""

    program: Program = field(kw_only=True)

    @property
    def frame(self) -> Frame:
        return Frame(self.program.scores, self.anchors)

    @property
    def fits(self) -> bool:
        """Whether the sweeps go through the same scores, and their results fit in registers together."""
        frame, shapes = self.frame, self.program.task.shapes.values()
        widths = [each.values.width for each in frame.results if each.values]
        is_narrow = all(sum(width.at(sizes) for width in widths) <= WIDEST_HEAD for sizes in shapes)
        are_alike = all(one.is_like(other) for one, other in itertools.combinations(frame.sweeps, 2))
        return are_alike and is_narrow and len(widths) <= _MOST_RESULTS and len(frame.sums) <= _MOST_SUMS

    def joined(self, other: Region) -> "SweepRegion":
        like = other if isinstance(other, SweepRegion) and len(other.shape) > len(self.shape) else self
        return SweepRegion(**vars(merged([self, other], like)), program=self.program)

    def epilogue(self, result: Node) -> Region:
        """One result, the rows' totals, and what is made of that result."""
        own = [each for each in self.members if each not in self.anchors and result in in_order([each])]
        totals = [each.anchor for each in self.frame.sweeps if each not in self.frame.results]
        writes = [each for each in self.writes if each is result or each in own]
        name = self.program.buffers[writes[-1]].name if writes else ""
        return Region(self.kind, result.shape, [result, *totals, *own], self.reads, self.loop, writes, name=name)

    def with_softmax(self, guest: "SweepRegion") -> Fusion | Refusal | None:
        """A sum or a GEMM that needs this region's maxima."""
        peak = self.frame.peak
        if not peak or guest.frame.peak or not (joint := self.joined(guest)).fits:
            return None
        if len(joint.frame.exponentials) > 1 or not joint.frame.exponential:
            return Refusal([self, guest], "the second needs the rows' maxima, and is no online softmax")
        totals = {each.anchor for each in (peak, *self.frame.sums)}
        return Fusion(joint, [self, guest], forwarded={each for each in aligned(guest) if each[1] in totals})

    def beside(self, guest: Region) -> Fusion | None:
        joint = self.joined(guest)
        return Fusion(joint, [self, guest]) if joint.fits and not joint.frame.peak else None

    def with_epilogue(self, guest: Region) -> Fusion | None:
        """Elementwise work on one of the results, or its copy with the heads merged."""
        for own in (self.epilogue(each.anchor) for each in self.frame.results):
            if transposed.order_of(guest.members[0], own):
                return Fusion(self.joined(guest), [self, guest], forwarded={(guest, x.node) for x in guest.reads})
            results = [each for each in own.members if each.shape == guest.shape == own.shape]
            if any(read.node in results for read in guest.reads):
                forwarded = {(guest, each) for _, each in aligned(guest) if each in own.members}
                return Fusion(self.joined(guest), [self, guest], forwarded=forwarded)
        return None
