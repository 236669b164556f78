"""A pair's op and its drop-in module, on CPU tensors. Each half's reference stands in for its kernel."""

import copy
import importlib
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from exports import export_halves
from kforge.codegen import Planner
from kforge_toolchain.pools.local import local_device

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

HEAD = "dtype: bfloat16\nshapes: {main: {B: 64, I: 8, H: 12, O: 4}}\n"
INPUTS = "x: [B, I], w1: {shape: [H, I], scale: 0.3}, b1: [H], w2: {shape: [O, H], scale: 0.3}, gain: [O]"
REFERENCE = "reference: |\n  h = np.tanh(x @ w1.T + b1)\n  y = (h @ w2.T) * gain\n"
PAIR = f"""{HEAD}inputs: {{{INPUTS}}}
outputs: {{y: [B, O]}}
module:
  name: Net
  arguments: [x]
  results: [y]
  parameters: {{w1: layers.0.weight, b1: layers.0.bias, w2: layers.2.weight}}
  buffers: {{gain: gain}}
  batch: B
backward: {{gradients: [x, w1, b1, w2]}}
{REFERENCE}"""
FORWARD = f"{HEAD}inputs: {{{INPUTS}}}\noutputs: {{y: [B, O], h: [B, H]}}\n{REFERENCE}"
BACKWARD = f"""{HEAD}inputs: {{x: [B, I], w1: [H, I], w2: [O, H], gain: [O], dy: [B, O], h: [B, H]}}
outputs: {{dw2: [O, H], dx: [B, I], dw1: [H, I], db1: [H]}}
reference: |
  dz = ((dy * gain) @ w2) * (1 - h * h)
  dx, dw1, db1, dw2 = dz @ w1, dz.T @ x, dz.sum(axis=0), (dy * gain).T @ h
"""


class Net(torch.nn.Module):
    def __init__(self, hidden=12):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, 4, bias=False)
        )
        self.register_buffer("gain", torch.tensor([1.0, -2.0, 0.5, 3.0]))

    def forward(self, x):
        return self.layers(x) * self.gain


@pytest.fixture(scope="module")
def made(host, tmp_path_factory):
    out, tasks = export_halves(tmp_path_factory.mktemp("pair"), "net", PAIR, FORWARD, BACKWARD)
    return SimpleNamespace(out=out, pytorch=host.load(out, "net", tasks))


@pytest.fixture
def original():
    torch.manual_seed(0)
    return Net().bfloat16()


@pytest.fixture
def module(made, original):
    module = made.pytorch.Net()
    module.load_state_dict(original.state_dict())
    return module


def rows(*leading, dtype=torch.bfloat16):
    return torch.randn(*leading, 8).to(dtype).requires_grad_()


def arguments(module, x):
    state = module.state_dict(keep_vars=True)
    return x, *(state[key] for key in ("layers.0.weight", "layers.0.bias", "layers.2.weight", "gain"))


def step(module, x, loss=lambda y: (y.float() ** 2).sum()):
    y = module(x)
    return y, *torch.autograd.grad(loss(y), [x, *module.parameters()])


def assert_agrees(found, original, x, **options):
    """With the original in float64, to within bfloat16's rounding."""
    truths = step(copy.deepcopy(original).double(), x.detach().double().requires_grad_(), **options)
    for values, truth in zip(found, truths, strict=True):
        assert values.shape == truth.shape
        assert (values.double() - truth).norm() <= 0.02 * truth.norm()


@pytest.mark.parametrize("leading", [(5,), (), (2, 3, 4), (0,), (3, 0)], ids=str)
def test_it_trains_as_the_original_does_with_any_leading_axes(host, module, original, leading):
    x, before = rows(*leading), len(host.calls)
    assert_agrees(step(module, x), original, x)
    assert len(host.calls) - before == (2 if x.numel() else 0)


def test_its_state_is_the_originals(made, module, original):
    assert list(module.state_dict()) == list(original.state_dict())
    Net().load_state_dict(module.state_dict())
    wider, x = Net(hidden=20).bfloat16(), rows(3)
    sized = made.pytorch.Net(H=20)
    sized.load_state_dict(wider.state_dict())
    assert_agrees(step(sized, x), wider, x)
    saved = io.BytesIO()
    torch.save(copy.deepcopy(module), saved)
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(x=x), module(x))
    with pytest.raises(TypeError, match="unknown argument 'B'; choose from I, H, O"):
        made.pytorch.Net(B=3)


def test_it_can_share_the_originals_parameters(made):
    original, x = Net(hidden=7).bfloat16().eval(), rows(3)
    original.register_buffer("unused", torch.ones(1), persistent=False)
    module = made.pytorch.Net.sharing(original)
    assert list(map(id, module.parameters())) == list(map(id, original.parameters()))
    assert (list(module.state_dict()), module.training) == (list(original.state_dict()), False)
    assert_agrees(step(module, x), original, x)
    with pytest.raises(ValueError, match=r"this Linear has no layers\.0\.weight"):
        made.pytorch.Net.sharing(torch.nn.Linear(1, 1))


