"""Integers and scalars that no check has tried are never taken silently."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest

from exports import run_of
from kforge.exporter.package.choice import for_gpu
from kforge.exporter.ranges import derived_ranges, ranges
from kforge.workflows.export import export
from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.task import load_task
from support import write_task

LENGTHS = "{x: [R, C], n: {shape: [R], dtype: int32, range: [0, C + 1], ignore_index: -7}}"
MASKED = "y = a * b * x * (np.arange(C) < n[:, None])"
SCALARS = "{a: 2, b: {value: 0.1, fixed: true}}"


def exported(host, folder, name, **run):
    path = write_task(folder, MASKED, LENGTHS, scalars=SCALARS)
    result = export(run_of(folder / "run", path, "", **run), out=folder / "out", name=name)
    return host.load(folder / "out", name, {name: load_task(path).task}).run, result


def test_an_integer_out_of_range_makes_the_results_nan_and_a_fixed_scalar_is_held(host, tmp_path):
    torch = pytest.importorskip("torch")
    (run, _), x = exported(host, tmp_path, "lengths", author="builtin"), torch.ones(5000, 4)
    for length, is_valid in [(0, True), (4, True), (-7, True), (5, False), (-1, False), (-(2**31), False)]:
        n = torch.ones(5000, dtype=torch.int32)
        n[-1] = length
        assert run(x, n).isnan().float().mean() == (not is_valid)
    assert run(x[:1], n[:1], a=30, b=0.1)[0].tolist() == pytest.approx([3, 0, 0, 0])
    with pytest.raises(ValueError, match=r"b must be 0\.1, as its task fixes it"):
        run(x, n, b=0.2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_authors_kernel_is_not_launched_on_it_and_an_unvaried_scalar_is_held(host, tmp_path, capfd):
    torch = pytest.importorskip("torch")
    (run, result), x = exported(host, tmp_path, "by_hand", varied=False), torch.ones(2, 4)
    n = torch.tensor([1, 4], dtype=torch.int32)
    assert run(x, n, a=2.0).sum() == pytest.approx(1)
    with pytest.raises(ValueError, match=r"a must be 2\.0, the only value that its run checked"):
        run(x, n, a=3)
    assert any("never varied a," in note for note in result.notes)
    n[1] = 5
    if not (child := os.fork()):
        try:
            __import__("faulthandler").disable()
            run(x, n)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGABRT
    assert "n has a value out of range. It must be in [0, C + 1) or -7" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("drawn", "ends"),
    [
        ("range: [0, C], from: 'np.sort(ids)'", "[0, C)"),
        ("from: 'ids % C'", "[0, C)"),
        ("from: 'ids % (C + 1)'", "[0, C + 1)"),
        ("from: 'np.random.permutation(R)'", "[0, R)"),
        ("range: [0, 5], from: 'ids // 2'", "[0, 5)"),
        ("range: [0, 5], from: 'np.cumsum(ids)'", None),
        ("file: ids.npy", "[0, C)"),
    ],
)
def test_integers_from_an_expression_or_a_file_are_held_to_the_axis_that_they_index(tmp_path, drawn, ends):
    np.save(tmp_path / "ids.npy", np.arange(512) + 300)
    inputs = f"{{x: [R, C], ids: {{shape: [R], dtype: int32, {drawn}}}}}"
    task = load_task(write_task(tmp_path, "y = x + ids[:, None]", inputs)).task
    assert [str(each) for each in ranges(task, tmp_path, derived_ranges(task, tmp_path))] == [ends] * bool(ends)


@pytest.mark.parametrize("author", ["builtin", pytest.param("user", marks=pytest.mark.exhaustive)])
def test_nvcc_compiles_the_guard(tmp_path, author):
    path = write_task(tmp_path, MASKED, LENGTHS, scalars=SCALARS)
    export(run_of(tmp_path / "run", path, "", author=author), out=tmp_path / "out")
    flags = for_gpu(json.loads((tmp_path / "out/task/spec.json").read_text()), 90)["flags"]
    command = [find_nvcc().path, "-c", "task.cu", "-Werror=all-warnings", *flags]
    subprocess.run(command, cwd=tmp_path / "out", check=True)
