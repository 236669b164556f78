"""The worker's side of a bench: kernels and peers in one interleaved benchmark, and compiling peers ahead."""

import contextlib
import importlib.metadata
import random
import statistics
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cupy

from kforge_toolchain.backends.base import Kernel, Watch
from kforge_toolchain.backends.gpu.backend import GpuBackend, GpuKernel, runtime
from kforge_toolchain.backends.gpu.interleaved import Sampler
from kforge_toolchain.backends.gpu.nvml import Monitor
from kforge_toolchain.backends.gpu.timer import Timer
from kforge_toolchain.backends.loading import load_kernel
from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.harness import POISONS, Harness
from kforge_toolchain.check.settings import choose_setting
from kforge_toolchain.jobs import Precompile, TimePeers
from kforge_toolchain.outcomes import Entry, PeerTimings, Rejected
from kforge_toolchain.peers import cublaslt
from kforge_toolchain.peers.captured import CapturedPeer
from kforge_toolchain.peers.dispatch import WINNER, peer_fault
from kforge_toolchain.peers.lineup import BACK_ENDS, CUBLASLT, EAGER, PROTOCOL, SDPA, TF32, Absent, plain_product
from kforge_toolchain.peers.settings import load_pytorch
from kforge_toolchain.peers.step import BACKWARD, Step, timed_task
from kforge_toolchain.pools.card import Use, turn
from kforge_toolchain.process import excerpt
from kforge_toolchain.source import Source
from kforge_toolchain.task import Sizes, Task
from kforge_toolchain.task.draw import Arrays, Data
from kforge_toolchain.task.reference import contained

_COMPILE_PATIENCE = 80  # times a launch's deadline, so 20 minutes by default
_LIGHT_BYTES = 1 << 28
_CHOOSING_SAMPLES = 7  # samples that choose among attention's back ends


def time_peers(backend: GpuBackend, watch: Watch, folder: Path, job: TimePeers) -> PeerTimings:
    _start_pytorch(job.peers)
    task, kernels = _loaded(backend, watch, job)
    if job.peers == (PROTOCOL,):
        return _by_protocol(
            Harness(backend, watch, Setting(task, folder, task.shapes[job.shape], cupy), kernels), watch
        )
    harness = Harness(backend, watch, choose_setting(backend, task, folder, task.shapes[job.shape]), kernels)
    timer, monitor = Timer(backend.device, idle=job.mode == "idle"), Monitor(backend.device.uuid)
    peers, entries, notes = dict[str, CapturedPeer](), dict[str, Entry](), list[str]()
    inputs = harness.setting.draw(Data(job.seed, real=True)) if job.peers else {}
    for name in job.peers:
        harness.prepare(inputs, POISONS[0])
        with _blaming(watch, name, _COMPILE_PATIENCE):
            try:
                peers[name] = _enter(name, job, harness, timer, notes)
            except Absent as reason:
                entries[name] = Entry(absent=str(reason))
    del inputs
    sampler = _PeerSampler(harness, timer, random.Random(job.seed), watch, peers)
    names = [name for name in (*job.sources, *peers) if not name.endswith(BACKWARD)]
    for index, (name, samples) in enumerate(zip(names, sampler.run(monitor.look), strict=True)):
        entries[name] = Entry(
            samples_us=tuple(samples), relative_error=sampler.errors[index], miss=sampler.misses.get(name)
        )
    said = (*monitor.notes, *notes)
    return PeerTimings(entries=entries, clock_mhz=monitor.clock_mhz, notes=said, versions=_versions(peers))


def _loaded(backend: GpuBackend, watch: Watch, job: TimePeers) -> tuple[Task, list[Kernel]]:
    """The task that is timed, and its kernels. Those of a pair run both passes."""
    sources = list(job.sources.values())
    if not job.task.backward:
        return job.task, [load_kernel(backend, job.task, source, watch, timed=True) for source in sources]
    step = Step(job.task)

    def joined(*own: Source) -> Kernel:
        if own[0].entry:
            return load_kernel(backend, step.task, own[0], watch, timed=True)
        passes = (backend.load(task, source, watch).library for task, source in zip(step.passes, own, strict=True))
        return GpuKernel(step.library(*passes), "libraries" in job.task.allow)

    return step.task, list(map(joined, sources[::2], sources[1::2]))


def _by_protocol(harness: Harness, watch: Watch) -> PeerTimings:
    with _blaming(watch, PROTOCOL, _COMPILE_PATIENCE), contained():
        load_pytorch()
        from kforge_toolchain.peers.protocol import Protocol

        protocol = Protocol(harness)
        own = Entry(relative_error=protocol.difference(), samples_us=protocol.kernel_samples())
        return PeerTimings(entries={WINNER: own, EAGER: Entry(samples_us=protocol.eager_samples())})


def precompile(backend: GpuBackend, watch: Watch, folder: Path, job: Precompile) -> PeerTimings:
    """It holds the card only while Inductor times something, so several processes can compile side by side."""
    _start_pytorch(job.peers)
    task, sizes, entries = timed_task(job.task), job.task.shapes[job.shape], {}
    use = Use.LIGHT if task.nbytes(sizes) < _LIGHT_BYTES else Use.BULK
    with turn(backend.device, use):
        inputs = Setting(task, folder, sizes, cupy).draw(Data(0))
        runtime.deviceSynchronize()
    addresses = {name: values.data.ptr for name, values in inputs.items()}

    def its_turns(peer: str) -> contextlib.AbstractContextManager[object]:
        if peer.removesuffix(TF32) == EAGER:
            return turn(backend.device, use)
        tuning: contextlib.AbstractContextManager[object] = load_pytorch().tuning_under(lambda: turn(backend.device))
        return tuning

    for name in job.peers:
        with _blaming(watch, name, _COMPILE_PATIENCE):
            try:
                with _as_absence(), its_turns(name):
                    _warmed(name, job.task, sizes, addresses)
                entries[name] = Entry()
            except Absent as reason:
                entries[name] = Entry(absent=str(reason))
    return PeerTimings(entries=entries)


