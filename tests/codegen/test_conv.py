"""Convolutions, their gradients and pools, by each kind of kernel that takes them."""

import random
import subprocess

import numpy as np
import pytest

from codegen.emulate import DEVICE, assert_right, run
from ir.evaluate import backward_of, draw, truth
from ir.references import make_task
from kforge.codegen import Planner
from kforge.compiler.kernels.conv.config import DirectConfig, ImplicitConfig, WindowConfig
from kforge.compiler.schedule.plan import Plan
from kforge_toolchain.build.nvcc import find_nvcc, gencode
from kforge_toolchain.device import emulated
from kforge_toolchain.source import Source
from kforge_toolchain.task.windows import window_of

exhaustive = pytest.mark.exhaustive


def conv_task(op, taps, last=False, dtype="float32", groups=1, after="{}", **options):
    """Of C and K channels in each group, or with the groups "C" a depthwise one. A pool has no filter."""
    names, is_pool = "DHW"[-len(taps) :], "pool" in op
    window = window_of(
        len(taps) + 2, taps, *(options.get(*x) for x in (("stride", 1), ("padding", 0), ("dilation", 1)))
    )
    ins, outs = ("C", "C") if groups == "C" or is_pool else (f"{groups}*C", f"{groups}*K")
    filters = ["C", 1] if groups == "C" else [ins, "K"] if op == "conv_transpose" else [outs, "C"]
    form = "{}*{}-({})" if op == "conv_transpose" else "({0}+({2}))//{1}+0"
    sizes = [
        form.format(n, a.stride, a.before + a.after - a.reach + a.stride) for n, a in zip(names, window, strict=True)
    ]

    def shape(first, channels, *rest):
        return ",".join(map(str, [first, *rest, channels] if last else [first, channels, *rest]))

    def planar(name):
        return f"np.moveaxis({name}, -1, 1)" if last else name

    given = "".join(f", {name}={value}" for name, value in ({"stride": 1} | options).items())
    call = f"nn.{op}({planar('x')}, " + (
        f"{list(taps)}{given})" if is_pool else f"{planar('w')}{given}, groups={groups})"
    )
    result = f"np.moveaxis({call}, 1, -1)" if last else call
    inputs = f"x[{shape('N', ins, *names)}] b[{outs}]" + f" w[{shape(*filters, *taps)}]" * (not is_pool)
    bias = "b" if last else f"b[:{', None' * len(taps)}]"
    main = {"N": 2, "C": 20, "K": 24} | dict(zip(names, (7, 9, 13)[-len(taps) :], strict=True))
    least = [f"{n} >= {a.covered(1)}" for n, a in zip(names, window, strict=True) if op != "conv_transpose"]
    reference = "y = " + after.format(f"{result} + {bias}")
    return make_task(inputs, f"y[{shape('N', outs, *sizes)}]", reference, dtype, {"main": main}, constraints=least)


def text_with(task, wanted=lambda config: True, choose=min, device=DEVICE):
    """Each convolution and pool takes its cheapest `wanted` config, or one that is chosen otherwise, at any size."""
    planner = Planner(task, device)
    sizes, schedule = task.shapes["main"], planner.first().other

    def changed(step):
        ranking = planner.selector[step]
        configs = [x for x in ranking.kernel.first_configs(sizes) if isinstance(x, WindowConfig) and wanted(x)]
        return ranking.step(choose(configs, key=lambda each: ranking.kernel.cost(each, sizes))) if configs else step

    def unfixed(step):
        is_own = isinstance(step.config, WindowConfig)
        return step.model_copy(update={"config": step.config.model_copy(update={"sizes": ()})}) if is_own else step

    timed = tuple(map(changed, schedule.steps))
    timed, other = (schedule.model_copy(update={"steps": steps}) for steps in (timed, tuple(map(unfixed, timed))))
    return planner.render(Plan(shapes={"main": timed}, other=other))


def implicit(config):
    return isinstance(config, ImplicitConfig) and not config.gather


def gathered(config):
    return isinstance(config, ImplicitConfig) and config.gather


def direct(config):
    return isinstance(config, DirectConfig) and config.area > 1


def rolled(config):
    return isinstance(config, DirectConfig) and config.rolled == 3


def shapes_of(task, wanted):
    main = task.shapes["main"]
    odd = {} if wanted in (direct, rolled) and "moveaxis" in task.reference else {"C": 3, "K": 5}
    return [main, main | {"N": 3, "W": 10} | odd]


