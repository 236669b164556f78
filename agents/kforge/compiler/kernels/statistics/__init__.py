"""Reductions along the rows of a GEMM's result, in its epilogue."""
