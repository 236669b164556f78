import ml_dtypes
import numpy as np
import pytest

from kforge_toolchain.backends.cpu.emulator import Fault


@pytest.fixture(scope="module")
def tensor(program):
    return program("tensor.cu")


@pytest.mark.parametrize(
    ("test", "m", "n", "k"),
    [
        ("mma_half", 16, 8, 8),
        ("mma_bfloat16", 16, 8, 16),
        ("mma_tf32", 16, 8, 8),
        ("through_shared", 16, 8, 16),
        ("wmma_half", 16, 16, 16),
        ("wmma_tall", 32, 8, 16),
        ("wmma_wide", 8, 32, 16),
        ("wmma_tf32", 16, 16, 8),
    ],
)
def test_products(tensor, test, m, n, k):
    random = np.random.default_rng(0)
    a, b = random.integers(-8, 9, (m, k)), random.integers(-8, 9, (k, n))
    np.testing.assert_array_equal(tensor.run(test, [*a.flat, *b.flat], outputs=m * n).reshape(m, n), a @ b)


def test_a_product_needs_a_whole_warp(tensor):
    with pytest.raises(Fault, match="all 32 lanes"):
        tensor.run("half_a_warp", np.zeros(384), outputs=128)


def test_a_fragment_cannot_be_loaded_from_rows_of_odd_length(tensor):
    with pytest.raises(Fault, match="misaligned"):
        tensor.run("odd_stride", np.zeros(256))


def test_asynchronous_copies_fill_up_with_zeros(tensor):
    assert tensor.run("all_copies", np.arange(1, 9), outputs=8).tolist() == [1, 2, 3, 4, 5, 6, 0, 0]


def test_a_copy_that_is_not_waited_for_is_missing_in_one_order(tensor):
    early, late = tensor.in_both_orders("first_copies", np.arange(1, 9), outputs=8)
    assert early.tolist() == [1, 2, 3, 4, 5, 6, 0, 0]
    np.testing.assert_array_equal(late, [1, 2, 3, 4, *[np.nan] * 4])


@pytest.mark.parametrize("n", [1, 67, 70, 136])
def test_the_device_librarys_gemm(program, n):
    gemm, operands = program("library_gemm.cu"), np.random.default_rng(n).integers(-8, 9, (2, n, n))
    x = operands.astype(ml_dtypes.bfloat16).ravel().view(np.float32)
    np.testing.assert_array_equal(gemm.run("", x, outputs=n * n, n=n).reshape(n, n), operands[0] @ operands[1])
    assert gemm.emulation.unsupported == ()
