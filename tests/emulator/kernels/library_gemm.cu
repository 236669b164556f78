// The device library's tensor-core GEMM on two n x n matrices of bfloat16, which lie in x one after the other.
#include <kforge/gemm_mma.cuh>

using bf16 = __nv_bfloat16;
using Gemm = kforge::MmaGemm<kforge::Operands<bf16, kforge::Major::K, bf16, kforge::Major::MN>, 64, 64, 32, 3>;

struct Store {
  float* y;
  int n;
  struct Inputs {};
  template <class At>
  __device__ Inputs load(const At&) const { return {}; }
  __device__ void apply(const kforge::Span& at, const kforge::Values<float>& total, const Inputs&) const {
    at.store(y + at.row * n, total);
  }
};

__global__ void product(const Store store, const Gemm::Arguments arguments) { Gemm::run(arguments, store); }

LAUNCH {
  kforge::Queue queue(nullptr, stream);
  const bf16* left = reinterpret_cast<const bf16*>(x);
  Gemm::launch(queue, product, Store{y, n}, left, left + n * n, {1, n, n, n}, 1);
}
