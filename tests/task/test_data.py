import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from kforge_toolchain.task import store_task
from kforge_toolchain.task.draw import Data, draw_inputs
from kforge_toolchain.task.files import read_stored

TIMED = {"B": 6, "V": 50}
WEIGHTS = np.arange(300, dtype=np.float32).reshape(6, 50) % 16


def text(*inputs):
    return f"""
        dtype: bfloat16
        shapes: {{main: {{B: 6, V: 50}}}}
        inputs: {{{", ".join(inputs)}}}
        outputs: {{y: [V]}}
        reference: y = np.zeros(V)
    """


def draw(loaded, sizes=TIMED, **options):
    return draw_inputs(loaded.task, loaded.folder, sizes, Data(**{"seed": 1, **options}))


def test_floats_follow_seed_scale_and_stress(load):
    loaded = load(text("a: {shape: [B, V], scale: 0.5}", "b: {shape: [B, V], from: 'np.maximum(b, 0)'}", "c: []"))
    sizes = {"B": 200, "V": 200}
    usual, stressed, redrawn = (
        draw(loaded, sizes),
        draw(loaded, sizes, gain=4, shift=-1),
        draw(loaded, sizes, redrawn=("a",)),
    )
    assert (usual["a"].dtype, usual["c"].shape) == (ml_dtypes.bfloat16, ())
    assert usual["a"].astype(float).std() == pytest.approx(0.5, rel=0.02)
    assert stressed["a"].astype(float).mean() == pytest.approx(-2, rel=0.03)
    assert stressed["b"].min() == 0
    assert np.array_equal(redrawn["b"], usual["b"])
    assert not np.array_equal(redrawn["a"], usual["a"])


def test_from_sees_earlier_inputs_and_is_seeded(load):
    loaded = load(
        text(
            "a: [B, V]", "t: {shape: [V, B], from: a.T}", "p: {shape: [V], dtype: long, from: np.random.permutation(V)}"
        )
    )
    inputs = draw(loaded)
    assert np.array_equal(inputs["t"], inputs["a"].T)
    assert inputs["t"].flags.c_contiguous
    assert sorted(inputs["p"]) == list(range(50))
    assert np.array_equal(inputs["p"], draw(loaded)["p"])
    assert not np.array_equal(inputs["p"], draw(loaded, seed=2)["p"])


def test_integers_fill_their_range(load):
    loaded = load(
        text("i: {shape: [B], dtype: int32, range: [-1, V]}", "j: {shape: [B], dtype: int64, range: [-2**63, 2**63]}")
    )
    sizes = {"B": 5000, "V": 9}
    assert set(draw(loaded, sizes)["i"]) == set(range(-1, 9))
    assert np.mean(draw(loaded, sizes, skewed=True)["i"] == -1) > 0.8
    assert np.mean(draw(loaded, sizes)["j"] > 0) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    "stored",
    [
        WEIGHTS,
        np.asfortranarray(WEIGHTS),
        WEIGHTS.astype(">f8"),
        WEIGHTS.astype(ml_dtypes.bfloat16),
        WEIGHTS.astype(int),
    ],
)
def test_npy_files_are_used_as_they_stand_or_for_their_scale(load, tmp_path, stored):
    (tmp_path / "my data").mkdir()
    np.save(tmp_path / "my data/w.npy", stored)
    loaded = load(text("w: {shape: [B, V], file: my data\\w.npy}"))
    real = draw(loaded, real=True)["w"]
    assert np.array_equal(real, WEIGHTS)
    assert real.flags.c_contiguous
    real[:] = 0
    assert np.array_equal(draw(loaded, real=True)["w"], WEIGHTS)
    other = draw(loaded, {"B": 100, "V": 100}, real=True)["w"].astype(float)
    assert other.std() == pytest.approx(np.sqrt(np.mean(WEIGHTS**2)), rel=0.03)


def test_indices_from_a_file_stay_valid_at_other_shapes(load, tmp_path):
    np.save(tmp_path / "ids.npy", np.array([0, 49, 17, -100, 3, 40]))
    loaded = load(text("ids: {shape: [B], dtype: int32, file: ids.npy}"))
    assert draw(loaded, real=True)["ids"].tolist() == [0, 49, 17, -100, 3, 40]
    assert set(draw(loaded, {"B": 500, "V": 4})["ids"]) == {-100, 0, 1, 3}
    assert draw(loaded, {"B": 6, "V": 4}, real=True)["ids"].max() < 4


def test_a_changed_file_is_read_again(load, tmp_path):
    np.save(tmp_path / "w.npy", WEIGHTS)
    loaded = load(text("w: {shape: [B, V], file: w.npy}"))
    assert read_stored(tmp_path, loaded.task.inputs[0]).values is read_stored(tmp_path, loaded.task.inputs[0]).values
    np.save(tmp_path / "w.npy", -WEIGHTS.astype(np.float64))
    assert np.array_equal(read_stored(tmp_path, loaded.task.inputs[0]).values, -WEIGHTS)


