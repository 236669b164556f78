"""Random graphs of scans, picks and reductions along any axes: they agree with NumPy, and build for a GPU."""

import random

import pytest

from codegen.choices import assert_all_right, options
from codegen.emulate import assert_right
from codegen.test_compile import compile_quietly
from ir.evaluate import assert_same_as_numpy, backward_of
from ir.references import make_task
from kforge.codegen import Planner, Schedule
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device

# Each keeps the shape of {v}, and values near 1. {a} is an axis of length {n}, and {axes} are one or two.
_STEPS = (
    "np.cumsum({v}, {a}) / {n}",
    "np.flip(np.cumsum(np.flip({v} * w, {a}), {a}), {a}) / {n}",
    "np.cumprod(1 + np.tanh({v}) / {n}, {a}) / 2",
    "np.pad(np.cumsum({v}, {a}), {before})[:B, :T, :H] / {n} + x",
    "nn.linear_scan(1 / (1 + np.exp(-z)), {v}, {a}) / 3",
    "nn.linear_scan(np.tanh(w) / 2, np.flip({v}, {a}), {a})",
    "np.logaddexp.accumulate({v}, axis={a}) / 4",
    "np.maximum.accumulate({v} + z, axis={a}) / 4",
    "{v} + x.argmax({a}, keepdims=True) / {n}",
    "({v} - {v}.mean({axes}, keepdims=True)) / np.sqrt(1 + {v}.var({axes}, keepdims=True))",
    "np.exp({v} - {v}.max({axes}, keepdims=True))"
    " / np.exp({v} - {v}.max({axes}, keepdims=True)).sum({axes}, keepdims=True)",
    "{v} * w - np.tanh({v} * z).mean({axes}, keepdims=True)",
    "np.tanh({v}.swapaxes(0, 2).cumsum({a}).swapaxes(0, 2) / 16)",
    "(np.roll({v}, 1, {a}) + z) / 2",
)
_LENGTHS = (1, 2, 3, 8, 13, 40, 72, 131)


def _sizes(rng):
    sizes = dict(zip("BTH", rng.choices(_LENGTHS, k=3), strict=True))
    return sizes | {rng.choice("BTH"): rng.choice(_LENGTHS[:4])}


def random_task(seed, dtype="float32"):
    rng, lines = random.Random(seed), ["v0 = x * w + z / 2"]
    for at in range(3):
        axis, axes = rng.randrange(3), tuple(sorted(rng.sample(range(3), rng.choice([1, 2]))))
        before = [(int(each == axis), 0) for each in range(3)]
        lines.append(
            f"v{at + 1} = " + rng.choice(_STEPS).format(v=f"v{at}", a=axis, n="BTH"[axis], axes=axes, before=before)
        )
    lines.append(f"r = v{rng.randrange(4)}.mean({axes})")
    kept = ",".join(name for at, name in enumerate("BTH") if at not in axes)
    outputs = " ".join(dict.fromkeys(["v3[B,T,H]", f"v{rng.randrange(1, 4)}[B,T,H]", f"r[{kept}]"]))
    return make_task("x[B,T,H] z[B,T,H] w[H]", outputs, "\n".join(lines), dtype, {"main": _sizes(rng)})


def seeds(default, every):
    return [pytest.param(each, marks=[pytest.mark.exhaustive] * (each >= default)) for each in range(every)]


@pytest.mark.parametrize("seed", seeds(10, 100))
def test_the_graphs_of_both_passes_are_numpys(seed):
    task = random_task(seed)
    for each in (task, backward_of(task)):
        assert_same_as_numpy(each, {"B": 3, "T": 4, "H": 5})
        assert Planner(each, emulated()).first()


@pytest.mark.device
@pytest.mark.parametrize("seed", seeds(1, 16))
def test_random_configs_are_right(seed, tmp_path):
    task, rng, device = (
        random_task(seed, ("float32", "bfloat16", "float16")[seed % 3]),
        random.Random(seed),
        local_device(),
    )
    planner, sizes = Planner(task, device), task.shapes["main"]
    steps = planner.first().other.steps
    schedules = [
        Schedule(steps=steps),
        Schedule(steps=[rng.choice(options(planner, x, sizes)) for x in steps], chained=True),
    ]
    assert_all_right(planner, schedules, device, tmp_path)


@pytest.mark.parametrize("seed", seeds(0, 12))
def test_gradients_agree_with_numpy_at_other_sizes(seed):
    task, rng = backward_of(random_task(100 + seed)), random.Random(seed)
    planner = Planner(task, emulated())
    assert_right(task, planner.render(planner.first()), [task.shapes["main"], _sizes(rng), _sizes(rng)], least_scale=1)


@pytest.mark.parametrize(
    "arch", ["sm_80", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("sm_75", "sm_90a", "sm_120a"))]
)
def test_every_kind_builds_without_a_warning_or_a_spill(arch, tmp_path):
    reference = """
        a = np.cumprod(x.reshape(-1)).reshape(B, T, H)
        b = nn.linear_scan(np.tanh(x), x, 1)
        c = (x - x.mean(0)) / x.std(0)
        d = x / x.std((1, 2), keepdims=True)
        e = x.argmax(1)
        """
    outputs, shapes = "a[B,T,H] b[B,T,H] c[B,T,H] d[B,T,H] e[B,H]:int64", {"main": {"B": 64, "T": 512, "H": 512}}
    task = make_task("x[B,T,H]", outputs, reference, "float16", shapes)
    assert compile_quietly(task, arch, tmp_path, only="main") == (0, "")
