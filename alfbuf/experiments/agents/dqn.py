"""Double DQN."""

from collections.abc import Callable
from typing import Self

import torch
from torch import nn

from alfbuf.experiments.agents.agent import Agent, Choice, Metrics, Target, adam, count_actions
from alfbuf.experiments.config import configurable
from alfbuf.experiments.networks import MLP, NetworkFactory
from alfbuf.nest.structure import Nest
from alfbuf.store.inputs import as_fraction


class Dueling(nn.Module):
    """Reads a network's first output as the state's value, and the others as advantages."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, observation: Nest) -> torch.Tensor:
        outputs: torch.Tensor = self.network(observation)
        value = outputs[:, :1]
        advantages = outputs[:, 1:]
        return advantages + (value - advantages.mean(1, keepdim=True))


class EpsilonGreedy(nn.Module):
    """Epsilon is a buffer, so that it reaches the actors with the weights."""

    epsilon: torch.Tensor

    def __init__(self, q: nn.Module, epsilon: torch.Tensor) -> None:
        super().__init__()
        self.q = q
        self.register_buffer("epsilon", epsilon)

    def forward(self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor) -> Choice:
        values = self.q(observation)
        best: torch.Tensor = values.argmax(1)
        if not self.epsilon:
            return best, {}
        explores = torch.rand(len(best), device=best.device) < self.epsilon
        return torch.where(explores, torch.randint_like(best, values.shape[1]), best), {}


@configurable
class DQN(Agent):
    """Dueling double DQN. The discount and the number of steps come with the batch, from `NStep`.

    Args:
        network: makes the Q network.
        target_rate: how far the target network moves to the Q network at each update.
        final_epsilon: the share of random actions falls from 1 to this,
        exploration_updates: over this many updates.
    """

    epsilon: torch.Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        network: NetworkFactory = MLP,
        learning_rate: float = 1e-3,
        target_rate: float = 0.02,
        final_epsilon: float = 0.05,
        exploration_updates: int = 1000,
    ) -> None:
        super().__init__()
        self.q = Dueling(network(observation_spec, 1 + count_actions(action_spec, "DQN")))
        self.target = Target(self.q)
        self.optimizer = adam(self.q.parameters(), learning_rate)
        self.register_buffer("epsilon", torch.ones((), dtype=torch.float64))
        self._target_rate = as_fraction("DQN.target_rate", target_rate)
        self._final_epsilon = as_fraction("DQN.final_epsilon", final_epsilon)
        self._epsilon_step = (1 - final_epsilon) / max(exploration_updates, 1)

    def policy(self, greedy: bool) -> nn.Module:
        return EpsilonGreedy(self.q, torch.zeros(()) if greedy else self.epsilon)

    def update(self, batch: Nest, weights: torch.Tensor) -> tuple[Metrics, torch.Tensor]:
        """One gradient step. Returns metrics, and each sample's absolute TD error."""
        with torch.no_grad():
            best = self.q(batch["next_observation"]).argmax(1, keepdim=True)
            next_value = self.target.network(batch["next_observation"]).gather(1, best)[:, 0]
            target = batch["reward"] + batch["discount"] * next_value
        value = self.q(batch["observation"]).gather(1, batch["action"].long()[:, None])[:, 0]
        loss = (weights * (value - target).square()).mean()
        metrics = {"loss": loss.item()}  # later, this would wait for a device to finish the step
        self.descend(loss)
        self.target.follow(self._target_rate)
        epsilon = max(self.epsilon.item() - self._epsilon_step, self._final_epsilon)
        self.epsilon.fill_(epsilon)
        return metrics | {"epsilon": epsilon}, (value.detach() - target).abs()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Epsilon stays on the host, which reads it at each update. Some devices lack its dtype."""

        def sparing_epsilon(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor is self.epsilon else fn(tensor)

        super()._apply(sparing_epsilon, recurse)  # type: ignore[no-untyped-call]
        return self
