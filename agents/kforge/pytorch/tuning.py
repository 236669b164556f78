"""Takes one of Dynamo's graphs to the function that will run: profile, search, hold, try, and store the verdict."""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis

from kforge.pytorch import graphs, survey
from kforge.pytorch.hold import fault_of
from kforge.pytorch.inductor import Function, Lower
from kforge.pytorch.machine import Machine
from kforge.pytorch.operators import value_of
from kforge.pytorch.searches import NO_TIME, Searches, being_read, cause_of
from kforge.pytorch.session import Session
from kforge.pytorch.steps import Feed, is_small, stand_ins, untraced
from kforge.pytorch.survey import Region
from kforge.pytorch.trials import Trial, Trials, subsets
from kforge.runs.group.model import StepTimes, Tried
from kforge.runs.types import BUILTIN
from kforge.workflows.model.store import Store, Verdict, digest
from kforge_toolchain.errors import KforgeError
from kforge_toolchain.threads import side_by_side

_MOST_REGIONS = 8  # are profiled, each of which Inductor must compile
_PROFILING_SHARE = 1 / 3  # of the budget
_LEAST_GAIN, _LEAST_OWN_GAIN = 0.005, 0.05  # of the step's time, and of the region's
_WORTH_BUILDING = 1.25  # times PyTorch's time, by the search's own, which includes a launch and a cold cache
_BUILDS_AT_ONCE = 4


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
        self._faults = 0
        self.structure = digest([each.outline.key for each in self.regions])  # the same at any batch size
        for region, name in zip(self.regions, session.names_for([x.outline for x in self.regions]), strict=True):
            region.name = name
        self._look_up()

    @functools.cached_property
    def _feed(self) -> Feed:
        return Feed(*stand_ins(self._module, self._inputs))

    @functools.cached_property
    def _store(self) -> Store:
        return Store(self._machine.device)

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
                self._hold(used)
        if not (used := [each for each in used if not each.reason]):
            return self.swapped([])
        step, count = verdict.tried.step, len(used)
        measured = f", with which the step was {step.speedup.value:.2f}x" if step and count == len(verdict.used) else ""
        self._session.say(f"Using {count} stored region{'s' * (count != 1)}{measured}")
        return self.swapped(used)

    # ---- Afresh

    def settled(self, seconds: float, lower: Lower, with_host: bool) -> tuple[list[Region], Function | None]:
        """The regions to swap, and their graph as `lower` has compiled it for its trial, if it had one."""
        plain = lower(self.swapped([]), self._inputs) if self._machine.can_time else None
        with untraced(self._device):
            extra = self._session.extra_memory
            trials = Trials(self._machine, self._feed, plain, with_host, extra, self._is_part()) if plain else None
            self._step = trials.plain_step if trials else None
            chosen = self._searched(seconds, trials, is_run=bool(trials) or is_small(self._module))
            self._hold([each for each in chosen if self._is_promising(each)])
            if not trials:
                return [], None
            return self._tried([x for x in chosen if x.kernel and not x.reason], trials, lower) or ([], plain)

    def _searched(self, seconds: float, trials: Trials | None, is_run: bool) -> list[Region]:
        """The regions that were looked at. Each has a `reason`, or what was `found` for it."""
        searches = Searches(self._session, self._machine, self._session.place(self._device), seconds)
        chosen = self._shortlist(due := self._due() if seconds > 0 else [])
        if is_run and chosen:
            survey.record(self._module, self.regions, chosen, self._feed, self._device.type)
        unread = [each for each in chosen if each in due and not each.reason]
        with being_read(unread, self._machine.device if trials else None) as tasks:
            self._profile(chosen, searches.end - (1 - _PROFILING_SHARE) * seconds, due)
            if wanted := {x: tasks[x] for x in sorted(tasks, key=lambda x: -x.gain_us) if not x.reason}:
                if trials:
                    searches.keep_memory(wanted, trials.plain_memory)
                searches.run(wanted)
        self._session.seconds_left -= seconds - max(searches.end - time.monotonic(), 0)
        self._faults += searches.faults
        self._look_up()
        return chosen

    def _is_part(self) -> bool:
        """Whether it gives no loss, so that more of the step follows it."""
        results = (value_of(each) for each in self._module.graph.output_node().all_input_nodes)
        return not any(isinstance(each, torch.Tensor) and each.requires_grad and not each.ndim for each in results)

    def _shortlist(self, due: Sequence[Region]) -> list[Region]:
        """Those that have a winner or may get one, by estimate."""
        machine = self._machine
        for region in self.regions:
            region.gain_us = len(region.sites) * survey.spare_us(region.outline, machine)
            if region not in due and not (region.found and region.found.entry.package):
                region.reason = region.found.entry.reason if region.found else self._unsearched()
        # Inductor is seldom at the floor, so a region's own time counts for something too.
        order = sorted(
            self.regions, key=lambda x: -x.gain_us - 0.2 * len(x.sites) * survey.floor_us(x.outline, machine)
        )
        open_ = [each for each in order if not each.reason]
        for region in open_[_MOST_REGIONS:]:
            region.reason = None if region.found else f"{_MOST_REGIONS} others promise more"
        return [each for each in open_ if not each.reason]

    def _unsearched(self) -> str:
        return NO_TIME if self._session.minutes else "no winner is stored, and `minutes` is 0"

    def _profile(self, regions: Sequence[Region], end: float, due: Sequence[Region]) -> None:
        """Leaves those that have too little to gain."""
        for at, region in enumerate(each for each in regions if not each.reason):
            if not self._step:
                region.reason = None if region.gain_us or region.found else "it has nothing to fuse"
                continue
            if at and not region.found and time.monotonic() > end:
                region.reason = NO_TIME
                continue
            with self._costing_only(region):
                survey.profile(region, self._machine)
                own, floor = region.pytorch_us or 0, survey.floor_us(region.outline, self._machine)
                region.gain_us = len(region.sites) * (own - floor)
                self._session.say(f"  {region.name}: {len(region.sites)} x {own:.1f} µs in PyTorch; floor {floor:.1f}")
                if region in due and own - floor < _LEAST_OWN_GAIN * own:
                    region.reason = "PyTorch is near the floor"
                elif region in due and region.gain_us < _LEAST_GAIN * self._step.pytorch_us:
                    region.reason = f"it could save at most {region.gain_us / self._step.pytorch_us:.1%} of the step"

    def _is_promising(self, region: Region) -> bool:
        """Whether it has a winner that is worth a build."""
        if region.reason or not region.found:
            return False
        entry = region.found.entry
        if not entry.package:
            region.reason = entry.reason
        elif not self._machine.can_time and not (
            region.calls and entry.emulated and self._machine.can_run(region.outline)
        ):
            region.status = "untimed"
        elif entry.shapes == region.outline.shapes and (entry.time_us or 0) > _WORTH_BUILDING * (
            region.pytorch_us or 1e30
        ):
            region.status, region.kforge_us = "slower", entry.time_us
        else:
            return True
        return False

    def _hold(self, regions: Sequence[Region]) -> None:
        """Loads and builds each one's kernels, which must take its sizes and give PyTorch's results."""
        for region in (each for each in regions if not each.reason):
            with self._costing_only(region):
                assert region.found
                region.kernel = kernel = self._machine.kernel(region.found, region.outline)
                for site in region.sites:
                    operands = zip(site.inputs, region.outline.inputs, strict=True)
                    shapes = [[value_of(node).shape[axis] for axis in own.order] for node, own in operands]
                    region.reason = region.reason or kernel.refusal(shapes)

        def build(job: tuple[Region, Any]) -> None:
            with self._costing_only(job[0]):
                job[1].prepare(self._device)

        self._machine.release()
        loaded = [(region, region.kernel) for region in regions if region.kernel and not region.reason]
        side_by_side(build, [(region, each) for region, kernel in loaded for each in kernel.launchers], _BUILDS_AT_ONCE)
        for region, kernel in (each for each in loaded if not each[0].reason):
            with self._costing_only(region):
                if fault := next(filter(None, (fault_of(region.outline, kernel, each) for each in region.calls)), None):
                    self._leave(region, fault)
                elif not self._machine.can_time:
                    region.status = "untimed"

    def _tried(self, ready: Sequence[Region], trials: Trials, lower: Lower) -> tuple[list[Region], Function] | None:
        last = list[Trial]()
        for region in ready:
            with self._costing_only(region), self._alone(region) as (feed, functions):
                region.pytorch_us, region.kforge_us = map(
                    statistics.median, self._machine.times(feed, functions, False)
                )
                region.status = "slower"
        faster = [x for x in ready if not x.reason and (x.kforge_us or 0) < (x.pytorch_us or 0)]
        for chosen in subsets(faster, self._is_lean, lambda: bool(last and last[-1].is_too_large)):
            self._session.say(f"Trying the step with {', '.join(each.name for each in chosen)}")
            try:
                trial = trials.of(function := lower(self.swapped(chosen), self._inputs))
            except RestartAnalysis:
                raise
            except Exception as error:  # without a swap the graph compiles and runs
                trial = Trial(trials.plain_step, f"the graph fails with it: {cause_of(error)}")
                self._session.say(f"  {trial.refusal}")
            last.append(trial)
            for region in chosen:
                is_slower = trial.step is not trials.plain_step and not trial.is_too_large
                region.status = "used" if not trial.refusal else "slower" if is_slower else "left"
                region.reason = trial.refusal
            if not trial.refusal:
                self._step = trial.step
                return chosen, function
        return None

    def _is_lean(self, region: Region) -> bool:
        assert region.pytorch_memory
        with self._alone(region) as (feed, (_, kernel)):
            return self._machine.memory(feed, kernel).kept <= region.pytorch_memory.kept

    @contextlib.contextmanager
    def _alone(self, region: Region) -> Iterator[tuple[Feed, list[Function]]]:
        """Its inputs, and PyTorch's and kforge's functions of them."""
        assert region.peer and region.kernel
        with torch._C._DisableAutocast(), torch.set_grad_enabled(region.outline.trains):
            yield region.calls[0], [region.peer, region.kernel]

    def swapped(self, chosen: Sequence[Region]) -> Any:
        """A new copy. With no swaps it is of the graph as it came, so that it is torch.compile's."""
        if not chosen:
            return graphs.copied(self._given)
        copy, sites = survey.on_copy(self._module, self.regions, chosen)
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
        )
        is_whole = not self._faults and all(each.reason != self._unsearched() for each in self.regions)
        names, coder = tuple(each.identity for each in used), self._session.coder if minutes else BUILTIN
        verdict = Verdict(tried=tried, used=names, coder=coder, minutes=minutes, is_whole=is_whole)
        with self._storing():
            self._session.report(tried, is_new or any(each.run for each in self.regions))
        with self._storing():
            if not self._faults or any(each.status != "left" for each in self.regions):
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

    @contextlib.contextmanager
    def _costing_only(self, region: Region) -> Iterator[None]:
        try:
            yield
        except RestartAnalysis:
            raise
        except Exception as error:  # PyTorch can do the region, whatever has happened to kforge
            self._faults += 1
            self._leave(region, cause_of(error))

    def _leave(self, region: Region, reason: str) -> None:
        if not region.reason:
            region.reason, region.status = reason, "left"
            self._session.say(f"{region.name} is left to PyTorch: {reason}")
