import os
import subprocess

import pytest

from tests.distributed import network


@pytest.mark.timeout(600)
def test_on_a_cluster_of_two_nodes():
    """Runs on_cluster.py, whose tests start Ray, in a network with no route out."""
    pytest.importorskip("ray")
    if reason := network.obstacle():
        pytest.skip(reason)
    tests = ["-m", "pytest", "tests/distributed/on_cluster.py", "-p", "no:cacheprovider"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = network.run([*tests, "-x", "--timeout=400", "--durations=5"], 580, **output)
    print(done.stdout)
    assert done.returncode == 0
    assert "4 passed" in done.stdout


def test_a_cluster_is_not_started_outside_the_closed_network():
    if not os.path.exists("/proc/self/ns/net"):
        pytest.skip("there are no network namespaces here")
    with pytest.raises(RuntimeError, match="only inside"):
        network.require_closed()
