"""From an example to a task file. Each step takes the first of its options that agrees with the module."""

import contextlib
import math
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from kforge.compiler.frontend.numpy.tracer import trace
from kforge.compiler.frontend.torch.angles import with_exact_angles
from kforge.compiler.frontend.torch.as_pytorch import AtenCode, PytorchCode
from kforge.compiler.frontend.torch.autocast import widened
from kforge.compiler.frontend.torch.axes import Axes
from kforge.compiler.frontend.torch.batch import with_batch
from kforge.compiler.frontend.torch.capture import Freedom, Program, capture
from kforge.compiler.frontend.torch.draft import Draft
from kforge.compiler.frontend.torch.draws import domains
from kforge.compiler.frontend.torch.effects import with_updates
from kforge.compiler.frontend.torch.errors import Unreadable
from kforge.compiler.frontend.torch.example import Example
from kforge.compiler.frontend.torch.for_gradients import GradientCode
from kforge.compiler.frontend.torch.hidden_gradients import refuse_hidden_gradients
from kforge.compiler.frontend.torch.layers import LayerCode
from kforge.compiler.frontend.torch.module_key import module_of
from kforge.compiler.frontend.torch.names import Names
from kforge.compiler.frontend.torch.reduced import LARGE, reduced, trial_bytes
from kforge.compiler.frontend.torch.roundings import round_trip
from kforge.compiler.frontend.torch.verify import OutOfDomain, Verifier
from kforge.compiler.ir import Untraceable
from kforge_toolchain.errors import InputError
from kforge_toolchain.process import memory_limit
from kforge_toolchain.task import TaskFile, load_task
from kforge_toolchain.task.dims import evaluate

_Option = TypeVar("_Option")


@dataclass(frozen=True)
class Converted:
    """`data` belongs in a file beside the task, under `data_name`. `notes` say where the task is not the module."""

    text: str
    data_name: str
    data: bytes | None
    notes: tuple[str, ...]


@torch.compiler.set_stance("force_eager")  # type: ignore[untyped-decorator]  # a module may have compiled parts
def convert(example: Example, stem: str, backward: bool = False, least_width: int = 1) -> Converted:
    """The task `stem.yaml`. It allows no dimension of a parameter under `least_width`, unless the module's own is."""
    graphs, notes = _Graphs(), list[str]()
    example = with_batch(with_updates(with_exact_angles(example)), graphs.of)
    with tempfile.TemporaryDirectory(prefix="kforge-") as scratch:
        reader = _Reader(example, graphs, stem, Path(scratch))
        draft = replace(_first(reader.in_pytorch, Freedom), backward=backward)
        widths = {name: min(size, least_width) for name, size in draft.axes.sizes.items()}
        bounds = (f"{name} >= {size}" for name, size in widths.items() if size > 1 and name in draft.held_dimensions)
        draft = replace(draft, constraints=(*draft.constraints, *bounds))
        if backward and not draft.gradients:
            raise InputError("it reads no argument of floats and no parameter that learns; leave --backward out")
        if backward:
            refuse_hidden_gradients(example, draft.program)
        try:
            draft = reader.in_numpy(draft)
        except InputError as error:
            if rounded := next(filter(None, (round_trip(each, draft.program) for each in draft.program.steps)), None):
                raise InputError(
                    f"it rounds values to {rounded} and back, which only a reference in NumPy can say, and {error}"
                ) from None
            cause = str(error).replace("as it was read,", "in NumPy")
            draft = replace(draft, why_not_numpy=cause)
            notes.append(f"the reference is in PyTorch, not NumPy, as {cause}. So it needs a model: give --model")
            if backward:
                reader.check_autograd(draft)
        if draft.numpy and (obstacle := reader.untraceable(draft)):
            notes.append(f"{obstacle}. So it needs a model: give --model")
    types = {name: node.meta["val"].dtype for name, node in zip(draft.outputs, draft.program.results, strict=True)}
    module = module_of(draft, widened(example, draft.program.inputs.values(), types))
    if module.obstacle:
        notes.append(f"`export` will write no drop-in: {module.obstacle}")
    draft = replace(draft, module=module)
    return Converted(draft.text, draft.data_name, draft.data, tuple(notes))


