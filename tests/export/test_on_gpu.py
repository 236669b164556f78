"""Exports on a real GPU: the built-in Coder's kernel, and one that mixes named, unnamed and side streams."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from exports import run_of
from kforge.codegen import Planner
from kforge.workflows.export import export, load
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.task import load_task
from support import pointwise, write_task

pytestmark = pytest.mark.gpu

MIXED = """
  static cudaStream_t side;
  static cudaEvent_t event;
  if (!side) {
    cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  }
  cudaMemsetAsync(y, 0, sizeof(float) * R * C, stream);
  each<<<blocks, 256>>>(x, y, R, C, workspace);
  cudaEventRecord(event, stream);
  cudaStreamWaitEvent(side, event, 0);
  each<<<blocks, 256, 0, side>>>(x, y, R, C, workspace);
  cudaEventRecord(event, side);
  cudaStreamWaitEvent(stream, event, 0);
"""


@pytest.mark.parametrize("author", ["builtin", "user"])
def test_streams_threads_graphs_and_the_exported_test(author, tmp_path):
    import cupy

    task, device = write_task(tmp_path, "y = 2 * x"), local_device()
    planner = Planner(load_task(task).task, device)
    text = planner.render(planner.first()) if author == "builtin" else pointwise("y[i] += x[i];", launch=MIXED)
    run = run_of(tmp_path / "run", task, text, device, author)
    export(run, out=tmp_path / "out")
    its_test = subprocess.Popen([sys.executable, tmp_path / "out/test_task.py"], stdout=subprocess.PIPE, text=True)
    kernel, values = load(run), np.random.default_rng(0).standard_normal((512, 1024), np.float32)

    def eager(number):
        with cupy.cuda.Device(number % cupy.cuda.runtime.getDeviceCount()), cupy.cuda.Stream(non_blocking=True):
            y = cupy.asarray(values * number)
            for _ in range(20):
                y = kernel(y)
            return np.array_equal(y.get(), values * number * 2**20)

    with ThreadPoolExecutor(2) as pool:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.asarray(values)
            stream.synchronize()
            stream.begin_capture()
            y = kernel(kernel(x))  # the first call of all
            beside = pool.submit(eager, 2).result()
            graph = stream.end_capture()
            x.set(values + 1, stream)
            graph.launch(stream)
            assert np.array_equal(y.get(), (values + 1) * 4)
        assert beside
        assert all(pool.map(eager, range(1, 5)))
    with cupy.cuda.Stream.null:
        x = cupy.asarray(values)
        assert np.array_equal(kernel(x).get(), values * 2)
        assert np.array_equal(kernel(x, stream=stream).get(stream), values * 2)
        assert cupy.cuda.get_current_stream().ptr == 0
    assert its_test.communicate()[0].endswith("passed\n")
