"""Generated kernels give NaN and infinities where NumPy does, and NaN at an index that is out of range."""

import ctypes

import numpy as np
import pytest

from codegen import emulate
from codegen.choices import options, with_config
from codegen.test_b2b_gemm import CASES, fused, task_of
from ir.evaluate import draw, evaluate, truth
from ir.references import make_task
from kforge.codegen import Move, Plan, Planner, Schedule
from kforge.compiler.frontend.numpy.tracer import trace
from kforge.compiler.kernels.gemm.config import Engine
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature
from support import hopper

pytestmark = [pytest.mark.device, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
SPECIAL = (np.nan, np.inf, -np.inf)


def run(task, text, calls, device):
    if not device.is_gpu:
        yield from emulate.run(task, text, calls, device)
        return
    import cupy

    signature, library = Signature(task), ctypes.CDLL(str(build_library(task, Source.of(text), device).path))
    for sizes, inputs in calls:
        memory = {t.name: cupy.full(t.nbytes(sizes), 0x7B, np.uint8) for t in task.tensors}
        memory |= {name: cupy.asarray(values.reshape(-1).view(np.uint8)) for name, values in inputs.items()}
        workspace = cupy.empty(signature.workspace_size(library, sizes) + 1, np.uint8)
        cupy.cuda.Device().synchronize()
        library.launch(*signature.arguments({n: a.data.ptr for n, a in memory.items()}, sizes, workspace.data.ptr, 0))
        cupy.cuda.Device().synchronize()
        yield {t.name: memory[t.name].get().view(t.dtype.numpy).reshape(t.extent(sizes)) for t in task.outputs}


def spoilt(task, sizes, names, values=SPECIAL):
    """Calls with one special value in one input, at its first or its last element."""
    for name in names:
        for at, value in enumerate(values):
            inputs = draw(task, sizes, seed=at)
            inputs[name].reshape(-1)[-(at % 2)] = value
            yield sizes, inputs


def assert_as_numpy(task, text, calls, device, tolerance=0.05):
    calls = list(calls)
    for (sizes, inputs), outputs in zip(calls, run(task, text, calls, device), strict=True):
        for name, expected in truth(task, sizes, inputs).items():
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(outputs[name].astype(np.float64), expected, 0, tolerance * scale, err_msg=name)


@pytest.mark.parametrize("arch", [None, "sm_75"])
def test_extremes_clamps_and_softmaxes(arch):
    reference = """
        relu, clamped, signs = np.maximum(x, 0), np.clip(x, -1, 1), np.sign(x)
        least, skipped = np.minimum(x, z), np.fmax(x, z) + np.fmin(z, 0)
        rows, columns, top = x.max(axis=1), x.min(axis=0), z.max()
        e = np.exp(x - x.max(axis=1, keepdims=True))
        soft = e / e.sum(axis=1, keepdims=True)
        curves = erf(x) + np.tanh(z) + 1 / (1 + np.exp(-x)) + np.minimum(np.logaddexp(z, 0), 3)
        """
    matrices = " ".join(f"{name}[B,H]" for name in "relu clamped signs least skipped soft curves".split())
    shapes = [{"B": 5, "H": 64}, {"B": 3, "H": 9001}]
    task = make_task("x[B,H] z[B,H]", f"{matrices} rows[B] columns[H] top[]", reference, "float16", {"main": shapes[0]})
    device = emulated(arch) if arch else local_device()
    planner = Planner(task, device)
    calls = (call for sizes in shapes for call in spoilt(task, sizes, "xz"))
    assert_as_numpy(task, planner.render(planner.first()), calls, device, 0.01)


@pytest.mark.parametrize(
    ("inputs", "reference", "tile", "splits"),
    [
        ("a[M,K] b[N,K]", "y = a @ b.T", (128, 64, 32), 1),
        ("a[K,M] b[K,N]", "y = a.T @ b", (64, 64, 16), 2),
        ("a[M,K] c[M,N] b[K,N] d[N,N]", "y = c @ d + a @ b", (64, 64, 32), 2),
    ],
)
def test_a_float32_gemm_on_tensor_cores_keeps_infinities(inputs, reference, tile, splits):
    sizes, device = {"M": 70, "N": 41, "K": 150}, local_device()
    task = make_task(inputs, "y[M,N]", reference, shapes={"main": {"M": 4096, "N": 512, "K": 512}})
    planner = Planner(task, device)
    (step,) = planner.first().shapes["main"].steps
    step = with_config(step, engine=Engine.TF32X3, tile=tile, stages=2, splits=splits)
    text = planner.render(Plan(shapes={}, other=Schedule(steps=(step,))))
    assert "Tf32x3Gemm" in text
    assert_as_numpy(task, text, spoilt(task, sizes, "ab"), device, 1e-5)


@pytest.mark.parametrize(
    ("inputs", "output", "reference"),
    [
        ("a[M,K] b[N,K]", "y[M,N]", "y = a @ b.T"),
        ("a[3,M,K] b[3,K,N]", "y[3,M,N]", "y = a @ b"),
        ("a[M,K] c[M,N] b[K,N] d[N,N]", "y[M,N]", "y = c @ d + a @ b"),
        ("a[M,K] b[2*N,K]", "y[M,N]", "h = a @ b.T\ny = h[:, :N] * h[:, N:]"),
    ],
)
def test_a_float32_gemm_of_few_rows_keeps_infinities(inputs, output, reference):
    sizes, device = {"M": 11, "N": 41, "K": 150}, local_device()
    task = make_task(inputs, output, reference, shapes={"main": sizes})
    planner = Planner(task, device)
    text = planner.render(planner.first())
    assert "ThinGemm" in text
    assert_as_numpy(task, text, spoilt(task, sizes, "ab"), device, 1e-5)


NETWORK = (
    "x[B,I] w1[H,I] b1[H] w2[O,H]",
    "y[B,O] z[B,O]",
    "a = x @ w1.T + b1\ny, z = np.maximum(a, 0) @ w2.T, np.tanh(a) @ w2.T",
)
BACKWARD = (*CASES["backward"][:2], CASES["backward"][2].replace("(dy @ w2) * (h > 0)", "np.where(h <= 0, 0, dy @ w2)"))


@pytest.mark.parametrize("on_wgmma", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("parts", [NETWORK, BACKWARD], ids=["forward", "backward"])
def test_the_padding_of_fused_gemms_spreads_no_nan(parts, on_wgmma):
    if on_wgmma:
        hopper()
    task, device = task_of(*parts, sizes={"B": 30001, "I": 24, "H": 40, "O": 8}), local_device()
    planner = Planner(task, device)
    (own,) = fused(planner).shapes["main"].steps
    steps = options(planner, own, task.shapes["main"])
    step = next(each for each in steps if (Move.WARPGROUP_MMA in each.config.moves) == on_wgmma)
    calls = spoilt(task, task.shapes["main"] | {"B": 77}, [tensor.name for tensor in task.inputs])
    assert_as_numpy(task, planner.render(Plan(shapes={}, other=Schedule(steps=(step,)))), calls, device)


@pytest.mark.gpu
def test_wgmma_tiles_spread_no_nan():
    hopper()
    task, device = task_of(*NETWORK, sizes={"B": 1000, "I": 520, "H": 200, "O": 10}), local_device()
    planner = Planner(task, device)
    plan = planner.apply(planner.first(), Move.WARPGROUP_MMA)
    assert_as_numpy(task, planner.render(plan), spoilt(task, task.shapes["main"], ["x", "w1", "w2"]), device)


def with_indices(reference, low, ignore_index=None):
    task = make_task("x[B,H] order[H]:int64 ids[B]:int64", "y[B]", reference, shapes={"main": {"B": 6, "H": 5}})
    ranged = [each.model_copy(update={"range": (low, "H"), "ignore_index": ignore_index}) for each in task.inputs[1:]]
    return task.model_copy(update={"inputs": (task.inputs[0], *ranged)})


IDS, NAN = np.array([0, 4, 5, -1, -6, -100]), np.nan


@pytest.mark.parametrize(
    ("reference", "low", "ignore_index", "columns"),
    [
        ("y = x[np.arange(B), ids]", "0", None, [0, 4, NAN, NAN, NAN, NAN]),
        ("y = x[np.arange(B), ids]", "-H", None, [0, 4, NAN, 4, NAN, NAN]),
        ("y = x[np.arange(B), ids - 1]", "0", None, [4, 3, 4, 3, NAN, NAN]),
        ("y = x[np.arange(B), order[ids]]", "0", None, [0, 4, NAN, NAN, NAN, NAN]),
        ("y = x[np.arange(B), np.where(ids == -100, 2, ids)]", "0", -100, [0, 4, NAN, NAN, NAN, 2]),
        ("y = np.take_along_axis(x, ids[:, None], 1)[:, 0]", "0", None, [0, 4, NAN, NAN, NAN, NAN]),
        ("y = np.pad(x, 1)[1:-1, ::-1][:, 1:-1][np.arange(B), ids]", "0", None, [4, 0, NAN, NAN, NAN, NAN]),
        ("z = 0 * x\nnp.add.at(z, (np.arange(B), ids), 2)\ny = z.sum(1)", "0", None, [2, 2, NAN, NAN, NAN, NAN]),
        ("z = 0 * x\nz[np.arange(B), ids] = 1\ny = (z * x).sum(1)", "0", None, [0, 4, NAN, NAN, NAN, NAN]),
    ],
)
def test_an_index_out_of_range_gives_nan(reference, low, ignore_index, columns):
    task = with_indices(reference, low, ignore_index)
    inputs = {"x": np.tile(np.arange(5.0), (6, 1)), "order": np.arange(5), "ids": IDS}
    np.testing.assert_array_equal(evaluate(trace(task), task, task.shapes["main"], inputs)["y"], columns)


def test_a_kernel_reads_nothing_at_an_index_out_of_range():
    task, device = with_indices("y = x[np.arange(B), order[ids]] + x[ids % B].sum(1)", "0"), local_device()
    planner = Planner(task, device)
    inputs = {"x": np.ones((6, 5), np.float32), "order": np.arange(5), "ids": IDS * [1, 1, 1, 1, 1, 1 << 40]}
    (outputs,) = run(task, planner.render(planner.first()), [(task.shapes["main"], inputs)], device)
    np.testing.assert_array_equal(outputs["y"], [6, 6, NAN, NAN, NAN, NAN])
