import copy
from types import SimpleNamespace

import gin
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch import distributions, nn

from alfbuf import BoundedTensorSpec, TensorSpec
from alfbuf.experiments import DQN, MLP, PPO, SAC, Agent, OffPolicy, load_config
from alfbuf.experiments.environments import Evaluator
from alfbuf.experiments.toy_envs import BitFlip, Catch, goal_reached
from alfbuf.replay import FrameStack, NStep

NUMBER, TWO_ACTIONS = TensorSpec((1,)), BoundedTensorSpec((), torch.int64, 0, 1)


def ones(input_spec, outputs):
    """Every output equals the input."""
    layer = nn.Linear(1, outputs, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def test_dqn_values_its_own_choice_by_the_target_network():
    agent = DQN(NUMBER, TWO_ACTIONS, ones)
    agent.q.network.weight.data = torch.tensor([[2.0], [-1], [1]])  # Q = 1, 3
    agent.target.network.network.weight.data = torch.tensor([[15.0], [5], [-5]])  # Q = 20, 10
    batch = {"observation": torch.ones(2, 1), "next_observation": torch.ones(2, 1)}
    batch |= {"action": torch.tensor([0, 1]), "reward": torch.ones(2)}
    metrics, errors = agent.update({**batch, "discount": torch.tensor([0.5, 0])}, torch.eye(2)[0])
    assert errors.tolist() == [5, 2]
    assert metrics["loss"] == 25 / 2


def test_ppo_bootstraps_at_a_time_limit_and_not_at_a_termination():
    agent = PPO(NUMBER, TWO_ACTIONS, ones, gamma=0.5, gae_lambda=0.5)
    rollout = SimpleNamespace(
        steps={
            "reward": torch.ones(1, 4),
            "truncated": torch.tensor([[False, True, True, False]]),
            "terminated": torch.tensor([[False, False, True, False]]),
        },
        flat=lambda: {"observation": torch.tensor([[1.0], [2], [3], [4]])},
        final_observation=torch.tensor([[10.0], [20]]),
        bootstrap_observation=torch.tensor([[8.0]]),
    )
    # The errors are 1 + 1 - 1, 1 + 5 - 2, 1 - 3 and 1 + 4 - 4. Only the second is carried back.
    assert agent.advantages(rollout)[0].tolist() == [1 + 4 / 4, 4, -2, 1]


def test_sac_gives_the_density_of_its_actions_within_the_bounds():
    torch.manual_seed(0)
    agent = SAC(NUMBER, BoundedTensorSpec((1,), torch.float32, 2, 6), lambda _, n: ones(_, n))
    observation = torch.full((200, 1), -0.5)
    action, log_density = agent.actor.sample(observation)
    gaussian = distributions.Normal(observation, observation.exp())
    squashed = distributions.TransformedDistribution(gaussian, distributions.TanhTransform())
    expected = squashed.log_prob((action - 4) / 2)[:, 0]
    torch.testing.assert_close(log_density, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("hidden", [[], [8], [16, 8]])
def test_sacs_own_gradients_are_autograds(hidden):
    observation = {"a": TensorSpec((3,), torch.float64), "b": TensorSpec((2, 2), torch.int8)}
    action = BoundedTensorSpec((2,), torch.float32, [-1, 2], [3, 2.5])

    def observe():
        return {"a": torch.randn(16, 3).double(), "b": torch.randint(3, (16, 2, 2)).to(torch.int8)}

    def learn(autograd):
        # With 32 numbers in each, torch's generator gives two draws what it gives one of both.
        torch.manual_seed(0)
        agent = SAC(
            observation, action, lambda *sizes: MLP(*sizes, hidden), 0.01, 0.3, 0.4, autograd
        )
        agent.actor.network.layers[-1].bias.data[3] = -10  # so that some are clamped
        for _ in range(3):
            batch = {"observation": observe(), "next_observation": observe()}
            batch |= {"action": torch.rand(16, 2), "reward": torch.randn(16)}
            outcome = agent.update(batch | {"discount": torch.rand(16).round()}, torch.rand(16))
            slopes = {k: v.grad for k, v in agent.named_parameters() if v.requires_grad}
            yield outcome, slopes, copy.deepcopy([*agent.parameters()])
        assert agent._uses_autograd == autograd

    torch.testing.assert_close([*learn(False)], [*learn(True)], rtol=1e-3, atol=2e-5)


def test_sac_leaves_other_networks_and_subclasses_to_autograd():
    class Clipping(SAC):
        pass

    specs = NUMBER, BoundedTensorSpec((1,), torch.float32, -1, 1)
    assert Clipping(*specs)._uses_autograd
    assert SAC(*specs, lambda *sizes: MLP(*sizes, activation=nn.Tanh))._uses_autograd
    load_config("sac_halfcheetah", bindings=["SAC.network=@MLP", "MLP.activation=@ReLU"])
    assert not gin.query_parameter("OffPolicy.agent").scoped_configurable_fn(*specs)._uses_autograd


class Echo(Agent):
    def policy(self, greedy):
        return lambda observation, is_first, env_ids: observation

    def update(self, batch, weights):
        return {}, weights


def test_a_policy_sees_the_stacks_of_gymnasiums_wrapper():
    learner = OffPolicy(
        Catch(), lambda *_: Echo(), transforms=[FrameStack("observation", 3), NStep(1, 0.9)]
    )
    policy = learner.policy(greedy=True)
    envs = gymnasium.vector.SyncVectorEnv(
        [
            lambda n=n: gymnasium.wrappers.FrameStackObservation(
                gymnasium.wrappers.TimeLimit(Catch(), n), 3
            )
            for n in (2, 5)
        ],
        autoreset_mode="SameStep",
    )
    stacks, is_first = envs.reset(seed=0)[0], np.ones(2, bool)
    for _ in range(12):
        seen = policy(torch.tensor(stacks[:, -1]), torch.tensor(is_first), torch.arange(2))
        np.testing.assert_array_equal(seen, stacks)
        stacks, _, terminated, truncated, _ = envs.step(np.array([0, 2]))
        is_first = terminated | truncated


def test_an_evaluation_is_one_whole_episode_from_each_seed():
    def play(seed):
        env, total = gymnasium.make("CartPole-v1"), 1
        observation, _ = env.reset(seed=seed)
        while not any((outcome := env.step(int(observation[2] > 0)))[2:4]):
            observation, total = outcome[0], total + 1
        return total

    load_config("dqn_cartpole")
    mean = Evaluator().mean_return(lambda seen, *_: ((seen[:, 2] > 0).long(), {}), range(3, 7))
    assert mean == np.mean([play(seed) for seed in range(3, 7)])


@pytest.mark.parametrize("env", [BitFlip, Catch])
def test_the_toy_envs_follow_gymnasiums_rules(env):
    check_env(env(), skip_render_check=True)


def test_bit_flip_pays_as_goal_reached_says():
    env = BitFlip()
    observation, _ = env.reset(seed=0)
    rewards = []
    for bit in np.flatnonzero(observation["achieved_goal"] != observation["desired_goal"]):
        observation, reward, terminated, _, _ = env.step(bit)
        assert reward == terminated == goal_reached(*map(torch.tensor, observation.values()))
        rewards.append(reward)
    assert rewards == [0] * (len(rewards) - 1) + [1]
