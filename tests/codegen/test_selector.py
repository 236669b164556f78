"""The selector: what it refuses whatever a kind offers, the reasons that it gives, and the order that it keeps."""

import itertools
import re

import pytest

from codegen.emulate import DEVICE
from ir.references import make_task
from kforge.codegen import Move, Planner, Untraceable
from kforge.compiler.frontend.numpy.tracer import trace
from kforge.compiler.kernels.gemm.kernel import Gemm
from kforge.compiler.kernels.registry import KINDS
from kforge.compiler.schedule.program import Program
from kforge.compiler.schedule.region import Fusion, merged
from kforge.compiler.schedule.selector import Selector

SIZES = {"main": {"H": 2048}}


def task_of(outputs, reference):
    return make_task("x[H,H] u[H,H] v[H,H]", outputs, reference, "float16", SIZES)


def with_eager_kind(task, forwards=False):
    """The selector's verdicts on a kind that offers to fuse any two GEMMs, and the selector."""

    class AnyTwo(Gemm):
        ANY_SIZE = False

        @classmethod
        def match(cls, program, device):
            for parts in itertools.combinations(program.regions(cls.KIND), 2):
                forwarded = [(parts[1], each) for each in parts[0].members if forwards]
                yield Fusion(merged(parts, parts[0], "_".join(x.name for x in parts)), parts, forwarded)

    selector = Selector(Program(task, trace(task)), [*(kind for kind in KINDS if kind.ANY_SIZE), AnyTwo], DEVICE)
    verdicts = {each.kernel.name: None for each in selector.rankings(AnyTwo)}
    return verdicts | {"_".join(x.name for x in each.parts): each.reason for each in selector.refusals()}, selector


def test_a_kind_gets_only_the_fusions_that_its_kernel_keeps_in_order():
    task = task_of("y[H,H]", "a = x @ u\nb = a @ v\ny = b @ u")
    assert with_eager_kind(task)[0]["a_b"] == "`a` is read where another thread may not have written it yet"
    assert with_eager_kind(task, forwards=True)[0] == {"a_b": None, "b_y": None, "a_y": "`b` has to run between them"}


def test_no_fusion_overwrites_what_its_other_part_reads():
    verdicts, _ = with_eager_kind(task_of("y[H,H] x[H,H]", "y = x @ u\nx = u @ v"), forwards=True)
    assert verdicts == {"y_x": "`x` is updated in place while other threads may still read it"}


def test_nothing_is_forwarded_through_an_alias():
    task = make_task("x[2*H,H] u[H,H]", "y[H,H]", "a = x @ u\ny = a[H:] @ u", "float16", SIZES)
    assert with_eager_kind(task, forwards=True)[0]["a_y"].startswith("`a` is read where")


def test_a_fusion_waits_for_all_that_its_parts_need_and_takes_each_region_once():
    task = task_of("a[H,H] y[H,H] z[H,H]", "a = x @ u\nz = a @ a\nm = v - v.sum(1)[:, None]\ny = m @ u")
    _, selector = with_eager_kind(task)
    unfused = [each.first(SIZES["main"]) for each in selector.plain.values()]
    assert [step.name for step in unfused] == ["a", "m", "y", "z"]
    assert [step.name for step in selector.with_first_fusions(unfused, "main")] == ["m", "a_y", "z"]


def test_a_node_that_no_kind_takes_is_named():
    task = task_of("y[H,H]", "a = x @ u\ny = a + 1")
    with pytest.raises(Untraceable, match="`a`, for which it has no kind of kernel"):
        Selector(Program(task, trace(task)), [kind for kind in KINDS if not issubclass(kind, Gemm)], DEVICE)


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        ("a = x @ u\ny = a / a.sum(1)[:, None]", "an epilogue holds a tile of the result, and not whole rows"),
        ("a = x @ u\ny = a + a.T", "`a` is read where another thread may not have written it yet"),
        ("a = np.tanh(x @ u)\ny = a @ v", "what they would keep on chip does not fit"),
        ("a = x @ u\ny = a + x @ v.T", "what they would keep on chip does not fit"),
    ],
)
def test_a_kernel_file_says_why_neighbours_are_not_fused(reference, reason):
    planner = Planner(task_of("y[H,H]", reference), DEVICE)
    assert re.findall(r"// (.*) are not fused: (.*)\.", planner.render(planner.first())) == [("a and y", reason)]


def test_no_reason_is_given_where_a_move_would_fuse_them():
    task = make_task("x[B,H] u[H,H]", "y[B,H]", "y = np.tanh(x @ u) @ u", "float16", {"main": {"B": 65536, "H": 64}})
    planner = Planner(task, DEVICE)
    assert planner.apply(planner.first(), Move.FUSE_PRODUCTS)
    assert "not fused" not in planner.render(planner.first())
