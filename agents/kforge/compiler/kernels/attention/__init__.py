"""Attention: sweeps over a matrix of scores that is never stored."""
