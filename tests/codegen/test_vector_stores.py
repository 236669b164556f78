"""Float32 vectors leave in wide stores that fill sectors. Anything else slows a memory-bound kernel."""

import random
import re

import pytest

from codegen.choices import assert_all_right, options
from codegen.test_workspace import ptx_of
from ir.references import make_task
from kforge.codegen import Planner
from kforge.codegen.tuning import replaced
from kforge_toolchain.device import emulated
from kforge_toolchain.pools.local import local_device


@pytest.mark.parametrize("reference", ["y = np.maximum(x, 0)", "y = x * x[:, :1]"])
def test_an_aligned_float32_vector_leaves_in_two_stores(reference, tmp_path):
    planner = Planner(make_task("x[B,H]", "y[B,H]", reference), emulated())
    stores = re.findall(r"\bst\.global(\.v4)?\.[bfu]32", ptx_of(planner.render(planner.first()), tmp_path))
    assert (stores.count(".v4"), stores.count("")) == (2, 8)  # the eight are those of a ragged row


@pytest.mark.device
@pytest.mark.exhaustive
def test_spread_vectors_of_each_type_at_any_length(tmp_path):
    reference = """
        y = x * h + n + m + np.arange(H) * z.T + r[:, None]
        half, count, wide = y / 2, n + 1, n * 3 + m
        """
    shapes = {f"of_{length}": {"B": 3, "H": length} for length in (1, 8, 13, 24, 256, 257, 328, 1001)}
    inputs = "x[B,H] h[B,H]:bfloat16 n[B,H]:int32 m[B,H]:int8 z[H,B] r[B]"
    task = make_task(inputs, "y[B,H] half[B,H]:float16 count[B,H]:int32 wide[B,H]:int64", reference, shapes=shapes)
    planner = Planner(task, device := local_device())
    assert ".spread(" in planner.render(planner.first())
    assert_all_right(planner, [planner.first().other], device, tmp_path)


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [8, 40, 64, 203, 776, 1024, 1501])
def test_lanes_swap_halves_only_where_the_whole_warp_stores(length, tmp_path):
    reference = "y = x - x.mean(1, keepdims=True)"
    task = make_task("x[B,H]", "y[B,H]", reference, shapes={"main": {"B": 301, "H": length}})
    planner = Planner(task, device := local_device())
    schedule = planner.first().shapes["main"]
    (step,) = schedule.steps
    steps = [each for each in options(planner, step, task.shapes["main"]) if each.config.columns]
    chosen = [replaced(schedule, step, each) for each in random.Random(length).sample(steps, 4)]
    assert_all_right(planner, chosen, device, tmp_path)
