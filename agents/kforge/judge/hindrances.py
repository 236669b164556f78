"""Says in a few sentences what holds a kernel back, and the one change to try."""

from collections.abc import Iterator
from typing import NamedTuple

from kforge.codegen import Move
from kforge.judge.findings import findings
from kforge.runs.text.metrics import NO_DRAM, busiest, lacks_dram, launch_names, sound, stalls
from kforge.runs.types import Diagnosis, KernelDiagnosis, ShapeDiagnosis
from kforge_toolchain.device import Device
from kforge_toolchain.task import Task

_WIDEST_LOAD = 16  # sectors of a coalesced load of 16 bytes a thread
_SPARE_TRAFFIC, _BUSY = 1.3, 75
_FOR_GEMMS = {Move.TENSOR_CORES, Move.WARPGROUP_MMA, Move.LARGER_TILES, Move.MORE_STAGES, Move.FUSE_PRODUCTS}
_WAITS = {
    "long_scoreboard": "for global memory",
    "short_scoreboard": "for shared memory or a special function",
    "barrier": "at a barrier",
    "lg_throttle": "for room in the queue of global accesses",
    "mio_throttle": "for room in the queue of shared accesses",
    "math_pipe_throttle": "for a math pipe",
    "gmma": "for wgmma",
}


class _Cause(NamedTuple):
    """`worth` is a guess at the share of the time that `change` could win. It only orders the causes."""

    worth: float
    text: str
    change: str


def explained(diagnosis: Diagnosis, shape: str, task: Task, device: Device) -> list[str]:
    """At one shape. Without a profile, there is less to go on."""
    diagnosis = sound(diagnosis).model_copy(update={"shapes": {shape: sound(diagnosis).shapes[shape]}})
    own = diagnosis.shapes[shape]
    sentences = [f"That is {own.time_us / own.floor.us:.1f} times its {own.floor.bound} floor."]
    sentences += [NO_DRAM] * lacks_dram(own)
    causes = [*_of_gemms(diagnosis, task, device), *_of_pass(own)]
    named = zip(launch_names(own.kernels), own.kernels, strict=True)
    name, kernel = max(named, key=lambda each: each[1].share or 0, default=("", None))
    if kernel and kernel.share:
        causes += (each._replace(worth=each.worth * kernel.share) for each in _of_kernel(kernel, own, device))
        share = f"has {kernel.share:.0%} of the time of {len(own.kernels)} launches, and " * (len(own.kernels) > 1)
        sentences += (
            [f"`{name}` {share}reaches {kernel.roof_percent:.0f}% of the {kernel.roof} peak."] if kernel.roof else []
        )
    if not (cause := max(causes, default=None)):
        return sentences
    line = next(iter(kernel.lines), None) if kernel else None
    sentences.append(f"{cause.text}.")
    if line:
        sentences.append(
            f"{line.share:.0%} of its waiting is at {line.file}:{line.line}, mostly "
            f"{_WAITS.get(line.reason, f'on {line.reason}')}: `{line.text}`."
        )
    return [*sentences, f"Try this: {cause.change}"]


def _of_gemms(diagnosis: Diagnosis, task: Task, device: Device) -> Iterator[_Cause]:
    for each in findings(diagnosis, task, device):
        is_measured = any(shape.kernels for shape in diagnosis.shapes.values()) or each.shape is None
        if each.move in _FOR_GEMMS and is_measured:
            figures, advice = each.evidence.split("; ", 1)[-1].removeprefix(f"{each.shape}: "), each.move.description
            text = f"{each.bottleneck[0].upper()}{each.bottleneck[1:]}: {figures}".replace("Mma.sync", "mma.sync")
            yield _Cause(min(each.worth, 0.85), text, advice[0].lower() + advice[1:])


def _of_pass(shape: ShapeDiagnosis) -> Iterator[_Cause]:
    count, needed = len(shape.kernels), shape.floor.work.bytes
    moved = sum(kernel.metrics.get("dram_bytes", 0) for kernel in shape.kernels)
    fuse = "fuse the launches, so that no intermediate goes through memory."
    if moved > _SPARE_TRAFFIC * needed:
        bound = sum((kernel.share or 0) * kernel.metrics.get("dram", 0) / 100 for kernel in shape.kernels)
        text = f"It moves {moved / 1e6:.1f} MB through DRAM, and the tensors hold {needed / 1e6:.1f}"
        once = "read each value once, and keep it in registers or shared memory between the passes."
        yield _Cause((1 - needed / moved) * bound, text, fuse if count > 1 else once)
    if count > 1:
        rest = 1 - max(kernel.share or 0 for kernel in shape.kernels)
        yield _Cause(0.5 * rest, f"Its other launches take {rest:.0%} of the time", fuse)


def _of_kernel(kernel: KernelDiagnosis, shape: ShapeDiagnosis, device: Device) -> Iterator[_Cause]:
    # A metric that is missing compares as NaN, so no rule fires on it.
    sectors, conflicts, blocks, occupancy, l1, sm = (
        kernel.metrics.get(name, float("nan"))
        for name in ("sectors_a_load", "conflict_share", "blocks", "occupancy", "l1", "sm")
    )
    (busy, slack), (stall, waiting) = busiest(kernel), next(iter(stalls(kernel)), ("", 0.0))
    if sectors > _WIDEST_LOAD + 0.5 and not busy >= _BUSY:
        text = f"Its loads are not coalesced: one touches {sectors:.1f} sectors, where 32 floats in a row need 4"
        yield _Cause(slack, text, "let neighbouring threads read neighbouring elements, as with a warp for each row.")
    if blocks < 0.8 * device.multiprocessors and not busy >= _BUSY:
        text = f"It has {blocks:.0f} blocks for {device.multiprocessors} multiprocessors"
        yield _Cause(slack * (1 - blocks / device.multiprocessors), text, "deal the work out to more blocks.")
    if conflicts > 0.25:
        text = f"Bank conflicts cause {conflicts:.0%} of its accesses to shared memory"
        yield _Cause(conflicts * (l1 / 100 if l1 > 0 else 0.5), text, "pad or swizzle the tile in shared memory.")
    if kernel.stats and kernel.stats.spill_bytes:
        text = f"It spills {kernel.stats.spill_bytes} bytes a thread"
        yield _Cause(0.4 * slack, text, "hold less in each thread, with smaller tiles or more threads.")
    if stall == "barrier":
        text = f"For each warp that issues, {waiting:.1f} wait at a barrier"
        yield _Cause(0.4 * slack, text, "reduce with warp shuffles, and give a block more work between barriers.")
    if shape.floor.bound == "memory" and sm > max(busy, 60):
        text = f"Instructions bound it, and not memory: the multiprocessors are {sm:.0f}% busy"
        yield _Cause(0.5 * slack, text, "do less for each element: load 16 bytes at a time, and hoist divisions.")
    if stall == "long_scoreboard" and busy < _BUSY:
        text = f"Too few loads are in flight: for each warp that issues, {waiting:.1f} wait for memory"
        more = "keep more warps resident, with fewer registers or less shared memory for each."
        wider = "load 16 bytes a thread, and issue several loads before the first is used."
        text += f", at {occupancy:.0f}% occupancy" * (occupancy > 0)
        yield _Cause(0.3 * slack, text, more if occupancy < 25 else wider)
    if kernel.roof:
        yield _Cause(0.01, "No single figure stands out", "tune the sizes of its blocks and tiles.")
