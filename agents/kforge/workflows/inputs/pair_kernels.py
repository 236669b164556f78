"""Reads the kernels that a user names for a pair: two files, one in Python, or a run's folder or its `best.cu`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kforge.compiler.frontend.passes import choices, split_pair
from kforge.runs.group.pair import Pair, read_pair
from kforge.runs.kernel_files import KernelFile
from kforge.runs.own_files import BEST
from kforge.runs.types import PASSES, Pass
from kforge.workflows.inputs.tasks import PathLike
from kforge_toolchain.errors import InputError
from kforge_toolchain.peers.step import Step
from kforge_toolchain.task import Signature, Task, TaskFile
from kforge_toolchain.task.passes import Passes, backward_task, forward_task


class Kernels(NamedTuple):
    """`paths` are kernel files, or both passes' folders of the run at `path`. `passes` are their tasks."""

    path: Path
    name: str
    paths: dict[Pass, Path]
    passes: Passes


def read_kernels(loaded: TaskFile, paths: Sequence[Path]) -> list[Kernels]:
    """Files come two at a time: the forward kernel, and then the backward one. One in Python comes alone."""
    stated, found, pending = split_pair(loaded.task, loaded.folder), [], list(map(_run_or_file, paths))
    while pending:
        path = pending.pop(0)
        file = KernelFile.of(path)
        if file.path.is_dir():
            if not (pair := read_pair(path)):
                raise InputError(f"{path}: this folder is no run of a pair, and {loaded.task.name} is a pair")
            own = {name: pair.run_of(name) for name in PASSES}
            found.append(Kernels(path, path.resolve().name, own, _as_run(loaded, stated, pair)))
        elif not file.path.exists():
            raise InputError(f"{file.path}: no such kernel file or run folder")
        elif file.is_python:
            found.append(Kernels(path, file.name, dict.fromkeys(PASSES, path), for_autograd(loaded.task, stated)))
        elif not pending or (second := KernelFile.of(pending[0])).path.is_dir() or second.is_python:
            launches = "".join(f"\n  {Signature(task).launch}" for task in (stated.forward, stated.backward))
            raise InputError(
                f"{loaded.task.name} is a pair, so {path} needs a second file: give the forward kernel and then the "
                f"backward one. They define:{launches}"
            )
        else:
            both = dict(zip(PASSES, (path, pending.pop(0)), strict=True))
            found.append(Kernels(path, f"{file.name} + {second.name}", both, stated))
    return found


def for_autograd(pair: Task, stated: Passes) -> Passes:
    """The passes of a kernel in Python. It saves what it likes, so its backward pass is held against the inputs."""
    forward, taken = forward_task(pair, ()), [each.name for each in pair.inputs]
    if not stated.saved and set(taken) <= {each.name for each in stated.backward.inputs}:
        return stated.model_copy(update={"forward": forward})
    reference = Step.of(pair, stated).task.reference if stated.saved else stated.backward.reference
    return Passes(forward=forward, backward=backward_task(pair, forward, reference, taken), warnings=stated.warnings)


def splits_for(loaded: TaskFile, given: Sequence[PathLike | None]) -> tuple[list[Passes], Sequence[PathLike | None]]:
    """The splits that are open to a run with these baselines, and each pass's baseline."""
    if not any(given):
        return choices(loaded.task, loaded.folder), given
    stated, in_python = split_pair(loaded.task, loaded.folder), [x for x in given if x and KernelFile.of(x).is_python]
    if in_python and (given[1] or not given[0]):
        raise InputError(f"{in_python[0]}: its autograd gives both passes, so name it alone, as --baseline")
    return ([for_autograd(loaded.task, stated)], in_python * 2) if in_python else ([stated], given)


def _run_or_file(path: Path) -> Path:
    """A pair's `best.cu` stands for its run, which knows what is saved and holds the headers."""
    if path.name != BEST or not path.is_file() or not (pair := read_pair(path.parent)):
        return path
    if not pair.is_best(path.read_text(encoding="utf-8", errors="replace")):
        raise InputError(f"{path} differs from its runs' {BEST}; give the run's folder, or a file for each pass")
    return path.parent


def _as_run(loaded: TaskFile, stated: Passes, pair: Pair) -> Passes:
    """The task's passes for what that run saves. Their truth comes from the task file, and not from the run."""
    task, ran = loaded.task, pair.passes
    if _headers(stated.forward, stated.backward) == _headers(ran.forward, ran.backward):
        return stated
    assert task.backward and pair.task.backward
    if _headers(task) != _headers(pair.task) or task.backward.gradients != pair.task.backward.gradients:
        raise InputError(f"{pair.folder}: this run is for {pair.task.name}, whose tensors are not those of {task.name}")
    derived = ["reference", *(("saved", "inputs", "forward_reference") if ran.in_forward else ())]
    backward = ran.as_key(task).model_copy(update=dict.fromkeys(derived))
    try:
        return split_pair(task.model_copy(update={"backward": backward}), loaded.folder)
    except InputError as error:
        raise InputError(f"{pair.folder}: {task.name} cannot save what this run saves: {error}") from None


def _headers(*tasks: Task) -> list[str]:
    return [Signature(task).header for task in tasks]
