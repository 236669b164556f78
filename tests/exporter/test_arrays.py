"""An export's test evaluates a NumPy reference with PyTorch where CuPy is missing."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kforge.exporter import package
from kforge.exporter.package.arrays import TorchArrays

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")


@pytest.mark.parametrize(
    "expression",
    [
        "np.pad(x, [(1, 0), (2, 3)], constant_values=-np.inf)",
        "np.pad(x, 1)",
        *(f"np.pad(x, [(0, 0), (2, 1)], {mode!r})" for mode in ("reflect", "edge", "wrap")),
        "np.lib.stride_tricks.sliding_window_view(x, 3, axis=-1)[:, ::2]",
        "np.lib.stride_tricks.sliding_window_view(x, (2, 3))",
    ],
)
def test_padding_and_windows_are_numpy_s(expression):
    arrays, x = TorchArrays(), np.arange(24.0).reshape(4, 6)
    found = arrays.execute(f"y = {expression}", "numpy", {}, {"x": torch.tensor(x)})["y"]
    np.testing.assert_array_equal(arrays.wide(found, "float64"), eval(expression))


ROUNDED = "y = (x + np.random.standard_normal((2,)) * 1e-9).astype('bfloat16').astype(np.float64)"


def test_pytorch_draws_and_rounds_as_the_tasks_of_autocast_do():
    arrays = TorchArrays()
    found = arrays.execute(ROUNDED, "numpy", {}, {"x": torch.tensor([1.001, 3.01], dtype=torch.float64)})["y"]
    assert arrays.wide(found, "float64").tolist() == [1, 3.015625]


def test_numpy_rounds_to_bfloat16_in_a_process_that_has_only_the_export(tmp_path):
    (tmp_path / "alone").mkdir()
    for name in ("arrays.py", "sizes.py"):
        (tmp_path / "alone" / name).write_text(Path(package.__file__).with_name(name).read_text())
    (tmp_path / "alone/windows.py").write_text("Windows = id")
    (tmp_path / "alone/dims.py").write_text("FormulaError = evaluate = names_in = None")
    code = f"print(NumPyArrays().execute({ROUNDED!r}, 'numpy', {{}}, {{'x': np.array([1.001, 3.01])}})['y'].tolist())"
    command = [sys.executable, "-c", f"from alone.arrays import *; {code}"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout == "[1.0, 3.015625]\n"
