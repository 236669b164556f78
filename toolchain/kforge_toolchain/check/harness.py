"""The memory that a kernel runs in at one shape, and the checks on what it leaves there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kforge_toolchain.backends.base import COMPILING, GUARD, Backend, Buffer, Graph, Kernel, Watch
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.explain import explain
from kforge_toolchain.check.observe import anywhere, to_host
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.task import DType, Signature, Tensor
from kforge_toolchain.task.draw import Arrays, Data

# NaN and -1; then a huge finite number, which `fmaxf` and `atomicMax` do not swallow.
POISONS = (0xFF, 0x7B)


class WorkspaceTooLarge(Rejected):
    pass


class Harness:
    """All `kernels` share the same addresses, for every launch. `graphs` are theirs, in order.

    A kernel that runs before its capture gets `inputs`, or else a draw of its own.
    """

    def __init__(
        self,
        backend: Backend,
        watch: Watch,
        setting: Setting,
        kernels: Sequence[Kernel],
        placement: int = 0,
        patience: float = 1,
        inputs: Arrays | None = None,
    ) -> None:
        self.setting, self._backend, self._watch, self._patience = setting, backend, watch, patience
        task, sizes, signature = setting.task, setting.sizes, Signature(setting.task)
        self._buffers = {tensor.name: backend.allocate(tensor.nbytes(sizes), placement) for tensor in task.tensors}
        with self.running():
            needed = max(signature.workspace_size(kernel.library, sizes) for kernel in kernels)
            if needed > backend.free_bytes():
                raise WorkspaceTooLarge(f"it asks for {needed} bytes of workspace, more than is free")
        self._buffers["workspace"] = backend.allocate(needed, placement)
        addresses = self.addresses = {name: buffer.address for name, buffer in self._buffers.items()}
        self.graphs: list[Graph] = []
        # A kernel that calls libraries also runs once before its capture.
        if "libraries" in task.allow or any(kernel.runs_ahead for kernel in kernels):
            self.prepare(inputs or setting.draw(Data(0)), POISONS[0])
        for kernel in kernels:
            with self.running(patience=COMPILING if kernel.runs_ahead else 1):
                graph = kernel.capture(signature.arguments(addresses, sizes, addresses["workspace"], kernel.stream))
                if not graph.size:
                    raise Rejected("`launch` enqueues no work on `stream`, or on a stream that an event joins to it")
            self.graphs.append(graph)

    @contextmanager
    def running(self, data: str = "", patience: float = 1) -> Iterator[None]:
        """For the kernel's own code. Its faults are given the shape, the data, and the tensor near a bad address."""
        where = f"at {self.setting}{f' on {data} data' if data else ''}"
        try:
            with self._watch(where, max(self._patience, patience)):
                yield
        except Rejected as fault:
            raise type(fault)(f"{where}: {fault}{self._near(getattr(fault.__cause__, 'address', None))}") from None

    def prepare(self, inputs: Arrays, poison: int) -> None:
        """Poisons the outputs and the workspace, and writes the inputs."""
        task, xp = self.setting.task, self._backend.xp
        for name, buffer in self._buffers.items():
            if name not in inputs:
                buffer.fill(poison)
        for _, buffer in self._allocated:
            buffer.fill(poison)
        for tensor in task.inputs:
            for _, part, values in self.setting.pieces(tensor, self._view(tensor), xp.asarray(inputs[tensor.name])):
                part[...] = values

    def check_guards(self, data: Data) -> None:
        """Raises `Rejected` if a guard band was written to."""
        for name, buffer in (*self._buffers.items(), *self._allocated):
            before, after = (np.flatnonzero(band != GUARD) for band in buffer.bands())
            if len(before) or len(after):
                side = f"to byte {after[0] + 1} past the end" if len(after) else "before the start"
                raise self._fault(data, f"it writes {side} of `{name}`")

    def check_memory(self, case: Case) -> None:
        """Raises `Rejected` if an input or a guard band was written to."""
        self.check_guards(case.data)
        for tensor in self.setting.task.inputs:
            if not self.setting.task.writes(tensor.name):
                pieces = self.setting.pieces(tensor, self._read(tensor), case.inputs[tensor.name])
                if not all(same_bits(part, values) for _, part, values in pieces):
                    raise self._fault(case.data, f"it writes to its input `{tensor.name}`")

    def check_outputs(self, case: Case, poison: int, approved: Arrays | None = None) -> tuple[Arrays, bool]:
        """Raises `Rejected` for a wrong output. Returns a block of each, and whether they equal `approved`."""
        blocks, repeated, tiling = {}, True, self.setting.tiling
        for tensor in sorted(self.setting.task.outputs, key=lambda each: each.dtype.is_float):
            whole = self._read(tensor)
            block = blocks[tensor.name] = self._first_block(tensor, whole).copy()
            if approved is None or not same_bits(block, approved[tensor.name]):
                repeated = False
                self._judge(case, tensor, block, poison, 0)
            for span, part, first in self.setting.pieces(tensor, whole, block):
                if span.start and tiling and not same_bits(part, first):
                    other = block.copy()
                    tiling.cut(tensor, other, span.offset, span.offset + span.length)[...] = part
                    self._judge(case, tensor, other, poison, span.start - span.offset)
        return blocks, repeated

    def hiding(self, case: Case) -> Tensor | None:
        """An output that is finite wherever the reference passes a NaN or an infinity on to it."""
        owing = (each for each in self.setting.task.outputs if each.name in case.must_show)
        return next((each for each in owing if case.hides(each, self._first_block(each, self._read(each)))), None)

    def relative_error(self, case: Case) -> float:
        """That of the worst output, in its first block."""
        outputs = self.setting.task.outputs
        return float(np.max([case.relative_error(each, self._first_block(each, self._read(each))) for each in outputs]))

    @property
    def _allocated(self) -> list[tuple[str, Buffer]]:
        """What the kernels have taken for themselves."""
        return [each for graph in self.graphs for each in graph.buffers]

    def _first_block(self, tensor: Tensor, whole: Any) -> Any:
        tiling = self.setting.tiling
        return tiling.cut(tensor, whole, 0, tiling.period) if tiling else whole

    def _judge(self, case: Case, tensor: Tensor, block: Any, poison: int, start: int) -> None:
        if miss := case.judge(tensor, block):
            tiling = self.setting.tiling
            origin = f" (counting {tiling.dimension} from {start})" if tiling and start else ""
            raise self._fault(case.data, explain(tensor.name, miss, poison) + origin)

    def _fault(self, data: Data, what: str) -> Rejected:
        return Rejected(f"at {self.setting} on {data.name} data: {what}")

    def _view(self, tensor: Tensor) -> Any:
        """Bool is seen as bytes, or poison would pass for true."""
        dtype = np.uint8 if tensor.dtype is DType.BOOL else tensor.dtype.numpy
        return self._buffers[tensor.name].bytes.view(dtype).reshape(tensor.extent(self.setting.sizes))

    def _read(self, tensor: Tensor) -> Any:
        return to_host(self._view(tensor)) if self.setting.xp is np else self._view(tensor)

    def _near(self, address: int | None) -> str:
        if address is None:
            return ""
        places = []
        for name, buffer in self._buffers.items():
            end = buffer.address + len(buffer.bytes)
            places += [(address - end + 1, f"past the end of `{name}`"), (buffer.address - address, f"before `{name}`")]
        distance, place = min((each for each in places if each[0] > 0), default=(1 << 20, ""))
        return f" (byte {distance} {place})" if distance < 1 << 20 else ""


def same_bits(left: Any, right: Any) -> bool:
    unsigned = f"u{left.dtype.itemsize}"
    return not anywhere(left.view(unsigned) != right.view(unsigned))
