"""The parts of a check that serve large tensors and floors, tried at small sizes."""

import random
import types

import numpy as np
import pytest

from kforge_toolchain.backends.base import Watch
from kforge_toolchain.backends.cpu.backend import CpuBackend
from kforge_toolchain.check import shapes
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.cost import reference_cost
from kforge_toolchain.check.harness import Harness
from kforge_toolchain.check.settings import choose_setting
from kforge_toolchain.check.tiling import find_tiling
from kforge_toolchain.device import Rates, emulated
from kforge_toolchain.floor import floor_of, weigh
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data
from support import ROOT, examine, pointwise, write_task

MLP = load_task(ROOT / "tasks/mlp_backward.yaml")


@pytest.mark.parametrize(
    ("reference", "outputs", "averaged"),
    [
        ("y = x / abs(x).sum(axis=1, keepdims=True)", "{y: [R, C]}", set()),
        ("y = x.sum(axis=0)", "{y: [C]}", set()),
        ("y = x.mean()\nz = x / R", "{y: [], z: [R, C]}", {"y", "z"}),
        ("y = x.max()", "{y: []}", None),
        ("y = x - x.mean(axis=0)", "{y: [R, C]}", set()),
        ("y = x - x.max(axis=0)", "{y: [R, C]}", None),
        ("y = x * (np.arange(R) < 1000)[:, None]", "{y: [R, C]}", None),
        ("y = np.triu(x, -1000)", "{y: [R, C]}", None),
        ("y = x + np.arange(R)[:, None]", "{y: [R, C]}", None),
        ("y = x @ x.T", "{y: [R, R]}", None),
    ],
)
def test_rows_repeat_only_where_the_reference_treats_them_apart(tmp_path, reference, outputs, averaged):
    task = load_task(write_task(tmp_path, reference, outputs=outputs)).task
    tiling = find_tiling(task, tmp_path, task.shapes["main"], "R", 10000)
    assert (tiling and tiling.split.averaged) == averaged


def run_tiled(task, source, sizes, dimension):
    backend = CpuBackend(emulated())
    setting = Setting(task, ROOT, sizes, np, find_tiling(task, ROOT, sizes, dimension, 300))
    assert 1 < setting.tiling.period < sizes[dimension] / 3
    harness, case = Harness(backend, Watch(), setting, [backend.load(task, source, Watch())]), Case(setting, Data(0))
    harness.prepare(case.inputs, 0xFF)
    harness.graphs[0].run(0)
    harness.check_memory(case)
    return harness.check_outputs(case, 0xFF)[0]


@pytest.mark.parametrize("dimension", "BIHO")
def test_a_right_kernel_passes_on_repeated_data(dimension):
    sizes = {"B": 20, "I": 20, "H": 20, "O": 20, dimension: 208}
    assert len(run_tiled(MLP.task, Source.read(MLP.baseline), sizes, dimension)) == 5


@pytest.mark.parametrize("row", [100, 207])
def test_one_wrong_element_in_a_later_repeat_is_found(tmp_path, row):
    task = load_task(write_task(tmp_path, "y = 2 * x")).task
    with pytest.raises(Rejected, match=r"1 of 300 elements.*counting R from"):
        run_tiled(task, Source(text=pointwise(f"y[i] = 2 * x[i] + (i == {row} * C);")), {"R": 208, "C": 20}, "R")


def test_the_audits_shapes_pass_the_limits_of_grids_and_ints():
    rng, task = random.Random(0), MLP.task
    assert {max(shape, key=shape.get) for shape in shapes.tall_shapes(task, rng, 65535)} == set("BIHO")
    assert all(max(t.count(shape) for t in task.tensors) > 2**31 for _, shape in shapes.huge_shapes(task, rng))
    assert shapes.small_shapes(task, random.Random(1), 1 << 20) != shapes.small_shapes(task, random.Random(2), 1 << 20)


