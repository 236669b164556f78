"""The roofline: what each shape reached, under what the card was measured to do."""

from dataclasses import dataclass
from typing import NamedTuple

from kforge.report.plot import LogAxis, Tick, figure
from kforge.runs.history import History
from kforge_toolchain.floor import floor_of
from kforge_toolchain.outcomes import Work

_MOST_LETTERS, _MOST_NAMES = 12, 8


class Mark(NamedTuple):
    """One shape, before and after. `text` is its name, where there is room for it."""

    x: float
    before: float | None
    after: float
    title: str
    text: str

    @property
    def foot(self) -> float:
        """The dot that its name stands under: the lower one, where both are too close to have it between them."""
        return self.before if self.before is not None and 0 < self.before - self.after < 14 else self.after


@dataclass(frozen=True)
class Roofline:
    """Without `has_products` there is no compute roof, and it shows bytes a second by the bytes moved."""

    has_products: bool
    roof: list[tuple[float, float]]
    roof_text: str
    marks: list[Mark]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def roofline(history: History, before: dict[str, float], after: dict[str, float]) -> Roofline | None:
    """`before` and `after` are times by shape. The first may be empty."""
    if not (after and (rates := history.here.device.rates)):
        return None
    works = {shape: floor.work for shape, floor in history.here.floors.items() if floor.work.bytes}
    if not works:
        return None
    copy = rates.bytes_per_s / 1e12
    has_products = all(work.flops for work in works.values())
    if has_products:
        peak = 1e9 / floor_of(history.task, Work(flops=1e15, bytes=0), rates).us
        unit, roof_text = "TFLOP/s", f"{figure(copy)} TB/s, {figure(peak)} TFLOP/s"
        places = {shape: work.flops / work.bytes for shape, work in works.items()}
        x = LogAxis.around([min(*places.values(), peak / copy) / 2, max(*places.values(), peak / copy) * 2])
        roof = [(x.low, x.low * copy), (peak / copy, peak), (x.high, peak)]
    else:
        unit, roof_text = "TB/s", f"{figure(copy)} TB/s"
        places = {shape: work.bytes / 1e6 for shape, work in works.items()}
        x = LogAxis.around([min(places.values()) / 2, max(places.values()) * 2])
        roof = [(x.low, copy), (x.high, copy)]

    def reached(times: dict[str, float]) -> dict[str, float]:
        return {s: (w.flops if has_products else w.bytes) / times[s] / 1e6 for s, w in works.items() if s in times}

    old, new = reached(before), reached(after)
    y = LogAxis.around([*old.values(), *new.values(), *(height for _, height in roof)], upward=True)
    marks: list[Mark] = []
    for shape, rate in new.items():
        title = f"{shape}: {figure(rate)} {unit}" + (f", from {figure(old[shape])}" if old else "")
        name = shape if len(shape) <= _MOST_LETTERS else f"{shape[: _MOST_LETTERS - 1]}…"
        marks.append(Mark(x(places[shape]), y(old[shape]) if old else None, y(rate), title, name))
    marks = [mark._replace(text="") if marks[_MOST_NAMES:] or _is_crowded(mark, marks) else mark for mark in marks]
    return Roofline(has_products, [(x(a), y(b)) for a, b in roof], roof_text, marks, x.ticks(5), y.ticks(7))


def _is_crowded(mark: Mark, marks: list[Mark]) -> bool:
    """Whether its name, which stands below it, would meet another's on a narrow screen."""
    others = (other for other in marks if other is not mark and abs(other.foot - mark.foot) < 9)
    return any(abs(other.x - mark.x) < 1.6 * (len(mark.text) + len(other.text)) for other in others)
