"""A 3 x 3 convolution, a ReLU and a 2 x 2 maximum."""

import torch
import torch.nn.functional as F
from torch import nn

images, channels, filters, side = 16, 8, 16, 64


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, kernel_size=3, padding=1)

    def forward(self, x):
        return F.max_pool2d(F.relu(self.conv(x)), 2)


def get_inputs():
    return [torch.rand(images, channels, side, side)]


def get_init_inputs():
    return [channels, filters]
