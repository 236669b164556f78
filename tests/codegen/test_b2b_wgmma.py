"""Back-to-back GEMMs on wgmma: their consumers, and that each config is right. Without Hopper they are only built."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from codegen.choices import options
from codegen.test_b2b_gemm import CASES, chains, fused, task_of
from kforge.codegen import Move, Plan, Planner
from kforge.codegen.tuning import Trial
from kforge.compiler.kernels.b2b_gemm.wgmma_model import layout_of
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.outcomes import Swept
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from support import ROOT, hopper

HOPPER = emulated().model_copy(update={"name": "H100"})
BACKWARD, THREE_BACKWARD = CASES["backward"][:4], CASES["three_layers_backward"][:4]
FORWARD = (
    "x[B,I] w1[H,I] b1[H]:float32 w2[H,H] w3[O,H] b3[O] keep[B]",
    "g[B,H] y[B,O] gram[H,H] total[H] last[O,O]",
    """
        g = 1 / (1 + np.exp(-(x @ w1.T + b1)))
        h = np.tanh(g @ w2) * (b1 / b1)
        y = (h @ w3.T + b3) * keep[:, None] + np.arange(O) + np.arange(B)[:, None] / B
        gram, total = g.T @ g, h.sum(0)
        last = y.T @ y
        """,
    "bfloat16",
)
ROWS = {"B": 30001}

# The task, what each consumer does, and the slices.
LAYOUTS = {
    "backward": ((*BACKWARD, ROWS | {"I": 64, "H": 128, "O": 16}), "dh dw1 db1 dw2 | dx db2", 1),
    "backward_in_slices": ((*BACKWARD, ROWS | {"I": 520, "H": 256, "O": 10}), "dh dw1 db1 dw2 | dx db2", 9),
    "ragged_squares": ((*BACKWARD, ROWS | {"I": 24, "H": 150, "O": 20}), "dh dw1 db1 dw2 | dx db2", 1),
    "three_layers": ((*THREE_BACKWARD, ROWS | {"I": 40, "H": 52, "O": 6}), "dh dw2 dw3 db2 | dg dw1 db1 | dx", 1),
    "forward": ((*FORWARD, ROWS | {"I": 72, "H": 56, "O": 8}), "g | h total | y gram | last", 1),
    "gated": ((*CASES["gated_with_two_row_axes"][:4], {"B": 7001, "T": 3, "I": 24, "H": 96}), "a h | y", 1),
    "in_place": ((*CASES["in_place"][:4], ROWS | {"I": 64, "O": 16}), "new_x x w", 1),
}


def layout(task):
    planner = Planner(task, HOPPER)
    (step,) = (each for each in fused(planner).shapes["main"].steps if each.kind == "tile")
    return layout_of(planner.selector[step].kernel.chain, HOPPER)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_consumers_and_slices(name):
    arguments, expected, slices = LAYOUTS[name]
    found = layout(task_of(*arguments))
    links = [
        [each for loop in at for each in (*loop.links, *(t.link for t in loop.accumulators))] for at in found.consumers
    ]
    assert " | ".join(" ".join(link.region.name for link in consumer) for consumer in links) == expected
    assert found.slices == slices


def test_a_value_takes_the_place_of_one_that_only_its_own_warp_still_reads():
    found = layout(task_of(*LAYOUTS["backward"][0]))
    names = [[found.chain.program.buffers[each].name for each in place] for place in found.places]
    assert names == [["dy"], ["h", "dh"], ["x", "dx"]]


@pytest.mark.parametrize(
    ("outputs", "reference"),
    [("y[B,I] h[B,H]", "y = h @ w\nh = 2 * h"), ("y[B,I] gram[I,I]", "y, gram = h @ w + x, x.T @ x")],
    ids=["overwritten", "summed against itself"],
)
def test_no_slice_needs_another(outputs, reference):
    task = task_of("x[B,I] h[B,H] w[H,I]", outputs, reference, sizes=ROWS | {"I": 2048, "H": 128})
    assert not any(len(chain) == 2 for chain in chains(fused(Planner(task, HOPPER))))


def pipelines(task, device):
    """A planner, and a trial of each way to deal out the warpgroups."""
    planner = Planner(task, device)
    schedule = fused(planner).shapes["main"]
    own = next(step for step in schedule.steps if step.fuses)
    on_wgmma = [step for step in options(planner, own, task.shapes["main"]) if Move.WARPGROUP_MMA in step.config.moves]
    others = {step.config.warpgroups: step for step in on_wgmma}
    steps = [tuple(other if step is own else step for step in schedule.steps) for other in others.values()]
    return planner, Trial("main", tuple(schedule.model_copy(update={"steps": each}) for each in steps))


@pytest.mark.parametrize("name", ["backward_in_slices", "forward"])
def test_it_builds_with_no_spill_and_no_note_from_ptxas(name):
    task = task_of(*LAYOUTS[name][0])
    planner, trial = pipelines(task, HOPPER)
    built = build_library(task, Source.of(planner.render(Plan(shapes={}, other=trial.schedules[0]))), HOPPER).built
    assert [kernel.spill_bytes for kernel in built.kernels if kernel.matrix == "wgmma"] == [0]
    assert built.notes == ()


def random_network(seed):
    """The forward or backward pass of two or three layers, with weights either way round."""
    rng = random.Random(seed)
    widths = "CDEF"[: rng.choice([3, 4])]
    sizes = {name: rng.choice([8, 16, 24, 40, 64, 72, 104]) for name in widths} | {"B": rng.randrange(9000, 40000)}
    inputs, outputs, lines, backward = [f"v0[B,{widths[0]}]"], [], [], seed % 2
    for at, (old, new) in enumerate(itertools.pairwise(widths), 1):
        turned = rng.random() < 0.5
        inputs.append(f"w{at}[{new},{old}]" if turned else f"w{at}[{old},{new}]")
        product = f"(v{at - 1} @ w{at}{'.T' * turned})"
        if backward:
            inputs.append(f"h{at}[B,{new}]")
            outputs += [f"dw{at}[{old},{new}]" if turned else f"dw{at}[{new},{old}]", f"db{at}[{old}]"]
            lines.append(f"v{at} = {product} * " + rng.choice(["(h{} > 0)", "np.tanh(h{})"]).format(at))
            lines.append(f"dw{at} = v{at - 1}.T @ h{at}" if turned else f"dw{at} = h{at}.T @ v{at - 1}")
            lines.append(f"db{at} = v{at - 1}.sum(0)")
        else:
            inputs.append(f"b{at}[{new}]")
            lines.append(f"v{at} = " + rng.choice(["np.tanh({})", "np.maximum({}, 0)"]).format(f"{product} + b{at}"))
        if new == widths[-1] or rng.random() < 0.4:
            outputs.append(f"v{at}[B,{new}]")
    return " ".join(inputs), " ".join(outputs), "\n".join(lines), "bfloat16", sizes


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*LAYOUTS, *range(6)])
def test_each_config_meets_the_bound_and_the_sanitizers(name):
    hopper()
    task = task_of(*(LAYOUTS[name][0] if name in LAYOUTS else random_network(name)))
    with LocalPool(local_device(), ROOT) as pool, ThreadPoolExecutor() as threads:
        evaluator, (planner, trial) = Evaluator(pool, task), pipelines(task, pool.device)
        assert any(step.fuses and Move.WARPGROUP_MMA in step.config.moves for step in trial.schedules[-1].steps)
        swept = threads.submit(evaluator.sweep, Source.of(planner.render_trial(trial)), "main", len(trial.schedules))
        plan = Plan(shapes={"main": trial.schedules[-1]}, other=planner.first().other)
        report = evaluator.challenge(Source.of(planner.render(plan)))
    assert isinstance(swept.result(), Swept), swept.result()
    assert swept.result().dropped == {}
    assert report.verdict == "correct", report.reason
    assert report.checked.sanitized, report.checked.notes


@pytest.mark.gpu
def test_weights_stay_in_their_registers_from_tile_to_tile():
    """Without RegisterWeights' last use of them, the ptxas of CUDA 13.0 overwrites those of two groupings."""
    hopper()
    reference = """
        gate, up, dh = x @ wg.T, x @ wu.T, dy @ wd
        s = 1 / (1 + np.exp(-gate))
        dup, dgate = dh * gate * s, dh * up * s * (1 + gate * (1 - s))
        dx = dgate @ wg + dup @ wu
        dwg, dwu, dwd = dgate.T @ x, dup.T @ x, dy.T @ h
        """
    inputs, outputs = "x[B,I] wg[H,I] wu[H,I] wd[O,H] h[B,H] dy[B,O]", "dx[B,I] dwg[H,I] dwu[H,I] dwd[O,H]"
    task = task_of(inputs, outputs, reference, sizes={"B": 262144, "I": 64, "H": 128, "O": 64})
    with LocalPool(local_device(), ROOT) as pool:
        evaluator = Evaluator(pool, task)
        planner = Planner(task, evaluator.device)
        (trial,) = planner.groupings(planner.first(), fused(planner))
        swept = evaluator.sweep(Source.of(planner.render_trial(trial)), "main", len(trial.schedules))
    assert isinstance(swept, Swept), swept
    assert swept.dropped == {}