def test_a_stored_task_needs_nothing_outside_its_folder(load, tmp_path):
    for name, sign in (("one", 1), ("two", -1)):
        (tmp_path / name).mkdir()
        tensors = {"w": (sign * WEIGHTS).astype(ml_dtypes.bfloat16), "bias": np.ones(6, np.float16)}
        save_file(tensors, tmp_path / name / "m.safetensors")
    loaded = load(
        text(
            f"a: {{shape: [B, V], file: {tmp_path}/one/m.safetensors, key: w}}",
            "b: {shape: [B, V], file: two/m.safetensors, key: w}",
            "c: {shape: [B], file: two/m.safetensors, key: bias}",
        )
    )
    assert loaded.task.inputs[0].file.path == "one/m.safetensors"
    task = store_task(loaded, tmp_path / "run")
    assert [t.file.path for t in task.inputs] == ["data/m.safetensors", "data/b-m.safetensors", "data/b-m.safetensors"]
    shutil.rmtree(tmp_path / "one")
    shutil.rmtree(tmp_path / "two")
    inputs = draw_inputs(task, (tmp_path / "run").rename(tmp_path / "moved"), TIMED, Data(seed=0, real=True))
    assert np.array_equal(inputs["a"], WEIGHTS)
    assert np.array_equal(inputs["b"], -WEIGHTS)


@pytest.mark.parametrize(("dtype", "fill"), [("bfloat16", -np.inf), ("float32", -(2.0**127)), ("float16", -65504)])
def test_the_fills_of_a_mask_give_the_draws_no_size(load, tmp_path, dtype, fill):
    np.save(tmp_path / "w.npy", np.where(WEIGHTS > 7, fill, 0))
    loaded = load(text(f"w: {{shape: [B, V], file: w.npy, dtype: {dtype}}}"))
    assert set(draw(loaded, real=True)["w"].astype(float).flat) == {0, fill}
    assert draw(loaded)["w"].astype(float).std() == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        (WEIGHTS.T, "", "has the shape [50, 6], but the timed shapes need [6, 50]; save it transposed"),
        (np.where(WEIGHTS == 3, np.nan, 1), "", "its value nan at [0, 3] is not finite"),
        (np.where(WEIGHTS == 3, np.inf, 1), "", "its value inf at [0, 3] is not finite"),
        (np.where(WEIGHTS == 3, -np.inf, 1), "dtype: int32", "its value -inf at [0, 3] does not fit int32"),
        (WEIGHTS * -1e5, "dtype: float16", "its value -100000.0 at [0, 1] does not fit float16"),
        (WEIGHTS * 1e5, "dtype: float16", "its value 100000.0 at [0, 1] does not fit float16"),
        (WEIGHTS * 1e-9, "dtype: float16", "its values are too small for float16"),
        (np.where(WEIGHTS == 3, 1, 1e-9), "dtype: float16", "would become zero"),
        (WEIGHTS.astype(float) * 1e-60, "dtype: bfloat16", "its values are too small for bfloat16"),
        (WEIGHTS / 2, "dtype: int32", "its value 0.5 at [0, 1] does not fit int32"),
        (WEIGHTS.astype(int) - 1, "dtype: uint8", "its value -1 at [0, 0] does not fit uint8"),
        (WEIGHTS, "dtype: int32, range: [0, B]", "holds values from 0 to 15, outside its range [0, 6)"),
        (WEIGHTS.astype(object), "", "holds Python objects"),
        (WEIGHTS.astype(complex), "", "it holds complex128"),
        (WEIGHTS[:0], "", "it is empty"),
        (WEIGHTS, "key: w", "a .npy file holds one tensor"),
    ],
)
def test_wrong_values(refusal, tmp_path, values, options, words):
    np.save(tmp_path / "w.npy", values)
    message = refusal(text(f"w: {{shape: [B, V], file: w.npy, {options}}}"))
    assert message.startswith("3: ")
    assert words in message


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("m.safetensors, key: fc.wieght", "it has no key 'fc.wieght'; did you mean 'fc.weight'?"),
        ("m.safetensors", "it holds 2 tensors; add `key` and choose from fc.bias, fc.weight"),
        ("m.safetensor", "there is no such file; did you mean 'm.safetensors'?"),
        ("cut.safetensors", "it is damaged"),
        ("cut.npy", "it is damaged"),
        ("task.yaml", "it is neither a .npy nor a safetensors file"),
        (".", "it is not a file"),
    ],
)
def test_wrong_files(refusal, tmp_path, source, words):
    save_file({"fc.weight": WEIGHTS, "fc.bias": WEIGHTS[0]}, tmp_path / "m.safetensors")
    np.save(tmp_path / "m.npy", WEIGHTS)
    for suffix in ("safetensors", "npy"):
        (tmp_path / f"cut.{suffix}").write_bytes((tmp_path / f"m.{suffix}").read_bytes()[:300])
    message = refusal(text(f"w: {{shape: [B, V], file: {source}}}"))
    assert message.startswith("3: cannot take 'w' from ")
    assert words in message


def test_a_few_values_that_round_to_zero_are_no_underflow(load, tmp_path):
    np.save(tmp_path / "w.npy", np.where(WEIGHTS == 3, 1e-9, WEIGHTS * 1e-4))
    assert load(text("w: {shape: [B, V], file: w.npy, dtype: float16}")).task.inputs[0].file


@pytest.mark.parametrize("scale", ["1e-9", "1e5"])
def test_a_scale_that_float16_cannot_hold_is_refused(refusal, scale):
    assert "would not fit float16" in refusal(text(f"w: {{shape: [B, V], scale: {scale}, dtype: float16}}"))
