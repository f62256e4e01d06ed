import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch import distributions, nn

from alfbuf import BoundedTensorSpec, TensorSpec
from alfbuf.experiments import DQN, SAC, Agent, OffPolicy, load_config
from alfbuf.experiments.environments import Evaluator
from alfbuf.experiments.toy_envs import BitFlip, Catch, goal_reached
from alfbuf.replay import FrameStack, NStep

NUMBER = TensorSpec((1,))
TWO_ACTIONS = BoundedTensorSpec((), torch.int64, 0, 1)
ONE_REAL = BoundedTensorSpec((1,), torch.float32, -1, 1)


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


def test_sac_gives_the_density_of_its_actions_within_the_bounds():
    torch.manual_seed(0)
    agent = SAC(NUMBER, BoundedTensorSpec((1,), torch.float32, 2, 6), lambda _, n: ones(_, n))
    observation = torch.full((200, 1), -0.5)
    action, log_density = agent.actor.sample(observation)
    gaussian = distributions.Normal(observation, observation.exp())
    squashed = distributions.TransformedDistribution(gaussian, distributions.TanhTransform())
    expected = squashed.log_prob((action - 4) / 2)[:, 0]
    torch.testing.assert_close(log_density, expected, atol=1e-3, rtol=0)


def sac_batch():
    batch = {name: torch.randn(8, 1) for name in ("observation", "next_observation", "action")}
    return batch | {"reward": torch.randn(8), "discount": torch.full((8,), 0.9)}


def test_sac_heeds_hooks_and_frozen_layers():
    agent = SAC(NUMBER, ONE_REAL)
    frozen = [agent.actor.network.layers[0], agent.critic[0].layers[0]]
    for layer in frozen:
        layer.requires_grad_(False)
    agent.critic[1].layers[0].weight.register_hook(torch.zeros_like)
    before = copy.deepcopy(dict(agent.named_parameters()))
    for _ in range(2):
        agent.update(sac_batch(), torch.ones(8))
    still = {name for name, now in agent.named_parameters() if torch.equal(now, before[name])}
    assert {name for name in still if not name.startswith("target")} == {
        "actor.network.layers.0.weight",
        "actor.network.layers.0.bias",
        "critic.0.layers.0.weight",
        "critic.0.layers.0.bias",
        "critic.1.layers.0.weight",
    }


def test_the_loss_of_sacs_actor_does_not_train_its_critics():
    agent = SAC(NUMBER, ONE_REAL)
    agent.update(sac_batch(), torch.zeros(8))  # the weights switch the critics' own loss off
    assert not any(weight.grad.any() for weight in agent.critic.parameters())
    assert all(weight.grad.any() for weight in agent.actor.parameters())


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
    stacks = envs.reset(seed=0)[0]
    is_first = np.ones(2, bool)
    for _ in range(12):
        seen = policy(torch.tensor(stacks[:, -1]), torch.tensor(is_first), torch.arange(2))
        np.testing.assert_array_equal(seen, stacks)
        stacks, _, terminated, truncated, _ = envs.step(np.array([0, 2]))
        is_first = terminated | truncated


def test_an_evaluation_is_one_whole_episode_from_each_seed():
    def play(seed):
        env = gymnasium.make("CartPole-v1")
        total = 1
        observation, _ = env.reset(seed=seed)
        while not any((outcome := env.step(int(observation[2] > 0)))[2:4]):
            observation = outcome[0]
            total = total + 1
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
