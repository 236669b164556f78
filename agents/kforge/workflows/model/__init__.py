"""The part of a model's search that needs no PyTorch: its regions' runs, and the store of their winners."""
