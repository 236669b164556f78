"""A linear layer and dropout. Its output is random, so kforge refuses it, and it counts as not solved."""

import torch
from torch import nn

rows, features, units = 1024, 256, 256


class Model(nn.Module):
    def __init__(self, features, units, rate):
        super().__init__()
        self.linear = nn.Linear(features, units)
        self.dropout = nn.Dropout(rate)

    def forward(self, x):
        return self.dropout(self.linear(x))


def get_inputs():
    return [torch.rand(rows, features)]


def get_init_inputs():
    return [features, units, 0.1]
