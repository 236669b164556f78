// Pre-transposed weights: they then run along the output's rows, so a thread reads four of them at once from its tile.
// A plain baseline for mlp_forward_fp32. The transposes are part of the launch, and so of its time.
#include "tiles.cuh"
#include "transpose.cuh"

extern "C" size_t workspace_bytes(int B, int I, int H, int O) { return sizeof(float) * H * (size_t(I) + O); }

extern "C" void launch(const float* x, const float* w1, const float* b1, const float* w2, const float* b2, float* h,
                       float* y, int B, int I, int H, int O, void* workspace, cudaStream_t stream) {
  float *w1t = static_cast<float*>(workspace), *w2t = w1t + int64_t(I) * H;
  transpose(w1, w1t, H, I, stream);
  transpose(w2, w2t, O, H, stream);
  multiply<kAlongColumns>({x, I, 1}, {w1t, 1, H}, h, B, H, I, stream);
  finish(h, AddBias{b1, true}, B, H, stream);
  multiply<kAlongColumns>({h, H, 1}, {w2t, 1, O}, y, B, O, H, stream);
  finish(y, AddBias{b2, false}, B, O, stream);
}
