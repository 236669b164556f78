// Padded tiles: a block shares its operands through shared memory, in rows of 33 floats that avoid bank conflicts.
// A plain baseline for mlp_backward_fp32.
#include "parameters.cuh"

extern "C" size_t workspace_bytes(int B, int I, int H, int O) { return sizeof(float) * B * H; }

extern "C" void launch(const float* x, const float* h, const float* w1, const float* w2, const float* dy, float* dx,
                       float* dw1, float* db1, float* dw2, float* db2, int B, int I, int H, int O, void* workspace,
                       cudaStream_t stream) {
  float* dh = static_cast<float*>(workspace);
  multiply({dy, O, 1}, {w2, 1, H}, dh, B, H, O, stream);
  finish(dh, MaskBy{h}, B, H, stream);
  multiply({dh, H, 1}, {w1, 1, I}, dx, B, I, H, stream);
  parameter_gradients(dh, x, dw1, db1, B, H, I, stream);
  parameter_gradients(dy, h, dw2, db2, B, O, H, stream);
}
