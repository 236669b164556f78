"""What a back-to-back GEMM asks of each pipeline that can take tiles of rows through its chain."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Generic, NamedTuple

from kforge.compiler.ir import Node
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.b2b_gemm.chain import Chain
from kforge.compiler.kernels.b2b_gemm.printer import FragmentBody
from kforge.compiler.kernels.templating import fill
from kforge.compiler.schedule.kernel import C
from kforge.compiler.schedule.names import Names
from kforge_toolchain.device import Device


class Phase(NamedTuple):
    """A row-wise link: the call that takes its epilogue, and the statements after that."""

    name: str
    call: str
    multiplies: bool
    body: FragmentBody
    after: list[str]


class Pipeline(ABC, Generic[C]):
    def __init__(self, chain: Chain, name: str, device: Device) -> None:
        self.chain, self.name, self.device, self.program = chain, name, device, chain.program
        self._scope = Names(["Stage", "stages", "Tiling", "Pipeline", "Consumer", "T", "store_buffer"])

    @cached_property
    def names(self) -> dict[Node, str]:
        """Each value's name on chip. A tensor that is written in place is two values."""
        chain = self.chain
        values = dict.fromkeys([*chain.computed, *chain.loaded, *chain.weights, *chain.per_column])
        return {each: self._scope.claim(self.program.buffers[each].name) for each in values}

    def claim(self, wanted: str) -> str:
        """Another name, beside those of the values."""
        _ = self.names
        return self._scope.claim(wanted)

    @abstractmethod
    def configs(self) -> list[C]:
        """Empty if the chain does not fit."""

    @abstractmethod
    def cost(self, config: C) -> float: ...

    @abstractmethod
    def header(self) -> str: ...

    @abstractmethod
    def emit(self) -> str: ...

    @abstractmethod
    def call(self, config: C) -> str: ...

    @abstractmethod
    def describe(self, config: C) -> str: ...

    def pointer(self, each: Node) -> str:
        return f"p.{self.program.buffers[each].name}"

    def fill(self, template: str, **values: Any) -> str:
        chain = self.chain
        results = {link.region.name: [1, *chain.extent(link.region.anchors[0])][-2:] for link in chain.accumulating}
        rows = expressions.product(chain.rows)
        return fill(f"b2b_gemm/{template}", name=self.name, rows=rows, results=results, **values)
