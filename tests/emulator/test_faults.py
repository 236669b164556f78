from pathlib import Path

import numpy as np
import pytest

from kforge_toolchain.backends.cpu.emulator import Fault, Unsupported

X = np.arange(64)
LINES = (Path(__file__).parent / "kernels/faults.cu").read_text().splitlines()


@pytest.fixture(scope="module")
def faults(program):
    return program("faults.cu")


def test_a_fault_names_its_thread_and_address(faults):
    with pytest.raises(Fault, match=r"kernel read_at, block \(1, 0, 0\), thread \(2, 0, 0\)") as fault:
        faults.run("read_at", X, n=64)
    assert fault.value.address == faults.x.address + 256
    assert faults.run("read_at", X, n=63)[0] == 63


@pytest.mark.parametrize(
    ("test", "n", "message"),
    [
        ("read_at", -2000, "illegal memory access"),
        ("write_input", 0, "illegal memory access"),
        ("vector_at", 2, "misaligned address: an access of 16 bytes"),
        ("static_at", 64, "outside the bounds of __shared__ tile"),
        ("two_barriers", 0, "deadlock: some threads never reach this barrier"),
        ("absent_lanes", 0, "deadlock: some lanes of the mask 0xffffffff"),
        ("copy_from", 1, "cp.async is not aligned to 16 bytes"),
        ("copy_from", 64, "illegal memory access"),
        ("asserts", 0, "the assertion `n > 0` failed"),
    ],
)
def test_a_fault_names_its_cause_and_line(faults, test, n, message):
    line = next(number for number, text in enumerate(LINES, 1) if text.endswith(f"// {test}"))
    with pytest.raises(Fault, match=rf"kernel {test}, .*{message}.*\(at kernel.cu:{line}\)"):
        faults.run(test, X, n=n)


@pytest.mark.parametrize(
    ("test", "n", "message"),
    [
        ("static_at", -1, "wrote before the 256 bytes of __shared__ tile"),
        ("dynamic_at", 64, "wrote past the 256 bytes of dynamic shared memory"),
        ("dynamic_at", -1, "outside the bounds of dynamic shared memory"),
        ("memset", 65, "illegal memory access"),
    ],
)
def test_writes_just_outside_are_faults(faults, test, n, message):
    with pytest.raises(Fault, match=message):
        faults.run(test, n=n)


def test_a_local_array_may_be_written_as_a_vector(faults):
    assert faults.run("local_vector", X)[0] == 3


@pytest.mark.parametrize(
    ("test", "n", "message"), [("divides", 0, "division by zero"), ("shifts", 32, "shift"), ("deep", 0, "local memory")]
)
def test_what_a_gpu_would_survive_is_not_blamed_on_the_kernel(faults, test, n, message):
    with pytest.raises(Unsupported, match=message):
        faults.run(test, n=n)
