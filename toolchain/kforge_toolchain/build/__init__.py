"""nvcc turns a source into a shared library."""
