"""Layers as real models have them."""

import torch
import torch.nn.functional as F
from torch import nn


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


class Decoder(nn.Module):
    """Grouped-query attention with rotary tables that no `state_dict` has, and a gated MLP."""

    def __init__(self, width=32, heads=4, groups=2, longest=64, base=1e4):
        super().__init__()
        self.head = width // heads
        self.before, self.after = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.query, self.out = nn.Linear(width, width, False), nn.Linear(width, width, False)
        self.key, self.value = (nn.Linear(width, groups * self.head, False) for _ in "kv")
        self.gate_up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(2 * width, width, False)
        angles = torch.outer(torch.arange(longest), base ** -torch.linspace(0, 1, self.head // 2)).tile(2)
        self.register_buffer("cosines", angles.cos(), persistent=False)
        self.register_buffer("sines", angles.sin(), persistent=False)

    def forward(self, x):
        (batch, length, _), h = x.shape, self.before(x)
        q, k, v = (f(h).view(batch, length, -1, self.head).transpose(1, 2) for f in (self.query, self.key, self.value))
        q, k = (rotated(each, self.cosines[:length], self.sines[:length]) for each in (q, k))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(heads.transpose(1, 2).reshape(batch, length, -1))
        gate, up = self.gate_up(self.after(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Encoder(nn.Module):
    """One projection gives queries, keys and values."""

    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.packed, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 48), nn.GELU("tanh"), nn.Linear(48, width))

    def forward(self, x):
        q, k, v = self.packed(self.norm(x)).view(*x.shape[:2], 3, self.heads, -1).transpose(1, 3).unbind(2)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Causal(nn.Module):
    """Its mask is a buffer, which is cut to the input's length."""

    def __init__(self, fill):
        super().__init__()
        self.register_buffer("mask", torch.full((1, 16, 16), fill).triu(1))

    def forward(self, q, k):
        length = q.shape[1]
        return (q @ k.mT + self.mask[:, :length, :length]).softmax(-1) @ k


class Attend(nn.Module):
    def forward(self, q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=k.shape[1] < q.shape[1])


class SharedKeys(nn.Module):
    def forward(self, q, k):
        batch, heads, length, width = k.shape
        twice = k.unsqueeze(2).expand(-1, -1, 2, -1, -1).reshape(batch, 2 * heads, length, width)
        return q @ twice.mT


class PaddedKeys(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, x, memory, padding):
        return self.attention(x, memory, memory, key_padding_mask=padding, need_weights=False)[0]


class Rotary(nn.Module):
    """It is called, and answers, as the attention layers of Transformers are and do."""

    def forward(self, hidden, mask, angles, cache=None, flip=False):
        return rotated(hidden, *angles), None


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.linspace(1, 2, 8)
        self.register_buffer("allowed", torch.ones(16, 8, dtype=torch.bool).tril(2), persistent=False)

    def forward(self, x):
        y = (x * self.gains).masked_fill(~self.allowed[: x.shape[1]], 0)
        return y, y > 1


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
