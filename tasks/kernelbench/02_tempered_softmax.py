"""A softmax of each row, at a temperature."""

import torch
from torch import nn

rows, classes = 2048, 1000


class Model(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, logits):
        return torch.softmax(logits / self.temperature, dim=1)


def get_inputs():
    return [torch.rand(rows, classes)]


def get_init_inputs():
    return [0.7]
