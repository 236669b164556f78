// design: float4 register tile
// A thread owns a float4 in RY rows and RZ planes and loads everything up front; short blocks sweep
// the grid in memory order, so halos hit the caches and DRAM sees each byte once.
#include <cuda_runtime.h>

#include <cstdint>

namespace {

constexpr int RY = 2;  // tune: 1, 2, 4
constexpr int RZ = 4;  // tune: 1, 2, 3, 4
constexpr int WARPS = 4;  // tune: 4, 8
constexpr int STREAM_STORES = 1;  // tune: 0, 1

constexpr int kTileThreads = 32 * WARPS;
constexpr int kRegisters = 4 * (RY * (RZ + 2) + 2 * RZ) + RY * RZ + (RY * RZ <= 2 ? 19 : 32);
constexpr int kFit = 65536 / (kTileThreads * kRegisters);
constexpr int kMinBlocks = kFit < 1 ? 1 : kFit;

__device__ __forceinline__ float4 load4(const float* p, bool ok) {
  float4 r = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
  if (ok) r = __ldg(reinterpret_cast<const float4*>(p));
  return r;
}

__global__ void __launch_bounds__(kTileThreads, kMinBlocks)
stencil_tile(const float* __restrict__ u, float* __restrict__ v, int Z, int Y, int X, float center, float side) {
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  const int x = int(blockIdx.x) * 128 + lane * 4;
  const int y0 = (int(blockIdx.y) * WARPS + warp) * RY;
  const int z0 = int(blockIdx.z) * RZ;
  const int plane = Y * X;
  const int64_t base = int64_t(z0) * plane + int64_t(y0) * X + x;
  const float* p = u + base;
  float* q = v + base;

  const bool x_ok = x < X;
  const bool edge_ok = (lane == 0 && x > 0) || (lane == 31 && x + 4 < X);
  const int edge_step = lane == 0 ? -1 : 4;

  bool y_ok[RY + 2], z_ok[RZ + 2];
#pragma unroll
  for (int j = 0; j < RY + 2; ++j) y_ok[j] = x_ok && unsigned(y0 + j - 1) < unsigned(Y);
#pragma unroll
  for (int k = 0; k < RZ + 2; ++k) z_ok[k] = unsigned(z0 + k - 1) < unsigned(Z);

  float4 c[RZ + 2][RY], above[RZ], below[RZ];
  float edge[RZ][RY];

#pragma unroll
  for (int k = 0; k < RZ + 2; ++k) {
#pragma unroll
    for (int j = 0; j < RY; ++j) c[k][j] = load4(p + ((k - 1) * plane + j * X), z_ok[k] && y_ok[j + 1]);
  }
#pragma unroll
  for (int k = 0; k < RZ; ++k) {
    above[k] = load4(p + (k * plane - X), z_ok[k + 1] && y_ok[0]);
    below[k] = load4(p + (k * plane + RY * X), z_ok[k + 1] && y_ok[RY + 1]);
#pragma unroll
    for (int j = 0; j < RY; ++j) {
      float e = 0.0f;
      if (edge_ok && z_ok[k + 1] && y_ok[j + 1]) e = __ldg(p + (k * plane + j * X + edge_step));
      edge[k][j] = e;
    }
  }

#pragma unroll
  for (int k = 0; k < RZ; ++k) {
#pragma unroll
    for (int j = 0; j < RY; ++j) {
      const float4 m = c[k + 1][j], back = c[k][j], front = c[k + 2][j];
      float4 up = above[k], down = below[k];
      if (j > 0) up = c[k + 1][j > 0 ? j - 1 : 0];
      if (j + 1 < RY) down = c[k + 1][j + 1 < RY ? j + 1 : 0];
      float left = __shfl_up_sync(0xffffffffu, m.w, 1);
      float right = __shfl_down_sync(0xffffffffu, m.x, 1);
      left = lane == 0 ? edge[k][j] : left;
      right = lane == 31 ? edge[k][j] : right;
      float4 r;
      r.x = center * m.x + side * ((left + m.y) + (up.x + down.x) + (back.x + front.x));
      r.y = center * m.y + side * ((m.x + m.z) + (up.y + down.y) + (back.y + front.y));
      r.z = center * m.z + side * ((m.y + m.w) + (up.z + down.z) + (back.z + front.z));
      r.w = center * m.w + side * ((m.z + right) + (up.w + down.w) + (back.w + front.w));
      if (z_ok[k + 1] && y_ok[j + 1]) {
        float4* out = reinterpret_cast<float4*>(q + (k * plane + j * X));
        if (STREAM_STORES) {
          __stcs(out, r);
        } else {
          *out = r;
        }
      }
    }
  }
}

constexpr int kThreads = 256;

__global__ void stencil(const float* u, float* v, int64_t points, int Y, int X, float center, float side) {
  const int64_t at = int64_t(blockIdx.x) * kThreads + threadIdx.x, plane = int64_t(Y) * X;
  if (at >= points) return;
  const int x = at % X, y = at / X % Y;
  const float along_x = (x > 0 ? u[at - 1] : 0.0f) + (x + 1 < X ? u[at + 1] : 0.0f);
  const float along_y = (y > 0 ? u[at - X] : 0.0f) + (y + 1 < Y ? u[at + X] : 0.0f);
  const float along_z = (at >= plane ? u[at - plane] : 0.0f) + (at + plane < points ? u[at + plane] : 0.0f);
  v[at] = center * u[at] + side * (along_x + along_y + along_z);
}

}  // namespace

extern "C" void launch(const float* u, float* v, int Z, int Y, int X, float center, float side, void*,
                       cudaStream_t stream) {
  const int64_t plane = int64_t(Y) * X;
  const int gx = (X - 1) / 128 + 1, gy = (Y - 1) / (WARPS * RY) + 1, gz = (Z - 1) / RZ + 1;
  if (X % 4 == 0 && gy <= 65535 && gz <= 65535 && plane <= (int64_t(1) << 27)) {
    const dim3 grid(gx, gy, gz);
    stencil_tile<<<grid, kTileThreads, 0, stream>>>(u, v, Z, Y, X, center, side);
    return;
  }
  const int64_t points = plane * Z;
  const unsigned blocks = unsigned((points - 1) / kThreads + 1);
  stencil<<<blocks, kThreads, 0, stream>>>(u, v, points, Y, X, center, side);
}
