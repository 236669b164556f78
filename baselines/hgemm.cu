// Plain baseline for hgemm: y = x @ w.T from shared-memory tiles, with float32 sums and no tensor cores.
#include "plain.cuh"

extern "C" size_t workspace_bytes(int M, int N, int K) { return plain::product_bytes(M, N, K); }

extern "C" void launch(const __half* x, const __half* w, __half* y, int M, int N, int K, void* workspace,
                       cudaStream_t stream) {
  plain::multiply<__half>({x, K, 1}, {w, K, 1}, {y}, M, N, K, static_cast<float*>(workspace), stream);
}
