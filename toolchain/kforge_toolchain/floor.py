"""The least time that a task can take on a card: its GEMMs at cuBLAS's rate, or its bytes at a copy's."""

import ast
from collections.abc import Mapping
from typing import Literal

from kforge_toolchain.check.case import Setting
from kforge_toolchain.check.flops import flops_of
from kforge_toolchain.device import Rates
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.outcomes import Work
from kforge_toolchain.task import DType, Task, dims
from kforge_toolchain.task.origin import handed_on

# A kernel may skip work that the reference spells out, such as a sum that it takes before a GEMM and not after.
_IMPLAUSIBLE = 0.4


class Floor(Frozen):
    """`us` leaves out the time of an empty launch, which every measured time includes."""

    us: float
    bound: Literal["compute", "memory"]
    work: Work


def weigh(setting: Setting) -> Work:
    task = setting.task
    whole = _wholly_used(task)
    moved = [tensor for tensor in task.inputs if tensor.name in whole]
    moved += [tensor for tensor in task.outputs if tensor.name in whole or tensor not in task.inputs]
    flops = flops_of(setting) if task.flops is None else dims.evaluate(task.flops, setting.sizes)
    return Work(flops=flops, bytes=sum(tensor.nbytes(setting.sizes) for tensor in moved))


def _wholly_used(task: Task) -> set[str]:
    """Names that the reference uses other than by picking from them. A table that is only looked up costs no bytes."""
    tree = ast.parse(task.reference)
    picked = handed_on(task.reference, tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript):
            indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            if any(ast.unparse(index) not in (":", "...", "None", "np.newaxis") for index in indices):
                picked.add(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("take", "take_along_axis", ".at")):
            picked.update(node.args[:1])
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in picked}


def floor_of(task: Task, work: Work, rates: Rates) -> Floor:
    rate = rates.tensor_flops_per_s
    if task.dtype is DType.FLOAT32:
        # TF32 runs at half the 16-bit rate, and three such products make one of float32 accuracy.
        rate = max(rates.float32_flops_per_s, rate / (2 if "tf32" in task.allow else 6))
    computing, moving = work.flops / rate * 1e6, work.bytes / rates.bytes_per_s * 1e6
    bound: Literal["compute", "memory"] = "compute" if computing > moving else "memory"
    return Floor(us=round(max(computing, moving, 0.001), 3), bound=bound, work=work)


def under_floor(times_us: Mapping[str, float], floors: Mapping[str, Floor]) -> str | None:
    """Says so if a time is too short to be believed."""
    for shape, time in times_us.items():
        if time < _IMPLAUSIBLE * floors[shape].us:
            hint = " (a task's `flops` states less work than its reference does)" * (floors[shape].bound == "compute")
            return f"its {time:.1f} µs at {shape} is far under the floor of {floors[shape].us:.1f} µs{hint}"
    return None
