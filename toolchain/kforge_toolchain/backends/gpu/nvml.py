"""What NVML sees of the card while it is timed. A query that a card lacks is left out."""

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml

from kforge_toolchain.pools.card import enlisted

_THROTTLES = {0x4: "its power cap", 0x8: "a hardware slowdown", 0x20: "its temperature", 0x40: "its temperature"}


class Monitor:
    def __init__(self, uuid: str, nvml: Any = pynvml) -> None:
        self._uuid, self._nvml, self._handle = uuid, nvml, None
        self._others, self._throttles = 0, set[str]()
        self._clocks: list[int] = []
        with contextlib.suppress(pynvml.NVMLError):
            nvml.nvmlInit()
            self._handle = nvml.nvmlDeviceGetHandleByUUID(uuid)

    def look(self) -> None:
        nvml = self._nvml
        # Counted and not named: inside a container NVML gives the host's process ids. kforge's own wait their turn.
        before = enlisted(self._uuid)  # one may end, or start, while NVML is asked
        present = len(self._ask(nvml.nvmlDeviceGetComputeRunningProcesses) or ())
        self._others = max(self._others, present - max(before, enlisted(self._uuid), 1))
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        self._throttles |= {name for bit, name in _THROTTLES.items() if reasons & bit}
        if clock := self._ask(nvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM):
            self._clocks.append(clock)

    @property
    def clock_mhz(self) -> tuple[int, int] | None:
        return (min(self._clocks), max(self._clocks)) if self._clocks else None

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self._others:
            who = "another process is" if self._others == 1 else f"{self._others} other processes are"
            notes.append(f"{who} on the GPU, so times may be too long; `nvidia-smi` shows them")
        if self._throttles:
            causes = " and ".join(sorted(self._throttles))
            notes.append(f"the GPU was slowed by {causes}; ratios hold better than times, as contenders take turns")
        return tuple(notes)

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                return query(self._handle, *arguments)
        return None
