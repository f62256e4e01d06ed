import os
import subprocess

import pytest

from tests.distributed import network


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("name", "count"), [("on_cluster", 4), ("on_one_machine", 7)])
def test_on_real_ray(name, count):
    """Runs a file whose tests start Ray, in a network with no route out."""
    pytest.importorskip("ray")
    if reason := network.obstacle():
        pytest.skip(reason)
    tests = ["-m", "pytest", f"tests/distributed/{name}.py", "-p", "no:cacheprovider"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = network.run([*tests, "-x", "--timeout=400", "--durations=5"], 580, **output)
    print(done.stdout)
    assert done.returncode == 0
    assert f"{count} passed" in done.stdout


def test_a_cluster_is_not_started_outside_the_closed_network():
    if not os.path.exists("/proc/self/ns/net"):
        pytest.skip("there are no network namespaces here")
    with pytest.raises(RuntimeError, match="only inside"):
        network.require_closed()
