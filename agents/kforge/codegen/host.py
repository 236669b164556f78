"""Renders a plan as one kernel file: the kernels, a function that enqueues each schedule, and the choice by shape."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kforge.codegen import enqueue, guards
from kforge.codegen.enqueue import Launch, launches_of
from kforge.compiler.ir import picks
from kforge.compiler.kernels import expressions
from kforge.compiler.kernels.templating import ENVIRONMENT
from kforge.compiler.schedule import refusals
from kforge.compiler.schedule.kernel import AnyKernel
from kforge.compiler.schedule.names import Names
from kforge.compiler.schedule.plan import Config, Plan, Schedule
from kforge.compiler.schedule.selector import Selector
from kforge_toolchain.jobs import CHOICE
from kforge_toolchain.task import Signature

_WIDTH = 120
_TEMPLATE = ENVIRONMENT.from_string(Path(__file__).with_name("file.cu.jinja").read_text())


class _Branch(NamedTuple):
    name: str
    comments: list[str]
    guard: str
    lines: list[str]


def render(selector: Selector, plan: Plan) -> str:
    task, names, branches = selector.program.task, Names(["other"]), []
    for shape in filter(plan.shapes.__contains__, guards.in_order(task)):
        # With dynamic sizes, a shape that had no branch would be taken by a larger one's
        if (schedule := plan.shapes[shape]) != plan.other or task.dynamic:
            sizes = ", ".join(f"{name} = {value}" for name, value in task.shapes[shape].items())
            apart = refusals.reasons(selector, schedule.steps, shape).items()
            comments = [f"Chosen for {sizes}", *(f"{a} and {b} are not fused: {reason}" for (a, b), reason in apart)]
            conditions = [
                x for kernel, config in launches_of(selector, schedule.steps) for x in kernel.conditions(config)
            ]
            guard = guards.guard(task, shape, conditions)
            branches.append(
                _Branch(names.claim(shape), comments, guard, enqueue.lines(selector, schedule, task.shapes[shape]))
            )
    other = enqueue.lines(selector, plan.other, next(iter(task.shapes.values())))
    return _file(selector, [*plan.shapes.values(), plan.other], branches, other)


def render_choices(selector: Selector, shape: str, schedules: Sequence[Schedule], alone: str | None = None) -> str:
    """A file for the tuner, which runs whichever of one shape's schedules it is told to.

    As many choices again run only each one's step `alone`, on what the first schedule has left in the workspace. So
    then nothing in it is reused.
    """
    sizes = None if alone else selector.program.task.shapes[shape]
    *choices, last = (enqueue.lines(selector, schedule, sizes) for schedule in schedules)
    branches = [_Branch(f"choice_{n}", ["On trial"], f"{CHOICE} == {n}", lines) for n, lines in enumerate(choices)]
    for number, schedule in enumerate(schedules if alone else (), len(schedules)):
        lines = list(dict.fromkeys(enqueue.takes(selector, schedules[0]) + enqueue.takes(selector, schedule)))
        lines += enqueue.calls(selector, next(step for step in schedule.steps if step.name == alone))
        branches.append(_Branch(f"alone_{number}", ["One step of a choice"], f"{CHOICE} == {number}", lines))
    return f'extern "C" {{ int {CHOICE}; }}\n' + _file(selector, schedules, branches, last)


def _file(selector: Selector, schedules: Sequence[Schedule], branches: list[_Branch], other: list[str]) -> str:
    """`other` runs where no branch does."""
    program, task = selector.program, selector.program.task
    launches = launches_of(selector, [step for schedule in schedules for step in schedule.steps])
    signature = Signature(task)
    arguments = [*task.dimensions, *(tensor.name for tensor in task.tensors), *task.scalars]
    too_long = [f"{expressions.size(x)} > {picks.LONGEST}" for x in picks.lengths(program.graph.nodes) if x.terms]
    headers = {header for kernel, config in launches for header in kernel.headers(config)}
    text = _TEMPLATE.render(
        task=task,
        idea=textwrap.wrap(_idea(selector, schedules, launches), _WIDTH - 3),
        reference=[line.rstrip("\\ \t") for line in task.reference.strip().splitlines()],
        headers=sorted(headers.union(["reduction/refusal.cuh"] * bool(too_long))),
        refusals=dict.fromkeys(too_long, picks.TOO_LONG),
        intermediates=[program.buffers[each] for each in program.intermediates],
        aliases=[program.buffers[each] for each in program.aliases],
        chunk=program.chunk,
        sections=_sections(selector, launches),
        branches=branches,
        other=other,
        launch=_wrap(signature.launch),
        workspace_bytes=_wrap(signature.workspace_bytes),
        call=_wrap(f"  ::enqueue({{{', '.join(arguments)}}}, {{workspace, stream}});"),
    )
    return text.strip() + "\n"


def _idea(selector: Selector, schedules: Sequence[Schedule], launches: Sequence[Launch]) -> str:
    """That of the first plain kind, and that of each fusion."""
    used = [kind for kind in selector.kinds if any(type(kernel) is kind for kernel, _ in launches)]
    telling = [kind for kind in used if kind.ANY_SIZE][:1] + [kind for kind in used if not kind.ANY_SIZE]
    ideas = [kind.idea([config for kernel, config in launches if isinstance(kernel, kind)]) for kind in telling]
    ideas += ["independent steps overlap"] * any(schedule.overlap for schedule in schedules)
    return f"The idea: {'; '.join(ideas)}."


def _sections(selector: Selector, launches: Sequence[Launch]) -> list[tuple[str, str]]:
    """Each comes after those whose epilogues it runs. Of the kernels of one name, the widest fusion emits for all."""
    kernels: dict[str, AnyKernel] = {}
    configs: dict[str, list[Config]] = {}
    for kernel, config in launches:
        kernels[kernel.name] = max(kernels.get(kernel.name, kernel), kernel, key=lambda each: len(each.fusion.parts))
        configs.setdefault(kernel.name, []).append(config)
    used = {type(kernel) for kernel in kernels.values() if not kernel.ANY_SIZE}
    fused = [each.kernel.name for kind in selector.kinds if kind in used for each in selector.rankings(kind)]
    finished = {region.name for kernel in kernels.values() for region in kernel.finishes}
    order: dict[str, None] = {}
    for name in (*selector.plain, *fused):
        if name in kernels or name in finished:
            order |= dict.fromkeys([*(x.name for x in (kernels[name].finishes if name in kernels else ())), name])
    return [
        (
            f"// ---- {name} ".ljust(_WIDTH, "-"),
            kernels[name].emit(configs[name]) if name in kernels else selector.plain[name].kernel.epilogue(),
        )
        for name in order
    ]


def _wrap(prototype: str) -> str:
    """Breaks a long line after commas."""
    parameters = prototype.replace(" ", "\0").replace(",\0", ", ")
    indent = " " * (prototype.index("(") + 1)
    lines = textwrap.wrap(parameters, _WIDTH - 2, subsequent_indent=indent, break_long_words=False)
    return "\n".join(lines).replace("\0", " ")
