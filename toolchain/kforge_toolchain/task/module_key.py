"""Reads a task file's `module`."""

from collections.abc import Iterable, Sequence

from kforge_toolchain.task import patterns
from kforge_toolchain.task.dims import names_in
from kforge_toolchain.task.document import Value, quote
from kforge_toolchain.task.fields import read_formulas
from kforge_toolchain.task.model import Task
from kforge_toolchain.task.module import ALWAYS, Mode, Module, Unused, Widened
from kforge_toolchain.text import suggest

KEYS = (
    *("name", "arguments", "results", "parameters", "buffers", "batch", "tied", "widened"),
    *("signature", "declared", "returns", "non_persistent"),
    *("modes", "frozen", "updated", "aliases", "clamped", "fixed", "unused", "obstacle"),
)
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
    updated = _updated(fields["updated"], task, [*dict(arguments), *buffers]) if "updated" in fields else {}
    returned = [name for name, _ in results]
    unreturned = [(name, value) for name in updated.values() if name not in returned]
    _each_once([*results, *unreturned], [tensor.name for tensor in task.outputs], "output", value)
    given = [name for name, _ in arguments]
    unsaved, frozen = (fields[key].entries("[w]") if key in fields else [] for key in ("non_persistent", "frozen"))

    stored = [tensor.name for tensor in task.inputs if tensor.file and tensor.name in buffers]

    def entries(key: str, example: str) -> dict[str, Value]:
        return fields[key].items(example) if key in fields else {}

    return Module(
        name=name,
        arguments=tuple(given),
        results=tuple(returned),
        parameters={name: key.text() for name, key in parameters.items()},
        buffers={name: key.text() for name, key in buffers.items()},
        batch=_one_of(fields["batch"], task.dimensions, "dimension") if "batch" in fields else None,
        tied=_tied(fields["tied"], parameters | buffers) if "tied" in fields else {},
        widened=_widened(fields["widened"], task) if "widened" in fields else {},
        modes=_modes(fields["modes"]) if "modes" in fields else None,
        signature=_signature(fields["signature"], given) if "signature" in fields else {},
        declared=fields["declared"].text().strip() if "declared" in fields else None,
        returns=_patterns(fields["returns"], [fields["returns"]], returned)[0] if "returns" in fields else None,
        non_persistent=tuple(_one_of(each, stored, "buffer with a `file`") for each in unsaved),
        frozen=tuple(_one_of(each, list(parameters), "parameter") for each in frozen),
        updated=updated,
        aliases=_aliases(entries("aliases", "{y2: x}"), given, returned),
        clamped=_clamped(entries("clamped", "{ids: [-1, 1]}"), task, given),
        fixed=_fixed(entries("fixed", "{H: 64}"), task),
        unused={key: _unused(each) for key, each in entries("unused", "{w: {shape: [4], dtype: float32}}").items()},
        obstacle=fields["obstacle"].text().strip() if "obstacle" in fields else None,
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


def _signature(value: Value, arguments: list[str]) -> dict[str, str]:
    entries = value.items('{x: x, angles: "(cos, sin)", mask: None}')
    return dict(zip(entries, _patterns(value, list(entries.values()), arguments), strict=True))


def _patterns(whole: Value, values: Sequence[Value], tensors: list[str]) -> list[str]:
    """Together they name those tensors, in order."""
    named = []
    for value in values:
        try:
            named += patterns.names(value.text())
        except ValueError as error:
            value.fail(f'{value.what} is {quote(value.text())}, and {error}; write it like "(y, None)"')
    if named != tensors:
        whole.fail(f"{whole.what} names {', '.join(named) or 'no tensor'}; name {', '.join(tensors)}, in that order")
    return [value.text().strip() for value in values]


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


def _modes(value: Value) -> dict[str, Mode]:
    modes = value.items("{dropout: eval}").items()
    return {path: "train" if _one_of(mode, ("train", "eval"), "mode") == "train" else "eval" for path, mode in modes}


def _updated(value: Value, task: Task, arguments: Sequence[str]) -> dict[str, str]:
    inputs, outputs = ({each.name: each for each in side} for side in (task.inputs, task.outputs))
    found = {}
    for name, place in value.items("{residual: new_residual}").items():
        before = inputs[_key(name, place, arguments, "argument or buffer")]
        after = outputs[_one_of(place, list(outputs), "output")]
        if before.shape != after.shape:
            place.fail(f"`updated` gives {quote(name)} the values of {quote(after.name)}, which has another shape")
        found[name] = after.name
    return found


def _aliases(entries: dict[str, Value], arguments: Sequence[str], results: Sequence[str]) -> dict[str, str]:
    found = {}
    for name, place in entries.items():
        earlier = results[: results.index(_key(name, place, results, "result"))]
        found[name] = _one_of(place, [*arguments, *earlier], "argument or earlier result")
    return found


def _clamped(entries: dict[str, Value], task: Task, arguments: Sequence[str]) -> dict[str, tuple[str, str]]:
    ranged = [each.name for each in task.inputs if each.range and each.name in arguments]
    axes, found = {axis for each in task.inputs for axis in each.shape}, {}
    for name, place in entries.items():
        _key(name, place, ranged, "argument with a `range`")
        ends = [formula for _, formula in read_formulas(place.entries("[0, T]"), task.shapes)]
        if len(ends) != 2 or not all(axes.issuperset(names_in(each)) for each in ends):
            place.fail(f"{place.what} needs two ends, of numbers and inputs' axes; write it like [0, T]")
        found[name] = ends[0], ends[1]
    return found


def _fixed(entries: dict[str, Value], task: Task) -> dict[str, int]:
    found = {_key(name, place, task.dimensions, "dimension"): _whole(place) for name, place in entries.items()}
    for name, size in found.items():
        for shape, sizes in task.shapes.items():
            if sizes[name] != size:
                entries[name].fail(
                    f"{name} is {sizes[name]} at shape {quote(shape)}, but the reference holds numbers that the "
                    f"module's constructor may have worked out from {name} = {size}; run `kforge init --from` on the "
                    f"module at that size, or take {name} out of `fixed` if they hold at any"
                )
    return found


def _unused(value: Value) -> Unused:
    example = "{shape: [4], dtype: float32, parameter: true}"
    fields = value.fields(("shape", "dtype", "parameter"), example)
    if not fields.keys() >= {"shape", "dtype"} or not fields["dtype"].text().isidentifier():
        value.fail(f"{value.what} needs a shape and a type; write it like {example}")
    return Unused(
        shape=tuple(map(_whole, fields["shape"].entries("[4]"))),
        dtype=fields["dtype"].text(),
        parameter="parameter" in fields and fields["parameter"].flag(),
    )


def _whole(value: Value) -> int:
    number = value.number()
    if not (0 <= number < 2**63 and number.is_integer()):
        value.fail(f"{value.what} is {quote(value.text())}; give a whole number")
    return int(number)


def _key(name: str, place: Value, known: Sequence[str], kind: str) -> str:
    if name not in known:
        place.fail(f"`module` names {quote(name)}, which is no {kind}; {suggest(name, known)}")
    return name


def _one_of(value: Value, known: Sequence[str], kind: str) -> str:
    name = value.text().strip()
    if name not in known:
        value.fail(f"{value.what} is {quote(name)}, which is no {kind}; {suggest(name, known)}")
    return name
