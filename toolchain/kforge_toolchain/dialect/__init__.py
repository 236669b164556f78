"""References that are written in PyTorch. Only a task of that dialect loads these modules, and with them PyTorch."""
