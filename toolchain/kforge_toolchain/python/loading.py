"""Runs a kernel's file, and finds its function. As a program, it only builds the file's extensions."""

import ast
import contextlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import torch

from kforge_toolchain.device import Device
from kforge_toolchain.outcomes import Rejected, Unchecked
from kforge_toolchain.peers.switches import remember_switches, restore_switches
from kforge_toolchain.python.building import builds_extensions, laid_out
from kforge_toolchain.python.extensions import NotCompiled, building, load_file
from kforge_toolchain.python.faults import blaming
from kforge_toolchain.python.trials import without_trials
from kforge_toolchain.source import Source

_NAME, _SEED = "kforge_kernel", 42
_LIBRARIES = ("torch", "triton", "cupy", "cuda", "numba", "cutlass")
_KEPT: list[object] = []  # a captured graph needs the code that a file has loaded, after another file took its place
_PATHS: list[str] = []  # what the last file has added to `sys.path`


def run_file(source: Source, device: Device) -> dict[str, Any]:
    """Its names. Whatever the last file has set or imported of its own is undone first."""
    folder = laid_out(source)
    _start_afresh(folder)
    file, before = folder / source.main, [*sys.path]
    extensions = building(source, folder, device) if builds_extensions(source) else contextlib.nullcontext()
    try:
        with blaming(source, device), contextlib.chdir(file.parent), extensions:
            names = _import(source, folder) if file.suffix.lower() == ".py" else load_file(source, file)
    finally:
        _PATHS[:] = [each for each in sys.path if each not in before]
    _KEPT.append(names)
    return names


def _start_afresh(folder: Path) -> None:
    sys.path[:] = [each for each in sys.path if each not in _PATHS]
    kernels = str(folder.parents[1]) + os.sep
    for name, module in list(sys.modules.items()):
        own = getattr(module, "__dict__", {})
        places = own.get("__file__") or next(iter(getattr(own.get("__path__"), "_path", ())), "")
        if isinstance(places, str) and places.startswith(kernels):
            _KEPT.append(sys.modules.pop(name))
    remember_switches()
    restore_switches()
    torch.compiler.reset()
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(_SEED)


def _import(source: Source, folder: Path) -> dict[str, Any]:
    """As a module of its package, if it has one. So its `__main__` part does not run."""
    assert source.entry
    file = folder / source.main
    root = file.parent
    while (root / "__init__.py").is_file() and root != folder:
        root = root.parent
    # First, as for a script, unless a kernel that is saved as triton.py would then hide Triton.
    hides = any(Path(name).stem in _LIBRARIES for name in source.files)
    for each in dict.fromkeys([str(file.parent), str(root)]):
        sys.path.insert(len(sys.path) * hides, each)
    sys.argv = [file.name]
    importlib.invalidate_caches()
    name = ".".join([*file.parent.relative_to(root).parts, _NAME])
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    tree = without_trials(ast.parse(source.text), source.entry.function)
    exec(compile(tree, str(file), "exec", dont_inherit=True), vars(module))
    return vars(module)


if __name__ == "__main__":
    try:
        run_file(Source.model_validate_json(Path(sys.argv[1]).read_bytes()), Device.model_validate_json(sys.argv[2]))
    except NotCompiled as fault:
        Path("fault").write_text(str(fault), encoding="utf-8")
    except (Rejected, Unchecked):
        sys.exit(1)
