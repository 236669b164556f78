"""Loads a task file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kforge_toolchain.task.model import Task
from kforge_toolchain.text import read_text


@dataclass(frozen=True)
class TaskFile:
    task: Task
    folder: Path
    baseline: Path | None


def load_task(path: Path) -> TaskFile:
    raw = yaml.safe_load(read_text(path, "task file", 1 << 20))
    raw.setdefault("name", path.stem)

    def tensor(name: str, spec: Any) -> dict[str, Any]:
        spec = {"shape": spec} if isinstance(spec, list) else spec
        texts = {key: [str(each) for each in spec[key]] for key in ("shape", "range") if key in spec}
        return {"name": name, "dtype": raw["dtype"], "expression": spec.get("from"), **spec, **texts}

    for side in ("inputs", "outputs"):
        raw[side] = [tensor(*item) for item in raw[side].items()]
    folder = path.absolute().parent
    return TaskFile(Task(**raw), folder, (folder / raw["baseline"]).resolve() if "baseline" in raw else None)


def store_task(loaded: TaskFile, folder: Path) -> Task:
    return loaded.task


def review_task(loaded: TaskFile) -> list[str]:
    return []
