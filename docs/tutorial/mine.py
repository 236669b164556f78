"""The same in Triton: one program for each row, which it reads twice."""

import torch
import triton
import triton.language as tl


@triton.jit
def normalise(x, bias, y, C, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * C
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, C, BLOCK):
        at = start + tl.arange(0, BLOCK)
        v = tl.load(x + row + at, at < C, 0.0) + tl.load(bias + at, at < C, 0.0)
        squares += v * v
    scale = 1 / tl.sqrt(tl.sum(squares) + eps)
    for start in range(0, C, BLOCK):
        at = start + tl.arange(0, BLOCK)
        v = tl.load(x + row + at, at < C) + tl.load(bias + at, at < C)
        tl.store(y + row + at, v * scale, at < C)


def unit_rows(x, bias, eps):
    y = torch.empty_like(x)
    normalise[(len(x),)](x, bias, y, x.shape[1], eps, BLOCK=128)
    return y
