"""Arithmetic over dimension names."""

from collections.abc import Mapping


def evaluate(expression: str, sizes: Mapping[str, int]) -> int:
    return int(eval(expression, {"__builtins__": {}}, dict(sizes)))
