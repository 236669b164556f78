"""Writes the JSON Schemas in docs/schemas/. Run it after a change to the task file's keys or to `Result`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kforge.runs.result import Result
from kforge_toolchain.task import DType, backward_key, dtypes, load, module, module_key, tensors
from kforge_toolchain.task.shapes import MAX_SIZE

FOLDER = Path(__file__).parent.parent / "docs" / "schemas"

Schema = dict[str, Any]

# The loader reads every value from its text. So a number may be quoted, and YAML 1.1 takes `1e-6` for text anyway.
_NUMERAL = r"^[-+]?((\d[\d_]*\.?[\d_]*|\.\d+)([eE][-+]?\d+)?f?|\.?inf)$"
_TEXT = {"type": "string"}
_LABEL = {"type": ["string", "number"]}
_FORMULA = {"type": ["string", "integer"]}
_NAMES = {"type": "array", "items": _TEXT}
_AXES = {"type": "array", "items": _FORMULA | {"minimum": 1}}


def task_schema() -> Schema:
    """The file as it is written, which has short forms that the `Task` model lacks."""
    size = _FORMULA | {"minimum": 1, "maximum": MAX_SIZE, "pattern": r"^[\d(][\d_ .eE+*/()-]*$"}
    error = _number(minimum=0, exclusiveMaximum=1)
    allowance = {"enum": list(load.ALLOWANCES)}
    keys = {
        "format": ("The version of this format.", {"enum": [load.FORMAT, str(load.FORMAT)]}),
        "name": ("Starts the names of run folders. The default is the file's stem.", _LABEL),
        "description": ("Prose for readers and models.", _TEXT),
        "dtype": ("The type of every tensor that names none.", _dtype(each for each in DType if each.is_float)),
        "shapes": ("The timed shapes by name, each with a size for every dimension.", _mapping(_variables(size))),
        "inputs": ("The tensors that a kernel reads.", _variables(_tensor(tensors.KEYS))),
        "outputs": (
            "The tensors that it writes. An input's name means in place.",
            _variables(_tensor(tensors.KEYS[:2])),
        ),
        "reference": ("NumPy statements that assign the outputs, or FILE.py, or FILE.py:FUNCTION.", _TEXT),
        "dialect": ("What the reference is written in.", {"enum": list(load.DIALECTS)}),
        "scalars": ("Values that the kernel takes as float arguments.", _variables(_scalar()) | {"minProperties": 0}),
        "constraints": ("Conditions on sizes, such as K % 8 == 0.", _either(_TEXT, {"type": "array", "items": _LABEL})),
        "dynamic": (
            "The dimensions that vary from call to call, such as a batch and a length. Tuned kernels leave them free.",
            _either(_TEXT, _NAMES),
        ),
        "tolerance": (
            "Relative error allowed on top of what rounding explains: one number, or one for each output named.",
            _either(error, {"type": "object", "additionalProperties": error}),
        ),
        "allow": (
            "Permits TF32 products, or vendor libraries.",
            _either(allowance, {"type": "array", "items": allowance}),
        ),
        "deterministic": ("Whether outputs must repeat bit for bit.", {"type": "boolean"}),
        "flops": ("A formula for the FLOPs that a kernel must do.", _FORMULA),
        "baseline": ("A kernel file to start from, relative to this file.", _TEXT),
        "peer": ("The same work in plain PyTorch, for kforge bench.", _TEXT),
        "module": ("The PyTorch module that the task was read from, for its drop-in.", _module()),
        "backward": ("Makes the task a pair of a forward and a backward pass.", _backward()),
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "kforge task"}
    return head | _fields(keys, load.KEYS, list(load.REQUIRED))


def result_schema() -> Schema:
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return head | Result.model_json_schema(mode="serialization") | {"title": "kforge result.json"}


def documents() -> dict[Path, str]:
    schemas = {"task.json": task_schema(), "result.json": result_schema()}
    return {FOLDER / name: json.dumps(schema, indent=2) + "\n" for name, schema in schemas.items()}


def _tensor(known: Iterable[str]) -> Schema:
    keys = {
        "shape": ("The axes: dimensions, numbers or formulas.", _AXES),
        "dtype": ("The type of its elements.", _dtype(DType)),
        "scale": ("The standard deviation of its random normal values.", _number(exclusiveMinimum=0)),
        "from": ("A NumPy expression that gives its values.", _LABEL),
        "range": (
            "[low, high]: integers are drawn from low up to, but without, high.",
            {"type": "array", "items": _FORMULA, "minItems": 2},  # YAML cuts `min(A, B)` at its comma
        ),
        "ignore_index": ("A value beside the range that checks also draw, such as a padding label.", _FORMULA),
        "file": ("A .npy or .safetensors file with its values, relative to this file.", _TEXT),
        "key": ("The tensor's name in a safetensors file.", _LABEL),
    }
    return _either(_AXES, _fields(keys, known, ["shape"]))


def _scalar() -> Schema:
    keys = {
        "value": ("The value that it is timed with.", _number()),
        "fixed": ("Whether a kernel may rely on this value. Checks vary every other scalar.", {"type": "boolean"}),
    }
    return _either(_number(), _fields(keys, load.SCALAR_KEYS, ["value"]))


def _module() -> Schema:
    state = {"type": "object", "additionalProperties": _LABEL}
    keys = {
        "name": ("The name of its class.", _TEXT),
        "arguments": ("The inputs that forward takes, in its order.", _NAMES),
        "results": ("The outputs, in the order that forward returns them.", _NAMES),
        "parameters": ("The state_dict key of each input that is a parameter.", state),
        "buffers": ("The state_dict key of each input that is a buffer.", state),
        "batch": ("The dimension that stands for all leading axes of the arguments.", _TEXT),
        "tied": ("For each further state_dict key that holds an input, that input.", state),
        "widened": (
            "The results that are float32 under autocast: always, or when one of these inputs is.",
            {"type": "object", "additionalProperties": _either(_NAMES, {"const": module.ALWAYS})},
        ),
        "modes": (
            "The mode that each submodule was read in, where that matters.",
            {"type": "object", "additionalProperties": {"enum": ["train", "eval"]}},
        ),
        "updated": ("For each argument that forward overwrites, the output with its new values.", state),
        "aliases": ("For each result that is an argument or an earlier result, that tensor.", state),
        "clamped": (
            "For each argument of integers that is only compared, the ends that values beyond act as.",
            {"type": "object", "additionalProperties": {"type": "array", "items": _FORMULA}},
        ),
        "signature": (
            "For each parameter of forward: an input, a tuple of them, or the literal that it was read with.",
            {"type": "object"},
        ),
        "declared": ("The parameters of forward as Python, where it has *, / or **.", _TEXT),
        "returns": ("What forward returns, as a Python tuple of results and None.", _TEXT),
        "non_persistent": ("The buffers that are not in the state_dict, such as a rotary table.", _NAMES),
        "frozen": ("The parameters that required no gradient.", _NAMES),
        "fixed": (
            "The sizes that the constructor may have worked numbers out from.",
            {"type": "object", "additionalProperties": _FORMULA},
        ),
        "unused": ("The state_dict keys that forward does not read.", {"type": "object"}),
        "obstacle": ("Why no drop-in can stand for the module.", _TEXT),
    }
    return _fields(keys, module_key.KEYS, ["name", "arguments", "results"])


def _backward() -> Schema:
    keys = {
        "gradients": ("The inputs that get a gradient; by default all that hold floats.", _NAMES),
        "constant": ("The outputs that take no gradient, such as running statistics.", _NAMES),
        "saved": ("The reference's variables that the forward pass writes for the backward pass.", {"type": "object"}),
        "inputs": ("The forward pass's tensors that the backward pass takes.", _NAMES),
        "reference": ("The backward pass, in place of the one that would be derived.", _TEXT),
        "baseline": ("A kernel file to start the backward pass from, relative to this file.", _TEXT),
        "in_forward": ("Whether the forward pass makes the gradients of its loss.", {"type": "boolean"}),
        "max_mib": ("The most memory that the step may take beyond its inputs.", _number(exclusiveMinimum=0)),
    }
    return {"anyOf": [{"const": True}, _fields(keys, backward_key.KEYS, [])]}


def _fields(keys: dict[str, tuple[str, Schema]], known: Iterable[str], required: list[str]) -> Schema:
    """`known` is the loader's own list, so a key that is not described here stops this script."""
    properties = {}
    for key in known:
        description, schema = keys[key]
        properties[key] = {"description": description} | (
            schema if key in required else _either(schema, {"type": "null"})
        )
    ignored = {"patternProperties": {"^(x-|<<$)": {}}, "additionalProperties": False}
    return {"type": "object", "properties": properties, "required": required} | ignored


def _mapping(values: Schema) -> Schema:
    return {"type": "object", "minProperties": 1, "maxProperties": load.MAX_NAMES, "additionalProperties": values}


def _variables(values: Schema) -> Schema:
    return _mapping(values) | {"propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]{0,63}$"}}


def _number(**bounds: float) -> Schema:
    return {"type": ["number", "string"], "pattern": _NUMERAL, **bounds}


def _dtype(types: Iterable[DType]) -> Schema:
    """An editor offers the names in the list. The pattern takes the other spellings, in any case."""
    names = [each.value for each in types]
    words = "|".join([*names, *(word for name in names for word in dtypes.ALIASES[DType(name)].split())])
    any_case = "".join(f"[{letter}{letter.upper()}]" if letter.isalpha() else letter for letter in words)
    return _either({"enum": names}, _TEXT | {"pattern": f"^({dtypes.PREFIX})?({any_case})$"})


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": [option for schema in schemas for option in schema.get("anyOf", [schema])]}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in documents().items():
        path.write_text(text, encoding="utf-8")