def test_a_parametrized_weight_is_used(module, original):
    for each in (module, original):
        torch.nn.utils.parametrize.register_parametrization(each.get_submodule("layers.2"), "weight", torch.nn.Tanh())
    x = rows(5)
    assert_agrees(step(module, x), original, x)


def test_only_tensors_that_the_kernel_cannot_take_are_copied(host, module, original):
    from host_pytorch import aligned_empty

    block = aligned_empty((16, 8), (8, 1), torch.bfloat16).normal_()
    for values, copied in [(block, False), (block[1:], True), (block[:8].T, True), (block[0].expand(4, 8), True)]:
        x = values.detach().requires_grad_()
        assert_agrees(step(module, x, torch.sum), original, x, loss=torch.sum)  # a sum's gradient has no strides
        assert [call["x"] != x.data_ptr() for call in host.calls[-2:]] == [copied] * 2
        assert host.calls[-1]["h"] == host.calls[-2]["h"]


@pytest.mark.parametrize("compiled", [False, True])
def test_under_autocast_float32_parameters_get_float32_gradients(made, compiled):
    original, x = Net(), rows(2, 3, dtype=torch.float32)
    module = made.pytorch.Net.sharing(original)
    with torch.autocast("cpu", torch.bfloat16):
        found = step(torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module, x)
    assert [each.dtype for each in found] == [torch.bfloat16] + [torch.float32] * 4
    assert_agrees(found, original, x)
    with pytest.raises(TypeError, match=r"x must be torch.bfloat16, and is torch.float32.*autocast"):
        module(x)
    with torch.autocast("cpu", torch.float16), pytest.raises(TypeError, match=r"autocast is to torch\.float16"):
        module(x)


def test_it_has_the_originals_ties_and_its_types_under_autocast(host, tmp_path):
    text = PAIR.replace("  batch: B\n", "  batch: B\n  tied: {twin: w1}\n  widened: {y: [gain]}\n")
    out, tasks = export_halves(tmp_path, "tied", text, FORWARD, BACKWARD)
    kind, original, x = host.load(out, "tied", tasks).Net, Net(), rows(3, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"does not tie twin to layers\.0\.weight"):
        kind.sharing(original)
    original.twin, module = original.layers[0].weight, kind(dtype=torch.float32)
    module.load_state_dict(original.state_dict())
    assert module.twin is module.get_parameter("layers.0.weight")
    with torch.autocast("cpu", torch.bfloat16):
        assert module(x).dtype == original(x).dtype == torch.float32
        module.gain, original.gain = module.gain.bfloat16(), original.gain.bfloat16()
        assert module(x).dtype == original(x).dtype == torch.bfloat16


@pytest.mark.parametrize("leading", [(2, 3), (0,)], ids=str)
def test_both_ops_pass_opcheck(made, module, leading):
    tensors = arguments(module, rows(*leading))
    assert set(torch.library.opcheck(made.pytorch.op, tensors).values()) == {"SUCCESS"}
    y, h = made.pytorch.op(*tensors)
    assert (y.requires_grad, h.requires_grad) == (True, False)
    x, w1, _, w2, gain = (each.detach() for each in tensors)
    assert set(torch.library.opcheck(made.pytorch.backward_op, (x, w1, w2, gain, y.detach(), h)).values()) == {
        "SUCCESS"
    }


def test_inductor_compiles_it_whole_and_once_for_every_batch(module, original):
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for stance, x in [("default", rows(3, 5)), ("fail_on_recompile", rows(7, 2))]:
        with torch.compiler.set_stance(stance):
            assert_agrees(step(compiled, x), original, x)


def test_tracers_and_modes_see_the_op(made, module):
    x = rows(5)
    program = torch.export.export(module, (x,))
    assert made.pytorch.op in [node.target for node in program.graph.nodes]
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda x: step(module, x))(x)
    assert {made.pytorch.op, made.pytorch.backward_op} <= {node.target for node in traced.graph.nodes}
    assert copy.deepcopy(module).to("meta")(x.to("meta")).shape == (5, 4)
    with pytest.raises(ValueError, match="I=7"):
        torch.export.export(module, (x[:, :7].detach(),))


def test_it_keeps_and_gives_only_what_is_needed(module, original):
    x, kept = rows(5).detach(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not module(x).requires_grad
        assert not kept
        for each in (module, original):
            each.get_parameter("layers.0.bias").requires_grad_(False)
            each(x).relu_().sum().backward()
            assert kept[:5] == [(5, 8), (12, 8), (4, 12), (4,), (5, 12)]
    assert module.get_parameter("layers.0.bias").grad is None
    torch.testing.assert_close(
        *(each.get_parameter("layers.0.weight").grad for each in (module, original)), atol=0.05, rtol=0.05
    )


def test_it_works_inside_a_checkpoint(module, original):
    x = rows(5)
    y = torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)
    assert_agrees((y, *torch.autograd.grad(y.sum(), [x, *module.parameters()])), original, x, loss=torch.sum)


