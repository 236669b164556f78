"""The contents of each file of an export, by its path in the folder."""

import hashlib
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kforge.exporter.cards import INCLUDE, Headers, Kernel, kernels_of
from kforge.exporter.filling import fill
from kforge.exporter.formulas import conditions, equations
from kforge.exporter.interface import drop_in_call, drop_in_name, interface
from kforge.exporter.layer import layer_files
from kforge.exporter.package.building import FAILED
from kforge.exporter.ranges import Range, ranges
from kforge.exporter.trial import trial_document
from kforge.exporter.winner import Winner
from kforge.runs.text.describe import summary_rows
from kforge.runs.text.markdown import inline, table
from kforge.runs.types import BUILTIN, PASSES, label
from kforge_toolchain.build.library import COMPILE_FLAGS
from kforge_toolchain.source import MAIN
from kforge_toolchain.task import Signature, Task, Tensor, dims
from kforge_toolchain.task.files import read_stored

Files = dict[str, str | bytes]

# A library shows its C functions alone, so no kernel, static or CUDA runtime is shared with another.
_FLAGS = (*COMPILE_FLAGS, "-Xcompiler=-fvisibility=hidden")
_LINK_FLAGS = ("--exclude-libs=ALL", "-Bsymbolic")
_VENDOR_CALL = re.compile(r"\b(cublasLt|cublas|cusparse|cufft|cusolver|curand(?=[A-Z])|cudnn)[A-Z_]\w*\s*\(")
_DRIVER_CALL = re.compile(r"\bcu(TensorMap|GetError)\w+\s*\(")
# `__device__` on anything but a function or a constant.
_DEVICE_VARIABLE = re.compile(
    r"\b__(device|managed)__\b(?!\s+(static\s+)?const)(__align__\(\w+\)|alignas\(\w+\)|(?!operator)[^(){};=])*[;=]"
)
_COMMENT_OR_STRING = re.compile(r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"')

_PACKAGE = Path(__file__).parent / "package"
_TOOLCHAIN = Path(dims.__file__).parents[1]
_BORROWED = {
    Path(x).name: _TOOLCHAIN / x for x in ("task/dims.py", "task/patterns.py", "task/windows.py", "dialect/wide.py")
}


def library_files(winners: Sequence[Winner]) -> Files:
    """What it takes to build, test and call the kernels. The winners are one task's, for different architectures."""
    headers = Headers()
    return _library(_facts(winners, headers)) | _header_files(headers)


def all_files(winners: Sequence[Winner], layer: bool = False) -> Files:
    first, headers = winners[0], Headers()
    facts = _facts(winners, headers)
    facts |= {"layer": layer, "passes": {}}
    facts["interface"] = interface(first.name, first.task, first.prepared, (first.task, f"{first.name}/spec.json"))
    return _with_python(_library(facts) | _builds(facts) | _header_files(headers), facts, first)


def pair_files(name: str, task: Task, *winners: Sequence[Winner], layer: bool = False) -> Files:
    """A folder for each pass, the headers and the Python that they share, and the PyTorch package that joins them."""
    headers, files, passes, specs = Headers("../"), Files(), {}, []
    for side, own in zip(PASSES, winners, strict=True):
        passes[side] = facts = _facts(own, headers) | {"layer": False, "pair": name, "side": side}
        specs.append((own[0].task, f"{side}/{own[0].name}/spec.json"))
        facts["interface"] = interface(
            own[0].name, own[0].task, own[0].prepared, (own[0].task, f"{own[0].name}/spec.json")
        )
        half = _library(facts) | _builds(facts) | _buffer_files(own[0].name, own[0].task, own[0])
        half |= _pytorch_files(facts, half | _header_files(headers)) if own[0].task.inputs else {}
        files |= {f"{side}/{path}": text for path, text in half.items()}
    facts = {
        "name": name,
        "task": task,
        "drop_in": drop_in_name(task),
        "drop_in_call": drop_in_call(task),
        "layer": layer,
        "pair": None,
        "passes": passes,
        "interface": interface(name, task, winners[0][0].prepared, *specs),
    }
    files |= {
        f"{name}/__init__.py": fill("pair/init.py", facts),
        f"test_{name}.py": fill("pair/test.py", facts),
        "CMakeLists.txt": fill("pair/CMakeLists.txt", facts),
        "README.md": fill("pair/README.md", facts),
    }
    return _with_python(files | _header_files(headers), facts, winners[0][0])


def _library(facts: dict[str, Any]) -> Files:
    name, task, files = facts["name"], facts["task"], Files()
    for own in facts["kernels"]:
        kernel: Kernel = own["kernel"]
        files[kernel.folder + MAIN] = fill("prelude.cu", facts | own) + kernel.source.text
        files[f"{kernel.folder}{name}.cu"] = fill("api.cu", facts | own)
        if kernel.include != facts["root"] + INCLUDE:
            files |= {f"{kernel.include}/{path}": text for path, text in kernel.source.headers.items()}
    return files | {
        f"{name}.h": fill("api.h", facts),
        f"{name}/spec.json": _json(_spec(facts)),
        f"{name}/reference.txt": task.reference,
        f"{name}/trial.json": _json(trial_document(task, facts["prepared"].trial)),
    }


def _header_files(headers: Headers) -> Files:
    return {f"{INCLUDE}/{path}": text for path, text in headers.texts.items()}


def _builds(facts: dict[str, Any]) -> Files:
    files: Files = {each: fill(each, facts) for each in ("CMakeLists.txt", "build.sh", "seal.sh", "README.md")}
    name = facts["name"]
    return files | {f"{name}/__init__.py": fill("init.py", facts), f"test_{name}.py": fill("test.py", facts)}


def _with_python(files: Files, facts: dict[str, Any], first: Winner) -> Files:
    """With the modules that run the kernels, and what pip and `kernels` need to find those."""
    name, task = facts["name"], facts["task"]
    files = files | _copied(name, "[!_]*.py")
    if task.inputs:
        files |= _copied(name, "pytorch/[!_]*.py") | _buffer_files(name, task, first)
        files |= _pytorch_files(facts, files)
    if facts["layer"]:
        files |= layer_files(task, facts, json.loads(files[f"{name}/pytorch/interface.json"])["overload"])
    return files | {"pyproject.toml": fill("pyproject.toml", facts | {"digest": _digest(files)})}


def _copied(name: str, pattern: str) -> Files:
    """Those modules of `package/`, as part of the package `name`."""
    paths = {str(path.relative_to(_PACKAGE)): path for path in _PACKAGE.glob(pattern)}
    paths |= {module: path for module, path in _BORROWED.items() if module in paths}
    return {f"{name}/{module}": path.read_text(encoding="utf-8") for module, path in paths.items()}


def _pytorch_files(facts: dict[str, Any], others: Files) -> Files:
    files: Files = {f"{facts['name']}/pytorch/__init__.py": fill("pytorch.py", facts)}
    path = f"{facts['name']}/pytorch/interface.json"
    overload = f"v{_digest(others | files | {path: _json(facts['interface'])})}"
    return files | {path: _json(facts["interface"] | {"overload": overload})}


def _digest(files: Files) -> str:
    whole = hashlib.sha256()
    for path, contents in sorted(files.items()):
        whole.update(path.encode() + (contents.encode(errors="replace") if isinstance(contents, str) else contents))
    return whole.hexdigest()[:8]


def _buffer_files(name: str, task: Task, winner: Winner) -> Files:
    """No `state_dict` brings the values of a non-persistent buffer, so the drop-in's constructor loads these."""
    files, wanted = Files(), task.module.non_persistent if task.module and drop_in_name(task) else ()
    for tensor in (each for each in winner.task.inputs if each.name in wanted):
        values, file = read_stored(winner.folder, tensor).values, io.BytesIO()
        np.save(file, values.astype(np.float32) if tensor.dtype.is_float else values)
        files[f"{name}/pytorch/buffers/{tensor.name}.npy"] = file.getvalue()
    return files


def _facts(winners: Sequence[Winner], headers: Headers) -> dict[str, Any]:
    """What all of a task's kernels have in common, and under `kernels` what each has of its own."""
    first, task = winners[0], winners[0].task
    watched = ranges(task, first.folder, first.prepared.ranges)

    def pointer(tensor: Tensor) -> str:
        c_type = tensor.dtype.c_type
        return f"{'const ' * (not task.writes(tensor.name))}{'struct ' * c_type.startswith('__')}{c_type}*"

    return {
        "name": first.name,
        "NAME": first.name.upper(),
        "task": task,
        "prepared": first.prepared,
        "pair": None,
        "root": headers.root,
        "drop_in": drop_in_name(task),
        "drop_in_call": drop_in_call(task),
        "signature": Signature(task).header.removeprefix("#pragma once\n"),
        "conditions": conditions(task),
        "pointer": pointer,
        "ranges": watched,
        "pinned": {name: reason for each in winners for name, reason in each.pinned.items()},  # the same on any card
        "failed": FAILED,
        "flags": _FLAGS,
        "link_flags": _LINK_FLAGS,
        "kernels": [_kernel_facts(each, task, watched) for each in kernels_of(winners, headers)],
    }


def _kernel_facts(kernel: Kernel, task: Task, watched: Sequence[Range]) -> dict[str, Any]:
    source, winner = kernel.source, kernel.winner
    code = _COMMENT_OR_STRING.sub(" ", "\n".join([source.text, *source.headers.values()]))
    # The built-in Coder names the stream of every launch, has no variable in device memory, and bounds every index.
    direct = not winner or winner.candidate.author == BUILTIN
    can_wait = direct and not any(task.writes(each.tensor.name) for each in watched)
    facts = {
        "kernel": kernel,
        "direct": direct,
        "has_variables": bool(_DEVICE_VARIABLE.search(code)),
        # The outputs that an integer out of range makes NaN. Without any, it is an assertion ahead of the kernel.
        "spoilt": [each for each in task.tensors if can_wait and task.writes(each.name) and each.dtype.is_float],
        "libraries": sorted(set(_VENDOR_CALL.findall(code))) if "libraries" in task.allow else [],
        "calls_driver": bool(_DRIVER_CALL.search(code)),
        "compiler": "",
    }
    if winner:
        rows = [[inline(cell) for cell in row] for row in summary_rows(winner.result)]
        built, ran = winner.report.built, winner.device.is_gpu and winner.result.verdict == "correct"
        facts["compiler"] = built.compiler if built and ran and re.fullmatch(r"[\d.]+", built.compiler) else ""
        facts |= {"label": label(winner.candidate.id), "figures": table(rows[0], rows[1:]) if rows else ""}
    return facts


def _spec(facts: dict[str, Any]) -> dict[str, Any]:
    task: Task = facts["task"]
    return {
        "name": facts["name"],
        "kernels": [_kernel_spec(facts["name"], own) for own in facts["kernels"]],
        "tensors": {tensor.name: {"shape": tensor.shape, "dtype": tensor.dtype.value} for tensor in task.tensors},
        "inputs": [tensor.name for tensor in task.inputs],
        "outputs": [tensor.name for tensor in task.outputs],
        "dimensions": task.dimensions,
        "scalars": task.scalars,
        "ranges": {each.tensor.name: [each.low, each.high, each.tensor.ignore_index] for each in facts["ranges"]},
        "conditions": facts["conditions"],
        "equations": equations(task),
    }


def _kernel_spec(name: str, facts: Mapping[str, Any]) -> dict[str, Any]:
    """In its flags, @ stands for the card's compute capability."""
    kernel: Kernel = facts["kernel"]
    linking = [f"-Xlinker={','.join(_LINK_FLAGS)}", *(f"-l{each}" for each in facts["libraries"])]
    return {
        "made_for": kernel.capability,
        "serves": kernel.serves,
        "sources": [kernel.folder + MAIN, f"{kernel.folder}{name}.cu"],
        "include": kernel.include,
        "flags": [*_FLAGS, kernel.gencode("@"), "-DKFORGE_SM=@", *linking],
        "calls_driver": facts["calls_driver"],
    }


def _json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=1) + "\n"
