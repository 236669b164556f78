"""The two ways in which emulation ends early."""


class Unsupported(Exception):
    """The emulator cannot build or run this, which says nothing about the kernel."""


class Fault(Exception):
    """The kernel's own fault. `address` is that of a bad memory access, where it is known."""

    def __init__(self, message: str, address: int | None = None) -> None:
        super().__init__(message)
        self.address = address
