"""Where a run's time goes, by a clock that only the test's own parts move."""

import json
import time

import gin
import gymnasium
import pytest

from alfbuf import ReplayBuffer
from alfbuf.experiments import DQN, experience
from alfbuf.experiments.clock import Clock
from tests.experiments.runs import params, shrunk


@pytest.fixture
def now(monkeypatch):
    """Forked actors each go on with a copy."""
    monkeypatch.setattr(Costly, "now", [0.0])
    monkeypatch.setattr(time, "perf_counter", lambda: Costly.now[0])
    return Costly.now


@gin.configurable
class Costly(gymnasium.RewardWrapper):
    now = None

    def reward(self, reward):
        self.now[0] += 1
        return reward


@pytest.mark.parametrize("single_process", [True, False])
def test_each_part_gets_its_own_time_over_two_sittings(alfbuf, monkeypatch, now, single_process):
    def charge(kind, name, seconds):
        def charged(*arguments, method=getattr(kind, name)):  # noqa: B008
            now[0] += seconds
            return method(*arguments)

        monkeypatch.setattr(kind, name, charged)

    charge(DQN, "update", 7)
    charge(ReplayBuffer, "update_priority", 3)
    flags = ["--root_dir=run", *shrunk("dqn_cartpole"), *params("make_env.wrappers=[@Costly]")]
    flags += params(f"train.single_process={single_process}", "LocalExperience.context='fork'")
    for steps in (100, 300):
        summary = json.loads(alfbuf("train", *flags, *params(f"train.max_steps={steps}")).out)
    spent = summary["time"]
    assert spent["envs"] == summary["env_steps"]
    assert (spent["learner"], spent["buffer"]) == (7 * summary["updates"], 3 * summary["updates"])
    assert spent["evaluation"] > 0 == spent["waiting"]


def test_only_a_draw_that_was_not_ready_counts_as_waiting(now):
    class Actors:
        def get_batch(self, batch_size, timeout):
            now[0] += 5 if timeout else 1
            if batch_size > 1 and not timeout:
                raise TimeoutError
            return "batch"

    clock = Clock()
    job = experience.Job(None, None, {}, None, clock)
    with clock.timing("buffer"):
        assert [experience.try_get_batch(Actors(), size, job) for size in (1, 2)] == ["batch"] * 2
    assert (clock.seconds["buffer"], clock.seconds["waiting"]) == (2, 5)
