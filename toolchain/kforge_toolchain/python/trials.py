"""Leaves out a script's own trials of its function: the tests and benchmarks that many run as they are imported."""

import ast
import re

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_REGISTERS = re.compile(r"register|\.impl\(")


def without_trials(tree: ast.Module, function: str) -> ast.Module:
    """A statement goes if it calls `function`, or uses what does. What the function needs, or registers, stays."""
    needed, entry = _names(ast.parse(function, mode="eval")), function.partition("(")[0].strip()
    while more := {name for each in tree.body if _bound(each) & needed for name in _names(each)} - needed:
        needed |= more
    users, kept = set[str](), []
    for statement in tree.body:
        if (_names(statement) & users or _tries(statement, entry)) and not _bound(statement) & needed:
            users |= _bound(statement)
            if not isinstance(statement, _DEFINITIONS) and not _REGISTERS.search(ast.unparse(statement)):
                continue
        kept.append(statement)
    return ast.Module(kept, [])


def _names(node: ast.AST) -> set[str]:
    """Those of the module that it uses. A script's `y` is not its function's."""
    found = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    if not isinstance(node, ast.FunctionDef):
        return found
    own = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    own |= {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    return (found - own).union(_globals(node), *map(_names, [node.args, *node.decorator_list]))


def _globals(node: ast.AST) -> set[str]:
    return {name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names}


def _bound(statement: ast.stmt) -> set[str]:
    """The names that it defines, or whose values it assigns to in part."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name} | _globals(statement)
    stores = (each for each in ast.walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store))
    inner = (each.name for each in ast.walk(statement) if isinstance(each, _DEFINITIONS))
    return {name for each in stores for name in _names(each)}.union(inner)


def _tries(statement: ast.stmt, entry: str) -> bool:
    """A definition may also hand it on, as to a timer."""
    nodes = list(ast.walk(statement))
    used = nodes if isinstance(statement, _DEFINITIONS) else [x.func for x in nodes if isinstance(x, ast.Call)]
    return any(ast.unparse(x) in (entry, f"{entry}.apply") for x in used if isinstance(x, ast.Name | ast.Attribute))
