"""Which peers a task has. Nothing here needs PyTorch or a GPU."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, product
from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.check.observe import PRODUCTS, Operation, evaluate, is_array
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import DType, Task, Tensor
from kforge_toolchain.task.draw import Data, draw_inputs, widen
from kforge_toolchain.task.trial import same, trial_shape
from kforge_toolchain.text import suggest

EAGER, COMPILE, MAX_AUTOTUNE, CUBLASLT = "eager", "compile", "max-autotune", "cublaslt"
SDPA, FLEX = "sdpa", "flex"  # compiled, with its attention on the fastest fused back end, or on FlexAttention
USUAL, ATTENTION = (EAGER, COMPILE, MAX_AUTOTUNE), (SDPA, FLEX)
PYTORCH = (*USUAL, *ATTENTION)
BACK_ENDS = ("cudnn", "flash", "efficient")
PROTOCOL = "kernelbench"  # alone among a benchmark's peers, it stands for that benchmark's own check and timing
PEERS = (*PYTORCH, CUBLASLT)
TF32 = "+tf32"  # ends the name of a PyTorch peer that may use TF32 where the task's kernels may not

_FREE = {"widen", "float64", "view", "transpose", "swapaxes"}


class Absent(Exception):
    """Why a peer cannot take part. The others still can."""


@dataclass(frozen=True)
class Product:
    """`output = left @ right`. An operand that is `turned` is stored as its transpose."""

    left: Tensor
    right: Tensor
    output: Tensor
    left_turned: bool
    right_turned: bool


def has_cuda_pytorch() -> bool:
    """Whether it is a build for CUDA. Nothing is imported."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists())


def has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def known_peers(names: Sequence[str]) -> tuple[str, ...]:
    """The peers of those names, in their usual order. `none` names no peer."""
    for name in names:
        if name not in (*PEERS, "none"):
            raise InputError(f"--peers names {name!r}, which is no peer; {suggest(name, (*PEERS, 'none'))}")
    return tuple(peer for peer in PEERS if peer in names)


def lineup(task: Task, folder: Path, chosen: Sequence[str] | None = None) -> tuple[str, ...]:
    """The chosen peers or else the task's usual ones, and after them those that show what TF32 would give.

    A KernelBench problem has only eager among the latter: none of its figures uses them, and compiling takes minutes.
    """
    if chosen is None:
        chosen = (EAGER, CUBLASLT) if plain_product(task, folder) else PYTORCH if _attends(task, folder) else USUAL
    if task.dtype is not DType.FLOAT32 or "tf32" in task.allow:
        return tuple(chosen)
    multiplies = (trial := _trial(task, folder)) is None or not PRODUCTS.isdisjoint(trial.operations)
    doubled = (EAGER,) if task.problem else USUAL
    return (*chosen, *(peer + TF32 for peer in chosen if multiplies and peer in doubled))


def _attends(task: Task, folder: Path) -> bool:
    """Whether an exponential stands between two GEMMs, of which the first has a batch on both sides."""
    if "scaled_dot_product_attention" in (task.stated_peer or ""):
        return True
    if not (trial := _trial(task, folder)) or not trial.batched:
        return False
    later = trial.operations[trial.batched[0] :]
    return "exp" in later and not PRODUCTS.isdisjoint(later[later.index("exp") :])


def plain_product(task: Task, folder: Path) -> Product | None:
    """The reference as one matrix product of its two inputs, if it does nothing else."""
    if (len(task.inputs), len(task.outputs), len(task.tensors)) != (2, 1, 3):
        return None
    output, dtype = task.outputs[0], task.inputs[0].dtype
    typed = dtype.is_float and task.inputs[1].dtype is dtype and output.dtype in (dtype, DType.FLOAT32)
    if not typed or any(len(tensor.shape) != 2 for tensor in task.tensors) or not (trial := _trial(task, folder)):
        return None
    work = [name for name in trial.operations if name not in _FREE]
    if len(work) != 1 or work[0] not in PRODUCTS:
        return None
    for (left, right), (left_turned, right_turned) in product(
        permutations(task.inputs), product((False, True), repeat=2)
    ):
        a, b, order = trial.values[left.name], trial.values[right.name], {False: 1, True: -1}
        (rows, inner), (depth, columns) = left.shape[:: order[left_turned]], right.shape[:: order[right_turned]]
        fits = (rows, columns) == output.shape and inner == depth
        if fits and same((a.T if left_turned else a) @ (b.T if right_turned else b), trial.values[output.name]):
            return Product(left, right, output, left_turned, right_turned)
    return None


@dataclass(frozen=True)
class _Trial:
    """`batched` are the places in `operations` of the GEMMs whose operands both have a batch."""

    operations: list[str]
    batched: list[int]
    values: dict[str, Any]


def _trial(task: Task, folder: Path) -> _Trial | None:
    """What the reference does at a small shape, if the task has one."""
    if not (sizes := trial_shape(task)):
        return None
    inputs, operations, batched = draw_inputs(task, folder, sizes, Data(0)), list[str](), []

    def note(operation: Operation) -> Any:
        if operation.name in PRODUCTS and all(each.ndim > 2 for each in operation.operands if is_array(each)):
            batched.append(len(operations))
        operations.append(operation.name)
        return operation()

    outputs = evaluate(task, sizes, inputs, np, note)
    return _Trial(operations, batched, {name: widen(values) for name, values in inputs.items()} | outputs)
