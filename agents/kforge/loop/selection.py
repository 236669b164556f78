"""When the search stops, and which kernel it works on next."""

from kforge.loop.roles import Coder
from kforge.record.events import StopReason
from kforge.record.history import History
from kforge_toolchain.timing import geometric_mean

_NEAR_FLOOR = 1.05
_REPAIRS = 2  # in a row, before the search goes back to a kernel that works


def stop_reason(history: History) -> StopReason | None:
    here, settings = history.here, history.settings
    report = history.report(history.leader)
    if report and report.times and not report.flag and here.device.rates:
        reachable = {shape: floor.us + here.device.rates.empty_launch_us for shape, floor in here.floors.items()}
        # Well under the floor, it is the floor that is wrong: the reference does work that a kernel can skip.
        if all(0.8 < time / reachable[shape] <= _NEAR_FLOOR for shape, time in report.times.medians.items()):
            return "floor"
    if history.rounds >= settings.last_round:
        return "budget"
    if history.rounds > history.gain_round and history.attempts[history.next_id - 1].gave_up:
        return "exhausted"
    if here.device.is_gpu and history.rounds - history.gain_round >= settings.patience:
        return "plateau"
    return None


def next_parent(history: History, coder: Coder) -> tuple[int | None, bool]:
    """The parent, and whether it is to be repaired."""
    deposed = history.report(history.deposed)
    if deposed and deposed.verdict == "rejected":
        return history.deposed, True
    recent = list(history.attempts.values())[-_REPAIRS:]
    mending = len(recent) == _REPAIRS and all(attempt.repair for attempt in recent)
    last = history.report(recent[-1].id) if recent else None
    if last and last.verdict == "rejected" and not mending:
        return recent[-1].id, True
    sound = {
        candidate.id: report
        for candidate in history.candidates.values()
        if (report := history.report(candidate.id))
        and report.verdict != "rejected"
        and coder.refines(candidate, history)
    }
    if not history.here.device.is_gpu:
        return max(sound, default=None), False
    if history.leader in sound:
        return history.leader, False
    times = {
        id: geometric_mean(each.times.medians.values()) for id, each in sound.items() if each.times and not each.flag
    }
    return min(times, key=times.__getitem__, default=None), False
