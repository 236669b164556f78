"""Turns `--gpus`, `--ray` and `--card` into a fleet."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from kforge_toolchain.backends.gpu.driver import find_gpus, usable
from kforge_toolchain.device import DEFAULT_ARCH, Device, emulated
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.evaluator import Pool
from kforge_toolchain.pools.fleet import Fleet, OneCard
from kforge_toolchain.pools.kinds import CPU, census, fits, kind, pick, roll_call
from kforge_toolchain.pools.local import local_device
from kforge_toolchain.pools.machine import LocalCard, machine_fleet

Gpus = str | int | Sequence[int] | None

_ALL, _HERE = "all", "this machine"
# Ray reads most of these when it loads.
_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would upload the working folder, with the runs in it
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a call after the connection has ended would start a cluster
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # SIGTERM is an interrupt, and no crash
}


@dataclass(frozen=True)
class Where:
    """The options as they were given. `arch` is what to build for: on a CPU, or on a newer GPU."""

    gpus: Gpus = None
    ray: str | None = None
    card: str | None = None
    arch: str | None = None

    def __post_init__(self) -> None:
        if self.card is not None and not re.search(r"[^\W_]", self.card):
            raise InputError("--card names nothing; give a kind of GPU, such as H100 or sm_90")
        if self.gpus is not None and self.ray is not None:
            raise InputError("--gpus is for this machine's GPUs, and --ray for a cluster's; give one of them")
        if self.gpus is not None and self.on_cpu:
            raise InputError("--card cpu uses no GPU, so it has no --gpus")
        if self.arch and not self.on_cpu and (self.gpus, self.ray, self.card) != (None, None, None):
            raise InputError(
                "--arch is what to build for on the CPU or on the first GPU; --card asks for a kind of GPU"
            )

    @property
    def on_cpu(self) -> bool:
        return (self.card or "").strip().lower() == CPU


def open_fleet(
    where: Where, last: Device | None = None, given: Fleet | None = None, pool: Pool | None = None
) -> AbstractContextManager[Fleet]:
    """A run that was `last` on some kind of device stays on it where it can.

    A fleet or a pool that is given takes the place of `where`, and stays open.
    """
    if pool:
        given = OneCard(_stand_in(pool.device, last), pool)
    if given:
        return contextlib.nullcontext(given)
    cpu = _stand_in(emulated(where.arch or DEFAULT_ARCH), last) if where.on_cpu else None
    if where.ray is not None:
        if not importlib.util.find_spec("ray"):
            raise MachineError("--ray needs Ray; install it with: python -m pip install 'ray[client]'")
        os.environ.update(_RAY_SETTINGS)
        from kforge_toolchain.pools.cluster import cluster_fleet

        return cluster_fleet(where.ray, where.card, cpu, last)
    if cpu or (where.gpus is None and where.card is None):
        return contextlib.nullcontext(OneCard(cpu or _stand_in(local_device(where.arch), last)))
    return _of_this_machine(where, last)


def _stand_in(device: Device, last: Device | None) -> Device:
    """A CPU goes on building for what the run has built for, and so does the card that stood in for another."""
    if last and last.runs_on == device.capability and device.is_gpu:
        return device.standing_for(last.arch)
    return emulated(last.arch) if last and not device.is_gpu else device


def _of_this_machine(where: Where, last: Device | None) -> AbstractContextManager[Fleet]:
    numbers, visible = _numbers(where.gpus), find_gpus()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "" if setting is None else f" CUDA_VISIBLE_DEVICES is {setting!r}, and GPUs are counted from 0 within it."
    if not visible:
        option = "--card" if where.gpus is None else "--gpus"
        raise MachineError(f"{option} asks for a GPU, and none is visible; `kforge doctor` says what is missing.{hint}")
    if beyond := [number for number in numbers if number >= len(visible)]:
        listed = ", ".join(f"{number} ({each.name})" for number, each in enumerate(visible))
        raise MachineError(f"--gpus names GPU {beyond[0]}, and {_HERE} has only {listed}.{hint}")
    asked = {number: visible[number] for number in numbers or range(len(visible))}
    devices = list(asked.values())
    if numbers and len({kind(each) for each in devices if fits(each, where.card)}) > 1:
        raise InputError(f"--gpus names {census(devices)}, whose times cannot be ranked together; name one kind")
    device = usable(pick(devices, where.card, last, "--gpus" if numbers else _HERE))
    cards = [LocalCard(each, f"GPU {number}") for number, each in asked.items() if kind(each) == kind(device)]
    if where.gpus is None:
        return contextlib.nullcontext(OneCard(cards[0].device))
    return machine_fleet(cards, [roll_call(devices, device, _HERE)])


def _numbers(gpus: Gpus) -> list[int]:
    """None of them stands for all."""
    if gpus is None:
        return []
    text = str(gpus) if isinstance(gpus, str | int) else ",".join(map(str, gpus))
    if text.strip().lower() == _ALL:
        return []
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", text):
        raise InputError(f"--gpus takes {_ALL}, or numbers with commas between them such as 0,1, and not {text!r}")
    numbers = [int(part) for part in text.split(",")]
    if len(set(numbers)) < len(numbers):
        raise InputError(f"--gpus {text} names a GPU twice")
    return numbers
