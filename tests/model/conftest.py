import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="session")
def searched(tmp_path_factory, worker_id):
    """The folder of the one search that these tests share. Two ranks of DDP make it: see two_ranks.py."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "two-ranks"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
            env = {
                name: value for name, value in os.environ.items() if not name.startswith(("OPENAI_", "KFORGE_MODEL"))
            }
            env |= {"PYTHONPATH": paths, "KFORGE_WINNERS": str(folder / "winners"), "GLOO_SOCKET_IFNAME": "lo"}
            env |= {
                "XDG_DATA_HOME": str(folder / "data"),
                "KFORGE_LESSONS": str(folder / "lessons"),
                "OMP_NUM_THREADS": "1",
            }
            ranks = []
            for rank in range(2):
                with (folder / f"{rank}.log").open("w") as log:
                    command = [sys.executable, "-m", "model.two_ranks", str(rank)]
                    ranks.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
            try:
                (folder / "statuses.json").write_text(json.dumps([each.wait(600) for each in ranks]))
            finally:
                for each in ranks:
                    each.kill()
    logs = "\n".join(path.read_text()[-1500:] for path in sorted(folder.glob("*.log")))
    assert json.loads((folder / "statuses.json").read_text()) == [0, 0], logs
    return folder


@pytest.fixture
def store(searched, tmp_path, monkeypatch):
    """A copy of that search's winners, without its verdicts on graphs. Runs go into an empty working folder."""
    shutil.copytree(searched / "winners", tmp_path / "winners", ignore=shutil.ignore_patterns("graphs"))
    monkeypatch.setenv("KFORGE_WINNERS", str(tmp_path / "winners"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "winners"
