"""A problem file in KernelBench's format as a task. Each is read once, and its task is kept in the cache."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from kforge import __version__
from kforge_toolchain.cache import cached_folder
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import TaskFile, load_task
from kforge_toolchain.task.document import MAX_BYTES
from kforge_toolchain.task.load import name_from
from kforge_toolchain.task.reference import contained, require_pytorch
from kforge_toolchain.text import read_text

_NAMES = ("Model", "get_inputs", "get_init_inputs")
_STEM = "task"


def read_source(path: Path) -> str:
    return read_text(path, "Python file", MAX_BYTES)


def is_problem(text: str) -> bool:
    """Whether the text defines two of a problem's three names, so that one with a fault still counts."""
    return sum(defines(text, name) for name in _NAMES) >= 2


def defines(text: str, name: str) -> bool:
    return bool(re.search(rf"^((class|def) +{name}\b|{name} *=)", text, re.MULTILINE))


def load_problem(path: Path) -> TaskFile:
    text = read_source(path)
    if not (is_problem(text) and defines(text, "Model")):
        raise InputError(
            f"{path}: a Python file is a task only in KernelBench's format, with `Model`, `get_inputs` and "
            f"`get_init_inputs`. For another module: kforge init --from {path.name}:CLASS --input x=8192x64 --out TASK"
        )
    folder = cached_folder("problems", [path.name, text, *_reader()], lambda draft: _convert(path, text, draft))
    loaded = load_task(folder / f"{_STEM}.yaml")
    return dataclasses.replace(loaded, task=loaded.task.model_copy(update={"name": name_from(path), "problem": text}))


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """While the user's code runs, errors name its file, and what it prints stays out of `--json`."""
    from kforge.compiler.frontend.torch.errors import blaming

    try:
        with contained(), blaming("reading it", path):
            yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _reader() -> list[str]:
    """The code that reads a problem, so that no task outlives a change to it."""
    files = sorted((Path(__file__).parents[2] / "compiler/frontend/torch").glob("*.py"))
    return [__version__, *(each.read_text(encoding="utf-8") for each in files)]


def _convert(path: Path, text: str, folder: Path) -> None:
    require_pytorch(f"the problem {path}")
    from kforge.compiler.frontend.torch.convert import convert
    from kforge.compiler.frontend.torch.source import problem_example
    from kforge.compiler.frontend.torch.threads import one_thread

    with naming(path), one_thread():
        converted = convert(problem_example(path, text), _STEM)
    (folder / f"{_STEM}.yaml").write_text(converted.text, encoding="utf-8")
    if converted.data:
        (folder / converted.data_name).write_bytes(converted.data)
