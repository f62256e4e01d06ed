"""Tests on real Ray, in order: the third kills a node. test_cluster.py runs them, shut in."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from alfbuf import ReplayBuffer
from alfbuf.distributed import RemoteActors, ShardedReplay
from alfbuf.experiments.run_folder import RunFolder
from alfbuf.replay import NStep, Prioritized
from tests.distributed import data, network
from tests.distributed.network import wait_until


@pytest.fixture(autouse=True, scope="module")
def shut_in():
    network.require_closed()


@pytest.fixture(scope="module")
def cluster(shut_in):
    with network.Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return RunFolder(tmp_path_factory.mktemp("runs") / "run")


@contextlib.contextmanager
def training(run, *bindings, **environment):
    """Gives the process, and a function that reads its log."""
    log = run.path.with_name("log")
    command = [
        sys.executable,
        "-m",
        "alfbuf",
        "train",
        "dqn_cartpole_ray",
        f"--root_dir={run.path}",
    ]
    bindings = "train.tensorboard=False", "train.target_return=None", *bindings
    command += [f"--gin_param={binding}" for binding in bindings]
    with log.open("w") as stream:
        process = subprocess.Popen(
            command, stdout=stream, stderr=stream, env=os.environ | environment
        )
    try:
        yield process, log.read_text
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


def size_of(file):
    try:
        return file.stat().st_size
    except FileNotFoundError:  # a save has just replaced it
        return 0


def manifest(run):
    file = run / "shards" / "shards.json"
    return json.loads(file.read_text()) if file.exists() else {"drawn": 0}


def test_uneven_shards_on_two_nodes_match_one_buffer(cluster):
    selector = Prioritized(alpha=1, beta=0.7)
    parts = {
        "episodes": "same_step",
        "selector": selector,
        "transforms": [NStep(3, 0.9)],
        "seed": 0,
    }
    single = ReplayBuffer(data.SPEC, 4, 32, **parts)
    with ShardedReplay(data.SPEC, 4, 32, **parts, num_shards=2, patience=60) as sharded:
        assert cluster.hosts() == (1, 1)
        for buffer in (single, sharded):
            data.fill_unevenly(buffer, [40, 25, 6, 0], with_priorities=True)
        data.assert_frequencies(sharded, data.assert_same_anchors(sharded, single, 10_000))
        for buffer in (single, sharded):
            buffer.update_priority([1, 2], [0, 1], [3.5, 100])
        sharded.flush()
        data.assert_frequencies(sharded, data.assert_same_anchors(sharded, single, 10_000))


class StopsOnce(data.Counting):
    """Stops its process, unless `mark` shows that one has stopped before."""

    def __init__(self, mark):
        self.mark = mark

    def step(self, action):
        if self.time == 2 and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return super().step(action)


def stopped_processes():
    statuses = psutil.process_iter(["status"])
    return [process for process in statuses if process.info["status"] == psutil.STATUS_STOPPED]


def test_a_stopped_actor_is_killed_and_replaced(cluster, tmp_path, caplog):
    env_fn = functools.partial(StopsOnce, tmp_path / "stopped")
    replay = ShardedReplay(data.COUNTING_SPEC, 1, num_shards=1, episodes="same_step", patience=60)
    with replay, RemoteActors(env_fn, data.Constant(1), replay, hang_timeout=2) as actors:
        wait_until(lambda: actors.check() or stopped_processes())
        actors.get_batch(1, timeout=90)
        assert "made no progress for 2 s" in caplog.text
        wait_until(lambda: not stopped_processes())
    wait_until(lambda: cluster.hosts() == (0, 0))


def test_the_config_reaches_its_target_although_a_node_is_killed(cluster, run):
    bindings = f"RayExperience.address='{network.ADDRESS}'", "train.checkpoint_seconds=1"
    with training(run, *bindings, **{network.MANY_NODES: "1"}) as (process, log):

        def wait_for(condition, seconds=120):
            wait_until(lambda: process.poll() is not None or condition(), seconds)
            assert process.poll() is None

        wait_for(lambda: cluster.hosts() == (2, 2))
        files = functools.partial((run / "shards").glob, "*.safetensors")
        wait_for(lambda: manifest(run)["drawn"] and min(map(size_of, files())) > 10_000)
        saves = manifest(run)["saves"]
        wait_for(lambda: manifest(run)["saves"] != saves)  # so those files are in the manifest
        cluster.kill_worker()
        notice = "going on without it while it restarts from its last checkpoint"
        wait_for(lambda: notice in log())
        drawn = manifest(run)["drawn"]
        wait_for(lambda: "is back" in log().partition(notice)[2])
        assert "is back, with 0 rows" not in log().partition(notice)[2]
        wait_for(lambda: cluster.hosts() == (4, 0))
        rows = len(run.read_metrics())
        wait_for(lambda: any(row["eval_return"] >= 495 for row in run.read_metrics()[rows:]), 300)
        assert manifest(run)["drawn"] > drawn
        process.terminate()
        process.wait(60)
        assert "the same command resumes" in log()


def test_without_an_address_the_run_resumes_on_a_local_ray(run):
    before = manifest(run)
    steps = int(run.read_metrics()[-1]["env_steps"])
    bindings = f"train.max_steps={steps + 3000}", "train.checkpoint_seconds=1e9"  # so, one save
    with training(run, *bindings) as (process, log):
        assert process.wait(200) == 0
        assert "Started a local Ray instance" in log()
    assert manifest(run)["added"] > before["added"]
    assert manifest(run)["saves"] == [number + 1 for number in before["saves"]]
    assert json.loads((run / "summary.json").read_text())["env_steps"] >= steps + 3000
