"""Times the forward and backward pass of several modules in turns."""

import random
import statistics
import time

import torch

DEVICE = "cuda"
WARM_LAPS = 10
FLUSH_BYTES = 256 << 20
HOLD_CYCLES = 1_000_000  # about half a millisecond, in which the host enqueues a whole sample


class Contender:
    """All contenders read `x` and the output's gradient `dy` at the same addresses."""

    def __init__(self, name, module, x, dy):
        self.name, self.module, self.x, self.dy = name, module, x, dy
        self._leaves = {"x": x.detach().requires_grad_(), **dict(module.named_parameters())}
        self._names, self._wanted = ["y", *(f"gradient of {leaf}" for leaf in self._leaves)], [*self._leaves.values()]

    def step(self):
        """The output, and the gradients of the input and of every parameter."""
        y = self.module(self._leaves["x"])
        gradients = torch.autograd.grad(y, self._wanted, self.dy)
        return dict(zip(self._names, (y.detach(), *gradients), strict=True))

    def capture(self):
        """A stream of its own, as cuBLAS keeps a workspace for each stream and a graph holds its address."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.step()
        with torch.cuda.graph(graph, stream=stream):
            results = self.step()
        return graph, results


def peak_bytes(contender):
    """The most that a step holds beyond its input, `dy` and the parameters. The results and any workspace count."""
    contender.step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contender.step()
    return torch.cuda.max_memory_allocated() - before


@torch.no_grad()
def forward_host_us(contender, laps):
    """The median time to enqueue one forward call, in a loop that never waits."""
    times = []
    torch.cuda.synchronize()
    for _ in range(WARM_LAPS + laps):
        began = time.perf_counter()
        contender.module(contender.x)
        times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times[WARM_LAPS:])


def race(contenders, laps):
    """Each lap's microseconds by contender: as a graph, without one, and the host's part of the latter.

    In a lap each runs once in either way, in random order, on new data and with L2 flushed. Nothing is subtracted.
    """
    captured = {each.name: each.capture() for each in contenders}
    filler = torch.zeros(max(FLUSH_BYTES, 4 * torch.cuda.get_device_properties().L2_cache_size) // 4, device=DEVICE)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def measure(work, counts_host):
        torch.cuda._sleep(HOLD_CYCLES)
        filler.sum()  # reads, because a flush by writing leaves dirty lines that the timed work would pay for
        if counts_host:
            torch.cuda.synchronize()
        start.record()
        began = time.perf_counter()
        work()
        host = time.perf_counter() - began
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end), 1e6 * host

    graphs, plain, host = ({each.name: [] for each in contenders} for _ in range(3))
    for _ in range(WARM_LAPS + laps):
        contenders[0].x.normal_()
        contenders[0].dy.normal_()
        for each in random.sample(contenders, len(contenders)):
            graphs[each.name].append(measure(captured[each.name][0].replay, counts_host=False)[0])
        for each in random.sample(contenders, len(contenders)):
            whole, hosts = measure(each.step, counts_host=True)
            plain[each.name].append(whole)
            host[each.name].append(hosts)
    for each in contenders:  # a graph that left work out would be fast, and would still hold the results of older data
        replayed = captured[each.name][1]
        for name, values in each.step().items():
            if not (replayed[name].float() - values.float()).norm() <= 0.02 * values.float().norm():
                raise AssertionError(f"the graph of {each.name} gives another {name} than a plain call")
    return [{name: torch.tensor(times[WARM_LAPS:]) for name, times in each.items()} for each in (graphs, plain, host)]
