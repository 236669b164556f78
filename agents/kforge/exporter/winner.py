"""A run's best kernel on one kind of card, and what the run says of it."""

from dataclasses import dataclass
from pathlib import Path

from kforge.exporter.prepared import Prepared
from kforge.runs.result import Result
from kforge.runs.types import Candidate
from kforge_toolchain.device import Device
from kforge_toolchain.evaluator import Report
from kforge_toolchain.source import Source
from kforge_toolchain.task import Task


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
