"""What runs on a cluster's nodes. They share no files, so libraries and data files travel with the jobs."""

import contextlib
import functools
import hashlib
import importlib
import platform
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from kforge_toolchain.backends.gpu.driver import find_gpu
from kforge_toolchain.cache import cache_root
from kforge_toolchain.device import Device
from kforge_toolchain.errors import MachineError
from kforge_toolchain.jobs import Build, Job, Result
from kforge_toolchain.outcomes import Built, Failure
from kforge_toolchain.peers.lineup import has_pytorch
from kforge_toolchain.pools import local
from kforge_toolchain.pools.machine import LocalCard

_FETCH_SECONDS = 20


def edition_reader() -> Callable[[], str]:
    """Gives a function that names the kforge where it runs. Ray sends a nested one whole, so it runs on any node.

    The digest tells apart two checkouts that call themselves the same version.
    """

    def edition() -> str:
        try:
            product, toolchain = map(importlib.import_module, ("kforge", "kforge_toolchain"))
        except ImportError:
            return "no kforge"
        paths = Path(toolchain.__path__[0]).rglob("*")
        files = sorted(path for path in paths if path.suffix in (".py", ".cpp", ".h", ".cuh"))
        digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()
        return f"kforge {product.__version__} (toolchain {digest[:8]})"

    return edition


own_edition = functools.cache(edition_reader())


@dataclass(frozen=True)
class Artifact:
    """A build's folder in the cache. Its name is the hash of all that went into it, the compilers included."""

    processor: str
    files: dict[str, bytes]


@dataclass(frozen=True)
class CardInfo:
    device: Device
    has_pytorch: bool


def build(job: Build, device: Device, edition: str) -> tuple[tuple[Built | Failure, str | None], Artifact | None]:
    """For the driver the outcome and the artifact's name, and for the cards the artifact.

    A library that links to NVIDIA's own has this node's paths in it, and is not sent on. Nor is a PyTorch extension.
    """
    if edition != own_edition():
        reason = f"a node that has joined has {own_edition()}, and the driver {edition}"
        return (Failure(kind="machine", stage=job.stage, reason=reason), None), None
    if isinstance(made := local.build(job, device), Failure):
        return (made, None), None
    if "libraries" in job.task.allow or job.source.entry:
        return (made.built, None), None
    folder = made.path.parent
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    return (made.built, folder.name), Artifact(platform.machine(), files)


class CardActor:
    """The actor of one card. Ray shows it that card alone. Kernels run in its worker process, and never in it."""

    def describe(self, cpu: Device | None, edition: str) -> CardInfo | str:
        """Or why it cannot serve."""
        if edition != own_edition():
            return f"it has {own_edition()}, and the driver {edition}"
        try:
            self._card = self.open_card(cpu)
        except MachineError as error:
            return str(error)
        return CardInfo(self._card.device, has_pytorch())

    def open_card(self, cpu: Device | None) -> LocalCard:
        if not (device := cpu or find_gpu()):
            raise MachineError("Ray counts a GPU there that CUDA does not see; run `kforge doctor` on it")
        return LocalCard(device, device.name)

    def prepare(self, data: Sequence[str], artifacts: Mapping[str, Any]) -> list[str]:
        """Fetches the builds that it lacks, and says which of the data files it lacks.

        A build that is lost with its node, or that other compilers made, is made again here by the worker.
        """
        for name, reference in artifacts.items():
            if not (folder := cache_root() / "kernels" / name).is_dir():
                with contextlib.suppress(ray.exceptions.RayError, OSError):
                    artifact = ray.get(reference, timeout=_FETCH_SECONDS)
                    if artifact.processor == platform.machine():
                        _put(folder, artifact.files)
        return [digest for digest in data if not _data(digest).is_file()]

    def keep(self, digest: str, content: bytes) -> None:
        path = _data(digest)
        _put(path.parent, {path.name: content})

    def run(self, job: Job[Result]) -> Result | Failure:
        """The job names each data file by its digest."""
        return self._card.run(job.with_files(lambda digest: str(_data(digest))))

    def refresh(self) -> None:
        self._card.refresh()


def _data(digest: str) -> Path:
    return cache_root() / "data" / digest / "tensor"


def _put(folder: Path, files: Mapping[str, bytes]) -> None:
    """Whole or not at all. Another actor of this node may have been quicker."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix="arriving-", dir=folder.parent))
    try:
        shutil.copymode(folder.parent, draft)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
