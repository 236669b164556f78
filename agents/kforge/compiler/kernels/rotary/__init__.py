"""A GEMM whose epilogue reads pairs of its columns, as a rotary embedding does."""
