// design: cluster-cached warp scan
// A cluster holds part of x in distributed shared memory, which takes gathers off L2; each warp scans an equal run of nonzeros.
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace {

constexpr int CLUSTER = 8;  // tune: 1, 2, 4, 8, 16
constexpr int SHARED_KB = 164;  // tune: 100, 132, 164, 196
constexpr int THREADS = 1024;  // tune: 512, 1024

constexpr int CHUNKS = 2;
constexpr int TILE = CHUNKS * 128;  // entries that a warp takes at a time
constexpr int FAST_BYTES = (SHARED_KB - 1) * 1024;
constexpr int FAST_SLICE = FAST_BYTES / 4 - (THREADS / 32) * TILE;
constexpr int PLAIN_THREADS = 256;
constexpr int MAX_WARPS = 8192;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ __forceinline__ void load_columns(int4 (&col)[CHUNKS], const int32_t* __restrict__ columns, unsigned base,
                                             unsigned nnz, int lane) {
  const int32_t* cp = columns + base;
  const int count = int(nnz - base);
  if (count >= TILE) {
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) col[c] = __ldcs(reinterpret_cast<const int4*>(cp) + lane + c * 32);
  } else {
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      const int e = (lane + c * 32) * 4;
      col[c].x = e < count ? cp[e] : 0;
      col[c].y = e + 1 < count ? cp[e + 1] : 0;
      col[c].z = e + 2 < count ? cp[e + 2] : 0;
      col[c].w = e + 3 < count ? cp[e + 3] : 0;
    }
  }
}

__device__ __forceinline__ void load_values(float4 (&p)[CHUNKS], const float* __restrict__ values, unsigned base,
                                            unsigned nnz, int lane) {
  const float* vp = values + base;
  const int count = int(nnz - base);
  if (count >= TILE) {
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) p[c] = __ldcs(reinterpret_cast<const float4*>(vp) + lane + c * 32);
  } else {
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      const int e = (lane + c * 32) * 4;
      p[c].x = e < count ? vp[e] : 0.0f;
      p[c].y = e + 1 < count ? vp[e + 1] : 0.0f;
      p[c].z = e + 2 < count ? vp[e + 2] : 0.0f;
      p[c].w = e + 3 < count ? vp[e + 3] : 0.0f;
    }
  }
}

// x[column] is a + b. The two loads have their own registers, so that neither waits for the other.
template <int CL, int SLICE>
__device__ __forceinline__ void gather(float& a, float& b, const float* __restrict__ x, unsigned slice_address,
                                       int column) {
  const unsigned c = unsigned(column);
  if constexpr (SLICE == 0) {
    a = __ldg(x + c);
    b = 0.0f;
  } else if constexpr (CL == 1) {
    asm volatile(
        "{\n"
        ".reg .pred p;\n"
        "setp.lt.u32 p, %2, %3;\n"
        "mov.f32 %0, 0f00000000;\n"
        "mov.f32 %1, 0f00000000;\n"
        "@!p ld.global.nc.f32 %0, [%4];\n"
        "@p ld.shared.f32 %1, [%5];\n"
        "}\n"
        : "=&f"(a), "=&f"(b)
        : "r"(c), "n"(SLICE), "l"(x + c), "r"(slice_address + c * 4u));
  } else {
    // Lines of 128 bytes are dealt out to the blocks in turn.
    const unsigned owner = (c >> 5) & unsigned(CL - 1);
    const unsigned index = c < unsigned(CL * SLICE) ? ((c / unsigned(32 * CL)) << 5) | (c & 31u) : 0u;
    asm volatile(
        "{\n"
        ".reg .pred p;\n"
        ".reg .u32 remote;\n"
        "setp.lt.u32 p, %2, %3;\n"
        "mapa.shared::cluster.u32 remote, %5, %6;\n"
        "mov.f32 %0, 0f00000000;\n"
        "mov.f32 %1, 0f00000000;\n"
        "@!p ld.global.nc.f32 %0, [%4];\n"
        "@p ld.shared::cluster.f32 %1, [remote];\n"
        "}\n"
        : "=&f"(a), "=&f"(b)
        : "r"(c), "n"(CL * SLICE), "l"(x + c), "r"(slice_address + index * 4u), "r"(owner));
  }
}

