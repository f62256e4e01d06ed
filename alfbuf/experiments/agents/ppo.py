"""Proximal policy optimization."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import nn

from alfbuf import nest
from alfbuf.collect import Rollout, gae
from alfbuf.experiments.agents.agent import (
    Agent,
    Metrics,
    PolicyOutput,
    adam,
    count_actions,
    require_finite,
)
from alfbuf.experiments.configurables import configurable, require_positive
from alfbuf.experiments.networks import MLP, NetworkFactory
from alfbuf.nest.structure import Nest
from alfbuf.specs import BoundedTensorSpec
from alfbuf.store.inputs import as_fraction, as_number

# Envs write "no bound" as infinity, or as a number near the largest that a float holds.
LARGEST_REAL_BOUND = 1e9
# Scaled observations and rewards are clipped to this many standard deviations.
SCALED_LIMIT = 10.0
# This keeps a division by a standard deviation finite.
EPSILON = 1e-8


class Categorical(nn.Module):
    """The distribution of a ``Discrete`` action. The actor's outputs are its logits.

    Like `Gaussian`, it has methods that take the actor's outputs ``[B, outputs]``. `mode` and
    `sample` return actions, `log_prob` returns ``[B]``, and `entropy` the mean over the batch.
    """

    def __init__(self, action_spec: Nest) -> None:
        super().__init__()
        self.outputs = count_actions(action_spec, "PPO without a Box of floats")

    def mode(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.argmax(1)

    def sample(self, outputs: torch.Tensor) -> torch.Tensor:
        probabilities = outputs.softmax(1)
        require_finite("the policy's output", probabilities)
        return torch.multinomial(probabilities, 1)[:, 0]

    def log_prob(self, outputs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return outputs.log_softmax(1).gather(1, action.long()[:, None])[:, 0]

    def entropy(self, outputs: torch.Tensor) -> torch.Tensor:
        log_probs = outputs.log_softmax(1)
        return -(log_probs.exp() * log_probs).sum(1).mean()


class Gaussian(nn.Module):
    """The distribution of a ``Box`` action. The actor's outputs are its mean.

    It works in units in which the bounds are -1 and 1, so that one set of settings suits any
    `Box`. A dimension without two real bounds keeps its own units. The standard deviation is
    learned, and is the same in every state.
    """

    middle: torch.Tensor
    radius: torch.Tensor

    def __init__(self, action_spec: BoundedTensorSpec, log_std: float) -> None:
        super().__init__()
        self.outputs = action_spec.numel
        self.shape = action_spec.shape
        self.log_std = nn.Parameter(torch.full((self.outputs,), log_std))
        low = torch.tensor(action_spec.minimum).float().expand(self.shape).flatten()
        high = torch.tensor(action_spec.maximum).float().expand(self.shape).flatten()
        is_bounded = (low > -LARGEST_REAL_BOUND) & (low < high) & (high < LARGEST_REAL_BOUND)
        middle = torch.where(is_bounded, (high + low) / 2, 0)
        radius = torch.where(is_bounded, (high - low) / 2, 1)
        self.register_buffer("middle", middle, persistent=False)
        self.register_buffer("radius", radius, persistent=False)

    def mode(self, outputs: torch.Tensor) -> torch.Tensor:
        return (self.middle + self.radius * outputs).view(len(outputs), *self.shape)

    def sample(self, outputs: torch.Tensor) -> torch.Tensor:
        require_finite("the policy's output", outputs)
        return self.mode(outputs + self.log_std.exp() * torch.randn_like(outputs))

    def log_prob(self, outputs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        unit_action = (action.float().reshape_as(outputs) - self.middle) / self.radius
        noise = (unit_action - outputs) / self.log_std.exp()
        return (-0.5 * (noise.square() + math.log(2 * math.pi)) - self.log_std).sum(1)

    def entropy(self, outputs: torch.Tensor) -> torch.Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()


class RunningMoments(nn.Module):
    """The mean and variance of all samples so far. They are buffers, so checkpoints have them."""

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    @property
    def std(self) -> torch.Tensor:
        return (self.variance + EPSILON).sqrt()

    def add(self, samples: torch.Tensor) -> None:
        """Merges the moments of `samples`, ``[B, *shape]``, into the running ones."""
        variance, mean = torch.var_mean(samples.float(), 0, correction=0)
        self.count += len(samples)
        share = len(samples) / self.count
        variance_of_means = share * (1 - share) * (mean - self.mean).square()
        self.variance += share * (variance - self.variance) + variance_of_means
        self.mean += share * (mean - self.mean)


class ObservationScaler(nn.Module):
    """Brings each number of an observation to a mean of 0 and a standard deviation of 1."""

    def __init__(self, observation_spec: Nest) -> None:
        super().__init__()
        specs = nest.flatten(observation_spec)
        self.moments = nn.ModuleList(RunningMoments(spec.shape) for spec in specs)

    def add(self, observations: Nest) -> None:
        for moments, leaf in self._moments_and_leaves(observations):
            moments.add(leaf)

    def forward(self, observations: Nest) -> Nest:
        scaled = [
            ((leaf.float() - moments.mean) / moments.std).clamp(-SCALED_LIMIT, SCALED_LIMIT)
            for moments, leaf in self._moments_and_leaves(observations)
        ]
        return nest.pack_sequence_as(observations, scaled)

    def _moments_and_leaves(
        self, observations: Nest
    ) -> Iterator[tuple[RunningMoments, torch.Tensor]]:
        moments = cast(Iterable[RunningMoments], self.moments)
        return zip(moments, nest.flatten(observations), strict=True)


class RewardScaler(nn.Module):
    """Divides rewards by the standard deviation of their discounted sum."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.moments = RunningMoments(())
        self._gamma = gamma
        self._sums = torch.zeros(())  # each env's discounted sum in its current episode

    def add(self, rewards: torch.Tensor, is_first: torch.Tensor) -> None:
        """Counts the rewards ``[envs, horizon]`` of the rollout that follows the last one added."""
        sums = []
        for reward, begins in zip(rewards.unbind(1), is_first.unbind(1), strict=True):
            self._sums = torch.where(begins, reward, reward + self._gamma * self._sums)
            sums.append(self._sums)
        self.moments.add(torch.cat(sums))

    def forward(self, rewards: torch.Tensor) -> torch.Tensor:
        return (rewards / self.moments.std).clamp(-SCALED_LIMIT, SCALED_LIMIT)


