"""Convolutions, their gradients and pools, by each kind of kernel that takes them."""

import pytest

from codegen.emulate import DEVICE, assert_right
from ir.evaluate import backward_of
from ir.references import make_task
from kforge.codegen import Planner
from kforge.compiler.kernels.conv.config import DirectConfig, ImplicitConfig, WindowConfig
from kforge.compiler.schedule.plan import Plan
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
        configs = [x for x in ranking.kernel.configs(sizes) if isinstance(x, WindowConfig) and wanted(x)]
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
