"""Scans, picks and losses of a module. Reading one holds its NumPy, and its derived gradient, against PyTorch."""

import numpy as np
import pytest

from ir.evaluate import assert_same_as_numpy
from kforge.codegen import Planner
from kforge_toolchain.check.observe import evaluate
from kforge_toolchain.device import emulated

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

SIGNS = "torch.where(z[:, 0] > 0, 1.0, -1.0)"
GROUPS = {
    "scans": "x.cumsum(1) + (x * y).cumprod(0) + z.cummax(1).values + y.cummin(0)[0] + x.logcumsumexp(-1)",
    "picks": "x.argmax(1) + y.argmin(-1, True)[:, 0] + z.max(1).indices + x.argmin() + z.cummax(1)[1][:, 2] + x.sum(1)",
    "errors": "F.l1_loss(x, y) + F.smooth_l1_loss(x, y, beta=0.5) + F.huber_loss(x, z, 'sum', 0.7)"
    " + F.kl_div(x, y.softmax(1), reduction='batchmean') + F.kl_div(x, y, reduction='sum', log_target=True)",
    "binary": "F.binary_cross_entropy(x.sigmoid(), (y > 0).float()) + F.soft_margin_loss(x, (y > 0) * 2.0 - 1)"
    " + F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=(z[0] > 0) + 1.0) + F.poisson_nll_loss(x, y)",
    "margins": f"F.hinge_embedding_loss(x[:, 1], {SIGNS}) + F.margin_ranking_loss(x[:, 0], y[:, 0], {SIGNS}, 0.3)"
    f" + F.triplet_margin_loss(x, y, z, swap=True) + F.cosine_embedding_loss(x, y, {SIGNS}, 0.1)",
    "distances": "F.cosine_similarity(x, y) + F.pairwise_distance(x, z, 1) + x.norm(dim=1) + torch.linalg.norm(y)",
    "classes": "F.cross_entropy(x, y.argmax(1), (z[0] > 0) + 1.0)"
    " + F.cross_entropy(x, y.softmax(1), (z[0] > 0) + 1.0, label_smoothing=0.1)",
    "shrinks": "F.hardshrink(x) + F.softshrink(y) + F.threshold(z, 0.1, 2.0) + x.lerp(y, z) + x.addcmul(y, z, value=2)"
    " + x.atan() + y.sinh() + (x > 2).any(1, True) + sum(torch.std_mean(z, 0, False))",
    "roundings": "x.round() + y.frac() + z % 2 + z.fmod(2) + x.sigmoid().logit() + torch.xlogy(x, y * y + 1)"
    " + F.rrelu(x) + F.alpha_dropout(y) + x.new_ones(1) + torch.special.expit(z) + (x > 0) * 5.0 // 2",
    "products": "x.norm(3, 1) + y.nansum(1) + (z > 0).count_nonzero(1) + torch.inner(x, y[0])"
    " + F.multi_margin_loss(x, y.argmax(1), 2) + torch.addmm(z[:, :6], x, y.T, beta=0.5, alpha=2)"
    " + F.bilinear(x, y, z[:, None] * z[:, :, None]) + (x > 0).float().norm(torch.inf)",
    "diagonals": "torch.diag(x[0]) + torch.tensordot(x, y, ([0], [0])) + (x.T @ z).diagonal() + y.trace()"
    " + x[0].dot(z[1])",
    "masks": "x.masked_fill(torch.ones(x.shape, dtype=torch.bool).triu(1), 0) + y * torch.full_like(y, 2, dtype=bool)"
    " + z.masked_fill(~torch.ones_like(z, dtype=torch.bool).tril() | torch.zeros(1, dtype=torch.bool), 1)",
}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_it_is_read_as_numpy_and_planned(read_function, group, backward):
    task, _ = read_function(GROUPS[group], "x=6,10", "y=6,10", "z=6,10", backward=backward)
    assert task.dialect == "numpy"
    assert Planner(task, emulated()).first()
    assert_same_as_numpy(task, task.shapes["main"])


def test_gradients_at_zeros_and_ties_are_autograds(read_function, tmp_path):
    from kforge.compiler.frontend.passes import split_pair

    expression = "x.cumprod(1) + x.cummax(1)[0] + F.l1_loss(x, x * x) + torch.xlogy(x, x * x + 2) + x.atan2(-x * x)"
    task, module = read_function(expression, "x=3,6", backward=True)
    values = [[2, 0, 3, 3, 1, 3], [0, 0, 1, 2, 2, 0], [1, 2, 2, 0, 0, 5]]
    x, dy = torch.tensor(values, dtype=torch.float64, requires_grad=True), torch.arange(18.0).double().reshape(3, 6)
    module(x).backward(dy)
    backward = split_pair(task, tmp_path).backward
    inputs = {each.name: (x.detach() if each.name == "x" else dy).numpy() for each in backward.inputs}
    np.testing.assert_allclose(evaluate(backward, task.shapes["main"], inputs, np)["dx"], x.grad.numpy())
