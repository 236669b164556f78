#include <torch/extension.h>

#include "rows.cuh"

torch::Tensor rms_norm_rows(torch::Tensor x, torch::Tensor w, double eps) {
  torch::Tensor y = torch::empty_like(x);
  forward_rows<<<x.size(0), 256>>>(x.data_ptr<float>(), w.data_ptr<float>(), y.data_ptr<float>(), x.size(1), eps);
  return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &rms_norm_rows); }
