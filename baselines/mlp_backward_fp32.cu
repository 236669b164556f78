// Plain baseline for mlp_backward_fp32: four products from shared-memory tiles and two column sums, with no tensor
// cores. The workspace holds dh, and then the parts of whichever sum is being split over blocks.
#include "plain.cuh"

using namespace plain;

static size_t dh_bytes(int64_t B, int64_t H) { return ceil_div(B * H * sizeof(float), 256) * 256; }

extern "C" size_t workspace_bytes(int B, int I, int H, int O) {
  return dh_bytes(B, H) + std::max({product_bytes(B, H, O), product_bytes(B, I, H), product_bytes(H, I, B),
                                    product_bytes(O, H, B), column_bytes(B, H), column_bytes(B, O)});
}

extern "C" void launch(const float* x, const float* h, const float* w1, const float* w2, const float* dy, float* dx,
                       float* dw1, float* db1, float* dw2, float* db2, int B, int I, int H, int O, void* workspace,
                       cudaStream_t stream) {
  float* dh = static_cast<float*>(workspace);
  float* partials = reinterpret_cast<float*>(static_cast<char*>(workspace) + dh_bytes(B, H));
  const Output<float> masked = {dh, nullptr, false, h};
  multiply<float>({dy, O, 1}, {w2, 1, H}, masked, B, H, O, partials, stream);  // dh = (dy @ w2) * (h > 0)
  multiply<float>({dh, H, 1}, {w1, 1, I}, {dx}, B, I, H, partials, stream);    // dx = dh @ w1
  multiply<float>({dh, 1, H}, {x, 1, I}, {dw1}, H, I, B, partials, stream);    // dw1 = dh.T @ x
  multiply<float>({dy, 1, O}, {h, 1, H}, {dw2}, O, H, B, partials, stream);    // dw2 = dy.T @ h
  sum_columns(dh, db1, B, H, partials, stream);
  sum_columns(dy, db2, B, O, partials, stream);
}
