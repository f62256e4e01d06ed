import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gin
import gymnasium
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alfbuf.experiments.agents import DQN
from tests.experiments.runs import FIXTURE, assert_refused, brief, checkpoint, metrics, params


@contextlib.contextmanager
def running(*arguments):
    """The command in a process group of its own, once it has logged and saved."""
    command = [sys.executable, "-m", "alfbuf", "train", "--root_dir=run", *arguments]
    with (
        open("stderr", "w") as stderr,
        subprocess.Popen(command, stderr=stderr, process_group=0) as process,
    ):
        try:
            while not (Path("run/checkpoint.pt").exists() and saved_rows("run")):
                assert process.poll() is None, Path("stderr").read_text()
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


def saved_rows(folder):
    return checkpoint(folder)["progress._extra_state"]["rows"]


def assert_all_end(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)


def test_a_killed_run_resumes_with_its_buffer_and_reaches_its_target(alfbuf):
    flags = params("train.checkpoint_seconds=0.2", "train.tensorboard=False")
    with running(*flags, *params("train.target_return=None")) as process:
        actors = psutil.Process(process.pid).children()
        assert_refused(alfbuf("train", "--root_dir=run", *flags), "still going")
    assert len(actors) == 2
    assert_all_end(actors)
    rows = saved_rows("run")
    counts = checkpoint("run")["_extra_state"]

    result = alfbuf("train", "--root_dir=run", *params("train.tensorboard=False"))
    assert f"from {counts['steps']} env steps" in result.err
    summary = json.loads(result.out)
    assert summary["reached_target"]
    assert summary["eval_return"] > 400  # on other seeds than those that reached 495
    after = metrics("run")
    assert after[: len(rows)] == rows
    # Each actor has half of the rings, and one of them may have done all the work.
    assert all(row["buffer_fill"] >= min(row["env_steps"] / 10_000, 0.5) for row in after)


@pytest.mark.parametrize(
    ("name", "number"), [("dqn_cartpole", signal.SIGINT), ("ppo_cartpole", signal.SIGTERM)]
)
def test_a_signal_to_the_whole_group_saves_and_exits_cleanly(name, number):
    with running(name, *brief("train.max_steps=1e9", "train.checkpoint_seconds=0.5")) as process:
        children = psutil.Process(process.pid).children()
        logged = metrics("run")
        os.killpg(process.pid, number)
        assert process.wait() == 0
    assert_all_end(children)
    steps = checkpoint("run")["_extra_state"]["steps"]
    assert steps >= logged[-1]["env_steps"]
    assert saved_rows("run") == metrics("run")
    assert f"saved at {steps} env steps" in Path("stderr").read_text()
    assert "Traceback" not in Path("stderr").read_text()
    assert not Path("run/summary.json").exists()


@pytest.mark.parametrize("name", ["dqn_cartpole", "sac_pendulum", "ppo_cartpole"])
def test_one_process_gives_the_same_metrics_from_the_same_seed(alfbuf, name):
    for folder, seed in (("a", 1), ("b", 1), ("c", 2)):
        flags = brief("train.single_process=True", f"train.seed={seed}")
        alfbuf("train", name, f"--root_dir={folder}", *flags)
    a, b, c = (Path(folder, "metrics.csv").read_bytes() for folder in "abc")
    assert b"loss" in a
    assert a == b != c


def test_a_finished_run_trains_no_more_until_it_is_given_more_steps(alfbuf):
    flags = ["--root_dir=run", *brief("train.single_process=True", "train.tensorboard=True")]
    first = alfbuf("train", *flags)
    assert alfbuf("train", *flags).out == first.out
    alfbuf("train", *flags, *params("train.max_steps=1800"))
    assert [row["env_steps"] for row in metrics("run")] == [600, 1200, 1800]
    state = checkpoint("run")
    optimizer = state["agent._extra_state"]["optimizers_and_schedulers"]["optimizer"]
    optimizer_steps = optimizer["state"][0]["step"]
    assert optimizer_steps == state["_extra_state"]["updates"] > json.loads(first.out)["updates"]
    events = EventAccumulator("run/tensorboard").Reload().Scalars("eval_return")
    assert [(event.step, event.value) for event in events] == [
        (row["env_steps"], row["eval_return"]) for row in metrics("run")
    ]


def test_the_limiter_holds_the_replay_ratio(alfbuf):
    alfbuf("train", "sac_pendulum", "--root_dir=run", *brief("train.max_steps=2000"))
    last = metrics("run")[-1]
    # Within the tolerance, a batch, and the final rows, which the limiter counts too.
    assert abs(last["updates"] * 128 - 32 * (last["env_steps"] - 1000)) < 4096 + 1024


