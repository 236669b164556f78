"""Small models, none of them written for kforge."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width=32, dropout=0.0):
        super().__init__()
        self.norm1, self.norm2, self.drop = nn.LayerNorm(width), nn.RMSNorm(width), nn.Dropout(dropout)
        self.qkv, self.o = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(batch, length, 3, 2, width // 2).permute(2, 0, 3, 1, 4)
        q = torch.cat([-q[..., 8:], q[..., :8]], dim=-1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, length, width)
        x = x + self.drop(self.o(mixed))
        hidden = F.gelu(self.up(self.norm2(x).view(batch * length, width))).view(batch, length, -1)
        return x + self.drop(self.down(hidden))


class LanguageModel(nn.Module):
    def __init__(self, dropout=0.0, checkpoints=False):
        super().__init__()
        self.tokens, self.norm, self.head = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 50, bias=False)
        self.blocks, self.checkpoints = nn.ModuleList(Block(dropout=dropout) for _ in range(3)), checkpoints
        self.head.weight = self.tokens.weight

    def forward(self, ids, labels):
        x = self.tokens(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        logits, shifted = self.head(self.norm(x)).float(), F.pad(labels, (0, 1), value=-100)[:, 1:]
        return {"loss": F.cross_entropy(logits.flatten(0, 1), shifted.flatten())}


def tokens(batch=4, length=12):
    return torch.randint(50, (batch, length)), torch.randint(50, (batch, length))


class Stack(nn.Module):
    """Two like perceptrons, with all that kforge leaves to PyTorch and must not disturb round them."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.InstanceNorm1d(16, affine=True, track_running_stats=True), nn.Dropout(0.25)
        self.mlps = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)) for _ in range(2))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, x, scale=1.0):
        self.steps += 1
        x = self.norm(x.T).T.contiguous().logcumsumexp(-1).unflatten(0, (2, -1))
        for mlp in self.mlps:
            x = self.drop(mlp(x)).logcumsumexp(-1)
        return {"loss": scale * x.flatten().sort().values[-1], "y": x}


def stack(rows=24):
    torch.manual_seed(0)
    return Stack(), {"x": torch.randn(rows, 16, requires_grad=True)}


class Vision(nn.Module):
    """A dense convolution with a batch norm and a pool, and then a depthwise block."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.depthwise, self.layer_norm = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.LayerNorm(8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.stem(x))), 2)
        h = self.layer_norm(self.depthwise(x).permute(0, 2, 3, 1))
        return x + self.down(F.gelu(self.up(h))).permute(0, 3, 1, 2)
