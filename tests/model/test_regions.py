"""Finding regions, and swapping them. Each region's own function stands in for its kernels."""

import contextlib
import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kforge.codegen import Planner
from kforge.compiler.frontend.passes import choices
from kforge.pytorch import attention, graphs, hold, reading, survey
from kforge.pytorch.steps import Feed, obstacle_in
from kforge_toolchain.device import emulated
from kforge_toolchain.task import load_task
from model.models import LanguageModel, Vision, tokens


class Together(torch.autograd.Function):
    """Like a kernel, it gives zeros for a result that no gradient has come to."""

    forward = staticmethod(lambda _, *results: tuple(each if each is None else each.clone() for each in results))
    backward = staticmethod(lambda _, *gradients: gradients)


def stand_in(outline):
    """As strict as a kernel: dense tensors of its own types, and no autocast."""
    function = outline.function()

    def op(*inputs):
        assert [each.dtype for each in inputs] == [each.dtype for each in outline.inputs]
        assert all(each.is_contiguous() for each in inputs)
        with torch.autocast("cpu", enabled=False), getattr(inputs[0], "fake_mode", contextlib.nullcontext()):
            return Together.apply(*(each.contiguous() for each in function(*inputs)), None)

    return SimpleNamespace(op=op, places=range(len(outline.inputs)), count=len(outline.outputs) + 1)


def with_swaps(model, **options):
    """The model with every region swapped, and a list that gets each graph's regions."""
    found = []

    def backend(module, inputs):
        module = graphs.tidied(module)
        found.append(regions := survey.regions_in(module))
        twin, sites = survey.on_copy(module, regions, regions)
        for region, own in sites.items():
            for site in own:
                graphs.swap(site, region.outline, stand_in(region.outline))
        return graphs.finished(twin)

    torch.compiler.reset()
    return torch.compile(model, backend=backend, **options), found


def step(model, inputs, autocast):
    torch.manual_seed(1)
    inputs = [each.detach().clone().requires_grad_(each.is_floating_point()) for each in inputs]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        results = torch.utils._pytree.tree_leaves(model(*(each.clone() for each in inputs)))
    leaves = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    loss = sum(each.float().sin().sum() for each in results)
    return results, torch.autograd.grad(loss, leaves, allow_unused=True)


def assert_same(fast, plain, inputs, autocast=False):
    (results, gradients), (wanted, wanted_gradients) = (step(each, inputs, autocast) for each in (fast, plain))
    torch.testing.assert_close(results, wanted, rtol=0, atol=1e-6)
    assert [each.stride() for each in results] == [each.stride() for each in wanted]
    torch.testing.assert_close(gradients, wanted_gradients, **({"rtol": 0.02, "atol": 0.02} if autocast else {}))


def counts(regions):
    return [(each.outline.name, len(each.sites)) for each in regions]


def test_like_blocks_are_one_region_at_any_batch_and_length():
    torch.manual_seed(0)
    model = LanguageModel()
    fast, found = with_swaps(model)
    for sizes in ((4, 12), (3, 7), (5, 9)):
        assert_same(fast, model, tokens(*sizes), autocast=True)
    fixed, varying = found
    first, blocks = [("norm_linear_cat", 1)], [("linear", 3), ("norm_linear2_gelu", 3), ("norm_linear_cat", 2)]
    assert counts(fixed) == [*first, *blocks, ("norm_linear_loss", 1)]
    assert [each.outline.key for each in fixed] == [each.outline.key for each in varying]
    assert [each.result(None).layer for each in fixed[1:3]] == ["blocks.0.o", "blocks.0.up"]


@pytest.mark.parametrize("options", [{"dropout": 0.2}, {"checkpoints": True}], ids=["dropout", "checkpoints"])
def test_regions_are_found_between_dropouts_and_within_checkpoints(options):
    model = LanguageModel(**options)
    fast, found = with_swaps(model, fullgraph=True)
    assert_same(fast, model, tokens())
    assert ("norm_linear2_gelu", 3) in counts(found[0])


