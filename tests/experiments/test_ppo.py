"""PPO's advantages, its distributions and its scaling."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import distributions

from alfbuf import BoundedTensorSpec, TensorSpec
from alfbuf.collect import RolloutSampler
from alfbuf.envs import step_spec
from alfbuf.errors import InvalidValueError
from alfbuf.experiments import PPO
from alfbuf.experiments.agents.ppo import ObservationScaler, RewardScaler
from tests.envs.toys import Counter
from tests.experiments.test_agents import NUMBER, TWO_ACTIONS, ones


def test_it_bootstraps_at_a_time_limit_and_not_at_a_termination():
    agent = PPO(NUMBER, TWO_ACTIONS, lambda *_: Doubling(), gamma=0.5, gae_lambda=0.5)
    env_fns = [lambda: Counter(2, truncates=True), lambda: Counter(2)]
    with RolloutSampler(env_fns, lambda _, __, ids: (ids * 0 + 1, {}), 3, num_workers=0) as sampler:
        advantages, values = agent.advantages(sampler.collect())
    assert values.tolist() == [0, 2, 0] * 2
    # The second step's error is 1 + 2 - 2 at the time limit, and 1 - 2 at the termination.
    assert advantages.tolist() == [2 + 1 / 4, 1, 2, 2 - 1 / 4, -1, 2]


class Doubling(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, observation):
        return 2.0 * observation


def test_a_box_action_is_gaussian_in_units_of_its_bounds():
    torch.manual_seed(0)
    low = [[2, -np.inf], [-3e38, 5]]
    high = [[6, 0], [3e38, 5]]
    agent = PPO(NUMBER, BoundedTensorSpec((2, 2), torch.float32, low, high), ones, log_std=-1)
    inputs = torch.full((4000, 1), 0.5), None, None
    middle = torch.tensor([[4.0, 0], [0, 0]])
    radius = torch.tensor([[2.0, 1], [1, 1]])
    assert agent.policy(True)(*inputs)[0][0].tolist() == [[5, 0.5], [0.5, 0.5]]
    action, extras = agent.policy(False)(*inputs)
    drawn = (action - middle) / radius
    normal = distributions.Normal(0.5, np.exp(-1).item())
    torch.testing.assert_close(drawn.std(0), normal.stddev.expand(2, 2), atol=0.02, rtol=0)
    torch.testing.assert_close(extras["log_prob"], normal.log_prob(drawn).sum((1, 2)))
    torch.testing.assert_close(agent.distribution.entropy(drawn), 4 * normal.entropy())


def test_orthogonal_weights_and_a_limit_on_the_gradient():
    agent = PPO(TensorSpec((3,)), TWO_ACTIONS, orthogonal_init=True, max_gradient_norm=0.5)
    layers = agent.actor.layers[2], agent.actor.layers[-1], agent.critic.layers[-1]
    for layer, gain in zip(layers, [2**0.5, 0.01, 1], strict=True):
        rows = layer.weight / gain
        torch.testing.assert_close(rows @ rows.T, torch.eye(len(rows)))
    agent.descend(1000 * agent.critic.layers[-1].bias.sum())
    assert agent.critic.layers[-1].bias.grad.item() == pytest.approx(0.5)


def test_other_actions_are_refused():
    with pytest.raises(InvalidValueError, match="Box of floats"):
        PPO(NUMBER, BoundedTensorSpec((2,), torch.int64, 0, 3))


def test_observations_are_scaled_by_the_moments_of_all_so_far():
    rng = np.random.default_rng(0)
    seen = {"far": rng.normal(1000, 3, (300, 2)), "whole": rng.integers(9, size=300)}
    seen["far"][:100] -= 5
    scaler = ObservationScaler({"far": TensorSpec((2,)), "whole": TensorSpec((), torch.int64)})
    for part in (slice(1), slice(1, 100), slice(100, 300)):
        scaler.add({name: torch.tensor(values[part]) for name, values in seen.items()})
    scaled = scaler({name: torch.tensor(values) for name, values in seen.items()})
    for name, values in seen.items():
        wanted = (values - values.mean(0)) / values.std(0)
        np.testing.assert_allclose(scaled[name], wanted, atol=1e-3)


def test_rewards_are_scaled_as_stable_baselines3_scales_them():
    envs = VecNormalize(DummyVecEnv([lambda: Counter(7), lambda: Counter(4)]), gamma=0.9)
    envs.reset()
    rewards = torch.randint(1000, (2, 30), generator=torch.Generator().manual_seed(0))
    ends = np.stack([envs.step(column.numpy())[2] for column in rewards.T], 1)
    is_first = torch.tensor(np.insert(ends[:, :-1], 0, True, 1))
    scaler = RewardScaler(0.9)
    for part in (slice(10), slice(10, 30)):
        scaler.add(rewards[:, part].float(), is_first[:, part])
    np.testing.assert_allclose(scaler(rewards), envs.normalize_reward(rewards.numpy()), rtol=1e-4)


class Echo(gymnasium.Env):
    """Shows 1000 or 1001, and pays for the action 20 or 40 in turn, within bounds of 10 and 50."""

    observation_space = gymnasium.spaces.Box(0, 2000, (1,), np.float64)
    action_space = gymnasium.spaces.Box(10, 50, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return np.array([1000.0 + self.side]), {}

    def step(self, action):
        return np.zeros(1), -abs(action[0] - 20 - 20 * self.side), True, False, {}


def test_it_learns_a_box_action_from_observations_that_need_scaling_and_saves_the_scale():
    torch.manual_seed(0)
    spec = step_spec(Echo())
    options = {"learning_rate": 0.01, "epochs": 3, "log_std": -1, "scale_observations": True}
    agent = PPO(spec["observation"], spec["action"], **options, scale_rewards=True)
    loaded = copy.deepcopy(agent)
    with RolloutSampler(
        [Echo] * 16, agent.policy(False), 8, num_workers=0, num_groups=1
    ) as sampler:
        for _ in range(20):
            rollout = sampler.collect()
            fields = set(rollout.steps)
            agent.update(rollout)
    assert set(rollout.steps) == fields
    loaded.load_state_dict(agent.state_dict())
    action, _ = loaded.policy(True)(torch.tensor([[1000.0], [1001.0]]), None, None)
    assert action[:, 0].tolist() == pytest.approx([20, 40], abs=3)
