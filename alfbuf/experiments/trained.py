"""Rebuilding the policy that a run has learned from the run's folder."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import gin
import gymnasium
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import ArrayLike
from torch import nn

from alfbuf import nest
from alfbuf.collect.acting import copy_to_tensor
from alfbuf.errors import ConfigError, FormatError, InvalidValueError, ShapeError
from alfbuf.experiments.bindings import owner_was_called
from alfbuf.experiments.checkpoints import (
    COUNTS_KEY,
    PROGRESS_KEY,
    StateDict,
    entries_under,
    reading_checkpoint,
)
from alfbuf.experiments.config import bindings_of
from alfbuf.experiments.environments import choose_actions, make_env
from alfbuf.experiments.file_errors import reading
from alfbuf.experiments.gin_internals import temporary_config
from alfbuf.experiments.learners import Learner, OffPolicy
from alfbuf.experiments.messages import one_line, printable
from alfbuf.experiments.run_files import BEST, CHECKPOINT
from alfbuf.experiments.run_folder import RunFolder
from alfbuf.nest.structure import Nest, join_path
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_values


class TrainedPolicy:
    """A run's greedy policy, as a function from observations to actions. `load_policy` makes it.

    Args:
        module: the greedy policy.
        observation_spec: the nested spec of one env's observation.
        action_space: one env's action space.

    Attributes:
        module: it is called as ``module(observation, is_first, env_ids) -> (action, extras)`` on
            batches of tensors. It includes any scaling and frame stacking, but no clipping.
    """

    def __init__(
        self, module: nn.Module, observation_spec: Nest, action_space: gymnasium.Space[Any]
    ) -> None:
        self.module = module
        self._observation_spec = observation_spec
        self._action_space = action_space

    def __call__(self, observation: Nest, is_first: ArrayLike | None = None) -> Nest:
        """Returns the action for one env's observation, or the actions for a vector env's.

        Args:
            observation: an observation as the run's env gives it, or a batch of those with leaves
                ``[B, ...]``. Its leaves may also be tensors.
            is_first: whether the observation begins an episode. For a batch, give one flag for all
                or flags ``[B]``. Only a policy with memory, such as a frame stack, needs it. Each
                call of such a policy must be for the same envs.

        Returns:
            What the env's ``step`` takes: NumPy values, clipped to the bounds of a ``Box``.

        Raises:
            ShapeError: if `observation` does not fit the env's space, or `is_first` the batch.
            InvalidValueError: if the policy has memory, and `is_first` is missing, or if
                `observation` is the whole tuple that the env's ``reset`` or ``step`` returned.
        """
        if _ends_with_dict(observation) and not _ends_with_dict(self._observation_spec):
            raise InvalidValueError(
                "the policy takes only the observation, and this tuple also has the env's info: "
                "unpack it, as in observation, info = env.reset()"
            )
        specs = nest.flatten_with_path(self._observation_spec)
        leaves = nest.flatten_up_to(self._observation_spec, observation)
        first_path, first_spec = specs[0]
        is_batch = _count_axes(join_path("observation", first_path), leaves[0]) > first_spec.ndim
        num_envs = len(leaves[0]) if is_batch else 1
        batch_shape = (num_envs,) if is_batch else ()

        tensors = []
        for (path, spec), leaf in zip(specs, leaves, strict=True):
            array = as_values(join_path("observation", path), leaf, spec, batch_shape, None)
            tensors.append(copy_to_tensor(array).reshape(num_envs, *spec.shape))
        batch = nest.pack_sequence_as(self._observation_spec, tensors)
        flags = _as_is_first(is_first, num_envs)
        actions = choose_actions(self.module, batch, flags, self._action_space)
        if is_batch:
            return actions
        return next(iterate(batch_space(self._action_space, 1), actions))


def _ends_with_dict(value: object) -> bool:
    """Returns whether `value` is a tuple whose last item is a dict, as an env's results are."""
    return isinstance(value, tuple) and len(value) > 0 and isinstance(value[-1], dict)


def _count_axes(name: str, value: ArrayLike) -> int:
    try:
        return np.ndim(value)
    except ValueError as error:
        raise ShapeError(f"{name}: expected one regular array: {error}") from None


class _MissingIsFirst(torch.Tensor):
    """Stands for an `is_first` that was not given, and raises if the policy uses it."""

    @classmethod
    def __torch_function__(cls, *arguments: object, **options: object) -> NoReturn:
        raise InvalidValueError(
            "this policy remembers earlier steps, so it must know where episodes begin: "
            "pass is_first=True after a reset, and is_first=False otherwise"
        )


