import numpy as np
import pytest

from kforge_toolchain.backends.cpu.emulator import Unsupported

T = np.arange(64)
LANE = T % 32


@pytest.fixture(scope="module")
def threads(program):
    return program("threads.cu")


def test_shuffles_votes_and_counting_barriers(threads):
    expected = [
        T // 8 * 8 + 3,
        np.where(T % 16 < 3, T, T - 3),
        np.where(LANE > 28, T, T + 3),
        T ^ 5,
        np.where(T < 32, 0x9249, 0x2492),
        np.where(T < 32, 2, 1),
        [np.sum((t // 5 == T // 5) & (t // 32 == T // 32)) for t in T],
        32 - (T - LANE),
        np.where(LANE < 8, T - LANE, T | 31),
        np.where(T % 4, 24, 0),
        np.full(64, 132),
    ]
    np.testing.assert_array_equal(threads.run("warps", outputs=64 * 11).reshape(-1, 64), expected)


def test_cooperative_groups(threads):
    rank = T % 8
    expected = [
        T // 8 * 100 + rank,
        (T - rank) * 8 + 28,
        2 * rank,
        np.where(rank > 5, T, T + 2),
        np.full(64, 0xAA),
        np.where(T % 2, LANE // 2, 0),
    ]
    np.testing.assert_array_equal(threads.run("groups", outputs=64 * 6).reshape(-1, 64), expected)
    assert threads.emulation.unsupported == ()


def test_shared_variables_in_every_spelling(threads):
    np.testing.assert_array_equal(threads.run("declarations", outputs=128), [*(190 - T + 256), *(190 - T + 128)])


def test_nothing_waits_for_threads_that_have_exited(threads):
    np.testing.assert_array_equal(threads.run("early_exit", outputs=40), 39 - (T[:40] ^ 1))


def test_a_missing_syncwarp_changes_the_result(threads):
    right = np.roll(T[:32], -1)
    np.testing.assert_array_equal(threads.run("neighbours", outputs=32, n=1), right)
    assert not any(np.array_equal(y, right) for y in threads.in_both_orders("neighbours", outputs=32))


def test_each_block_starts_with_poisoned_shared_memory(threads):
    assert np.isnan(threads.run("stale_shared")).all()


def test_lanes_move_in_step_through_volatile_memory(threads):
    assert threads.run("in_step")[0] == T.sum()


def test_named_barriers(threads):
    np.testing.assert_array_equal(threads.run("producer_and_consumer", outputs=32), 3 * (31 - T[:32]) + 3)


def test_atomics_and_a_spin_lock(threads):
    assert threads.run("atomics", outputs=5).tolist() == [32, 63, 4, 128, 64]


def test_blocks_may_wait_for_each_other(threads):
    np.testing.assert_array_equal(threads.run("look_back"), np.cumsum(T + 1))


def test_a_wait_that_only_another_kernel_could_end_is_given_up(threads):
    with pytest.raises(Unsupported, match="waits for another kernel"):
        threads.run("waits_for_ever")


def test_the_last_block_sees_all_the_others(threads):
    assert threads.run("last_block")[0] == 45
