"""`train.device`, on a simulated accelerator and on a GPU. Ray's turn is in tests/distributed."""

import contextlib
import json
from pathlib import Path

import gin
import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path

from alfbuf.experiments import load_config, make_env, training
from alfbuf.experiments.devices import Uploader
from tests.engine.gpu.simulated import DEVICE, accelerator
from tests.experiments.runs import assert_refused, checkpoint, metrics, params, shrunk
from tests.experiments.test_shipped import NAMES

SIMULATED = str(DEVICE)
NEEDS = {
    "dqn_pong": ["ale_py", "cv2", "lz4"],
    "her_fetch_reach": ["mujoco", "gymnasium_robotics"],
    "ppo_halfcheetah": ["mujoco"],
    "sac_demonstrations": ["mujoco", "h5py", "safetensors"],
    "sac_halfcheetah": ["mujoco"],
}
# What no shipped config has: demonstrations that are scaled, and drawn beside priorities.
MIXED = ("OffPolicy.transforms=[@Normalize(), @NStep()]", "OffPolicy.selector=@Prioritized()")


@pytest.fixture
def train_on(alfbuf, monkeypatch):
    """Trains in the folder `run` for `steps` more, and gives the summary."""
    monkeypatch.setattr(training, "SCORE_EPISODES", 1)

    def train_on(device, name, run, steps, *bindings):
        counts = {"steps": 0, "updates": 0}
        if Path(run).exists():
            counts = checkpoint(run)["_extra_state"]
        if name == "ppo_cartpole":
            bindings += ("OnPolicy.num_envs=2", "OnPolicy.horizon=16", "PPO.epochs=2")
            bindings += ("PPO.batch_size=12", "make_env.options={'max_episode_steps': 12}")
        bindings += (f"train.device={device!r}", f"train.max_steps={counts['steps'] + steps}")
        result = alfbuf("train", name, f"--root_dir={run}", *shrunk(name), *params(*bindings))
        assert result.status == 0, result.err
        summary = json.loads(result.out)
        assert summary["updates"] > counts["updates"]
        return summary

    return train_on


def tensors_of(run):
    leaves, _ = tree_flatten_with_path(dict(checkpoint(run)))
    return {path: leaf for path, leaf in leaves if torch.is_tensor(leaf)}


def assert_same_runs(one, other):
    """The same metrics, weights, optimizer state, rows and priorities, all saved on the host."""
    assert metrics(one) == metrics(other)
    torch.testing.assert_close(tensors_of(one), tensors_of(other), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", ""])
def test_a_device_that_cannot_be_used_is_refused(alfbuf, tmp_path, device):
    assert_refused(alfbuf("train", *params(f"train.device={device!r}")), "train.device")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda there: there + torch.ones(2), "one device"),
        (lambda there: torch.ones(()).add_(there[0]), "one device"),
        (lambda there: torch.ones(2)[there.long()], "one device"),
        (lambda there: there.numpy(), "numpy"),
        (lambda there: there.double(), "float64"),
        (lambda there: there.normal_(generator=torch.Generator()), "generator"),
    ],
)
def test_the_simulated_device_refuses_what_a_real_one_does(mistake, words):
    with accelerator(float64=False), pytest.raises((RuntimeError, TypeError), match=words):
        mistake(torch.ones(2, device=DEVICE))


@pytest.mark.parametrize("name", NAMES)
def test_a_config_learns_the_same_on_a_device_without_float64(train_on, name):
    serial = name, "run", 64, "train.single_process=True"
    on_host = train_on("cpu", *serial)
    Path("run").rename("on_host")
    with accelerator(float64=False) as gpu:
        on_device = train_on(SIMULATED, *serial)
    assert gpu.uploads > on_device["updates"]
    assert on_device["eval_return"] == on_host["eval_return"]
    assert_same_runs("run", "on_host")


@pytest.mark.parametrize(
    ("name", "bindings"),
    [
        ("dqn_cartpole", ()),
        ("ppo_halfcheetah", ()),
        ("sac_demonstrations", MIXED),
    ],
)
def test_a_run_that_moves_to_the_host_and_back_equals_one_that_stays(train_on, name, bindings):
    bindings += ("train.single_process=True",)
    for device, steps in [(SIMULATED, 64), ("cpu", 20), (SIMULATED, 20)]:
        train_on("cpu", name, "stays", steps, *bindings)
        with accelerator() if device == SIMULATED else contextlib.nullcontext():
            train_on(device, name, "moves", steps, *bindings)
    assert_same_runs("moves", "stays")


@pytest.mark.parametrize("name", ["dqn_pixels", "her_fetch_reach", "ppo_cartpole"])
def test_other_processes_and_eval_need_no_device(alfbuf, train_on, name):
    bindings = "LocalExperience.max_restarts=0", "OffPolicy.publish_every=2"
    with accelerator(float64=False):
        summary = train_on(SIMULATED, name, "run", 120, *bindings)
    assert json.loads(alfbuf("eval", "run").out)["eval_return"] == summary["eval_return"]
    if name != "ppo_cartpole":
        assert checkpoint("run")["experience.buffer.data|version"].max() > 0


@pytest.mark.parametrize(
    ("name", "reads"),
    [
        ("dqn_cartpole", 3),  # the loss, whether it is finite, and the priorities
        ("sac_pendulum", 4),  # the temperature, the entropy, the loss, and whether it is finite
    ],
)
def test_how_often_an_update_waits_for_the_device(tmp_path, name, reads):
    flags = [*shrunk(name), *params("OffPolicy.publish_every=100")]
    load_config(name, bindings=[flag.partition("=")[2] for flag in flags])
    with accelerator() as gpu:
        learner = gin.get_bindings("train")["learner"](make_env())
        learner.move_to(gpu.device)
        learner.prepare(tmp_path, single_process=True)
        with contextlib.closing(learner):
            learner.start(seed=0)
            gpu.reads = 0
            while learner.updates < 5:
                learner.step()
    assert gpu.reads == 5 * reads
    assert {each["exp_avg"].device for each in learner.agent.optimizer.state.values()} == {DEVICE}
    assert learner.experience.buffer.device.type == "cpu"


@pytest.mark.parametrize(("float64", "dtype"), [(True, torch.float64), (False, torch.float32)])
def test_float64_is_narrowed_only_for_a_device_that_lacks_it(float64, dtype):
    batch = {"real": torch.tensor([0.1], dtype=torch.float64), "whole": torch.tensor([2**40 + 1])}
    with accelerator(float64):
        moved = Uploader(DEVICE)(batch)
    expected = {"real": torch.tensor([0.1], dtype=dtype), "whole": batch["whole"]}
    found = {name: leaf.on_host for name, leaf in moved.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
def test_a_run_moves_from_a_gpu_to_the_host_and_back(alfbuf, train_on, name):
    for module in NEEDS.get(name, []):
        pytest.importorskip(module)
    for device in ("cuda", "cpu", "cuda"):
        before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        summary = train_on(device, name, "run", 200)
        allocations = torch.cuda.memory_stats().get("allocation.all.allocated", 0) - before
        assert (allocations > summary["updates"]) == (device == "cuda")
        assert all(tensor.is_cpu for tensor in tensors_of("run").values())
    assert json.loads(alfbuf("eval", "run").out)["eval_return"] == summary["eval_return"]
