"""Reading ncu, compute-sanitizer and NVML, each played here by a stand-in."""

import contextlib
import json
import types

import pynvml
import pytest

from kforge_toolchain.backends.gpu.nvml import Monitor
from kforge_toolchain.check.sanitize import read_findings, sanitize
from kforge_toolchain.device import emulated
from kforge_toolchain.jobs import Inspect, Sanitize
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.process import Finished
from kforge_toolchain.profile import inspect, read_profile
from kforge_toolchain.source import Source
from kforge_toolchain.stalls import read_hot_loops, read_stalls
from kforge_toolchain.task import load_task
from support import ROOT, pointwise, write_task

NCU = """==WARNING== Note: Running with unmodified GPU clocks.
==PROF== Connected to process 736 (/usr/bin/python3)
kforge: 2 kernels at R=8, C=8
"a line that a kernel printed"
kforge: 1 kernels at R=9, C=9
kforge: done
==PROF== Disconnected from process 736
"ID","Kernel Name","Grid Size","gpu__time_duration.sum","dram__bytes_read.sum",\
"lts__t_sectors_lookup_hit.sum","lts__t_sectors_lookup_miss.sum"
"","","","us","Mbyte","sector","sector"
"0","_Z4gemmILi64EEvPf","(8, 1, 1)","3,692.74","92.33","n/a","n/a"
"1","_Z4gemmILi128EEvPf","(8, 1, 1)","12.5","1,000.5","401","599"
"2","_Z4gemmILi64EEvPf","(8, 1, 1)","7","0","0","12"
"""


def test_ncu_values_come_in_base_units_for_the_right_kernel_and_shape():
    shapes = read_profile(NCU, ["one", "two"]).shapes
    assert [launch.symbol for launch in shapes["one"]] == ["_Z4gemmILi64EEvPf", "_Z4gemmILi128EEvPf"]
    assert shapes["one"][0].metrics == {
        "duration_ns": pytest.approx(3692740),
        "dram_read_bytes": pytest.approx(92.33e6),
    }
    assert shapes["one"][1].metrics["dram_read_bytes"] == pytest.approx(1000.5e6)
    assert shapes["one"][1].metrics["l2_hits"] == pytest.approx(40.1)
    assert shapes["two"][0].metrics == {"duration_ns": 7000, "dram_read_bytes": 0, "l2_hits": 0}


def inspect_with(script, tmp_path, monkeypatch):
    (tmp_path / "ncu").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    task = load_task(write_task(tmp_path, "y = 2 * x")).task
    return inspect(emulated(), tmp_path, Inspect(task=task, source=Source(text="")), contextlib.nullcontext)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("ERR_NVGPUCTRPERM - The user does not have permission", "NVreg_RestrictProfilingToAdminUsers=0"),
        ("Failed to open/create lock file /tmp/nsight-compute-lock", "set TMPDIR"),
        ("Failed to initialize the profiler: LibraryNotLoaded", "LibraryNotLoaded"),
    ],
)
def test_a_refusal_of_ncu_names_its_remedy(tmp_path, monkeypatch, error, remedy):
    profile = inspect_with(f"echo 'kforge: 1 kernels at R=1'; echo '==ERROR== {error}'; exit 1", tmp_path, monkeypatch)
    assert not profile.shapes
    assert remedy in profile.missing


def test_a_metric_that_the_card_lacks_is_left_out(tmp_path, monkeypatch):
    script = """case "$*" in *sm__pipe_tensor_cycles_active*)
      echo '==ERROR== Failed to find metric regex:^sm__pipe_tensor_cycles_active\\.avg'; exit 1;; esac
    echo 'kforge: 1 kernels at R=1'; echo '"ID","Kernel Name","gpu__time_duration.sum"'; echo '"0","k","5"'"""
    assert inspect_with(script, tmp_path, monkeypatch).shapes["main"][0].metrics == {"duration_ns": 5}


def test_a_sanitizers_finding_quotes_the_source():
    output = """========= COMPUTE-SANITIZER
kforge: 1 kernels at R=1, C=1
kforge: 1 kernels at R=35, C=75
========= Error: Race reported between Read access at reduce(float)+0xbe0 in kernel.cu:2
=========     and Write access at reduce(float)+0x1220 in kernel.cu:1 [240 hazards]
=========
kforge: done
========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"""
    with pytest.raises(Rejected) as caught:
        read_findings("racecheck", Finished(0, output), Source(text="part[t] = v;\nv = part[0];"))
    assert "racecheck finds a fault at R=35, C=75" in str(caught.value)
    assert "line 2: v = part[0];" in str(caught.value)


