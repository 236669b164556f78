"""Whether a fusion computes what its parts do. Whether it is faster is no concern here."""

from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion


def hazard(program: Program, fusion: Fusion) -> str | None:
    """A read and a write of one buffer, by two parts, that the kernel does not keep in order."""
    producers = {each: part for part in fusion.parts for each in part.nodes}
    overwriters = {program.overwritten[each]: part for each, part in producers.items() if each in program.overwritten}
    for reader in fusion.parts:
        for read in reader.reads:
            # Through an alias, a read is at other places than the kind takes it to be
            value = program.storage(read.node)
            key = (reader, value) if value is read.node else None
            if (writer := producers.get(value, reader)) is not reader:
                if writer in fusion.deferred:
                    return f"`{program.name_of(value)}` is finished only by a second kernel"
                if key not in fusion.forwarded:
                    return f"`{program.name_of(value)}` is read where another thread may not have written it yet"
            if (writer := overwriters.get(value, reader)) is not reader:
                is_later = writer in fusion.deferred and reader not in fusion.deferred
                if not is_later and key not in fusion.prefetched:
                    return f"`{value.op}` is updated in place while other threads may still read it"
    return None


def cycle(program: Program, fusion: Fusion) -> str | None:
    if program.chunks and len({program.chunks.side(part.nodes[0]) for part in fusion.parts}) > 1:
        return "a loop over chunks of rows holds one of them, or has to run between them"
    blocker = program.cover.blocker(fusion.parts)
    return f"`{program.label(blocker)}` has to run between them" if blocker else None
