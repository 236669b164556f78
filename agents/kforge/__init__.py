"""Agents that refine CUDA kernels."""
