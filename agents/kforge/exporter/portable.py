"""The kernel for the cards that nobody has searched on: the built-in Coder's first, within what all of them have."""

from kforge.codegen import Planner
from kforge.codegen.designs import Designs
from kforge.compiler.ir import Untraceable
from kforge_toolchain.device import emulated
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task

OLDEST = 80
# Ampere's instructions, and the least shared memory of any card since.
DEVICE = emulated(f"sm_{OLDEST}").model_copy(
    update={"shared_bytes_per_block": emulated("sm_86").shared_bytes_per_block}
)


def portable_source(task: Task) -> Source | None:
    """None where the built-in Coder cannot follow the reference. It runs the task's Python."""
    try:
        planner = Planner(task, DEVICE)
        plan = planner.plan({shape: designs[0] for shape, designs in Designs(planner).by_shape.items()})
        return Source.of(planner.render(plan))
    except Untraceable:
        return None
