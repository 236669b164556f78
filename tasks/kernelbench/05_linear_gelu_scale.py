"""A linear layer, the tanh form of GELU, and a learned scale for each feature."""

import torch
import torch.nn.functional as F
from torch import nn

rows, features, units = 2048, 256, 512


class Model(nn.Module):
    def __init__(self, features, units):
        super().__init__()
        self.linear = nn.Linear(features, units)
        self.gain = nn.Parameter(torch.full((units,), 0.5))

    def forward(self, x):
        return F.gelu(self.linear(x), approximate="tanh") * self.gain


def get_inputs():
    return [torch.rand(rows, features)]


def get_init_inputs():
    return [features, units]
