"""A layer norm of the sum of two streams of tokens."""

import torch
from torch import nn

sequences, tokens, width = 8, 256, 768


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x, residual):
        return self.norm(x + residual)


def get_inputs():
    return [torch.randn(sequences, tokens, width), torch.randn(sequences, tokens, width)]


def get_init_inputs():
    return [width]