def test_the_floor_counts_products_and_compulsory_bytes():
    work = weigh(Setting(MLP.task, ROOT, {"B": 64, "I": 32, "H": 16, "O": 8}))
    assert work.flops == 4 * 64 * 16 * (32 + 8)
    assert work.bytes == 2 * (2 * 64 * 32 + 64 * 16 + 2 * 16 * 32 + 2 * 8 * 16 + 64 * 8 + 16 + 8)
    rates = Rates(bytes_per_s=1e6, tensor_flops_per_s=1e12, float32_flops_per_s=1, empty_launch_us=3)
    assert (floor_of(MLP.task, work, rates).us, floor_of(MLP.task, work, rates).bound) == (work.bytes, "memory")


def test_a_table_that_is_only_looked_up_is_no_part_of_the_floor(tmp_path):
    inputs = "{table: [V, C], at: {shape: [R], dtype: int32, range: [0, V]}}"
    task = load_task(write_task(tmp_path, "y = table[at]", inputs, shape="{R: 4, C: 8, V: 1000}")).task
    assert weigh(Setting(task, tmp_path, task.shapes["main"])).bytes == 4 * (4 * 8 + 4)


@pytest.mark.device
@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("tasks/*.yaml")))
def test_the_shipped_baselines_are_correct(name):
    report = examine(ROOT / f"tasks/{name}.yaml", Source.read(ROOT / f"baselines/{name}.cu"), "audit", nvcc=False)
    assert report.verdict == "correct", report.reason
    assert report.checked.repeats


def test_a_task_may_state_its_flops(tmp_path):
    task = load_task(write_task(tmp_path, "y = x @ x.T @ x", shape="{R: 4, C: 8}", flops="3 * R * C")).task
    assert weigh(Setting(task, tmp_path, task.shapes["main"])).flops == 96


def test_a_references_cost_is_foretold(tmp_path):
    sizes = {"R": 70000, "C": 3}
    square = load_task(write_task(tmp_path, "y = np.exp(x @ x.T) @ x")).task
    assert reference_cost(square, tmp_path, sizes).elements == pytest.approx(70000**2)
    looping = load_task(write_task(tmp_path, "y = x.copy()\nfor r in range(R):\n  y[r] = y[r] * 2 + 1")).task
    assert reference_cost(looping, tmp_path, sizes).operations == pytest.approx(2 * 70000, rel=0.01)


def test_a_reference_with_large_intermediates_is_worked_out_in_parts(tmp_path):
    fields = {"inputs": "{x: [H, S, D]}", "outputs": "{y: [H, S, D]}", "shape": "{H: 256, S: 4096, D: 64}"}
    task = load_task(write_task(tmp_path, "y = np.tanh(x @ x.swapaxes(1, 2)) @ x", **fields)).task
    card = types.SimpleNamespace(xp=object(), free_bytes=lambda: 24 << 30)
    tiling = choose_setting(card, task, tmp_path, task.shapes["main"]).tiling
    assert tiling.dimension == "H"
    assert 3 <= tiling.period < 24


def test_the_cost_of_tensors_that_share_a_line_of_the_reference_is_each_one_s_own():
    loaded = load_task(ROOT / "tasks/mlp_backward.yaml")
    reference = "def same(t):\n    return t * 1\nx, w2 = same(x), same(w2)\n" + loaded.task.reference
    for task in (loaded.task, loaded.task.model_copy(update={"reference": reference})):
        assert reference_cost(task, loaded.folder, task.shapes["wide"]).elements == pytest.approx(8192 * 4096)


def test_a_windows_offset_is_not_taken_for_a_power(tmp_path):
    fields = {
        "inputs": "{x: [R, C]}",
        "outputs": "{y: []}",
        "shape": "{R: 4096, C: 4096}",
        "constraints": "[R > 6, C > 6]",
    }
    task = load_task(write_task(tmp_path, "y = (x[6:, 6:] * x[:-6, :-6]).sum()", **fields)).task
    assert reference_cost(task, tmp_path, task.shapes["main"]).elements == pytest.approx(4096**2)
