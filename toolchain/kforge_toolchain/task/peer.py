"""Checks a task's `peer` as far as that can be done without PyTorch."""

import ast
import builtins
import symtable

from kforge_toolchain.task.document import Value
from kforge_toolchain.task.model import Task
from kforge_toolchain.task.trial import parse_code
from kforge_toolchain.text import suggest

_MODULES = {"torch": "torch", "F": "torch.nn.functional"}


def check_peer(task: Task, place: Value) -> None:
    """Fails at the faulty line of the task file. `place` is where the peer is written."""
    assert task.peer is not None
    tree = parse_code(task.peer, "peer", place)
    table = symtable.symtable(task.peer, "<peer>", "exec")
    given = [*task.dimensions, *task.scalars, *(tensor.name for tensor in task.inputs)]
    assigned = [symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()]
    known, bound = [*_MODULES, *given], _bound(table) | vars(builtins).keys()
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(names=[ast.alias(name="*")]):
                place.fail("the peer imports `*`; name what it imports", node.lineno)
            case ast.Name(id=name) if name not in known and name not in bound:
                hint = "write it in PyTorch" if name in ("np", "erf") else suggest(name, [*known, *assigned])
                place.fail(f"the peer uses the unknown name {name!r}; {hint}", node.lineno)
            case ast.Attribute(value=ast.Name(id=name)) if name in _MODULES and name in (
                *task.dimensions,
                *task.scalars,
            ):
                place.fail(f"`{name}` is this task's own number; import {_MODULES[name]} by another name", node.lineno)
    for tensor in task.outputs:
        if tensor.name not in (*given, *assigned):
            spare = [name for name in assigned if not task.writes(name)]
            hint = suggest(tensor.name, spare, f"add a line `{tensor.name} = ...`")
            place.fail(f"the peer never sets the output {tensor.name!r}; {hint}")


def _bound(table: symtable.SymbolTable) -> set[str]:
    """The names that any scope of the code binds."""
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local() or symbol.is_assigned()}
    return own.union(*map(_bound, table.get_children()))
