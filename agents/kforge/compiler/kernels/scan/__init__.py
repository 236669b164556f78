"""Cumulative sums and products, and linear recurrences."""
