"""A machine whose kernels run on the emulator, and whose clock and allocator say what a test wants them to."""

import contextlib
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func

from kforge.pytorch import emulated, inductor, session
from kforge.pytorch.machine import Machine
from kforge.workflows.optimize.step_memory import Memory


class Scripted(Machine):
    """Each step is really run. It takes 100 µs and 64 MiB, and for each launch what `launch_us` and `launch_mib` add.

    Those take a library's name, and whether the step is a whole graph's. `launches` has the names, in order.
    """

    can_time = True
    launches = []
    launch_us = staticmethod(lambda name, is_whole: -5)
    launch_mib = staticmethod(lambda name: 0)

    def flops_per_us(self, dtype):
        return 1e9

    def times(self, feed, functions, with_host):
        times = [100 + sum(self.launch_us(name, with_host) for name in self._run(feed, each)) for each in functions]
        return [[time + 0.01 * at for at in range(9)] for time in times]

    def memory(self, feed, function):
        size = (64 + sum(map(self.launch_mib, self._run(feed, function)))) << 20
        return Memory(size, size)

    def _run(self, feed, function):
        before = len(self.launches)
        feed.step(function)
        return self.launches[before:]


def without_codegen(module, inputs, config_patches):
    """AOTAutograd as under Inductor, and then eager operators, which saves a C++ build for each graph."""
    compiler = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph.forward))
    return compiler(module, inputs)


@contextlib.contextmanager
def scripted(generates_code=False):
    """Gives the machine's class, which is this block's own."""
    machine = type("Scripted", (Scripted,), {"launches": []})
    launch = emulated.EmulatedLauncher.launch

    def noted(self, *arguments):
        machine.launches.append(self.spec["name"])
        return launch(self, *arguments)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(session, "Machine", machine))
        patches.enter_context(mock.patch.object(emulated.EmulatedLauncher, "launch", noted))
        if not generates_code:
            patches.enter_context(mock.patch.object(inductor, "compile_fx", without_codegen))
        torch.compiler.reset()
        yield machine
