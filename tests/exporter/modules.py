"""Modules that do more than give values, for the tests of drop-ins."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Scaled(nn.Module):
    def __init__(self, width=16, eps=1e-5, scale=None):
        super().__init__()
        self.norm, self.fc, self.scale = nn.LayerNorm(width, eps), nn.Linear(width, width), scale or width**-0.5

    def forward(self, x):
        return self.fc(self.norm(x)) * self.scale


class Adapted(nn.Linear):
    """It adds nothing until it is trained."""

    def __init__(self):
        super().__init__(16, 16)
        self.a, self.b = nn.Parameter(torch.randn(16, 4)), nn.Parameter(torch.zeros(16, 4))

    def forward(self, x):
        return super().forward(x) + x @ self.a @ self.b.T


class Stopped(nn.Linear):
    def forward(self, x):
        return super().forward(x.detach())


class HasModes(nn.Module):
    def __init__(self, rate=0.5):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(rate)
        self.fc.bias.requires_grad_(False)

    def forward(self, x):
        return self.drop(self.norm(self.fc(x)))


class UpdatesArgument(nn.Module):
    def forward(self, x, residual):
        return torch.tanh(residual.add_(x)) * 2, residual


class AddNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.spare = nn.RMSNorm(16, eps=1e-6), nn.Parameter(torch.ones(3))

    def forward(self, x, r):
        total = x + r
        return self.norm(total), total * 2


class ChannelGate(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x.mean((2, 3), keepdim=True))


class Labels(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels, **self.options)


class Window(nn.Module):
    """Causal attention. `how` is the way in which a sliding window is written."""

    def __init__(self, window=None, how="mask"):
        super().__init__()
        self.options = {"window": window, "how": how}
        if how == "table":
            self.register_buffer("far", torch.ones(300, 300, dtype=torch.bool).tril(-window), persistent=False)

    def forward(self, q, k):
        window, how, length = self.options["window"], self.options["how"], q.shape[1]
        place = torch.arange(length)
        hidden = place[None] > place[:, None]
        if how == "table":
            hidden = hidden | self.far[:length, :length]
        elif how == "numpy":
            if length > 5000:
                raise SystemExit("this mask takes real memory")
            hidden = hidden | torch.from_numpy(np.tri(length, k=-window, dtype=bool))
        elif window:
            hidden = hidden | (place[:, None] - place[None] >= (torch.tensor(window) if how == "tensor" else window))
        return (q @ k.transpose(1, 2)).masked_fill(hidden, -torch.inf).softmax(-1) @ k


class Tempered(nn.Module):
    """`then` is given the logits, and `limit` clamps them in evaluation mode."""

    def __init__(self, then=None, limit=None):
        super().__init__()
        self.norm, self.fc, self.then, self.limit = nn.LayerNorm(16), nn.Linear(16, 8), then, limit
        self.temperature, self.epoch = 2.0, 0

    def forward(self, x):
        y = self.fc(self.norm(x) + x) / self.temperature
        y = self.then(y) if self.then else y
        return y.clamp(-self.limit, self.limit) if self.limit and not self.training else y


class ClampsHalves(nn.Module):
    def __init__(self, dtype=torch.float16):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        y = x * 100
        y = y.clamp(-60000, 60000) if y.dtype == self.dtype else y
        return -y if y.float().dtype == torch.float16 else y


class Unpadded(nn.Module):
    def forward(self, x, ids):
        return x * (ids != 0)[:, None]


class Rounded(nn.Module):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.narrow = dtype

    def forward(self, x):
        return 2 * x.to(self.narrow).float()


class Masked(nn.Module):
    def forward(self, x, lengths):
        return x * (torch.arange(x.shape[1]) < lengths[:, None])
