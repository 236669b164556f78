"""What profiles, statistics and prompts say on other cards than Hopper, and of Hopper's own stall."""

import re
import subprocess

import pytest

from kforge.judge.findings import findings
from kforge.judge.hindrances import explained
from kforge.profiler.diagnosis import diagnose
from kforge.profiler.targets import targets
from kforge.roles.prompting import _PROMPTS
from kforge.runs.folder import read_history
from kforge.runs.text.metrics import NO_DRAM, sections
from kforge_toolchain.build.nvcc import find_nvcc, gencode
from kforge_toolchain.build.ptxas import read_statistics
from kforge_toolchain.device import emulated
from kforge_toolchain.outcomes import KernelProfile, Profile
from kforge_toolchain.profile import metrics_of, read_profile
from kforge_toolchain.source import Source
from support import ROOT

HISTORY = read_history(ROOT / "tests/formats/run-1-timed")
TASK, HERE = HISTORY.task, HISTORY.here


def read(device, values):
    """As ncu answers on a card that has only the metrics in `values`."""
    asked = list(metrics_of(device).values())
    rows = [["ID", "Kernel Name", *asked], ["0", "k", *(values.get(each, "n/a") for each in asked)]]
    output = "kforge: 1 kernels at R=1\n" + "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)
    return read_profile(output, ["main"]).shapes["main"][0].metrics


@pytest.mark.parametrize(("arch", "infix"), [("sm_120", "op_"), ("sm_100", ""), ("sm_89", "")])
def test_dram_traffic_is_read_under_each_cards_own_names(arch, infix):
    values = {f"dram__bytes_{infix}read.sum": 3e6, f"dram__bytes_{infix}write.sum": 1e6}
    assert read(emulated(arch), values) == {"dram_read_bytes": 3e6, "dram_written_bytes": 1e6}


def diagnosed(*metrics):
    """The stored baseline's kernels, one with tensor cores and one without, each with these metrics."""
    report = HISTORY.report(1)
    kernels = [next(x for x in report.built.kernels if bool(x.matrix) == wanted) for wanted in (True, False)]
    common = {"duration_ns": 5e4, "blocks": 999, "sm": 20, "occupancy": 80}
    launches = tuple(
        KernelProfile(symbol=x.symbol, metrics=common | own) for x, own in zip(kernels, metrics, strict=True)
    )
    return diagnose(report, Profile(shapes=dict.fromkeys(TASK.shapes, launches)), HERE.floors)


def said(diagnosis):
    lines = [cell for each in sections(diagnosis) for cell in (each.text, *(" ".join(row) for row in each.rows[1:]))]
    lines += [f"{each.bottleneck}: {each.evidence}" for each in findings(diagnosis, TASK, HERE.device)]
    lines += [line for each in targets(diagnosis, HERE.device) for line in each.evidence]
    return "\n".join([*lines, *explained(diagnosis, "wide", TASK, HERE.device)])


def test_without_dram_metrics_no_other_unit_is_called_the_roof_unless_it_plainly_is():
    diagnosis = diagnosed({"tensor": 85, "fma": 5}, {"tensor": 0, "fma": 4, "stall_long_scoreboard": 20})
    assert [each.roof for each in diagnosis.shapes["wide"].kernels] == ["tensor", None]
    assert NO_DRAM in said(diagnosis)
    assert not re.search(r"0\.0 MB|nan|FMA peak|wait for their loads|Too few loads", said(diagnosis))
    measured = diagnosed({"tensor": 85, "dram": 9}, {"fma": 4, "dram": 30, "dram_read_bytes": 2e6})
    assert NO_DRAM not in said(measured)
    assert "read 2.0 MB" in said(measured)


def test_a_wait_for_wgmma_is_asked_of_hopper_alone_and_named():
    values = {"smsp__average_warps_issue_stalled_gmma_per_issue_active.ratio": 6.5}
    assert [read(emulated(arch), values) for arch in ("90", "80", "100")] == [{"stall_gmma": 6.5}, {}, {}]
    assert "gmma 6.5" in said(diagnosed({"tensor": 85, "dram": 9, "stall_gmma": 6.5, "stall_wait": 1}, {"dram": 50}))


@pytest.mark.parametrize(
    ("code", "matrix"),
    [
        ("mma.sync.aligned; tcgen05.mma.cta_group::1.kind::f16 [d], a, b;", "tcgen05"),
        ("tcgen05.alloc; mma.sync.aligned.m16n8k16;", "mma"),
    ],
)
def test_statistics_tell_tcgen05_from_mma(code, matrix):
    built = read_statistics("ptxas info : Compiling entry function 'k' for 'sm_100a'", f".entry k(\n{{ {code} }}")
    assert built.kernels[0].matrix == matrix


@pytest.mark.parametrize(
    ("device", "named", "absent"),
    [
        (emulated("sm_90"), ["tma_load", "wgmma_fence", "`gmma`"], ["tcgen05"]),
        (emulated("sm_100"), ["tma_load", "takes `tcgen05.mma`"], ["wgmma_fence", "WgmmaGemm", "`gmma`"]),
        (emulated("sm_120"), ["tma_load", "neither `wgmma` nor `tcgen05`"], ["wgmma_fence", "WgmmaGemm"]),
        (emulated("sm_90").standing_for("sm_80"), ["ldmatrix"], ["TMA", "wgmma", "tma_"]),
    ],
    ids=lambda each: getattr(each, "arch", ""),
)
def test_prompts_offer_what_the_card_has(device, named, absent):
    facts = {"device": device, "task": TASK, "products": True}
    text = "".join(_PROMPTS.get_template(f"{name}.md.jinja").render(facts) for name in ("craft", "library"))
    assert [word for word in named if word not in text] + [word for word in absent if word in text] == []


TMA = """#include "kforge/arch/sm90.cuh"
using namespace kforge;
__global__ void copy(const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to) {
  __shared__ __align__(1024) Box tile;
  __shared__ Mbarrier full;
  setmaxnreg_dec<40>();
  if (elect_one()) {
    full.init(1), fence_mbarrier_init(), cluster_arrive(), cluster_wait(), full.arrive_expect_tx(sizeof tile);
    tma_load(&tile, from, 0, 0, full, 3), full.wait(0), fence_proxy_async();
    tma_store(&tile, to, 0, 0), tma_store_commit(), tma_store_wait<0>(), full.arrive_remote(cluster_rank());
  }
}
"""


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_the_tma_wrappers_that_blackwells_prompt_offers_compile_for_it(arch, tmp_path):
    main = Source.of(TMA).write(tmp_path)
    command = [
        find_nvcc(arch).path,
        "-std=c++17",
        gencode(arch),
        "-cubin",
        "-o",
        tmp_path / "out",
        "-I",
        tmp_path,
        main,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
