"""Takes one of Dynamo's graphs to the function that will run: profile, search, hold, try, and store the verdict."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kforge.pytorch import graphs, ranking, survey, winners
from kforge.pytorch.faults import cause_of
from kforge.pytorch.inductor import Lower
from kforge.pytorch.machine import Machine
from kforge.pytorch.operators import value_of
from kforge.pytorch.searches import Searches, being_read
from kforge.pytorch.session import Session
from kforge.pytorch.steps import Feed, is_small, stand_ins, untraced
from kforge.pytorch.survey import NO_TIME, Region
from kforge.pytorch.trials import Trials
from kforge.runs.group.model import StepTimes, Tried
from kforge.runs.types import BUILTIN
from kforge.workflows.model.store import Store, Verdict, digest
from kforge_toolchain.errors import KforgeError

_PROFILING_SHARE = 1 / 3  # of the budget


class Tuning:
    """`setting` is whatever beside the graph decides what is fastest."""

    def __init__(
        self, session: Session, machine: Machine, device: Any, module: Any, inputs: Sequence[Any], setting: Any
    ) -> None:
        self._session, self._machine, self._device, self._inputs = session, machine, device, inputs
        self._given, self._module, self._began = module, graphs.tidied(module), time.monotonic()
        self.regions = survey.regions_in(self._module)
        self._setting = graphs.digest_of(self._module), torch.__version__, setting, session.extra_memory
        self._step: StepTimes | None = None
        self.structure = digest([each.outline.key for each in self.regions])  # the same at any batch size
        for region, name in zip(self.regions, session.names_for([x.outline for x in self.regions]), strict=True):
            region.name = name
        self._look_up()

    @functools.cached_property
    def _feed(self) -> Feed:
        return Feed(*stand_ins(self._module, self._inputs))

    @functools.cached_property
    def _store(self) -> Store:
        return Store(self._machine.device, borrows=not self._session.minutes)

    def _look_up(self) -> None:
        for region in self.regions:
            region.found = next(iter(self._store.entries(region.outline.key, region.outline.shapes)), region.found)

    def _key(self) -> str:
        """A new winner makes it another, and so is tried at the next start."""
        self._look_up()
        return digest(self._setting, [x.found and x.found.entry.package and x.found.folder.name for x in self.regions])

    def verdict(self) -> Verdict | None:
        return self._store.verdict(self._key())

    def _due(self) -> list[Region]:
        """Those that this Coder has not searched at such sizes. Ahead of time, a search that failed is made again."""

        def is_due(region: Region) -> bool:
            shapes = region.outline.shapes
            entries = (x.entry for x in self._store.entries(region.outline.key, shapes) if x.entry.is_near(shapes))
            coders = {each.coder for each in entries if each.package or not self._session.ahead}
            return not coders or self._session.coder not in (BUILTIN, *coders)

        return list(filter(is_due, self.regions))

    # ---- From the store

    def recalled(self, verdict: Verdict) -> Any:
        """The graph with the verdict's swaps, as far as they hold on today's tensors."""
        used = [each for each in self.regions if each.identity in verdict.used]
        if used:
            with untraced(self._device):
                survey.record(self._module, self.regions, used, self._feed, self._device.type)
                used = winners.ready(used, self._machine, self._device, self._session.say)
        if not used:
            return self.swapped([])
        step, count = verdict.tried.step, len(used)
        measured = f", with which the step was {step.speedup.value:.2f}x" if step and count == len(verdict.used) else ""
        self._session.say(f"Using {count} stored region{'s' * (count != 1)}{measured}")
        return self.swapped(used)

    # ---- Afresh

    def settled(self, seconds: float, lower: Lower, with_host: bool) -> list[Region]:
        """The regions to swap. `lower` compiles the trials."""
        machine, say, extra = self._machine, self._session.say, self._session.extra_memory
        plain = lower(self.swapped([]), self._inputs) if machine.can_time else None
        with untraced(self._device):
            trials = Trials(machine, self._feed, plain, with_host, extra, self._is_part()) if plain else None
            chosen = self._searched(seconds, trials, is_run=bool(trials) or is_small(self._module))
            ready = winners.ready(winners.worth_building(chosen, machine), machine, self._device, say)
            if not trials:
                return []
            used, self._step = trials.best(ready, lambda some: lower(self.swapped(some), self._inputs), say)
            return used

    def _searched(self, seconds: float, trials: Trials | None, is_run: bool) -> list[Region]:
        """The regions that were looked at. Each has a `reason`, or what was `found` for it."""
        searches = Searches(self._session, self._machine, self._session.place(self._device), seconds)
        due = self._due() if seconds > 0 and searches.has_time() else []
        for region in (each for each in self.regions if each not in due):
            region.reason = region.found.entry.reason if region.found else self._unsearched()
        chosen = ranking.shortlist([each for each in self.regions if not each.reason], self._machine)
        if is_run and chosen:
            survey.record(self._module, self.regions, chosen, self._feed, self._device.type)
        unread = [each for each in chosen if each in due and not each.reason]
        with being_read(unread, self._machine.device if trials else None) as tasks:
            step_us = trials.plain_step.pytorch_us if trials else None
            end = searches.end - (1 - _PROFILING_SHARE) * seconds
            ranking.profile(chosen, due, self._machine, step_us, end, self._session.say)
            if wanted := {x: tasks[x] for x in sorted(tasks, key=lambda x: -x.gain_us) if not x.reason}:
                if trials:
                    searches.keep_memory(wanted, trials.plain_memory)
                searches.run(wanted)
        self._session.seconds_left -= seconds and seconds + time.monotonic() - searches.end  # with any overrun
        self._look_up()
        return chosen

    def _is_part(self) -> bool:
        """Whether it gives no loss, so that more of the step follows it."""
        results = (value_of(each) for each in self._module.graph.output_node().all_input_nodes)
        return not any(isinstance(each, torch.Tensor) and each.requires_grad and not each.ndim for each in results)

    def _unsearched(self) -> str:
        return NO_TIME if self._session.minutes else "no winner is stored, and `minutes` is 0"

    def swapped(self, chosen: Sequence[Region]) -> Any:
        """A new copy. With no swaps it is of the graph as it came, so that it is torch.compile's."""
        if not chosen:
            return graphs.copied(self._given)
        copy, sites = survey.on_copy(self._module, self.regions, chosen)
        with untraced(self._device):  # a swap calls its op on tensors without data, and the op saves them
            for region, own in sites.items():
                assert region.kernel
                for site in own:
                    graphs.swap(site, region.outline, region.kernel)
        return graphs.finished(copy)

    def conclude(self, used: Sequence[Region], minutes: float, is_new: bool) -> None:
        """Shows and stores the outcome. After nothing but faults, the next start tries again."""
        device, step = self._machine.device, self._step
        tried = Tried(
            device=device.name,
            arch=device.arch,
            minutes=(time.monotonic() - self._began) / 60,
            regions=tuple(each.result(step.pytorch_us if step else None) for each in self.regions),
            step=step,
            region_keys=tuple(each.outline.key for each in self.regions),
        )
        has_failed = any(each.has_failed for each in self.regions)
        is_whole = not has_failed and all(each.reason != self._unsearched() for each in self.regions)
        names, coder = tuple(each.identity for each in used), self._session.coder if minutes else BUILTIN
        verdict = Verdict(tried=tried, used=names, coder=coder, minutes=minutes, is_whole=is_whole)
        with self._storing():
            self._session.report(tried, is_new or any(each.run for each in self.regions))
        with self._storing():
            if not has_failed or any(each.status != "left" for each in self.regions):
                self._store.settle(self._key(), verdict)

    def close(self) -> None:
        """Frees the tensors now: the copies of the graph that refer to them wait for the collector."""
        if any(each.calls for each in self.regions) or "_feed" in vars(self):
            vars(self).pop("_feed", None)
            for region in self.regions:
                region.calls, region.peer = [], None
            self._machine.release()

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except (KforgeError, OSError) as error:
            self._session.say(f"The outcome is not stored: {cause_of(error)}")
