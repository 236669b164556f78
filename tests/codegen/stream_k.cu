// Walks stream-K's schedule as WgmmaGemm does, in persistent clusters with 16 rows a warp, but multiplies by FMAs.
#include "kforge/gemm/stream_k.cuh"

constexpr int BM = 32, BN = 16, BK = 4;

struct Store {
  float* y;
  int64_t columns;
  struct Inputs {};
  KFORGE_DEVICE Inputs load(const kforge::Span&) const { return {}; }
  KFORGE_DEVICE void apply(const kforge::Span& at, const kforge::Values<float>& total, Inputs) const {
    at.store(y + at.row * columns, total);
  }
};

__global__ void walk(const float* x, const float* w, float* y, const kforge::StreamedProduct job) {
  const int size = job.cluster.size(), top = threadIdx.x / 32 * 16, lane = threadIdx.x % 32;
  unsigned unit = blockIdx.x / size;
  do {
    const kforge::Tile tile = job.tile<BM, BN>(unit, kforge::ClusterCoord::of(blockIdx.x % size, job.cluster));
    float acc[BN / 2] = {};
    for (int i = 0; i < BN / 2; i++) {
      const int64_t row = tile.row + top + i / 2 % 2 * 8 + lane / 4;
      const int64_t column = tile.column + i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (row >= job.rows || column >= job.columns) continue;
      for (int k = tile.first * BK; k < tile.last * BK && k < job.k_size; k++)
        acc[i] += x[row * job.k_size + k] * w[column * job.k_size + k];
      if (tile.split < 0) y[row * job.columns + column] = acc[i];
    }
    if (tile.split >= 0) job.store_piece<BM, BN, 16, BN>(acc, tile, top, 0);
  } while (job.has(unit += gridDim.x / size));
}

__global__ void finish(float* y, const kforge::StreamedProduct job) { job.finish<BM, BN>(Store{y, job.columns}); }

size_t enqueue(int64_t M, int64_t N, int64_t K, const float* x, const float* w, float* y, kforge::Queue queue) {
  const kforge::Division division(1, 8, M % 2 ? kforge::Cluster{2, 1, 1} : kforge::Cluster{1, 2, 1});
  const auto job = kforge::StreamedProduct::divide<BM, BN, BK>(queue, {1, M, N, K}, division, 1);
  queue.launch(walk, job.grid * job.cluster.size(), BM * 2, 0, x, w, y, job);
  queue.launch(finish, job.finish_blocks<BM, BN>(), kforge::Columns::THREADS, 0, y, job);
  return queue.bytes_taken();
}