def _as_is_first(is_first: ArrayLike | None, num_envs: int) -> torch.Tensor:
    """Returns the caller's flag or flags as a bool tensor ``[num_envs]``."""
    if is_first is None:
        return torch.zeros(num_envs, dtype=torch.bool).as_subclass(_MissingIsFirst)
    shape = (num_envs,) if _count_axes("is_first", is_first) else ()
    flags = as_values("is_first", is_first, TensorSpec((), torch.bool), shape, None)
    return copy_to_tensor(np.broadcast_to(flags, num_envs))


def load_policy(run_folder: str | Path, best: bool = False) -> TrainedPolicy:
    """Returns the greedy policy of a run, as a function from raw observations to actions.

    It does not read the run's buffer, and leaves gin's bindings and torch's generator as they were.
    It does load the run's config, which may import modules, and makes one env to learn its spaces.

    Args:
        run_folder: the `root_dir` of a run, which may still be going.
        best: whether to take the agent of the evaluation with the highest return, and not the
            last one.

    Raises:
        FormatError: if that is no run folder, or its checkpoint is missing or damaged.
        StateError: if config.gin no longer matches the checkpoint.
        ConfigError: if the config cannot be loaded, or lacks a value that the policy needs.
    """
    with temporary_config(), torch.random.fork_rng(devices=[]):
        learner, _ = load_learner(run_folder, best)
        module = learner.policy(greedy=True).eval()
    return TrainedPolicy(module, learner.step_spec["observation"], learner.action_space)


def load_learner(
    root_dir: str | Path, best: bool, bindings: Sequence[str] = ()
) -> tuple[Learner, int]:
    """Returns a run's learner without its buffer, and the env steps that it was trained for.

    It replaces gin's bindings with the run's, and then applies `bindings`.
    """
    if isinstance(bindings, str):
        bindings = [bindings]
    folder = RunFolder(root_dir)
    folder.require_run()
    file = folder / (BEST if best else CHECKPOINT)
    with reading_checkpoint(file, with_buffer=False) as state:
        folder.require_config_file_intact(state[PROGRESS_KEY]["bindings"])
    folder.load_config(bindings)
    with closing(make_env()) as env:
        make_learner = gin.get_bindings("alfbuf.train").get("learner", OffPolicy)
        learner: Learner = make_learner(env)

    was_normalized = "scaler.mean" in state
    _require_needed_bindings(folder, bindings, was_normalized)
    if was_normalized and getattr(learner, "scaler", None) is None:
        raise ConfigError(
            "with these bindings, the agent would see unscaled observations: it was trained with "
            "Normalize, so keep that in OffPolicy.transforms"
        )
    _load_weights(learner, state, file, has_new_bindings=bool(bindings))
    return learner, state[COUNTS_KEY]["steps"]


def _require_needed_bindings(
    folder: RunFolder, bindings: Sequence[str], was_normalized: bool
) -> None:
    """Raises `ConfigError` if the env or the agent needs a value that config.gin could not hold.

    The env and the learner must have been made, since that shows which configurables they use.
    """
    missing = folder.unrecorded_bindings()
    # A policy does not depend on how the buffer is sampled, unless a transform scales its input.
    missing -= {"OffPolicy.selector", "OffPolicy.limiter"}
    if not was_normalized:
        missing.discard("OffPolicy.transforms")
    for binding in bindings:
        missing.difference_update(bindings_of(binding.strip()))
    needed = sorted(name for name in missing if owner_was_called(name))
    if needed:
        raise ConfigError(
            f"{folder.path} cannot be scored: its config.gin lacks the value of "
            f"{printable(', '.join(needed))}, which was bound from Python"
        )


def _load_weights(learner: Learner, state: StateDict, file: Path, has_new_bindings: bool) -> None:
    """Loads the agent and any scaler. A misfit is blamed on new bindings, or else on `file`."""
    try:
        with reading(file):
            for name, child in learner.named_children():
                child.load_state_dict(entries_under(f"{name}.", state))
    except FormatError as error:
        if not has_new_bindings:
            raise
        cause = printable(one_line(error.__context__))
        raise ConfigError(
            f"with these bindings, the agent no longer fits its saved weights: {cause}"
        ) from None
