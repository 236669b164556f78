"""The one way in which tracing fails."""

from kforge_toolchain.errors import InputError


class Untraceable(InputError):
    """The reference uses `operation`, which has no place in the op graph. `line` counts from its first line."""

    def __init__(self, operation: str, line: int | None = None) -> None:
        super().__init__(operation, line)
        self.operation, self.line = operation, line

    def __str__(self) -> str:
        where = f" (line {self.line} of the reference)" if self.line else ""
        return f"the built-in Coder cannot trace {self.operation}{where}"
