"""Envs with several objectives, held to MO-Gymnasium's own vector env."""

import functools

import gymnasium
import mo_gymnasium
import numpy as np
import pytest
import torch
from mo_gymnasium.wrappers import LinearReward, MOClipReward
from mo_gymnasium.wrappers.vector import MOSyncVectorEnv

from alfbuf import ReplayBuffer
from alfbuf.collect import RolloutSampler
from alfbuf.collect.acting import Actor
from alfbuf.envs import SharedVectorEnv, step_spec
from alfbuf.errors import InvalidValueError, UnsupportedError, WorkerError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")


def treasure():
    return mo_gymnasium.make("deep-sea-treasure-v0", max_episode_steps=4)


class Unknown(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(action)


class Renamed(gymnasium.wrappers.TimeLimit):
    """A user's class that steps as gymnasium's does."""


class Impostor(gymnasium.Wrapper):
    """Gives one number, though its `step` has taken on the name and module of gymnasium's."""

    @functools.wraps(gymnasium.Wrapper.step)
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward.sum(), *rest


@pytest.mark.parametrize("factories", [[treasure] * 2, [lambda: MOSyncVectorEnv([treasure] * 2)]])
def test_rewards_keep_their_axis_and_can_be_stored(factories):
    oracle = MOSyncVectorEnv([treasure] * 2)
    rng = np.random.default_rng(0)
    with SharedVectorEnv(factories, 1) as envs:
        assert step_spec(envs) == step_spec(treasure()) == step_spec(oracle)
        buffer = ReplayBuffer(step_spec(envs)["reward"], 2)
        expected = []
        envs.reset(seed=0), oracle.reset(seed=0)
        for action in rng.integers(4, size=(20, 2)):
            buffer.add_batch(envs.step(action)[1])
            expected.append(oracle.step(action)[1])
    assert np.array_equal(buffer.gather_all()[0], np.stack(expected, 1))
    assert np.shape(expected) == (20, 2, 2) and np.max(expected) > 0


@pytest.mark.parametrize(
    ("wrap", "shape"),
    [
        (LinearReward, ()),
        (lambda env: gymnasium.wrappers.TransformReward(env, np.sum), ()),
        (lambda env: gymnasium.wrappers.TimeLimit(LinearReward(env), 9), ()),
        (lambda env: MOClipReward(env, 0, -1, 1), (2,)),
        (gymnasium.wrappers.FlattenObservation, (2,)),
        (lambda env: Renamed(env, 9), (2,)),
        (Impostor, ()),
    ],
)
def test_a_wrapper_that_gives_one_number_hides_the_space(wrap, shape):
    assert step_spec(wrap(treasure()))["reward"].shape == shape
    with SharedVectorEnv([lambda: wrap(treasure())], 1) as envs:
        envs.reset(seed=0)
        assert envs.step([1])[1].shape == (1, *shape)


def test_an_unknown_wrapper_has_to_state_the_space():
    def stated():
        env = Unknown(treasure())
        env.reward_space = env.unwrapped.reward_space
        return env

    assert step_spec(stated())["reward"].shape == (2,)
    with SharedVectorEnv([lambda: Unknown(treasure())], 1) as envs:
        envs.reset(seed=0)
        with pytest.raises(WorkerError, match=r"got \(2,\). Set `reward_space`"):
            envs.step([1])
    with pytest.raises(InvalidValueError, match=r"env_fns\[1\] has the reward_shape \(\)"):
        SharedVectorEnv([stated, lambda: LinearReward(treasure())], 1)


def test_those_who_sum_returns_refuse_a_vector():
    with pytest.raises(UnsupportedError, match=r"reward_space has shape \(2,\)"):
        RolloutSampler([treasure], lambda *_: None, 2)
    with pytest.raises(UnsupportedError, match=r"reward_space has shape \(2,\)"):
        Actor(treasure, torch.nn.Identity(), [0, 1], 0)
