"""The modules of modules.py as drop-ins, with their kernels."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

from drop_ins import modules  # noqa: E402
from drop_ins.oracle import Refused, differences, step  # noqa: E402

pytestmark = pytest.mark.device
# Without a GPU, tests/exporter has these with references in place of kernels.
slow = pytest.mark.device if torch.cuda.is_available() else pytest.mark.exhaustive
REFUSALS = (ValueError, TypeError, RuntimeError)


@pytest.fixture
def both(maker):
    """An original, and a drop-in that shares its parameters."""

    def both(expression, *inputs, **options):
        torch.manual_seed(0)
        original = eval(expression, vars(modules)).to(maker.place)
        return original, maker.make(modules.__file__, expression, *inputs, **options).sharing(original)

    yield both
    assert maker.faults == []


@pytest.fixture
def normal(maker):
    return lambda *shape: torch.randn(shape).to(maker.place)


@pytest.mark.parametrize("ignored", [-100, pytest.param(7, marks=slow)])
def test_ignored_labels_are_not_trained_on_and_others_out_of_range_are_loud(ignored, both, normal):
    original, drop_in = both(f"Loss(ignore_index={ignored})", "logits=64x1000", "labels=64:int64")
    logits = normal(64, 1000)
    labels = torch.randint(1000, (64,)).to(logits.device)
    for places, value in ((slice(None, None, 2), ignored), (slice(None), ignored)):
        labels[places] = value
        assert differences(original, drop_in, [logits, labels]) == []
    for value in (1000, -1):
        labels[:] = 5
        labels[3] = value
        assert is_loud(drop_in, logits, labels)


def is_loud(drop_in, *arguments):
    try:
        return bool(drop_in(*arguments).isnan().any())
    except (*REFUSALS, IndexError):
        return True


def test_labels_that_are_padded_and_shifted(both, normal):
    original, drop_in = both("NextTokenLoss()", "logits=4x16x100", "labels=4x16:int64")
    for rows, length in ((4, 16), (3, 5)):
        logits = normal(rows, length, 100)
        labels = torch.randint(100, (rows, length)).to(logits.device)
        labels[0, 2:] = -100
        assert differences(original, drop_in, [logits, labels]) == []
    labels[1, 1] = -1
    assert is_loud(drop_in, logits, labels)


def test_a_diverged_layer_shows(both, normal):
    (original, drop_in), x = both("LinearRelu()", "x=64x16"), normal(64, 16)
    for value in (torch.nan, torch.inf):
        spoiled = x.clone()
        spoiled[3, 4] = value
        assert not drop_in(spoiled).isfinite().all()
        assert differences(original, drop_in, [spoiled]) == []
    for value in (torch.nan, torch.inf):
        original.fc.weight.detach()[2, 5] = value
        assert differences(original, drop_in, [x]) == []


def test_the_first_of_tied_maxima_gets_the_gradient(both, normal):
    original, drop_in = both("RowMax()", "x=256x1024:bfloat16")
    x = normal(256, 1024).bfloat16()
    x[0], x[1], x[2, 5:9] = 0, -torch.inf, torch.nan
    assert ((x == x.amax(1, keepdim=True)).sum(1) > 1).sum() > 2
    found, truth = (torch.autograd.grad(each(x.requires_grad_()).sum(), x)[0] for each in (drop_in, original))
    assert torch.equal(found, truth)


@slow
def test_another_module_than_the_one_that_was_read_is_refused(both, normal, maker):
    original, drop_in = both("Scaled()", "x=32x64")
    assert differences(original, drop_in, [normal(3, 5, 64)]) == []
    adapted = modules.Scaled()
    adapted.fc = modules.LowRank()
    for other in (modules.Scaled(256), modules.Scaled(eps=0.1), adapted):
        with pytest.raises(REFUSALS):
            type(drop_in).sharing(other.to(maker.place))
    with pytest.raises(REFUSALS):
        type(drop_in)(I=256, O=256, device=maker.place)


@slow
def test_the_other_mode_is_refused(both, normal):
    (original, drop_in), x = both("WithModes().eval()", "x=32x16"), normal(32, 16)
    assert differences(original, drop_in, [x]) == []
    with pytest.raises(Refused, match="mode"):
        differences(original, drop_in.train(), [x])


@pytest.mark.parametrize("backward", [True, pytest.param(False, marks=slow)])
def test_an_argument_is_updated(backward, both, normal):
    original, drop_in = both("Accumulates()", "x=32x16", "residual=32x16", backward=backward)
    x, residual = normal(32, 16), normal(32, 16)
    assert differences(original, drop_in, [x, residual], backward) == []
    total = x + residual
    drop_in(x, residual)
    assert torch.equal(residual, total)


@slow
def test_a_result_may_be_overwritten_and_an_unused_parameter_gets_no_gradient(both, normal):
    original, drop_in = both("AddNorm()", "x=32x16", "r=32x16")
    x, r = normal(32, 16).requires_grad_(), normal(32, 16)
    assert differences(original, drop_in, [x, r]) == []

    def gradients(module):
        first, second = module(x, r)
        r.add_(1)
        found = torch.autograd.grad((first * second).sum(), [x, module.spare], allow_unused=True)
        r.sub_(1)
        return found

    torch.testing.assert_close(gradients(drop_in), gradients(original), atol=1e-4, rtol=1e-4)
    type(drop_in)().load_state_dict(original.state_dict())


def test_every_length(both, normal):
    original, drop_in = both("PrefixSum()", "x=64x512", "lengths=64:int64")
    x = normal(64, 512)
    assert differences(original, drop_in, [x, torch.linspace(0, 512, 64).long().to(x.device)]) == []


@slow
def test_a_result_has_the_original_s_layout(both, normal):
    original, drop_in = both("ChannelGate()", "x=4x8x6x5")
    x = normal(4, 8, 6, 5).contiguous(memory_format=torch.channels_last)
    assert drop_in(x).is_contiguous(memory_format=torch.channels_last)
    assert differences(original, drop_in, [x]) == []


@pytest.mark.parametrize("backward", [pytest.param(True, marks=slow), pytest.param(False, marks=slow)])
def test_running_statistics_are_updated_as_pytorch_does(backward, both, normal):
    layers = "nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))"
    original, drop_in = both(layers, "x=4x3x9x10", backward=backward)
    plain = copy.deepcopy(original)
    for rows in (4, 2):
        x = normal(rows, 3, 9, 10)
        torch.testing.assert_close(
            *(step(each, [x], backward).values for each in (drop_in, plain)), rtol=1e-3, atol=1e-4
        )
        torch.testing.assert_close(original.state_dict(), plain.state_dict())
    assert not any(each.requires_grad for each in drop_in.buffers())
    with pytest.raises(RuntimeError, match="is in evaluation mode"):
        drop_in.eval()(x)
