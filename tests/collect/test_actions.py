"""An env gets actions within its space, and the learner gets them as the policy chose them."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from alfbuf import ReplayBuffer
from alfbuf.collect import Actors, RolloutSampler
from alfbuf.envs import step_spec
from alfbuf.experiments.environments import Evaluator


class Paid(gymnasium.Env):
    """Has episodes of one step, whose reward is the sum of the action."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Dict(
        push=spaces.Box(np.float32([-1, -2, -3]), np.float32([1, 2, np.inf])),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 0.5, ())]),
    )

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action["push"].sum() + sum(action["pair"])), True, False, {}


class Wild(torch.nn.Module):
    def forward(self, observation, is_first, env_ids):
        push = torch.tensor([5.0, -5.0, 100.0]).repeat(len(env_ids), 1)
        pair = torch.full(env_ids.shape, 8), torch.full(env_ids.shape, 4.0)
        return {"push": push, "pair": pair}, {}


CLIPPED_SUM = 1 - 2 + 100 + 8 + 0.5


def assert_clipped_for_the_env_alone(steps):
    assert steps["reward"].unique().tolist() == [CLIPPED_SUM]
    assert steps["action"]["push"].unique(dim=0).tolist() == [[5, -5, 100]]
    assert steps["action"]["pair"][1].unique().tolist() == [4]


def test_the_sampler_clips():
    with RolloutSampler([Paid] * 3, Wild(), 2, num_workers=1, eval_env_fns=[Paid]) as sampler:
        assert_clipped_for_the_env_alone(sampler.collect().flat())
        assert sampler.evaluate(1).returns.tolist() == [CLIPPED_SUM]


def test_actors_clip():
    buffer = ReplayBuffer(step_spec(Paid()), 2, episodes="same_step", allow_multiprocess=True)
    with Actors(Paid, Wild(), buffer, max_restarts=0) as actors:
        assert_clipped_for_the_env_alone(actors.get_batch(8, timeout=60)[0])


def test_an_experiments_evaluation_clips():
    assert Evaluator(Paid).mean_return(Wild(), range(2)) == CLIPPED_SUM
