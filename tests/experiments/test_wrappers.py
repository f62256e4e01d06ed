"""Wrappers whose running statistics an evaluation would not have."""

import json
from pathlib import Path

import gin
import gymnasium
import pytest
from gymnasium import wrappers
from gymnasium.wrappers.utils import RunningMeanStd

from alfbuf.experiments import training
from tests.experiments.runs import assert_refused, brief, params

gin.external_configurable(wrappers.NormalizeObservation, module="tests")


@gin.configurable
class Homemade(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.obs_rms = RunningMeanStd(shape=env.observation_space.shape)


@gin.configurable
def frozen(env):
    env = wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


@gin.configurable
def wrapped_cartpole(wrapper):
    return getattr(wrappers, wrapper)(gymnasium.make("CartPole-v1"))


def inside(wrapper):
    return ["make_env.env = @wrapped_cartpole", f"wrapped_cartpole.wrapper = '{wrapper}'"]


OUTER = "make_env.wrappers = [@FlattenObservation]"


@pytest.mark.parametrize("name", ["dqn_cartpole", "ppo_cartpole"])
@pytest.mark.parametrize(
    ("bindings", "advice"),
    [
        (["make_env.wrappers = [@NormalizeObservation, @FlattenObservation]"], "@Normalize()"),
        (["make_env.wrappers = [@Homemade]"], "@Normalize()"),
        (inside("NormalizeObservation"), "PPO.scale_observations"),
        (inside("NormalizeReward"), "in make_env.wrappers"),
        ([*inside("NormalizeReward"), OUTER], "in make_env.wrappers"),
    ],
)
def test_running_statistics_are_refused_before_anything_is_written(alfbuf, name, bindings, advice):
    result = alfbuf("train", name, "--root_dir=run", *brief(*bindings))
    assert_refused(result, "running statistics", advice)
    assert not Path("run").exists()


def test_statistics_that_stand_still_are_accepted(alfbuf):
    flags = brief("make_env.wrappers = [@frozen]", "train.max_steps=16")
    assert alfbuf("train", *flags, *params("train.single_process=True")).status == 0


def test_a_stored_run_with_such_a_wrapper_still_resumes(alfbuf, monkeypatch):
    bindings = "make_env.wrappers = [@NormalizeObservation]", "train.single_process=True"
    flags = ["--root_dir=run", *brief(*bindings)]
    with monkeypatch.context() as patch:
        patch.setattr(training, "why_evaluation_differs", lambda env: None)  # as in 0.1
        assert alfbuf("train", *flags, *params("train.max_steps=16")).status == 0
    resumed = alfbuf("train", *flags, *params("train.max_steps=32"))
    assert json.loads(resumed.out)["env_steps"] == 32
    assert "a new one would be refused" in resumed.err
    assert alfbuf("eval", "run").status == 0
