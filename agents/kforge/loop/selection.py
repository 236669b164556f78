"""When the search stops, and which kernel the built-in agents work on next."""

from kforge.loop.builtin_coder import refinable
from kforge.loop.directions import REPAIRS
from kforge.record.events import StopReason
from kforge.record.history import History
from kforge.record.types import PATIENCE, Direction
from kforge_toolchain.timing import geometric_mean

BUILTIN_ROUNDS = 12
_NEAR_FLOOR = 1.05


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
    last = history.attempts.get(history.next_id - 1)
    if history.rounds > history.gain_round and last and last.gave_up and not last.opening:
        return "exhausted"
    if here.device.is_gpu and history.rounds - history.gain_round >= settings.patience:
        return "plateau"
    return None


def opening_goes_on(history: History) -> bool:
    """In a model's run the built-in agents go first, as far as they would alone, within half of the minutes."""
    own = [each for each in history.attempts.values() if each.plans and each.place == len(history.places)]
    minutes = history.settings.minutes
    if history.settings.no_builtin or (minutes and history.minutes > minutes.spent + minutes.amount / 2):
        return False
    if not own or not history.here.device.is_gpu:  # without times, one plan is as good as another
        return not own
    stale = len(own) >= PATIENCE and not any(each.id in history.here.leaders for each in own[-PATIENCE:])
    return len(own) < BUILTIN_ROUNDS and not own[-1].gave_up and not stale


def builtin_direction(history: History) -> Direction:
    deposed = history.report(history.deposed)
    if deposed and deposed.verdict == "rejected":
        return Direction(parent=history.deposed, repair=True)
    recent = [attempt for attempt in history.attempts.values() if attempt.plans][-REPAIRS:]
    mending = len(recent) == REPAIRS and all(attempt.repair for attempt in recent)
    last = history.report(recent[-1].id) if recent else None
    if last and last.verdict == "rejected" and not mending:
        return Direction(parent=recent[-1].id, repair=True)
    sound = {
        candidate.id: report
        for candidate in refinable(history)
        if (report := history.report(candidate.id)) and report.is_workable
    }
    if not history.here.device.is_gpu:
        return Direction(parent=max(sound, default=None))
    if history.leader in sound:
        return Direction(parent=history.leader)
    times = {
        id: geometric_mean(each.times.medians.values()) for id, each in sound.items() if each.times and not each.flag
    }
    return Direction(parent=min(times, key=times.__getitem__, default=None))
