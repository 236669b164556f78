"""Makes the task of a region, in a process of its own.

Reading traces with PyTorch, which must not happen within the trace of the user's model. And several can read at once.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter

from kforge.compiler.frontend.torch.convert import convert
from kforge.compiler.frontend.torch.example import Example, Given, stored_type
from kforge.compiler.frontend.torch.threads import one_thread
from kforge.pytorch.outline import Outline, function_of
from kforge.workflows.model.memory import Saving, savings_of
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.process import run_bounded

_SOURCE, _TENSORS, _SAVINGS = "region.py", "region.json", "savings.json"
_SAVINGS_FILE = TypeAdapter(list[Saving])
_SECONDS = 300
_LEAST_WIDTH = 8  # no model calls its kernels at other widths than its own, and a norm of one value is all rounding


class Read(NamedTuple):
    task: Path
    savings: list[Saving]


def read(outline: Outline, scales: Sequence[float], folder: Path, device: Device | None = None) -> Read:
    """Writes into that new folder. `scales` are the sizes of the inputs' real values, and `savings` are for `device`.

    Raises `InputError` where the built-in Coder could not take it.
    """
    inputs = [
        each._asdict() | {"dtype": _word(each.dtype), "scale": scale}
        for each, scale in zip(outline.inputs, scales, strict=True)
    ]
    keys = "allow: [tf32]\n" * outline.tf32 + "deterministic: true\n" * outline.deterministic
    facts: dict[str, Any] = {
        "dtype": _word(outline.dtype),
        "trains": outline.trains,
        "keys": keys,
        "inputs": inputs,
    }
    facts["device"] = device and device.model_dump(mode="json")
    folder.mkdir(parents=True)
    (folder / _SOURCE).write_text(outline.source, encoding="utf-8")
    (folder / _TENSORS).write_text(json.dumps(facts) + "\n", encoding="utf-8")
    task = folder / f"{outline.name}.yaml"
    setting = {"PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in sys.path)}
    setting |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = run_bounded([sys.executable, "-P", "-m", __name__, task], folder, _SECONDS, setting)
    if done.limit or done.status:
        cause = done.limit or (done.output.strip().splitlines() or [f"it ended with status {done.status}"])[-1]
        raise (InputError if done.status == InputError.exit_status else MachineError)(cause)
    return Read(task, _SAVINGS_FILE.validate_json((folder / _SAVINGS).read_bytes()))


def _word(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class Region(torch.nn.Module):  # type: ignore[misc]
    """The function, with the model's parameters as its own. A task leaves only its arguments' sizes free."""

    def __init__(self, function: Any, inputs: Sequence[Given]) -> None:
        super().__init__()
        self._function, self._names = function, [each.name for each in inputs]
        self._arguments = [each.name for each in inputs if each.role == "argument"]
        for each in inputs:
            if each.role == "parameter":
                self.register_parameter(each.name, each.values)

    def forward(self, *arguments: Any) -> Any:
        given = dict(zip(self._arguments, arguments, strict=True))
        results = self._function(*(given[name] if name in given else getattr(self, name) for name in self._names))
        return results if results[1:] else results[0]


def _given(facts: dict[str, Any], is_parameter: bool) -> Given:
    """Integers get no values: the next batch may have others, so only their use can tell their range."""
    name, shape, dtype = facts["name"], tuple(facts["shape"]), getattr(torch, facts["dtype"])
    values = torch.tensor(facts["scale"], dtype=dtype).expand(shape) if dtype.is_floating_point else None
    if is_parameter and values is not None:
        return Given(name, "parameter", shape, dtype, name, torch.nn.Parameter(values, facts["learns"]), (name,))
    return Given(name, "argument", shape, dtype, values=values, frozen=not facts["learns"])


def write_task(task: Path) -> None:
    source, facts = task.with_name(_SOURCE), json.loads(task.with_name(_TENSORS).read_bytes())
    has_arguments = not all(each["is_parameter"] for each in facts["inputs"])
    inputs = [_given(each, each["is_parameter"] and has_arguments) for each in facts["inputs"]]
    example = Example(
        source,
        Region(function_of(source.read_text(encoding="utf-8")), inputs),
        dict(enumerate(each for each in inputs if each.role == "argument")),
        tuple(each for each in inputs if each.role == "parameter"),
        dtype=stored_type(getattr(torch, facts["dtype"]), "its result"),
    )
    with one_thread():
        converted = convert(example, task.stem, facts["trains"], _LEAST_WIDTH)
    for note in converted.notes:
        if (cause := note.removesuffix(". So it needs a model: give --model")) != note:
            raise InputError(cause)
    task.write_text(converted.text + facts["keys"], encoding="utf-8")
    savings = savings_of(task, Device.model_validate(facts["device"])) if facts["device"] else []
    task.with_name(_SAVINGS).write_bytes(_SAVINGS_FILE.dump_json(savings))


if __name__ == "__main__":
    try:
        write_task(Path(sys.argv[1]))
    except InputError as error:
        print(" ".join(str(error).partition("; ")[0].split()))
        sys.exit(error.exit_status)
