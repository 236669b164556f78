"""The tools and their arguments. Each docstring and description is shown to a model."""

import json
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from kforge_toolchain.frozen import Frozen
from kforge_toolchain.text import suggest


class Request(Frozen):
    """One call of a tool. One that is `on_file` is pointless after a failure in the same reply."""

    on_file: ClassVar[bool] = True

    @property
    def tool(self) -> str:
        return type(self).__name__.lower()

    @property
    def subject(self) -> str:
        return ""


class Write(Request):
    """Replace the whole of kernel.cu."""

    text: str


class Edit(Request):
    """Replace whole lines of kernel.cu, which must be in it exactly once."""

    old: str
    new: str


class Build(Request):
    """Compile kernel.cu. Gives the errors, or each kernel's registers, shared memory and spills."""


class Check(Request):
    """Build kernel.cu, check its results, and time it in turns with the leader. No sanitizer runs."""


class Profile(Request):
    """As check, and then give Nsight Compute's figures, the lines that stall, and the SASS of the hottest loop."""

    shape: str = Field("", description="one of the timed shapes; all of them if left out")

    @property
    def subject(self) -> str:
        return self.shape


class Read(Request):
    """Read a header of the device library, an earlier candidate, or kernel.cu. With no name, list them."""

    on_file = False
    name: str = Field("", description="such as kforge/arch/sm90.cuh, baseline, 3 or kernel.cu")
    line: int = Field(1, ge=1, description="the first line to show")

    @property
    def subject(self) -> str:
        return self.name


class Submit(Request):
    """Hand kernel.cu in as this attempt's candidate. That ends the attempt, unless it does not compile."""

    summary: str = Field("", description="what you changed, in two sentences at most")


class Skip(Request):
    """End the attempt without submitting, when you see no gain to be had. The round counts as one without a gain."""

    on_file = False
    reason: str = Field("", description="why, in one sentence")


class Invalid(Request):
    """A call that names no tool, or has the wrong arguments."""

    problem: str


TOOLS: dict[str, type[Request]] = {
    each.__name__.lower(): each for each in (Write, Edit, Build, Check, Profile, Read, Submit, Skip)
}


def _function(name: str, kind: type[Request]) -> dict[str, Any]:
    """Only those parts of a JSON schema that every provider takes."""
    schema = kind.model_json_schema()
    properties = {
        argument: {key: about[key] for key in ("type", "description") if key in about}
        for argument, about in schema["properties"].items()
    }
    parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
    return {"name": name, "description": schema["description"], "parameters": parameters}


FUNCTIONS = [_function(name, kind) for name, kind in TOOLS.items()]


def from_call(name: str, arguments: str) -> Request:
    if name not in TOOLS:
        return Invalid(problem=f"There is no tool {name[:60]!r}; {suggest(name, TOOLS)}")
    try:
        given = json.loads(arguments, strict=False)
        known = {key: value for key, value in given.items() if value is not None}
        return TOOLS[name].model_validate_json(json.dumps(known))
    except ValidationError as error:
        fault = error.errors()[0]
        return Invalid(problem=f"`{name}` cannot take this {', '.join(map(str, fault['loc']))}: {fault['msg']}.")
    except (ValueError, AttributeError, RecursionError):
        return Invalid(problem=f"The arguments of `{name}` are no JSON object.")


def from_line(line: str) -> Request:
    """A tool's name and then its arguments in order, as in `read kforge/queue.cuh 100`."""
    name, *words = line.split() or [""]
    if name in ("write", "edit"):
        return Invalid(problem=f"`{name}` cannot be called on a line. Change the file itself.")
    fields = list(TOOLS[name].model_fields) if name in TOOLS else []
    return from_call(name, json.dumps(dict(zip(fields, words if fields[1:] else [" ".join(words)], strict=False))))
