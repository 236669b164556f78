"""Holds a run to its rounds, dollars and minutes."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Protocol

from kforge.runs.events import StopReason
from kforge.runs.history import History
from kforge.runs.types import Call, Role
from kforge_toolchain.evaluator import Pool
from kforge_toolchain.jobs import Build, Job, Result, Sweep
from kforge_toolchain.outcomes import Failure
from kforge_toolchain.pools.shared import cards_of


class Budget:
    """`halted` says why work was first turned away. From then on all of it is.

    `waited` gives the seconds for which others have had the card so far. Those do not count.
    """

    def __init__(self, history: History, waited: Callable[[], float] = lambda: 0) -> None:
        self._history, self._waited, self._logged_wait = history, waited, waited()
        self.halted: StopReason | None = None
        self._claims: set[Call] = set()

    @property
    def seconds_left(self) -> float:
        history = self._history
        if not history.settings.minutes:
            return math.inf
        since_logged = max((datetime.now(UTC) - history.events[-1].at).total_seconds(), 0)
        return (history.settings.minutes.limit - history.minutes) * 60 - since_logged + self._unlogged_wait

    @property
    def _unlogged_wait(self) -> float:
        return self._waited() - self._logged_wait

    def take_wait(self) -> float:
        """The seconds of waiting that the log is now to hold. Less than one is left for later."""
        seconds = round(wait, 3) if (wait := self._unlogged_wait) >= 1 else 0
        self._logged_wait += seconds
        return seconds

    def allows(self, *roles: Role) -> bool:
        """Whether there is time left, and money for one call of each of `roles`."""
        if self.seconds_left <= 0:
            self.halt("minutes")
        if roles and (dollars := self._history.settings.dollars):
            left = dollars.limit - self._history.dollars
            if left <= 0 or left < sum(map(self._likely_cost, roles)) - 1e-9:
                self.halt("cost")
        return not self.halted

    def claim(self, call: Call) -> bool:
        """As `allows`, for this call and all others that are under way. It counts until its reply or `release`."""
        self._claims.add(call)
        return self.allows(*(each.role for each in list(self._claims) if str(each) not in self._history.replies))

    def release(self, call: Call) -> None:
        self._claims.discard(call)

    def width(self) -> int:
        """How many attempts of the next round there is money for."""
        settings, each = self._history.settings, self._likely_cost("judge") + self._likely_cost("coder")
        if not (settings.dollars and each):
            return settings.width
        return max(min(settings.width, int((settings.dollars.limit - self._history.dollars + 1e-9) / each)), 1)

    def halt(self, reason: StopReason) -> None:
        self.halted = self.halted or reason

    def _likely_cost(self, role: Role) -> float:
        """That of the dearest call in its last attempt, whose very last is often only a word to submit."""
        model = self._history.settings.models[role]
        calls = (
            (Call.named(r.call), r.cost_usd or 0) for r in list(self._history.replies.values()) if r.model == model
        )
        costs = [(call.attempt, cost) for call, cost in calls if call.role == role]
        return max((cost for attempt, cost in costs if attempt == costs[-1][0]), default=0)


class Clock(Protocol):
    def allows(self) -> bool: ...


class Deadline:
    """For work outside any run. As there, the time for which others have the card does not count."""

    def __init__(self, pool: Pool, minutes: float) -> None:
        self._pool, self._minutes = pool, minutes
        self._start = self._now()

    @property
    def minutes_spent(self) -> float:
        return max(self._now() - self._start, 0) / 60

    def allows(self) -> bool:
        return self.minutes_spent < self._minutes

    def _now(self) -> float:
        return time.monotonic() - getattr(self._pool, "waited_seconds", 0)


class TimedPool:
    """For the tuner's trials: once time is up, those that have not begun are left out.

    The tuner sends many at once, so they queue here, where they can still be turned away. A sweep goes to any card,
    and a benchmark only to the run's own.
    """

    def __init__(self, pool: Pool, budget: Clock) -> None:
        self.device, self._pool, self._budget = pool.device, pool, budget
        self._under_way, self._ended = Counter[type](), threading.Condition()

    def run(self, job: Job[Result]) -> Result | Failure:
        with self._ended:
            self._ended.wait_for(lambda: self._under_way[type(job)] < self._room(job))
            self._under_way[type(job)] += 1
        try:
            if not self._budget.allows():
                return Failure(kind="unchecked", stage=job.stage, reason="the run's time was up")
            return self._pool.run(job)
        finally:
            with self._ended:
                self._under_way[type(job)] -= 1
                self._ended.notify_all()

    def _room(self, job: Job[Result]) -> int:
        if isinstance(job, Build):
            return len(os.sched_getaffinity(0))
        return cards_of(self._pool) if isinstance(job, Sweep) else 1