__device__ __forceinline__ void cluster_barrier() {
  asm volatile("barrier.cluster.arrive;\n"
               "barrier.cluster.wait;\n" ::
                   : "memory");
}

// Where a row ends. Rows past the last never end.
__device__ __forceinline__ unsigned end_of_row(const int32_t* __restrict__ offsets, unsigned row, unsigned rows) {
  return row < rows ? unsigned(__ldg(offsets + row + 1)) : 0xffffffffu;
}

// A warp writes the rows that end in its run, and leaves the sum of the unfinished one as a carry.
template <int BLOCK, int CL, int SLICE>
__global__ void __launch_bounds__(BLOCK, 1)
    spmv_runs(const int32_t* __restrict__ offsets, const int32_t* __restrict__ columns,
              const float* __restrict__ values, const float* __restrict__ x, float* __restrict__ y,
              int2* __restrict__ carries, unsigned rows, unsigned nnz, unsigned tiles) {
  extern __shared__ float4 shared4[];
  constexpr int WARPS = BLOCK / 32;
  const int tid = threadIdx.x;
  const int lane = tid & 31;
  const int warp = tid >> 5;

  asm volatile("griddepcontrol.launch_dependents;");

  const unsigned slice_address = unsigned(__cvta_generic_to_shared(shared4));
  if constexpr (SLICE > 0) {  // the host has checked that C >= CL * SLICE
    unsigned rank = 0;
    if constexpr (CL > 1) asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    for (unsigned i = tid; i < unsigned(SLICE / 4); i += BLOCK) {
      const float* source = x + (((i >> 3) * CL + rank) * 32u + (i & 7u) * 4u);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(slice_address + i * 16u), "l"(source) : "memory");
    }
  }

  // The flags and the sums take turns in the warp's scratch.
  float4* sums4 = shared4 + SLICE / 4 + warp * (TILE / 4);
  const float* sums = reinterpret_cast<const float*>(sums4);
  unsigned* flags4 = reinterpret_cast<unsigned*>(sums4);
  unsigned char* flags = reinterpret_cast<unsigned char*>(sums4);

  const unsigned id = blockIdx.x * WARPS + warp;
  const unsigned all_warps = gridDim.x * WARPS;
  const unsigned begin = unsigned(uint64_t(tiles) * id / all_warps) * TILE;
  const unsigned end = unsigned(uint64_t(tiles) * (id + 1) / all_warps) * TILE;

  int4 col[CHUNKS];
  load_columns(col, columns, begin, nnz, lane);

  // The first row that ends after `begin`. The first run also takes the leading empty rows.
  unsigned row = 0;
  if (begin > 0) {
    unsigned hi = rows - 1;
    while (row < hi) {
      const unsigned step = (hi - row) / 32 + 1;
      const unsigned probe = min(row + unsigned(lane) * step + step - 1, hi);
      const unsigned after = __ballot_sync(ALL_LANES, unsigned(__ldg(offsets + probe + 1)) > begin);
      row += unsigned(__ffs(int(after)) - 1) * step;
      hi = min(row + step - 1, hi);
    }
  }

  if constexpr (SLICE > 0) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    if constexpr (CL > 1) cluster_barrier();
  }

  const unsigned below = (1u << lane) - 1u;
  const unsigned up_to = below | (1u << lane);
  unsigned row_start = begin;  // where the current row's part in this run starts
  float run = 0.0f;            // and its sum so far

