// Threads that work together, rightly and wrongly.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

namespace cg = cooperative_groups;
constexpr unsigned ALL = ~0u;

// Each call fills the next row of the output, a value for each thread.
struct Rows {
  float* y;
  __device__ void operator()(float value) { y[threadIdx.x] = value, y += blockDim.x; }
};

__global__ void warps(Rows row) {
  const int t = threadIdx.x;
  row(__shfl_sync(ALL, t, 11, 8));
  row(__shfl_up_sync(ALL, float(t), 3, 16));
  row(__shfl_down_sync(ALL, double(t), 3));
  row(__shfl_xor_sync(ALL, __half(t), 5));
  row(__ballot_sync(ALL, t % 3 == 0) & 0xffff);
  row(__any_sync(ALL, t == 40) + 2 * __all_sync(ALL, t < 40));
  row(__popc(__match_any_sync(ALL, t / 5)));
  row(__reduce_max_sync(ALL, -t) + __reduce_add_sync(ALL, 1u));
  row(t % 32 < 8 ? __shfl_sync(0xff, t, 0) : __shfl_sync(~0xffu, t, 31));
  row(t % 4 ? __popc(__activemask()) : 0);
  row(__syncthreads_count(t % 2) + 100 * __syncthreads_or(t == 63) + 1000 * __syncthreads_and(t < 63));
}

__global__ void groups(Rows row) {
  const cg::thread_block block = cg::this_thread_block();
  const cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
  const int t = block.thread_rank();
  row(tile.meta_group_rank() * 100 + tile.thread_rank());
  row(cg::reduce(tile, t, cg::plus<int>()));
  row(cg::exclusive_scan(tile, 2));
  row(tile.shfl_down(t, 2));
  row(tile.ballot(t % 2));
  block.sync();
  row(t % 2 ? cg::coalesced_threads().thread_rank() : 0);
}

template <class T>
__global__ void declarations(float* y) {
  static __shared__ T first[64], second[2][32];
  __shared__ alignas(16) struct { float value; } one;
  float __shared__ __align__(128) aligned[3];
  extern __shared__ __align__(16) unsigned char bytes[];
  const int t = threadIdx.x;
  first[t] = t, second[t / 32][t % 32] = 2 * t, bytes[t] = 1, one.value = sizeof first;
  __syncthreads();
  const auto by_copy = [=] { first[t] += second[1][31] + bytes[63 - t]; };
  by_copy();
  __syncthreads();
  y[t] = first[63 - t] + one.value + __cvta_generic_to_shared(aligned) % 128;
}

__global__ void early_exit(float* y) {
  __shared__ int values[40];
  if (threadIdx.x >= 40) return;
  values[threadIdx.x] = threadIdx.x;
  __syncthreads();
  y[threadIdx.x] = __shfl_xor_sync(ALL, values[39 - threadIdx.x], 1);
}

__global__ void neighbours(float* y, bool synchronised) {
  __shared__ float values[32];
  values[threadIdx.x] = threadIdx.x;
  if (synchronised) __syncwarp();
  y[threadIdx.x] = values[(threadIdx.x + 1) % 32];
}

__global__ void stale_shared(float* y) {
  __shared__ float value;
  y[blockIdx.x] = value;
  value = 1;
}

__global__ void in_step(float* y) {
  __shared__ volatile float sums[64];
  sums[threadIdx.x] = threadIdx.x;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  for (int step = 32; step; step /= 2) sums[threadIdx.x] = sums[threadIdx.x] + sums[threadIdx.x + step];
  if (threadIdx.x == 0) *y = sums[0];
}

__global__ void producer_and_consumer(float* y) {
  __shared__ float values[32];
  for (int round = 0; round < 3; round++)
    if (threadIdx.x < 32) {
      values[threadIdx.x] = threadIdx.x + round;
      asm volatile("bar.arrive 1, 64;\n bar.sync %0, 64;" ::"r"(2) : "memory");
    } else if (threadIdx.x < 64) {
      asm volatile("bar.sync 1, 64;" ::: "memory");
      y[threadIdx.x - 32] += values[63 - threadIdx.x];
      asm volatile("bar.arrive 2, 64;" ::: "memory");
    }
  __syncthreads();
}

__global__ void atomics(float* y) {
  __shared__ int largest, lock, guarded;
  __shared__ unsigned wrapped;
  __shared__ __nv_bfloat162 pair;
  if (threadIdx.x == 0) largest = lock = guarded = wrapped = 0, pair = __float2bfloat162_rn(0);
  __syncthreads();
  atomicMax(&largest, threadIdx.x), atomicInc(&wrapped, 9), atomicAdd(&pair, {1.f, 2.f}), atomicAdd(y, 0.5f);
  while (atomicCAS(&lock, 0, 1)) {}
  const int before = guarded;
  __nanosleep(1);
  guarded = before + 1;
  atomicExch(&lock, 0);
  __syncthreads();
  y[1] = largest, y[2] = wrapped, y[3] = pair.y, y[4] = guarded;
}

// Each block waits for the one before it, and keeps its own shared memory meanwhile.
__global__ void look_back(volatile float* y) {
  __shared__ float own;
  if (threadIdx.x == 1) own = blockIdx.x + 1;
  __syncthreads();
  if (threadIdx.x == 0) {
    while (blockIdx.x && y[blockIdx.x - 1] == 0) {}
    y[blockIdx.x] = own + (blockIdx.x ? y[blockIdx.x - 1] : 0);
  }
  __syncthreads();
}

__device__ unsigned finished;
__global__ void last_block(float* y) {
  y[1 + blockIdx.x] = blockIdx.x;
  __threadfence();
  if (atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1)
    for (int i = 0; i < gridDim.x; i++) *y += __ldcg(y + 1 + i);
}

__global__ void waits_for_ever(volatile float* y) {
  while (*y == 0) {}
}

LAUNCH {
  TEST(waits_for_ever) waits_for_ever<<<2, 32>>>(y);
  TEST(warps) warps<<<1, 64>>>({y});
  TEST(groups) groups<<<1, 64>>>({y});
  TEST(declarations) declarations<float><<<2, 64, 64>>>(y), declarations<short><<<2, 64, 64>>>(y + 64);
  TEST(early_exit) early_exit<<<1, 100>>>(y);
  TEST(neighbours) neighbours<<<1, 32>>>(y, n);
  TEST(stale_shared) stale_shared<<<64, 1>>>(y);
  TEST(in_step) in_step<<<1, 64>>>(y);
  TEST(producer_and_consumer) producer_and_consumer<<<1, 96>>>(y);
  TEST(atomics) atomics<<<1, 64>>>(y);
  TEST(look_back) look_back<<<64, 64>>>(y);
  TEST(last_block) last_block<<<10, 1>>>(y);
}
