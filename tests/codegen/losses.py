"""A linear layer with cross entropy and its variants, and chunks that are small enough for the emulator."""

import contextlib
from pathlib import Path
from unittest import mock

from ir.references import make_task
from kforge.compiler.frontend.passes import choices
from kforge.compiler.schedule import chunks
from kforge_toolchain.task.backward import Backward

SIZES = {"B": 3, "T": 14, "K": 16, "V": 139}
VARIANTS = ("bias", "cap", "shift", "smoothing", "weights", "z_loss", "tied", "norm")


@contextlib.contextmanager
def small_chunks():
    """Of 16 rows, or of K."""
    with mock.patch.multiple(chunks, LEAST_COLUMNS=100, LEAST_BYTES=0, CHUNK_BYTES=0, TILE_ROWS=16):
        yield


def loss(*variants, dtype="bfloat16", sizes=SIZES):
    def of(variant, text, otherwise=""):
        return text if variant in variants else otherwise

    rows = of("shift", "B * (T - 1)", "B * T")
    lines = [
        of("tied", "x = x + w[np.maximum(labels, 0)[:, ::-1]]"),
        of("norm", "x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)"),
        "z = x @ w.T" + of("bias", " + b"),
        of("cap", "z = 3 * np.tanh(z / 3)"),
        f"flat = z{of('shift', '[:, :-1]')}.reshape({rows}, V)",
        f"target = labels{of('shift', '[:, 1:]')}.reshape({rows})",
        "top = flat.max(axis=1, keepdims=True)",
        "lse = top + np.log(np.exp(flat - top).sum(axis=1, keepdims=True))",
        "logs, kept = flat - lse, target != -100",
        "label = np.where(kept, target, 0)",
        f"picked = logs[np.arange({rows}), label]" + of("weights", " * np.exp(c)[label]"),
        of("smoothing", f"picked = 0.75 * picked + 0.25 * (logs{of('weights', ' * np.exp(c)')}).mean(axis=1)"),
        "y = np.where(kept, -picked, 0).sum() / (kept.sum() + 1)" + of("z_loss", " + 0.05 * (lse**2).mean()"),
    ]
    inputs = "x[B,T,K] w[V,K] labels[B,T]:int64" + of("bias", " b[V]") + of("weights", " c[V]")
    reference = "\n".join(filter(None, lines))
    task = make_task(inputs, "y[]:float32", reference, dtype, {"main": sizes}, constraints=["T >= 3"])
    own = {"w": {"scale": 0.3}, "labels": {"range": ("0", "V"), "ignore_index": -100}}
    inputs = tuple(each.model_copy(update=own.get(each.name, {})) for each in task.inputs)
    return task.model_copy(update={"inputs": inputs, "dynamic": ("B", "T"), "reference": reference + "\n"})


def pair_of(task):
    wanted = tuple(each.name for each in task.inputs if each.dtype.is_float and each.name != "c")
    return task.model_copy(update={"backward": Backward(gradients=wanted)})


def step_of(task):
    """The split whose forward pass makes the gradients."""
    (split,) = (each for each in choices(pair_of(task), Path()) if each.in_forward)
    return split