STRIDED = {"stride": 2, "padding": 1}
UNEVEN = {"stride": (2, 3), "padding": ((2, 0), (-1, 3)), "dilation": (2, 1)}
CASES = [
    ("conv", (3, 3), False, "float32", 1, STRIDED, gathered, "ImplicitGemm"),
    ("conv", (3, 2), True, "bfloat16", 2, UNEVEN, implicit, "ImplicitGemm"),
    ("conv_transpose", (2, 3, 3), False, "float32", 2, STRIDED, direct, "DirectConv"),
    ("conv", (3, 5), True, "float16", "C", {"padding": 2}, direct, "DEPTHWISE"),
    ("max_pool", (3, 3), False, "float32", 1, STRIDED, direct, "MAX_POOL"),
    *(
        pytest.param(*case, marks=exhaustive)
        for case in [
            ("conv", (3, 2), False, "float16", 2, UNEVEN, implicit, "ImplicitGemm"),
            ("conv", (2, 3, 3), True, "float32", 1, {"padding": 1}, implicit, "ImplicitGemm"),
            ("conv_transpose", (3, 2), False, "float32", 2, UNEVEN, gathered, "ImplicitGemm"),
            ("conv_transpose", (3, 2), True, "float32", 1, UNEVEN, rolled, "DirectConv"),
            ("conv_transpose", (5,), False, "bfloat16", 1, {"dilation": 3}, direct, "DirectConv"),
            ("conv", (40,), False, "float32", 1, {"padding": 20}, implicit, "ImplicitGemm"),
            ("conv", (3, 3), False, "float32", "C", STRIDED, direct, "DEPTHWISE"),
            ("conv_transpose", (4, 4), True, "bfloat16", "C", STRIDED, direct, "DEPTHWISE"),
            ("sum_pool", (4,), False, "float32", 1, {"padding": 2}, direct, "SUM_POOL"),
            ("sum_pool", (2, 2, 2), True, "bfloat16", 1, {"stride": (2, 3, 2)}, direct, "SUM_POOL"),
            ("max_pool", (3, 2), True, "float32", 1, {"dilation": 2, "padding": 1}, rolled, "MAX_POOL"),
        ]
    ),
]


@pytest.mark.device
@pytest.mark.parametrize(("op", "taps", "last", "dtype", "groups", "options", "wanted", "kernel"), CASES)
def test_both_passes_agree_with_numpy(op, taps, last, dtype, groups, options, wanted, kernel):
    task = conv_task(op, taps, last, dtype, groups, **options)
    text = text_with(task, wanted)
    assert kernel in text
    assert_right(task, text, shapes_of(task, wanted))
    backward = backward_of(task)
    assert_right(backward, text_with(backward, wanted), shapes_of(task, wanted))


@pytest.mark.device
@pytest.mark.parametrize("wanted", [pytest.param(x, marks=exhaustive) for x in (implicit, gathered, direct)])
def test_infinities_and_nans_reach_only_the_windows_that_hold_them(wanted):
    forward = conv_task("conv", (3, 3))
    for task in (forward, backward_of(forward)):
        inputs = draw(task, sizes := task.shapes["main"])
        inputs["x"][0, 1, -1, -1], inputs["x"][1, 2, 0, 3], inputs["x"][0, 7, 4, 4] = np.inf, np.nan, -np.inf
        (found,) = run(task, text_with(task, wanted), [(sizes, inputs)])
        for name, values in truth(task, sizes, inputs).items():
            np.testing.assert_allclose(found[name], values, atol=1e-3)


@pytest.mark.device
@exhaustive
def test_a_max_pool_gives_its_gradient_to_the_first_of_a_tie():
    task = backward_of(conv_task("max_pool", (3, 3), stride=2, padding=1))
    inputs = draw(task, sizes := task.shapes["main"])
    inputs["x"] = np.round(inputs["x"])
    inputs["x"][0, 0], inputs["x"][0, 1, 2:4, 2:4] = -np.inf, np.nan
    (found,) = run(task, text_with(task), [(sizes, inputs)])
    np.testing.assert_allclose(found["dx"], truth(task, sizes, inputs)["dx"], atol=1e-5)


@pytest.mark.device
@exhaustive
def test_one_tf32_product_where_that_is_allowed():
    task = conv_task("conv", (3, 3)).model_copy(update={"allow": ("tf32",)})
    inputs = draw(task, sizes := task.shapes["main"])
    (found,) = run(task, text_with(task, gathered), [(sizes, inputs)])
    assert 1e-4 < np.abs(found["y"] - truth(task, sizes, inputs)["y"]).max() < 0.05


@pytest.mark.device
@exhaustive
def test_stages_of_just_48_kib_leave_room_for_the_rows():
    task = conv_task("conv", (3, 3))
    text = text_with(task, lambda x: implicit(x) and (x.tile, x.stages) == ((128, 64, 16), 4))
    assert "128, 64, 16, 4" in text
    assert_right(task, text, [task.shapes["main"]])


