import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def forward_rows(x, w, y, scales, C, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, C, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * C + at, at < C, 0.0)
        squares += values * values
    scale = 1 / tl.sqrt(tl.sum(squares) / C + eps)
    tl.store(scales + row, scale)
    for start in range(0, C, BLOCK):
        at = start + tl.arange(0, BLOCK)
        result = tl.load(x + row * C + at, at < C) * scale * tl.load(w + at, at < C)
        tl.store(y + row * C + at, result, at < C)


@triton.jit
def backward_rows(x, w, scales, dy, dx, C, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    scale = tl.load(scales + row)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, C, BLOCK):
        at = start + tl.arange(0, BLOCK)
        given = tl.load(dy + row * C + at, at < C, 0.0) * tl.load(w + at, at < C, 0.0)
        products += given * tl.load(x + row * C + at, at < C, 0.0)
    along = tl.sum(products) / C * scale * scale
    for start in range(0, C, BLOCK):
        at = start + tl.arange(0, BLOCK)
        given = tl.load(dy + row * C + at, at < C) * tl.load(w + at, at < C)
        tl.store(dx + row * C + at, scale * (given - along * tl.load(x + row * C + at, at < C)), at < C)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, eps):
        assert x.is_cuda
        y, scales = torch.empty_like(x), torch.empty(len(x), device="cuda")
        forward_rows[(len(x),)](x, w, y, scales, x.shape[1], eps, BLOCK)
        context.save_for_backward(x, w, scales)
        return y

    @staticmethod
    def backward(context, dy):
        x, w, scales = context.saved_tensors
        dx = torch.empty(x.shape, device="cuda")
        backward_rows[(len(x),)](x, w, scales, dy.contiguous(), dx, x.shape[1], BLOCK)
        return dx, None, None


def norm(x, w, eps):
    return Norm.apply(x, w, eps)
