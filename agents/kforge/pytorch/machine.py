"""Where the model's tensors lie: all that differs between a GPU and the CPU."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import torch

from kforge.exporter.package.pytorch.launcher import Launcher
from kforge.pytorch.emulated import EmulatedLauncher
from kforge.pytorch.inductor import Function
from kforge.pytorch.kernels import Kernel
from kforge.pytorch.outline import Outline
from kforge.pytorch.steps import Feed
from kforge.workflows.model.store import Found
from kforge.workflows.optimize.step_memory import Memory
from kforge_toolchain.backends.gpu.driver import find_gpus, usable
from kforge_toolchain.device import Device
from kforge_toolchain.pools.card import turn

_SAMPLE_SECONDS, _BENCHMARK_SECONDS = 0.004, 2.0
_MOST_REPEATS, _LEAST_SAMPLES, _MOST_SAMPLES = 16, 9, 31
_CYCLES_A_SECOND = 3e9  # more than any GPU's, so that it sleeps long enough
_EMULATED_FLOPS, _EMULATED_ELEMENTS = 2e8, 1 << 21


class Machine:
    """The CPU. It runs kernels on the emulator, and times nothing. Its rates only put regions in order."""

    can_time = False

    def __init__(self, device: Device) -> None:
        self.device = device

    def kernel(self, found: Found, outline: Outline) -> Kernel:
        return Kernel(found, outline, functools.partial(EmulatedLauncher, found.entry.emulated, self.device))

    def can_run(self, outline: Outline) -> bool:
        """Whether the region's kernels take no more than seconds here."""
        elements = sum(torch.Size(each.shape).numel() for each in (*outline.inputs, *outline.outputs))
        return outline.flops <= _EMULATED_FLOPS and elements <= _EMULATED_ELEMENTS

    def release(self) -> None:
        """Leaves free memory to the search's own processes."""

    def flops_per_us(self, dtype: Any) -> float:
        return (1e6 if dtype == torch.float32 else 6e6) * self.device.multiprocessors

    def bytes_per_us(self) -> float:
        return self.device.bytes_per_us

    def times(self, feed: Feed, functions: Sequence[Function], with_host: bool) -> list[list[float]]:
        """Samples of each one's step in µs, taken in turns. `with_host` counts the time for which the GPU waits."""
        raise NotImplementedError

    def memory(self, feed: Feed, function: Function) -> Memory:
        raise NotImplementedError


class Gpu(Machine):
    can_time = True

    def __init__(self, index: int, arch: str | None = None) -> None:
        """With `arch` it stands in for that, as in the search, and so has the search's store."""
        card = usable(find_gpus()[index])
        super().__init__(card.standing_for(arch) if arch else card)
        self._index, self._rates = index, dict[Any, float]()

    def kernel(self, found: Found, outline: Outline) -> Kernel:
        return Kernel(found, outline, Launcher)

    def can_run(self, outline: Outline) -> bool:
        return True

    def release(self) -> None:
        torch.cuda.empty_cache()

    def flops_per_us(self, dtype: Any) -> float:
        return self._rate(dtype, lambda x: x @ x, 2 * 4096**3, (4096, 4096), dtype)

    def bytes_per_us(self) -> float:
        return self._rate("copy", torch.neg, 2 * 4 << 26, (1 << 26,), torch.float32)

    def _rate(self, key: Any, function: Function, work: float, shape: tuple[int, ...], dtype: Any) -> float:
        if key not in self._rates:
            feed = Feed([torch.randn(shape, dtype=dtype, device=torch.device("cuda", self._index))])
            with torch._C._DisableAutocast():
                self._rates[key] = work / min(self.times(feed, [function], with_host=False)[0])
        return self._rates[key]

    def times(self, feed: Feed, functions: Sequence[Function], with_host: bool) -> list[list[float]]:
        with torch.cuda.device(self._index):
            for function in (*functions, *functions):  # they compile, build and tune at first
                feed.step(function)
            with turn(self.device):
                host, whole = map(max, zip(*(_seconds(feed, each) for each in functions), strict=True))
                repeats = min(max(int(_SAMPLE_SECONDS / whole), 1), _MOST_REPEATS)
                count = int(_BENCHMARK_SECONDS / (whole * (repeats + 1) * len(functions)))
                lead = 0 if with_host else int(host * (repeats + 1) * _CYCLES_A_SECOND)
                samples, order = [list[float]() for _ in functions], list(range(len(functions)))
                for _ in range(min(max(count, _LEAST_SAMPLES), _MOST_SAMPLES)):
                    order.reverse()
                    for at in order:
                        samples[at].append(_sample(feed, functions[at], repeats, lead))
        return samples

    def memory(self, feed: Feed, function: Function) -> Memory:
        def held(which: str) -> int:
            """What was asked for, where the allocator says. What it hands out depends on the blocks that it has."""
            counts = torch.cuda.memory_stats(self._index)
            return int(counts.get(f"requested_bytes.all.{which}") or counts[f"allocated_bytes.all.{which}"])

        torch.cuda.reset_peak_memory_stats(self._index)
        before, between = held("current"), list[int]()
        feed.step(function, lambda: between.append(held("current")))
        return Memory(held("peak") - before, between[0] - before)


def _seconds(feed: Feed, function: Function) -> tuple[float, float]:
    """Of one step: the host's, and until the GPU is done."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    feed.step(function)
    host = time.perf_counter() - began
    torch.cuda.synchronize()
    return host, time.perf_counter() - began


def _sample(feed: Feed, function: Function, repeats: int, lead: int) -> float:
    """Steps follow each other as in training, after one that is not timed. The host is `lead` cycles ahead."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if lead:
        torch.cuda._sleep(lead)
    feed.step(function)
    start.record()
    for _ in range(repeats):
        feed.step(function)
    end.record()
    end.synchronize()
    return float(1000 * start.elapsed_time(end) / repeats)
