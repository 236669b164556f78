"""A matrix product with an inner size that is no multiple of a tile."""

import torch
from torch import nn

rows, inner, columns = 1024, 520, 768


class Model(nn.Module):
    def forward(self, left, right):
        return left @ right


def get_inputs():
    return [torch.rand(rows, inner), torch.rand(inner, columns)]


def get_init_inputs():
    return []
