import ctypes
from pathlib import Path

import numpy as np
import pytest

from kforge_toolchain.backends.cpu.emulator import Emulator, GuardedBuffer, build_emulated
from kforge_toolchain.device import emulated
from kforge_toolchain.source import Source

KERNELS = Path(__file__).parent / "kernels"
LAUNCH = 'extern "C" void launch(const float* x, float* y, const char* test, int n, cudaStream_t stream)'
HEADER = f"""\
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <string.h>
{LAUNCH};
#define LAUNCH {LAUNCH}
#define TEST(name) if (!strcmp(test, #name))
"""


class Program:
    """A kernel file whose `launch` picks its work by a test's name."""

    def __init__(self, source, arch):
        self.emulation = build_emulated(source, HEADER, emulated(arch))
        self.emulator = Emulator(self.emulation.library, emulated(arch))

    def capture(self, test, x=(), outputs=64, n=0):
        x = np.asarray(x, np.float32).ravel()
        self.x, self.y = GuardedBuffer(x.nbytes, at_end=True), GuardedBuffer(4 * outputs, at_end=True)
        self.x.bytes[:] = x.view(np.uint8)
        self.x.protect(read_only=True)
        pointers = map(ctypes.c_void_p, (self.x.address, self.y.address))
        stream = ctypes.c_void_p(self.emulator.stream)
        return self.emulator.capture([*pointers, ctypes.c_char_p(test.encode()), ctypes.c_int(n), stream])

    def in_both_orders(self, test, x=(), outputs=64, n=0):
        graph, results = self.capture(test, x, outputs, n), []
        for order in (0, 1):
            self.y.bytes[:] = 0
            graph.replay(order)
            results.append(self.y.bytes.view(np.float32).copy())
        return results

    def run(self, test, x=(), outputs=64, n=0):
        """The output, which must not depend on the order."""
        first, second = self.in_both_orders(test, x, outputs, n)
        np.testing.assert_array_equal(first, second)
        return first


@pytest.fixture(scope="session")
def program():
    """Builds a file under kernels/, or a kernel file's text."""

    def build(kernel, arch="sm_90a"):
        return Program(Source.read(KERNELS / kernel) if kernel.endswith(".cu") else Source.of(kernel), arch)

    return build
