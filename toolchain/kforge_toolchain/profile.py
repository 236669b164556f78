"""Nsight Compute's metrics for each kernel of a launch. They serve diagnosis, and never ranking."""

import contextlib
import csv
import re
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from kforge_toolchain.backends.gpu.tools import SoloRun, find_tool
from kforge_toolchain.device import Device
from kforge_toolchain.jobs import Inspect
from kforge_toolchain.outcomes import KernelProfile, Profile
from kforge_toolchain.process import run_bounded
from kforge_toolchain.stalls import SAMPLED, read_hot_loops, read_stalls

_SUSTAINED = "avg.pct_of_peak_sustained_elapsed"
STALLS = (
    *("long_scoreboard", "short_scoreboard", "barrier", "mio_throttle", "lg_throttle", "math_pipe_throttle"),
    *("wait", "membar", "gmma"),
)
# Values are in base units: ns, bytes, percent and counts. A stall is in warps waiting for each one that issues.
METRICS = {
    "duration_ns": "gpu__time_duration.sum",
    "blocks": "launch__grid_size",
    "threads": "launch__block_size",
    "registers": "launch__registers_per_thread",
    "dynamic_shared_bytes": "launch__shared_mem_per_block_dynamic",
    "waves": "launch__waves_per_multiprocessor",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "sm": f"sm__throughput.{_SUSTAINED}",
    "tensor": f"sm__pipe_tensor_cycles_active.{_SUSTAINED}",
    "fma": f"sm__pipe_fma_cycles_active.{_SUSTAINED}",
    "dram": f"dram__throughput.{_SUSTAINED}",
    "l2": f"lts__throughput.{_SUSTAINED}",
    "l1": f"l1tex__throughput.{_SUSTAINED}",
    "dram_read_bytes": "dram__bytes_read.sum",
    "dram_written_bytes": "dram__bytes_write.sum",
    "l2_hit_sectors": "lts__t_sectors_lookup_hit.sum",
    "l2_missed_sectors": "lts__t_sectors_lookup_miss.sum",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "shared_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "load_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "load_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    **{f"stall_{name}": f"smsp__average_warps_issue_stalled_{name}_per_issue_active.ratio" for name in STALLS},
}
# The names that they have on an RTX 50 and its kin.
_RENAMED = {"dram_read_bytes": "dram__bytes_op_read.sum", "dram_written_bytes": "dram__bytes_op_write.sum"}
MISSING = "Nsight Compute (ncu) is missing: install it from developer.nvidia.com/nsight-compute, or with a CUDA toolkit"
_REFUSALS = {
    "ERR_NVGPUCTRPERM": (
        "Nsight Compute may not read the GPU's counters (ERR_NVGPUCTRPERM): run as root, add `--cap-add SYS_ADMIN` to "
        "the container, or load the driver with NVreg_RestrictProfilingToAdminUsers=0"
    ),
    "InterprocessLockFailed|lock file": "Nsight Compute is locked by another user: wait, or set TMPDIR to your own",
    "driver resource was unavailable": "another profiler holds the GPU's counters: stop it (`dcgmi profile --pause`)",
}
_UNITS = {"us": 1e3, "usecond": 1e3, "ms": 1e6, "msecond": 1e6, "s": 1e9, "second": 1e9}
_UNITS |= {"Kbyte": 1e3, "Mbyte": 1e6, "Gbyte": 1e9}
_SECONDS = 180


def metrics_of(device: Device) -> dict[str, str]:
    """The metrics to ask of that GPU. Only Hopper has wgmma to wait for."""
    named = METRICS | (_RENAMED if device.chip >= 120 else {})
    return {name: metric for name, metric in named.items() if name != "stall_gmma" or device.chip == 90}


def inspect(device: Device, folder: Path, job: Inspect, turn: Callable[[], AbstractContextManager[None]]) -> Profile:
    """Runs Nsight Compute. Only the measuring holds the GPU, through `turn`; reading the report does not."""
    ncu = find_tool("ncu")
    if not ncu:
        return Profile(missing=MISSING)
    if job.lines:
        with tempfile.TemporaryDirectory(prefix="kforge-") as scratch:
            report = Path(scratch, "lines.ncu-rep")
            with turn():
                profile = _measure(ncu, device, folder, job, report)
            if not profile.missing:
                return _with_lines(profile, ncu, report, job)
    with turn():
        return _measure(ncu, device, folder, job, None)


