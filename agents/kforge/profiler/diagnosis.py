"""Turns Nsight Compute's metrics, the compiler's statistics and the floor into a diagnosis."""

import functools
from collections.abc import Collection, Mapping

from kforge.runs.types import Diagnosis, KernelDiagnosis, ShapeDiagnosis
from kforge_toolchain.build.ptxas import short_name
from kforge_toolchain.build.symbols import demangle
from kforge_toolchain.device import Device
from kforge_toolchain.evaluator import Report
from kforge_toolchain.floor import Floor
from kforge_toolchain.outcomes import KernelProfile, KernelStats, Profile

_ROOFS = {"tensor": "tensor", "fma": "FMA", "dram": "DRAM"}
_NEAR_FLOOR = 1.05
_PLAINLY_BOUND = 70  # percent of a unit's peak


def is_at_floor(time_us: float, floor: Floor, device: Device) -> bool:
    """Well under it, it is the floor that is wrong: the reference does work that a kernel can skip."""
    return device.rates is not None and 0.8 < time_us / (floor.us + device.rates.empty_launch_us) <= _NEAR_FLOOR


def diagnose(report: Report, profile: Profile, floors: Mapping[str, Floor], skipped: Collection[str] = ()) -> Diagnosis:
    compiled = report.built.kernels if report.built else ()
    stats = {kernel.symbol: kernel for kernel in compiled}
    shapes = {}
    for shape, time_us in (report.times.medians if report.times else {}).items():
        launches = profile.shapes.get(shape, ())
        total = sum(launch.metrics.get("duration_ns", 0) for launch in launches)
        kernels = tuple(_kernel(launch, stats.get(launch.symbol), total) for launch in launches)
        shapes[shape] = ShapeDiagnosis(time_us=time_us, floor=floors[shape], kernels=kernels)
    notes = report.built.notes if report.built else ()
    return Diagnosis(compiled=compiled, shapes=shapes, notes=notes, skipped=tuple(skipped))


@functools.cache
def _name(symbol: str) -> str:
    """Of a function that kforge did not compile: a library's, an extension's or Triton's."""
    return (short_name(demangle([symbol])[0]) if symbol.startswith("_Z") else symbol)[:60]


def _kernel(launch: KernelProfile, stats: KernelStats | None, total_ns: float) -> KernelDiagnosis:
    metrics = dict(launch.metrics)

    def derive(name: str, *parts: str, per: str | None = None, plus: float = 0) -> None:
        if all(part in metrics for part in parts) and (per is None or metrics.get(per)):
            metrics[name] = (sum(metrics[part] for part in parts) + plus) / (metrics[per] if per else 1)

    derive("dram_bytes", "dram_read_bytes", "dram_written_bytes")
    derive("shared_bytes", "dynamic_shared_bytes", plus=stats.shared_bytes if stats else 0)
    derive("conflict_share", "bank_conflicts", per="shared_wavefronts")
    derive("sectors_a_load", "load_sectors", per="load_requests")
    roof = max(metrics.keys() & _ROOFS.keys(), key=lambda unit: (metrics[unit], unit), default=None)
    if roof and "dram" not in metrics and metrics[roof] < _PLAINLY_BOUND:
        roof = None  # it may well be memory
    return KernelDiagnosis(
        name=stats.name if stats else _name(launch.symbol),
        stats=stats,
        share=round(metrics["duration_ns"] / total_ns, 4) if total_ns and "duration_ns" in metrics else None,
        roof=_ROOFS[roof] if roof else None,
        roof_percent=metrics[roof] if roof else None,
        metrics={name: round(value, 3) for name, value in metrics.items()},
        lines=launch.lines,
    )
