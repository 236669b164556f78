"""`kforge export`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from kforge.cli.app import Json, reporting


def export(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run's folder, or one for each kind of GPU.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Names the C functions and the package. [default: the task's]"),
    ] = None,
    layer: Annotated[bool, typer.Option("--layer", help="Also write a layer for Hugging Face's `kernels`.")] = False,
    as_json: Json = False,
) -> None:
    """Write a run's winner as a package for PyTorch, CuPy and C++. It needs no kforge."""
    with reporting(as_json) as terminal:
        from kforge.runs.text.describe import times_text
        from kforge.runs.types import label
        from kforge.workflows.export import export

        said: set[str] = set()

        def note(text: str) -> None:
            if text not in said:
                said.add(text)
                terminal.say(f"note: {text}", "yellow")

        result = export(*runs, out=out, name=name, layer=layer, _say=note)
        times = f"{times_text(result.times_us)} on the {result.device}" if result.times_us else "untimed"
        what = label(result.winner) if result.winner is not None else "both passes" if result.halves else "the winners"
        terminal.say(f"Exported {what} for {result.arch} to {out}: {times}", "bold")
        for text in result.notes:
            note(text)
        if result.store:
            terminal.say(f"  set KFORGE_WINNERS={out}, and call kforge.compile(model, minutes=0)")
            terminal.document(result.model_dump_json())
            return
        others = "a portable kernel, untimed, for others from sm_80 on" if result.portable else "no portable kernel"
        terminal.say(f"  GPUs       {', '.join(result.archs)}, and {others}")
        terminal.say(f"  install    pip install {shlex.quote(str(Path(out).absolute()))}")
        if layer:
            terminal.say(f"  kernels    LocalLayerRepository(Path({str(out)!r}), layer_name={result.module!r})")
        if f"{result.name}/pytorch/__init__.py" in result.files:
            terminal.say(f"  PyTorch    from {result.name}.pytorch import {result.module or 'run'}")
        if result.halves:
            terminal.say(f"  C++, CuPy  each pass has a folder of its own: {'/ and '.join(result.halves)}/")
        else:
            terminal.say(f"  C and C++  {result.name}.h, and the CMake target {result.name}")
            terminal.say(f"  CuPy       from {result.name} import run")
        terminal.say(f"  its test   python test_{result.name}.py")
        terminal.document(result.model_dump_json())
