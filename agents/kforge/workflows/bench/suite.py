"""Turns the arguments of `bench` into tasks and runs."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kforge.runs.folder import LOG, is_run, read_history
from kforge.runs.group.pair import read_pair
from kforge.runs.kernel_files import KernelFile, read_cuda, read_kernel
from kforge.workflows.inputs import problems
from kforge.workflows.inputs.tasks import PathLike, find_task, shipped_tasks
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError
from kforge_toolchain.python.files import MODULE, NATIVE
from kforge_toolchain.task import Task
from kforge_toolchain.task.load import name_from
from kforge_toolchain.text import suggest


@dataclass(frozen=True)
class Member:
    """A task file or a run, with the shapes to time. `folder` has the task's data files.

    `own` is the kernel that was named after it, or a pair's two. It takes the place of its `baselines`.
    """

    path: Path
    task: Task
    folder: Path
    is_run: bool
    shapes: tuple[str, ...]
    baselines: tuple[Path, ...] = ()
    own: tuple[Path, ...] = ()

    def read(self) -> "Member":
        return self

    @property
    def is_problem(self) -> bool:
        return self.task.problem is not None

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def state(self) -> list[object]:
        """What its figures depend on, on any machine. A file that cannot be read is left for its run to report."""
        facts: list[object] = [self.task.model_dump_json(), self.shapes]
        files = [self.folder / each.file.path for each in self.task.inputs if each.file]
        with contextlib.suppress(OSError, InputError):
            for path in files:
                with path.open("rb") as data:
                    facts.append(hashlib.file_digest(data, "sha256").hexdigest())
            if self.is_run:
                logs = [self.path / LOG, *sorted(self.path.glob(f"*/{LOG}"))]  # a pair's runs have their own
                facts += [self.path.resolve().name, *(log.stat().st_size for log in logs)]
            for each in self.own or self.baselines:
                file = KernelFile.of(each)  # a grid may be for one pass, and not fit the pair
                source = read_kernel(each, self.task) if file.is_python else read_cuda(file.path)
                facts += filter(None, [source.digest, file.call])
        return facts


@dataclass(frozen=True)
class Unreadable:
    """A file or a run that was found in a folder, and is no reason to give the others up."""

    path: Path
    error: InputError
    is_problem: bool = False

    def read(self) -> Member:
        raise self.error

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def state(self) -> list[object]:
        return [self.name]


@dataclass(frozen=True)
class Problem:
    """A KernelBench problem. Reading takes seconds, and so is left out where a bench has its figures."""

    path: Path
    is_problem, shapes = True, ("main",)

    def read(self) -> Member:
        return _member(self.path, None)

    def tried(self) -> Member | Unreadable:
        found = _tried(self.path, None)
        return replace(found, is_problem=True) if isinstance(found, Unreadable) else found

    @property
    def name(self) -> str:
        return name_from(self.path)

    @property
    def state(self) -> list[object]:
        return [self.name, problems.read_source(self.path)]


Entry = Member | Problem | Unreadable


def gather(targets: Sequence[PathLike], shapes: Sequence[str] | None) -> list[Entry]:
    """With no target, the shipped tasks. A task that has none of `shapes` is left out. Every problem counts.

    A kernel file belongs to the task or run before it.
    """
    found: list[Entry] = []
    is_folder = False
    for target in map(Path, targets or list(shipped_tasks().values())):
        if _is_kernel(target) and (found or not _is_problem(target)):
            found[-1:] = [_with_kernel(found[-1].read() if found and not is_folder else None, target)]
            continue
        is_folder = target.is_dir() and not is_run(target)
        for path in _within(target) if is_folder else [target]:
            found.append(Problem(path) if _is_problem(path) else (_tried if is_folder else _member)(path, shapes))
    known = dict.fromkeys(shape for each in found if isinstance(each, Member) for shape in each.task.shapes)
    known |= dict.fromkeys(shape for each in found if isinstance(each, Problem) for shape in each.shapes)
    for shape in shapes or ():
        if shape not in known:
            raise InputError(f"--shapes names {shape!r}, which none of these tasks has; {suggest(shape, known)}")
    return [each for each in found if isinstance(each, Unreadable) or set(each.shapes) & set(shapes or known)]


def traceable(suite: Sequence[Entry], device: Device) -> list[Entry]:
    """Without the tasks that only a model can take."""
    from kforge.codegen import obstacle

    return [each for each in suite if not isinstance(each, Member) or not obstacle(each.task, device)]


def _is_kernel(path: Path) -> bool:
    file, call = KernelFile.of(path)
    if call or file.suffix.lower() != ".py":
        return bool(call) or file.suffix.lower() in NATIVE
    with contextlib.suppress(InputError):
        text = problems.read_source(file)
        return problems.defines(text, MODULE) or not (problems.is_problem(text) or problems.defines(text, "Model"))
    return False


def _with_kernel(member: Member | None, path: Path) -> Member:
    if not member:
        raise InputError(f"{path}: a kernel comes right after its task or run, as in: kforge bench TASK {path}")
    is_python = KernelFile.of(path).is_python
    if member.own and (
        is_python or not member.task.backward or member.own[1:] or KernelFile.of(member.own[0]).is_python
    ):
        raise InputError(f"{path}: a bench takes one kernel of yours for a task; `kforge compare` takes several")
    if is_python or not member.task.backward:
        read_kernel(path, member.task)  # so that a bad one is refused before any search
    return replace(member, own=(*member.own, path))


def _is_problem(path: Path) -> bool:
    with contextlib.suppress(InputError):
        return path.suffix.lower() == ".py" and problems.is_problem(problems.read_source(path))
    return False


def _within(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    paths = [path for path in paths if path.suffix.lower() in (".yaml", ".yml") or is_run(path) or _is_problem(path)]
    if not paths:
        raise InputError(f"{folder}: this folder is no run, and holds no task file and no run")
    return paths


def _member(path: Path, shapes: Sequence[str] | None) -> Member:
    if holds_run := is_run(path):
        task, folder, baselines = (read_pair(path) or read_history(path)).task, path, []
    else:
        loaded = find_task(path)
        task, folder, baselines = loaded.task, loaded.folder, [loaded.baseline, loaded.backward_baseline]
    chosen = tuple(name for name in task.shapes if shapes is None or name in shapes)
    return Member(path, task, folder, holds_run, chosen, tuple(filter(None, baselines)))


def _tried(path: Path, shapes: Sequence[str] | None) -> Member | Unreadable:
    try:
        return _member(path, shapes)
    except InputError as error:
        return Unreadable(path, error)
