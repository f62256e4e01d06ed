import pytest

from alfbuf.distributed import cluster
from tests.distributed.standins import StandInCluster


@pytest.fixture
def remotes(monkeypatch):
    """Every `Remote` that is made, in order. They live in this process, and Ray is not started."""
    ray = pytest.importorskip("ray")  # for its exception classes
    monkeypatch.delattr(ray.util, "get_node_ip_address")  # which looks outside the machine
    return StandInCluster(cluster, monkeypatch).remotes
