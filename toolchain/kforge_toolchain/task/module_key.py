"""Reads a task file's `module`."""

from collections.abc import Iterable, Sequence

from kforge_toolchain.task.document import Value, quote
from kforge_toolchain.task.model import Task
from kforge_toolchain.task.module import ALWAYS, Module, Widened
from kforge_toolchain.text import suggest

KEYS = ("name", "arguments", "results", "parameters", "buffers", "batch", "tied", "widened")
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
        batch=_one_of(fields["batch"], task.dimensions, "dimension") if "batch" in fields else None,
        tied=_tied(fields["tied"], parameters | buffers) if "tied" in fields else {},
        widened=_widened(fields["widened"], task) if "widened" in fields else {},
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


def _tied(value: Value, held: dict[str, Value]) -> dict[str, str]:
    tied = value.items("{head.weight: w}")
    for key in tied.keys() & {each.text() for each in held.values()}:
        tied[key].fail(f"`module` names the key {quote(key)} twice; remove one")
    return {key: _one_of(name, list(held), "parameter or buffer") for key, name in tied.items()}


def _widened(value: Value, task: Task) -> Widened:
    inputs, outputs = ([each.name for each in side if each.dtype.is_float] for side in (task.inputs, task.outputs))
    found: Widened = {}
    for name, causes in value.items("{y: [x]}").items():
        if name not in outputs:
            causes.fail(f"`widened` names {quote(name)}, which is no output of floats; {suggest(name, outputs)}")
        if not causes.is_list and causes.text().strip() == ALWAYS:
            found[name] = ALWAYS
        else:
            found[name] = tuple(_one_of(x, inputs, "input of floats") for x in causes.entries(f"[x], or {ALWAYS}"))
    return found


def _one_of(value: Value, known: Sequence[str], kind: str) -> str:
    name = value.text().strip()
    if name not in known:
        value.fail(f"{value.what} is {quote(name)}, which is no {kind}; {suggest(name, known)}")
    return name
