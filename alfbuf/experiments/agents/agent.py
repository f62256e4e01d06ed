"""What the training loops ask of an agent, and what the agents have in common."""

import abc
import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import nn

from alfbuf.errors import InvalidValueError, StateError
from alfbuf.experiments.agents.optimizers import (
    OPTIMIZERS_KEY,
    find_optimizers,
    load_optimizers,
    save_optimizers,
)
from alfbuf.experiments.checkpoints import StateDict
from alfbuf.nest.structure import Nest
from alfbuf.specs import BoundedTensorSpec
from alfbuf.store.inputs import as_number

Metrics: TypeAlias = dict[str, float]
# A policy's actions, and its extras by name.
PolicyOutput: TypeAlias = tuple[Nest, dict[str, torch.Tensor]]


class Agent(nn.Module, abc.ABC):
    """The base of agents. A learner builds one as ``agent(observation_spec, action_spec)``.

    A subclass defines `policy`, and an ``update`` for the learner that it is meant for:

    - For `OffPolicy`, ``update(batch, weights) -> (metrics, priorities)``. The importance weights
      and the new priorities are tensors ``[B]``.
    - For `OnPolicy`, ``update(rollout) -> metrics``, which gets a `Rollout`.

    ``metrics`` is a dict of numbers, whose means go into metrics.csv.

    The ``state_dict`` has every optimizer and learning-rate scheduler that the agent holds: as an
    attribute, or inside a list, a dict, a submodule or another object. Make them in ``__init__``.

    Attributes:
        optimizer: the optimizer that `descend` steps.
        max_gradient_norm: if it is not None, `descend` shortens a longer gradient to this.
        extras_spec: optional, for `OffPolicy`. It is a dict with a spec for each of the extras that
            the exploring policy gives, such as its recurrent state. They become fields of a batch.
    """

    optimizer: torch.optim.Optimizer
    max_gradient_norm: float | None = None
    update: Callable[..., Any]  # Its signature depends on the learner.

    @abc.abstractmethod
    def policy(self, greedy: bool) -> nn.Module:
        """Returns a module that chooses actions, and that shares the agent's weights.

        The module is called as ``policy(observation, is_first, env_ids) -> (action, extras)``.
        All of those have a row for each env, ``[B, ...]``, and ``extras`` is a dict.

        Args:
            greedy: True for the policy that is scored, and False for the one that explores.
        """

    def descend(self, loss: torch.Tensor) -> None:
        """Takes one step of `optimizer` down the gradient of a loss.

        Args:
            loss: a scalar tensor.

        Raises:
            StateError: if `loss` is NaN or infinite, or if the agent has no `optimizer`. No weight
                changes then.
        """
        if getattr(self, "optimizer", None) is None:
            raise StateError(
                f"descend steps self.optimizer, and {type(self).__name__} has none: set it in "
                "__init__, as in self.optimizer = torch.optim.Adam(self.parameters())"
            )
        require_finite("the loss", loss)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        if self.max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters(), self.max_gradient_norm)
        self.optimizer.step()

    def get_extra_state(self) -> StateDict:
        return {OPTIMIZERS_KEY: save_optimizers(self)}

    def set_extra_state(self, state: StateDict) -> None:
        states = state.get(OPTIMIZERS_KEY)
        if states is None:
            # A run folder of format 1 held only `self.optimizer`, and did not say by which path.
            paths = [path for path, each in find_optimizers(self).items() if each is self.optimizer]
            states = dict.fromkeys(paths, state["optimizer"])
        load_optimizers(self, states)


class Target(nn.Module):
    """A target network: a copy that gets no gradients, and follows the original slowly."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self._pairs = list(zip(self.network.parameters(), network.parameters(), strict=True))

    @torch.no_grad()
    def follow(self, rate: float) -> None:
        """Moves each weight the share `rate` of the way to the original's."""
        for own, original in self._pairs:
            own.lerp_(original, rate)


def adam(parameters: Iterable[nn.Parameter], learning_rate: float) -> torch.optim.Adam:
    """Returns a fused Adam, after checking that `learning_rate` is a number from 0 up."""
    return torch.optim.Adam(parameters, as_number("learning_rate", learning_rate), fused=True)


def require_finite(name: str, values: torch.Tensor) -> None:
    """Raises a `StateError` that mentions `name` if any of `values` is NaN or infinite."""
    if not values.isfinite().all():
        raise StateError(
            f"{name} is NaN or infinite, so training stopped without saving; "
            "check the env's rewards and observations, and the learning rate"
        )


def count_actions(action_spec: Nest, agent_name: str) -> int:
    """Returns the size of a ``Discrete`` action space, and refuses any other for `agent_name`."""
    if not (
        isinstance(action_spec, BoundedTensorSpec)
        and action_spec.is_discrete
        and action_spec.shape == ()
        and action_spec.minimum == 0
    ):
        raise InvalidValueError(
            f"{agent_name} needs Discrete actions from 0; the env has {action_spec}"
        )
    return int(action_spec.maximum) + 1