def test_a_derivative_that_it_lacks_is_refused(made, module):
    x = rows(5)
    for y in (module(x), made.pytorch.op(*arguments(module, x))[0]):
        with pytest.raises(RuntimeError, match="net has no second derivative"):
            torch.autograd.grad(y.sum(), x, create_graph=True)
    with (
        torch.no_grad(),
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward-mode"),
    ):
        module(torch.autograd.forward_ad.make_dual(x, x))
    y = module(x)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    module.gain.requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient for gain"):
        module(x).sum().backward()


def test_bad_calls_are_refused_before_any_launch(host, made, module):
    x, before = rows(2, 5), len(host.calls)
    for call, kind, message in [
        (
            lambda: module(x[..., :7]),
            ValueError,
            r"w1 has the shape \[12, 8\], and \[H, I\] is \[12, 7\].*axes \[2, 5\]",
        ),
        (lambda: module(x[:0, :, :7]), ValueError, r"I=7.*axes \[0, 5\]"),
        (lambda: module(x.sum()), ValueError, r"x has the shape \[\], and must be \[\.\.\., I\]"),
        (lambda: module(x.double()), TypeError, r"x must be torch\.bfloat16, and is torch\.float64$"),
        (lambda: module(x.to("meta")), ValueError, "x on meta, w1 on cpu"),
        (lambda: module(x.tolist()), TypeError, "x must be a tensor, and is a list"),
        (lambda: module(), TypeError, "the input x is missing"),
        (lambda: module(x, x), TypeError, "the inputs are x, and 2 were given"),
        (lambda: made.pytorch.run(*arguments(module, x), eps=1), TypeError, "unknown argument 'eps'"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert len(host.calls) == before


def test_it_follows_the_current_stream_the_tensors_gpu_and_a_capture(host, module, original, monkeypatch):
    x = rows(11)  # a plan is kept by its tensors' device, and here all are the CPU
    monkeypatch.setattr(host, "stream", 50)
    monkeypatch.setattr(host, "place", 2)
    with pytest.warns(UserWarning, match="net_forward runs its portable kernel on sm_80"):
        module(rows(13))
    host.place = 1
    host.log()
    assert_agrees(step(module, x), original, x)
    assert host.log() == "launch 50,launch 50,"
    host.runtime.host_begin(50)
    try:
        step(module, x)
        host.stream, bound = 51, len(host.bound)
        with ThreadPoolExecutor(1) as pool:  # the capture holds the first copy of each library
            assert_agrees(pool.submit(step, module, x).result(), original, x)
    finally:
        host.runtime.host_end()
    assert host.log().endswith("launch 51,launch 51,")
    assert len(host.bound) == bound + 1


def test_it_needs_neither_kforge_nor_cupy_and_refuses_the_cpu(made):
    program = """
import sys, torch
sys.modules.update(kforge=None, kforge_toolchain=None, cupy=None, ml_dtypes=None)
import net.pytorch
net.pytorch.Net()(torch.ones(2, 8, dtype=torch.bfloat16))
"""
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(made.out)!r})\n{program}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "ValueError: all tensors must be on one GPU, and they are: x on cpu" in done.stderr


@pytest.mark.gpu
def test_on_a_gpu_it_keeps_to_its_stream_and_is_captured_and_compiled(tmp_path, monkeypatch):
    def write(task):
        planner = Planner(task, local_device())
        return planner.render(planner.first())

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    out, _ = export_halves(tmp_path, "on_gpu", PAIR, FORWARD, BACKWARD, write=write, device=local_device())
    monkeypatch.syspath_prepend(out)
    pytorch, original = importlib.import_module("on_gpu.pytorch"), Net().bfloat16().cuda()
    module, stream, graph = pytorch.Net.sharing(original), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x = torch.randn(3, 100, 8, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for values in (x, x[:, 1:], x[0, 1:], x[:0]):
            assert_agrees(step(module, values, torch.sum), original, values, loss=torch.sum)
    del values  # its history would tie x to that stream
    with torch.cuda.graph(graph):
        replayed = [each.detach() for each in step(module, x)]
    x.detach().normal_()
    graph.replay()
    assert_agrees(replayed, original, x)
    with torch.autocast("cuda", torch.bfloat16):
        found = step(copy.deepcopy(module).float(), x)
    assert found[-1].dtype == torch.float32
    assert_agrees(found, original, x)
    torch.library.opcheck(pytorch.op, arguments(module, x))
    assert_agrees(step(torch.compile(module, fullgraph=True), x), original, x)
