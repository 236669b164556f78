"""The interleaved benchmark: times kernels in turns on one card, and checks the outputs of every timed launch."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from kforge_toolchain.backends.base import Watch
from kforge_toolchain.backends.gpu.backend import GpuBackend, GpuGraph, as_rejection
from kforge_toolchain.backends.gpu.nvml import Monitor
from kforge_toolchain.backends.gpu.timer import Timer
from kforge_toolchain.backends.loading import load_kernel
from kforge_toolchain.check.case import Case
from kforge_toolchain.check.harness import POISONS, Harness
from kforge_toolchain.check.settings import choose_setting
from kforge_toolchain.jobs import Time
from kforge_toolchain.outcomes import Rejected, RivalFailed, Times, Timings
from kforge_toolchain.task.draw import Arrays, Data

_SAMPLES, _FEWEST_SAMPLES, _SECONDS_A_SHAPE = 35, 9, 2.0
_STEADY, _WARM_UP_SECONDS = 0.02, 0.5


def benchmark(backend: GpuBackend, watch: Watch, folder: Path, job: Time) -> Timings:
    kernels = [load_kernel(backend, job.task, source, watch, timed=True) for source in job.sources]
    timer, monitor, rng = Timer(backend.device), Monitor(backend.device.uuid), random.Random(job.seed)
    samples = {}
    for shape, sizes in job.task.shapes.items():
        harness = Harness(backend, watch, choose_setting(backend, job.task, folder, sizes), kernels)
        samples[shape] = Sampler(harness, timer, rng).run(monitor.look)
        del harness
    times = [Times(samples={shape: tuple(each[i]) for shape, each in samples.items()}) for i in range(len(kernels))]
    return Timings(times=tuple(times), notes=monitor.notes, clock_mhz=monitor.clock_mhz)


class Sampler:
    """One shape's samples. For each index every contender runs once, in random order, on other data than before."""

    def __init__(self, harness: Harness, timer: Timer, rng: random.Random) -> None:
        self._harness, self._timer, self._rng, self._taken = harness, timer, rng, 0
        self._cases = [Case(harness.setting, Data(rng.getrandbits(32), "timed", real=True)) for _ in range(2)]
        self._approved: dict[tuple[int, int], Arrays] = {}
        self._contenders = len(harness.graphs)

    def run(self, look: Callable[[], None]) -> list[list[float]]:
        totals, start = [sum(self._sample_all())], time.monotonic()
        while not _steady(totals) and time.monotonic() - start < _WARM_UP_SECONDS:
            totals.append(sum(self._sample_all()))
        count = max(_FEWEST_SAMPLES, min(_SAMPLES, int(_SECONDS_A_SHAPE * 1e6 / totals[-1])))
        samples = []
        for index in range(count):
            samples.append(self._sample_all())
            if index % 16 == 0:
                look()
        self._harness.check_memory(self._cases[self._taken % 2])
        return [list(times) for times in zip(*samples, strict=True)]

    def _sample_all(self) -> list[float]:
        self._taken += 1
        poison, times = self._rng.choice(POISONS), [0.0] * self._contenders
        for index in self._rng.sample(range(len(times)), len(times)):
            try:
                times[index] = self._sample(index, self._taken % 2, poison)
            except Rejected as fault:
                raise RivalFailed(str(fault)) if index else fault from None
        return times

    def _sample(self, index: int, turn: int, poison: int) -> float:
        harness, case, graph = self._harness, self._cases[turn], self._harness.graphs[index]
        assert isinstance(graph, GpuGraph)
        harness.prepare(case.inputs, poison)
        with harness.running(case.data.name), as_rejection():
            graph.ready()
            time_us = self._timer.measure(graph.launch)
            graph.deliver()
        self._approved[index, turn], _ = harness.check_outputs(case, poison, self._approved.get((index, turn)))
        return round(time_us, 3)


def _steady(totals: list[float]) -> bool:
    return len(totals) >= 6 and abs(statistics.median(totals[-3:]) / statistics.median(totals[-6:-3]) - 1) < _STEADY
