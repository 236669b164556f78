// One warp's product of A (M x K) and B (K x N), which lie in x one after the other. The places of the elements are
// spelled as in the figures of the PTX manual.
#include <cuda_pipeline.h>
#include <mma.h>

#include <type_traits>

using namespace nvcuda;
using bf16 = __nv_bfloat16;

__device__ unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

template <class T>
__device__ unsigned pack(float low, float high) {
  alignas(4) T pair[] = {low, high};
  return *reinterpret_cast<unsigned*>(pair);
}

#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define MMA(shape, type, a, b, ...) \
  asm("mma.sync.aligned." #shape ".row.col.f32." #type "." #type ".f32 {%0,%1,%2,%3}, " a ", " b ", {%0,%1,%2,%3};" \
      : SUMS : __VA_ARGS__)

__device__ void store(float* y, const float* d) {
  const int group = threadIdx.x / 4, pair = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; i++) y[(group + i / 2 * 8) * 8 + pair + i % 2] = d[i];
}

template <class T, int K>
__global__ void from_registers(const float* x, float* y) {
  const int group = threadIdx.x / 4, pair = threadIdx.x % 4 * 2;
  const auto a = [&](int row, int k) { return pack<T>(x[row * K + k], x[row * K + k + 1]); };
  const auto b = [&](int k) { return pack<T>(x[16 * K + k * 8 + group], x[16 * K + (k + 1) * 8 + group]); };
  float d[4] = {};
  if constexpr (K == 8)
    MMA(m16n8k8, f16, "{%4,%5}", "{%6}", "r"(a(group, pair)), "r"(a(group + 8, pair)), "r"(b(pair)));
  else
    MMA(m16n8k16, bf16, "{%4,%5,%6,%7}", "{%8,%9}", "r"(a(group, pair)), "r"(a(group + 8, pair)),
        "r"(a(group, pair + 8)), "r"(a(group + 8, pair + 8)), "r"(b(pair)), "r"(b(pair + 8)));
  store(y, d);
}

__global__ void tf32(const float* x, float* y) {
  const int group = threadIdx.x / 4, k = threadIdx.x % 4;
  const auto at = [&](int i) { return __float_as_uint(x[i] * 1.0001f); };  // the excess must be cut off
  float d[4] = {};
  MMA(m16n8k8, tf32, "{%4,%5,%6,%7}", "{%8,%9}", "r"(at(group * 8 + k)), "r"(at(group * 8 + 64 + k)),
      "r"(at(group * 8 + k + 4)), "r"(at(group * 8 + 68 + k)),
      "r"(at(128 + k * 8 + group)), "r"(at(160 + k * 8 + group)));
  store(y, d);
}

// Sums in half precision, with operands from ldmatrix and the result through stmatrix.
__global__ void through_shared(const float* x, float* y) {
  __shared__ __half a[16][16], b[16][8], c[16][8];
  const int lane = threadIdx.x;
  for (int i = lane; i < 256; i += 32) a[i / 16][i % 16] = x[i];
  for (int i = lane; i < 128; i += 32) b[i / 8][i % 8] = x[256 + i];
  __syncwarp();
  unsigned r[6], d[2];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address(&a[lane % 16][lane / 16 * 8])));
  asm volatile("ldmatrix.sync.aligned.x2.trans.m8n8.shared.b16 {%0, %1}, [%2];"
               : "=r"(r[4]), "=r"(r[5]) : "r"(address(b[lane % 16])));
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%8, %8};"
      : "=r"(d[0]), "=r"(d[1]) : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(r[4]), "r"(r[5]), "r"(0));
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
               ::"r"(address(c[lane % 16])), "r"(d[0]), "r"(d[1]));
  __syncwarp();
  for (int i = lane; i < 128; i += 32) y[i] = c[i / 8][i % 8];
}

template <class T, class Stored, int M, int N, int K>
__global__ void fragments(const float* x, float* y) {
  __shared__ __align__(32) Stored a[M][K], b[N][K];
  for (int i = threadIdx.x; i < M * K; i += 32) a[i / K][i % K] = x[i];
  for (int i = threadIdx.x; i < K * N; i += 32) b[i % N][i / N] = x[M * K + i];
  __syncwarp();
  wmma::fragment<wmma::matrix_a, M, N, K, T, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, M, N, K, T, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, M, N, K, float> sums;
  wmma::fill_fragment(sums, 3.f);
  wmma::load_matrix_sync(left, a[0], K);
  wmma::load_matrix_sync(right, b[0], K);
  wmma::mma_sync(sums, left, right, sums);
  for (int i = 0; i < sums.num_elements; i++) sums.x[i] -= 3;
  wmma::store_matrix_sync(y, sums, N, wmma::mem_row_major);
}

__global__ void odd_stride(const __half* x, float* y) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major> left;
  wmma::load_matrix_sync(left, x, 17);
  *y = left.x[0];
}

// Two groups of copies, of which the second reads half of its bytes.
template <int LEFT>
__global__ void copies(const float* x, float* y) {
  __shared__ __align__(16) float tile[8];
  __pipeline_memcpy_async(tile, x, 16);
  __pipeline_commit();
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;"
               "@p cp.async.cg.shared.global.L2::128B [%0 + 16], [%1+16], 16, 8; }\n"
               "cp.async.commit_group; cp.async.wait_group %3;"
               ::"r"(address(tile)), "l"(x), "r"(1), "n"(LEFT) : "memory");
  for (int i = 0; i < 8; i++) y[i] = tile[i];
}

LAUNCH {
  TEST(mma_half) from_registers<__half, 8><<<1, 32>>>(x, y);
  TEST(mma_bfloat16) from_registers<bf16, 16><<<1, 32>>>(x, y);
  TEST(mma_tf32) tf32<<<1, 32>>>(x, y);
  TEST(through_shared) through_shared<<<1, 32>>>(x, y);
  TEST(wmma_half) fragments<__half, __half, 16, 16, 16><<<1, 32>>>(x, y);
  TEST(wmma_tall) fragments<bf16, bf16, 32, 8, 16><<<1, 32>>>(x, y);
  TEST(wmma_wide) fragments<__half, __half, 8, 32, 16><<<1, 32>>>(x, y);
  TEST(wmma_tf32) fragments<wmma::precision::tf32, float, 16, 16, 8><<<1, 32>>>(x, y);
  TEST(half_a_warp) from_registers<bf16, 16><<<1, 16>>>(x, y);
  TEST(odd_stride) odd_stride<<<1, 32>>>(reinterpret_cast<const __half*>(x), y);
  TEST(all_copies) copies<0><<<1, 1>>>(x, y);
  TEST(first_copies) copies<1><<<1, 1>>>(x, y);
}
