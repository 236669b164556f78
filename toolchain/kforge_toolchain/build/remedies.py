"""Says what to write, where a file is a program or a bare kernel and not yet a kernel file."""

import re
from collections.abc import Sequence

from kforge_toolchain.build.grid import arguments_for, written_call
from kforge_toolchain.build.outline import Kernel, Outline
from kforge_toolchain.source import LIBRARY_PREFIX, MAIN, STORED, Source, with_paths_restored
from kforge_toolchain.task import Signature

VENDOR_CALL = re.compile(r"(cublasLt|cublas|cusparse|cufft|cusolver|curand|cudnn)[A-Z_]\w*")
_MOST_CALLS, _MOST_PLACES, _MOST_KERNELS = 8, 4, 8
_ALLOCATION = r"cuda(Malloc|HostAlloc).*"
_ADVICE = {
    _ALLOCATION: "take scratch memory from `workspace`, and size it with `workspace_bytes`",
    r"cudaFree.*": "remove it, as the workspace and the tensors belong to the caller",
    r"cuda.*(Synchronize|Query)": "remove it. Work on `stream` runs in order, and the wait is left to the caller",
    r"cudaEventElapsedTime|.*\bchrono\b.*|clock|clock_gettime|gettimeofday": "remove it, as kforge does the timing",
    r"cudaStreamSetAttribute|cudaDeviceSetLimit|cudaCtxResetPersistingL2Cache": "the cache and limits stay as they are",
    VENDOR_CALL.pattern: "vendor libraries need `allow: [libraries]` in the task",
    r".*": "host code may only enqueue work and ask about the device",
}
_RENAMED = (
    "Headers and names of the device library were changed after kforge 0.1.0: "
    'CHANGELOG.md has the table of old and new ones, under "Device library".'
)
_MISMATCH = re.compile(r'signature\.h|function "(launch|workspace_bytes)"')
_NOT_CAPTURED = re.compile(r"stream is capturing|during capture|be captured as a graph|may only enqueue work")


def for_no_launch(source: Source, signature: Signature) -> str:
    outline = Outline(source)
    lines = ['the file defines no `extern "C" void launch(...)`.']
    if other := outline.definition("launch"):
        lines.append(f"The `launch` that it has ({other}) has other parameters, or lies in a namespace or an `#if`.")
    return "\n".join([*lines, *_launch_to_add(outline, signature)])


def for_barred_calls(symbols: Sequence[str], source: Source, signature: Signature | None) -> str:
    outline, lines = Outline(source), []
    for symbol in symbols[:_MOST_CALLS]:
        advice = next(text for pattern, text in _ADVICE.items() if re.fullmatch(pattern, symbol))
        lines.append(f"its host code calls {symbol[:120]}{_places(outline, symbol)}: {advice}")
    if signature and any(re.fullmatch(_ALLOCATION, symbol) for symbol in symbols):
        lines += [
            "In place of an allocation that `launch` needs, write:",
            f"  {signature.workspace_bytes} {{ return /* the bytes of all scratch memory */; }}",
            "  float* scratch = static_cast<float*>(workspace);  // in launch; it holds garbage",
        ]
    return "\n".join(lines)


def for_compile_error(log: str, source: Source, signature: Signature) -> list[str]:
    outline, lines = Outline(source), _about_the_library(log, source)
    if re.search(rf"fatal error: (?!{LIBRARY_PREFIX}).*: No such file", log):
        lines.append(
            "A header is looked for beside the file that includes it, and in include/ beside the kernel file. "
            "Of other libraries, only the CUDA toolkit's headers are at hand."
        )
    if _MISMATCH.search(log):
        return [*lines, "This task asks for:", f"  {signature.launch}", f"  {signature.workspace_bytes}"]
    if outline.kernels and not outline.definition("launch"):
        return [*lines, "It also has no `launch`.", *_launch_to_add(outline, signature)]
    return lines


def _about_the_library(log: str, source: Source) -> list[str]:
    if missing := [name for name in source.missing if f"{name}: No such file" in log]:
        return [f"The device library has no {missing[0]}. {_RENAMED}"]
    if (diverged := source.diverged) and len(diverged) < len(source.library):
        return [
            f"Its own copy of {diverged[0]} differs from this release's, from which it has other headers. "
            "Headers of two releases do not compile together: remove the copies, or keep to the headers among them. "
            + _RENAMED
        ]
    return [_RENAMED] if not diverged and 'namespace "kforge" has no member' in log else []


def for_its_author(reason: str, source: Source, file_name: str) -> str:
    """A rejection in terms of the user's own file, with what only its author can act on."""
    if source.entry:
        return _without_dump(reason, source)
    outline = Outline(source)
    if _NOT_CAPTURED.search(reason) and (places := _places(outline, "cudaMemcpy")):
        reason += (
            f"\ncudaMemcpy{places} waits for the device. Keep the value on the device, for the next kernel to read, "
            "and copy with cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)"
        )
    reason = re.sub(r"(?:(?<=\()|(?<=, ))line \d+(?=[,)])", lambda line: f"{line[0]} of {file_name}", reason)
    call = written_call(source)
    return in_its_terms(reason, source, file_name) + f"\nIt was launched as {call}" * bool(call)


def in_its_terms(text: str, source: Source, file_name: str) -> str:
    """A message with the user's own file names, since the toolchain knows a CUDA file only as `MAIN`."""
    if source.entry:
        return text
    return with_paths_restored(re.sub(rf"(?<![\w/.]){re.escape(MAIN)}\b", lambda _: file_name, text))


def _without_dump(reason: str, source: Source) -> str:
    """Of the stack that Python prints at a crash, only the user's innermost line matters."""
    opening, _, dump = reason.partition(". It printed:\n")
    for name, line in re.findall(r'File "([^"]+)", line (\d+) in', STORED.sub("", dump)):
        if name in source.files:
            return f"{opening} at {name}:{line}, as an access out of bounds does\n  {source.line(name, int(line))}"
    return reason


def _places(outline: Outline, function: str) -> str:
    places = outline.calls(function)
    shown = [*map(str, places[:_MOST_PLACES]), *["and more"] * (len(places) > _MOST_PLACES)]
    return f" ({', '.join(shown)})" if places else ""


def _launch_to_add(outline: Outline, signature: Signature) -> list[str]:
    calls = [_call(kernel, signature) for kernel in outline.kernels[:_MOST_KERNELS]]
    grids = (
        [
            f"Name its grid after the file, in terms of {', '.join(signature.task.dimensions)}:",
            f"  '{MAIN}:{kernel.name}<<<BLOCKS, THREADS>>>'",
        ]
        if (kernel := next(iter(outline.kernels), None))
        else []
    )
    return [
        *grids,
        f"{'Or add' if grids else 'Add'} this, and fill in what its comments stand for. "
        "Every pointer is to memory on the device:",
        "",
        f"{signature.launch} {{",
        *(
            f"  {call}"
            for call in calls or ["/* your kernel */<<</* blocks */, /* threads */, 0, stream>>>(/* ... */);"]
        ),
        "}",
        "",
        f"For scratch memory in `workspace`, also define `{signature.workspace_bytes}`.",
    ]


def _call(kernel: Kernel, signature: Signature) -> str:
    name = kernel.name + "</* its template's arguments */>" * bool(kernel.template)
    return f"{name}<<</* blocks */, /* threads */, 0, stream>>>({', '.join(arguments_for(kernel, signature.task))});"
