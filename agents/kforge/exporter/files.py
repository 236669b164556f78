"""The contents of each file of an export, by its path in the folder."""

import hashlib
import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from kforge.exporter.formulas import conditions, equations, to_cpp
from kforge.exporter.interface import drop_in_call, drop_in_name, interface
from kforge.exporter.package.building import FAILED
from kforge.exporter.prepared import Prepared
from kforge.exporter.ranges import ranges
from kforge.exporter.trial import trial_document
from kforge.runs.result import Result
from kforge.runs.text.describe import summary_rows
from kforge.runs.text.markdown import inline, table
from kforge.runs.types import BUILTIN, PASSES, Candidate, label
from kforge_toolchain.build.library import COMPILE_FLAGS
from kforge_toolchain.build.nvcc import gencode
from kforge_toolchain.device import Device
from kforge_toolchain.evaluator import Report
from kforge_toolchain.source import MAIN, Source
from kforge_toolchain.task import Signature, Task, Tensor, dims
from kforge_toolchain.task.files import read_stored

# A library shows its C functions alone, so no kernel, static or CUDA runtime is shared with another.
_HIDING = "-Xcompiler=-fvisibility=hidden"
_LINK_FLAGS = ("--exclude-libs=ALL", "-Bsymbolic")
_VENDOR_CALL = re.compile(r"\b(cublasLt|cublas|cusparse|cufft|cusolver|curand(?=[A-Z])|cudnn)[A-Z_]\w*\s*\(")
_DRIVER_CALL = re.compile(r"\bcu(TensorMap|GetError)\w+\s*\(")
# `__device__` on anything but a function or a constant.
_DEVICE_VARIABLE = re.compile(
    r"\b__(device|managed)__\b(?!\s+(static\s+)?const)(__align__\(\w+\)|alignas\(\w+\)|(?!operator)[^(){};=])*[;=]"
)
_COMMENT_OR_STRING = re.compile(r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"')

_HERE = Path(__file__).parent
# By the CuPy and the PyTorch part.
_SHARED = [
    f"{each}.py"
    for each in "arrays bounds building compilers dims driver library patterns sizes verify wide windows".split()
]
_TASKS = Path(dims.__file__).parent
# From the toolchain.
_BORROWED = {
    Path(x).name: _TASKS.parent / x for x in ("task/dims.py", "task/patterns.py", "task/windows.py", "dialect/wide.py")
}
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters.update(inline=inline, cpp=to_cpp, bits=lambda value: hex(int(np.float32(value).view(np.uint32))))


@dataclass(frozen=True)
class Winner:
    """A run's best kernel, under the name of its export. `folder` is the run's, and `report` the last on it."""

    name: str
    folder: Path
    task: Task
    result: Result
    device: Device
    candidate: Candidate
    source: Source
    report: Report
    prepared: Prepared

    @property
    def pinned(self) -> dict[str, str]:
        """The scalars that a call must give at the task's value, each with the reason."""
        unvaried = "the only value that its run checked; for others, optimize again with its best.cu as --baseline"
        return {
            name: "as its task fixes it" if name in self.task.fixed else unvaried
            for name in self.task.scalars
            if name not in self.report.checked.varied
        }

    @property
    def caveats(self) -> list[str]:
        """What the run does not vouch for."""
        result, found = self.result, []
        if not result.times_us:
            why = "has not had its final audit" if self.device.is_gpu else "was made without a GPU"
            found.append(f"This kernel is untimed, and not known to be fast: its run {why}.")
        if result.verdict != "correct":
            found.append("It is unchecked: it compiles, and the CPU could not run it.")
        elif not self.device.is_gpu:
            found.append("It was checked on a CPU emulator only, at small shapes.")
        if unvaried := [name for name in self.pinned if name not in self.task.fixed]:
            found.append(f"Its checks never varied {', '.join(unvaried)}, so other values than the task's are refused.")
        return found


def library_files(winner: Winner) -> dict[str, str]:
    """What it takes to build, test and call the kernel."""
    name, facts = winner.name, _facts(winner)
    return {
        MAIN: _fill("prelude.cu", facts) + winner.source.text,
        **{f"include/{path}": text for path, text in winner.source.headers.items()},
        f"{name}.h": _fill("api.h", facts),
        f"{name}.cu": _fill("api.cu", facts),
        f"{name}/spec.json": _json(_spec(winner, facts)),
        f"{name}/reference.txt": winner.task.reference,
        f"{name}/trial.json": _json(trial_document(winner.task, winner.prepared.trial)),
    }


def all_files(winner: Winner) -> dict[str, str | bytes]:
    name, facts = winner.name, _facts(winner)
    library = library_files(winner)
    facts["interface"] = interface(name, winner.task, winner.prepared, (winner.task, f"{name}/spec.json"))
    return {
        **library,
        **_copied(name, *_SHARED, "wrapper.py"),
        **(_pytorch_files(facts, library) if winner.task.inputs else {}),
        **_buffer_files(name, winner.task, winner),
        f"{name}/__init__.py": _fill("init.py", facts),
        f"test_{name}.py": _fill("test.py", facts),
        "CMakeLists.txt": _fill("CMakeLists.txt", facts),
        "build.sh": _fill("build.sh", facts),
        "seal.sh": _fill("seal.sh", facts),
        "README.md": _fill("README.md", facts),
    }


def pair_files(name: str, task: Task, forward: Winner, backward: Winner) -> dict[str, str | bytes]:
    """Each pass as an export of its own, and the PyTorch package that joins them."""
    passes = dict(zip(PASSES, (forward, backward), strict=True))
    files = {f"{side}/{path}": text for side, own in passes.items() for path, text in all_files(own).items()}
    kernels = [(own.task, f"{side}/{own.name}/spec.json") for side, own in passes.items()]
    facts = {
        "name": name,
        "task": task,
        "drop_in": drop_in_name(task),
        "drop_in_call": drop_in_call(task),
        "passes": {side: _facts(own) for side, own in passes.items()},
        "interface": interface(name, task, forward.prepared, *kernels),
    }
    return {
        **files,
        **_copied(name, *_SHARED),
        **_pytorch_files(facts, files),
        **_buffer_files(name, task, forward),
        f"{name}/__init__.py": _fill("pair/init.py", facts),
        f"test_{name}.py": _fill("pair/test.py", facts),
        "CMakeLists.txt": _fill("pair/CMakeLists.txt", facts),
        "README.md": _fill("pair/README.md", facts),
    }


def _copied(name: str, *patterns: str) -> dict[str, str]:
    """Those modules of `package/`, as part of the package `name`."""
    package = _HERE / "package"
    paths = {str(path.relative_to(package)): path for pattern in patterns for path in package.glob(pattern)}
    paths |= {module: path for module, path in _BORROWED.items() if module in paths}
    return {f"{name}/{module}": path.read_text(encoding="utf-8") for module, path in paths.items()}


def _pytorch_files(facts: dict[str, Any], kernels: Mapping[str, str | bytes]) -> dict[str, str]:
    name = facts["name"]
    files = _copied(name, "pytorch/*.py") | {f"{name}/pytorch/__init__.py": _fill("pytorch.py", facts)}
    digest = hashlib.sha256(json.dumps([kernels, files, facts["interface"]], sort_keys=True).encode()).hexdigest()
    return files | {f"{name}/pytorch/interface.json": _json(facts["interface"] | {"overload": f"v{digest[:8]}"})}


def _buffer_files(name: str, task: Task, winner: Winner) -> dict[str, bytes]:
    """No `state_dict` brings the values of a non-persistent buffer, so the drop-in's constructor loads these."""
    files, wanted = {}, task.module.non_persistent if task.module and drop_in_name(task) else ()
    for tensor in (each for each in winner.task.inputs if each.name in wanted):
        values, file = read_stored(winner.folder, tensor).values, io.BytesIO()
        np.save(file, values.astype(np.float32) if tensor.dtype.is_float else values)
        files[f"{name}/pytorch/buffers/{tensor.name}.npy"] = file.getvalue()
    return files


def _facts(winner: Winner) -> dict[str, Any]:
    task, source = winner.task, winner.source
    code = _COMMENT_OR_STRING.sub(" ", "\n".join([source.text, *source.headers.values()]))
    rows = [[inline(cell) for cell in row] for row in summary_rows(winner.result)]

    def pointer(tensor: Tensor) -> str:
        c_type = tensor.dtype.c_type
        return f"{'const ' * (not task.writes(tensor.name))}{'struct ' * c_type.startswith('__')}{c_type}*"

    # The built-in Coder names the stream of every launch, has no variable in device memory, and bounds every index.
    direct, watched = winner.candidate.author == BUILTIN, ranges(task, winner.folder, winner.prepared.ranges)
    can_wait = direct and not any(task.writes(each.tensor.name) for each in watched)
    built, ran = winner.report.built, winner.device.is_gpu and winner.result.verdict == "correct"
    return {
        **vars(winner),
        "NAME": winner.name.upper(),
        "drop_in": drop_in_name(task),
        "drop_in_call": drop_in_call(task),
        "label": label(winner.candidate.id),
        "caveats": winner.caveats,
        "figures": table(rows[0], rows[1:]) if rows else "",
        "signature": Signature(task).header.removeprefix("#pragma once\n"),
        "conditions": conditions(task),
        "pointer": pointer,
        "direct": direct,
        "has_variables": bool(_DEVICE_VARIABLE.search(code)),
        "ranges": watched,
        # The outputs that an integer out of range makes NaN. Without any, it is an assertion ahead of the kernel.
        "spoilt": [each for each in task.tensors if can_wait and task.writes(each.name) and each.dtype.is_float],
        "pinned": winner.pinned,
        "compiler": built.compiler if built and ran and re.fullmatch(r"[\d.]+", built.compiler) else "",
        "failed": FAILED,
        "flags": [*COMPILE_FLAGS, _HIDING, gencode(winner.device.arch)],
        "link_flags": _LINK_FLAGS,
        "libraries": sorted(set(_VENDOR_CALL.findall(code))) if "libraries" in task.allow else [],
        "calls_driver": bool(_DRIVER_CALL.search(code)),
    }


def _spec(winner: Winner, facts: dict[str, Any]) -> dict[str, Any]:
    task = winner.task
    return {
        "name": winner.name,
        "capability": winner.device.capability,
        "sources": [MAIN, f"{winner.name}.cu"],
        "flags": [*facts["flags"], f"-Xlinker={','.join(_LINK_FLAGS)}", *(f"-l{each}" for each in facts["libraries"])],
        "calls_driver": facts["calls_driver"],
        "tensors": {tensor.name: {"shape": tensor.shape, "dtype": tensor.dtype.value} for tensor in task.tensors},
        "inputs": [tensor.name for tensor in task.inputs],
        "outputs": [tensor.name for tensor in task.outputs],
        "dimensions": task.dimensions,
        "scalars": task.scalars,
        "ranges": {each.tensor.name: [each.low, each.high, each.tensor.ignore_index] for each in facts["ranges"]},
        "conditions": facts["conditions"],
        "equations": equations(task),
    }


def _fill(template: str, facts: dict[str, Any]) -> str:
    return _ENVIRONMENT.get_template(f"{template}.jinja").render(facts)


def _json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=1) + "\n"
