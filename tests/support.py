"""What several test folders share."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
from markdown_it import MarkdownIt

from kforge.cli import main
from kforge_toolchain.build.library import Library
from kforge_toolchain.evaluator import Evaluator
from kforge_toolchain.jobs import Build
from kforge_toolchain.outcomes import Built
from kforge_toolchain.pools.local import LocalPool, local_device
from kforge_toolchain.source import Source
from kforge_toolchain.task import load_task

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ALL = bool(os.environ.get("KFORGE_TEST_ALL"))  # scripts/test --all


def write_task(folder, reference, inputs="{x: [R, C]}", outputs="{y: [R, C]}", shape="{R: 512, C: 1024}", **more):
    fields = {"dtype": "float32", "shapes": f"{{main: {shape}}}", "inputs": inputs, "outputs": outputs, **more}
    lines = [f"{key}: {value}" for key, value in fields.items()]
    path = folder / "task.yaml"
    path.write_text("\n".join([*lines, "reference: |", textwrap.indent(textwrap.dedent(reference).strip(), "  "), ""]))
    return path


def pointwise(body="y[i] = 2 * x[i];", before="", host="", launch=None, kind="float"):
    """A kernel file for a task from `x` to `y`, both [R, C]. As it stands it is right for `y = 2 * x`."""
    return f"""#include <cuda_runtime.h>
{before}
__global__ void each(const {kind}* x, {kind}* y, int R, int C, void* workspace) {{
  const size_t n = size_t(R) * C;
  for (size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < n; i += size_t(gridDim.x) * blockDim.x) {{
    {body}
  }}
}}
extern "C" void launch(const {kind}* x, {kind}* y, int R, int C, void* workspace, cudaStream_t stream) {{
  const size_t wanted = (size_t(R) * C + 255) / 256;
  const unsigned blocks = wanted < 65536 ? wanted : 65536;
  {host}
  {"each<<<blocks, 256, 0, stream>>>(x, y, R, C, workspace);" if launch is None else launch}
}}
"""


def code_blocks(page, language):
    """Those of a Markdown text that are in that language."""
    return [each.content for each in MarkdownIt().parse(page) if each.type == "fence" and each.info == language]


def without_comments(path):
    return re.sub(r"//.*", "", path.read_text())


class PoolWithoutNvcc(LocalPool):
    """For tests of what happens once a kernel runs. nvcc takes seconds, and a CPU runs nothing that it makes."""

    def run(self, job):
        left_out = isinstance(job, Build) and not self.device.is_gpu and not ALL
        return Built(kernels=()) if left_out else super().run(job)


def examine(task_path, text, how="screen", nvcc=True):
    """One kernel's report, from this machine's GPU or else its CPU."""
    loaded = load_task(task_path)
    with (LocalPool if nvcc else PoolWithoutNvcc)(local_device(), loaded.folder) as pool:
        return getattr(Evaluator(pool, loaded.task), how)(text if isinstance(text, Source) else Source.of(text), seed=1)


def hopper():
    """The GPU. On any other, the test is skipped."""
    if (device := local_device()).capability != 90:
        pytest.skip("needs Hopper")
    return device


def command(*arguments):
    return [sys.executable, "-m", "kforge", *map(str, arguments)]


def kforge(*arguments, env=None, cwd=None):
    """Runs the command as a user would. With `--json`, `document` is what it printed."""
    done = subprocess.run(command(*arguments), capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd)
    return _with_document(done)


def quick_kforge(*arguments, env=None, cwd=None):
    """As `kforge` without a GPU, but in this process and with nvcc left out: each of the two saves seconds."""
    env = NO_GPU | (env or {})
    if ALL:
        return kforge(*arguments, env=env, cwd=cwd)
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.dict(os.environ, env),
        mock.patch.multiple(sys, argv=["kforge", *map(str, arguments)], stdout=out, stderr=err),
        mock.patch("signal.signal"),
        mock.patch("kforge_toolchain.pools.local.build_library", return_value=Library(Path(), Built(kernels=()))),
        contextlib.chdir(cwd or "."),
    ):
        try:
            main()
        except SystemExit as ended:
            status = ended.code or 0
    printed = (stream.buffer.getvalue().decode() for stream in (out, err))
    return _with_document(subprocess.CompletedProcess(arguments, status, *printed))


def _with_document(done):
    assert "Traceback" not in done.stderr, done.stderr
    done.document = json.loads(done.stdout) if "--json" in done.args else None
    return done


def events(run, kind):
    lines = (Path(run) / "events.jsonl").read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["type"] == kind]


def processes_with(word):
    """The ids of the live processes whose command line holds `word`."""
    listed = (each.info for each in psutil.process_iter(["pid", "cmdline"], ad_value=()))
    return [each["pid"] for each in listed if any(word in part for part in each["cmdline"])]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
