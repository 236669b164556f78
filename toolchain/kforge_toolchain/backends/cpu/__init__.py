"""The CPU back end: kernels run in an emulator, at small shapes, and nothing is timed."""
