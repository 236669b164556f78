// A kernel as a person writes it with the device library: one product with a bias, an activation, a residual, two
// outputs, and the sums of one of them along its rows and its columns.
#include "kforge/gemm_wgmma.cuh"
#include "kforge/staged.cuh"

using namespace kforge;
using Gemm = WgmmaGemm<Operands<__half, Major::K, __half, Major::K>, 128, 160, 3, false, Staged<160, 2, true, BOTH_SUMS>>;

struct Layer {
  const __half *b, *r;
  __half *y, *z;
  int64_t N;

  struct Inputs { Packed<__half> b, r; };
  template <class At>
  KFORGE_DEVICE Inputs load(const At& at) const { return {at.load(b), at.load_source(r + at.row * N)}; }

  template <class At>
  KFORGE_DEVICE Values<float> apply(const At& at, const Values<float>& total, const Inputs& in) const {
    Values<float> before, after;
#pragma unroll
    for (int i = 0; i < SPAN; i++) before[i] = total[i] + in.b[i], after[i] = fmaxf(before[i], 0) + in.r[i];
    at.store_result(0, y + at.row * N, after);
    at.store_result(1, z + at.row * N, before);
    return after;
  }
};

struct Store {
  __half* to;
  struct Inputs {};
  KFORGE_DEVICE Inputs load(const Span&) const { return {}; }
  KFORGE_DEVICE void apply(const Span& at, const Values<float>& total, const Inputs&) const { at.store(to, total); }
};

__global__ void __launch_bounds__(Gemm::THREADS, Gemm::BLOCKS)
product(const Layer layer, const __grid_constant__ Gemm::Arguments arguments) {
  Gemm::run(arguments, layer);
}

__global__ void finish(const Store store, const Columns parts) { reduce_partials<Sum<float>>(parts, blockIdx.x, store); }

size_t enqueue(Queue queue, const __half* x, const __half* w, Layer layer, __half* rows, __half* columns, int M, int K) {
  const Product job = Gemm::launch(queue, product, layer, x, w, {1, M, layer.N, K}, {1, 8, {2, 1}},
                                   {layer.r, {layer.y, layer.z}});
  queue.launch(finish, job.row_sums_stage().blocks(), Columns::THREADS, 0, Store{rows}, job.row_sums_stage());
  queue.launch(finish, job.column_sums_stage().blocks(), Columns::THREADS, 0, Store{columns}, job.column_sums_stage());
  return queue.bytes_taken();
}

extern "C" size_t workspace_bytes(int M, int N, int K) { return enqueue({}, {}, {}, {{}, {}, {}, {}, N}, {}, {}, M, K); }

extern "C" void launch(const __half* x, const __half* w, const __half* b, const __half* r, __half* y, __half* z,
                       __half* rows, __half* columns, int M, int N, int K, void* workspace, cudaStream_t stream) {
  enqueue({workspace, stream}, x, w, {b, r, y, z, N}, rows, columns, M, K);
}
