// The wgmma instruction at each width, for sm_90a. `sm90.cuh` includes it, and has its descriptors and fences.
#pragma once

#include "kforge/numbers.cuh"

namespace kforge {

// An asm statement must spell out every register, and number every operand.
#define KFORGE_ACC_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define KFORGE_ACC_16(i) KFORGE_ACC_4(i), KFORGE_ACC_4(i + 4), KFORGE_ACC_4(i + 8), KFORGE_ACC_4(i + 12)
#define KFORGE_ACC_64(i) KFORGE_ACC_16(i), KFORGE_ACC_16(i + 16), KFORGE_ACC_16(i + 32), KFORGE_ACC_16(i + 48)
#define KFORGE_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KFORGE_32 KFORGE_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KFORGE_48 KFORGE_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define KFORGE_64 KFORGE_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KFORGE_80 KFORGE_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define KFORGE_96 KFORGE_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define KFORGE_112 \
  KFORGE_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define KFORGE_128 \
  KFORGE_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// A width, its accumulators, the numbers of the seven operands that follow them, and the accumulators' constraints.
#define KFORGE_WIDTH(FORM, WIDTH, ...) \
  if constexpr (N == WIDTH && std::is_same_v<T, __half>) FORM("f16", WIDTH, __VA_ARGS__); \
  else if constexpr (N == WIDTH) FORM("bf16", WIDTH, __VA_ARGS__)
#define KFORGE_WIDTHS(FORM) \
  static_assert(N == 8 || N == 16 || (N % 32 == 0 && N <= 256), "N is 8, 16 or a multiple of 32 up to 256"); \
  KFORGE_WIDTH(FORM, 8, "%0, %1, %2, %3", 4, 5, 6, 7, 8, 9, 10, KFORGE_ACC_4(0)); \
  KFORGE_WIDTH(FORM, 16, "%0, %1, %2, %3, %4, %5, %6, %7", 8, 9, 10, 11, 12, 13, 14, \
               KFORGE_ACC_4(0), KFORGE_ACC_4(4)); \
  KFORGE_WIDTH(FORM, 32, KFORGE_16, 16, 17, 18, 19, 20, 21, 22, KFORGE_ACC_16(0)); \
  KFORGE_WIDTH(FORM, 64, KFORGE_32, 32, 33, 34, 35, 36, 37, 38, KFORGE_ACC_16(0), KFORGE_ACC_16(16)); \
  KFORGE_WIDTH(FORM, 96, KFORGE_48, 48, 49, 50, 51, 52, 53, 54, \
               KFORGE_ACC_16(0), KFORGE_ACC_16(16), KFORGE_ACC_16(32)); \
  KFORGE_WIDTH(FORM, 128, KFORGE_64, 64, 65, 66, 67, 68, 69, 70, KFORGE_ACC_64(0)); \
  KFORGE_WIDTH(FORM, 160, KFORGE_80, 80, 81, 82, 83, 84, 85, 86, KFORGE_ACC_64(0), KFORGE_ACC_16(64)); \
  KFORGE_WIDTH(FORM, 192, KFORGE_96, 96, 97, 98, 99, 100, 101, 102, \
               KFORGE_ACC_64(0), KFORGE_ACC_16(64), KFORGE_ACC_16(80)); \
  KFORGE_WIDTH(FORM, 224, KFORGE_112, 112, 113, 114, 115, 116, 117, 118, \
               KFORGE_ACC_64(0), KFORGE_ACC_16(64), KFORGE_ACC_16(80), KFORGE_ACC_16(96)); \
  KFORGE_WIDTH(FORM, 256, KFORGE_128, 128, 129, 130, 131, 132, 133, 134, KFORGE_ACC_64(0), KFORGE_ACC_64(64))

#define KFORGE_WGMMA_SS(TYPE, WIDTH, REGISTERS, KEEP, A, B, TRANS_A, TRANS_B, UNUSED_1, UNUSED_2, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" #WIDTH "k16.f32." \
               TYPE "." TYPE " {" REGISTERS "}, %" #A ", %" #B ", p, 1, 1, %" #TRANS_A ", %" #TRANS_B "; }" \
               : __VA_ARGS__ : "r"(int(accumulate)), "l"(a), "l"(b), "n"(int(!LEFT_K)), "n"(int(!RIGHT_K)))

#define KFORGE_WGMMA_TF32(TYPE, WIDTH, REGISTERS, KEEP, A, B, UNUSED_1, UNUSED_2, UNUSED_3, UNUSED_4, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" #WIDTH \
               "k8.f32.tf32.tf32 {" REGISTERS "}, %" #A ", %" #B ", p, 1, 1; }" \
               : __VA_ARGS__ : "r"(int(accumulate)), "l"(a), "l"(b))

// m64nNk16 with both operands in shared memory: d = a * b, plus the old `d` if `accumulate`. For floats it is m64nNk8
// in TF32, which reads as many bytes.
template <class T, int N, bool LEFT_K, bool RIGHT_K>
KFORGE_DEVICE void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  if constexpr (std::is_same_v<T, float>) {
    static_assert(LEFT_K && RIGHT_K, "TF32 operands are K-major");
    KFORGE_WIDTHS(KFORGE_WGMMA_TF32);
  } else {
    KFORGE_WIDTHS(KFORGE_WGMMA_SS);
  }
}

#define KFORGE_WGMMA_RS(TYPE, WIDTH, REGISTERS, KEEP, A0, A1, A2, A3, B, TRANS_B, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" #WIDTH "k16.f32." \
               TYPE "." TYPE " {" REGISTERS "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1, %" \
               #TRANS_B "; }" \
               : __VA_ARGS__ : "r"(int(accumulate)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), \
                 "n"(int(!RIGHT_K)))

#define KFORGE_WGMMA_RS_TF32(TYPE, WIDTH, REGISTERS, KEEP, A0, A1, A2, A3, B, UNUSED, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #KEEP ", 0; wgmma.mma_async.sync.aligned.m64n" #WIDTH \
               "k8.f32.tf32.tf32 {" REGISTERS "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1; }" \
               : __VA_ARGS__ : "r"(int(accumulate)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// The same with the left operand in registers. Each warp holds its 16 rows in mma.sync's layout.
template <class T, int N, bool RIGHT_K>
KFORGE_DEVICE void wgmma_rs(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  if constexpr (std::is_same_v<T, float>) {
    static_assert(RIGHT_K, "TF32 operands are K-major");
    KFORGE_WIDTHS(KFORGE_WGMMA_RS_TF32);
  } else {
    KFORGE_WIDTHS(KFORGE_WGMMA_RS);
  }
}

}  // namespace kforge
