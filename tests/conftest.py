import gc
import os
import shutil
import subprocess

import pytest

# Read when NumPy loads. The tests' products are small, and idle threads spin on cores that other tests need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def has_gpu():
    smi = shutil.which("nvidia-smi")
    return bool(smi) and subprocess.run([smi, "-L"], capture_output=True, check=False).returncode == 0


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the exhaustive variants, and never leave nvcc out")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: one more variant of a slow test, skipped without --all")
    if config.getoption("all"):
        os.environ["KFORGE_TEST_ALL"] = "1"  # for support.ALL, which is needed while the tests are imported
    gc.set_threshold(50_000)  # by default, a fifth of the time of imports goes to the collector


def pytest_collection_modifyitems(config, items):
    on_gpu = has_gpu()
    for item in items:
        if item.get_closest_marker("gpu") and not on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("exhaustive") and not config.getoption("all"):
            item.add_marker(pytest.mark.skip(reason="runs with --all"))
    # The two ranks' search takes minutes. Begun first, it is done before other workers come to wait for it.
    if first := next((item for item in items if "searched" in item.fixturenames and "model" in item.path.parts), None):
        items.remove(first)
        items.insert(0, first)


@pytest.fixture(autouse=True)
def no_model_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("KFORGE_LESSONS", str(tmp_path / "data/lessons.sqlite"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr("kforge.codegen.config_store.cache_root", lambda: tmp_path / "cache")  # builds stay shared
    for name in list(os.environ):
        if name.startswith("OPENAI_") or name == "KFORGE_MODEL":
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch, tmp_path):
    """The scripted endpoints speak plain HTTP, and each new client would spend 0.1 s on reading certificates."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