def _measure(ncu: Path, device: Device, folder: Path, job: Inspect, report: Path | None) -> Profile:
    """A `report` gets the samples of each instruction."""
    shapes = tuple(job.task.shapes.values())
    solo = SoloRun(device=device, task=job.task, folder=folder, source=job.source, shapes=shapes, profiled=True)
    flags = ["--profile-from-start=off", "--clock-control=none", "--csv", "--page=raw", "--print-units=base"]
    wanted = list(metrics_of(device).values())
    if report:
        flags += ["--force-overwrite", f"--export={report}"]
        wanted += SAMPLED
    while True:
        done = solo.under([ncu, *flags, "--print-kernel-base=mangled", f"--metrics={','.join(wanted)}"], _SECONDS)
        errors = "".join(line for line in done.output.splitlines() if line.startswith("==ERROR=="))
        known = [metric for metric in wanted if metric.partition(".")[0] not in errors]
        if known == wanted or not known:
            break
        wanted = known
    if done.limit:
        return Profile(missing=f"Nsight Compute {done.limit}")
    return read_profile(done.output, list(job.task.shapes))


def _with_lines(profile: Profile, ncu: Path, report: Path, job: Inspect) -> Profile:
    """The profile stays as it is where the source page does not list the same launches."""
    page = report.with_suffix(".csv")
    flags = ["--page=source", "--print-source=cuda,sass", "--csv", "--print-kernel-base=mangled", f"--log-file={page}"]
    if run_bounded([ncu, "--import", report, *flags], report.parent, _SECONDS).status != 0 or not page.exists():
        return profile
    with page.open(errors="replace", newline="") as rows:
        found = read_stalls(rows, job.source)
        rows.seek(0)
        loops = read_hot_loops(rows) if job.sass else [()] * len(found)
    if [symbol for symbol, _ in found] != [each.symbol for launches in profile.shapes.values() for each in launches]:
        return profile
    more = ({"lines": lines, "sass": loop} for (_, lines), loop in zip(found, loops, strict=True))
    return Profile(
        shapes={
            shape: tuple(launch.model_copy(update=next(more)) for launch in launches)
            for shape, launches in profile.shapes.items()
        }
    )


def read_profile(output: str, shapes: list[str]) -> Profile:
    """Reads ncu's CSV, and deals its rows out to the shapes by the counts of kernels that `solo` printed."""
    launches = _launches(output)
    counts = [int(count) for count in re.findall(r"^kforge: (\d+) kernels", output, re.MULTILINE)]
    if len(counts) != len(shapes) or sum(counts) != len(launches):
        refusal = next((remedy for pattern, remedy in _REFUSALS.items() if re.search(pattern, output)), None)
        errors = re.findall(r"^==ERROR== (.*)", output, re.MULTILINE) or [
            "it reported other kernels than were launched"
        ]
        return Profile(missing=refusal or f"Nsight Compute failed: {errors[0][:300]}")
    rows = iter(launches)
    return Profile(shapes={shape: tuple(next(rows) for _ in range(n)) for shape, n in zip(shapes, counts, strict=True)})


def _launches(output: str) -> list[KernelProfile]:
    header = re.search(r'^"ID",', output, re.MULTILINE)
    lines = [line for line in output[header.start() :].splitlines() if line.startswith('"')] if header else []
    units: dict[str, str] = {}
    launches = []
    for row in csv.DictReader(lines):
        if not row["ID"]:
            units = row
            continue
        metrics = {}
        for name, metric in (*METRICS.items(), *_RENAMED.items()):
            with contextlib.suppress(ValueError):  # "n/a", or no such column
                scale = _UNITS.get(units.get(metric, "").partition("/")[0], 1)
                metrics[name] = float((row.get(metric) or "").replace(",", "")) * scale
        # ncu's own rate divides counters of different replay passes, and passes 100% in a short launch.
        hits, misses = metrics.pop("l2_hit_sectors", None), metrics.pop("l2_missed_sectors", None)
        if hits is not None and misses is not None and hits + misses:
            metrics["l2_hits"] = 100 * hits / (hits + misses)
        launches.append(KernelProfile(symbol=row["Kernel Name"], metrics=metrics))
    return launches