class Cases(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.frozen = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
        self._forward = forward

    def forward(self, x):
        return self._forward(self, x)


def in_place(m, x):
    h = m.a(x)
    h += x
    return m.b(F.relu(h, inplace=True)).tanh_()


def overwritten_input(m, x):
    h = m.a(x.tanh() + x)
    x.mul_(2)
    return m.b(h + x)


def overwritten_view(m, x):
    h = m.a(x)
    row = h[0]
    h.add_(1)
    return m.b(h) + row


def modes(m, x):
    h = m.a(x)
    with torch.no_grad():
        gate = m.frozen(h).softmax(-1)
    with torch.autocast("cpu", enabled=False):
        return m.b(h.float()) * gate


def views_leave(m, x):
    h = m.a(x).sigmoid()
    first, second = h.chunk(2, -1)
    return first, m.b(h).transpose(0, 1), second.unsqueeze(0)


def probed(m, x):
    h = m.frozen(x).tanh()
    result, probe = m.a(h), m.b(h)
    return result * (probe > 0)


def linear(x, weight):
    """It has the name of PyTorch's function, and nothing else."""
    return x.logcumsumexp(-1) * weight[0]


torch.compiler.allow_in_graph(linear)

CASES = {
    "in place": (in_place, ["linear2_relu_tanh"]),
    "an input is overwritten": (overwritten_input, ["tanh_linear", "linear"]),
    "a tensor with a view is overwritten": (overwritten_view, ["linear", "linear"]),
    "gradients and autocast are switched": (modes, ["linear", "linear_softmax", "linear"]),
    "views leave": (views_leave, ["linear2_sigmoid"]),
    "transposed": (lambda m, x: (x.transpose(0, 1) @ m.a.weight.T).transpose(0, 2).softmax(0).mT, ["linear_softmax"]),
    "an adapter": (lambda m, x: m.frozen(x) + 2 * m.b(m.a(x)), ["linear3"]),
    "attention by hand": (lambda m, x: (m.a(x) @ x.mT).softmax(-1) @ x, ["linear", "attention"]),
    "scores leave": (lambda m, x: (lambda w: (w @ x, w))((m.a(x) @ x.mT).softmax(-1)), ["linear", "softmax"]),
    "attention with a mask": (
        lambda m, x: m.b(F.scaled_dot_product_attention(m.a(x), x, x.sin(), x[..., :5] > -1)),
        ["linear", "attention", "linear"],
    ),
    "a mask leaves": (lambda m, x: (lambda h: (m.b(h), (h > 0) * x))(m.a(x)), ["linear2"]),
    "== as a method": (lambda m, x: m.b(m.a(x) * x.sign().__eq__(1)), ["linear2"]),
    "a weight gets no gradient": (probed, ["linear2_tanh", "linear"]),
    "another function": (lambda m, x: m.b(linear(x, m.a.weight)), ["linear"]),
    "elementwise alone": (lambda m, x: x.sin() * m.a.bias, []),
}


@pytest.mark.parametrize("name", CASES)
def test_a_swap_changes_no_value_layout_or_gradient(name):
    torch.manual_seed(0)
    model = Cases(CASES[name][0])
    fast, found = with_swaps(copy.deepcopy(model), fullgraph=True)
    assert_same(fast, model, [torch.randn(3, 5, 8)], autocast=True)
    assert sorted(each.outline.name for each in found[0] for _ in each.sites) == sorted(CASES[name][1])


def test_a_region_that_overwrites_its_input_is_recorded_with_the_values_that_it_was_given():
    def residual(m, x):
        h, shortcut = m.a(x), m.b(x.sin())
        torch.rand(1)  # it ends both regions, as a batch norm's counter does
        h += shortcut.softmax(-1)
        return h

    def backend(module, inputs):
        regions.extend(survey.regions_in(module := graphs.tidied(module)))
        survey.record(module, regions, regions, Feed(inputs), "cpu")
        return module

    model, x, regions = Cases(residual), torch.randn(3, 8), []
    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True)(x)
    assert (regions[-1].outline.name, regions[-1].reason) == ("softmax", None)
    torch.testing.assert_close(regions[-1].calls[0].inputs, [model.b(x.sin()), model.a(x)])


def test_a_new_tensor_of_a_regions_size_stays_outside():
    model = Cases(lambda m, x: (lambda h: h + torch.ones(h.shape))(m.a(x).flatten(0, 1)))
    fast, found = with_swaps(model, dynamic=True)
    with torch.no_grad():
        torch.testing.assert_close(fast(x := torch.randn(3, 5, 8)), model(x))
    assert counts(found[0]) == [("linear", 1)]


