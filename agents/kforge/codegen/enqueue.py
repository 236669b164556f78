"""The host code that enqueues one schedule: it takes the workspace, and launches each step on its stream."""

from collections.abc import Sequence

from kforge.compiler.ir.sizes import ZERO
from kforge.compiler.kernels import expressions
from kforge.compiler.schedule import streams, workspace
from kforge.compiler.schedule.kernel import AnyKernel
from kforge.compiler.schedule.plan import Config, Schedule, Step
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.selector import Selector
from kforge_toolchain.task import Sizes

Launch = tuple[AnyKernel, Config]


def launches_of(selector: Selector, steps: Sequence[Step]) -> list[Launch]:
    return [(selector[each].kernel, each.config) for step in steps for each in step.launches]


def lines(selector: Selector, schedule: Schedule, sizes: Sizes | None) -> list[str]:
    """The workspace is packed for `sizes`. With none, no part of it is used twice."""
    opening = takes(selector, schedule, sizes) + ["queue.chain();"] * schedule.chained
    return opening + (
        _on_streams(selector, schedule) if schedule.overlap else _in_turn(selector, schedule, bool(sizes))
    )


def takes(selector: Selector, schedule: Schedule, sizes: Sizes | None = None) -> list[str]:
    buffers, found = selector.program.buffers, []
    apart = ([each] for each in workspace.in_memory(selector, schedule))
    for slot in workspace.slots(selector, schedule, sizes) if sizes else apart:
        for at, each in enumerate(slot):
            (name, dtype), count = buffers[each], expressions.product(selector.program.extent(each))
            found.append(f"p.{name} = queue.{'retake' if at else 'take'}<{dtype.c_type}>({count});")
    for each, (source, start, *_) in selector.program.aliases.items():
        address = f"p.{buffers[source].name}" + f" + {expressions.total([expressions.size(start)])}" * (start != ZERO)
        found.append(f"if (queue.live()) p.{buffers[each].name} = {address};")
    return found + [line for kernel, _ in launches_of(selector, schedule.steps) for line in kernel.reserves()]


def calls(selector: Selector, step: Step) -> list[str]:
    return [kernel.call(config) for kernel, config in launches_of(selector, [step])]


def _in_turn(selector: Selector, schedule: Schedule, reuses: bool) -> list[str]:
    """On one stream, what a kernel takes for itself is free again for the next."""
    launches = launches_of(selector, schedule.steps)
    takers = [at for at, (kernel, config) in enumerate(launches) if reuses and kernel.takes_scratch(config)]
    loop = [at for at, (kernel, _) in enumerate(launches) if selector.program.is_chunked(kernel.region)]
    rewinds = {*takers[1:], *set(takers).intersection(loop)}
    found = ["const size_t scratch = queue.bytes_taken();"] * bool(rewinds)
    for at, (kernel, config) in enumerate(launches):
        own = ["queue.rewind(scratch);"] * (at in rewinds) + [kernel.call(config)]
        found += [_for_each_chunk(selector.program)] if at in loop[:1] else []
        found += [f"  {line}" for line in own] + ["}"] * (at == loop[-1]) if at in loop else own
    return found


def _for_each_chunk(program: Program) -> str:
    chunk, rows, most = f"p.{program.chunk}", *map(expressions.size, (program.loop.rows, program.loop.most_rows))
    return f"for ({chunk} = kforge::Chunk::from(0, {rows}, {most}); {chunk}.rows; {chunk} = {chunk}.next()) {{"


def _on_streams(selector: Selector, schedule: Schedule) -> list[str]:
    placed = streams.place(selector.cover(schedule.steps), overlap=True)
    awaited = {region for each in placed for region in each.waits}
    found, current = [f"queue.fork({max(each.stream for each in placed) + 1});"], None
    for step, (region, stream, waits) in zip(schedule.steps, placed, strict=True):
        found += [f"queue.on({stream});"] * (stream != current) + [f"queue.wait({each.name}_done);" for each in waits]
        found += calls(selector, step)
        found += [f"const cudaEvent_t {step.name}_done = queue.mark();"] * (region in awaited)
        current = stream
    return [*found, "queue.join();"]
