"""The top-level statements of a Python file, and which of them a reference needs."""

import ast
import symtable
from collections.abc import Collection, Iterator
from dataclasses import dataclass

LAZY_ANNOTATIONS = "from __future__ import annotations as __lazy"  # a task may have a tensor `annotations`


@dataclass(frozen=True)
class Statement:
    """Whole lines: `nodes` has several where semicolons join them. `text` starts at `start`, with any comment above.

    `binds` and `reads` are the file's global names. What only an annotation names is not read.
    """

    nodes: tuple[ast.stmt, ...]
    start: int
    text: str
    binds: frozenset[str]
    reads: frozenset[str]

    @property
    def line(self) -> int:
        return self.nodes[0].lineno

    def walk(self) -> Iterator[ast.AST]:
        return (inner for node in self.nodes for inner in ast.walk(node))


def statements_of(text: str) -> list[Statement]:
    """All but the `__main__` block."""
    groups: list[list[ast.stmt]] = []
    for node in ast.parse(text).body:
        if groups and groups[-1][-1].end_lineno == node.lineno:
            groups[-1].append(node)
        else:
            groups.append([node])
    lines, found, end = text.split("\n"), [], 0
    for nodes in groups:
        start = min(each.lineno for each in (nodes[0], *getattr(nodes[0], "decorator_list", ())))
        while start - 1 > end and lines[start - 2].startswith(("#", "@")):
            start -= 1
        end = nodes[-1].end_lineno or start
        if not _is_main(nodes[0]):
            own = "\n".join(lines[start - 1 : end])
            scoped = ast.unparse(_AsGenerators().visit(ast.parse(f"{own}\n\n")))
            table = symtable.symtable(f"{LAZY_ANNOTATIONS}\n{scoped}", "<reference>", "exec")
            binds = {each.get_name() for each in table.get_symbols() if each.is_assigned() or each.is_imported()}
            found.append(Statement(tuple(nodes), start, own, frozenset(binds - {"__lazy"}), _reads(table)))
    return found


def needed(statements: list[Statement], wanted: Collection[str], given: Collection[str] = ()) -> list[Statement]:
    """Those that the `wanted` names depend on, and those that may change the file's own objects or the `given` ones."""
    imported = {name for each in statements if _only_imports(each) for name in each.binds}
    own = {name for each in statements for name in each.binds} - imported | set(given)
    names, kept = set(wanted), list[Statement]()
    acting = [each for each in statements if not all(_only_defines(node, own) for node in each.nodes)]
    while (more := [each for each in statements if each.binds & names or each in acting]) != kept:
        kept = more
        names.update(*(each.reads for each in kept))
    return kept


class _AsGenerators(ast.NodeTransformer):
    """From Python 3.12 on, a symbol table lists the variables of other comprehensions as globals."""

    def visit(self, node: ast.AST) -> ast.AST:
        match self.generic_visit(node):
            case ast.ListComp(element, loops) | ast.SetComp(element, loops):
                return ast.GeneratorExp(element, loops)
            case ast.DictComp(key, value, loops):
                return ast.GeneratorExp(ast.Tuple([key, value], ast.Load()), loops)
        return node


def _is_main(node: ast.stmt) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) in tests


def _reads(table: symtable.SymbolTable) -> frozenset[str]:
    here = frozenset(each.get_name() for each in table.get_symbols() if each.is_global() or _in_class(table, each))
    return here.union(*map(_reads, table.get_children()))


def _in_class(table: symtable.SymbolTable, symbol: symtable.Symbol) -> bool:
    """In a class, `eps = eps` reads the global."""
    return isinstance(table, symtable.Class) and symbol.is_referenced()


def _only_imports(statement: Statement) -> bool:
    return all(isinstance(node, ast.Import | ast.ImportFrom) for node in statement.nodes)


def _only_defines(node: ast.AST, own: Collection[str]) -> bool:
    """Whether it can be left out where nothing reads the names that it binds."""

    def touches(*parts: ast.AST) -> bool:
        return any(isinstance(each, ast.Name) and each.id in own for part in parts for each in ast.walk(part))

    def calls_own(part: ast.AST) -> bool:
        return touches(*(each for each in ast.walk(part) if isinstance(each, ast.Call)))

    match node:
        case ast.ImportFrom(names=[ast.alias(name="*")]):
            return False
        case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Expr(value=ast.Constant()):
            return True
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return not touches(*node.decorator_list)
        case ast.ClassDef():
            return not touches(*node.decorator_list, *node.bases, *node.keywords)
        case ast.Assign() | ast.AnnAssign():
            stores = (each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store))
            return not calls_own(node) and not any(isinstance(each, ast.Attribute | ast.Subscript) for each in stores)
        case ast.If() | ast.Try() | ast.ExceptHandler():
            parts = ast.iter_child_nodes(node)
            return all(
                not calls_own(part) if isinstance(part, ast.expr) else _only_defines(part, own) for part in parts
            )
    return False
