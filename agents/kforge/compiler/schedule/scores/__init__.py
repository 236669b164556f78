"""Matrices of scores, as attention has: results of a short GEMM that each reader computes again, and none stores."""
