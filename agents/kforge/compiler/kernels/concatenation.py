"""A concatenation whose pieces are stored in place. It launches nothing, and only makes its readers wait for all."""

from collections.abc import Sequence

from kforge.compiler.ir import Node
from kforge.compiler.schedule.kernel import Kernel
from kforge.compiler.schedule.plan import Config
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Region
from kforge_toolchain.task import Sizes


class Concatenation(Kernel[Config]):
    KIND, CONFIG, COST_IS_TIME = "concatenation", Config, True
    IDEA = "the pieces of a concatenation are stored in place"

    @classmethod
    def seed(cls, program: Program, each: Node) -> Region | None:
        is_whole = any(piece.whole is each for piece in program.pieces.values())
        return Region(cls.KIND, each.shape, [each], program.reads(each)) if is_whole else None

    def configs(self, sizes: Sizes) -> list[Config]:
        return [Config()]

    def cost(self, config: Config, sizes: Sizes) -> float:
        return 0.0

    def emit(self, configs: Sequence[Config]) -> str:
        return "// No kernel: each piece is stored in its place."

    def call(self, config: Config) -> str:
        return f"// {self.name} is now whole"

    def headers(self, config: Config) -> set[str]:
        return set()

    def describe(self, config: Config) -> str:
        return "no kernel, as its pieces are stored in place"
