"""In-place operators, also through views. Some change only values that no trial of `init` draws."""

import numpy as np
import pytest

from kforge_toolchain.check.observe import evaluate

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

from drop_ins.oracle import differences  # noqa: E402
from drop_ins.references import ByReference  # noqa: E402

slow = pytest.mark.exhaustive


def function_of(statements):
    *lines, result = statements.split("; ")
    return "\n    ".join(["def f(x):", "y = x * 2", *lines, f"return {result}\n"])


@pytest.mark.parametrize(
    "statements",
    [
        "y[:, :2].clamp_(max=1000); y",
        "z = y.t(); y.clamp_(max=1000); z + 1",
        "x[:, :2].clamp_(max=1000); x + y",
        "y.add_(1); y[:, 0] = 0; y.mul_(2); y[:, 1:3] -= 1; y",
        "z = torch.empty_like(x); z[:, ::2] = y[:, 1::2].relu(); z[:, 1::2] = x[:, ::2]; z.abs() + z.clamp(min=0)",
        pytest.param("y.view(-1).clamp_(max=1000); y", marks=slow),
        pytest.param("y.t().reshape(-1).clamp_(max=1000); y", marks=slow),
        pytest.param("y.unflatten(1, (2, -1)).permute(1, 2, 0).narrow(0, 1, 1).clamp_(max=1000); y", marks=slow),
        pytest.param("v, w = y[:, 1:], y.t(); v[:, 0].mul_(3); y[0].add_(1); v + 1, w * 1", marks=slow),
        pytest.param("z = y.clone(); y[:, 0] = 0; z, y", marks=slow),
        pytest.param("y[x > 1000] = 0; y[x[:, 0] < 0] = -1; y", marks=slow),
        pytest.param("y[:, [0, 2, 2]] * torch.tensor([1.0, 2, 3])", marks=slow),
    ],
)
def test_every_view_sees_a_write(statements, read_function, tmp_path):
    task, module = read_function("f(x)", "x=4x6", backward=True, beside=function_of(statements))
    assert task.dialect == "numpy"
    x = 3000 * torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    assert differences(module, ByReference(task, tmp_path, module), [x], layouts=False) == []


def test_a_write_through_another_view_stays_in_pytorch(read_function):
    task, _ = read_function("f(x)", "x=4x4", beside=function_of("y.diagonal().clamp_(max=1000); y"))
    assert task.dialect == "pytorch" and "through `diagonal`" in task.description


@pytest.mark.parametrize("alias", ["y.data", "y.float()", "y.chunk(2, -1)[1]", "F.dropout(y, 0.1, False)"])
def test_a_write_to_an_alias_counts(alias, read_function):
    task, module = read_function("f(x)", "x=4x6", beside=function_of(f"{alias}.clamp_(max=1000); y + x.data"))
    x = 3000 * torch.randn(4, 6)
    found = evaluate(task, task.shapes["main"], {"x": x.double().numpy()}, np)["y"]
    np.testing.assert_allclose(found, module(x), atol=1e-2)
