"""The elementwise work that follows a kernel's loop: what may join it, and its functor."""

from collections.abc import Iterable, Mapping, Sequence

from kforge.compiler.ir import Node, Number
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.pointwise.kernel import Pointwise
from kforge.compiler.kernels.printer import Body, Stored
from kforge.compiler.kernels.templating import fill
from kforge.compiler.kernels.transposed import EpilogueBody
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, Read, Refusal, Region, aligned, merged


def looping(kind: str, program: Program, anchor: Node) -> Region:
    """The seed of a kernel with a loop, in which any element of an operand may be read."""
    return Region(kind, anchor.shape, [anchor], [Read(read.node, None) for read in program.reads(anchor)], anchor.over)


def join(kind: str, host: Region, guest: Region) -> Fusion | Refusal | None:
    """Elementwise work on the results of a host of this kind joins its epilogue."""
    if host.kind != kind or guest.loop or not any(read.node in host.members for read in guest.reads):
        return None
    if guest.kind != Pointwise.KIND:
        return Refusal([host, guest], "an epilogue holds a tile of the result, and not whole rows")
    if guest.shape != host.shape:
        return Refusal([host, guest], "an epilogue cannot change the shape of the result")
    return Fusion(merged([host, guest], host), [host, guest], forwarded=aligned(guest))


def functor(
    program: Program,
    region: Region,
    totals: Mapping[Node, str] | None = None,
    stored: Sequence[Stored] | None = None,
    absorbed: Sequence[Node] = (),
    source: Node | None = None,
    tma: bool = False,
) -> str:
    """`Epilogue_<name>`, which turns the finished `totals` into the `stored` values: by default, the region's own.

    The totals already hold the terms that are `absorbed`. With `tma`, the stored values and `source`, an input of their
    shape, are marked as ones that TMA may move.
    """
    totals = totals or {region.anchors[0]: "total"}
    body = EpilogueBody(program, region, {each: f"{name}[i]" for each, name in totals.items()}, holder="in.")
    body.absorbed += absorbed
    body.store_in(stored or [Stored(each, each) for each in region.writes])
    return printed(region.name, body, totals.values(), region.anchors[0].number, source, tma)


def printed(name: str, body: Body, totals: Iterable[str], number: Number, source: Node | None, tma: bool) -> str:
    marked = body.vector_of(source) if source and tma else None
    loads = [load.call.replace("load", "load_source", load is marked) for load in body.loads]
    parameters = [f"const kforge::Values<{expressions.C_TYPES[number]}>& {each}" for each in totals]
    return fill("epilogue", name=name, body=body, loads=loads, tma=tma, totals=parameters)
