"""`kforge.compile`. This module loads without PyTorch, which is an optional extra."""

from typing import Any

from kforge_toolchain.errors import InputError
from kforge_toolchain.task.reference import require_pytorch


def compile(
    module: Any,
    /,
    *,
    minutes: float | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    **keywords: Any,
) -> Any:
    """`torch.compile`, with kforge's kernels wherever they make the step faster. It searches at the first call.

    `minutes` bounds the search, and is 10 by default; with 0, only stored winners are used. `extra_memory` is the share
    by which the step's peak may grow. The other keywords are those of `torch.compile` and of `optimize`.
    """
    if not callable(module):
        raise InputError(f"kforge.compile takes a module or a function, not a {type(module).__name__}")
    require_pytorch("kforge.compile")
    from kforge.pytorch.backend import wrapped

    return wrapped(module, keywords | ({} if minutes is None else {"minutes": minutes}), dynamic, fullgraph, mode)
