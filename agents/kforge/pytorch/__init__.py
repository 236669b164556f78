"""`kforge.compile`: finds regions in torch.compile's graphs, and swaps in the kernels that make the step faster."""
