"""Builds the folder's shared library, and lets none be used that has not passed the test.

A compiler may be wrong where the one of the checks was right. So a library refuses to launch until it is sealed, which
changes a word in its file.
"""

import argparse
import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .choice import for_gpu, preferred
from .compilers import compilers

FAILED, UNTESTED = 4, 3  # exit statuses, apart from those of a Python that cannot start the test

Say = Callable[[str], None]

_OPEN, _SEALED = b"kforge export: untested", b"kforge export: verified"
_BUILD = re.compile(rb"kforge export: \w+, nvcc ((\d+\.\d+\.\d+) for sm_(\d+) of [\w/.]+)")


class Failed(RuntimeError):
    """A compiler gives no library, or one that fails the test."""


class Untested(RuntimeError):
    """The test cannot be run here."""


def sealed(binary: bytes) -> bytes:
    return binary.replace(_OPEN, _SEALED)


def build(
    folder: Path, spec: Mapping[str, Any], nvcc: Path | None = None, device: int | None = None, say: Say | None = None
) -> bytes:
    """A library that has passed the test, for a spec that `for_gpu` gave. It is kept in `build/`, if it can be.

    The newest compiler whose library passes serves. With `say`, which gets the test's lines, a kept one is tested too.
    """
    kept = _kept(folder, spec)
    if kept.is_file() and _SEALED in (binary := kept.read_bytes()):
        if say:
            examine(folder, spec, binary, device, say)
        return binary
    failures = []
    for each in [nvcc] if nvcc else compilers(spec["capability"]):
        try:
            examine(folder, spec, binary := compiled(folder, spec, each), device, say)
        except Failed as failure:
            failures.append(f"{each}: {failure}")
            continue
        with contextlib.suppress(OSError):  # the next process builds it again
            kept.parent.mkdir(exist_ok=True)
            _replace(kept, sealed(binary))
        return sealed(binary)
    raise Failed("\n".join([*failures, "Name another nvcc in CUDACXX, or install a newer one"]))


def compiled(folder: Path, spec: Mapping[str, Any], nvcc: Path) -> bytes:
    roots = [path for name in ("lib64", "lib") if (path := nvcc.resolve().parent.parent / name).is_dir()]
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch, "library.so")
        command = [str(nvcc), "-shared", "--threads=2", f"-I{spec['include']}", *spec["sources"], *spec["flags"]]
        command += ["-o", str(made)]
        command += (flag for root in roots for flag in (f"-L{root}", f"-Xlinker=-rpath={root}"))
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise Failed(f"it cannot build {spec['name']}:\n{(done.stdout + done.stderr)[-4000:]}")
        return made.read_bytes()


def examine(
    folder: Path, spec: Mapping[str, Any], binary: bytes, device: int | None, say: Say | None, shapes: str = "all"
) -> None:
    """Runs the test in another process, which leaves this one's captures, tracers and random state alone."""
    name, here = spec["name"], Path(__file__).absolute()
    root = here.parents[__name__.count(".")]
    package = ".".join(here.parent.relative_to(root).parts)  # a pair's pass has imported this under its own name
    paths = os.pathsep.join([str(root), *(str(Path(path).absolute()) for path in sys.path)])
    # /tmp may not allow code to run.
    with tempfile.TemporaryDirectory(dir=folder if os.access(folder, os.W_OK) else None) as scratch:
        (file := Path(scratch, "library.so")).write_bytes(binary)
        command = [sys.executable, "-P", "-m", f"{package}.verify", str(folder / name), str(file)]
        command += [str(spec["capability"]), "" if device is None else str(device), shapes]
        environment = os.environ | {"PYTHONPATH": paths}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    lines = done.stdout.splitlines()
    if say and (passed := lines[:-1] if done.returncode else lines):
        say("\n".join(passed))
    ending = lines if done.returncode in (FAILED, UNTESTED) else done.stderr.splitlines()
    cause = ending[-1] if ending else f"its process ends with status {done.returncode}"
    cause = "it hangs" if done.returncode == -signal.SIGALRM else cause
    if done.returncode == FAILED or (done.returncode < 0 and done.returncode != -signal.SIGKILL):
        raise Failed(f"this build of {name} fails its test, so it is not used: {cause}")
    if done.returncode:
        raise Untested(f"this build of {name} could not be tested: {cause}")


def test(package: Path, arguments: Sequence[str]) -> int:
    """The command line of test_NAME.py. Gives its exit status."""
    parser = argparse.ArgumentParser(description="Holds the kernel to the task's reference on this machine's GPU.")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--small", action="store_true", help="leave out the large shapes; this seals nothing")
    choice.add_argument("--library", type=Path, help="test and seal this file, in place of the one that Python builds")
    options, folder = parser.parse_args(arguments), package.absolute().parent
    whole = json.loads((package / "spec.json").read_bytes())
    spec = for_gpu(whole, preferred(whole))
    assert spec
    try:
        if options.library:
            _seal_file(folder, whole, options.library.resolve())
        elif options.small:
            kept = _kept(folder, spec)
            binary = kept.read_bytes() if kept.is_file() else compiled(folder, spec, compilers(spec["capability"])[0])
            examine(folder, spec, binary, None, print, "small")
        else:
            build(folder, spec, say=print)
    except (RuntimeError, OSError) as error:
        print(error, file=sys.stderr)
        return FAILED if isinstance(error, Failed) else UNTESTED
    print("passed")
    return 0


def _seal_file(folder: Path, whole: Mapping[str, Any], path: Path) -> None:
    """One that fails is deleted. The compiler of one that passes may then build the sources into any program."""
    binary = path.read_bytes()
    if not ((made_by := _BUILD.search(binary)) and (spec := for_gpu(whole, int(made_by[3])))):
        raise Untested(f"{path} is no library of this export")
    try:
        examine(folder, spec, binary, None, print)
    except Failed as failure:
        path.unlink()
        raise Failed(f"nvcc {made_by[2].decode()}: {failure}\nBuild it with another nvcc") from None
    _replace(path, sealed(binary))
    with contextlib.suppress(OSError):
        (folder / "build").mkdir(exist_ok=True)
        with (folder / "build/tested.h").open("ab") as tested:
            tested.write(b'"%s",\n' % made_by[1])


def _kept(folder: Path, spec: Mapping[str, Any]) -> Path:
    """Named by a digest of its sources."""
    paths = [*(folder / name for name in spec["sources"]), folder / f"{spec['name']}.h"]
    paths += sorted(path for path in (folder / spec["include"]).glob("**/*") if path.is_file())
    digest = hashlib.sha256(b"\0".join([json.dumps(spec).encode(), *map(Path.read_bytes, paths)])).hexdigest()
    return folder / "build" / f"{spec['name']}-{digest[:16]}.so"


def _replace(path: Path, binary: bytes) -> None:
    """In one step, so that no other process reads half a file."""
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    draft.write_bytes(binary)
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)
