"""From an example to a task file. Each step takes the first of its ways that agrees with the module."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from kforge.ops import Untraceable, trace
from kforge.ops.pytorch.as_numpy import NumpyCode
from kforge.ops.pytorch.as_pytorch import AtenCode, PytorchCode
from kforge.ops.pytorch.autocast import widened
from kforge.ops.pytorch.axes import Axes
from kforge.ops.pytorch.capture import Freedom, capture
from kforge.ops.pytorch.draft import Draft
from kforge.ops.pytorch.draws import domains
from kforge.ops.pytorch.errors import Unreadable
from kforge.ops.pytorch.example import Example, with_batch
from kforge.ops.pytorch.for_gradients import GradientCode
from kforge.ops.pytorch.names import Names
from kforge.ops.pytorch.verify import OutOfDomain, Verifier
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import TaskFile, load_task

_Way = TypeVar("_Way")


@dataclass(frozen=True)
class Converted:
    """`data` belongs in a file beside the task, under `data_name`. `notes` say where the task is not the module."""

    text: str
    data_name: str
    data: bytes | None
    notes: tuple[str, ...]


def convert(example: Example, stem: str, backward: bool = False, for_drop_in: bool = False) -> Converted:
    """The task `stem.yaml`. With `for_drop_in`, it names its module only if a drop-in can stand for that."""
    example, notes = with_batch(example), list[str]()
    with tempfile.TemporaryDirectory(prefix="kforge-") as scratch:
        reader = _Reader(example, stem, Path(scratch))
        draft = replace(_first(reader.in_pytorch, Freedom), backward=backward)
        if backward and not any(each.learns for each in draft.program.inputs.values()):
            raise InputError("it has no argument of floats and no parameter that learns; leave --backward out")
        try:
            draft = reader.in_numpy(draft)
        except InputError as error:
            draft = replace(draft, why_not_numpy=str(error))
            notes.append(f"the reference is in PyTorch, not NumPy, as {error}. So it needs a model: give --model")
            if backward:
                reader.check_autograd(draft)
    if changed := draft.program.changed_arguments:
        notes.append(f"the module overwrites its argument `{changed[0]}`, which the task leaves as it is")
    if for_drop_in and (obstacle := next(_obstacles(draft), None)):
        draft = replace(draft, names_module=False)
        notes.append(f"the task has no `module`, so `export` will write no drop-in: {obstacle}")
    elif for_drop_in:
        if spare := _spare_keys(draft):
            notes.append(f"the task does not hold `{spare[0]}` of the state_dict, so load a drop-in with strict=False")
        types = {name: node.meta["val"].dtype for name, node in zip(draft.outputs, draft.program.results, strict=True)}
        if (found := widened(example, draft.program.inputs.values(), types)) is None:
            notes.append("the types of its results under autocast were not found, so a drop-in's are the task's")
        draft = replace(draft, widened=found or {})
    return Converted(draft.text, draft.data_name, draft.data, tuple(notes))


class _Reader:
    def __init__(self, example: Example, stem: str, folder: Path) -> None:
        self._example, self._stem, self._folder = example, stem, folder

    def in_pytorch(self, freedom: Freedom) -> Draft:
        program = capture(self._example, freedom)
        names, count = Names(*(each.name for each in program.inputs.values())), len(program.results)
        outputs = tuple(names.fresh(f"y{at + 1}" if count > 1 else "y", "out") for at in range(count))
        axes = Axes(program, names)

        def written(code: type[AtenCode]) -> Draft:
            text = code(program, axes, outputs).write()
            drafts = (Draft(self._example, program, axes, outputs, self._stem, text, each) for each in domains(program))
            return _first(lambda draft: self.checked(draft, Verifier.forward), drafts, OutOfDomain)

        draft = _first(written, (PytorchCode, AtenCode))
        return replace(draft, constraints=tuple(f"{name} >= 2" for name in self._verifier(draft).never_one()))

    def in_numpy(self, draft: Draft) -> Draft:
        """Formulas over the sizes of parameters may keep the built-in Coder from tracing it. Numbers then serve."""
        draft = _with_numpy(draft)
        if not self._traces(draft):
            with contextlib.suppress(InputError):
                plain = _with_numpy(replace(self.in_pytorch(Freedom.ARGUMENTS), backward=draft.backward))
                draft = plain if self._traces(plain) else draft
        return self.checked(draft, Verifier.forward, *[Verifier.backward] * draft.backward)

    def _traces(self, draft: Draft) -> bool:
        try:
            trace(self._loaded(draft).task)
        except Untraceable:
            return False
        return True

    def check_autograd(self, draft: Draft) -> None:
        try:
            self.checked(draft, Verifier.backward)
        except Unreadable as error:
            hint = "Take out any no_grad, checkpoint, gradient hook or autograd.Function; `detach` can be read"
            raise InputError(f"no backward pass was found: {error}. {hint}") from None

    def checked(self, draft: Draft, *checks: Callable[[Verifier], None]) -> Draft:
        verifier = self._verifier(draft)
        try:
            for check in checks:
                check(verifier)
        except Unreadable:
            raise
        except InputError as error:
            raise Unreadable(str(error).partition(". Write the backward pass")[0]) from None
        return draft

    def _verifier(self, draft: Draft) -> Verifier:
        return Verifier(self._example, self._loaded(draft), bool(draft.program.constants))

    def _loaded(self, draft: Draft) -> TaskFile:
        path = self._folder / draft.file_name
        path.write_text(draft.text, encoding="utf-8")
        if data := draft.data:
            (self._folder / draft.data_name).write_bytes(data)
        try:
            return load_task(path)
        except InputError as error:
            cause = re.sub(rf"^{re.escape(str(path))}:\d+: ", "", str(error))
            raise OutOfDomain(f"as it was read, {cause.rpartition('; ')[0] or cause}") from None


def _with_numpy(draft: Draft) -> Draft:
    code = GradientCode if draft.backward else NumpyCode
    return replace(draft, numpy=code(draft.program, draft.axes, draft.outputs).write())


def _first(attempt: Callable[[_Way], Draft], ways: Iterable[_Way], failure: type[Unreadable] = Unreadable) -> Draft:
    """If every way fails, the last one says why."""
    *earlier, last = ways
    for way in earlier:
        try:
            return attempt(way)
        except failure:
            continue
    return attempt(last)


def _obstacles(draft: Draft) -> Iterator[str]:
    if len(draft.outputs) == 1 and any(issubclass(each, tuple | list) for each in draft.example.returned):
        yield "`forward` returns a tuple of one tensor, and a drop-in would return the tensor itself"
    saved = draft.example.module.state_dict()
    for each in draft.program.inputs.values():
        if each.role != "argument" and each.key not in saved:
            yield f"`{each.key}` is not in the state_dict"
        if each.dtype == torch.bool:
            yield f"`{each.key or each.name}` is bool, which the task takes as uint8"


def _spare_keys(draft: Draft) -> list[str]:
    held = {*(each.key for each in draft.program.inputs.values()), *draft.tied}
    return [key for key in draft.example.module.state_dict() if key not in held]