@pytest.mark.parametrize(
    "finding",
    [
        "Warning: Race reported between Write access at f()+0x80 in kernel.cu:1",
        "Warning: (Warp Level Programming) Potential RAW hazard detected at __shared__ 0x4 in block (0,0,0) :",
    ],
)
def test_a_hazard_within_a_warp_rejects(finding):
    with pytest.raises(Rejected, match="racecheck finds a fault"):
        read_findings("racecheck", Finished(0, f"========= {finding}\nkforge: done"), Source(text="part[t] = v;"))
    other = Finished(0, "========= Warning: CUDA API error detected\nkforge: done")
    assert not read_findings("racecheck", other, Source(text="")).notes


def test_a_sanitizer_that_cannot_run_blames_no_kernel():
    refused = Finished(255, "========= COMPUTE-SANITIZER\n========= Error: Device not supported. Please refer to ...")
    assert "Device not supported" in read_findings("memcheck", refused, Source(text="")).notes[0]
    slow = Finished(None, "kforge: 1 kernels at R=1", "did not finish within 90 s")
    assert "did not finish" in read_findings("racecheck", slow, Source(text="")).notes[0]


def nvml(**answers):
    def lacking(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    queries = ("GetComputeRunningProcesses", "GetCurrentClocksThrottleReasons", "GetClockInfo")
    functions = {f"nvmlDevice{name}": answers.get(name, lacking) for name in queries}
    return types.SimpleNamespace(nvmlInit=lambda: None, nvmlDeviceGetHandleByUUID=lambda uuid: 0, **functions)


def test_other_users_and_throttling_are_said():
    busy = nvml(GetComputeRunningProcesses=lambda card: [1, 2], GetCurrentClocksThrottleReasons=lambda card: 0x4)
    monitor = Monitor("GPU-0", busy)
    monitor.look()
    assert "another process is on the GPU" in monitor.notes[0]
    assert "its power cap" in monitor.notes[1]


def test_queries_that_the_card_lacks_are_left_out():
    monitor = Monitor("GPU-0", nvml(GetClockInfo=lambda card, clock: 1980))
    monitor.look()
    assert (monitor.notes, monitor.clock_mhz) == ((), (1980, 1980))


def test_a_promotion_meets_both_sanitizers_and_the_audit_at_more_shapes(tmp_path, monkeypatch):
    script = 'for last; do :; done; cp "$last" "$(dirname "$0")/${1#--tool=}.json"; echo "kforge: done"'
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    task, seen = load_task(ROOT / "tasks/mlp_backward.yaml").task, []
    for thorough in (False, True):
        assert sanitize(
            emulated(), tmp_path, Sanitize(task=task, source=Source(text=""), seed=0, thorough=thorough)
        ).sanitized
        seen += [json.loads((tmp_path / f"{tool}.json").read_text())["shapes"] for tool in ("memcheck", "racecheck")]
    quick_memcheck, quick_racecheck, memcheck, racecheck = seen
    assert dict.fromkeys("BIHO", 1) in quick_memcheck
    assert all(sizes in memcheck for sizes in task.shapes.values())
    assert 1 < len(quick_racecheck) < len(racecheck) == 4


NAMED = 'asm volatile("bar.sync %0, 128;" :: "r"(group));\n'


@pytest.mark.parametrize(
    ("text", "doubled", "runs", "passes"),
    [
        (f"{NAMED}__syncthreads();", "echo 'kforge: done'", 2, True),
        (f"{NAMED}__syncthreads();", "echo '==== Warning: Race reported'; echo 'kforge: done'", 2, False),
        (f"{NAMED}__syncthreads();", "exit 1", 2, False),
        ("__syncthreads();", "echo 'kforge: done'", 1, False),
        (NAMED, "echo 'kforge: done'", 1, False),
    ],
)
def test_a_race_is_excused_only_where_a_doubled_barrier_beside_named_ones_clears_it(
    tmp_path, monkeypatch, text, doubled, runs, passes
):
    script = f"""for last; do :; done
    [ "$1" = --tool=memcheck ] && echo 'kforge: done' && exit
    echo run >> {tmp_path}/runs
    if grep -qF '(__syncthreads(), __syncthreads());' "$last"; then {doubled}
    else echo '==== Error: Race reported'; echo 'kforge: done'; fi"""
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    job = Sanitize(task=load_task(ROOT / "tasks/softmax.yaml").task, source=Source(text=text), seed=0)
    with contextlib.nullcontext() if passes else pytest.raises(Rejected, match="racecheck finds a fault"):
        assert sanitize(emulated(), tmp_path, job).sanitized
    assert len((tmp_path / "runs").read_text().split()) == runs


def source_table(path, *rows):
    sampled = (f"smsp__pcsamp_warps_issue_stalled_{reason}" for reason in ("barrier", "long_scoreboard"))
    head = ",".join(["Line No,Source,Address,Source", *sampled, "launch__block_size,launch__grid_size"])
    return [f"File Path,{path}", "Function Name,_Z1k", head, *rows]


def test_each_stalled_instruction_counts_once_and_for_a_line_of_the_kernel_file():
    own = source_table(
        "/cache/kernels/abc.draft1/src/kernel.cu",
        *("1,,-,-,0,10,500,0", ",,0x10,LDG,0,10,500,0", ",,...,...,-,-,-,-"),
        *("2,,-,-,50,0,0,50", ",,0x30,BAR,50,0,0,50"),
    )
    inlined = ",,0x20,SHF,0,140,0,0"
    toolkit = source_table("/cuda/include/cuda_bf16.hpp", "585,,-,-,0,140,0,0", inlined, "597,,-,-,0,140,0,0", inlined)
    both, alone = read_stalls([*own, *toolkit, *own], Source(text="  v = x[i];\n  __syncthreads();"))
    assert [(each.line, each.text, each.share, each.reason) for each in both[1]] == [
        (1, "v = x[i];", 0.75, "long_scoreboard"),
        (2, "__syncthreads();", 0.25, "barrier"),
    ]
    assert alone == ("_Z1k", ())  # too few samples to tell


def sass_page(*instructions):
    rows = (
        f',,{0x7F0000001000 + 16 * at:#x},"  {code}",0,{waits},0,0' for at, (code, waits) in enumerate(instructions)
    )
    return source_table("/cache/kernels/abc/src/kernel.cu", "1,,-,-,0,0,0,0", *rows)


@pytest.mark.parametrize(("target", "shown"), [("0x7f0000001020", "0x20"), ("0x20", "0x20")])
def test_the_hottest_loop_is_the_innermost_with_half_of_the_waits_and_no_spin(target, shown):
    inner = [("LDG.E R2, [R4]", 0), ("FADD R0, R0, R2", 600), *[("NOP", 0)] * 6, (f"@P0 BRA {target}", 0)]
    spin = [("SYNCS.TRYWAIT", 400), ("@!P1 BRA 0x7f00000010b0", 0)]
    (loop,) = read_hot_loops(sass_page(("MOV", 0), ("MOV", 0), *inner, *spin, ("BRA 0x7f0000001010", 0), ("EXIT", 0)))
    assert loop[:3] == (
        "// a loop of 9 instructions, with 60% of the waits",
        "0x0020  LDG.E R2, [R4]",
        "0x0030  FADD R0, R0, R2  // 60% long_scoreboard",
    )
    assert loop[9:] == (f"0x00a0  @P0 BRA {shown}",)


def test_without_a_loop_the_worst_stretch_is_shown_and_without_samples_nothing():
    (part,) = read_hot_loops(sass_page(*[("NOP", 0)] * 300, ("STG", 500), ("BRA `(.L_x_3)", 0)))
    assert (len(part), part[-1]) == (121, "0x12c0  STG  // 100% long_scoreboard")
    assert "no loop found" in part[0]
    assert read_hot_loops(sass_page(("EXIT", 3))) == [()]
    assert read_hot_loops(["==ERROR== no such page", '"unclosed']) == []


@pytest.mark.gpu
def test_a_copys_hottest_loop_has_its_load_and_ends_in_a_branch(tmp_path):
    task = load_task(write_task(tmp_path, "y = 2 * x", shape="{R: 8192, C: 4096}")).task
    with LocalPool(local_device(), tmp_path) as pool:
        profile = pool.run(Inspect(task=task, source=Source(text=pointwise()), lines=True, sass=True))
    ((launch,),) = profile.shapes.values()
    assert launch.sass[0].startswith("// a loop of")
    assert any("LDG" in line for line in launch.sass)
    assert "BRA" in launch.sass[-1]


@pytest.mark.gpu
def test_a_copy_stalls_at_the_line_that_waits_for_memory(tmp_path):
    task = load_task(write_task(tmp_path, "y = 2 * x", shape="{R: 8192, C: 4096}")).task
    with LocalPool(local_device(), tmp_path) as pool:
        profile = pool.run(Inspect(task=task, source=Source(text=pointwise()), lines=True))
    assert not profile.missing
    worst = profile.shapes["main"][0].lines[0]
    assert (worst.reason, "x[i]" in worst.text) == ("long_scoreboard", True)
