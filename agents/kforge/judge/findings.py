"""The built-in Judge's rules: which figures point to which move."""

from collections.abc import Iterator
from dataclasses import dataclass

from kforge.codegen import Move
from kforge.compiler.kernels.gemm.model import tf32x3_pays
from kforge.runs.text.metrics import busiest, launch_names, stalls
from kforge.runs.types import Diagnosis, KernelDiagnosis, ShapeDiagnosis
from kforge_toolchain.device import Device
from kforge_toolchain.outcomes import KernelStats
from kforge_toolchain.task import DType, Task

_AMPERE, _HOPPER = 80, 90
_SLIGHT_SHARE, _NEAR_ROOF, _WIDE_GAP = 0.03, 97, 0.25


@dataclass(frozen=True)
class Finding:
    """`worth` is a guess at the share of its shape's time that the move could win. It only orders the findings."""

    move: Move
    bottleneck: str
    evidence: str
    worth: float
    shape: str | None = None
    kernel: str | None = None


def findings(diagnosis: Diagnosis, task: Task, device: Device) -> Iterator[Finding]:
    for name, shape in diagnosis.shapes.items():
        for title, kernel in zip(launch_names(shape.kernels), shape.kernels, strict=True):
            if kernel.share and kernel.share >= _SLIGHT_SHARE:
                for move, bottleneck, figures, gain in _of_kernel(kernel, shape, task, device):
                    evidence = f"{name}: {title} takes {kernel.share:.0%} of the time; {figures}"
                    yield Finding(move, bottleneck, evidence, gain * kernel.share, name, kernel.name)
        yield from _of_pass(name, shape, device) if shape.kernels else _of_time(name, shape)
        yield from _of_traffic(name, shape, diagnosis.compiled, task, device)
    if not any(shape.kernels for shape in diagnosis.shapes.values()):
        yield from _of_build(diagnosis.compiled, task, device)


def _suits_tensor_cores(task: Task, device: Device) -> bool:
    return task.dtype is not DType.FLOAT32 or tf32x3_pays(device) or ("tf32" in task.allow and device.capability >= 80)


def _suits_wgmma(task: Task, device: Device) -> bool:
    return device.capability == _HOPPER and task.dtype is not DType.FLOAT32


def _is_finish(kernel: str) -> bool:
    """Such a kernel of the built-in Coder's only adds up partial sums."""
    return kernel.startswith("finish_")


def _of_kernel(
    kernel: KernelDiagnosis, shape: ShapeDiagnosis, task: Task, device: Device
) -> Iterator[tuple[Move, str, str, float]]:
    # A metric that is missing compares as NaN, so no rule fires on it.
    tensor, fma, dram, l2, blocks, waves, occupancy = (
        kernel.metrics.get(name, float("nan"))
        for name in ("tensor", "fma", "dram", "l2", "blocks", "waves", "occupancy")
    )
    matrix, (busy, slack) = kernel.stats.matrix if kernel.stats else None, busiest(kernel)
    stall = next(iter(stalls(kernel)), ("", 0.0))
    pipes = f"tensor pipe {tensor:.0f}%, FMA pipe {fma:.0f}%, DRAM {dram:.0f}%".replace("nan%", "not measured")
    is_gemm = bool(matrix) or (shape.floor.work.flops > 0 and ((fma > 10 and not fma <= dram) or tensor > 10))

    # Of a kernel that kforge did not compile, only the counters tell.
    if is_gemm and not (matrix or (tensor > 1 and not kernel.stats)) and _suits_tensor_cores(task, device):
        yield Move.TENSOR_CORES, "GEMMs run on the FMA pipe while the tensor cores idle", pipes, 2
    if matrix == "mma" and _suits_wgmma(task, device):
        bottleneck = "threads spend their issue slots on loading operands for mma.sync"
        yield Move.WARPGROUP_MMA, bottleneck, f"{pipes}, L1 {kernel.metrics.get('l1', 0):.0f}%", 0.2 + 0.4 * slack
    if not busy >= _NEAR_ROOF:
        below = "no unit runs at its peak, and " * bool(kernel.roof)
        yield Move.TUNE, f"{below}only an estimate chose the tiles", pipes, 0.05 + 0.1 * slack
    if blocks < 0.8 * device.multiprocessors and not busy >= 60:
        idle = 1 - blocks / device.multiprocessors
        figures = f"{blocks:.0f} blocks for {device.multiprocessors} multiprocessors; {pipes}"
        yield Move.MORE_SPLITS, "too few blocks to fill the GPU", figures, 0.3 * idle
        yield Move.SMALLER_TILES, "too few blocks to fill the GPU", figures, 0.25 * idle
    if not is_gemm:
        return
    if kernel.stats and kernel.stats.spill_bytes:
        yield Move.SMALLER_TILES, "registers spill", f"{kernel.stats.spill_bytes} bytes spilled a thread", 0.3
    if l2 > max(2 * dram, 50) and blocks >= device.multiprocessors and busy < 80:
        yield Move.LARGER_TILES, "operands are read from L2 too often", f"L2 {l2:.0f}%; {pipes}", 0.2 * slack
    if stall[0] == "long_scoreboard" and busy < 70:
        figures = f"{stall[1]:.1f} warps wait on memory for each that issues; {pipes}"
        yield Move.MORE_STAGES, "warps wait for their loads", figures, 0.1 * slack
    if shape.floor.bound == "memory" and waves > 1 and occupancy < 25 and dram < 70:
        figures = f"occupancy {occupancy:.0f}% over {waves:.1f} waves; {pipes}"
        yield Move.FEWER_STAGES, "too few warps are resident to hide latency", figures, 0.12 * slack
        yield Move.SMALLER_TILES, "too few warps are resident to hide latency", figures, 0.15 * slack


