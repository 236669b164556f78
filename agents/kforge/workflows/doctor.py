"""Tries each thing that kforge needs or can use, on a small kernel."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from kforge.llm.client import Question
from kforge.llm.endpoint import EndpointClient, checked_url
from kforge.llm.prices import probe_costs
from kforge.runs.types import BUILTIN, Call, Settings
from kforge.workflows.optimize.settings import chosen_model
from kforge_toolchain import profile
from kforge_toolchain.backends.gpu.driver import find_gpu, find_gpus
from kforge_toolchain.backends.gpu.tools import find_tool
from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.check import sanitize
from kforge_toolchain.device import Device, emulated
from kforge_toolchain.errors import KforgeError, MachineError
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.jobs import Sanitize
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.pools.local import LocalPool
from kforge_toolchain.source import Source
from kforge_toolchain.task import DType, Task, Tensor

State = Literal["ok", "missing", "failed"]

_X, _Y = (Tensor(name=name, shape=("N",), dtype=DType.FLOAT32) for name in "xy")
_TASK = Task(
    name="double", dtype=DType.FLOAT32, shapes={"main": {"N": 4096}}, inputs=(_X,), outputs=(_Y,), reference="y = 2 * x"
)
_KERNEL = Source(
    text="""
__global__ void twice(const float* x, float* y, size_t n) {
  const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
}
extern "C" void launch(const float* x, float* y, int N, void*, cudaStream_t stream) {
  twice<<<(N - 1) / 256 + 1, 256, 0, stream>>>(x, y, N);
}
"""
)


class Probe(Frozen):
    """What is `missing` costs a feature, and what has `failed` stops a run. `detail` holds the remedy."""

    name: str
    state: State
    detail: str


def doctor(model: str | None = None, base_url: str | None = None) -> Iterator[Probe]:
    """Asks an endpoint only where `model` or KFORGE_MODEL names a model."""
    try:
        gpu = find_gpu()
        absent = (
            "no NVIDIA driver or GPU is visible, so nothing can be timed; driver 580 or later serves Turing and newer"
        )
        yield Probe(name="driver", state="ok" if gpu else "missing", detail=_driver(gpu) if gpu else absent)
    except MachineError as error:
        gpu = None
        yield Probe(name="driver", state="failed", detail=str(error))
    yield (compiler := _probe("compiler", "failed", functools.partial(_compiler, gpu or emulated())))
    if compiler.state == "ok":
        with LocalPool(emulated(), Path()) as pool:
            yield _probe("CPU back end", "missing" if gpu else "failed", functools.partial(_run, pool))
    if gpu and compiler.state == "ok":
        with LocalPool(gpu, Path()) as pool:
            yield _probe("GPU", "failed", functools.partial(_run, pool))
            yield _probe("Nsight Compute", "missing", functools.partial(_profiler, pool))
            yield _probe("sanitizer", "missing", functools.partial(_sanitizer, pool))
    else:
        for name, tool, remedy in (
            ("Nsight Compute", "ncu", profile.MISSING),
            ("sanitizer", "compute-sanitizer", sanitize.MISSING),
        ):
            yield Probe(
                name=name, state="missing", detail="installed, but it needs a GPU" if find_tool(tool) else remedy
            )
    if model or chosen_model(model) != BUILTIN:
        yield _probe("endpoint", "failed", functools.partial(_endpoint, chosen_model(model), base_url))


def _probe(name: str, otherwise: State, attempt: Callable[[], str]) -> Probe:
    try:
        return Probe(name=name, state="ok", detail=attempt())
    except KforgeError as error:
        return Probe(name=name, state=otherwise, detail=str(error))


def _driver(gpu: Device) -> str:
    cards = [f"{number} is {each.name} ({each.uuid})" for number, each in enumerate(find_gpus())]
    return f"for CUDA {gpu.driver_major}" + f"; to --gpus, {', '.join(cards)}" * (len(cards) > 1)


def _compiler(device: Device) -> str:
    nvcc = find_nvcc(device.arch, device.driver_major)
    origin = "PyPI" if nvcc.origin == "PyPI" else "the system"
    return f"nvcc {nvcc.release} from {origin} builds for {device.arch}: {nvcc.path}"


def _run(pool: LocalPool) -> str:
    evaluator = Evaluator(pool, _TASK)
    report = evaluator.screen(_KERNEL)
    if report.verdict != "correct":
        raise MachineError(f"a kernel that is right was {report.verdict}: {report.reason}")
    if not (rates := evaluator.device.rates):
        return "ran and checked a kernel"
    reached = f"{rates.bytes_per_s / 1e12:.2f} TB/s and {rates.tensor_flops_per_s / 1e12:.0f} TFLOP/s"
    return "; ".join([f"{pool.device.name} checked and timed a kernel, and reaches {reached}", *report.checked.notes])


def _profiler(pool: LocalPool) -> str:
    found = Evaluator(pool, _TASK).profile(_KERNEL)
    if found.missing:
        raise MachineError(found.missing)
    metrics = found.shapes["main"][0].metrics
    lacking = "; none of them is for DRAM" * ("dram" not in metrics)
    return f"may read the GPU's counters, and has {len(metrics)} metrics{lacking}"


def _sanitizer(pool: LocalPool) -> str:
    outcome = pool.run(Sanitize(task=_TASK, source=_KERNEL, seed=0))
    if isinstance(outcome, Failure) or outcome.notes:
        raise MachineError(outcome.reason if isinstance(outcome, Failure) else "; ".join(outcome.notes))
    return "memcheck and racecheck ran"


def _endpoint(model: str, base_url: str | None) -> str:
    url = base_url or os.environ.get("OPENAI_BASE_URL")
    settings = Settings(model=model, base_url=checked_url(url) if url else None, last_round=0)
    if not settings.served:
        return f"{model} needs none"
    notes: list[str] = []
    client = EndpointClient(model, settings.base_url, retries=1, seconds=120)
    reply = client.complete(Question(Call(0, "coder", 1), "Answer with the one word: ready", note=notes.append))
    if probe_costs(settings)[model] is None and reply.tokens.cost_usd is None:
        notes.append("its price is not known, so --max-cost needs --price")
    return "; ".join([f"{model} answers", *notes])
