"""Kernels that are called from Python: Triton, PyTorch extensions, CuPy, modules and libraries' operators."""