class _Graphs:
    """Those of one module. Each is traced once."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Program] = {}

    def of(self, example: Example, freedom: Freedom = Freedom.ALL) -> Program:
        key = (freedom, *(each.shape for each in example.arguments))
        if key not in self._known:
            self._known[key] = capture(example, freedom)
        return self._known[key]


class _Reader:
    def __init__(self, example: Example, graphs: _Graphs, stem: str, folder: Path) -> None:
        self._example, self._graphs, self._stem, self._folder = example, graphs, stem, folder
        self._tasks: dict[str, TaskFile] = {}

    def in_pytorch(self, freedom: Freedom) -> Draft:
        program = self._graphs.of(self._example, freedom)
        buffers = [each.name for each in self._example.state if each.name in self._example.updated]
        names, count = Names(*(each.name for each in program.inputs.values())), len(program.results) - len(buffers)
        outputs = tuple(names.fresh(f"y{at + 1}" if count > 1 else "y", "out") for at in range(count))
        outputs += tuple(names.fresh(f"new_{name}") for name in buffers)
        axes = Axes(program, names)
        if (needed := trial_bytes(program, axes)) > memory_limit():
            raise Unreadable(
                f"its `forward` holds its sizes fixed, and at those a check in float64 needs {needed / 2**30:.0f} GiB; "
                "read it with smaller inputs, or on a machine with more memory"
            )

        def written(code: type[AtenCode]) -> Draft:
            text = code(program, axes, outputs).write()
            drafts = (Draft(self._example, program, axes, outputs, self._stem, text, each) for each in domains(program))
            return _first(lambda draft: self.checked(draft, Verifier.forward), drafts, OutOfDomain)

        draft = _first(written, (PytorchCode, AtenCode))
        return replace(draft, constraints=tuple(self._verifier(draft).needed(axes.doubts)))

    def in_numpy(self, draft: Draft) -> Draft:
        """Where it cannot be traced with the parameters' sizes free, as when a sum of them is split, they are fixed."""
        draft, can_trace = self._constrained(draft)
        if not can_trace and draft.held_dimensions:
            with contextlib.suppress(Unreadable):
                fixed = replace(self.in_pytorch(Freedom.ARGUMENTS), backward=draft.backward)
                fixed, can_trace = self._constrained(fixed)
                draft = fixed if can_trace else draft
        return _with_numpy(self.checked(draft, Verifier.forward, *[Verifier.backward] * draft.backward), rounds=True)

    def _constrained(self, draft: Draft) -> tuple[Draft, bool]:
        """With the constraints that a trace needs, as `T >= 2` for the mean of `x[:, 1:]`, and whether they suffice."""
        draft = _with_numpy(draft)
        while (error := self.untraceable(draft)) and (lacking := error.constraint):
            if lacking in draft.constraints or not evaluate(lacking, draft.axes.sizes):
                break
            draft = replace(draft, constraints=(*draft.constraints, lacking))
        return draft, error is None

    def untraceable(self, draft: Draft) -> Untraceable | None:
        try:
            trace(self._loaded(draft).task)
        except Untraceable as error:
            return error
        return None

    def check_autograd(self, draft: Draft) -> None:
        try:
            self.checked(draft, Verifier.backward)
        except Unreadable as error:
            hint = "Take out any checkpoint, and write what changes a gradient with `detach`"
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
        loaded, program = self._loaded(draft), draft.program
        is_large = sum(math.prod(x.shape) for x in program.inputs.values() if x.role != "argument") > LARGE
        if is_large and (smaller := reduced(program, draft.axes)):
            verifier = Verifier(self._example, loaded, bool(program.constants), smaller)
            if verifier.runs():
                return verifier
        return Verifier(self._example, loaded, bool(program.constants))

    def _loaded(self, draft: Draft) -> TaskFile:
        path, text = self._folder / draft.file_name, draft.text
        path.write_text(text, encoding="utf-8")
        if data := draft.data:
            (self._folder / draft.data_name).write_bytes(data)
        try:
            if text not in self._tasks:
                self._tasks[text] = load_task(path)
            return self._tasks[text]
        except InputError as error:
            cause = re.sub(rf"^{re.escape(str(path))}:\d+: ", "", str(error))
            raise OutOfDomain(f"as it was read, {cause.rpartition('; ')[0] or cause}") from None


def _with_numpy(draft: Draft, rounds: bool = False) -> Draft:
    """The module is run in float64, where a cast does nothing. So the text that is held against it has no `rounds`."""
    code = GradientCode if draft.backward else LayerCode
    return replace(draft, numpy=code(draft.program, draft.axes, draft.outputs, rounds).write())


def _first(
    attempt: Callable[[_Option], Draft], options: Iterable[_Option], failure: type[Unreadable] = Unreadable
) -> Draft:
    """If every option fails, the last one says why."""
    *earlier, last = options
    for option in earlier:
        try:
            return attempt(option)
        except failure:
            continue
    return attempt(last)
