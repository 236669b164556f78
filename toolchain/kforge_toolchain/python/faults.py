"""Says whose fault an exception in a Python kernel is, and at which of the user's lines."""

import contextlib
import re
import traceback
from collections.abc import Iterator

from kforge_toolchain.device import Device
from kforge_toolchain.outcomes import Rejected, Unchecked
from kforge_toolchain.process import excerpt
from kforge_toolchain.source import STORED, Source

_ONLY_ON_A_GPU = re.compile(
    r"\bcuda|cupy|nvidia|\bGPU|active drivers|libdevice|not supported in interpreter|NotImplementedError", re.IGNORECASE
)
_NO_TOOLS = re.compile(r"Ninja is required|CUDA_HOME environment|Failed to find C compiler|Python\.h: No such")
_NOT_CAPTURED = {
    r"legacy stream|StreamCaptureImplicit": "it uses CUDA's default stream. Launch on PyTorch's current stream, "
    "`at::cuda::getCurrentCUDAStream()`",
    r"captur": "it waits for the GPU, copies from the host or calls cudaMalloc, as `.item()`, `.cpu()`, an `if` on a "
    "tensor, `torch.tensor` and a boolean index do. Keep values on the device, and allocate through PyTorch",
}
_BOILERPLATE = re.compile(r"\n(Search for `cuda|CUDA kernel errors might|For debugging consider|Compile with `TORCH).*")


@contextlib.contextmanager
def blaming(source: Source, device: Device, captured: bool = False) -> Iterator[None]:
    """Around the user's code. With `captured`, that has run well before, and is now being captured as a graph."""
    try:
        yield
    except (Rejected, Unchecked, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if type(error).__name__ == "OutOfMemoryError":
            raise MemoryError(str(error).partition(". ")[0]) from None
        raise _verdict(error, source, device, captured) from None


def place_in(source: Source, frames: list[traceback.FrameSummary]) -> tuple[str, str] | None:
    """The innermost of the user's lines among them, as `file:line`, and its text."""
    for frame in reversed(frames):
        name = frame.filename[found.end() :] if (found := STORED.search(frame.filename)) else None
        if name in source.files and name and frame.lineno:
            return f"{name}:{frame.lineno}", source.line(name, frame.lineno)
    return None


def _verdict(error: BaseException, source: Source, device: Device, captured: bool) -> Rejected | Unchecked:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:  # Triton wraps what its kernels raise
        chain.append(cause)
    found = place_in(source, [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)])
    said = _BOILERPLATE.sub("", STORED.sub("", f"{type(chain[-1]).__name__}: {chain[-1]}")).strip().removesuffix(":")
    where, quoted = (f" at {found[0]}", f"\n  {found[1]}") if found else ("", "")
    told = f"{where} with {excerpt(said, 1500)}{quoted}"
    if isinstance(error, ModuleNotFoundError) or _NO_TOOLS.search(said):
        return Unchecked(f"it needs what is not installed here, and fails{told}")
    if isinstance(chain[-1], FileNotFoundError):
        return Unchecked(f"only its Python and C++ files go with it, so name others by absolute paths. It fails{told}")
    if not device.is_gpu and _ONLY_ON_A_GPU.search(said + quoted):
        return Unchecked(f"the CPU cannot run it: it fails{told}")
    if captured:
        causes = (f": {cause}" for pattern, cause in _NOT_CAPTURED.items() if re.search(pattern, said, re.IGNORECASE))
        return Rejected(f"it cannot be captured as a graph{next(causes, '')}. It fails{told}")
    if isinstance(error, ImportError) and "undefined symbol" in said:
        told += "\nFor an extension of several files, write a Python file that builds it with `cpp_extension.load`"
    return Rejected(f"it fails{told}")
