"""Builds, checks, times and profiles CUDA kernels. It knows no agent and no model."""
