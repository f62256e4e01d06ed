"""Recurrent PPO on a task that needs memory, beside the same agent without any.

A sign at the start of a corridor says which of the two doors at its end is the right one. An agent
that forgets the sign can only guess, and wins half of its episodes.

Run ``python examples/recurrent_ppo.py [SEED]``.
"""

import sys

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from alfbuf.collect import Rollout, RolloutSampler, gae

ENVS = 32
HORIZON = 32
ROLLOUTS = 20
EPOCHS = 4
SEQUENCES = 64  # in a minibatch
LENGTH = 12  # of a sequence, and so the most steps that a gradient reaches back
HIDDEN = 32
GAMMA = 0.99
LAM = 0.95
CLIP = 0.2


class Corridor(gymnasium.Env):
    """Shows the sign, then from 3 to 7 steps of nothing, and then the doors."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))  # left sign, right sign, doors
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right_door = self.np_random.integers(2)
        self.steps_to_doors = self.np_random.integers(4, 9)
        return np.eye(3, dtype=np.float32)[self.right_door], {}

    def step(self, action):
        has_chosen = self.steps_to_doors == 0
        reward = float(has_chosen and action == self.right_door)
        self.steps_to_doors -= 1
        observation = np.array([0, 0, self.steps_to_doors == 0], np.float32)
        return observation, reward, bool(has_chosen), False, {}


class Network(nn.Module):
    def __init__(self, has_memory: bool) -> None:
        super().__init__()
        self.has_memory = has_memory
        self.gru = nn.GRU(3, HIDDEN, batch_first=True)
        self.actor = nn.Linear(HIDDEN, 2)
        self.critic = nn.Linear(HIDDEN, 1)

    def forward(self, observations: torch.Tensor, first_state: torch.Tensor) -> torch.Tensor:
        """The state after each step, ``[B, T, HIDDEN]``, from ``[B, T, 3]`` and ``[B, HIDDEN]``."""
        if self.has_memory:
            return self.gru(observations, first_state[None])[0]
        each_alone = observations.flatten(0, 1)[:, None]
        return self.gru(each_alone)[0].view(*observations.shape[:2], HIDDEN)

    def value(self, observation: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        return self.critic(self(observation[:, None], state)[:, 0])


class Policy:
    """Keeps each env's recurrent state, and records it with each step."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.states = torch.zeros(2 * ENVS, HIDDEN)  # the evaluation's envs follow the others

    def __call__(self, observation: torch.Tensor, is_first: torch.Tensor, env_ids: torch.Tensor):
        state = torch.where(is_first[:, None], 0, self.states[env_ids])
        next_state = self.network(observation[:, None], state)[:, 0]
        self.states[env_ids] = next_state
        choices = Categorical(logits=self.network.actor(next_state))
        action = choices.sample()
        extras = {
            "log_prob": choices.log_prob(action),
            "value": self.network.critic(next_state)[:, 0],
            "state": state,
            "next_state": next_state,
        }
        return action, extras


def learn(network: Network, optimizer: torch.optim.Optimizer, rollout: Rollout) -> None:
    steps = rollout.steps
    next_values = rollout.next_values(network.value, steps["extras"]["next_state"])
    advantages, steps["return"] = gae(
        steps["reward"],
        steps["extras"]["value"],
        next_values,
        steps["terminated"],
        steps["truncated"],
        GAMMA,
        LAM,
    )
    steps["advantage"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    for _ in range(EPOCHS):
        for batch in rollout.minibatches(SEQUENCES, LENGTH):
            states = network(batch["observation"], batch["first_state"])
            choices = Categorical(logits=network.actor(states))
            ratio = torch.exp(choices.log_prob(batch["action"]) - batch["extras"]["log_prob"])
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.minimum(ratio * batch["advantage"], clipped * batch["advantage"])
            error = network.critic(states)[..., 0] - batch["return"]
            losses = 0.5 * error.square() - gain - 0.01 * choices.entropy()
            optimizer.zero_grad()
            losses[batch["mask"]].mean().backward()
            optimizer.step()


def share_of_wins(has_memory: bool, seed: int) -> float:
    """Trains an agent, and plays 1,000 new episodes with it."""
    torch.manual_seed(seed)
    network = Network(has_memory)
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    env_fns = [Corridor] * ENVS
    with RolloutSampler(
        env_fns, Policy(network), HORIZON, num_workers=0, num_groups=1, eval_env_fns=env_fns
    ) as sampler:
        for _ in range(ROLLOUTS):
            learn(network, optimizer, sampler.collect())
        return float(sampler.evaluate(1000).returns.mean())


if __name__ == "__main__":
    torch.set_num_threads(1)
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    with_memory = share_of_wins(True, seed)
    without_memory = share_of_wins(False, seed)
    print(f"episodes won: {with_memory:.1%} with memory, {without_memory:.1%} without")
    assert with_memory > without_memory + 0.3
