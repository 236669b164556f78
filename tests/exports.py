"""For the tests of exports: a run made of a given kernel, and a CuPy whose arrays lie in host memory."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np

from kforge.record import events as ev
from kforge.record.folder import Run
from kforge.record.pair import HALVES
from kforge.record.types import Settings
from kforge.workflows import export as workflow
from kforge_toolchain.device import emulated
from kforge_toolchain.examiner import Report
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task, store_task


def run_of(folder, task, source, device=None, author="user", verdict="correct"):
    """A run whose log calls `source` its leader, unless it is rejected. Nothing is checked."""
    folder.mkdir()
    started = ev.Started(version="0", task=store_task(load_task(task), folder))
    with contextlib.closing(Run(folder, None, started)) as run:
        run.log(ev.Configured(settings=Settings(model="builtin", last_round=0)))
        run.propose(0, source if isinstance(source, Source) else Source.of(source), author=author)
        run.log(ev.Placed(device=device or emulated(), floors={}))
        run.log(ev.Evaluated(candidate=0, rival=None, report=Report(verdict=verdict, seed=0)))
        if verdict != "rejected":
            run.log(ev.Promoted(candidate=0))
    return folder


def host_cupy(runtime):
    """The part of CuPy that the wrapper uses, over tests/export/host_runtime.cpp."""

    class Current(threading.local):
        def __init__(self):
            self.device, self.stream, self.entered = 0, None, [None]

    current = Current()

    class Array:
        def __init__(self, values):
            self.values, self.data = values, SimpleNamespace(ptr=values.ctypes.data, device_id=current.device)

        def __getattr__(self, name):
            return getattr(self.values, name)

    class Device:
        def __init__(self, number=None):
            self.id = current.device if number is None else number
            self.compute_capability = "80" if self.id == 2 else "90"

        def __enter__(self):
            self.before, current.device = current.device, self.id
            runtime.host_use(self.id)

        def __exit__(self, *_):
            current.device = self.before
            runtime.host_use(self.before)

    class Stream:
        def __init__(self, ptr):
            self.ptr, self.capturing = ptr, False

        def __enter__(self):
            current.entered.append(self)
            self.use()

        def __exit__(self, *_):
            current.entered.pop()
            current.stream = current.entered[-1]

        def use(self):
            current.stream = self

        def is_capturing(self):
            return self.capturing

        @contextlib.contextmanager
        def capture(self):
            self.capturing = True
            runtime.host_begin(self.ptr)
            try:
                yield
            finally:
                self.capturing = False
                runtime.host_end()

    def empty(shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        block = np.full(size + 256, 255, np.uint8)
        return Array(block[-block.ctypes.data % 256 :][:size].view(dtype).reshape(shape))

    def asarray(values):
        array = empty(values.shape, values.dtype)
        array.values[...] = values
        return array

    cuda = SimpleNamespace(
        Device=Device, Stream=Stream, ExternalStream=Stream, get_current_stream=lambda: current.stream or Stream(0)
    )
    return SimpleNamespace(ndarray=Array, empty=empty, asarray=asarray, asnumpy=lambda x: x.values.copy(), cuda=cuda)


def export_halves(folder, name, task, forward, backward, sources=("", ""), device=None):
    """Exports a pair whose three task files are given as text. Gives the folder, and each library's task."""
    tasks = {}
    for side, text in {"pair": task, "forward": forward, "backward": backward}.items():
        (folder / f"{side}.yaml").write_text(text)
        tasks[side] = load_task(folder / f"{side}.yaml").task
    runs = [
        run_of(folder / side, folder / f"{side}.yaml", source, device, author="builtin")
        for side, source in zip(HALVES, sources, strict=True)
    ]
    pair = SimpleNamespace(task=tasks["pair"], forward=runs[0], backward=runs[1])
    with mock.patch.object(workflow, "read_pair", lambda _: pair):
        workflow.export(folder, out=folder / "out", name=name)
    return folder / "out", {f"{name}_{side}": tasks[side] for side in HALVES}
