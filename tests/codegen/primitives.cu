// The PTX wrappers as an attention kernel uses them: wgmma with its left operand in registers, at every width, and
// tensor maps of two to five axes. The test defines `Half`.
#include "kforge/arch/sm90.cuh"

namespace kforge::mine {

constexpr int DEPTH = 128, TERMS = 100, WIDEST = 256;  // the right operands end at TERMS, and TMA fills in zeros

// out[b, :, first : first + N] = a[b] @ the first N columns of right[b]. A block takes 64 rows.
template <int N, bool RIGHT_K>
__global__ void __launch_bounds__(128)
multiply(const Half* a, const __grid_constant__ CUtensorMap right, float* out, int first, int pitch, int T) {
  // K-major: a box of all columns for each 64 terms. MN-major: a box of all terms for each 64 columns.
  constexpr int ROWS = RIGHT_K ? WIDEST : DEPTH, BOXES = (RIGHT_K ? DEPTH : WIDEST) / BOX;
  extern __shared__ __align__(1024) char shared[];
  auto* boxes = reinterpret_cast<SwizzledRows<ROWS>*>(shared);
  Mbarrier& full = *reinterpret_cast<Mbarrier*>(boxes + BOXES);
  const int tiles = ceil_div(T, 64), batch = blockIdx.x / tiles;
  if (threadIdx.x == 0) {
    full.init(1);
    fence_proxy_async();
    full.arrive_expect_tx(BOXES * sizeof(*boxes));
    for (int i = 0; i < BOXES; i++) tma_load(boxes + i, right, {batch, 0, i * BOX}, full);
  }
  __syncthreads();

  const int row = blockIdx.x % tiles * 64 + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  uint32_t left[DEPTH / 16][4];
#pragma unroll
  for (int k = 0; k < DEPTH / 16; k++)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Half* from = a + (int64_t(batch) * T + min(row + i % 2 * 8, T - 1)) * DEPTH;
      left[k][i] = *reinterpret_cast<const uint32_t*>(from + k * 16 + i / 2 * 8 + column);
    }

  float d[N / 2];
#pragma unroll
  for (int i = 0; i < N / 2; i++) d[i] = 1;  // which the first step must not add to
  full.wait(0);
  __syncwarp();
  fence_registers(d);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < DEPTH; k += 16) {
    const uint64_t b = RIGHT_K ? box_descriptor<true>(boxes + k / BOX, k % BOX) : box_descriptor<false, ROWS>(boxes, k);
    wgmma_rs<Half, N, RIGHT_K>(d, left[k / 16], b, k > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_registers(d);
#pragma unroll
  for (int i = 0; i < N / 2; i++)
    if (const int at = row + i / 2 % 2 * 8; at < T)
      out[(int64_t(batch) * T + at) * pitch + first + i / 4 * 8 + column + i % 2] = d[i];
}

template <bool RIGHT_K, int... N>
void multiply_at(Queue& queue, const Half* a, const CUtensorMap& right, float* out, int B, int T) {
  constexpr int bytes = DEPTH * WIDEST * sizeof(Half) + sizeof(Mbarrier);
  int first = 0;
  ((queue.launch(multiply<N, RIGHT_K>, B * ceil_div(T, 64), 128, bytes, a, right, out, first, (N + ...), T),
    first += N), ...);
}

template <int RANK>
struct Sizes { int64_t of[RANK]; };

// A cluster copies 64 rows of 72 columns. Block 0 multicasts one box. Block 1 loads the other, and stores both.
template <int RANK>
__global__ void __cluster_dims__(2)
copy(const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to, const Sizes<RANK> sizes) {
  __shared__ Box boxes[2];
  __shared__ Mbarrier full;
  int64_t at[RANK] = {}, next[RANK] = {}, rest = blockIdx.x / 2, tiles = ceil_div(sizes.of[RANK - 2], 64);
  at[RANK - 2] = next[RANK - 2] = rest % tiles * 64, rest /= tiles;
#pragma unroll
  for (int axis = RANK - 3; axis >= 0; axis--) at[axis] = next[axis] = rest % sizes.of[axis], rest /= sizes.of[axis];
  next[RANK - 1] = BOX;

  const bool stores = cluster_rank() == 1;
  if (threadIdx.x == 0) {
    full.init(1);
    fence_proxy_async();
    fence_mbarrier_init();
    tma_prefetch(from, next);
  }
  __syncwarp();
  cluster_arrive();
  cluster_wait();
  if (threadIdx.x == 0) {
    full.arrive_expect_tx((1 + stores) * sizeof(Box));
    if (stores) tma_load(boxes + 1, from, next, full);
    else tma_load(boxes, from, at, full, 0b11);
    full.wait(0);
    if (stores) {
      tma_store(boxes, to, at);
      tma_store(boxes + 1, to, next);
      tma_store_commit();
      tma_store_wait<0>();
    }
  }
  __syncwarp();
  cluster_arrive();
  cluster_wait();
}

// Without `strides`, `to` is contiguous like `from`.
template <int RANK>
void copy_as(cudaStream_t stream, const Half* from, Half* to, Sizes<RANK> sizes, Sizes<RANK - 1> strides = {}) {
  int64_t box[RANK], clusters = ceil_div(sizes.of[RANK - 2], 64);
  for (int axis = 0; axis < RANK; axis++) box[axis] = axis < RANK - 2 ? 1 : BOX;
  for (int axis = 0; axis < RANK - 2; axis++) clusters *= sizes.of[axis];
  const CUtensorMap target =
      strides.of[0] ? make_tensor_map(to, sizes.of, strides.of, box) : make_tensor_map(to, sizes.of, box);
  copy<RANK><<<2 * clusters, 32, 0, stream>>>(make_tensor_map(from, sizes.of, box), target, sizes);
}

}  // namespace kforge::mine

extern "C" void launch(const Half* a, const Half* k, const Half* v, const Half* u, float* scores, float* values,
                       Half* copies, Half* turned, int B, int T, void* workspace, cudaStream_t stream) {
  using namespace kforge;
  using namespace kforge::mine;
  Queue queue{workspace, stream};
  const CUtensorMap k_map = make_tensor_map(k, {B, WIDEST, TERMS}, {WIDEST * DEPTH, DEPTH}, {1, WIDEST, BOX});
  multiply_at<true, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256>(queue, a, k_map, scores, B, T);
  const CUtensorMap v_map = make_tensor_map(v, {B, TERMS, WIDEST}, {1, DEPTH, BOX});
  multiply_at<false, 64, 128, 192, 256>(queue, a, v_map, values, B, T);

  const int64_t count = int64_t(B) * 6 * T * 72;
  copy_as<2>(stream, u, copies, {{B * 6 * T, 72}});
  copy_as<3>(stream, u, copies + count, {{B * 6, T, 72}});
  copy_as<4>(stream, u, copies + 2 * count, {{B, 6, T, 72}});
  copy_as<5>(stream, u, turned, {{B, 2, 3, T, 72}}, {{T * 6 * 72, 3 * 72, 72, 6 * 72}});
}
