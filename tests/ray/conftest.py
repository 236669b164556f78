import contextlib

import pytest

from ray_cluster import Cluster


@pytest.fixture(scope="session")
def _cluster():
    with contextlib.closing(Cluster()) as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster, monkeypatch):
    """Two nodes. One that a test has killed is started again. Ray counts GPUs on them, which only tests can use."""
    _cluster.start("head", ["Simulated A", "Simulated B"])
    _cluster.start("second", ["Simulated A"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return _cluster
