"""Intrinsics and PTX instructions, each a line of one kernel. `x` holds 1.5, -2.5, 0.25 and 4."""

import math

import pytest

X = [1.5, -2.5, 0.25, 4]

EXPRESSIONS = {
    "rsqrtf(x[3]) + __expf(x[2]) + __fdividef(x[0], x[3])": 0.5 + math.exp(0.25) + 0.375,
    "__saturatef(x[0]) + __powf(x[3], x[0]) + normcdff(0.f)": 9.5,
    "fmaxf(NAN, x[1]) + std::fminf(x[0], NAN) + max(x[2], 0.0)": -0.75,
    "__fadd_rn(__fmul_rn(x[0] + 0x1p-23f, x[0] + 0x1p-23f), -2.25f) * 0x1p22f": 2,
    "min(-1, 2u) + max(size_t(3), size_t(4))": 6,
    "__float2int_rn(x[1]) * 100 + __float2int_rd(x[1]) * 10 + int(__float2uint_rz(x[1]))": -230,
    "__float2int_rn(x[0] * 1e30f) == 0x7fffffff": 1,
    "__popc(0xf0) + __clz(1) + __ffs(8) + (__brev(1) >> 31) + __umulhi(1u << 31, 6)": 43,
    "__byte_perm(0x03020100, 0x07060504, 0x0015) + __funnelshift_r(0, 1, 31)": 0x0105 + 2,
    "__dp4a(0x01ff, 0x0302, 10)": 11,
    "__hfma(__half(x[0]), __half(x[1]), hsqrt(__half(x[3])))": -1.75,
    "__hfma2_relu(__floats2bfloat162_rn(x[0], x[1]), __float2bfloat162_rn(2), __float2bfloat162_rn(1)).y": 0,
    "h2exp2(__floats2half2_rn(x[0], x[3])).y + __half(__bfloat162int_ru(__nv_bfloat16(x[0])))": 18,
    "float(__nv_fp8_e4m3(x[0] + 0.03f))": 1.5,
}

# `%0` is the result, a float; `%1` to `%4` are the floats of x, and `%5` is its address.
PROGRAMS = {
    "ex2.approx.ftz.f32 %0, %4;": 16,
    "rcp.approx.f32 %0, %3; fma.rn.f32 %0, %0, 0f40000000, %1;": 9.5,
    "tanh.approx.f32 %0, %3;": math.tanh(0.25),
    "max.f32 %0, %2, 0.5; // a comment\\n add.sat.f32 %0, %0, %1;": 1,
    ".reg .pred p; setp.lt.f32 p, %2, %1; selp.f32 %0, %3, %4, p; @!p neg.f32 %0, %0;": 0.25,
    ".reg .b32 r; .reg .b16 lo, hi; cvt.rn.bf16x2.f32 r, %1, %2; mov.b32 {lo, hi}, r; mov.b32 %0, {lo, lo};": -2.51173,
    ".reg .b32 r; .reg .b16 h; cvt.rn.relu.f16x2.f32 r, %1, %2; fma.rn.f16x2 r, r, r, r; mov.b32 {_, h}, r;"
    "cvt.f32.f16 %0, h;": 3.75,
    ".reg .b32 r; add.f32 %0, %4, 0.002; cvt.rna.tf32.f32 r, %0; mov.b32 %0, r;": 4 + 2**-8,
    ".reg .s32 i; cvt.rmi.s32.f32 i, %2; shr.s32 i, i, 1; mad.lo.s32 i, i, 3, 1; cvt.rn.f32.s32 %0, i;": -5,
    ".reg .b32 r; lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x1e; prmt.b32 r, r, 0, 0x4404; cvt.rn.f32.u32 %0, r;": 0x1E00,
    ".reg .f32 a, b; ld.global.nc.L1::no_allocate.v2.f32 {a, b}, [%5 + 8]; sub.f32 %0, a, b;": -3.75,
    ".reg .u32 r; prefetch.global.L2 [%5]; griddepcontrol.wait; mov.u32 r, %%ntid.x; cvt.rn.f32.u32 %0, r;": 32,
    ".reg .u32 r; mov.u32 r, %laneid; shfl.sync.down.b32 r, r, 3, 31, -1; redux.sync.min.u32 r, r, -1;"
    "cvt.rn.f32.u32 %0, r;": 3,
    ".reg .pred p; .reg .b32 r; elect.sync _|p, -1; vote.sync.ballot.b32 r, p, -1; popc.b32 r, r;"
    "cvt.rn.f32.u32 %0, r;": 1,
    "st.global.cs.f32 [%6], %1; bar.warp.sync -1; red.global.add.f32 [%6], %3; bar.sync 0;"
    "atom.global.add.f32 %0, [%6], 0f00000000;": 9.5,
}

OPERANDS = '"=f"(*y++) : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "l"(x), "l"(scratch) : "memory"'
LINES = [
    *(f"*y++ = {expression};" for expression in EXPRESSIONS),
    *(f'asm volatile("{{ {ptx} }}" : {OPERANDS});' for ptx in PROGRAMS),
]
KERNEL = f"""
#include <cuda_fp8.h>
#include <cmath>
__global__ void evaluate(const float* x, float* y, float* scratch) {{ {" ".join(LINES)} }}
LAUNCH {{ evaluate<<<1, 32>>>(x, y, y + 63); }}
"""


@pytest.fixture(scope="module")
def results(program):
    return dict(zip([*EXPRESSIONS, *PROGRAMS], program(KERNEL).run("", X), strict=False))


@pytest.mark.parametrize(("code", "expected"), [*EXPRESSIONS.items(), *PROGRAMS.items()])
def test_result(results, code, expected):
    assert results[code] == pytest.approx(expected, rel=1e-5)
