"""Takes a module through `init`, the built-in Coder and `export`. Without a GPU its kernels run on the emulator."""

import importlib
import itertools
import shutil
import sys

import numpy as np

from codegen import emulate
from exports import pair_run_of, run_of
from host_pytorch import Host
from kforge.codegen import Move, Planner
from kforge.compiler.frontend.passes import choices
from kforge.workflows.export import export
from kforge.workflows.init.from_module import task_from_module
from kforge_toolchain.backends.cpu.emulator import Emulator, build_emulated
from kforge_toolchain.errors import InputError
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature, load_task

_numbers = itertools.count()


class Maker:
    """`gpu` is the device to run on, or None. `place` is PyTorch's name for where the tensors then lie."""

    def __init__(self, folders, gpu):
        self._folders, self._gpu, self.place = folders, gpu, "cuda" if gpu else "cpu"
        self._host = None if gpu else Host(folders.mktemp("host"))
        self.faults = []  # of the emulator, which is called from C and so can raise nothing

    def make(self, file, expression, *inputs, backward=True, choice=0, emulated=True, layer=False):
        """The drop-in's class. `choice` picks what a pair saves. Raises `InputError` or `Untraceable` for a refusal.

        Without a GPU and unless `emulated`, its kernels are only written, and their references run in their place.
        """
        name = f"drop_in_{next(_numbers)}"
        folder, device = self._folders.mktemp(name), self._gpu or emulate.DEVICE
        notes = task_from_module(f"{file}:{expression}", inputs, folder / "task.yaml", backward).notes
        task = self.task = load_task(folder / "task.yaml").task
        if task.dialect != "numpy" or task.module.obstacle:
            raise InputError(" ".join(notes))
        if backward:
            splits = choices(task, folder)
            split = splits[choice % len(splits)]
            tasks = {f"{name}_forward": split.forward, f"{name}_backward": split.backward}
        else:
            tasks = {name: task}
        texts = {each.name: self._kernel(each, device) for each in tasks.values()}
        if backward:
            run = pair_run_of(folder / "run", task, split, tuple(texts.values()), device)
        else:
            run = run_of(folder / "run", task, texts[task.name], device, author="builtin")
        for log, data in itertools.product(list(run.rglob("events.jsonl")), folder.glob("*.safetensors")):
            shutil.copy(data, log.parent)
        exported = export(run, out=folder / "out", name=name, layer=layer)
        if self._host and not emulated:
            pytorch = self._host.load(folder / "out", name, tasks)
        elif self._host:
            pytorch = self._host.load(folder / "out", name, tasks, self._emulated(tasks.values(), texts))
        else:
            sys.path.insert(0, str(folder / "out"))
            pytorch = importlib.import_module(f"{name}.pytorch")
        return getattr(pytorch, exported.module)

    def _kernel(self, task, device):
        """Its first plan with the products fused, which is what a search of one round would try."""
        planner = Planner(task, device)
        plan = planner.first()
        return planner.render((self._gpu and planner.apply(plan, Move.FUSE_PRODUCTS)) or plan)

    def _emulated(self, tasks, texts):
        emulators, orders = {}, itertools.cycle((0, 1))
        for task in tasks:
            built = build_emulated(Source.of(texts[task.name]), Signature(task).header, emulate.DEVICE)
            assert built.unsupported == ()
            emulators[task.name] = Emulator(built.library, emulate.DEVICE)

        def kernel(task, sizes, _scalars, arrays):
            try:
                inputs = {tensor.name: np.ascontiguousarray(arrays[tensor.name]) for tensor in task.inputs}
                for name, values in emulate._run(task, emulators[task.name], sizes, inputs, next(orders)).items():
                    arrays[name][...] = values
            except Exception as error:
                self.faults.append(error)

        return kernel
