"""Times a run's winner beside eager PyTorch: one process, in turns, both as CUDA graphs, both checked.

python scripts/beside_eager.py RUN      (for mlp_forward and mlp_backward; needs a GPU and PyTorch)
"""

import functools
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch
from torch.nn import functional

from kforge.record.folder import read_history
from kforge_toolchain.backends.base import Watch
from kforge_toolchain.backends.gpu.backend import STREAM, GpuBackend
from kforge_toolchain.backends.gpu.stopwatch import Stopwatch
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.rig import POISONS, Rig
from kforge_toolchain.outcomes import Times
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task.draw import Data
from kforge_toolchain.timing import speedup

LAPS, WARM_UP = 35, 5


def mlp_forward(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> tuple[Any, ...]:
    h = functional.linear(x, w1, b1).relu_()
    return h, functional.linear(h, w2, b2)


def mlp_backward(x: Any, h: Any, w1: Any, w2: Any, dy: Any) -> tuple[Any, ...]:
    dh = torch.ops.aten.threshold_backward(dy @ w2, h, 0)  # the one kernel that autograd runs for a ReLU
    return dh @ w1, dh.T @ x, dh.sum(0), dy.T @ h, dy.sum(0)


def eager(case: Case) -> Callable[[], object]:
    """Captures and checks the task's PyTorch function, and returns its launch."""
    task = case.setting.task
    function = {"mlp_forward": mlp_forward, "mlp_backward": mlp_backward}[task.name]
    inputs = [torch.from_numpy(x.astype(np.float32).get()).cuda().bfloat16() for x in case.inputs.values()]
    function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function(*inputs)
    graph.replay()
    for tensor, values in zip(task.outputs, outputs, strict=True):
        if case.judge(tensor, cupy.asarray(values.float().cpu().numpy())):
            print(f"PyTorch's {tensor.name} misses its bound at {case.setting}")
    return functools.partial(_launch, graph, inputs, outputs)


def _launch(graph: Any, *kept_alive: object) -> None:
    cupy.cuda.runtime.graphLaunch(graph.raw_cuda_graph_exec(), STREAM.ptr)


def main(run: Path) -> None:
    task, backend = read_history(run).task, GpuBackend(local_device())
    kernel, stopwatch = backend.load(task, Source.read(run / "best.cu"), Watch()), Stopwatch(backend.device)
    samples: dict[str, dict[str, list[float]]] = {"eager": {}, "winner": {}}
    for shape, sizes in task.shapes.items():
        case = Case(Setting(task, run, sizes, cupy), Data(seed=0))
        rig = Rig(backend, Watch(), case.setting, [kernel])
        rig.prepare(case.inputs, POISONS[0])
        launches = {"eager": eager(case), "winner": rig.graphs[0].launch}
        for _ in range(WARM_UP + LAPS):
            for name in random.sample(list(launches), 2):
                samples[name].setdefault(shape, []).append(stopwatch.measure(launches[name]))
        rig.check_outputs(case, POISONS[0])
    peer, winner = (Times(samples={s: laps[WARM_UP:] for s, laps in each.items()}) for each in samples.values())
    print(f"{task.name} on the {backend.device.name}, PyTorch {torch.__version__}")
    for shape in task.shapes:
        times = f"eager {peer.medians[shape]:8.1f} us   winner {winner.medians[shape]:8.1f} us"
        print(f"{shape:8} {times}   {speedup(winner, peer, [shape])}")
    print(f"geometric mean: {speedup(winner, peer)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
