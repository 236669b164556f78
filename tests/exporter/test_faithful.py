"""A drop-in does what the module that it stands for does, or refuses and says why. References stand in for kernels."""

import copy
import functools
import itertools
import random
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from exports import pair_run_of
from kforge.compiler.frontend.passes import split_pair
from kforge.workflows.export import export
from kforge.workflows.init.from_module import task_from_module
from kforge_toolchain.task import load_task

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

HERE = Path(__file__).parent
modules = SimpleNamespace(**runpy.run_path(str(HERE / "modules.py")))
names = (f"faithful{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def drop_in(host, tmp_path_factory):
    """The class of the drop-in for a module with these inputs, or for a task file as kforge 0.1.0 wrote it."""

    @functools.cache
    def made(source, *inputs):
        folder, name = tmp_path_factory.mktemp("faithful"), next(names)
        if inputs:
            task_from_module(f"{HERE}/modules.py:{source}", inputs, folder / "task.yaml", backward=True)
        task = load_task(folder / "task.yaml" if inputs else HERE / source).task
        split = split_pair(task, folder)
        result = export(pair_run_of(folder / "run", task, split), out=folder / "out", name=name)
        tasks = {f"{name}_forward": split.forward, f"{name}_backward": split.backward}
        return getattr(host.load(folder / "out", name, tasks), result.module)

    return made


def loaded(kind, original, **options):
    module = kind(**options)
    module.load_state_dict(original.state_dict())
    return module


def assert_alike(use, *both):
    """`use` gives the same tensors, or None, in the same layouts with each module, and so do their parameters get."""
    found = []
    for module in both:
        torch.manual_seed(0)
        module.zero_grad()
        found.append([*use(module), *(each.grad for _, each in sorted(module.named_parameters()))])
    torch.testing.assert_close(*found, check_stride=True, rtol=1e-4, atol=1e-4)


def trained(*shape):
    def use(module):
        x = torch.randn(*shape, requires_grad=True)
        (y := module(x)).square().sum().backward()
        return y, x.grad

    return use


def changed(module, path, value):
    module.set_submodule(path, value)
    return module


def hooked(register):
    module = modules.Scaled()
    getattr(module.fc, register)(lambda *_: None)
    return module


def parametrized():
    module = modules.Scaled()
    torch.nn.utils.parametrizations.weight_norm(module.fc)
    return module


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: modules.Scaled(64), "other values"),
        (lambda: modules.Scaled(eps=0.1), "other values"),
        (lambda: modules.Scaled(eps=1.001e-5), "other values"),
        (lambda: changed(modules.Scaled(), "fc", modules.Adapted()), r"reads fc\.a, a parameter that the kernels lack"),
        (lambda: changed(modules.Scaled(), "fc", modules.Stopped(16, 16)), "another gradient"),
        (lambda: changed(modules.Scaled(), "fc", torch.nn.Linear(8, 16)), r"fc_weight has the shape \[16, 8\]"),
        (lambda: hooked("register_forward_hook"), "a hook on `fc`"),
        (lambda: hooked("register_full_backward_hook"), "a hook on `fc`"),
        (parametrized, r"a parametrization on fc\.weight"),
    ],
)
def test_sharing_refuses_a_module_that_computes_something_else(drop_in, make, cause):
    with pytest.raises(ValueError, match=cause):
        drop_in("Scaled", "x=8x16").sharing(make())


def test_sharing_takes_another_width_that_computes_the_same_and_the_constructor_does_not_guess(drop_in):
    kind, wider = drop_in("Scaled", "x=8x16"), modules.Scaled(40, scale=0.25)
    with torch.inference_mode(), torch.autocast("cpu"):
        module = kind.sharing(wider)
    assert_alike(trained(2, 3, 40), module.eval(), copy.deepcopy(wider))
    with pytest.raises(ValueError, match=r"may have worked 0\.25 out from that.*Scaled\.sharing"):
        kind(I=64)


def test_a_drop_in_refuses_a_submodule_or_a_hook_that_it_would_not_run(drop_in):
    module = drop_in("Scaled", "x=8x16")()
    for change in (lambda: setattr(module, "fc", modules.Adapted()), lambda: module.add_module("fc", None)):
        with pytest.raises(TypeError, match="`fc` of a drop-in cannot be replaced"):
            change()
    with pytest.raises(TypeError, match="this hook would not run"):
        module.fc.register_forward_hook(print)


