"""Reads a task file's `module`."""

from collections.abc import Iterable

from kforge_toolchain.task.document import Value, quote
from kforge_toolchain.task.model import Task
from kforge_toolchain.task.module import Module
from kforge_toolchain.text import suggest

KEYS = ("name", "arguments", "results", "parameters", "buffers", "batch")
_EXAMPLE = "module: {name: MLP, arguments: [x], results: [y], parameters: {w: fc.weight}}"


def read_module(value: Value, task: Task) -> Module:
    """Each input is exactly one of an argument, a parameter and a buffer."""
    fields = value.fields(KEYS, _EXAMPLE, "`module`")
    for key in KEYS[:3]:
        if key not in fields:
            value.fail(f"`module` has no `{key}`; write it like {_EXAMPLE}")
    name = fields["name"].text().strip()
    if not (name.isascii() and name.isidentifier()):
        fields["name"].fail(f"{fields['name'].what} is {quote(name)}; give the name of the class, in ASCII")
    arguments, results = ([(each.text(), each) for each in fields[key].entries("[x]")] for key in KEYS[1:3])
    parameters, buffers = (fields[key].items("{w: fc.weight}") if key in fields else {} for key in KEYS[3:5])
    _each_once([*arguments, *parameters.items(), *buffers.items()], [t.name for t in task.inputs], "input", value)
    _each_once(results, [tensor.name for tensor in task.outputs], "output", value)
    return Module(
        name=name,
        arguments=tuple(name for name, _ in arguments),
        results=tuple(name for name, _ in results),
        parameters={name: key.text() for name, key in parameters.items()},
        buffers={name: key.text() for name, key in buffers.items()},
        batch=_batch(fields["batch"], task) if "batch" in fields else None,
    )


def _each_once(named: Iterable[tuple[str, Value]], known: list[str], kind: str, module: Value) -> None:
    missing = list(known)
    for name, place in named:
        if name not in known:
            place.fail(f"`module` names {quote(name)}, which is no {kind}; {suggest(name, known)}")
        if name not in missing:
            place.fail(f"`module` names the {kind} {quote(name)} twice; remove one")
        missing.remove(name)
    if missing:
        where = "`results`" if kind == "output" else "`arguments`, `parameters` or `buffers`"
        module.fail(f"`module` leaves out the {kind} {missing[0]!r}; add it to its {where}")


def _batch(value: Value, task: Task) -> str:
    name = value.text().strip()
    if name not in task.dimensions:
        value.fail(f"{value.what} is {quote(name)}, which is no dimension; {suggest(name, task.dimensions)}")
    return name
