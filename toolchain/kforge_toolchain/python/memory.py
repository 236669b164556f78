"""Serves a Python kernel's `torch.empty` and `torch.zeros` from the back end, so they are poisoned and guarded too."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kforge_toolchain.backends.base import Buffer
from kforge_toolchain.peers.functions import Tensor
from kforge_toolchain.python.faults import place_in
from kforge_toolchain.source import Source

_BLANKS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}


class _Block(NamedTuple):
    name: str
    buffer: Buffer
    storage: Any


class Lender(TorchDispatchMode):  # type: ignore[misc]
    """It allocates until it is `settled`. Each later call, as one under capture, gets the same blocks again."""

    supports_higher_order_operators = True

    def __init__(self, source: Source, allocate: Callable[[int], tuple[Buffer, Tensor]], device: str) -> None:
        super().__init__()
        self._source, self._allocate, self._device = source, allocate, device
        self._blocks: list[_Block] = []
        self._free: list[_Block] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would step aside, and leave other code to be checked than is timed."""
        return True

    def settle(self) -> None:
        """A block that is still in use is one that the function keeps between calls, and is its own from now on."""
        if self._free is None:
            self._blocks = [each for each in self._blocks if torch._C._storage_Use_Count(each.storage._cdata) == 1]
        self._free = [*self._blocks]

    def buffers(self, results: dict[str, int]) -> list[tuple[str, Buffer]]:
        """`results` are addresses by name. A buffer that holds one goes by that name."""
        names = {address: name for name, address in results.items()}
        return [(names.get(each.buffer.address, each.name), each.buffer) for each in self._blocks]

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        made = operator(*arguments, **keywords or {})
        name = getattr(getattr(operator, "overloadpacket", None), "__name__", "")
        if name not in _BLANKS | _ZEROS or "out" in (keywords or ()) or type(made) is not torch.Tensor:
            return made
        if made.device.type != self._device or made.layout != torch.strided or not made.numel():
            return made
        if not (block := self._block(name, made.untyped_storage().nbytes())):
            return made
        made = made.new_empty(0).set_(block.storage, 0, made.shape, made.stride())
        return made.zero_() if name in _ZEROS else made

    def _block(self, operator: str, nbytes: int) -> _Block | None:
        if self._free is not None:
            at = next((at for at, each in enumerate(self._free) if each.storage.nbytes() == nbytes), None)
            return None if at is None else self._free.pop(at)
        place = place_in(self._source, traceback.extract_stack())
        buffer, tensor = self._allocate(nbytes)
        self._blocks.append(_Block(operator + (f" of {place[0]}" if place else ""), buffer, tensor.untyped_storage()))
        return self._blocks[-1]