@pytest.mark.parametrize(
    "source", [("HasModes().eval()", "x=8x16"), ("tasks-0.1.0/modes.yaml",)], ids=["new", "stored"]
)
def test_another_mode_is_refused_and_sharing_leaves_the_original_as_it_was(drop_in, source):
    kind, original, x = drop_in(*source), modules.HasModes(), torch.randn(8, 16)
    original(x).sum().backward()

    def state():
        gradients = [each.grad for each in original.parameters()]
        flags = [each.training for each in original.modules()]
        return copy.deepcopy([original.state_dict(), gradients, flags, torch.get_rng_state(), random.getstate()[1]])

    before, parameters = state(), list(original.parameters())
    with pytest.raises(ValueError, match=r"draws random numbers.*compute its evaluation mode"):
        kind.sharing(original)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(now is then for now, then in zip(original.parameters(), parameters, strict=True))
    with pytest.raises(ValueError, match="compute its evaluation mode"):
        kind.sharing(modules.HasModes(rate=0))
    made = kind()
    made.load_state_dict(original.eval().state_dict(), strict=bool(source[1:]))
    for module in (made, kind.sharing(original)):
        torch.testing.assert_close(module(x), original(x))
        for call in (module.train(), torch.compile(module, backend="eager")):
            with pytest.raises(RuntimeError, match="is in training mode, and the kernels compute its evaluation mode"):
                call(x)
        torch.testing.assert_close(module.eval()(x), original(x))
    assert not made.fc.bias.requires_grad


def test_only_the_submodules_whose_mode_matters_are_held_to_it(drop_in):
    original = modules.HasModes(rate=0)
    original.norm.eval()
    module = drop_in("HasModes().eval()", "x=8x16").sharing(original)
    assert_alike(trained(8, 16), module, copy.deepcopy(original))
    with pytest.raises(RuntimeError, match="`norm` of HasModes is in training mode"):
        module.train()(torch.randn(8, 16))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_argument_is_updated_in_place(drop_in, compiled):
    def use(module):
        x, start = torch.randn(2, 5, 16, requires_grad=True), torch.randn(16, 5, 2, requires_grad=True)
        residual = (start * 1).permute(2, 1, 0)
        y, same = module(x, residual)
        assert same is residual
        (y.sum() + residual.square().sum()).backward()
        return y, residual, x.grad, start.grad

    original = modules.UpdatesArgument()
    module = drop_in("UpdatesArgument", "x=8x16", "residual=8x16").sharing(original)
    assert_alike(use, torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module, original)
    x = torch.ones(4, 16)
    with pytest.raises(ValueError, match="residual is updated in place, and must not overlap x"):
        module(x[:3], x[1:])


def test_a_stored_task_that_lacks_the_update_is_refused(drop_in):
    kind = drop_in("tasks-0.1.0/update.yaml")
    with pytest.raises(RuntimeError, match=r"overwrites its argument residual.*read the module again"):
        kind()(torch.ones(4, 16), torch.ones(4, 16))


@pytest.mark.parametrize("used", [(0, 1), (1,)], ids=["both results", "one result"])
def test_tensors_may_be_written_to_after_the_call_and_unused_parameters_get_none(drop_in, used):
    def use(module):
        x, start = (torch.randn(5, 16, requires_grad=True) for _ in range(2))
        r = start * 1
        results = module(x, r)
        for each in (r, *results):
            each += 1
        sum(results[place].square().sum() for place in used).backward()
        assert (module.spare.grad, module.norm.weight.grad is None) == (None, used == (1,))
        return *results, x.grad, start.grad

    original = modules.AddNorm()
    assert_alike(use, loaded(drop_in("AddNorm", "x=8x16", "r=8x16"), original), original)


def test_what_the_original_keeps_is_not_copied(host, drop_in):
    from host_pytorch import aligned_empty

    x = aligned_empty((8, 16), (16, 1), torch.float32).normal_().requires_grad_()
    drop_in("Scaled", "x=8x16")()(x).sum().backward()
    assert [call["x"] for call in host.calls[-2:]] == [x.data_ptr()] * 2


