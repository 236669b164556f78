"""Puts a task's data files where a run folder keeps them."""

import shutil
from pathlib import Path

from kforge_toolchain.errors import MachineError
from kforge_toolchain.task.load import TaskFile
from kforge_toolchain.task.model import DataFile, Task, Tensor


def store_task(loaded: TaskFile, folder: Path) -> Task:
    """Copies the data files to `folder/data/`, and returns the task with paths relative to `folder`."""
    copies: dict[Path, str] = {}

    def moved(tensor: Tensor) -> Tensor:
        if tensor.file is None:
            return tensor
        source = (loaded.folder / tensor.file.path).resolve()
        if source not in copies:
            name = Path(tensor.file.path).name
            while f"data/{name}".lower() in map(str.lower, copies.values()):
                name = f"{tensor.name}-{name}"
            copies[source] = f"data/{name}"
            _copy(source, folder / copies[source])
        return tensor.model_copy(update={"file": DataFile(path=copies[source], key=tensor.file.key)})

    return loaded.task.model_copy(update={"inputs": tuple(map(moved, loaded.task.inputs))})


def _copy(source: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.resolve() != source:
            shutil.copyfile(source, target)
    except OSError as error:
        raise MachineError(f"cannot copy {source} to {target}: {error.strerror or error}") from None
