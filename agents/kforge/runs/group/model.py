"""A model is a group with a run or a pair for each region that was searched. It adds what each came to in the step."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from kforge.runs import events as ev
from kforge.runs.group.pair import read_pair
from kforge.runs.group.state import RUN_NAME, Group, Grouped, Section
from kforge.runs.result import GroupResult
from kforge.runs.types import require_inside
from kforge_toolchain.frozen import Frozen
from kforge_toolchain.timing import Ratio

PEER = "torch.compile"
TEXT_COLUMNS = (0, 1, 6, 7)  # of `region_rows`
RegionStatus = Literal["used", "slower", "left", "untimed"]


class RegionResult(Frozen):
    """Times are of one call alone, forward and backward. `share` is that of all its calls in torch.compile's step.

    `layer` is the path of a submodule that it is in. `run` is the folder of its search, where this run made one.
    """

    name: str
    layer: str = ""
    calls: int
    share: float | None = None
    pytorch_us: float | None = None
    kforge_us: float | None = None
    run: str | None = None
    reason: str | None = None
    status: RegionStatus = "left"


class StepTimes(Frozen):
    """A compiled graph, forward and backward, under torch.compile and as it now runs. Bytes are beyond its inputs'."""

    pytorch_us: float
    kforge_us: float
    speedup: Ratio
    pytorch_peak_bytes: int
    kforge_peak_bytes: int


class ModelResult(GroupResult):
    """The speedup, times and peaks are those of its compiled graphs together. The times have the one shape `step`."""

    regions: tuple[RegionResult, ...] = ()
    peak_bytes: int | None = None
    baseline_peak_bytes: int | None = None


class ModelStarted(Grouped):
    kind: Literal["model"] = "model"


class Began(ev.BaseEvent):
    """A region's search is begun in the folder `run`. `key` and `shapes` are what its winner is stored under."""

    type: Literal["began"] = "began"
    region: Annotated[str, Field(pattern=f"^{RUN_NAME}$")]
    run: str
    key: Annotated[str, Field(pattern="^[0-9a-f]+$")]
    shapes: tuple[tuple[int, ...], ...]


class Tried(ev.BaseEvent):
    """One graph's swaps are decided, after `minutes` in all. `region_keys` name its regions in the store."""

    type: Literal["tried"] = "tried"
    device: str
    arch: str
    minutes: float
    regions: tuple[RegionResult, ...]
    step: StepTimes | None = None
    region_keys: tuple[Annotated[str, Field(pattern="^[0-9a-f]+$")], ...] = ()


class Model(Group):
    noun, has_many, _first = "search", True, ModelStarted
    _events = TypeAdapter(Began | Tried | ev.Noted | ev.Ended)

    def __init__(self, folder: Path, started: ModelStarted) -> None:
        super().__init__(folder, started)
        self.searches: list[Began] = []
        self.graphs: list[Tried] = []

    def add(self, event: ev.BaseEvent) -> None:
        super().add(event)
        match event:
            case Began():
                require_inside(event.run)
                self.searches.append(event)
            case Tried():
                self.graphs.append(event)
        if isinstance(event, Began | Tried) or (isinstance(event, ev.Ended) and event.status != "running"):
            self._find_runs()

    def _find_runs(self) -> None:
        """Each search has its own writer, and a pair names its two runs only once it has chosen what to save."""
        self.folders = {}
        vars(self).pop("histories", None)
        for at, each in enumerate(self.searches):
            again = [earlier.region for earlier in self.searches[:at]].count(each.region)
            name, pair = each.region + f"-again{again}" * bool(again), read_pair(self.folder / each.run)
            passes = {f"{name}-{side}": f"{each.run}/{own}" for side, own in pair.folders.items()} if pair else {}
            self.folders |= passes if pair else {name: each.run}

    def extended(self, result: GroupResult) -> ModelResult:
        own = dict.fromkeys(("speedup", "speedup_interval", "shape_speedups", "times_us", "baseline_times_us"))
        facts = vars(result) | own | {"floors_us": None, "eager": None, "speedup_over": PEER, "stop_reason": None}
        if not self.end:
            facts |= {"status": "running", "message": None}
        if self.graphs:
            facts |= {"device": self.graphs[-1].device, "arch": self.graphs[-1].arch}
            facts["minutes"] = round(max(result.minutes, sum(each.minutes for each in self.graphs)), 3)
        return ModelResult(**facts | together(self.graphs))

    def sections(self) -> list[Section]:
        regions = regions_of(self.graphs)
        used = sum(each.status == "used" for each in regions)
        bars = [(each.name, each.share, each.status) for each in regions if each.share]
        bars += [("all else", max(1 - sum(share for _, share, _ in bars), 0), "left")] if bars else []
        text = "Times are of one call alone, forward and backward. A share is that of all its calls in the step."
        text = text if regions else "It has none that kforge can take."
        brief = f"{used} of {len(regions)} used"
        return [Section("Regions", brief, text, region_rows(regions), texts=TEXT_COLUMNS, bars=bars)]