@pytest.mark.parametrize("compiled", [False, True])
def test_results_have_the_originals_layout(drop_in, compiled):
    original, module = modules.ChannelGate(), drop_in("ChannelGate", "x=2x8x5x6")()
    module = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else module
    for arranged in (
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x,
        lambda x: x.transpose(2, 3),
        lambda x: x[..., ::2],
        lambda x: x[:1].expand_as(x),
    ):

        def use(module, arranged=arranged):
            x = torch.randn(3, 4, 5, 7, requires_grad=True)
            y = module(arranged(x))
            y.mul_(2).square().sum().backward()
            return y, x.grad

        assert_alike(use, module, original)


def test_a_label_out_of_range_is_loud_and_another_ignored_one_is_refused(drop_in):
    kind, logits = drop_in("Labels", "logits=8x20", "labels=8:int64"), torch.randn(4, 20)
    module = kind.sharing(modules.Labels())
    torch.testing.assert_close(*(each(logits, torch.tensor([0, -100, 19, 3])) for each in (module, modules.Labels())))
    assert module(logits, torch.tensor([0, -1, 19, 3])).isnan()
    for options in ({"ignore_index": 7}, {"label_smoothing": 1e-4}):
        with pytest.raises(ValueError, match="cannot stand for this Labels"):
            kind.sharing(modules.Labels(**options))


def test_integers_that_are_only_compared_may_have_any_value(drop_in):
    module = drop_in("Unpadded", "x=4x8", "ids=4:int64").sharing(original := modules.Unpadded())
    x, ids = torch.randn(5, 8), torch.tensor([0, 1, 50256, -100, 0])
    torch.testing.assert_close(module(x, ids), original(x, ids))
    torch.testing.assert_close(torch.compile(module, backend="eager", fullgraph=True)(x, ids), original(x, ids))


@pytest.mark.parametrize("kept", [lambda ids: ids != 50256, lambda ids: ids < 7], ids=["a code", "a limit"])
def test_an_original_that_differs_only_where_a_drop_in_clamps_is_refused(drop_in, kept):
    original = modules.Unpadded()
    original.forward = lambda x, ids: x * ((ids != 0) & kept(ids))[:, None]
    with pytest.raises(ValueError, match="gives other values"):
        drop_in("Unpadded", "x=4x8", "ids=4:int64").sharing(original)


def test_a_length_may_pass_the_end_of_what_it_masks(drop_in):
    module = drop_in("Masked", "x=4x8", "lengths=4:int64").sharing(original := modules.Masked())
    fast, lengths = torch.compile(module, backend="eager", fullgraph=True), torch.tensor([0, 3, 9, 2**40, -1])
    for x in (torch.randn(5, size) for size in (8, 12, 5)):
        torch.testing.assert_close((module(x, lengths), fast(x, lengths)), (original(x, lengths),) * 2)
    with pytest.raises(ValueError, match="x has the shape"):
        module(x[0], lengths)


def test_an_original_with_a_compiled_part_is_compared_as_it_is_written(drop_in):
    original = modules.Unpadded()
    original.forward = torch.compile(original.forward, backend=lambda *_: 1 / 0)
    module, x = drop_in("Unpadded", "x=4x8", "ids=4:int64").sharing(original), torch.randn(2, 8)
    torch.testing.assert_close(module(x, torch.tensor([3, 4])), x)


def test_a_module_that_rounds_is_shared_only_with_one_that_rounds_alike(drop_in):
    kind = drop_in("Rounded", "x=4x8")
    assert_alike(trained(5, 8), kind.sharing(modules.Rounded()), modules.Rounded())
    for dtype in (torch.float16, torch.float32):
        with pytest.raises(ValueError, match="does not round to the same types"):
            kind.sharing(modules.Rounded(dtype))


WINDOW = ("q=2x16x8", "k=2x16x8")


@pytest.fixture
def quick(drop_in, monkeypatch):
    """`drop_in`, which compares only up to a smaller size."""

    def made(*source):
        kind = drop_in(*source)
        monkeypatch.setattr(sys.modules[f"{kind.__module__}.samples"], "_MOST_IN_DOUBT", 0.1)
        return kind

    return made


