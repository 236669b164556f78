"""A Python kernel as one more `Kernel` for the harness. Only how a call is replayed differs by back end."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from kforge_toolchain.backends.base import COMPILING, Backend, Buffer, Graph, Watch
from kforge_toolchain.check.harness import POISONS
from kforge_toolchain.outcomes import Rejected, Unbuilt
from kforge_toolchain.peers.functions import Tensor, torch_dtype
from kforge_toolchain.python.call import Call, Results
from kforge_toolchain.python.faults import blaming
from kforge_toolchain.python.function import Function, function_of
from kforge_toolchain.python.loading import run_file
from kforge_toolchain.python.memory import Lender
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

_LIMITS = "its host code is not vetted, and only memory from `torch.empty` or `torch.zeros` is poisoned and guarded"


class Runner(Protocol):
    """One back end's way to run a source. `device` is PyTorch's name for it."""

    device: str

    def bytes_at(self, address: int, nbytes: int, owner: object) -> Tensor: ...
    def around(self) -> contextlib.AbstractContextManager[object]:
        """For all of the user's code."""

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """For the back end's own work in the midst of that."""

    def graph(self, launch: "Launch") -> Graph: ...


class Launch:
    """A call at one shape, with its memory. `results` are those of its last run, or of its capture."""

    def __init__(self, call: Call, lender: Lender | None, blame: Callable[..., Any]) -> None:
        self.call, self.blame, self._lender = call, blame, lender
        self.results: Results = {}

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        with self._lender or contextlib.nullcontext():
            yield

    def whole(self) -> None:
        if self.call.is_backward:
            self.call.before()
        self.results = self.call.run()

    def rehearse(self) -> tuple[list[tuple[str, Buffer]], tuple[str, ...]]:
        """A first call, which shows what memory it takes. Gives that, and notes on what the checks cannot see."""
        with self.blame(), self.lending():
            self.whole()
        notes = [f"`{name}` is not row-major, and making it so is not timed" for name in self._strided]
        notes += [f"`{name}` is only a view, so a copy of it is timed too" for name in sorted(self.call.copied)]
        places, names = {x: each.untyped_storage().data_ptr() for x, each in self.results.items()}, list(self.results)
        self.rewind()
        buffers = self._lender.buffers(places) if self._lender else []
        seen = {*dict(buffers), *self.call.copied}
        unseen = [f"`{name}`" for name in names if name not in seen and not self.call.is_in_place(name)]
        notes += [f"an operator or a library allocates {', '.join(unseen)}, with no poison and no guard"] * bool(unseen)
        return buffers, (_LIMITS, *notes)

    def rewind(self) -> None:
        self.results = {}
        if self._lender:
            self._lender.settle()

    @property
    def _strided(self) -> list[str]:
        return [name for name, each in self.results.items() if not each.is_contiguous()]


class PythonKernel:
    """Unless it is `timed`, a `Lender` serves its memory. Under one, some operators take slower paths."""

    library, stream, unsupported, runs_ahead = types.SimpleNamespace(), 0, (), True
    _loaded: "PythonKernel | None" = None  # two files may register one operator, or import modules of one name

    def __init__(self, backend: Backend, runner: Runner, task: Task, source: Source, watch: Watch, timed: bool) -> None:
        assert source.entry
        self._backend, self._runner, self._task, self._source, self._timed = backend, runner, task, source, timed
        self._entry, self._whole = source.entry, source.entry.pair or task
        try:
            with watch("while it was loaded", 3 * COMPILING):
                self._function = self._load()
        except Rejected as fault:
            raise Unbuilt(str(fault)) from None

    def capture(self, arguments: list[Any]) -> Graph:
        if PythonKernel._loaded is not self:
            self._function = self._load()
        task, values = self._task, iter([each.value for each in arguments])
        addresses = [next(values) for _ in task.tensors]
        sizes, scalars = {name: next(values) for name in task.dimensions}, [next(values) for _ in task.scalars]
        tensors = {
            each.name: self._bytes_at(address, each.nbytes(sizes))
            .view(torch_dtype(each.dtype))
            .view(each.extent(sizes))
            for each, address in zip(task.tensors, addresses, strict=True)
        }
        call = Call(self._function, self._whole, task, sizes, tensors, scalars)
        lender = None if self._timed else Lender(self._source, self._allocate, self._runner.device)
        return self._runner.graph(Launch(call, lender, self._blame))

    def _load(self) -> Function:
        PythonKernel._loaded = self
        with self._blame():
            names = run_file(self._source, self._backend.device)
            if "tf32" in self._task.allow:
                torch.set_float32_matmul_precision("high")
                torch.backends.cudnn.allow_tf32 = True
            return function_of(names, self._entry.function, self._whole, self._runner.device)

    @contextlib.contextmanager
    def _blame(self, captured: bool = False) -> Iterator[None]:
        """A capture begins within an outer call of this, as nothing may wait for the card meanwhile."""
        around = contextlib.nullcontext() if captured else self._runner.around()
        with blaming(self._source, self._backend.device, captured), around:
            yield

    def _bytes_at(self, address: int, nbytes: int, owner: object = None) -> Tensor:
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8, device=self._runner.device)
        return self._runner.bytes_at(address, nbytes, owner)

    def _allocate(self, nbytes: int) -> tuple[Buffer, Tensor]:
        with self._runner.aside():
            buffer = self._backend.allocate(nbytes, placement=1)
            buffer.fill(POISONS[0])
        return buffer, self._bytes_at(buffer.address, nbytes, buffer)
