"""Lets intermediates share workspace where their lifetimes do not overlap.

A value may take another's place only if every step that uses the other has finished before its writer starts. The order
of the steps does not say that, since they may be on different streams: only a stream's own order and its waits do.
Programmatic dependent launch changes nothing here. A kernel that starts early touches no workspace before its wait,
which ends once the kernel before it has finished, and that one has waited in its turn.
"""

from collections.abc import Sequence

from kforge.compiler.ir import Node
from kforge.compiler.ir.sizes import count
from kforge.compiler.schedule import streams
from kforge.compiler.schedule.plan import Schedule
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Region
from kforge.compiler.schedule.selector import Selector
from kforge_toolchain.task import Sizes


def in_memory(selector: Selector, schedule: Schedule) -> list[Node]:
    """The intermediates that it does not keep on chip."""
    on_chip = {x for step in schedule.steps for each in step.launches for x in selector[each].kernel.on_chip()}
    return [each for each in selector.program.intermediates if each not in on_chip]


def slots(selector: Selector, schedule: Schedule, sizes: Sizes) -> list[list[Node]]:
    """The values of a slot lie there one after the other. That is right at any size, and packed for `sizes`."""
    program, values = selector.program, in_memory(selector, schedule)
    finished = _finished_before(streams.place(selector.cover(schedule.steps), schedule.overlap))

    # As bit sets of steps: those that use a value, and those that have finished before it is written
    users, before = dict.fromkeys(values, 0), dict[Node, int]()
    for at, step in enumerate(schedule.steps):
        for part in selector[step].kernel.fusion.parts:
            made = (program.pieces[x].whole if x in program.pieces else x for x in part.nodes)
            for each in filter(users.__contains__, (*made, *(program.storage(x.node) for x in part.reads))):
                users[each] |= 1 << at
                before[each] = before.get(each, finished[at]) & finished[at]

    # The next chunk may need again whatever the loop uses
    loop = [at for at, step in enumerate(schedule.steps) if program.is_chunked(selector[step].kernel.region)]
    for each in [each for each in values if any(users[each] >> at & 1 for at in loop)]:
        users[each] |= sum(1 << at for at in loop)
        before[each] &= finished[loop[0]]
    in_place = _stored_over_logits(program)

    def are_apart(one: Node, other: Node) -> bool:
        if {one, other} == in_place:
            return True
        return not users[one] & ~before[other] or not users[other] & ~before[one]

    found: list[list[Node]] = []
    for each in sorted(values, key=lambda each: -_bytes(program, each, sizes)):
        if slot := next((slot for slot in found if all(are_apart(each, other) for other in reversed(slot))), None):
            slot.append(each)
        else:
            found.append([each])
    places = {each: at for at, each in enumerate(values)}
    return sorted((sorted(slot, key=users.__getitem__) for slot in found), key=lambda slot: places[slot[0]])


def bytes_taken(selector: Selector, schedule: Schedule, sizes: Sizes) -> int:
    """By its intermediates. What a kernel takes for itself, such as for partial sums, comes on top."""
    return sum(max(_bytes(selector.program, each, sizes) for each in slot) for slot in slots(selector, schedule, sizes))


def _bytes(program: Program, each: Node, sizes: Sizes) -> int:
    return count(program.extent(each)).at(sizes) * program.buffers[each].dtype.size


def _stored_over_logits(program: Program) -> set[Node]:
    """A chunk of logits, and the first result of their type. Each thread stores the very elements that it has read."""
    if not (loop := program.chunks):
        return set()
    dtype, others = program.buffers[loop.logits].dtype, (x for x in program.intermediates if x is not loop.logits)
    return {loop.logits, *[each for each in others if loop.holds(each) and program.buffers[each].dtype is dtype][:1]}


def _finished_before(placed: Sequence[streams.Placed]) -> list[int]:
    through: dict[Region, int] = {}  # a step, and all that have finished before it
    last: dict[int, Region] = {}
    found = []
    for at, (region, stream, waits) in enumerate(placed):
        earlier = 0
        for other in (*waits, *([last[stream]] if stream in last else ())):
            earlier |= through[other]
        through[region], last[stream] = earlier | 1 << at, region
        found.append(earlier)
    return found
