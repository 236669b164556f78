"""Runs memcheck and racecheck, which see faults that leave the outputs right."""

import contextlib
import random
import re
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kforge_toolchain.backends.gpu.tools import SoloProcess, SoloRun, find_tool
from kforge_toolchain.check import shapes
from kforge_toolchain.device import Device
from kforge_toolchain.jobs import Sanitize
from kforge_toolchain.outcomes import Checked, Rejected
from kforge_toolchain.pools.card import Waits
from kforge_toolchain.process import Finished, excerpt
from kforge_toolchain.python.races import is_not_its_own
from kforge_toolchain.source import Source

MISSING = "compute-sanitizer is missing, so memcheck and racecheck did not run: pip install nvidia-cuda-sanitizer-api"
_FLAGS = {"memcheck": ("--padding=256", "--report-api-errors=no"), "racecheck": ()}
_SECONDS, _FEW = 90, 10
# A timed shape past either of these meets memcheck only with its rows cut. The data is drawn on the host.
_MEMCHECK_US, _MEMCHECK_BYTES = 5000, 1 << 30
_RACECHECK_WORK, _RACECHECK_BYTES = 1 << 27, 1 << 23
_NAMED_BARRIER = re.compile(r"\bbar(rier)?(\.cta)?\.(sync|arrive)(\.aligned)? +[^,;\"]+,|__barrier_sync_count")
_BARRIER, _PTX_BARRIER = re.compile(r"__syncthreads\(\)"), re.compile(r"\bbar(rier)?(\.cta)?\.sync(\.aligned)? +0 *;")
_FINDING = re.compile(
    # Racecheck only warns of a hazard within a warp, whose threads need not run in step.
    r"^=+ (Invalid |(?i:Error|Warning): (\(Warp Level Programming\) )?(Race|Potential)|Misaligned|Illegal"
    r"|Stack overflow|Out-of-range|Warp )",
    re.MULTILINE,
)


class Standby:
    """A process under each sanitizer that has started up ahead of its job. Threads may share it."""

    def __init__(self, device: Device, waits: Waits) -> None:
        self._device, self._waits, self._lock = device, waits, threading.Lock()
        self._processes: dict[str, SoloProcess] = {}

    def start(self) -> None:
        with self._lock:
            if not self._processes and (sanitizer := find_tool("compute-sanitizer")):
                self._processes = {tool: SoloProcess(_command(sanitizer, tool), self._device) for tool in _FLAGS}

    @contextlib.contextmanager
    def taken(self) -> Iterator[dict[str, SoloProcess]]:
        """Those that are ready, by tool. Each serves once: only its end shows that all findings are printed."""
        self.start()
        with self._lock:
            processes, self._processes = self._processes, {}
        try:
            ready = {tool: each for tool, each in processes.items() if each.is_ready(_SECONDS, self._waits)}
            for tool in processes.keys() - ready.keys():
                processes[tool].close()
            yield ready
        finally:
            for each in processes.values():
                each.close()

    def close(self) -> None:
        with self._lock:
            while self._processes:
                self._processes.popitem()[1].close()


def _command(sanitizer: Path, tool: str) -> list[str]:
    return [str(sanitizer), f"--tool={tool}", *_FLAGS[tool], "--print-limit=3", "--show-backtrace=device"]


def sanitize(device: Device, folder: Path, job: Sanitize, ready: Mapping[str, SoloProcess] = {}) -> Checked:
    """Raises `Rejected` for a finding. A sanitizer that cannot run is a note."""
    sanitizer = find_tool("compute-sanitizer")
    if not sanitizer:
        return Checked(notes=(MISSING,))
    job = job.model_copy(update={"task": job.source.narrowed(job.task)})
    task, rng, unused = job.task, random.Random(job.seed), dict(ready)
    plans = {"memcheck": _memcheck_shapes(job, rng), "racecheck": _racecheck_shapes(job, rng)}
    if job.only_timed:
        del plans["racecheck"]

    def launch(tool: str, source: Source) -> Finished:
        solo = SoloRun(device=device, task=task, folder=folder, source=source, shapes=tuple(plans[tool]), seed=job.seed)
        if not (process := unused.pop(tool, None)):
            return solo.under(_command(sanitizer, tool), _SECONDS)
        process.give(solo)
        return process.finish(_SECONDS)

    def run(tool: str) -> Checked:
        done = launch(tool, job.source)
        if "Error: Race" in done.output and (doubled := _with_barriers_doubled(job.source)):
            again = launch(tool, doubled)
            done = again if "kforge: done" in again.output else done
        return read_findings(tool, done, job.source)

    with ThreadPoolExecutor() as threads:
        result = sum(threads.map(run, plans), Checked())
    return result.model_copy(update={"sanitized": not result.notes and not job.only_timed})


