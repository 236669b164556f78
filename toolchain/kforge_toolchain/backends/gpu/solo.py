"""Launches one kernel file at a few shapes and does nothing else: the program that ncu and compute-sanitizer run."""

import sys
import time
from pathlib import Path

from kforge_toolchain.backends.base import Watch
from kforge_toolchain.backends.gpu.backend import GpuBackend, GpuGraph, runtime
from kforge_toolchain.backends.gpu.tools import POLL_SECONDS, QUEUED, READY, SoloRun
from kforge_toolchain.backends.loading import load_kernel
from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.harness import POISONS, Harness
from kforge_toolchain.check.quick_data import draw_quickly
from kforge_toolchain.check.settings import choose_setting
from kforge_toolchain.device import Device
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.pools.card import Use, enlist, turn
from kforge_toolchain.task.draw import Data


def main(order: SoloRun) -> None:
    backend, watch = GpuBackend(order.device, guarded=False), Watch()
    kernel = load_kernel(backend, order.task, order.source, watch, timed=order.profiled)
    for sizes in order.shapes:
        # Under a sanitizer the data comes from the host, so that every kernel it sees is the file's own.
        setting = Setting(order.task, order.folder, sizes)
        if order.profiled:
            setting = choose_setting(backend, order.task, order.folder, sizes)
        inputs = setting.draw(Data(order.seed, real=True)) if order.profiled else draw_quickly(setting, order.seed)
        if kernel.runs_ahead:
            print(f"kforge: first calls at {setting}", flush=True)
        harness = Harness(backend, watch, setting, [kernel], inputs=inputs if kernel.runs_ahead else None)
        graph = harness.graphs[0]
        assert isinstance(graph, GpuGraph)
        harness.prepare(inputs, POISONS[0])
        del inputs
        graph.ready()
        runtime.deviceSynchronize()
        backend.release()  # ncu saves and restores all memory for each pass
        print(f"kforge: {graph.kernels} kernels at {setting}", flush=True)
        runtime.profilerStart()
        try:
            graph.finish()
        except Rejected as fault:
            sys.exit(str(fault))
        runtime.profilerStop()
        del harness, graph
    print("kforge: done", flush=True)


def _wait_for(order: Path, device: Device) -> None:
    enlist(device)
    order.with_name(QUEUED).touch()
    with turn(device, Use.LIGHT):
        order.with_name(QUEUED).unlink()
        GpuBackend(device)
    order.with_name(READY).touch()
    while not order.exists():
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    if not (path := Path(sys.argv[2])).exists():
        _wait_for(path, Device.model_validate_json(sys.argv[1]))
    main(SoloRun.model_validate_json(path.read_text()))
