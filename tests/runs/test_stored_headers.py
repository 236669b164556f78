"""A stored run's kernels are built with that run's own headers, whatever this release's device library has become."""

import shutil
from pathlib import Path

import pytest

import kforge
from endpoint import code, completion, endpoint
from kforge.runs.folder import read_history, source_of
from kforge.runs.kernel_files import read_cuda
from kforge.runs.types import source_path
from kforge_toolchain import jobs
from kforge_toolchain.build.library import build_library
from kforge_toolchain.device import emulated
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.source import Source
from simulated_gpu import PlannedPool, SimulatedPool, resume
from support import ROOT, write_task

FORMATS = ROOT / "tests/formats"
SOFTMAX = FORMATS / "run-1"
RUNS = [SOFTMAX, FORMATS / "run-1-timed", FORMATS / "pair-1/backward", FORMATS / "run-1-fused-timed"]
RELAYED = [ROOT / "runs/relayed" / name for name in ("attention_forward", "mlp_backward", "spmv_csr")]


def sources(run):
    history = read_history(Path(run))
    return {number: source_of(Path(run), history, number) for number in history.candidates}


def built(pool):
    return [job.source for job in pool.jobs if isinstance(job, jobs.Build)]


def edit(old, new):
    return completion(f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SOFTMAX, tmp_path / "old")


def rejection(path):
    with pytest.raises(Rejected) as raised:
        build_library(read_history(SOFTMAX).task, read_cuda(path), emulated())
    return str(raised.value)


@pytest.mark.parametrize("stored", RUNS + RELAYED, ids=lambda path: path.name)
def test_each_kernel_file_of_a_run_is_read_as_it_was_built(stored):
    kernels = sources(stored)
    assert any(each.diverged for each in kernels.values())
    assert {number: read_cuda(stored / source_path(number)) for number in kernels} == kernels
    assert read_cuda(stored / "best.cu") == kernels[read_history(stored).leader]


def test_check_baseline_and_compare_take_a_stored_candidate_with_its_headers(tmp_path):
    stored = FORMATS / "run-1-timed"
    file, other, kernels = stored / "candidates/1.cu", stored / "candidates/5.cu", sources(stored)
    checking, optimizing, comparing = (SimulatedPool() for _ in range(3))
    kforge.check("mlp_backward", file, _pool=checking)
    result = kforge.optimize("mlp_backward", baseline=file, max_rounds=0, runs_dir=tmp_path, _pool=optimizing)
    kforge.compare("mlp_backward", [file, other], _pool=comparing)
    assert built(checking)[0] == built(optimizing)[0] == sources(result.run)[0] == kernels[1]
    assert {each.digest for each in built(comparing)} == {kernels[1].digest, kernels[5].digest}


def test_an_edited_copy_within_a_run_may_include_what_another_candidate_did(tmp_path):
    run = shutil.copytree(ROOT / "runs/relayed/spmv_csr", tmp_path / "run")
    (run / "mine.cu").write_text('#include "kforge/numbers.cuh"\n' + (run / "best.cu").read_text())
    assert read_cuda(run / "mine.cu").headers == {"kforge/numbers.cuh": sources(run)[1].headers["kforge/numbers.cuh"]}


def test_a_file_in_a_damaged_run_stands_alone(run):
    (run / "events.jsonl").write_text("{\n{\n")
    assert read_cuda(run / "best.cu") == sources(SOFTMAX)[1]


def test_a_lone_file_with_an_old_header_is_told_of_the_table(tmp_path):
    reason = rejection(Path(shutil.copy(SOFTMAX / "best.cu", tmp_path)))
    assert "The device library has no kforge/rows.cuh" in reason
    assert 'CHANGELOG.md has the table of old and new ones, under "Device library"' in reason


def test_a_file_that_mixes_the_headers_of_two_releases_is_told_so(run):
    (run / "best.cu").write_text('#include "kforge/gemm_mma.cuh"\n' + (run / "best.cu").read_text())
    (run / "best.cu").write_text((run / "best.cu").read_text() + "kforge::Drain<16, 64> drain;\n")
    assert "Headers of two releases do not compile together" in rejection(run / "best.cu")


def test_generated_text_takes_all_of_the_library_from_one_place():
    old = sources(SOFTMAX)[1]
    parent = Source(text=old.text, headers=old.headers | {"own.h": '#include "kforge/span.cuh"'})
    assert Source.of(old.text, parent) == old
    assert Source.of('#include "own.h"', parent).diverged == ["kforge/numbers.cuh", "kforge/span.cuh"]
    assert Source.of(old.text, beside=[old]) == old
    assert not Source.of('#include "kforge/queue.cuh"', beside=[old]).diverged
    new = Source.of('#include "own.h"\n#include "kforge/gemm_mma.cuh"', parent)
    assert (new.diverged, new.missing, "own.h" in new.headers) == ([], [], True)


def test_the_builtin_coder_goes_on_beside_the_old_candidates(run):
    result = resume(run, PlannedPool(), max_rounds=1)
    _, old, new = sources(run).values()
    assert (result.verdict, old) == ("correct", sources(SOFTMAX)[1])
    assert new.library and not (new.diverged or new.missing)


def test_a_model_edits_an_old_kernel_or_writes_a_new_one_and_a_replay_gives_the_same(run, tmp_path):
    include = '#include "kforge/rows.cuh"'
    fresh = '// 5 us\n#include "kforge/queue.cuh"\n#include "kforge/arch/sm80.cuh"\nvoid launch() {}'

    def answer(request):
        is_old = "its own copies, as from an earlier release" in str(request)
        return edit(include, f"{include}  // edited") if is_old else code(fresh)

    with endpoint([answer]) as server:
        resume(run, PlannedPool(price=lambda code: 4), model="scripted", base_url=server.url, max_rounds=2, width=2)
    edited = next(each for each in sources(run).values() if "// edited" in each.text)
    new = next(each for each in sources(run).values() if "// 5 us" in each.text)
    assert edited.headers == sources(SOFTMAX)[1].headers
    assert "kforge/queue.cuh" in new.library and not (new.diverged or new.missing)

    task = write_task(tmp_path, read_history(run).task.reference, shape="{R: 2048, C: 16384}")
    replayed = kforge.optimize(task, replay=run, runs_dir=tmp_path, _pool=PlannedPool(price=lambda code: 4))
    assert {edited.digest, new.digest} <= {each.digest for each in sources(replayed.run).values()}


@pytest.mark.parametrize("stored", RELAYED, ids=lambda path: path.name)
def test_a_replay_builds_the_recorded_kernels(stored, tmp_path):
    baseline = stored / "candidates/baseline.cu"
    result = kforge.optimize(stored.name, baseline=baseline, replay=stored, runs_dir=tmp_path, _pool=SimulatedPool())
    assert {each.digest for each in sources(stored).values()} <= {each.digest for each in sources(result.run).values()}
