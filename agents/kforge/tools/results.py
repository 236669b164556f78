"""What the tools say. It names no seed, and each part has a bound."""

from kforge.runs.text.describe import diagnosis_text, times_text, verdict_line
from kforge.runs.text.markdown import fenced
from kforge.runs.types import Diagnosis, label
from kforge_toolchain.evaluator import Report
from kforge_toolchain.outcomes import Built, Profile
from kforge_toolchain.process import excerpt
from kforge_toolchain.timing import NOISE, SHAPE_GAIN

_REASON, _TABLES, _PAGE, _LOOP = 4000, 8000, 24_000, 8000  # characters
_STALLED_KERNELS = 3
_RULE = f"The lead takes a sure gain of over {NOISE:.0%}, or of over {SHAPE_GAIN:.0%} at one shape with none lost"


def build_text(report: Report) -> str:
    if report.reason or not report.built:
        return excerpt(report.reason or "It was not built.", _REASON)
    return "\n\n".join(filter(None, ["It compiles.", _compiled(report.built)]))


def _compiled(built: Built) -> str:
    return excerpt(diagnosis_text(Diagnosis(compiled=built.kernels, notes=built.notes)), _TABLES)


def check_text(report: Report, rival: int | None) -> str:
    if report.stage == "build":
        return build_text(report)
    lines = [f"It is {verdict_line(report, rival)}.", excerpt(report.reason or "", _REASON)]
    if report.rival_times and rival is not None:
        lead = "It would take the lead" if report.beats_rival else _RULE
        lines.append(f"The leader, {label(rival)}, took {times_text(report.rival_times.medians)}. {lead}.")
    lines += (f"Compiler: {note}" for note in (report.built.notes if report.built else ()))
    return "\n".join(filter(None, lines))


def profile_text(diagnosis: Diagnosis, profile: Profile) -> str:
    """The stalled lines are those of the longest kernels, and the SASS that of the very longest."""
    parts = [f"There is no profile, as {profile.missing}."] if profile.missing else []
    parts.append(excerpt(diagnosis_text(diagnosis), _TABLES))
    launches = [
        (shape, kernel, launch)
        for shape, each in diagnosis.shapes.items()
        for kernel, launch in zip(each.kernels, profile.shapes.get(shape, ()), strict=True)
    ]
    launches.sort(key=lambda each: -(each[1].share or 0))
    for shape, kernel, _ in [each for each in launches if each[1].lines][:_STALLED_KERNELS]:
        lines = (f"- {x.share:.0%}, mostly {x.reason}, at {x.file}:{x.line}: {x.text}" for x in kernel.lines)
        parts.append("\n".join([f"Where the warps of `{kernel.name}` wait, at {shape}:", *lines]))
    for shape, kernel, launch in [each for each in launches if each[2].sass][:1]:
        parts += [f"The hottest SASS of `{kernel.name}`, at {shape}:", fenced(excerpt("\n".join(launch.sass), _LOOP))]
    return "\n\n".join(filter(None, parts))


def page(text: str, first: int) -> str:
    """As many lines from the `first` on as fit."""
    lines, shown, room = text.splitlines(), list[str](), _PAGE
    for line in lines[first - 1 :]:
        if (room := room - len(line) - 1) < 0 and shown:
            break
        shown.append(line[:_PAGE])
    last = first - 1 + len(shown)
    if not shown:
        return f"It has {len(lines)} lines."
    more = f"\nThose are lines {first} to {last} of {len(lines)}." * (len(shown) < len(lines))
    return fenced("\n".join(shown), "cpp") + more