#pragma unroll 1
  for (unsigned base = begin; base < end; base += TILE) {
    const unsigned tile_end = min(base + unsigned(TILE), nnz);
    const unsigned ends0 = end_of_row(offsets, row + lane, rows);
    const unsigned ends1 = end_of_row(offsets, row + 32 + lane, rows);

    float4 p[CHUNKS];
    load_values(p, values, base, nnz, lane);

    float4 ga[CHUNKS], gb[CHUNKS];
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      gather<CL, SLICE>(ga[c].x, gb[c].x, x, slice_address, col[c].x);
      gather<CL, SLICE>(ga[c].y, gb[c].y, x, slice_address, col[c].y);
      gather<CL, SLICE>(ga[c].z, gb[c].z, x, slice_address, col[c].z);
      gather<CL, SLICE>(ga[c].w, gb[c].w, x, slice_address, col[c].w);
    }
    if (base + TILE < end) load_columns(col, columns, base + TILE, nnz, lane);

    // Mark the entry that follows each nonempty row.
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) flags4[lane + c * 32] = 0u;
    __syncwarp();
    {
      unsigned e = ends0, last = row_start;
#pragma unroll 1
      for (unsigned ahead = 32;; ahead += 32) {
        unsigned s = __shfl_up_sync(ALL_LANES, e, 1);
        if (lane == 0) s = last;
        if (e <= tile_end && e > s && e - base < unsigned(TILE)) flags[e - base] = 1;
        last = __shfl_sync(ALL_LANES, e, 31);
        if (last > tile_end) break;
        e = ahead == 32 ? ends1 : end_of_row(offsets, row + ahead + lane, rows);
      }
    }
    __syncwarp();
    unsigned f[CHUNKS];
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) f[c] = flags4[lane + c * 32];
    __syncwarp();

    // Segmented inclusive scan.
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      float4 q;
      q.x = p[c].x * (ga[c].x + gb[c].x);
      q.y = fmaf(p[c].y, ga[c].y + gb[c].y, (f[c] & 0x00000100u) ? 0.0f : q.x);
      q.z = fmaf(p[c].z, ga[c].z + gb[c].z, (f[c] & 0x00010000u) ? 0.0f : q.y);
      q.w = fmaf(p[c].w, ga[c].w + gb[c].w, (f[c] & 0x01000000u) ? 0.0f : q.z);
      const unsigned heads = __ballot_sync(ALL_LANES, f[c] != 0u);
      const int distance = lane - (31 - __clz(int((heads & up_to) | 1u)));
      float v = q.w;
#pragma unroll
      for (int d = 1; d < 32; d *= 2) {
        const float u = __shfl_up_sync(ALL_LANES, v, d);
        if (d <= distance) v += u;
      }
      const float left = __shfl_up_sync(ALL_LANES, v, 1);
      const float tail = __shfl_sync(ALL_LANES, v, 31);
      const float add = (lane ? left : 0.0f) + ((heads & below) == 0u ? run : 0.0f);
      run = heads ? tail : run + tail;
      if (!(f[c] & 0x000000ffu)) q.x += add;
      if (!(f[c] & 0x0000ffffu)) q.y += add;
      if (!(f[c] & 0x00ffffffu)) q.z += add;
      if (!f[c]) q.w += add;
      sums4[lane + c * 32] = q;
    }
    __syncwarp();

    // Write the rows that end in this tile.
    {
      unsigned e = ends0;
#pragma unroll 1
      for (bool first = true;; first = false) {
        unsigned s = __shfl_up_sync(ALL_LANES, e, 1);
        if (lane == 0) s = row_start;
        const bool done = e <= tile_end;
        if (done) {
          float result = 0.0f;
          if (e > s) result = sums[e - 1 - base];
          y[row + lane] = result;
        }
        const int n = __popc(__ballot_sync(ALL_LANES, done));
        const unsigned last = __shfl_sync(ALL_LANES, e, (n + 31) & 31);
        if (n > 0) row_start = last;
        row += n;
        if (n < 32) break;
        e = first ? ends1 : end_of_row(offsets, row + lane, rows);
      }
    }
    if (row_start == tile_end) run = 0.0f;
    __syncwarp();
  }

  if (lane == 0) carries[id] = make_int2(int(row), __float_as_int(run));

  // No block may leave while another can still read its slice.
  if constexpr (SLICE > 0 && CL > 1) {
    __syncwarp();
    cluster_barrier();
  }
}

