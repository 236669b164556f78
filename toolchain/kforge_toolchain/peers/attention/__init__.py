"""A task's attention on PyTorch's fused kernels, however the task spells it."""
