"""The GPU that a kernel is built for, as plans and prompts see it."""

import re

from pydantic import Field

from kforge_toolchain.errors import InputError
from kforge_toolchain.frozen import Frozen

DEFAULT_ARCH = "sm_90a"

# KiB of shared memory that a block may ask for, by compute capability. A real card is asked instead.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
CAPABILITIES = tuple(_SHARED_KIB)


class Rates(Frozen):
    """What a card reached when it was measured."""

    bytes_per_s: float
    tensor_flops_per_s: float
    float32_flops_per_s: float
    empty_launch_us: float


class Device(Frozen):
    """A GPU, or the CPU standing in for one of the given architecture.

    With `runs_on`, a GPU of that newer capability stands in: it runs this one's PTX, and so none of its own features.
    A `pinned` card is one of several, and the only one that the processes which work on it may see.
    """

    name: str
    capability: int
    multiprocessors: int
    shared_bytes_per_block: int
    l2_bytes: int
    memory_bytes: int = 0
    uuid: str = ""
    driver_major: int | None = None
    rates: Rates | None = None
    runs_on: int | None = None
    pinned: bool = Field(default=False, exclude=True)

    @property
    def environment(self) -> dict[str, str]:
        """Variables that give a child process this GPU, by UUID, since CUDA and NVML number GPUs differently."""
        name = self.uuid.replace("GPU-", "MIG-") if " MIG " in self.name else self.uuid
        return {"CUDA_VISIBLE_DEVICES": name} if self.pinned else {}

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def bytes_per_us(self) -> float:
        """The rate of its memory: as measured, or else that of an H100 with as many multiprocessors."""
        return self.rates.bytes_per_s / 1e6 if self.rates else 22e3 * self.multiprocessors

    @property
    def arch(self) -> str:
        """nvcc's target, with the architecture's own features where it has any."""
        return f"sm_{self.capability}{'a' if self.capability >= 90 else ''}"

    @property
    def chip(self) -> int:
        """The compute capability of the card itself."""
        return self.runs_on or self.capability

    def standing_for(self, arch: str) -> "Device":
        """This GPU, kept to the instructions of an older architecture, and to the shared memory that both have."""
        older = emulated(arch)
        if older.capability == self.capability:
            return self
        if older.capability >= min(self.capability, 90):  # from sm_90a on, code is for one architecture alone
            raise InputError(
                f"this machine's {self.name} is {self.arch}, and stands in only for an older one up to sm_89, not for "
                f"{older.arch}. To build for that and check on the CPU, add --card cpu"
            )
        shared = min(self.shared_bytes_per_block, older.shared_bytes_per_block)
        facts = {"name": f"{self.name} as {older.arch}", "capability": older.capability, "runs_on": self.capability}
        return self.model_copy(update=facts | {"shared_bytes_per_block": shared})


def emulated(arch: str = DEFAULT_ARCH) -> Device:
    """The CPU as a large card of that architecture, named like `sm_80`, `90a` or `8.6`."""
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", arch.strip().lower())
    capability = int(match[1] + match[2]) if match else 0
    if capability not in _SHARED_KIB:
        known = ", ".join(f"sm_{each}" for each in _SHARED_KIB)
        raise InputError(f"unknown architecture {arch!r}; choose one of {known}")
    return Device(
        name="cpu",
        capability=capability,
        multiprocessors=132,
        shared_bytes_per_block=_SHARED_KIB[capability] * 1024,
        l2_bytes=50 << 20,
    )
