// Plain baseline for stencil_3d: a thread for each point, which leaves the reuse of its neighbours to the caches.
#include <cuda_runtime.h>

#include <cstdint>

namespace {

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
  const int64_t points = int64_t(Z) * Y * X;
  stencil<<<(points - 1) / kThreads + 1, kThreads, 0, stream>>>(u, v, points, Y, X, center, side);
}
