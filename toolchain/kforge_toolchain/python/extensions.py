"""Builds PyTorch extensions in kforge's cache, for the card at hand, and so that their launches can be captured."""

import contextlib
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from filelock import FileLock

from kforge_toolchain.cache import cache_root
from kforge_toolchain.device import Device
from kforge_toolchain.outcomes import Rejected, Unchecked
from kforge_toolchain.process import excerpt
from kforge_toolchain.python.files import BINDING, LIBRARY
from kforge_toolchain.source import Source

# Most extensions name no stream. Their launches then go to the per-thread stream, which a capture can follow.
_FLAGS = {
    "extra_cuda_cflags": ["--default-stream=per-thread", "-lineinfo", "--disable-warnings"],
    "extra_cflags": ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"],
}
_COMMAND = re.compile(r"\[\d+/\d+\] |FAILED: |ninja: |\S*(nvcc|[cg]\+\+) +-")


class NotCompiled(Rejected):
    pass


@contextlib.contextmanager
def building(source: Source, folder: Path, device: Device) -> Iterator[None]:
    """The functions that a file imports meanwhile stay wrapped, so a build at its first call is covered too."""
    from torch.utils import cpp_extension

    major, minor = divmod(device.chip, 10)
    os.environ["TORCH_CUDA_ARCH_LIST"] = f"{major}.{minor}{'a' * device.arch.endswith('a')}"
    if (programs := str(Path(sys.executable).parent)) not in os.environ.get("PATH", "").split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), programs])  # for a ninja from PyPI
    wrapped: dict[str, Any] = {
        name: _wrapped(getattr(cpp_extension, name), source, folder, device) for name in ("load", "load_inline")
    }
    with mock.patch.multiple(cpp_extension, **wrapped):
        yield


def load_file(source: Source, file: Path) -> dict[str, Any]:
    """The functions of an extension that is one file. Where it binds none, its entry is bound here."""
    from torch.utils import cpp_extension

    assert source.entry
    function, paths = source.entry.function, [str(file.parent / "include")]
    if library := LIBRARY.search(source.text):
        cpp_extension.load("extension", [str(file)], extra_include_paths=paths, is_python_module=False)
        return {function: getattr(getattr(torch.ops, library[1]), function)}
    if binding := BINDING.search(source.text):
        name = "extension" if binding[1] == "TORCH_EXTENSION_NAME" else binding[1]
        return dict(vars(cpp_extension.load(name, [str(file)], extra_include_paths=paths)))
    bound = file.with_name(f"kforge_{function}{file.suffix}")
    if not bound.exists():
        bound.write_text(
            f'#include <torch/extension.h>\n#include "{file.name}"\n'
            f'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("{function}", &{function}); }}\n'
        )
    return dict(vars(cpp_extension.load(function, [str(bound)], extra_include_paths=paths)))


def _wrapped(load: Callable[..., Any], source: Source, folder: Path, device: Device) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        options = inspect.signature(load).bind(*arguments, **keywords).arguments
        for key in options.keys() & {"cpp_sources", "cuda_sources"}:
            options[key] = [_with_its_lines(each, source, folder) for each in _listed(options[key])]
        if "sources" in options:
            options["sources"] = [_found(str(each), source, folder) for each in _listed(options["sources"])]
        has_cuda = options.get("cuda_sources") or any(x.endswith((".cu", ".cuh")) for x in options.get("sources", ()))
        if has_cuda and not device.is_gpu:
            raise Unchecked("the CPU cannot run a PyTorch extension in CUDA")
        options |= {key: [*(options.get(key) or ()), *flags] for key, flags in _FLAGS.items()}
        name, key = options["name"], f"{folder} {device.arch} {torch.__version__} {sys.version} {options}"
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        # Two files that are compared often give their extensions one name, and a process keeps the first of that name.
        if not any(name in BINDING.findall(text) for text in source.files.values()):
            options["name"] = f"{name}_{digest}"
        (place := cache_root() / "extensions" / digest).mkdir(parents=True, exist_ok=True)
        with FileLock(place.with_suffix(".lock")):
            (place / "lock").unlink(missing_ok=True)  # PyTorch's own outlives a build that is killed
            try:
                return load(**options | {"build_directory": str(place), "verbose": False})
            except RuntimeError as error:
                if "Error building extension" not in str(error):
                    raise
                raise NotCompiled(f"it does not compile:\n{_errors(str(error), folder, place)}") from None

    return wrapper


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Path) else list(value or ())


def _with_its_lines(code: str, source: Source, folder: Path) -> str:
    """So the compiler, the sanitizers and the profiler name the lines of the file that holds this string."""
    for name, text in source.files.items():
        if code.strip() and (at := text.find(code)) >= 0:
            line = text.count("\n", 0, at) + 1
            return f'#line {line} "{folder / name}"\n{code}'
    return code


def _found(path: str, source: Source, folder: Path) -> str:
    """A relative path may have been meant for another working folder."""
    same = [folder / name for name in source.files if Path(name).name == Path(path).name]
    return str(same[0] if len(same) == 1 and not Path(path).exists() else Path(path).absolute())


def _errors(log: str, *folders: Path) -> str:
    lines = [line for line in log.partition("': ")[2].splitlines() if not _COMMAND.match(line)]
    return excerpt(re.sub("|".join(re.escape(f"{each}/") for each in folders), "", "\n".join(lines) or log))