// The carries' rows never fall, so those of one row are neighbours.
__global__ void __launch_bounds__(128) add_carries(const int2* carries, float* y, int count, int rows) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  const int i = blockIdx.x * 128 + threadIdx.x;
  const int lane = threadIdx.x & 31;
  int row = rows;
  float v = 0.0f;
  if (i < count) {
    const int2 carry = __ldcg(carries + i);
    row = carry.x;
    v = __int_as_float(carry.y);
  }
#pragma unroll
  for (int d = 1; d < 32; d *= 2) {
    const float u = __shfl_up_sync(ALL_LANES, v, d);
    const int other = __shfl_up_sync(ALL_LANES, row, d);
    if (lane >= d && other == row) v += u;
  }
  const int next = __shfl_down_sync(ALL_LANES, row, 1);
  if (row < rows && (lane == 31 || next != row)) atomicAdd(y + row, v);
}

}  // namespace

extern "C" size_t workspace_bytes(int, int, int) { return size_t(MAX_WARPS) * sizeof(int2); }

extern "C" void launch(const int32_t* offsets, const int32_t* columns, const float* values, const float* x, float* y,
                       int R, int C, int NNZ, void* workspace, cudaStream_t stream) {
  const unsigned tiles = NNZ > 0 ? unsigned(NNZ - 1) / TILE + 1 : 1;
  int2* carries = static_cast<int2*>(workspace);
  int device = 0, sms = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);

  int warps = 0;
  if (NNZ >= (1 << 21) && C >= CLUSTER * FAST_SLICE) {
    auto kernel = spmv_runs<THREADS, CLUSTER, FAST_SLICE>;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, FAST_BYTES);
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, SHARED_KB * 100 / 228);
    if (CLUSTER > 8) cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);

    int clusters = sms / CLUSTER;
    const int most = MAX_WARPS / (CLUSTER * (THREADS / 32));
    if (clusters > most) clusters = most;

    cudaLaunchAttribute attribute = {};
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim.x = CLUSTER;
    attribute.val.clusterDim.y = 1;
    attribute.val.clusterDim.z = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(clusters * CLUSTER);
    config.blockDim = dim3(THREADS);
    config.dynamicSmemBytes = FAST_BYTES;
    config.stream = stream;
    config.attrs = &attribute;
    config.numAttrs = CLUSTER > 1 ? 1 : 0;

    if (CLUSTER > 1 && clusters > 0) {
      int resident = 0;
      if (cudaOccupancyMaxActiveClusters(&resident, kernel, &config) != cudaSuccess) {
        cudaGetLastError();
        resident = 0;
      }
      if (clusters > resident) clusters = resident;
    }
    if (clusters > 0) {
      config.gridDim = dim3(clusters * CLUSTER);
      cudaLaunchKernelEx(&config, kernel, offsets, columns, values, x, y, carries, unsigned(R), unsigned(NNZ), tiles);
      warps = clusters * CLUSTER * (THREADS / 32);
    }
  }

  if (warps == 0) {  // the general path gathers everything from global memory
    constexpr int WARPS = PLAIN_THREADS / 32;
    int blocks = int((tiles + 4 * WARPS - 1) / (4 * WARPS));
    if (blocks > sms * 4) blocks = sms * 4;
    if (blocks > MAX_WARPS / WARPS) blocks = MAX_WARPS / WARPS;
    spmv_runs<PLAIN_THREADS, 1, 0><<<blocks, PLAIN_THREADS, WARPS * TILE * sizeof(float), stream>>>(
        offsets, columns, values, x, y, carries, unsigned(R), unsigned(NNZ), tiles);
    warps = blocks * WARPS;
  }

  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3((warps + 127) / 128);
  config.blockDim = dim3(128);
  config.stream = stream;
  config.attrs = &early;
  config.numAttrs = 1;
  cudaLaunchKernelEx(&config, add_carries, static_cast<const int2*>(carries), y, warps, R);
}