def initialize_orthogonally(network: nn.Module, last_gain: float) -> None:
    """Gives each linear or convolutional layer orthogonal weights, and biases of zero."""
    layers = [each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer in layers:
        gain = last_gain if layer is layers[-1] else math.sqrt(2)
        nn.init.orthogonal_(layer.weight, gain)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


class Policy(nn.Module):
    """PPO's policy, which takes raw observations. The exploring one has the extra ``log_prob``."""

    def __init__(self, agent: "PPO", greedy: bool) -> None:
        super().__init__()
        self.observation_scaler = agent.observation_scaler
        self.actor = agent.actor
        self.distribution = agent.distribution
        self.greedy = greedy

    def forward(
        self, observation: Nest, is_first: torch.Tensor, env_ids: torch.Tensor
    ) -> PolicyOutput:
        outputs = self.actor(self.observation_scaler(observation))
        if self.greedy:
            return self.distribution.mode(outputs), {}
        action = self.distribution.sample(outputs)
        return action, {"log_prob": self.distribution.log_prob(outputs, action)}


@configurable
class PPO(Agent):
    """PPO with a clipped objective and generalized advantages, for ``Discrete`` or ``Box`` actions.

    Args:
        observation_spec: the nested spec of one observation.
        action_spec: the spec of one action, which must be ``Discrete`` or a ``Box`` of floats.
        network: makes the actor and the critic, as ``network(input_spec, outputs)``.
        learning_rate: Adam's learning rate.
        gamma: the discount.
        gae_lambda: the lambda of generalized advantage estimation.
        epochs: the passes over each rollout.
        batch_size: the steps in a minibatch.
        clip: how far from 1 an action's probability ratio is rewarded for moving.
        entropy_weight: the weight of the policy's entropy in the objective.
        scale_observations: whether the networks see observations that are standardised by running
            statistics. Those are saved, and every policy of the agent applies them. Leave it off
            for `ConvNet`, which scales images itself.
        scale_rewards: whether to learn from rewards that are divided by the running standard
            deviation of their discounted sum, which is saved too. It changes no score.
        log_std: the initial log standard deviation of a ``Box`` action, in units of half its range.
        orthogonal_init: whether to draw the networks' initial weights anew, as orthogonal matrices.
            The actor's last layer is then small, so that the first policy prefers no action.
        max_gradient_norm: if given, a longer gradient is shortened to this.

    Raises:
        InvalidValueError: if the actions are of another kind, or a setting is out of range.
        ConfigError: if `epochs` or `batch_size` is below 1.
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
        scale_observations: bool = False,
        scale_rewards: bool = False,
        log_std: float = 0.0,
        orthogonal_init: bool = False,
        max_gradient_norm: float | None = None,
    ) -> None:
        super().__init__()
        require_positive("PPO", epochs=epochs, batch_size=batch_size)
        self.epochs = epochs
        self._batch_size = batch_size
        self._gamma = as_fraction("PPO.gamma", gamma)
        self._gae_lambda = as_fraction("PPO.gae_lambda", gae_lambda)
        self._clip = as_number("PPO.clip", clip)
        self._entropy_weight = entropy_weight
        if max_gradient_norm is not None:
            self.max_gradient_norm = as_number("PPO.max_gradient_norm", max_gradient_norm, 1e-30)

        self.distribution: Categorical | Gaussian
        if isinstance(action_spec, BoundedTensorSpec) and not action_spec.is_discrete:
            self.distribution = Gaussian(action_spec, as_number("PPO.log_std", log_std, -20, 20))
        else:
            self.distribution = Categorical(action_spec)
        self.actor = network(observation_spec, self.distribution.outputs)
        self.critic = network(observation_spec, 1)
        if orthogonal_init:
            initialize_orthogonally(self.actor, last_gain=0.01)
            initialize_orthogonally(self.critic, last_gain=1)
        self.observation_scaler = (
            ObservationScaler(observation_spec) if scale_observations else nn.Identity()
        )
        self.reward_scaler = RewardScaler(self._gamma) if scale_rewards else nn.Identity()
        self.optimizer = adam(self.parameters(), learning_rate)

    def policy(self, greedy: bool) -> nn.Module:
        return Policy(self, greedy)

    def update(self, rollout: Rollout) -> Metrics:
        """Makes `epochs` passes over one rollout, with a gradient step for each minibatch.

        Args:
            rollout: the steps that this agent's exploring policy has just taken. It is not changed.

        Returns:
            The critic's ``loss`` and the policy's ``entropy`` on the last minibatch.

        Raises:
            StateError: if a loss is NaN or infinite.
        """
        steps = rollout.steps
        # The statistics move first, so that the networks are trained with those that they act with.
        if isinstance(self.observation_scaler, ObservationScaler):
            self.observation_scaler.add(rollout.flat()["observation"])
        if isinstance(self.reward_scaler, RewardScaler):
            self.reward_scaler.add(steps["reward"], steps["is_first"])

        advantage, value = self.advantages(rollout)
        advantage = advantage.view_as(steps["reward"])
        value = value.view_as(steps["reward"])
        training_data = copy.copy(rollout)
        training_data.steps = {
            "observation": self.observation_scaler(steps["observation"]),
            "is_first": steps["is_first"],
            "action": steps["action"],
            "log_prob": steps["extras"]["log_prob"],
            "advantage": (advantage - advantage.mean()) / (advantage.std(correction=0) + EPSILON),
            "return": advantage + value,
        }
        for _ in range(self.epochs):
            for batch in training_data.minibatches(self._batch_size):
                loss, entropy = self._step_on_minibatch(batch)
        return {"loss": loss.item(), "entropy": entropy.item()}

    @torch.no_grad()
    def advantages(self, rollout: Rollout) -> tuple[torch.Tensor, torch.Tensor]:
        """Estimates the advantage and the value of each step, with the current critic.

        Args:
            rollout: the steps. At a time limit, the estimate bootstraps from the last observation.

        Returns:
            The advantages and the values, each ``[envs * horizon]``.
        """
        steps = rollout.steps
        values = self._value(rollout.flat()["observation"]).view(steps["reward"].shape)
        advantages, _ = gae(
            self.reward_scaler(steps["reward"]),
            values,
            rollout.next_values(self._value),
            steps["terminated"],
            steps["truncated"],
            self._gamma,
            self._gae_lambda,
        )
        return advantages.flatten(), values.flatten()

    def _value(self, observation: Nest) -> torch.Tensor:
        value: torch.Tensor = self.critic(self.observation_scaler(observation))
        return value

    def _step_on_minibatch(self, batch: Nest) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes one gradient step. Returns the critic's loss and the policy's entropy."""
        outputs = self.actor(batch["observation"])
        log_prob = self.distribution.log_prob(outputs, batch["action"])
        ratio = torch.exp(log_prob - batch["log_prob"])
        clipped = ratio.clamp(1 - self._clip, 1 + self._clip)
        advantage = batch["advantage"]
        objective = torch.minimum(ratio * advantage, clipped * advantage).mean()
        entropy = self.distribution.entropy(outputs)
        value = self.critic(batch["observation"])[:, 0]
        critic_loss = (value - batch["return"]).square().mean()
        self.descend(critic_loss - objective - self._entropy_weight * entropy)
        return critic_loss, entropy