def _of_pass(name: str, shape: ShapeDiagnosis, device: Device) -> Iterator[Finding]:
    kernels = [kernel for kernel in shape.kernels if kernel.share]
    plain = [kernel for kernel in kernels if kernel.stats and not kernel.stats.matrix]
    share = sum(kernel.share or 0 for kernel in plain)
    if len(plain) < len(kernels) and share >= _SLIGHT_SHARE:
        names = ", ".join(dict.fromkeys(kernel.name for kernel in plain))
        evidence = f"{name}: {names} take {share:.0%} of the time"
        if all("dram_read_bytes" in kernel.metrics for kernel in plain):
            evidence += f", and read {sum(kernel.metrics['dram_read_bytes'] for kernel in plain) / 1e6:.1f} MB"
        if not all(_is_finish(kernel.name) for kernel in plain):
            bottleneck = "sums make passes of their own over memory"
            yield Finding(Move.FUSE_REDUCTIONS, bottleneck, evidence, 0.6 * share, name)
        yield Finding(Move.FEWER_SPLITS, "partial sums take long to add up", evidence, 0.1 * share, name)
    weak = [kernel for kernel in kernels if (kernel.roof_percent or 100) < 60]
    serial = sum(kernel.metrics["duration_ns"] for kernel in kernels) / 1000
    if len(kernels) > 2 and len(weak) > 1:
        share = sum(kernel.share or 0 for kernel in weak)
        evidence = (
            f"{name}: {len(weak)} of {len(kernels)} kernels, with {share:.0%} of the time, keep no unit 60% busy; "
            f"one by one all take {serial:.1f} µs, and the launch takes {shape.time_us:.1f}"
        )
        yield Finding(Move.OVERLAP, "kernels that leave the GPU half idle run one by one", evidence, 0.2 * share, name)


def _of_traffic(
    name: str, shape: ShapeDiagnosis, compiled: tuple[KernelStats, ...], task: Task, device: Device
) -> Iterator[Finding]:
    """The floor counts each tensor once. Without a profile, any kernel of the file may be one that this shape runs."""
    kernels = [kernel.stats for kernel in shape.kernels if kernel.stats] if shape.kernels else compiled
    gemms, gap = sum(bool(kernel.matrix) for kernel in kernels), 1 - shape.floor.us / shape.time_us
    suits = task.dtype is not DType.FLOAT32 and device.capability >= _AMPERE
    if suits and gemms > 1 and gap > _WIDE_GAP:
        evidence = f"{against_floor(name, shape)}, with {gemms} kernels on tensor cores"
        yield Finding(Move.FUSE_PRODUCTS, "each GEMM makes its own trip through memory", evidence, 0.7 * gap, name)


def _of_build(compiled: tuple[KernelStats, ...], task: Task, device: Device) -> Iterator[Finding]:
    """What the compiler's statistics alone suggest."""
    kinds = {kernel.matrix for kernel in compiled}
    if (
        kinds == {None}
        and _suits_tensor_cores(task, device)
        and any(op in task.reference for op in ("@", "dot", "matmul"))
    ):
        evidence = f"none of {len(compiled)} compiled kernels holds a tensor-core instruction"
        yield Finding(Move.TENSOR_CORES, "GEMMs do not use the tensor cores", evidence, 2)
    for kernel in compiled:
        if kernel.spill_bytes:
            evidence = f"{kernel.name} spills {kernel.spill_bytes} bytes a thread, with {kernel.registers} registers"
            yield Finding(Move.SMALLER_TILES, "registers spill", evidence, 0.25, kernel=kernel.name)
    plain = list(dict.fromkeys(kernel.name for kernel in compiled if not (kernel.matrix or _is_finish(kernel.name))))
    if plain and kinds != {None}:
        evidence = f"{', '.join(plain)} run apart from the GEMMs"
        yield Finding(Move.FUSE_REDUCTIONS, "sums make passes of their own over memory", evidence, 0.4)
    if len(compiled) > 2:
        yield Finding(Move.OVERLAP, "independent kernels may run one by one", f"{len(compiled)} kernels", 0.3)
    if "mma" in kinds and "wgmma" not in kinds and _suits_wgmma(task, device):
        evidence = f"the GEMMs use mma.sync, and {device.arch} has wgmma"
        yield Finding(Move.WARPGROUP_MMA, "mma.sync cannot reach Hopper's tensor rate", evidence, 0.2)


def _of_time(name: str, shape: ShapeDiagnosis) -> Iterator[Finding]:
    """With a time but no counters, the floor's kind says which way to try."""
    gap, evidence = 1 - shape.floor.us / shape.time_us, against_floor(name, shape)
    move = Move.LARGER_TILES if shape.floor.bound == "compute" else Move.SMALLER_TILES
    yield Finding(Move.TUNE, "only an estimate chose the tiles", evidence, 0.02 + 0.03 * max(gap, 0), name)
    if gap > 0.2:
        yield Finding(move, f"far from the {shape.floor.bound} floor", evidence, 0.05 * gap, name)


def against_floor(name: str, shape: ShapeDiagnosis) -> str:
    return f"{name}: {shape.time_us:.1f} µs against a {shape.floor.bound} floor of {shape.floor.us:.1f}"
