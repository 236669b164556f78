"""Writes the `launch` of a file that has only `__global__` functions, from the grid that its user names."""

import re
from collections.abc import Callable, Sequence

from kforge_toolchain.build.outline import Kernel, Outline
from kforge_toolchain.errors import InputError
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature, Task
from kforge_toolchain.task.names import c_name
from kforge_toolchain.text import suggest

_CALL = re.compile(r"\s*(?:([\w:]+)\s*(<.*>)?)?\s*<<<(.+)>>>\s*(?:\((.*)\))?\s*;?\s*", re.DOTALL)
_MARK = "// kforge wrote this from the grid that it was given."
_WRITTEN = re.compile(r"out|dst|dest|result|^o(data)?$", re.IGNORECASE)
_COUNT = re.compile(r"^count$|numel|total|elem", re.IGNORECASE)
_FIRST_AXIS, _LAST_AXIS = re.compile(r"row|height|batch", re.IGNORECASE), re.compile(r"col|width", re.IGNORECASE)


def with_launch(source: Source, task: Task, call: str) -> Source:
    """`call` is like `twice<<<R, 256>>>`. It may leave out a sole kernel's name, and may give the arguments."""
    outline, signature = Outline(source), Signature(task)
    if not (parts := _CALL.fullmatch(call)) or len(_split(parts[3])) not in (2, 3, 4):  # a stream gives way to kforge's
        raise InputError(f"{call!r} is no launch; write it as NAME<<<BLOCKS, THREADS>>>, in quotes for the shell")
    if place := outline.definition("launch"):
        raise InputError(f"it has a `launch` of its own ({place}), so it takes no grid")
    kernel, grid = _chosen(outline.kernels, parts[1]), _split(parts[3])
    if not parts[2] and parts[4] is None and _needs_arguments(kernel):
        raise InputError(f"{kernel.name} is a template; give its arguments, as in {kernel.name}<32><<<{parts[3]}>>>")
    found = _split(parts[4]) if parts[4] is not None else arguments_for(kernel, task)
    if unknown := [each for each in found if each.startswith("/*")]:
        raise InputError(
            f"nothing of {task.name} fits `{unknown[0][3:-3]}`. Give the arguments too, from "
            f"{', '.join(list(signature.parameters)[:-1])}:\n  {kernel.name}<<<{parts[3]}>>>({', '.join(found)})"
        )
    inputs = {c_name(each.name): each.dtype.c_type for each in task.inputs if not task.writes(each.name)}
    given = ", ".join(f"const_cast<{inputs[each]}*>({each})" if each in inputs else each for each in found)
    # The file's own macros may have the names of the task's sizes.
    macros = [
        name for name in signature.parameters if re.search(rf"#\s*define\s+{name}\b", "\n".join(source.files.values()))
    ]
    lines = [
        *("", _MARK, *(f"#undef {name}" for name in macros)),
        f"{signature.launch} {{",
        f"  ::{parts[1] or kernel.name}{parts[2] or ''}<<<{', '.join([*grid, '0'][:3])}, stream>>>({given});",
        "}\n",
    ]
    return source.model_copy(update={"text": source.text.rstrip("\n") + "\n" + "\n".join(lines)})


def written_call(source: Source) -> str | None:
    """The call that `with_launch` has put into this source."""
    _, mark, launch = source.text.rpartition(_MARK)
    call = re.search(r"^  ::(.*);$", launch, re.MULTILINE) if mark else None
    return call and re.sub(r"const_cast<[^>]*>\((\w+)\)", r"\1", call[1])


def arguments_for(kernel: Kernel, task: Task) -> list[str]:
    """Guesses the arguments by name, and then by order within a kind. One that nothing fits becomes a comment."""
    names = [re.sub(r"^[dg]_|_d$|_ptr$", "", re.split(r"\W", each.rstrip("[] "))[-1]) for each in kernel.parameters]
    found: dict[int, str] = {}

    def places(test: Callable[[str], object]) -> list[int]:
        return [at for at, each in enumerate(kernel.parameters) if at not in found and test(each)]

    def free(known: Sequence[str]) -> list[str]:
        return [each for each in known if each not in found.values()]

    def by_name(where: list[int], known: Sequence[str]) -> None:
        for fold in (str, str.lower):
            for at in where:
                if at not in found and len(same := [x for x in free(known) if fold(x) == fold(names[at])]) == 1:
                    found[at] = same[0]

    def in_order(where: list[int], known: Sequence[str]) -> None:
        if len(where) == len(left := free(known)):
            found.update(zip(where, left, strict=True))

    is_pointer, is_float = re.compile(r"[*\[]").search, re.compile(r"\b(float|double)\b").search
    tensors, written = [each.name for each in task.tensors], [each.name for each in task.outputs]
    by_name(places(is_pointer), tensors)
    by_name(places(lambda each: not is_pointer(each)), [*task.dimensions, *task.scalars])
    in_order(places(lambda each: is_pointer(each) and not re.search(r"\bconst\b.*[*\[]", each)), written)
    in_order([at for at in places(is_pointer) if _WRITTEN.search(names[at])], written)
    in_order(places(is_pointer), tensors)
    in_order(places(lambda each: is_float(each) and not is_pointer(each)), list(task.scalars))
    is_size = re.compile(r"^[^*\[<]*\b(u?int\w*|unsigned|long|size_t)\b[^*\[]*$").search
    axes = max(task.tensors, key=lambda each: len(each.shape)).shape
    for pattern, axis in ((_FIRST_AXIS, axes[:1]), (_LAST_AXIS, axes[-1:])):
        in_order([at for at in places(is_size) if pattern.search(names[at])], [x for x in axis if x in task.dimensions])
    in_order([at for at in places(is_size) if not _COUNT.search(names[at])], task.dimensions)
    spelled = {at: c_name(name) for at, name in found.items()}
    if len(last := places(is_size)) == 1 and (
        _COUNT.search(names[last[0]]) or free(task.dimensions) == [*task.dimensions]
    ):
        extent = (re.sub(r"[A-Za-z_]\w*", lambda x: c_name(x[0]), axis) for axis in task.outputs[0].shape or axes)
        spelled[last[0]] = " * ".join(f"size_t({axis.replace('//', '/')})" for axis in extent)
    return [spelled.get(at, f"/* {each} */") for at, each in enumerate(kernel.parameters)]


def _chosen(kernels: Sequence[Kernel], name: str | None) -> Kernel:
    named = {each.name: each for each in kernels}
    if not named:
        raise InputError("it has no `__global__` function to launch")
    if name is None and len(named) > 1:
        raise InputError(f"it has several kernels; put one's name before the grid: {', '.join(named)}")
    if (short := (name or kernels[0].name).rpartition("::")[2]) not in named:
        raise InputError(f"it has no kernel {name!r}; {suggest(short, named)}")
    return named[short]


def _needs_arguments(kernel: Kernel) -> bool:
    """Types can be deduced from the call, and numbers cannot."""
    return bool(re.search(r"\b(u?int|unsigned|size_t|bool)\s+\w+\s*[,>]", kernel.template))


def _split(text: str) -> list[str]:
    """At the commas outside brackets."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    return [" ".join(part.split()) for part in parts if part.strip()]