@pytest.mark.parametrize("wrong", [lambda y: y.nan_to_num(), lambda y: y.where(y.isinf(), 2 * y)])
def test_an_overflow_excuses_no_other_result(wrong):
    fast, found = with_swaps(Cases(lambda m, x: m.a(x).exp()))
    fast(torch.randn(4, 8))
    outline = found[0][0].outline
    feed = Feed([torch.full((4, 8), 1.0), torch.eye(8), torch.tensor([100.0, *range(7)])])
    assert hold.fault_of(outline, outline.function(), feed) is None
    assert "`y0` has a relative error" in hold.fault_of(outline, lambda *x: [wrong(*outline.function()(*x))], feed)


def test_a_loss_is_held_under_a_loss_scale():
    class Late(torch.autograd.Function):
        """It rounds the gradient to float16 before it scales it."""

        @staticmethod
        def forward(ctx, x):
            ctx.gradient = (x.float() * 2e-4 / x.numel()).half()
            return function(x)[0]

        backward = staticmethod(lambda ctx, scale: (ctx.gradient.float() * scale).half())

    fast, found = with_swaps(lambda x: 1e-4 * x.float().square().mean())
    fast(x := torch.randn(64, 64, dtype=torch.float16, requires_grad=True))
    function = (outline := found[0][0].outline).function()
    assert hold.fault_of(outline, function, Feed([x])) is None
    assert "gradient of `x0`" in hold.fault_of(outline, lambda x: [Late.apply(x)], Feed([x]))


def in_this_process(command, *_):
    reading.write_task(command[-1])
    return SimpleNamespace(limit=None, status=0)


def test_a_regions_task_has_the_models_types_and_leaves_batch_and_length_free(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "run_bounded", in_this_process)
    model = LanguageModel()
    model.norm.requires_grad_(False)
    fast, found = with_swaps(model)
    step(fast, tokens(), autocast=True)
    region = found[0][-1]
    loaded = load_task(reading.read(region.outline, survey.scales(region), tmp_path / "loss").task)
    task = loaded.task
    assert (task.dtype, task.dynamic) == ("bfloat16", ("B", "T"))
    types = {each.name: each.dtype for each in task.inputs}
    assert types == {
        "x0": "float32",
        "x1": "bfloat16",
        "w2": "float32",
        "w3": "float32",
        "w4": "float32",
        "x5": "int64",
    }
    assert task.backward.gradients == ("x0", "x1", "w4")
    assert task.inputs[2].ignore_index == -100
    assert choices(task, loaded.folder)


@pytest.mark.parametrize(
    "masked",
    [
        lambda h, ids: h.masked_fill(ids[..., None] == 1, 0).sum(1),
        lambda h, ids: (h * ids[..., None]).sum(1) / ids.sum(1, keepdim=True).clamp(min=1),
    ],
    ids=["compared", "a factor"],
)
def test_a_region_takes_no_integers_whose_range_a_later_batch_could_leave(masked):
    fast, found = with_swaps(plain := lambda x, ids: masked(x.softmax(-1), ids))
    inputs = torch.randn(3, 5, 8), torch.randint(3, (3, 5))
    torch.testing.assert_close(fast(*inputs), plain(*inputs))
    (region,) = found[0]
    assert "sum(1)" in region.outline.source
    assert {each.dtype for each in region.outline.inputs} <= {torch.float32, torch.bool}


def test_a_graph_with_a_hook_on_a_tensor_is_recorded():
    def hooked(m, x):
        (h := m.a(x).tanh()).register_hook(lambda gradient: 3 * gradient)
        return m.b(h)

    def backend(module, inputs):
        regions.extend(own := survey.regions_in(tidied := graphs.tidied(module)))
        survey.record(tidied, own, own, Feed(inputs), "cpu")
        return module

    regions = []
    torch.compiler.reset()
    torch.compile(Cases(hooked), backend=backend)(torch.randn(3, 8))
    assert [(len(each.calls), each.reason) for each in regions] == [(1, None)] * 2


def test_a_graph_with_a_collective_is_not_run_again():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(torch.ops._c10d_functional.all_reduce, (graph.placeholder("x"), "sum", "0")))
    assert obstacle_in(torch.fx.GraphModule({}, graph), [torch.ones(1)]) == "its graph has a collective"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels last"])
