"""Fills the prompts. Every part has a bound, so a prompt does not grow with its run."""

import contextlib
import difflib
import re
from pathlib import Path
from typing import get_args

import jinja2

from kforge.profiler.targets import targets
from kforge.roles.brief import Brief, Shown
from kforge.runs.forecasts import forecast_text
from kforge.runs.text.describe import diagnosis_text, times_text, verdict_line
from kforge.runs.text.markdown import fenced
from kforge.runs.types import Diagnosis, KernelDiagnosis, Role, label
from kforge_toolchain.build.nvcc import find_nvcc
from kforge_toolchain.check.bounds import ELEMENT_MARGIN, NORM_MARGIN
from kforge_toolchain.errors import MachineError
from kforge_toolchain.process import excerpt
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature

_PARENT, _DONOR, _CONTRAST, _HEADERS = 100_000, 50_000, 20_000, 40_000  # characters
_STALLED_KERNELS = 3
_FIXED = re.compile(r"\n# The form of your answer\n.*?\n(?=\n# )", re.DOTALL)
_PRODUCT = re.compile(r"@|\b(dot|matmul|einsum|tensordot|linear|bmm|conv\w*|scaled_dot_product_attention)\b")
# The prompts' reference to the device library stands in for these.
_DESCRIBED = re.compile(
    r"kforge/(numbers|span|queue|columns|product|arch/\w+|direct|staged|pooled|padded|gemm_(?!thin)\w+)\.cuh"
)

_PROMPTS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(
        [Path(__file__).parents[1] / each / "prompts" for each in ("roles", *get_args(Role))]
    ),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_PROMPTS.filters.update(fenced=fenced, excerpt=excerpt, label=label, diagnosis=diagnosis_text, verdict=verdict_line)
_PROMPTS.filters.update(forecast=forecast_text, times=times_text, line=lambda text, most: " ".join(text.split())[:most])
_PROMPTS.globals.update(norm_margin=NORM_MARGIN, element_margin=ELEMENT_MARGIN)


def prompt(role: Role, brief: Brief, short: bool, command: bool = False, **more: object) -> str:
    """A `short` one is for a small context window: it has the task, the rules, the parent and little else.

    With `command`, it is for a coding agent, which works on files.
    """
    merges = brief.attempt.aim == "merge"
    beside = brief.beside if merges or not short else ()
    shown = {
        "short": short,
        "language_of": _language,
        "command": command,
        "cuda": _cuda_release(brief),
        "most": 1000 if short else 4000,
        "signature": Signature(brief.task),
        "products": bool(_PRODUCT.search(brief.task.reference)),
        "lessons": () if short else brief.attempt.lessons or (),
        "archive": () if short else brief.archive,
        "past": () if short else brief.past,
        "beside": [(other, *_listing(other, brief.source, merges)) for other in beside],
        "text": excerpt(brief.source.text, _PARENT) if brief.source else None,
        "headers": {} if short else _headers(brief.source, library=role == "coder"),
        "stalled": _stalled(brief.diagnosis) if brief.diagnosis and not short else [],
        "plan": targets(brief.diagnosis, brief.device) if brief.diagnosis else [],
    }
    return _PROMPTS.get_template(f"{role}.md.jinja").render(vars(brief) | shown | more)


def fixed_length(text: str) -> int:
    """How much of a prompt is the same in every call of its role: all up to the end of the form of the answer."""
    found = _FIXED.search(text)
    return found.end() if found else 0


def _cuda_release(brief: Brief) -> str | None:
    if brief.compiler:
        return brief.compiler.rpartition(".")[0]
    with contextlib.suppress(MachineError):  # the first build says what is wrong
        return find_nvcc(brief.device.arch, brief.device.driver_major, "libraries" in brief.task.allow).release
    return None


def _stalled(diagnosis: Diagnosis) -> list[tuple[str, KernelDiagnosis]]:
    """Of the kernels with the largest shares, each at the shape where it weighs most."""
    launches = [(name, kernel) for name, shape in diagnosis.shapes.items() for kernel in shape.kernels if kernel.lines]
    heaviest: dict[str, tuple[str, KernelDiagnosis]] = {}
    for shape, kernel in sorted(launches, key=lambda each: -(each[1].share or 0)):
        heaviest.setdefault(kernel.name, (shape, kernel))
    return list(heaviest.values())[:_STALLED_KERNELS]


def _listing(other: Shown, parent: Source | None, whole: bool) -> tuple[str, str]:
    """Its text and that text's language. A near relative of the parent says more as a diff."""
    text = other.source.text
    if parent and not (whole or parent.entry or other.source.entry) and len(text) + len(parent.text) < 2 * _PARENT:
        diff = "\n".join(list(difflib.unified_diff(parent.text.splitlines(), text.splitlines(), lineterm=""))[2:])
        if 0 < len(diff) < len(text) / 2:
            return excerpt(diff, _CONTRAST), "diff"
    return excerpt(text, _DONOR if whole else _CONTRAST), _language(other.source.main)


def _language(file: str) -> str:
    return "python" if file.lower().endswith(".py") else "cpp"


def _headers(source: Source | None, library: bool) -> dict[str, str]:
    """Those that fit: the user's own, and then those of the device library that the file names and no prompt covers."""
    shown, room = {}, _HEADERS
    if source:
        copies, diverged = source.library, source.diverged
        for name in sorted(source.headers, key=copies.__contains__):
            covered = _DESCRIBED.match(name) and name not in diverged
            wanted = name not in copies or (library and name in source.text and not covered)
            if wanted and len(text := source.headers[name]) <= room:
                shown[name], room = text, room - len(text)
    return shown
