"""Proximal policy optimization."""

import torch
from torch import nn

from alfbuf import nest
from alfbuf.buffers.data_buffer import DataBuffer
from alfbuf.collect import Rollout
from alfbuf.experiments.agents.agent import (
    Agent,
    Choice,
    Metrics,
    adam,
    count_actions,
    require_finite,
)
from alfbuf.experiments.config import configurable, require_positive
from alfbuf.experiments.networks import MLP, NetworkFactory
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_fraction, as_number


class Categorical(nn.Module):
    def __init__(self, network: nn.Module, greedy: bool) -> None:
        super().__init__()
        self.network, self.greedy = network, greedy

    def forward(self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor) -> Choice:
        log_probs = self.network(observation).log_softmax(1)
        if self.greedy:
            return log_probs.argmax(1), {}
        require_finite("the policy's output", log_probs.exp())
        action = torch.multinomial(log_probs.exp(), 1)
        return action[:, 0], {"log_prob": log_probs.gather(1, action)[:, 0]}


@configurable
class PPO(Agent):
    """PPO with a clipped objective and generalized advantages, for discrete actions.

    Args:
        network: makes the actor and the critic.
        epochs: the passes over each rollout.
        clip: how far from 1 an action's probability ratio is rewarded for moving.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        network: NetworkFactory = MLP,
        learning_rate: float = 3e-4,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        epochs: int = 10,
        batch_size: int = 256,
        clip: float = 0.2,
        entropy_weight: float = 0.0,
    ) -> None:
        super().__init__()
        require_positive("PPO", epochs=epochs, batch_size=batch_size)
        self.actor = network(observation_spec, count_actions(action_spec, "PPO"))
        self.critic = network(observation_spec, 1)
        self.optimizer = adam(self.parameters(), learning_rate)
        self.epochs, self._batch_size = epochs, batch_size
        self._gamma = as_fraction("PPO.gamma", gamma)
        self._gae_lambda = as_fraction("PPO.gae_lambda", gae_lambda)
        self._clip, self._entropy_weight = as_number("PPO.clip", clip), entropy_weight

    def policy(self, greedy: bool) -> nn.Module:
        return Categorical(self.actor, greedy)

    def update(self, rollout: Rollout) -> Metrics:
        """Several passes over one rollout. Returns the metrics of the last minibatch."""
        flat = rollout.flat()
        advantage, value = self.advantages(rollout)
        items = {name: flat[name] for name in ("observation", "action")}
        items["log_prob"] = flat["extras"]["log_prob"]
        items["advantage"] = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        items["return"] = advantage + value
        spec = nest.map_structure(lambda leaf: TensorSpec.from_tensor(leaf, 1), items)
        buffer = DataBuffer(spec, len(value), device=value.device)
        buffer.add_batch(items)
        for _ in range(self.epochs):
            for batch in buffer.batches(self._batch_size):
                loss, entropy = self._learn(batch)
        return {"loss": loss.item(), "entropy": entropy.item()}

    @torch.no_grad()
    def advantages(self, rollout: Rollout) -> tuple[torch.Tensor, torch.Tensor]:
        """Advantages and values, ``[envs * horizon]``. A time limit bootstraps."""
        steps = rollout.steps
        terminated, truncated = steps["terminated"], steps["truncated"]
        value = self.critic(rollout.flat()["observation"]).view(terminated.shape)
        next_value = torch.cat([value[:, 1:], self.critic(rollout.bootstrap_observation)], 1)
        if truncated.any():
            next_value[truncated] = self.critic(rollout.final_observation)[:, 0]
        advantage = steps["reward"] + self._gamma * next_value * ~terminated - value
        carried = self._gamma * self._gae_lambda * ~(terminated | truncated)
        for time in reversed(range(value.shape[1] - 1)):
            advantage[:, time] += carried[:, time] * advantage[:, time + 1]
        return advantage.flatten(), value.flatten()

    def _learn(self, batch: Nest) -> tuple[torch.Tensor, torch.Tensor]:
        """One gradient step. Returns the critic's loss and the policy's entropy."""
        log_probs = self.actor(batch["observation"]).log_softmax(1)
        log_prob = log_probs.gather(1, batch["action"].long()[:, None])[:, 0]
        ratio = torch.exp(log_prob - batch["log_prob"])
        clipped = ratio.clamp(1 - self._clip, 1 + self._clip)
        gain = torch.minimum(ratio * batch["advantage"], clipped * batch["advantage"]).mean()
        entropy = -(log_probs.exp() * log_probs).sum(1).mean()
        loss = (self.critic(batch["observation"])[:, 0] - batch["return"]).square().mean()
        self.descend(loss - gain - self._entropy_weight * entropy)
        return loss, entropy
