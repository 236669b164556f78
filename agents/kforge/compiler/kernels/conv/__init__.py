"""Convolutions, their gradients and pools: implicit GEMMs and direct kernels."""
