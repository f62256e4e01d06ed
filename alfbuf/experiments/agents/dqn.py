"""Double DQN."""

from collections.abc import Callable
from typing import Self

import torch
from torch import nn

from alfbuf.experiments.agents.agent import (
    Agent,
    Metrics,
    PolicyOutput,
    Target,
    adam,
    count_actions,
)
from alfbuf.experiments.configurables import configurable
from alfbuf.experiments.networks import MLP, NetworkFactory
from alfbuf.nest.structure import Nest
from alfbuf.store.inputs import as_fraction


class Dueling(nn.Module):
    """Gives Q values ``[B, actions]`` from a network's outputs ``[B, 1 + actions]``.

    The first output is the state's value, and the others are the actions' advantages.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, observation: Nest) -> torch.Tensor:
        outputs: torch.Tensor = self.network(observation)
        value = outputs[:, :1]
        advantages = outputs[:, 1:]
        return advantages + (value - advantages.mean(1, keepdim=True))


class EpsilonGreedy(nn.Module):
    """Takes a random action with the probability `epsilon`, and otherwise the best one by `q`.

    `epsilon` is a buffer of the module, so that it reaches the actors with the weights.
    """

    epsilon: torch.Tensor

    def __init__(self, q: nn.Module, epsilon: torch.Tensor) -> None:
        super().__init__()
        self.q = q
        self.register_buffer("epsilon", epsilon)

    def forward(
        self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor
    ) -> PolicyOutput:
        values = self.q(observation)
        best: torch.Tensor = values.argmax(1)
        if not self.epsilon:
            return best, {}
        explores = torch.rand(len(best), device=best.device) < self.epsilon
        random_action = torch.randint_like(best, values.shape[1])
        return torch.where(explores, random_action, best), {}


@configurable
class DQN(Agent):
    """Dueling double DQN. The discount and the number of steps come with the batch, from `NStep`.

    Args:
        observation_spec: the nested spec of one observation.
        action_spec: the spec of one action, which must be ``Discrete`` and start at 0.
        network: makes the Q network, as ``network(input_spec, outputs)``.
        learning_rate: Adam's learning rate.
        target_rate: the share of the way to the Q network that the target network moves at each
            update.
        final_epsilon: the share of random actions falls in a straight line from 1 to this.
        exploration_updates: the number of updates that this fall takes.

    Raises:
        InvalidValueError: if the actions are not ``Discrete``, or a setting is out of range.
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
        """Takes one gradient step, and moves the target network.

        Args:
            batch: transitions from `NStep`, with leaves ``[B, ...]``. It must have ``observation``,
                ``action``, ``reward``, ``discount`` and ``next_observation``.
            weights: the importance weight of each sample, ``[B]``.

        Returns:
            The metrics ``loss`` and ``epsilon``, and each sample's absolute TD error, ``[B]``.

        Raises:
            StateError: if the loss is NaN or infinite.
        """
        with torch.no_grad():
            next_action = self.q(batch["next_observation"]).argmax(1, keepdim=True)
            next_values = self.target.network(batch["next_observation"])
            next_value = next_values.gather(1, next_action)[:, 0]
            target = batch["reward"] + batch["discount"] * next_value
        value = self.q(batch["observation"]).gather(1, batch["action"].long()[:, None])[:, 0]
        loss = (weights * (value - target).square()).mean()
        metrics = {"loss": loss.item()}  # After `descend`, this would wait for the whole step.
        self.descend(loss)
        self.target.follow(self._target_rate)
        epsilon = max(self.epsilon.item() - self._epsilon_step, self._final_epsilon)
        self.epsilon.fill_(epsilon)
        return metrics | {"epsilon": epsilon}, (value.detach() - target).abs()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Keeps ``to`` and its kin from moving or casting epsilon.

        The host reads epsilon at each update, and some devices have no float64.
        """

        def unless_epsilon(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor is self.epsilon else fn(tensor)

        super()._apply(unless_epsilon, recurse)  # type: ignore[no-untyped-call]
        return self
