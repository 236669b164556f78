"""At large shapes the reference and its bounds are worked out with CuPy."""

import numpy as np
import pytest

from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.check.noise import Reach, moved
from kforge_toolchain.task import load_task
from kforge_toolchain.task.draw import Data
from simulated import TASKS, eagerly, launch, misses
from support import write_task

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in ("recomputed_mask", "scalar_loss", "argmax", "attention")),
        *((name, "float32") for name in ("rmsnorm_backward", "product_and_average")),
        ("gelu", "float16"),
    ],
)
def test_a_wrong_output_misses_and_a_right_one_passes(tmp_path, name, dtype):
    import cupy

    reference, fields = TASKS[name]
    task = load_task(write_task(tmp_path, reference, dtype=dtype, **fields)).task
    case = Case(Setting(task, tmp_path, task.shapes["main"], cupy), Data(0), ranged=True)
    right = launch(case, eagerly(task))
    wrong = {key: (np.asarray(x, np.float32) * 1.5).astype(x.dtype) for key, x in right.items()}
    assert misses(case, wrong)
    assert not misses(case, right)
    assert name == "argmax" or all(0 < error < 0.2 for error in case.looseness.values())


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_values_move_as_they_do_on_the_host(dtype):
    import cupy

    rng = np.random.default_rng(0)
    value, squares, even = rng.standard_normal((50, 7)).astype(dtype), rng.random((50, 7)), rng.random((50, 7), "f")
    value[0, :3], squares[1, 0] = (0, np.inf, np.nan), np.nan
    for reach in (Reach(0.1), Reach(0.1 * (value > 0), 0.01, np.float64(0.3), squares, rng.random(7))):
        on_card = Reach(*(cupy.asarray(each) if np.ndim(each) else each for each in reach))
        with np.errstate(invalid="ignore"):
            expected = moved(value, value, reach, even, -4)
        found = moved(cupy.asarray(value), cupy.asarray(value), on_card, cupy.asarray(even), -4)
        np.testing.assert_allclose(found.get(), expected, rtol=1e-12)
    assert float(moved(0, cupy.asarray(dtype(2)), Reach(0.5), cupy.asarray(0.75), 1)) == 0.5