def test_each_convolution_stands_alone_and_a_batch_norm_keeps_its_statistics(layout):
    plain = copy.deepcopy(model := Vision().to(memory_format=layout))
    fast, found = with_swaps(model)
    x = torch.randn(3, 3, 8, 6).contiguous(memory_format=layout)
    for _ in range(2):
        torch.testing.assert_close(step(fast, [x], False), step(plain, [x], False), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert counts(found[0]) == [("conv", 1), ("norm_relu", 1), ("conv", 1), ("norm_linear2_gelu", 1)]
    assert [each.outline.convolution for each in found[0]] == ["dense", None, "grouped", None]
    assert found[0][0].outline.flops == 2 * (3 * 8 * 8 * 6) * 27


def by_hand(m, x):
    q, k, v = (each.unflatten(-1, (2, 4)).transpose(1, 2) for each in (m.a(x), m.b(x), m.frozen(x)))
    scores = (q @ k.transpose(-2, -1) / 2).masked_fill(torch.ones(5, 5).tril() == 0, -torch.inf)
    return (F.softmax(scores, -1) @ v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    "forward", [by_hand, pytest.param(CASES["attention with a mask"][0], marks=pytest.mark.exhaustive)]
)
def test_attentions_region_becomes_a_pair_with_its_kernels(forward, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "run_bounded", in_this_process)
    fast, found = with_swaps(Cases(forward), fullgraph=True)
    step(fast, [torch.randn(3, 5, 8)], autocast=True)
    (outline,) = (each.outline for each in found[0] if each.outline.name == "attention")
    task = reading.read(outline, [1.0] * len(outline.inputs), tmp_path / "region").task
    passes = choices(load_task(task).task, task.parent)[-1]
    for own, count in ((passes.forward, 1), (passes.backward, 2)):
        assert [step.kind for step in Planner(own, emulated()).first().other.steps].count("attention") == count


def permuted(h):
    return h.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)


def split(h):
    return [each.view(*each.shape[:2], 2, -1).transpose(1, 2) for each in h.split(16, dim=2)]


class Projected(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.qkv, self.cut = nn.Linear(8, 48), cut

    def forward(self, x):
        return F.scaled_dot_product_attention(*self.cut(self.qkv(x)), is_causal=True)


@pytest.mark.parametrize(
    ("cut", "length", "on_hopper", "inputs"),
    [
        (permuted, 70, True, [1]),
        pytest.param(permuted, 70, False, [], marks=pytest.mark.exhaustive),
        pytest.param(split, 70, True, [1], marks=pytest.mark.exhaustive),
        pytest.param(split, 9, True, [], marks=pytest.mark.exhaustive),
        pytest.param(lambda h: permuted(h)[..., :66, :], 70, True, [3], marks=pytest.mark.exhaustive),
    ],
)
def test_plain_attention_is_taken_on_hopper_with_its_whole_projection(cut, length, on_hopper, inputs, monkeypatch):
    monkeypatch.setattr(attention, "_is_hopper", lambda _: on_hopper)
    model = Projected(cut)
    fast, found = with_swaps(copy.deepcopy(model), fullgraph=True)
    assert_same(fast, model, [torch.randn(3, length, 8)], autocast=True)
    assert [len(each.outline.inputs) for each in found[0] if each.outline.name == "attention"] == inputs


@pytest.mark.exhaustive
@pytest.mark.parametrize("cut", [permuted, split])
def test_a_fused_projections_gradient_is_stored_in_place(cut, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "run_bounded", in_this_process)
    monkeypatch.setattr(attention, "_is_hopper", lambda _: True)
    fast, found = with_swaps(Projected(cut), fullgraph=True)
    step(fast, [torch.randn(3, 70, 8)], autocast=True)
    task = reading.read(found[0][-1].outline, [1.0], tmp_path / "region").task
    backward = choices(load_task(task).task, task.parent)[-1].backward
    kinds = [step.kind for step in Planner(backward, emulated()).first().other.steps]
    assert "concatenation" in kinds and "pointwise" not in kinds


@pytest.mark.parametrize(("of_gemms", "of_convolutions"), [("tf32", "ieee"), ("ieee", "tf32")])
def test_a_convolution_follows_its_own_setting_of_tf32(of_gemms, of_convolutions, request):
    for setting, value in ((torch.backends.cuda.matmul, of_gemms), (torch.backends.cudnn.conv, of_convolutions)):
        request.addfinalizer(functools.partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = value
    fast, found = with_swaps(Vision())
    fast(torch.randn(3, 3, 8, 6))
    assert [each.outline.tf32 for each in found[0]] == [of_convolutions == "tf32", False, False, of_gemms == "tf32"]