def _with_barriers_doubled(source: Source) -> Source | None:
    """The same kernel with each barrier of the whole block taken twice, if it also has barriers for parts of a block.

    Racecheck 2025.3 misses the order that a block's barrier gives, where some of its warps have passed a named barrier
    that the others have not. It heeds a second barrier right behind the first. That orders no accesses which the first
    did not, so every true race is still found.
    """
    texts = [source.text, *source.headers.values()]
    if source.entry or not any(map(_NAMED_BARRIER.search, texts)):
        return None
    text, *headers = (_PTX_BARRIER.sub(r"\g<0> \g<0>", _BARRIER.sub(r"(\g<0>, \g<0>)", each)) for each in texts)
    doubled = source.model_copy(update={"text": text, "headers": dict(zip(source.headers, headers, strict=True))})
    return None if doubled == source else doubled


def _memcheck_shapes(job: Sanitize, rng: random.Random) -> list[shapes.Shape]:
    task = job.task
    small, cut = shapes.small_shapes(task, rng, shapes.EMULATED_WORK), shapes.shortened_shapes(task, rng, 300)
    if not job.thorough:
        return [*small[:: len(small) // _FEW + 1], *cut]
    quick = [sizes for name, sizes in task.shapes.items() if job.times_us.get(name, 0) <= _MEMCHECK_US]
    timed = [sizes for sizes in quick if task.nbytes(sizes) <= _MEMCHECK_BYTES]
    return timed if job.only_timed else [*small, *cut, *timed]


def _racecheck_shapes(job: Sanitize, rng: random.Random) -> list[shapes.Shape]:
    """Racecheck is a thousand times slower than the kernel. One shape a path is enough, as it needs no bad luck."""
    task, ragged = job.task, shapes.ragged_shape(job.task, rng, shapes.EMULATED_WORK)
    chosen = [ragged] if ragged else []

    def is_small(cut: shapes.Shape) -> bool:
        return shapes.work(cut) <= _RACECHECK_WORK and task.nbytes(cut) <= _RACECHECK_BYTES

    for sizes in task.shapes.values():
        cuts = [shapes.shorten(task, sizes, rows) for rows in (2048, 1024, 512, 256, 128)]
        small = [cut for cut in cuts if is_small(cut)]
        chosen += small[:1] or (cuts[-1:] if job.thorough else [])
        # A path for a long sum may be open to any length of it, and yet to no other count of rows.
        longest = max(sizes, key=sizes.__getitem__)
        cut = sizes | {longest: min(sizes[longest], 128)}
        if cuts[-1][longest] > 128 and is_small(cut):
            chosen.append(cut)
    return shapes.valid(task, chosen)


def read_findings(tool: str, done: Finished, source: Source) -> Checked:
    started = re.findall(r"^kforge: \d+ kernels (at .*)$", done.output, re.MULTILINE)
    notes = []
    for finding in _FINDING.finditer(done.output):
        lines = re.split(r"^=+ *$", done.output[finding.start() :], maxsplit=1, flags=re.MULTILINE)[0].splitlines()
        report = "\n".join(line.lstrip("= ") for line in lines[:8] if line.startswith("="))
        report = re.sub(r"\S*/src/(\./)?", "", report)
        if tool == "racecheck" and is_not_its_own(report, source):
            told = " ".join(report.split())[:300]
            notes.append(f"racecheck reports on shared memory that Triton or a library manages: {told}")
            continue
        numbers = dict.fromkeys(int(number) for number in re.findall(rf"{re.escape(source.main)}:(\d+)", report))
        quoted = "".join(f"\nline {n}: {text}" for n in numbers if (text := source.line(source.main, n)))
        # Racecheck reports when a kernel ends and memcheck when it faults: before the next shape starts, either way.
        where = re.findall(
            r"^kforge: (?:\d+ kernels|first calls)( at .*)$", done.output[: finding.start()], re.MULTILINE
        )
        raise Rejected(excerpt(f"{tool} finds a fault{where[-1] if where else ''}:\n{report}{quoted}"))
    if "kforge: done" in done.output:
        return Checked(launches=len(started), notes=tuple(notes[:1]))
    last = [line.strip("= ") for line in done.output.splitlines() if line.strip("= ") and "SUMMARY" not in line]
    cause = done.limit or f"stopped with: {last[-1][:200] if last else f'status {done.status}'}"
    return Checked(launches=max(len(started) - 1, 0), notes=(*notes[:1], f"{tool} is incomplete: it {cause}"))
