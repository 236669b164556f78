import math
from types import SimpleNamespace

import numpy as np
import pytest

from kforge_toolchain.task import review_task
from kforge_toolchain.task.reference import erf, run_reference, scope


def text(reference, outputs="y: [N]"):
    return f"""
        dtype: float32
        shapes: {{main: {{N: 64}}}}
        inputs: {{x: [N], w: [N]}}
        scalars: {{limit: 0.999}}
        outputs: {{{outputs}}}
        reference: "{reference}"
    """


def test_imports_work_and_numpy_is_the_stand_in(load):
    task = load(text("import math; import numpy as np; from numpy import exp; y = exp(np.abs(x)) * math.pi")).task
    stand_in = SimpleNamespace(abs=lambda x: x + 1, exp=lambda x: x * 10)
    assert run_reference(task, scope(task, {"N": 1}, {"x": 2}, np=stand_in)) == {"y": 30 * math.pi}


def test_scalars_are_what_the_kernel_is_passed(load):
    assert scope(load(text("y = x")).task, {"N": 1}, {})["limit"] == 0.9990000128746033


def test_erf():
    values = np.array([[0.0, 1.0], [-2.0, np.inf]]).T
    assert erf(values).tolist() == [[0, math.erf(-2)], [math.erf(1), 1]]
    assert erf(0.5) == math.erf(0.5)


@pytest.mark.parametrize(
    ("reference", "outputs", "warnings"),
    [
        ("y = np.minimum(x * w, 500 * limit)", "y: [N]", []),
        ("y = np.argmax(x + limit * w)", "y: {shape: [], dtype: int32}", []),
        ("x -= limit * w", "x: [N]", []),
        ("y = x * limit + 0 * w", "y: [N]", ["the reference ignores the input 'w'"]),
        ("y = x * w", "y: [N]", ["the reference ignores the scalar 'limit'"]),
        ("y = x * w * limit; z = np.ones(N)", "y: [N], z: [N]", ["the output 'z' is constant"]),
        ("y = x - limit * w", "x: [N], y: [N]", ["the reference leaves the in-place output 'x' as it was"]),
        ("y = np.log(x * w * limit)", "y: [N]", ["the reference gives NaN in the output 'y'"]),
    ],
)
def test_review(load, reference, outputs, warnings):
    found = review_task(load(text(reference, outputs)))
    assert len(found) == len(warnings)
    assert all(map(str.startswith, found, warnings))
