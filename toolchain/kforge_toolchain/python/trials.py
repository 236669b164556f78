"""Leaves out a script's own trials of its function: the tests and benchmarks that many run as they are imported."""

import ast

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


def without_trials(tree: ast.Module, function: str) -> ast.Module:
    """A statement goes if it calls `function`, or uses what does. What the function needs, or registers, stays."""
    entries = _names(ast.parse(function, mode="eval"))
    needed = set(entries)
    while more := {name for each in tree.body if _bound(each) & needed for name in _names(each)} - needed:
        needed |= more
    users, kept = set[str](), []
    for statement in tree.body:
        is_definition = isinstance(statement, _DEFINITIONS)
        uses = bool(_names(statement) & (users | entries if is_definition else users)) or _calls(statement, function)
        if uses and not _bound(statement) & needed:
            users |= _bound(statement)
            if not is_definition and "register" not in ast.unparse(statement):
                continue
        kept.append(statement)
    return ast.Module(kept, [])


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _bound(statement: ast.stmt) -> set[str]:
    """The names that it defines, or whose values it assigns to in part."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    stores = (each for each in ast.walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store))
    inner = (each.name for each in ast.walk(statement) if isinstance(each, ast.FunctionDef | ast.ClassDef))
    return {name for each in stores for name in _names(each)}.union(inner)


def _calls(statement: ast.stmt, function: str) -> bool:
    called = (ast.unparse(each.func) for each in ast.walk(statement) if isinstance(each, ast.Call))
    return any(each in (function, f"{function}.apply") for each in called)
