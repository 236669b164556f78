"""Reads a Python file or a PyTorch extension, with the files that it needs. It runs none of them."""

import ast
import contextlib
import os
import re
import symtable
from collections.abc import Iterator
from pathlib import Path

from kforge_toolchain.build.outline import NO_CODE
from kforge_toolchain.errors import InputError
from kforge_toolchain.source import INCLUDE, MAX_BYTES, Called, Source
from kforge_toolchain.task import Task
from kforge_toolchain.task.dims import names_in
from kforge_toolchain.text import read_text, suggest

MODULE = "ModelNew"
NATIVE = (".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c", ".h", ".hpp")
LIBRARY = re.compile(r"\bTORCH_LIBRARY(?:_FRAGMENT)?\s*\(\s*(\w+)")
BINDING = re.compile(r"\bPYBIND11_MODULE\s*\(\s*(\w+)")

_TORCH_HEADER = re.compile(r"(torch|ATen|c10)/")
_BOUND = re.compile(r'\.def\(\s*"(\w+)')
_RETURNS_TENSORS = re.compile(r"^[\w:<>, ]*\bTensor[\s>]+(\w+)\s*\([^;{}]*\)\s*\{", re.MULTILINE)
_NOT_KERNELS = re.compile(r"_|(main|get_inputs|get_init_inputs)$|test|bench")
_CODING = re.compile(r"\A((?:[ \t]*(?:#.*)?\n)??[ \t]*#.*?coding[:=][ \t]*)[-\w.]+")
_MOST_FILES = 500


def is_extension(source: Source) -> bool:
    return any(_TORCH_HEADER.match(name) for text in source.files.values() for name in INCLUDE.findall(text))


def read_python(path: Path, function: str | None, task: Task) -> Source:
    """Without `function` it is the file's `ModelNew`, or its only function that no other calls."""
    files = _gathered(path)
    text = next(iter(files.values()))
    try:
        tree, symbols = ast.parse(text), symtable.symtable(text, path.name, "exec").get_symbols()
    except (SyntaxError, ValueError):  # the build says where
        return _source(files, function or MODULE, task, False)
    function = function or _sole_function(path, tree)
    head = _first_name(path, function)
    known = [each.get_name() for each in symbols if each.is_local() or each.is_declared_global()]
    if head not in known and not re.search(r"\bimport\s+\*", text):
        raise InputError(f"{path}: it has no {head!r}; {suggest(head, _functions(tree) or known)}")
    taken = {*(each.name for each in task.inputs), *task.scalars} - {*known}
    if isinstance(call := ast.parse(function, mode="eval").body, ast.Call) and taken & {*map(ast.unparse, call.args)}:
        raise InputError(f"{path}: the task's inputs are passed in order, so name it without them: {path.name}:{head}")
    own = next((node for node in tree.body if getattr(node, "name", None) == function), None)
    if isinstance(own, ast.FunctionDef) and _is_triton(own):
        raise InputError(
            f"{path}: {function} is a Triton kernel, which needs a grid. Name a function that takes "
            f"{', '.join([*(each.name for each in task.inputs), *task.scalars])}, launches it and returns the outputs"
        )
    is_module = isinstance(own, ast.ClassDef) and not any("Function" in ast.unparse(base) for base in own.bases)
    return _source(files, function, task, is_module or function == MODULE or function.endswith(")"))


def read_extension(path: Path, function: str | None, task: Task) -> Source:
    """Without `function` it is the only one that the file binds, or its `forward`."""
    files = _gathered(path)
    text = re.sub(NO_CODE, lambda gap: " " if gap[0].startswith("/") else gap[0], next(iter(files.values())))
    known = list(dict.fromkeys(_BOUND.findall(text) or _RETURNS_TENSORS.findall(text)))
    if function is None and len(known) != 1 and "forward" not in known:
        raise InputError(
            f"{path}: name the function of this PyTorch extension, as in {path.name}:{[*known, 'FUNCTION'][0]}. "
            "It takes the task's inputs, and returns its outputs"
        )
    function = function or ("forward" if known[1:] else known[0])
    if not function.isidentifier() or (known and function not in known):
        raise InputError(f"{path}: this extension has no function {function!r}; {suggest(function, known)}")
    return _source(files, function, task, False)


def _source(files: dict[Path, str], function: str, task: Task, is_module: bool) -> Source:
    root = Path(os.path.commonpath([*(_package_root(each) for each in files)]))
    named = {each.relative_to(root).as_posix(): text for each, text in files.items()}
    file, fixed = next(iter(named)), _built_sizes(task) if is_module else {}
    entry = Called(file=file, function=function, fixed=fixed, pair=task if task.backward else None)
    return Source(text=named.pop(file), headers=dict(sorted(named.items())), entry=entry)


