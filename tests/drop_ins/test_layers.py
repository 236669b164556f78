"""The layers of layers.py as drop-ins, at other batches and lengths than they were read at."""

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

from drop_ins import layers  # noqa: E402
from drop_ins.oracle import differences  # noqa: E402

pytestmark = pytest.mark.device
# On a GPU the kernels run either way.
EITHER = [False] if torch.cuda.is_available() else [False, pytest.param(True, marks=pytest.mark.exhaustive)]


@pytest.fixture
def both(maker):
    """An original, and a drop-in that shares its parameters."""

    def both(expression, *inputs, **options):
        torch.manual_seed(0)
        original = eval(expression, vars(layers)).to(maker.place)
        return original, maker.make(layers.__file__, expression, *inputs, **options).sharing(original)

    yield both
    assert maker.faults == []


@pytest.fixture
def normal(maker):
    return lambda *shape: torch.randn(shape).to(maker.place)


@pytest.mark.parametrize("emulated", EITHER)
def test_a_decoder_block_with_rotary_tables_and_grouped_keys(emulated, both, normal, maker):
    original, drop_in = both("Decoder()", "x=2x16x32", emulated=emulated)
    assert (maker.task.dynamic, maker.task.module.non_persistent) == (("B", "T"), ("cosines", "sines"))
    fresh = type(drop_in)(device=maker.place)
    fresh.load_state_dict(original.state_dict())
    assert list(drop_in.state_dict()) == list(original.state_dict())
    assert differences(original, drop_in, [normal(2, 16, 32)]) == []
    assert differences(original, fresh, [normal(3, 7, 32)]) == []
    other = layers.Decoder(base=100).to(maker.place)
    assert differences(other, type(drop_in).sharing(other), [normal(1, 9, 32)]) == []
    with pytest.raises(ValueError, match="T <= 64"):
        drop_in(normal(1, 65, 32))


@pytest.mark.parametrize("emulated", EITHER)
def test_an_encoder_block_with_one_projection(emulated, both, normal):
    original, drop_in = both("Encoder()", "x=2x16x32", emulated=emulated)
    for shape in ((2, 16, 32), (3, 5, 32)):
        assert differences(original, drop_in, [normal(*shape)]) == []


@pytest.mark.parametrize("emulated", EITHER)
@pytest.mark.parametrize("fill", ["-torch.inf", "torch.finfo().min"])
def test_a_mask_that_was_read_at_its_full_length_serves_shorter_ones(fill, emulated, both, normal):
    original, drop_in = both(f"Causal({fill})", "q=2x16x32", "k=2x16x32", emulated=emulated)
    for shape in ((2, 16, 32), (3, 5, 32), (2, 1, 32)):
        assert differences(original, drop_in, [normal(*shape), normal(*shape)]) == []


@pytest.mark.exhaustive
def test_attention_with_a_mask_of_bool_and_grouped_keys(both, normal, maker):
    original, drop_in = both("Attend()", "q=2x4x16x8", "k=2x2x16x8", "v=2x2x16x8", "mask=2x1x16x16:bool")
    for batch, heads, queries, keys in ((2, 4, 16, 16), (3, 6, 5, 11)):
        mask = normal(batch, 1, queries, keys) > 0
        mask[0, 0, 1] = False
        given = [normal(batch, heads, queries, 8), normal(batch, 2, keys, 8), normal(batch, 2, keys, 8), mask]
        assert differences(original, drop_in, given, layouts=False) == []
    with pytest.raises(TypeError, match=r"mask must be torch\.bool"):
        drop_in(*given[:3], mask.to(torch.uint8))


def test_a_plain_attribute_a_buffer_of_bool_and_a_result_of_bool(both, normal, maker):
    original, drop_in = both("Tables()", "x=4x12x8")
    original.gains = original.gains.to(maker.place)
    x = normal(3, 9, 8)
    for each in (type(drop_in).sharing(original), type(drop_in)(device=maker.place)):
        torch.testing.assert_close(each(x), original(x))
        assert each.state_dict() == {}


def test_a_drop_in_is_called_and_answers_as_its_original(both, normal):
    inputs = ("hidden=4x6x8", "mask=None", "angles.0=1x6x8", "angles.1=1x6x8")
    original, drop_in = both("Rotary()", *inputs, emulated=False)
    x, angles = normal(3, 5, 8), (normal(1, 5, 8), normal(1, 5, 8))
    truth = original(x, None, angles)
    torch.testing.assert_close(drop_in(x, None, angles), truth)
    torch.testing.assert_close(drop_in(hidden=x, angles=angles, mask=None, cache=None, flip=False), truth)
    torch.testing.assert_close(torch.compile(drop_in, fullgraph=True, backend="eager")(x, None, angles), truth)
    for arguments, words in (((x, x, angles), "None for mask"), ((x, None, angles, None, True), "False for flip")):
        with pytest.raises(ValueError, match=words):
            drop_in(*arguments)
    with pytest.raises(ValueError, match=r"\(angles_0, angles_1\) for angles"):
        drop_in(x, None, angles[0])
    with pytest.raises(TypeError, match="the input angles is missing"):
        drop_in(x)


@pytest.mark.exhaustive
def test_keys_that_are_repeated_for_each_head(both, normal):
    original, drop_in = both("SharedKeys()", "q=2x4x16x8", "k=2x2x16x8")
    for batch, heads, length in ((2, 2, 16), (1, 3, 5)):
        assert differences(original, drop_in, [normal(batch, 2 * heads, 7, 8), normal(batch, heads, length, 8)]) == []


def test_pytorchs_own_attention_with_a_padding_mask(both, normal, maker):
    original, drop_in = both("PaddedKeys()", "x=2x6x32", "memory=2x10x32", "padding=2x10:bool", emulated=False)
    padding = (torch.arange(7) >= torch.tensor([[7], [1], [4]])).to(maker.place)
    assert differences(original, drop_in, [normal(3, 4, 32), normal(3, 7, 32), padding]) == []


def test_differences_heads_and_padding(both, normal):
    heads = "(x[:, 1:] - x[:, :-1]).reshape(x.shape[0], -1, 8, x.shape[2] // 8).softmax(-1).flatten(2)"
    original, drop_in = both(f"Of(lambda x: F.pad({heads}, (1, 2, 3, 0), value=0.5))", "x=4x12x16")
    for shape in ((4, 12, 16), (3, 2, 40)):
        assert differences(original, drop_in, [normal(*shape)]) == []
