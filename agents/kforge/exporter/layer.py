"""The files with which Hugging Face's `kernels` loads an export's drop-in as a layer, from a local folder."""

import ast
import base64
import contextlib
import hashlib
import json
import re
from typing import Any

from kforge.exporter.filling import fill
from kforge_toolchain.errors import InputError
from kforge_toolchain.task import Task
from kforge_toolchain.task.module import Module

FOLDER = "torch-universal"  # a build variant for any PyTorch, as the kernels are built where they run


def layer_files(task: Task, facts: dict[str, Any], overload: str) -> dict[str, str]:
    """`kernels` takes a layer only if its `forward` has the original's kinds of parameter."""
    assert task.module
    parts = _parameters(task.module)
    # What comes before `/` or `*args` can be passed on only by position.
    last = max((at for at, each in enumerate(parts) if re.fullmatch(r"/|\*\w+", each)), default=-1)
    if parts == list(task.module.arguments):  # the drop-in's quickest call
        last = len(parts)
    facts = facts | {
        "overload": overload,
        "parameters": [each if each[0] in "*/" else f"{each}=_layer.LEFT_OUT" for each in parts],
        "names": tuple(each for each in parts[: last + 1] if each[0] not in "*/"),
        "by_position": [each for each in parts[: last + 1] if each != "/"],
        "by_name": [each if each[0] == "*" else f"{each!r}: {each}" for each in parts[last + 1 :] if each != "*"],
    }
    files = {name: fill(f"layer/{name.replace('_', '')}", facts) for name in ("__init__.py", "layers.py")}
    hashes = {name: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for name, text in files.items()}
    metadata = {
        "name": "kforge-export",
        "id": f"_{facts['name']}_layer_{overload}",
        "version": 1,
        "license": "unknown",
        "python-depends": [],
        "backend": {"type": "cuda"},
        "digest": {"algorithm": "sha256", "files": hashes},
    }
    files["metadata.json"] = json.dumps(metadata, indent=1) + "\n"
    return {f"{FOLDER}/{name}": text for name, text in files.items()}


def _parameters(module: Module) -> list[str]:
    parts = module.declared.replace(",", " ").split() if module.declared else [*(module.signature or module.arguments)]
    if all(re.fullmatch(r"[*/]|\*{0,2}\w+", each) for each in parts) and "self" not in parts:
        with contextlib.suppress(SyntaxError):
            ast.parse(f"def forward(self, {', '.join(parts)}): pass")
            return parts
    raise InputError(f"the task gives its module's `forward` the parameters {', '.join(parts)!r}, which Python refuses")
