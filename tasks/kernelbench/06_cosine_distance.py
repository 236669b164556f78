"""A loss: the mean cosine distance between pairs of rows."""

import torch
from torch import nn

pairs, width = 4096, 512


class Model(nn.Module):
    def forward(self, a, b):
        cosine = (a * b).sum(dim=1) / (a.norm(dim=1) * b.norm(dim=1) + 1e-8)
        return (1 - cosine).mean()


def get_inputs():
    return [torch.rand(pairs, width), torch.rand(pairs, width)]


def get_init_inputs():
    return []
