"""Spends a graph's budget on its regions, in the order of the time that each could save."""

import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from kforge.pytorch.machine import Machine
from kforge.pytorch.reading import Read, read
from kforge.pytorch.session import Session
from kforge.pytorch.survey import Region, scales
from kforge.runs import events as ev
from kforge.runs.group.folder import GroupWriter
from kforge.runs.group.model import Model
from kforge.workflows.model.memory import Claim, Memory, fix, within
from kforge.workflows.model.store import Entry, Store
from kforge.workflows.model.winners import Unfinished, refuse
from kforge.workflows.optimize.group import run_side_by_side
from kforge_toolchain.device import Device
from kforge_toolchain.errors import InputError, KforgeError
from kforge_toolchain.pools.choice import Where, open_fleet
from kforge_toolchain.pools.fleet import Fleet
from kforge_toolchain.threads import side_by_side

NO_TIME = "the budget of minutes was spent"
_LEAST_SECONDS, _LEAST_SHARE = (
    20,
    0.25,
)  # of the budget. With less than both, a search would end before its first kernel.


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
    """`end` is when the budget of `seconds` is spent. `faults` counts searches that a later start may finish."""

    def __init__(self, session: Session, machine: Machine, where: Where, seconds: float) -> None:
        self._session, self._machine, self._where = session, machine, where
        self._least, self.end = min(_LEAST_SECONDS, _LEAST_SHARE * seconds), time.monotonic() + seconds
        self.faults = 0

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
                at_once = (
                    max(fleet.concurrency // passes, 1) if run_side_by_side(self._session.coder, fleet.device) else 0
                )
                order = list(tasks)

                def search(region: Region) -> None:
                    share = region.gain_us / (sum(each.gain_us for each in order[order.index(region) :]) or 1)
                    self._search(region, tasks[region], writer, fleet, share or 1, bool(at_once))

                if at_once > 1:
                    side_by_side(search, order, at_once)
                else:
                    for region in order:
                        search(region)
        except (KforgeError, OSError) as error:
            for region in (each for each in tasks if not (each.found or each.reason)):
                self._failed(region, error)

    def _search(
        self, region: Region, task: Future[Read], writer: GroupWriter, fleet: Fleet, share: float, is_free: bool
    ) -> None:
        """A search that `is_free` ends by itself, and may take all the time. One that is paid gets its `share`."""
        session, outline = self._session, region.outline
        assert session.run and isinstance(writer.group, Model)
        try:
            if self.end - time.monotonic() < self._least:
                region.reason = None if region.found else NO_TIME
                return
            try:
                path = task.result().task
            except InputError as error:
                entry = Entry(shapes=outline.shapes, coder=session.coder, reason=str(error))
                region.found = refuse(Store(fleet.device), outline.key, entry)
                return
            left = max(self.end - time.monotonic(), self._least)
            seconds = left if is_free else max(share * left, self._least)
            if (cost := session.options.max_cost) and not is_free:
                cost = share * max(cost - (writer.result.cost_usd or 0), 0)
            options = dataclasses.replace(session.options, max_minutes=seconds / 60, max_cost=cost)
            session.say(f"Searching {region.name}, with {self.end - time.monotonic():.0f} s left")
            region.found = session.run.search(writer, region.name, outline.key, outline.shapes, path, options, fleet)
        except Unfinished as error:
            if error.had_no_time:
                region.reason = NO_TIME
            else:
                self._failed(region, error)
        except Exception as error:  # whatever it is, it costs only this region's gain
            self._failed(region, error)
        finally:
            region.run = next((each.run for each in writer.group.searches[::-1] if each.region == region.name), None)

    def _failed(self, region: Region, error: Exception) -> None:
        self.faults += 1
        region.reason = cause_of(error)
        self._session.say(f"{region.name} is left to PyTorch: {region.reason}")


def cause_of(error: BaseException) -> str:
    """In one line."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:300]
    return text if isinstance(error, KforgeError) else f"{type(error).__name__}: {text}"
