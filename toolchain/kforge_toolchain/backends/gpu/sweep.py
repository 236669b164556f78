"""Times the many choices of one kernel file: all of them briefly, and then the best few in earnest."""

import ctypes
import random
import statistics
from pathlib import Path
from typing import Any

from kforge_toolchain.backends.base import Watch
from kforge_toolchain.backends.gpu.backend import GpuBackend, GpuGraph, GpuKernel, as_rejection
from kforge_toolchain.backends.gpu.stopwatch import Stopwatch
from kforge_toolchain.check.case import Case
from kforge_toolchain.check.rig import POISONS, Rig
from kforge_toolchain.check.settings import choose_setting
from kforge_toolchain.jobs import CHOICE, Sweep
from kforge_toolchain.outcomes import Rejected, Swept
from kforge_toolchain.task.draw import Data

_HEAT_LAPS, _FINALISTS, _FINAL_LAPS = 3, 6, 21


class _Choice:
    """A kernel that is one choice of a file."""

    def __init__(self, kernel: GpuKernel, number: int) -> None:
        self._kernel, self._number = kernel, number
        self.stream, self.unsupported = kernel.stream, kernel.unsupported

    @property
    def library(self) -> ctypes.CDLL:
        self._choose()
        return self._kernel.library

    def capture(self, arguments: list[Any]) -> GpuGraph:
        self._choose()
        return self._kernel.capture(arguments)

    def _choose(self) -> None:
        ctypes.c_int.in_dll(self._kernel.library, CHOICE).value = self._number


def sweep(backend: GpuBackend, watch: Watch, folder: Path, job: Sweep) -> Swept:
    """Raises `Rejected` if any choice is wrong."""
    kernel, stopwatch = backend.load(job.task, job.source, watch), Stopwatch(backend.device)
    case = Case(choose_setting(backend, job.task, folder, job.task.shapes[job.shape]), Data(0, "timed", real=True))
    rig = Rig(backend, watch, case.setting, [_Choice(kernel, number) for number in range(job.choices)])
    approved = None
    for number, graph in enumerate(rig.graphs):
        try:
            rig.prepare(case.inputs, POISONS[0])
            with rig.running():
                graph.run(0)
            approved, _ = rig.check_outputs(case, POISONS[0], approved)
        except Rejected as fault:
            raise Rejected(f"choice {number}: {fault}") from None

    def sample(number: int) -> float:
        graph = rig.graphs[number]
        assert isinstance(graph, GpuGraph)
        if any(job.task.writes(name) for name in case.inputs):
            rig.prepare(case.inputs, POISONS[0])
        with rig.running(), as_rejection():
            return stopwatch.measure(graph.launch)

    def medians(numbers: list[int], laps: int) -> dict[int, float]:
        samples = [{number: sample(number) for number in random.sample(numbers, len(numbers))} for _ in range(laps)]
        return {number: round(statistics.median(lap[number] for lap in samples), 3) for number in numbers}

    heat = medians(list(range(1, job.choices)), _HEAT_LAPS)
    return Swept(times_us=medians([0, *sorted(heat, key=heat.__getitem__)[:_FINALISTS]], _FINAL_LAPS))
