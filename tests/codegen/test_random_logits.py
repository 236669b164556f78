"""Random graphs that reach the kernels for chunks of logits, and those for statistics in an epilogue."""

import pytest
from hypothesis import given, seed

from codegen import graphs
from codegen.emulate import DEVICE, assert_right
from codegen.losses import small_chunks
from codegen.test_statistics import fused
from kforge.codegen import Planner

SIZES = {"M": 37, "N": 139, "K": 16}
SHAPES = [SIZES, SIZES | {"M": 1}, {"M": 131, "N": 7, "K": 3}, {"M": 50, "N": 264, "K": 40}]
NUMBERS = [0, *(pytest.param(number, marks=pytest.mark.exhaustive) for number in range(1, 7))]


def third_example(number, has_softmax):
    """Hypothesis begins with its simplest."""
    tasks = []
    seed(number)(
        graphs.examples(3)(given(graphs.logit_tasks({"main": SIZES}, has_softmax))(lambda task: tasks.append(task)))
    )()
    return tasks[-1]


@pytest.mark.parametrize("number", NUMBERS)
@small_chunks()
def test_chunks(number):
    planner = Planner(task := third_example(number, has_softmax=True), DEVICE)
    text = planner.render(planner.first())
    assert "kforge::ChunkReduction" in text
    assert_right(task, text, SHAPES, least_scale=0.1)


@pytest.mark.parametrize("number", NUMBERS)
def test_statistics(number):
    planner = Planner(task := third_example(number, has_softmax=False), DEVICE)
    schedules = fused(planner)
    text = planner.render(planner.plan({"main": schedules[number % len(schedules)]}))
    assert "kforge::WithStatistics" in text
    assert_right(task, text, SHAPES[:2], least_scale=0.1)
