import pytest

from kforge_toolchain.backends.cpu.emulator import Unsupported

HOPPER = """
#include <cooperative_groups.h>
#include <cuda.h>

__device__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
template <bool HOPPER> __global__ void kernel(float* y) {
  if constexpr (HOPPER) fence();
  *y = 1;
}
__global__ void __cluster_dims__(2) clustered() {}
__global__ void whole_grid() { cooperative_groups::this_grid().sync(); }
__global__ void unknown(float* y) { asm("add.rz.f32 %0, %0, %0;" : "+f"(*y)); }
"""


def test_code_that_nothing_launches_is_not_held_against_a_file(program):
    built = program(HOPPER + "LAUNCH { kernel<false><<<1, 1>>>(y); }")
    assert built.emulation.unsupported == ()
    assert built.run("")[0] == 1


def test_reachable_features_are_listed_and_end_only_the_runs_that_meet_them(program):
    launches = "kernel<true><<<1, 1>>>(y), clustered<<<2, 1>>>(), whole_grid<<<1, 1>>>(), unknown<<<1, 1>>>(y)"
    built = program(HOPPER + f"LAUNCH {{ if (n > 4096) {launches}; else kernel<false><<<1, 1>>>(y); }}")
    assert built.emulation.unsupported == ("PTX add.rz.f32", "clusters", "grid-wide barriers", "wgmma")
    with pytest.raises(Unsupported, match=r"does not run wgmma \(at kernel.cu:5\)"):
        built.run("", n=8192)
    assert built.run("", n=1)[0] == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("#include <cub/block/block_reduce.cuh>\nLAUNCH {}", "does not have <cub/block/block_reduce.cuh>"),
        ("LAUNCH { cudaMallocAsync((void**)&y, 4, stream); }", "does not have cudaMallocAsync"),
        ("\n__global__ void k(int* y) { *y = __vadd4(1, 2); }\nLAUNCH {}", "kernel.cu:2:.*__vadd4"),
    ],
)
def test_what_cannot_be_built_is_unsupported(program, text, reason):
    with pytest.raises(Unsupported, match=reason):
        program(text)


def test_libraries_in_one_process_keep_their_own_state(program):
    text = """
    __device__ int calls;
    template <int STEP> __global__ void count(float* y) { __shared__ int kept; *y = kept = calls += STEP; }
    LAUNCH { count<1><<<1, 1>>>(y); }
    """
    first, second = program(text), program(f"{text} // another library")
    assert [y[0] for y in first.in_both_orders("")] == [1, 2]
    assert [y[0] for y in second.in_both_orders("")] == [1, 2]