def _start_pytorch(peers: tuple[str, ...]) -> None:
    """Before CuPy or the cuBLASLt peer loads a cuBLAS, so that PyTorch gets the one that it was built for."""
    if set(peers) - {CUBLASLT}:
        with contextlib.suppress(Absent):  # each peer reports it
            load_pytorch().start_afresh()


def _enter(name: str, job: TimePeers, harness: Harness, timer: Timer, notes: list[str]) -> CapturedPeer:
    setting, addresses = harness.setting, harness.addresses
    if name == CUBLASLT:
        if not (product := plain_product(setting.task, setting.folder)):
            raise Absent("the reference is not one plain matrix product of two inputs")
        return cublaslt.Peer(product, setting.sizes, addresses, "tf32" in setting.task.allow, timer.measure)
    cupy.get_default_memory_pool().free_all_blocks()
    peers: dict[str, CapturedPeer] = {}
    for form, peer in _warmed(name, job.task, setting.sizes, addresses).items():
        peer.capture()  # one that fails leaves PyTorch in mid-capture, so that costs the worker
        peers[form] = peer
    if name != SDPA:
        return peers[name]
    rounds = [{form: timer.measure(peer.launch) for form, peer in peers.items()} for _ in range(_CHOOSING_SAMPLES)]
    fastest = min(peers, key=lambda form: statistics.median(each[form] for each in rounds))
    notes.append(f"at {job.shape}, `{SDPA}` is the {fastest} back end: the fastest of {', '.join(peers)}")
    return peers[fastest]


def _warmed(name: str, task: Task, sizes: Sizes, addresses: Mapping[str, int]) -> dict[str, Any]:
    """A peer, or `sdpa` on each back end that takes the task. Raises `Absent` where none is left."""
    peers, reasons = {}, []
    for form in BACK_ENDS if name == SDPA else (name,):
        try:
            with _as_absence():
                peer = load_pytorch().Peer(task, sizes, addresses, form)
                peer.warm_up()
            peers[form] = peer
        except Absent as reason:
            reasons.append(str(reason))
    if not peers:
        raise Absent(reasons[-1])
    return peers


@contextlib.contextmanager
def _as_absence() -> Iterator[None]:
    """For what may fail and leave the process sound, such as a compiler."""
    try:
        yield
    except Absent:
        raise
    except Exception as error:
        runtime.deviceSynchronize()  # raises if it is not sound
        raise Absent(f"it fails with {_told(error)}") from None


@contextlib.contextmanager
def _blaming(watch: Watch, name: str, patience: float = 1) -> Iterator[None]:
    """Any fault in here, a death or a hang too, is that peer's and ends the job."""
    try:
        with watch(peer_fault(name), patience):
            yield
    except Exception as error:
        raise Rejected(f"{peer_fault(name)}: it fails with {_told(error)}") from None


def _told(error: Exception) -> str:
    return excerpt(f"{type(error).__name__}: {' '.join(str(error).split())}", 600)


def _versions(peers: Mapping[str, CapturedPeer]) -> dict[str, str]:
    driver = runtime.driverGetVersion()
    versions = {"cuda_driver": f"{driver // 1000}.{driver % 1000 // 10}", "cupy": cupy.__version__}
    if torch := sys.modules.get("torch"):
        versions["torch"] = str(torch.__version__)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["triton"] = importlib.metadata.version("triton")
    return versions | ({CUBLASLT: cublaslt.version()} if CUBLASLT in peers else {})


class _PeerSampler(Sampler):
    """The peers take their turns among the kernels. One that misses its bound is marked, and goes on."""

    def __init__(
        self, harness: Harness, timer: Timer, rng: random.Random, watch: Watch, peers: Mapping[str, CapturedPeer]
    ) -> None:
        super().__init__(harness, timer, rng)
        self._watch, self._peers = watch, dict(enumerate(peers.items(), self._contenders))
        self._contenders += len(peers)
        self._passed: dict[tuple[str, int], Arrays] = {}
        self.errors: dict[int, float] = {}
        self.misses: dict[str, str] = {}

    def _sample(self, index: int, turn: int, poison: int) -> float:
        sample = self._peer_sample if index in self._peers else super()._sample
        time_us = sample(index, turn, poison)
        if index not in self.errors:  # in the first sample, so on the same data for all
            self.errors[index] = self._harness.relative_error(self._cases[turn])
        return time_us

    def _peer_sample(self, index: int, turn: int, poison: int) -> float:
        (name, peer), harness, case = self._peers[index], self._harness, self._cases[turn]
        # TF32 is bound to miss, and each miss costs many runs of the reference.
        judged = name not in self.misses and not name.endswith(TF32)
        harness.prepare(case.inputs, poison)
        with _blaming(self._watch, name):
            time_us = self._timer.measure(peer.launch)
            peer.deliver()
        try:
            if judged:
                self._passed[name, turn], _ = harness.check_outputs(case, poison, self._passed.get((name, turn)))
        except Rejected as miss:
            self.misses[name] = str(miss)
        return round(time_us, 3)
