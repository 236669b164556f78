"""Holds a forecast against what was measured."""

from kforge.runs.types import Diagnosis, Forecast
from kforge_toolchain.evaluator import Report

TIME, SPILLS = "time_us", "spill_bytes"  # of the whole file. Every other figure is one launch's, from a profile.
FIGURES = {
    TIME: ("time", "{:.1f} µs"),
    SPILLS: ("spills", "{:.0f} bytes"),
    "tensor": ("tensor pipe's load", "{:.0f}%"),
    "fma": ("FMA pipe's load", "{:.0f}%"),
    "dram": ("DRAM throughput", "{:.0f}%"),
    "l2": ("L2 throughput", "{:.0f}%"),
    "l1": ("L1 throughput", "{:.0f}%"),
    "occupancy": ("occupancy", "{:.0f}%"),
    "l2_hits": ("L2 hit rate", "{:.0f}%"),
    "dram_bytes": ("DRAM traffic", "{:,.0f} bytes"),
    "waves": ("waves", "{:.2f}"),
    "registers": ("registers", "{:.0f}"),
    "conflict_share": ("bank conflicts", "{:.0%}"),
    "sectors_a_load": ("sectors a load", "{:.1f}"),
}
_MET, _MOVED = 0.9, 0.25  # of the way to the target


def needs_profile(forecast: Forecast | None) -> bool:
    return forecast is not None and forecast.figure not in (TIME, SPILLS)


def reading(forecast: Forecast, report: Report | None, diagnosis: Diagnosis | None) -> float | None:
    """The forecast figure as measured, or None. If its kernel was renamed, the longest launch stands for it."""
    if forecast.figure == TIME:
        return report.times.medians.get(forecast.shape or "") if report and report.times else None
    if forecast.figure == SPILLS:
        return max((each.spill_bytes for each in report.built.kernels), default=0) if report and report.built else None
    shape = diagnosis.shapes.get(forecast.shape or "") if diagnosis else None
    launches = shape.kernels if shape else ()
    if forecast.figure == "dram_bytes" and not forecast.kernel:
        counts = [each.metrics["dram_bytes"] for each in launches if "dram_bytes" in each.metrics]
        return sum(counts) if counts else None
    launch = max(launches, key=lambda each: (each.name == forecast.kernel, each.share or 0), default=None)
    return launch.metrics.get(forecast.figure) if launch else None


def forecast_text(forecast: Forecast) -> str:
    name, before, target = _name(forecast), _shown(forecast, forecast.before), _shown(forecast, forecast.target)
    return f"The {name} should go from {before} to {target}."


def outcome_text(forecast: Forecast | None, report: Report | None, diagnosis: Diagnosis | None) -> str | None:
    """A sentence on how the forecast came out, or None until its figure has been measured."""
    after = reading(forecast, report, diagnosis) if forecast else None
    if not forecast or after is None or forecast.before is None or forecast.before == forecast.target:
        return None
    way = (after - forecast.before) / (forecast.target - forecast.before)
    verdict = "met" if way >= _MET else "partly met" if way >= _MOVED else "missed"
    before, now, target = (_shown(forecast, each) for each in (forecast.before, after, forecast.target))
    return f"The {_name(forecast)} went from {before} to {now}, for a forecast of {target}: {verdict}"


def _name(forecast: Forecast) -> str:
    name = FIGURES[forecast.figure][0] if forecast.figure in FIGURES else f"{forecast.figure[6:]} stall"
    return name + f" of {forecast.kernel}" * bool(forecast.kernel) + f" at {forecast.shape}" * bool(forecast.shape)


def _shown(forecast: Forecast, value: float | None) -> str:
    return "?" if value is None else FIGURES.get(forecast.figure, ("", "{:.1f}"))[1].format(value)
