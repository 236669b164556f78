import numpy as np
import pytest

from kforge_toolchain.backends.cpu.emulator import Fault


@pytest.fixture(scope="module")
def launches(program):
    return program("launches.cu")


def test_every_form_of_launch_passes_its_arguments(launches):
    assert launches.run("forms", outputs=12).tolist() == list(range(1, 13))
    assert launches.emulation.unsupported == ()


def test_each_thread_has_its_own_parameters(launches):
    assert launches.run("own_parameters").tolist() == list(range(100, 164))


def test_each_thread_of_a_3d_grid_runs_once(launches):
    assert launches.run("indices", outputs=24 * 45).tolist() == list(range(24 * 45))


def test_memsets_copies_and_device_variables(launches):
    assert launches.run("memory", np.arange(1, 9), outputs=8).tolist() == [11, 12, 13, 14, 0, 6, 0, 8]
    assert launches.capture("memory").size == 4


def test_each_library_answers_for_its_own_device(launches, program):
    small = program("launches.cu", "sm_86")
    assert launches.run("device", outputs=4).tolist() == [132, 227 * 1024, 5, 900]
    assert small.run("device", outputs=4).tolist() == [132, 99 * 1024, 2, 860]


def test_events_order_streams(launches):
    assert launches.run("streams", outputs=2, n=0b011).tolist() == [1, 2]


def test_a_missing_event_changes_the_result(launches):
    assert [y.tolist() for y in launches.in_both_orders("streams", outputs=2, n=0b101)] == [[1, 2], [1, 1]]


def test_a_stream_that_never_forked_is_left_out(launches):
    assert launches.capture("streams", n=0b001 | 0b010).size == 2
    assert launches.capture("streams", n=0).size == 1


def test_a_fork_must_be_joined(launches):
    with pytest.raises(Fault, match="never joined"):
        launches.capture("streams", n=0b001)


def test_the_attribute_allows_more_shared_memory_up_to_the_devices_limit(launches):
    assert launches.run("raised_limit", n=227 * 1024)[0] == 7
    with pytest.raises(Fault, match="dynamic shared memory"):
        launches.capture("raised_limit", n=228 * 1024)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("limit_of_another_kernel", "cudaFuncAttributeMaxDynamicSharedMemorySize"),
        ("static_and_dynamic", "together over its limit of 49152"),
        ("empty_grid", r"kernel put: .* grid of \(0, 1, 1\)"),
        ("tall_grid", r"grid of \(1, 65536, 1\)"),
        ("large_block", r"block of \(32, 33, 1\)"),
        ("over_bounds", "__launch_bounds__ of 64"),
        ("synchronises", "cudaStreamSynchronize"),
        ("reads_back", "cudaMemcpy to the host"),
        ("host_crash", "illegal memory access at 0x40"),
    ],
)
def test_what_cuda_refuses_is_a_fault(launches, test, message):
    with pytest.raises(Fault, match=message):
        launches.run(test)