@pytest.mark.parametrize(
    ("read", "given", "cause"),
    [
        ("", (64,), "at B=6, T=128, D=8 gives other values"),
        ("", (100, "tensor"), "T=128.* gives other values"),
        ("", (100, "table"), "T=128.* gives other values"),
        ("", (100, "numpy"), "T=128.* gives other values"),
        ("", (50000,), "in the number 50000, and the sizes .* are too large to compare at"),
        ("64", (), "T=128.* gives other values"),
    ],
)
def test_sharing_refuses_a_window_that_is_longer_than_what_was_read(quick, read, given, cause):
    with pytest.raises(ValueError, match=cause):
        quick(f"Window({read})", *WINDOW).sharing(modules.Window(*given))


def test_the_module_that_was_read_is_taken_with_its_window_and_works_past_it(drop_in):
    original, q = modules.Window(64), torch.randn(1, 90, 8)
    torch.testing.assert_close(drop_in("Window(64)", *WINDOW).sharing(original)(q, q), original(q, q))


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (lambda y: y * 2 if len(y) > 1000 else y, "at B=1024 gives other values"),
        (lambda y: y * (2 if len(y) > 1000 else 1), "at B=1024 gives other values"),
        (lambda y: y.detach() + 0 * y if len(y) > 1000 else y, "at B=1024 gives .* another gradient"),
        (lambda y: -y if y.ndim == 3 and y.shape[1] > 1000 else y, "at B=2048 gives other values"),
        (lambda y: -y if len(y) > 5_000_000 else y, "runs other operators at large sizes"),
    ],
)
def test_sharing_refuses_a_branch_at_a_larger_size(quick, then, cause):
    with pytest.raises(ValueError, match=cause):
        quick("Tempered", "x=8x16").sharing(modules.Tempered(then))


@pytest.mark.parametrize("read", ["Tempered", "Tempered(limit=1e12)"])
def test_a_mode_that_shows_on_no_draw_is_held_to(drop_in, read):
    kind, x = drop_in(read, "x=8x16"), torch.randn(4, 16)
    module = kind.sharing(original := modules.Tempered(limit=1e12))
    torch.testing.assert_close(module(x), original(x))
    with pytest.raises(RuntimeError, match="is in evaluation mode, and the kernels compute its training mode"):
        module.eval()(x)
    if "limit" in read:
        with pytest.raises(ValueError, match="runs other operators with it in training mode"):
            kind.sharing(original.eval())


def test_a_number_cannot_be_set_on_a_drop_in(drop_in):
    kind = drop_in("Tempered", "x=8x16")
    shared = kind.sharing(modules.Tempered())
    shared.temperature, shared.norm.eps, shared.rank = 2.0, 1e-5, 3
    for module in (shared, copy.deepcopy(shared), kind()):
        for owner, name in ((module, "temperature"), (module.norm, "eps")):
            with pytest.raises(TypeError, match=f"`{name}` of a drop-in cannot be set"):
                setattr(owner, name, 0.5)


@pytest.mark.parametrize("compiled", [False, True])
def test_what_is_set_on_the_original_afterwards_is_refused_at_the_call(drop_in, compiled):
    original, x = modules.Tempered(), torch.randn(4, 16)
    module = drop_in("Tempered", "x=8x16").sharing(original)
    original.epoch += 1
    whole = torch.compile(module, backend="eager", fullgraph=True, dynamic=True) if compiled else module
    torch.testing.assert_close(whole(x), original(x))
    call = torch.compile(module, backend="eager") if compiled else module
    bias = torch.nn.Parameter(torch.ones(8))
    for owner, name, value in ((original, "temperature", 0.5), (original.norm, "eps", 1), (original.fc, "bias", bias)):
        before = getattr(owner, name)
        setattr(owner, name, value)
        with pytest.raises(RuntimeError, match=f"{name}` of the original has been set since `sharing`"):
            call(x)
        setattr(owner, name, before)
    original.fc.bias = module.fc.bias = bias
    torch.testing.assert_close(module(x), original(x))
    torch.compiler.reset()


def test_a_branch_on_the_type_is_taken_as_in_the_tasks_type(drop_in):
    kind, original = drop_in("ClampsHalves", "x=8x16:float16"), modules.ClampsHalves()
    x = torch.tensor([[1.0, 640.0, -2000.0]], dtype=torch.float16)
    torch.testing.assert_close(kind.sharing(original)(x), original(x))
    with pytest.raises(ValueError, match="gives other values"):
        kind.sharing(modules.ClampsHalves(torch.float64))
