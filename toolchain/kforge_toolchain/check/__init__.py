"""Holds what a kernel computes against the reference."""