def random_task(seed):
    """Two or three windows in a row, with elementwise work between them, at sizes that leave each a result."""
    rng = random.Random(seed)
    rank, channels, last = rng.choice((1, 2, 2, 3)), rng.choice((1, 3, 8, 12)), rng.random() < 0.5
    sizes = [rng.randint(4, (50, 14, 7)[rank - 1]) for _ in range(rank)]

    def shape(first, second, rest):
        return ",".join(map(str, [first, *rest, second] if last else [first, second, *rest]))

    inputs, lines = [f"x[{shape('N', channels, sizes)}]"], ["h = np.moveaxis(x, -1, 1)" if last else "h = x"]
    for layer in range(rng.choice((2, 2, 3))):
        op, counts = rng.choice(("conv", "conv", "conv_transpose", "max_pool", "sum_pool")), [0]
        while min(counts) < 1 or np.prod(counts) > 600:
            taps, stride, dilation = (
                [rng.choice(each) for _ in sizes] for each in ((1, 2, 3, 4), (1, 2, 3), (1, 1, 2))
            )
            dilation = [1] * rank if op == "max_pool" else dilation  # so that no window holds only padding
            padding = [(rng.randint(0, n // 2), rng.randint(-(n > 1), n // 2)) for n in taps]
            window = window_of(rank + 2, taps, stride, padding, dilation)
            counts = [
                (a.covered if op == "conv_transpose" else a.windows)(n) for a, n in zip(window, sizes, strict=True)
            ]
        sizes, operand = counts, f"{taps}, {stride}, {padding}, {dilation}"
        if "conv" in op:
            groups = rng.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
            before, channels = channels, groups * rng.choice((1, 1, 2) if groups > 2 else (1, 5, 8, 20))
            filters = (before, channels // groups) if op == "conv_transpose" else (channels, before // groups)
            inputs.append(f"w{layer}[{shape(*filters, taps)}]")
            own = f"np.moveaxis(w{layer}, -1, 1)" if last else f"w{layer}"
            operand = f"{own}, {stride}, {padding}, {dilation}, {groups}"
        inputs.append(f"b{layer}[{channels}]")
        bias = f"b{layer}[:{', None' * rank}]"
        after = rng.choice((f"np.tanh(h + {bias})", f"h * {bias}", f"h + {bias} - h.mean(1, keepdims=True) / 2"))
        lines += [f"h = nn.{op}(h, {operand}) / 4", f"h = {after}"]
    lines.append("y = np.moveaxis(h, 1, -1)" if last else "y = h")
    dtype = "float32" if "max_pool" in "".join(lines) else rng.choice(("float32", "float16"))
    return make_task(" ".join(inputs), f"y[{shape('N', channels, sizes)}]", "\n".join(lines), dtype, {"main": {"N": 2}})


@pytest.mark.device
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=exhaustive) for seed in range(1, 12))])
def test_random_graphs_under_random_configs(seed):
    forward, rng = random_task(seed), random.Random(seed)

    def choose(configs, key):
        family = rng.choice(sorted({each.family for each in configs}))
        return rng.choice([each for each in configs if each.family == family])

    for task in (forward, backward_of(forward)):
        assert_right(task, text_with(task, choose=choose), [{"N": 2}, {"N": 3}], least_scale=1)


@pytest.mark.parametrize(
    ("arch", "last", "dtype", "groups"),
    [
        ("sm_80", True, "bfloat16", 1),
        pytest.param("sm_80", False, "float32", 1, marks=exhaustive),
        pytest.param("sm_80", True, "bfloat16", "C", marks=exhaustive),
        pytest.param("sm_75", False, "float16", 1, marks=exhaustive),
        pytest.param("sm_90a", False, "float32", "C", marks=exhaustive),
    ],
)
def test_both_gradients_compile_without_spills(arch, last, dtype, groups, tmp_path):
    task = backward_of(conv_task("conv", (3, 3), last, dtype, groups, **STRIDED))
    task = task.model_copy(update={"shapes": {"main": {"N": 64, "C": 128, "K": 128, "H": 56, "W": 56}}})
    planner = Planner(task, emulated(arch))
    main = Source.of(planner.render(planner.first())).write(tmp_path)
    options = ["-std=c++17", "-O3", gencode(arch), "-Xptxas=--warn-on-spills", "-cubin", "-o", tmp_path / "out"]
    done = subprocess.run(
        [find_nvcc().path, *options, "-I", tmp_path, main], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
