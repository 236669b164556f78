"""Whatever fails for one region costs only that region's gain."""

import contextlib
from collections.abc import Iterator

from torch._dynamo.exc import RestartAnalysis

from kforge.pytorch.survey import Region
from kforge.workflows.model.search import Say
from kforge_toolchain.errors import KforgeError


@contextlib.contextmanager
def costing_only(region: Region, say: Say) -> Iterator[None]:
    try:
        yield
    except RestartAnalysis:
        raise
    except Exception as error:  # PyTorch can do the region, whatever has happened to kforge
        region.has_failed = True
        leave(region, cause_of(error), say)


def leave(region: Region, reason: str, say: Say) -> None:
    if not region.reason:
        region.reason, region.status = reason, "left"
        say(f"{region.name} is left to PyTorch: {reason}")


def cause_of(error: BaseException) -> str:
    """In one line."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:300]
    return text if isinstance(error, KforgeError) else f"{type(error).__name__}: {text}"
