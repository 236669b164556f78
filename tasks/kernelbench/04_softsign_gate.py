"""Elementwise work: one half of each row gates the other, through a softsign."""

import torch
import torch.nn.functional as F
from torch import nn

rows, width = 2048, 1024


class Model(nn.Module):
    def forward(self, x):
        value, gate = x.chunk(2, dim=-1)
        return value * F.softsign(gate)


def get_inputs():
    return [torch.randn(rows, 2 * width)]


def get_init_inputs():
    return []
