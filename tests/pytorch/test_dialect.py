"""References in PyTorch: their bounds must be those of the same reference in NumPy."""

import numpy as np
import pytest

import simulated
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.errors import InputError
from kforge_toolchain.floor import weigh
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data
from support import examine, pointwise, write_task

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

IMAGES = {
    "inputs": "{x: [B, C, H, H], w: {shape: [K, C, 3, 3], scale: 0.1}, b: [K]}",
    "outputs": "{y: [B, K, H - 2, H - 2]}",
    "shape": "{B: 2, C: 16, H: 12, K: 8}",
}
WINDOWS = "np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))"
# PyTorch, the same in NumPy, and the rest of the task.
TWINS = {
    "softmax": ("y = x.softmax(1)", *simulated.TASKS["softmax"]),
    "gelu": ("y = F.gelu(F.linear(x.float(), w.float(), b.float()))", *simulated.TASKS["gelu"]),
    "layernorm": ("y = F.layer_norm(x, [C], w, None, eps)\ny += dy", *simulated.TASKS["layernorm"]),
    "attention": (
        "y = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]",
        *simulated.TASKS["attention"],
    ),
    "convolution": (
        "y = F.conv2d(x, w, b).relu_()",
        f"y = np.maximum(np.einsum('bchwrs,kcrs->bkhw', {WINDOWS}, w) + b[:, None, None], 0)",
        IMAGES,
    ),
    "autograd": (
        "x.requires_grad_()\ny, = torch.autograd.grad(F.linear(x, w, b).relu().sum(), x)",
        "y = (x @ w.T + b > 0) @ w",
        simulated.PRODUCT,
    ),
}


def case_of(folder, reference, keys, data=None, xp=np, **more):
    task = load_task(write_task(folder, reference, **({"shape": "{R: 48, C: 300}"} | keys), **more)).task
    return Case(Setting(task, folder, task.shapes["main"], xp), data or Data(0))


def in_pytorch(case, reference, dtype, through=None):
    """What eager PyTorch gives in that type, on inputs that are first rounded to `through`."""
    task = case.setting.task
    names = {name: torch.tensor(x.astype(np.float32)).to(through or dtype).to(dtype) for name, x in case.inputs.items()}
    exec(reference, names := names | {"torch": torch, "F": torch.nn.functional, **case.setting.sizes, **task.scalars})
    return {"y": names["y"].detach().float().numpy().astype(task.dtype.numpy)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", TWINS)
def test_the_bound_is_that_of_numpy(name, dtype, tmp_path):
    pytorch, numpy, keys = TWINS[name]
    cases = (
        case_of(tmp_path, pytorch, keys, dtype=dtype, dialect="pytorch"),
        case_of(tmp_path, numpy, keys, dtype=dtype),
    )
    truths = [simulated.launch(case, lambda operation: operation())["y"].astype(np.float64) for case in cases]
    np.testing.assert_allclose(*truths, rtol=1e-6, atol=1e-9)
    for case in cases:
        assert not simulated.misses(case, in_pytorch(case, pytorch, getattr(torch, dtype)))
        assert simulated.misses(case, {"y": truths[0] * (1 + (1e-4 if dtype == "float32" else 0.1))})
    assert 0.6 < cases[0].looseness["y"] / cases[1].looseness["y"] < 1.3


def test_a_convolution_of_16_bit_operands_fails_in_float32_and_shifted_data_passes(tmp_path):
    reference = "y = F.group_norm(F.conv2d(x, w, b), 1)"
    for data in (Data(0), Data(1, shift=4), Data(2, gain=64, shift=-6)):
        case = case_of(tmp_path, reference, IMAGES, data, dialect="pytorch")
        assert not simulated.misses(case, in_pytorch(case, reference, torch.float32))
        assert simulated.misses(case, in_pytorch(case, reference, torch.float32, through=torch.float16))


def test_the_floor_and_the_cost_see_a_convolution(tmp_path):
    setting = case_of(tmp_path, TWINS["convolution"][0], IMAGES, dialect="pytorch").setting
    assert weigh(setting).flops == 2 * (2 * 8 * 10 * 10) * (16 * 3 * 3)
    assert reference_cost(setting.task, tmp_path, setting.sizes | {"B": 2000}).elements >= 2000 * 8 * 10 * 10


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("y = F.dropout(x)", "task.yaml:7: the reference is random"),
        ("h = x\ny = np.exp(h)", "task.yaml:8: the reference fails: NameError: name 'np'"),
        ("y = x.T", "is it transposed?"),
    ],
)
def test_its_faults_are_found_when_the_task_is_loaded(reference, words, tmp_path):
    with pytest.raises(InputError) as caught:
        load_task(write_task(tmp_path, reference, dialect="pytorch"))
    assert words in str(caught.value)


@pytest.mark.gpu
def test_a_worker_checks_a_kernel_against_it(tmp_path):
    task = write_task(tmp_path, "y = F.leaky_relu(x, 0.25)", dialect="pytorch")
    assert examine(task, pointwise("y[i] = fmaxf(x[i], 0.25f * x[i]);")).verdict == "correct"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["convolution", "layernorm", "attention", "autograd"])
def test_it_runs_on_the_card_as_on_the_host(name, tmp_path):
    import cupy

    from kforge_toolchain.check.observe import evaluate

    pytorch, _, keys = TWINS[name]
    with cupy.cuda.Stream.ptds:
        case = case_of(tmp_path, pytorch, keys, xp=cupy, dialect="pytorch")
        task, sizes = case.setting.task, case.setting.sizes
        on_card = evaluate(task, sizes, case.inputs, cupy)["y"].get()
        on_host = evaluate(task, sizes, {name: x.get() for name, x in case.inputs.items()}, np)["y"]
        np.testing.assert_allclose(on_card, on_host, rtol=1e-9, atol=1e-12)
        assert not simulated.misses(case, {"y": on_host.astype(np.float32)})
        assert simulated.misses(case, {"y": (on_host * 1.0001).astype(np.float32)})
        assert 0 < case.looseness["y"] < 1e-5
