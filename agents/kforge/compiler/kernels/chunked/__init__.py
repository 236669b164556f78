"""The kernels of a loop over chunks of rows, which `schedule/chunks.py` finds."""
