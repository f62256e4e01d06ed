"""Soft actor-critic."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from alfbuf.errors import InvalidValueError
from alfbuf.experiments.agents.agent import Agent, Metrics, PolicyOutput, Target, adam
from alfbuf.experiments.configurables import configurable
from alfbuf.experiments.networks import MLP, NetworkFactory
from alfbuf.nest.structure import Nest
from alfbuf.specs import BoundedTensorSpec, TensorSpec
from alfbuf.store.inputs import as_fraction, as_number

LOG_STD_BOUNDS = (-10, 2)
TANH_MARGIN = 1e-6  # This keeps the log density finite where tanh is flat.


class SquashedGaussian(nn.Module):
    """SAC's policy: a Gaussian that is put through tanh, and stretched to the action's bounds.

    `network` gives the mean, and then the log standard deviation. The greedy policy takes the mean.
    """

    middle: torch.Tensor
    radius: torch.Tensor

    def __init__(self, network: nn.Module, action_spec: BoundedTensorSpec, greedy: bool) -> None:
        super().__init__()
        self.network = network
        self.greedy = greedy
        self.dtype = action_spec.dtype
        low = torch.tensor(action_spec.minimum)
        high = torch.tensor(action_spec.maximum)
        self.register_buffer("middle", ((high + low) / 2).float(), persistent=False)
        self.register_buffer("radius", ((high - low) / 2).float(), persistent=False)

    def forward(
        self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor
    ) -> PolicyOutput:
        if self.greedy:
            mean, _ = self.network(observation).chunk(2, 1)
            action = self.middle + self.radius * torch.tanh(mean)
        else:
            action, _ = self.sample(observation)
        return action.to(self.dtype), {}

    def sample(self, observation: Nest) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns actions ``[B, size]``, and their log densities ``[B]`` before the stretch."""
        mean, log_std = self.network(observation).chunk(2, 1)
        log_std = log_std.clamp(*LOG_STD_BOUNDS)
        noise = torch.randn_like(mean)
        squashed = torch.tanh(mean + log_std.exp() * noise)
        log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        log_density = log_gaussian - torch.log(1 - squashed.square() + TANH_MARGIN)
        return self.middle + self.radius * squashed, log_density.sum(1)


class TwinCritic(nn.ModuleList):
    """Two Q networks. SAC trusts the lower of their values."""

    def forward(self, observation: Nest, action: torch.Tensor) -> torch.Tensor:
        """Returns both networks' values, ``[B, 2]``."""
        return torch.cat([critic((observation, action)) for critic in self], 1)


@contextlib.contextmanager
def _not_training(network: nn.Module) -> Iterator[None]:
    """Lets gradients of what the block computes pass through `network`, but not into its weights.

    Weights that were frozen before stay frozen afterwards.
    """
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    for weight in trained:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trained:
            weight.requires_grad_(True)


@configurable
class SAC(Agent):
    """Soft actor-critic, with a learned temperature. Use it with ``NStep(1, gamma)``.

    Args:
        observation_spec: the nested spec of one observation.
        action_spec: the spec of one action, which must be a flat ``Box`` with finite bounds.
        network: makes the actor and each critic, as ``network(input_spec, outputs)``. A critic's
            input is the pair ``(observation, action)``.
        learning_rate: Adam's learning rate, for the actor, the critics and the temperature.
        target_rate: the share of the way to the critics that their targets move at each update.
        temperature: the initial weight of the entropy. It is tuned until the entropy is -1 for each
            dimension of the action.

    Raises:
        InvalidValueError: if the actions are of another kind, or a setting is out of range.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        network: NetworkFactory = MLP,
        learning_rate: float = 3e-4,
        target_rate: float = 0.005,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        if not (
            isinstance(action_spec, BoundedTensorSpec)
            and not action_spec.is_discrete
            and action_spec.ndim == 1
            and np.isfinite(action_spec.maximum - action_spec.minimum).all()
        ):
            raise InvalidValueError(f"SAC needs a flat, bounded Box; the env has {action_spec}")
        actor = network(observation_spec, 2 * action_spec.numel)
        self.actor = SquashedGaussian(actor, action_spec, greedy=False)
        critic_spec = (observation_spec, TensorSpec(action_spec.shape))
        self.critic = TwinCritic(network(critic_spec, 1) for _ in range(2))
        temperature = as_number("SAC.temperature", temperature, 1e-30)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.optimizer = adam(self.parameters(), learning_rate)
        self.target = Target(self.critic)
        self._action_spec = action_spec
        self._target_entropy = -action_spec.numel
        self._target_rate = as_fraction("SAC.target_rate", target_rate)

    def policy(self, greedy: bool) -> nn.Module:
        policy = SquashedGaussian(self.actor.network, self._action_spec, greedy)
        return policy.to(self.log_temperature.device)

    def update(self, batch: Nest, weights: torch.Tensor) -> tuple[Metrics, torch.Tensor]:
        """Takes one gradient step, and moves the target networks.

        Args:
            batch: transitions from `NStep`, with leaves ``[B, ...]``. It must have ``observation``,
                ``action``, ``reward``, ``discount`` and ``next_observation``.
            weights: the importance weight of each sample, ``[B]``.

        Returns:
            The metrics ``loss`` (the critics'), ``entropy`` and ``temperature``, and each sample's
            absolute TD error, ``[B]``, as the mean over the two critics.

        Raises:
            StateError: if the loss is NaN or infinite.
        """
        temperature = math.exp(self.log_temperature.item())

        with torch.no_grad():
            next_action, next_log_density = self.actor.sample(batch["next_observation"])
            next_value = self.target.network(batch["next_observation"], next_action).amin(1)
            next_value = next_value - temperature * next_log_density
            target = batch["reward"] + batch["discount"] * next_value
        errors = self.critic(batch["observation"], batch["action"]) - target[:, None]
        critic_loss = (weights[:, None] * errors.square()).mean()

        action, log_density = self.actor.sample(batch["observation"])
        with _not_training(self.critic):
            value = self.critic(batch["observation"], action).amin(1)
        actor_loss = (temperature * log_density - value).mean()

        entropy = -log_density.detach().mean().item()
        temperature_loss = self.log_temperature * (entropy - self._target_entropy)

        # Each loss reaches only its own weights, so one step of one optimizer serves all three.
        self.descend(critic_loss + actor_loss + temperature_loss)
        self.target.follow(self._target_rate)
        metrics = {"loss": critic_loss.item(), "entropy": entropy, "temperature": temperature}
        return metrics, errors.detach().abs().mean(1)
