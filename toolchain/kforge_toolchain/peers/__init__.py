"""What a user would pick instead of a kernel: PyTorch and cuBLASLt. No other package imports PyTorch."""
