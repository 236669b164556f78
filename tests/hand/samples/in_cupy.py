import cupy
import torch


def norm(x, w, eps):
    x, w = cupy.from_dlpack(x), cupy.from_dlpack(w)
    return torch.from_dlpack(x / cupy.sqrt((x * x).mean(axis=1, keepdims=True) + cupy.float32(eps)) * w)