def test_a_run_of_format_1_is_scored_and_resumed(alfbuf):
    shutil.copytree(FIXTURE, "run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert json.loads(alfbuf("eval", "run").out)["eval_return"] == summary["eval_return"]
    result = alfbuf("train", "run/config.gin", "--root_dir=run", *params("train.max_steps=300"))
    assert json.loads(result.out)["updates"] > summary["updates"]
    assert metrics("run")[:-1] == metrics(FIXTURE)


@gin.configurable
class Faulty(gymnasium.RewardWrapper):
    """Does `fault` at each step, and adds its result to the reward."""

    fault = staticmethod(lambda: 0)

    def reward(self, reward):
        return reward + self.fault()


@pytest.mark.parametrize("name", ["dqn_cartpole", "sac_pendulum", "ppo_cartpole"])
def test_nan_stops_a_run_and_the_last_checkpoint_stays(alfbuf, monkeypatch, name):
    flags = brief("make_env.wrappers=[@Faulty]", "train.single_process=True")
    flags += [name, "--root_dir=run", *params("OnPolicy.context='fork'")]
    assert alfbuf("train", *flags).status == 0
    saved = Path("run/checkpoint.pt").read_bytes()
    monkeypatch.setattr(Faulty, "fault", staticmethod(lambda: float("nan")))
    result = alfbuf("train", *flags, *params("train.max_steps=9000"))
    assert result.status == 1
    assert "the loss is NaN" in result.err.splitlines()[-1]
    assert Path("run/checkpoint.pt").read_bytes() == saved


def test_weights_that_are_not_finite_are_never_saved(alfbuf, monkeypatch):
    def spoil(agent, loss):
        next(agent.parameters()).data.fill_(torch.nan)

    monkeypatch.setattr(DQN, "descend", spoil)
    result = alfbuf("train", "--root_dir=run", *brief("OffPolicy.selector=None"))
    assert "layers.0.weight is NaN" in result.err.splitlines()[-1]
    assert not Path("run/checkpoint.pt").exists()


def test_a_hang_up_that_also_ends_the_worker_in_the_first_rollout_saves(alfbuf, monkeypatch):
    learner = os.getpid()

    def hang_up():
        os.kill(learner, signal.SIGHUP)
        os._exit(1)

    monkeypatch.setattr(Faulty, "fault", staticmethod(hang_up))
    before = signal.signal(signal.SIGHUP, lambda *_: None)  # the tests may be under nohup
    try:
        flags = brief("make_env.wrappers=[@Faulty]", "OnPolicy.context='fork'")
        assert alfbuf("train", "ppo_cartpole", "--root_dir=run", *flags).status == 0
    finally:
        signal.signal(signal.SIGHUP, before)
    assert checkpoint("run")["_extra_state"]["steps"] == 0


def test_priorities_under_recent_are_updated(alfbuf):
    recent = ("Recent.steps=10", "Recent.ratio=0.5", "Recent.base=@Prioritized()")
    flags = brief("OffPolicy.selector=@Recent()", "train.single_process=True", *recent)
    alfbuf("train", "--root_dir=run", *flags)
    stored = [value for key, value in checkpoint("run").items() if "priorit" in key]
    assert max(len(value.unique()) for value in stored) > 100


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*")}


def change_one_weight():
    file = Path("run/checkpoint.pt")
    weight = checkpoint("run")["agent.q.network.layers.0.weight"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(weight, bytes(4) + weight[4:]))


def edit_config():
    file = Path("run/config.gin")
    file.write_text(file.read_text().replace("learning_rate = 0.005", "learning_rate = 0.5"))


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("damage", "bindings", "words"),
    [
        (lambda: None, ["NStep.n=2"], ["different experiment", "NStep.n is 10 there, and 2 here"]),
        (lambda: Path("run/run.json").write_text('{"format": 3}'), [], ["format 3"]),
        (lambda: Path("run/run.json").write_text("[]"), [], ["run.json is damaged"]),
        (lambda: Path("run/run.json").unlink(), [], ["no run folder"]),
        (lambda: os.truncate("run/checkpoint.pt", 5000), [], ["checkpoint.pt is damaged"]),
        (change_one_weight, [], ["checkpoint.pt is damaged", "checksum"]),
        (edit_config, ["DQN.learning_rate=0.5"], ["DQN.learning_rate is 0.005 there"]),
        (lambda: torch.save({"a": 1}, "run/checkpoint.pt"), [], ["checkpoint.pt"]),
        (lambda: torch.save(RunsCode(), "run/checkpoint.pt"), [], ["checkpoint.pt"]),
    ],
)
def test_a_folder_that_cannot_be_resumed_is_left_as_it_was(alfbuf, damage, bindings, words):
    shutil.copytree(FIXTURE, "run")
    damage()
    before = contents("run")
    result = alfbuf("train", FIXTURE / "config.gin", "--root_dir=run", *params(*bindings))
    assert_refused(result, *words)
    assert contents("run") == before
    assert not Path("ran").exists()
