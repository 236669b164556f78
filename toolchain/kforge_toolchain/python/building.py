"""What can be done for a Python kernel ahead of its checks, and without the card."""

import sys
import tempfile
from pathlib import Path

from kforge_toolchain.cache import cached_folder
from kforge_toolchain.device import Device
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.process import run_bounded
from kforge_toolchain.source import Source

_SECONDS = 900


def laid_out(source: Source) -> Path:
    """The folder of its files. Both passes of a step and all functions of a file share it, and so their extensions."""
    key = [source.model_copy(update={"entry": None}).digest, source.main]

    def fill(folder: Path) -> None:
        source.write(folder / "src")

    return cached_folder("kernels", key, fill) / "src"


def builds_extensions(source: Source) -> bool:
    return not source.main.lower().endswith(".py") or any("cpp_extension" in each for each in source.files.values())


def build_python(source: Source, device: Device) -> Path:
    """Raises `Rejected` for bad syntax, or an extension that does not compile. Other faults wait for a check."""
    for name, text in source.files.items():
        try:
            compile(text if name.lower().endswith(".py") else "", name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            quoted = source.line(name, line := getattr(error, "lineno", None) or 1)
            raise Rejected(f"it does not compile:\n{name}:{line}: {error.args[0]}\n  {quoted}".rstrip()) from None
    folder = laid_out(source)
    if builds_extensions(source):

        def fill(draft: Path) -> None:
            with tempfile.TemporaryDirectory(prefix="kforge-") as scratch:
                (order := Path(scratch, "source.json")).write_text(source.model_dump_json(), encoding="utf-8")
                command = [
                    sys.executable,
                    "-m",
                    "kforge_toolchain.python.loading",
                    str(order),
                    device.model_dump_json(),
                ]
                done = run_bounded(command, Path(scratch), _SECONDS, {"CUDA_VISIBLE_DEVICES": ""})
                if done.limit:
                    raise Rejected(f"its build {done.limit}")
                if (fault := Path(scratch, "fault")).exists():
                    raise Rejected(fault.read_text(encoding="utf-8"))

        cached_folder("prebuilt", [str(folder), device.arch, sys.executable], fill)
    return folder / source.main
