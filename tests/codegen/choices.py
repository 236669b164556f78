"""Holds many schedules of one task to the checker's bound, from one file: on the GPU, or else on the emulator."""

import os
import random
from unittest import mock

from codegen.emulate import _run
from kforge.codegen import Schedule
from kforge.codegen.tuning import Trial
from kforge_toolchain.backends.cpu.emulator import Emulator, build_emulated
from kforge_toolchain.check.case import Case, Setting
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.jobs import CHOICE
from kforge_toolchain.outcomes import Swept
from kforge_toolchain.pools.local import LocalPool
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature
from kforge_toolchain.task.draw import Data
from support import ROOT


def options(planner, step, sizes):
    """Every step that its kernel could be."""
    ranking = planner.selector[step]
    return list(map(ranking.step, ranking.kernel.configs(sizes)))


def sort_of(step):
    return step.config.engine, getattr(step.config, "epilogue", None)


def with_config(step, **changes):
    return step.model_copy(update={"config": type(step.config)(**step.config.model_dump() | changes)})


def trial_of(planner, schedules):
    return Trial(next(iter(planner.task.shapes)), tuple(schedules))


def sample(planner, sorts, kernels, divisions=3):
    """The first shape's schedule with its last step replaced, by some kernels of each of the `sorts`."""
    shape, sizes = next(iter(planner.task.shapes.items()))
    *before, last = planner.first().shapes[shape].steps
    rng, by_kernel, chosen = random.Random(planner.task.reference), {}, []
    for step in options(planner, last, sizes):
        by_kernel.setdefault(step.code, []).append(step)
    for sort in sorts:
        found = [steps for steps in by_kernel.values() if sort_of(steps[0]) == sort]
        for steps in rng.sample(found, min(len(found), kernels)):
            chosen += rng.sample(steps, min(len(steps), divisions))
    return [Schedule(steps=(*before, step), chained=True) for step in chosen]


def source_of(planner, schedules):
    return Source.of(planner.render_trial(trial_of(planner, schedules)))


def assert_all_right(planner, schedules, device, folder, for_emulator=lambda source: source):
    """At each of the task's shapes."""
    task = planner.task
    assert schedules
    if device.is_gpu:
        with LocalPool(device, ROOT) as pool:
            source = source_of(planner, schedules)
            outcomes = [Evaluator(pool, task).sweep(source, shape, len(schedules)) for shape in task.shapes]
        assert [each for each in outcomes if not isinstance(each, Swept) or each.dropped] == [], outcomes
        return
    # An emulated library exports no variable, so the choice comes from the environment.
    _, text = planner.render_trial(trial_of(planner, schedules)).split("\n", 1)
    source = Source.of(f'#include <stdlib.h>\n#define {CHOICE} atoi(getenv("CHOICE"))\n{text}')
    built = build_emulated(for_emulator(source), Signature(task).header, device)
    assert built.unsupported == ()
    emulator = Emulator(built.library, device)
    for order, sizes in enumerate(task.shapes.values()):
        case = Case(Setting(task, folder, sizes), Data(seed=1))
        for number, schedule in enumerate(schedules):
            with mock.patch.dict(os.environ, CHOICE=str(number)):
                outputs = _run(task, emulator, sizes, case.inputs, (order + number) % 2)
            assert [each.name for each in task.outputs if case.judge(each, outputs[each.name])] == [], (sizes, schedule)
