"""Spends a graph's budget on its regions, in the order of the time that each could save."""

import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from kforge.pytorch.faults import cause_of, costing_only, leave
from kforge.pytorch.machine import Machine
from kforge.pytorch.reading import Read, read
from kforge.pytorch.session import Session
from kforge.pytorch.survey import NO_TIME, Region, scales
from kforge.runs import events as ev
from kforge.runs.group.folder import GroupWriter
from kforge.runs.group.model import Model
from kforge.workflows.model.memory import Claim, fix, within
from kforge.workflows.model.store import Entry, Store
from kforge.workflows.model.winners import Unfinished, refuse
from kforge.workflows.optimize.group import run_side_by_side
from kforge.workflows.optimize.step_memory import Memory
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, KforgeError
from kforge_toolchain.pools.choice import Where, open_fleet
from kforge_toolchain.pools.fleet import Fleet
from kforge_toolchain.threads import side_by_side

# With less than both, no search is begun: no limit stops one before its first kernel.
_LEAST_SECONDS, _LEAST_SHARE = 20, 0.25  # of the model's budget


@contextlib.contextmanager
def being_read(regions: Sequence[Region], device: Device | None) -> Iterator[dict[Region, Future[Read]]]:
    """Each one's task. They are read while the caller profiles, in case they are wanted."""
    readers = ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1))
    with tempfile.TemporaryDirectory(prefix="kforge-", ignore_cleanup_errors=True) as scratch:
        try:
            yield {
                x: readers.submit(read, x.outline, scales(x), Path(scratch, str(at)), device)
                for at, x in enumerate(regions)
            }
        finally:
            readers.shutdown(wait=False, cancel_futures=True)


class Searches:
    """`end` is when the budget of `seconds` is spent."""

    def __init__(self, session: Session, machine: Machine, where: Where, seconds: float) -> None:
        self._session, self._machine, self._where = session, machine, where
        self._least, self.end = min(_LEAST_SECONDS, _LEAST_SHARE * 60 * session.minutes), time.monotonic() + seconds

    def has_time(self) -> bool:
        return self._spare() > 0

    def _spare(self) -> float:
        """Seconds for which a search can still be begun."""
        return max(self.end - self._least - time.monotonic(), 0)

    def keep_memory(self, tasks: dict[Region, Future[Read]], step: Memory) -> None:
        """Fixes what regions save, where their fastest choices would raise the `step`'s memory."""
        wait(tasks.values(), _LEAST_SHARE * max(self.end - time.monotonic(), 0))
        read = {x: task.result() for x, task in tasks.items() if task.done() and not task.exception()}
        claims = {
            x.name: Claim(x.pytorch_memory, own.savings) for x, own in read.items() if own.savings and x.pytorch_memory
        }
        calls = sorted((site.place, x.name) for x in read if x.name in claims for site in x.sites)
        fixed = within([name for _, name in calls], claims, step, self._session.extra_memory)
        for region in (each for each in read if each.name in fixed):
            self._session.say(f"  {region.name}: what it saves is fixed, to keep the step's peak memory")
            fix(read[region].task, fixed[region.name])

    def run(self, tasks: dict[Region, Future[Read]]) -> None:
        """Gives each region what was `found` for it, or a `reason`."""
        self._machine.release()
        try:
            with open_fleet(self._where) as fleet, self._session.begun(self._machine).opened() as writer:
                writer.log(ev.Ended(status="running"))
                writer.note(*fleet.notes)
                passes = 2 if any(each.outline.trains for each in tasks) else 1
                is_free = run_side_by_side(self._session.coder, fleet.device)
                order = list(tasks)

                def search(region: Region) -> None:
                    share = region.gain_us / (sum(each.gain_us for each in order[order.index(region) :]) or 1)
                    self._search(region, tasks[region], writer, fleet, share or 1, is_free)

                if is_free and (at_once := fleet.concurrency // passes) > 1:
                    side_by_side(search, order, at_once)
                else:
                    for region in order:
                        search(region)
        except (KforgeError, OSError) as error:
            for region in (each for each in tasks if not (each.found or each.reason)):
                region.has_failed = True
                leave(region, cause_of(error), self._session.say)

    def _search(
        self, region: Region, task: Future[Read], writer: GroupWriter, fleet: Fleet, share: float, is_free: bool
    ) -> None:
        """A search that `is_free` ends by itself, and may take all the time. One that is paid gets its `share`."""
        session, outline = self._session, region.outline
        assert session.run and isinstance(writer.group, Model)
        if not (self.has_time() and wait([task], self._spare()).done):
            region.reason = None if region.found else NO_TIME
            return
        with costing_only(region, session.say):
            try:
                path = task.result().task
            except InputError as error:
                entry = Entry(shapes=outline.shapes, coder=session.coder, reason=str(error))
                region.found = refuse(Store(fleet.device), outline.key, entry)
                return
            left = max(self.end - time.monotonic(), self._least)
            if (cost := session.options.max_cost) and not is_free:
                cost = share * max(cost - (writer.result.cost_usd or 0), 0)
            seconds = left if is_free else max(share * left, self._least)
            options = dataclasses.replace(session.options, max_minutes=seconds / 60, max_cost=cost)
            session.say(f"Searching {region.name}, for up to {seconds:.0f} s")
            try:
                region.found = session.run.search(
                    writer, region.name, outline.key, outline.shapes, path, options, fleet
                )
            except Unfinished as error:
                if not error.had_no_time:
                    raise
                region.reason = NO_TIME
        region.run = next((each.run for each in writer.group.searches[::-1] if each.region == region.name), None)