def _built_sizes(task: Task) -> dict[str, int]:
    """A module is made once, for the sizes of its parameters."""
    if not (module := task.module):
        return {}
    held = (each for each in task.inputs if each.name in module.parameters | module.buffers)
    names = {*module.fixed, *(name for each in held for axis in each.shape for name in names_in(axis))}
    first, *others = task.shapes.values()
    return {name: size for name, size in first.items() if name in names and all(x[name] == size for x in others)}


def _first_name(path: Path, function: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError):
        if (name := re.match(r"[^\W\d]\w*", function)) and ast.parse(function, mode="eval"):
            return name[0]
    raise InputError(f"{path}: {function!r} names no function; write it as {path.name}:FUNCTION")


def _is_triton(function: ast.FunctionDef) -> bool:
    return any(re.match(r"(triton\.)?jit\b", ast.unparse(each)) for each in function.decorator_list)


def _functions(tree: ast.Module) -> list[str]:
    """Those that could be called with tensors, and the classes."""
    found = [x for x in tree.body if isinstance(x, ast.ClassDef) or (isinstance(x, ast.FunctionDef) and x.args.args)]
    return [
        x.name for x in found if not _NOT_KERNELS.match(x.name) and (isinstance(x, ast.ClassDef) or not _is_triton(x))
    ]


def _sole_function(path: Path, tree: ast.Module) -> str:
    known = _functions(tree)
    if MODULE in known:
        return MODULE
    bodies = [node for node in tree.body if getattr(node, "name", None) in known]
    inner = {x.id for body in bodies for x in ast.walk(body) if isinstance(x, ast.Name) and x.id != vars(body)["name"]}
    if len(outer := [name for name in known if name not in inner]) == 1:
        return outer[0]
    choices = f"; it has {', '.join(known[:12])}" * bool(known)
    raise InputError(f"{path}: it has no {MODULE}, so name the function to call, as in {path.name}:FUNCTION{choices}")


def _package_root(file: Path) -> Path:
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def _read(path: Path, what: str) -> str:
    """It is kept as UTF-8, whatever encoding a Python file declares."""
    text = read_text(path, what, MAX_BYTES)
    return _CODING.sub(r"\1utf-8", text, 1) if path.suffix.lower() == ".py" else text


def _gathered(path: Path) -> dict[Path, str]:
    """By absolute path, the file itself first."""
    main = Path(os.path.normpath(path.absolute()))
    files, folders = {main: _read(path, "kernel file")}, [main.parent, main.parent / "include"]
    waiting = [main]
    while waiting:
        file = waiting.pop()
        needed = [*_of_python(file, files[file], main, folders)] if file.suffix.lower() == ".py" else []
        included = re.findall(r'#\s*include\s*[<"]([^">\n]+)', files[file])
        needed += (folder / name for name in included if name[0] != "/" for folder in (file.parent, *folders))
        for each in (Path(os.path.normpath(each)) for each in needed):
            if each not in files and os.path.isfile(each):  # noqa: PTH113 - any text may come here as a name
                files[each] = _read(each, "file")
                waiting.append(each)
        if len(files) > _MOST_FILES:
            raise InputError(
                f"{path}: it needs over {_MOST_FILES} files. Install its package, and import it from a file"
            )
    return files


def _of_python(file: Path, text: str, main: Path, folders: list[Path]) -> Iterator[Path]:
    """The modules that it may import, and the C++ that its strings name. A folder that one names joins `folders`."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        return
    root = _package_root(file)
    yield from (folder / "__init__.py" for folder in file.parents if root in folder.parents)
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            start, level = getattr(node, "module", None), getattr(node, "level", 0)
            bases = list(file.parents)[level - 1 : level] if level else [main.parent, _package_root(main)]
            for parts in (f"{start}.{each.name}".split(".") if start else each.name.split(".") for each in node.names):
                paths = (base.joinpath(*parts[:end]) for base in bases for end in range(1, len(parts) + 1))
                yield from (each for path in paths for each in (path.with_suffix(".py"), path / "__init__.py"))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    names = [each.lstrip("/") for each in texts if re.fullmatch(r"[\w./*+-]{1,200}", each) and each.strip("/.")]
    folders += (file.parent / name for name in names if (file.parent / name).is_dir())
    for name in (each for each in names if each.endswith(NATIVE) and "**" not in each):
        for folder in (file.parent, *folders):
            yield from folder.glob(name) if "*" in name else [folder / name]
