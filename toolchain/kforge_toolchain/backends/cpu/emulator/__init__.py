"""Runs a CUDA kernel file on a CPU: g++ builds it, and each GPU thread is a fiber."""

from kforge_toolchain.backends.cpu.emulator.buffer import GuardedBuffer
from kforge_toolchain.backends.cpu.emulator.build import Emulation, build_emulated
from kforge_toolchain.backends.cpu.emulator.errors import Fault, Unsupported
from kforge_toolchain.backends.cpu.emulator.run import Emulator, Graph

__all__ = ["Emulation", "Emulator", "Fault", "Graph", "GuardedBuffer", "Unsupported", "build_emulated"]
