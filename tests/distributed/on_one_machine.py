"""Tests on the Ray that an experiment starts, in order. test_cluster.py runs them, shut in."""

import ipaddress
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from alfbuf import errors
from alfbuf.distributed import RemoteActors, ShardedReplay
from alfbuf.experiments import load_config, train
from tests.distributed import data, network
from tests.engine.gpu.simulated import accelerator

CLIENT = """
import sys
from ray._raylet import GcsClient

GcsClient(address=sys.argv[1]).internal_kv_put(b"key", b"value", True, timeout=30)
"""


@pytest.fixture(autouse=True, scope="module")
def as_on_a_users_machine():
    """Ray has none of the settings that the other tests give it, and the machine has an address."""
    assert "ray" not in sys.modules  # which reads them as it is imported
    network.give_this_machine_an_address()
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", network.MANY_NODES):
        del os.environ[name]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "run"


def train_until(steps, run, *more):
    short = ["train.eval_episodes=1", "train.tensorboard=False", "train.target_return=None"]
    short += ["RayExperience.num_shards=1", "SamplesPerInsert.min_size=100"]
    load_config("dqn_cartpole_ray", bindings=[*short, f"train.max_steps={steps}", *more])
    return train(run)


def test_it_listens_only_on_loopback(run):
    assert train_until(1000, run)["updates"]
    listening = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    assert {"gcs_server", "raylet"} <= {psutil.Process(each.pid).name() for each in listening}
    for each in listening:
        assert ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")).is_loopback, each
    assert network.MANY_NODES not in os.environ


def test_a_client_needs_the_token(tmp_path):
    import ray

    def connect(**environment):
        command = [sys.executable, "-c", CLIENT, ray.get_runtime_context().gcs_address]
        environment = os.environ | {"RAY_py_gcs_connect_timeout_s": "2"} | environment
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)

    assert connect().returncode == 0
    refused = connect(HOME=str(tmp_path), RAY_AUTH_MODE="disabled")
    assert refused.returncode != 0
    assert "AuthenticationError" in refused.stderr, refused.stderr


def test_the_agent_may_be_on_a_device(tmp_path):
    with accelerator(float64=False) as gpu:
        summary = train_until(600, tmp_path, f"train.device='{gpu.device}'")
    assert gpu.uploads > summary["updates"] > 10  # so that weights were published


def test_a_run_whose_shards_are_gone_resumes_only_when_told_to(run):
    shutil.rmtree(run / "shards")
    with pytest.raises(errors.FormatError, match="resume_empty"):
        train_until(1500, run)
    assert train_until(1500, run, "RayExperience.resume_empty=True")["env_steps"] >= 1500


def test_rays_own_threads_do_not_pass_for_a_writer_or_a_learner():
    data.assert_no_endless_wait()


def test_closing_after_ray_was_started_again():
    import ray

    replay = ShardedReplay(data.COUNTING_SPEC, 1, num_shards=1, episodes="same_step", patience=60)
    actors = RemoteActors(data.Counting, data.Constant(1), replay)
    actors.get_batch(1, timeout=90)
    ray.shutdown()
    with pytest.raises(errors.StateError, match="Ray was shut down"):
        replay.flush()
    assert not ray.is_initialized()
    ray.init("local", include_dashboard=False)
    actors.close()
    replay.close()


def test_it_is_not_started_with_the_token_switched_off(tmp_path):
    command = [
        sys.executable,
        "-m",
        "alfbuf",
        "train",
        "dqn_cartpole_ray",
        f"--root_dir={tmp_path}",
    ]
    command.append("--gin_param=train.max_steps=1")
    environment = os.environ | {"RAY_AUTH_MODE": "disabled"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
    assert done.returncode != 0
    assert "set RAY_AUTH_MODE=token" in done.stderr
