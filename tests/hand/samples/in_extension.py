from pathlib import Path

import torch
from torch.utils.cpp_extension import load_inline

# The launches name no stream, as in most extensions.
CUDA = """
#include "rows.cuh"

void run_forward(const float* x, const float* w, float* y, int R, int C, float eps) {
  forward_rows<<<R, 256>>>(x, w, y, C, eps);
}

void run_backward(const float* x, const float* w, const float* dy, float* dx, int R, int C, float eps) {
  backward_rows<<<R, 256>>>(x, w, dy, dx, C, eps);
}
"""
CPP = """
#include <torch/python.h>

void run_forward(const float*, const float*, float*, int, int, float);
void run_backward(const float*, const float*, const float*, float*, int, int, float);

at::Tensor forward(at::Tensor x, at::Tensor w, double eps) {
  at::Tensor y = at::empty_like(x);
  run_forward(x.data_ptr<float>(), w.data_ptr<float>(), y.data_ptr<float>(), x.size(0), x.size(1), eps);
  return y;
}

at::Tensor backward(at::Tensor x, at::Tensor w, at::Tensor dy, double eps) {
  at::Tensor dx = at::empty_like(x);
  run_backward(x.data_ptr<float>(), w.data_ptr<float>(), dy.data_ptr<float>(), dx.data_ptr<float>(), x.size(0),
               x.size(1), eps);
  return dx;
}
"""
rows = load_inline(
    "rows",
    CPP,
    CUDA,
    functions=["forward", "backward"],
    extra_include_paths=[str(Path(__file__).parent)],
    no_implicit_headers=True,
)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, eps):
        context.save_for_backward(x, w)
        context.eps = eps
        return rows.forward(x, w, eps)

    @staticmethod
    def backward(context, dy):
        return rows.backward(*context.saved_tensors, dy.contiguous(), context.eps), None, None