def regions_of(graphs: Sequence[Tried]) -> tuple[RegionResult, ...]:
    """All regions, largest first, with each `share` rescaled to these graphs together."""
    whole, found = sum(each.step.pytorch_us for each in graphs if each.step), []
    for graph in graphs:
        part = graph.step.pytorch_us / whole if graph.step else 1
        found += [x.model_copy(update={"share": x.share and round(x.share * part, 4)}) for x in graph.regions]
    return tuple(sorted(found, key=lambda each: -(each.share or 0)))


def together(graphs: Sequence[Tried]) -> dict[str, object]:
    """The fields of a `ModelResult` that follow from its graphs."""
    facts: dict[str, object] = {"regions": regions_of(graphs)}
    if not (steps := [each.step for each in graphs if each.step]):
        return facts
    before, after = sum(each.pytorch_us for each in steps), sum(each.kforge_us for each in steps)
    low, high = (before / sum(x.pytorch_us / getattr(x.speedup, end) for x in steps) for end in ("low", "high"))
    return facts | {
        "speedup": round(before / after, 4),
        "speedup_interval": (round(low, 4), round(high, 4)),
        "times_us": {"step": round(after, 3)},
        "baseline_times_us": {"step": round(before, 3)},
        "peak_bytes": max(each.kforge_peak_bytes for each in steps),
        "baseline_peak_bytes": max(each.pytorch_peak_bytes for each in steps),
    }


def region_rows(regions: Sequence[RegionResult]) -> list[list[str]]:
    """The table with its head, or nothing."""
    rows = [["region", "layer", "calls", "share", "PyTorch µs", "kforge µs", "status", "reason"]]
    for each in regions:
        times = ("-" if time is None else f"{time:.1f}" for time in (each.pytorch_us, each.kforge_us))
        share = "-" if each.share is None else f"{each.share:.1%}"
        rows.append([each.name, each.layer or "-", str(each.calls), share, *times, each.status, each.reason or ""])
    return rows if regions else []


def model_summary(result: ModelResult) -> str:
    """How the step came out, in a few sentences."""
    if result.status == "running":
        return "The run is unfinished."
    if result.status != "finished":
        return f"The run {'is waiting' if result.status == 'waiting' else result.status}: {result.message}"
    counts = {status: sum(each.status == status for each in result.regions) for status in ("used", "untimed")}
    of_all = f"of {len(result.regions)} region{'s' * (len(result.regions) != 1)}"
    if not (result.times_us and result.baseline_times_us and result.speedup_interval):
        built = f"Kernels for {counts['untimed']} {of_all} were built and checked. " * bool(counts["untimed"])
        return f"{built}Nothing was timed, so the step is {PEER}'s."
    before, after = result.baseline_times_us["step"], result.times_us["step"]
    peaks = [f"{(each or 0) / 2**20:.0f} MiB" for each in (result.baseline_peak_bytes, result.peak_bytes)]
    if not counts["used"]:
        return f"No region made the step faster, so it is {PEER}'s: {before:.0f} µs, with a peak of {peaks[0]}."
    low, high = result.speedup_interval
    return (
        f"With {counts['used']} {of_all} swapped, the step is {result.speedup:.2f}x [{low:.2f}, {high:.2f}] over "
        f"{PEER} on the {result.device}: {after:.0f} µs against {before:.0f}, and a peak of {peaks[1]} against "
        f"{peaks[0]}."
    )
