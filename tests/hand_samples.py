"""RMSNorm as people write it by hand, and a wrong twin of each."""

import shutil
from pathlib import Path

SAMPLES = Path(__file__).parent / "hand" / "samples"
GRIDS = {"forward": "bare.cu:forward_rows<<<R, 256>>>", "backward": "bare.cu:backward_rows<<<R, 256>>>"}
# Each leaves the last column of a result unwritten.
FAULTS = {
    "forward": {"result, at < C)": "result, at < C - (C > 1))", "c < C; c += 256) y[": "c < C - (C > 1); c += 256) y["},
    "backward": {
        "at < C)), at < C)": "at < C)), at < C - (C > 1))",
        "c < C; c += 256) dx[": "c < C - (C > 1); c += 256) dx[",
    },
}


def samples(folder, wrong=None, more=""):
    """A copy, with `step.yaml` beside `norm.yaml`. `wrong` names the pass to spoil. `more` is for both tasks."""
    shutil.copytree(SAMPLES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("in_triton.py", "rows.cuh") if wrong else ():
        text = (folder / name).read_text()
        (old,) = (each for each in FAULTS[wrong] if each in text)
        (folder / name).write_text(text.replace(old, FAULTS[wrong][old]))
    task = (folder / "norm.yaml").read_text() + more
    (folder / "norm.yaml").write_text(task)
    (folder / "step.yaml").write_text(task + "backward: {gradients: [x], saved: {}}\n")
    return folder
