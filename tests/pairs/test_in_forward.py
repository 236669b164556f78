"""Gradients that the forward pass makes, and the memory of a step."""

from pathlib import Path

import numpy as np
import pytest

from codegen.losses import SIZES, VARIANTS, loss, pair_of, small_chunks, step_of
from exports import pair_run_of
from ir.evaluate import truth
from kforge.compiler.frontend.passes import choices, split_pair
from kforge.runs.group.pair import fixing_key
from kforge.workflows.inputs.pair_kernels import for_autograd, read_kernels
from kforge.workflows.optimize.saved_tensors import affordable, fastest, ranked
from kforge.workflows.optimize.step_memory import memory_of
from kforge_toolchain.device import emulated
from kforge_toolchain.errors import InputError
from kforge_toolchain.peers.step import Step
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data, draw_inputs
from support import quick_kforge, write_task

HOPPER = emulated().model_copy(update={"name": "H100"})
GPT2, LLAMA = {"B": 16, "T": 1024, "K": 768, "V": 50257}, {"B": 4, "T": 2048, "K": 2048, "V": 128256}
SQUARES = {"reference": "x *= 2\nx_gradient = x * x\ny = x_gradient.mean()", "outputs": "{y: []}"}


@pytest.mark.parametrize(("sizes", "most_mib", "mib"), [(GPT2, 3217 / 2, 588), (LLAMA, 2537 * 2 / 3, 1599)])
def test_it_is_the_first_choice_for_a_language_models_head_and_takes_least_memory(sizes, most_mib, mib):
    """The limits are shares of what torch.compile took on an H200."""
    pair = pair_of(loss(sizes=sizes))
    first, *others = (each.halves for each in ranked(choices(pair, Path()), HOPPER))
    assert first.saved == ("x_gradient", "w_gradient")
    peak = memory_of(first, HOPPER).peak
    assert round(peak / 2**20) == mib <= most_mib
    assert all(memory_of(each, HOPPER).peak > peak for each in others)


@pytest.mark.parametrize("task", [loss(dtype="float16", sizes=GPT2), loss(sizes=GPT2 | {"V": 1000})])
def test_it_is_not_weighed_in_float16_or_for_a_few_classes(task):
    assert not any(each.in_forward for each in choices(pair_of(task), Path()))


@small_chunks()
def test_the_whole_step_is_that_of_the_plain_split():
    pair = pair_of(task := loss(*VARIANTS))
    early, plain = (Step.of(pair, each).task for each in (step_of(task), split_pair(pair, Path())))
    inputs = draw_inputs(plain, Path(), SIZES, Data(0))
    expected = truth(plain, SIZES, inputs)
    for name, values in truth(early, SIZES, inputs).items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-9, atol=1e-14)


def test_a_task_asks_for_it_whatever_its_reference_does_with_names(tmp_path):
    pair = load_task(write_task(tmp_path, **SQUARES, backward="{in_forward: true}")).task
    (split,) = choices(pair, tmp_path)
    assert split.saved == ("x_gradient_2",)
    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_allclose(truth(split.forward, {"R": 2, "C": 3}, {"x": x})["x_gradient_2"], 8 * x / 6)
    path = write_task(tmp_path, **SQUARES)
    path.write_text(f"{path.read_text()}{fixing_key(split, pair)}\n")
    assert choices(load_task(path).task, tmp_path) == [split]


def test_a_run_that_chose_it_is_checked_against_a_task_that_left_it_open(tmp_path):
    asked = load_task(write_task(tmp_path, **SQUARES, backward="{in_forward: true}")).task
    split, loaded = split_pair(asked, tmp_path), load_task(write_task(tmp_path, **SQUARES, backward="true"))
    run = pair_run_of(tmp_path / "run", loaded.task, split, ("", ""), emulated())
    (kernels,) = read_kernels(loaded, [run])
    assert kernels.passes == split
    assert not for_autograd(asked, split).in_forward


@pytest.mark.parametrize("more", ["", ", in_forward: true"])
def test_the_lines_that_fix_a_choice_keep_the_constant_outputs(more, tmp_path):
    fields = {"reference": "y = (x * x).mean()\nm = x.mean(0)", "outputs": "{y: [], m: [C]}"}
    pair = load_task(write_task(tmp_path, **fields, backward=f"{{constant: [m]{more}}}")).task
    split, path = split_pair(pair, tmp_path), write_task(tmp_path, **fields)
    path.write_text(f"{path.read_text()}{fixing_key(split, pair)}\n")
    assert choices(load_task(path).task, tmp_path) == [split]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reference": "y = x * x", "outputs": "{y: [R, C]}"}, "a loss of shape"),
        ({"dtype": "float16"}, "underflow"),
        ({"backward": "{in_forward: true, inputs: [x]}"}, "remove it, or `inputs`"),
        ({"backward": "{max_mib: 0}"}, "must be above 0"),
    ],
)
def test_a_key_that_cannot_be_met_is_refused(fields, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_task(write_task(tmp_path, **SQUARES | {"backward": "{in_forward: true}"} | fields))


def test_a_tie_goes_to_the_lower_peak_and_a_limit_rules_out_the_faster():
    order = ranked(choices(pair_of(loss(sizes=GPT2)), Path()), HOPPER)
    peaks = [memory_of(each.halves, HOPPER).peak / 2**20 for each in order]
    high = peaks.index(max(peaks))

    def times(lean_us):
        return {at: {"forward": {"main": us}, "backward": {"main": 0}} for at, us in ((high, 100), (0, lean_us))}

    assert (fastest(order, times(101), HOPPER), fastest(order, times(110), HOPPER)) == (0, high)
    assert affordable([each.halves for each in order], peaks[0] + 1, HOPPER) == [order[0].halves]


def test_a_limit_that_no_choice_meets_names_the_least(tmp_path):
    done = quick_kforge("optimize", write_task(tmp_path, **SQUARES, backward="{max_mib: 1.5}"), cwd=tmp_path)
    assert done.returncode == 2
    assert "is 1.5, and the leanest step, which saves nothing, takes about 3 MiB" in " ".join(done.stderr.split())
    assert not (tmp_path / "runs").exists()
