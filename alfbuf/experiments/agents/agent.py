"""What the training loops ask of an agent, and what the agents have in common."""

import abc
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from alfbuf.errors import InvalidValueError, StateError
from alfbuf.experiments.agents.optimizers import (
    OPTIMIZERS,
    find_optimizers,
    load_optimizers,
    save_optimizers,
)
from alfbuf.nest.structure import Nest
from alfbuf.specs import BoundedTensorSpec
from alfbuf.store.inputs import as_number

Metrics = dict[str, float]
Choice = tuple[Nest, dict[str, torch.Tensor]]  # an action, and extras


class Agent(nn.Module, abc.ABC):
    """The base of agents. A loop builds one as ``agent(observation_spec, action_spec)``.

    For `OffPolicy`, define ``update(batch, weights) -> (metrics, priorities)``. For `OnPolicy`,
    define ``update(rollout) -> metrics``. `metrics` is a dict of numbers for metrics.csv.

    The ``state_dict`` has every optimizer and learning-rate scheduler that the agent holds: as an
    attribute, or inside a list, a dict, a submodule or another object. Make them in ``__init__``.

    Attributes:
        optimizer: the one that `descend` steps.
        max_gradient_norm: if it is not None, `descend` shortens a longer gradient to this.
        extras_spec: optional, for `OffPolicy`. It is a dict with a spec for each of the extras that
            the exploring policy gives, such as its recurrent state. They become fields of a batch.
    """

    optimizer: torch.optim.Optimizer
    max_gradient_norm: float | None = None

    @abc.abstractmethod
    def policy(self, greedy: bool) -> nn.Module:
        """A module that shares the agent's weights. The greedy one is scored; the other explores.

        It is called as ``policy(observation, is_first, env_ids) -> (action, extras)``.
        """

    def descend(self, loss: torch.Tensor) -> None:
        """One step of the optimizer. A loss that is not finite raises, and changes nothing."""
        require_finite("the loss", loss)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        if self.max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters(), self.max_gradient_norm)
        self.optimizer.step()

    def get_extra_state(self) -> dict[str, Any]:
        return {OPTIMIZERS: save_optimizers(self)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        states = state.get(OPTIMIZERS)
        if states is None:  # format 1 held only `optimizer`, which may have another name too
            paths = [path for path, each in find_optimizers(self).items() if each is self.optimizer]
            states = dict.fromkeys(paths, state["optimizer"])
        load_optimizers(self, states)


class Target(nn.Module):
    """A copy of a network that trails behind it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self._pairs = list(zip(self.network.parameters(), network.parameters(), strict=True))

    @torch.no_grad()
    def follow(self, rate: float) -> None:
        """Moves that share of the way to the original."""
        for own, original in self._pairs:
            own.lerp_(original, rate)


def adam(parameters: Iterable[nn.Parameter], learning_rate: float) -> torch.optim.Adam:
    return torch.optim.Adam(parameters, as_number("learning_rate", learning_rate), fused=True)


def require_finite(name: str, values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise StateError(
            f"{name} is NaN or infinite, so training stopped without saving; "
            "check the env's rewards and observations, and the learning rate"
        )


def count_actions(action_spec: Nest, agent: str) -> int:
    """The size of a ``Discrete`` action space."""
    if not (
        isinstance(action_spec, BoundedTensorSpec)
        and action_spec.is_discrete
        and action_spec.shape == ()
        and action_spec.minimum == 0
    ):
        raise InvalidValueError(f"{agent} needs Discrete actions from 0; the env has {action_spec}")
    return int(action_spec.maximum) + 1
