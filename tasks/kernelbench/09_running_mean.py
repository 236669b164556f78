"""The mean of each row up to every position. The built-in Coder has no scan, so this one is for a model."""

import torch
from torch import nn

rows, steps = 1024, 2048


class Model(nn.Module):
    def forward(self, x):
        return x.cumsum(dim=1) / torch.arange(1, x.shape[1] + 1, device=x.device)


def get_inputs():
    return [torch.rand(rows, steps)]


def get_init_inputs():
    return []
