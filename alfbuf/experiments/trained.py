"""The policy that a run has learned, rebuilt from its folder."""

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
from alfbuf.collect.acting import for_policy
from alfbuf.errors import ConfigError, FormatError, InvalidValueError
from alfbuf.experiments.bindings import keeping_bindings, was_called
from alfbuf.experiments.checkpoints import reading_checkpoint
from alfbuf.experiments.config import bindings_of
from alfbuf.experiments.environments import choose_actions, make_env
from alfbuf.experiments.learners import Learner, OffPolicy
from alfbuf.experiments.run_files import BEST, CHECKPOINT
from alfbuf.experiments.run_folder import RunFolder, printable, reading
from alfbuf.nest.structure import Nest, join_path
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_values

# A policy does not depend on these, unless the transforms normalise.
_REPLAY_PARTS = {"OffPolicy.selector", "OffPolicy.transforms", "OffPolicy.limiter"}


def load_learner(
    root_dir: str | Path, best: bool, bindings: Sequence[str] = ()
) -> tuple[Learner, int]:
    """A run's learner without its buffer, and the env steps that it was trained for.

    It replaces gin's bindings with the run's, and then `bindings`.
    """
    bindings = [bindings] if isinstance(bindings, str) else bindings
    folder = RunFolder(root_dir)
    folder.require_run()
    file = folder / (BEST if best else CHECKPOINT)
    with reading_checkpoint(file, with_buffer=False) as state:
        folder.require_config_of(state)
    folder.load_config(bindings)
    with closing(make_env()) as env:
        model: Learner = gin.get_bindings("alfbuf.train").get("learner", OffPolicy)(env)

    needless = _REPLAY_PARTS - ({"OffPolicy.transforms"} if "scaler.mean" in state else set())
    given = {name for binding in bindings for name in bindings_of(binding.strip())}
    if lost := sorted(filter(was_called, folder.left_out() - needless - given)):
        raise ConfigError(
            f"{folder.path} cannot be scored: its config.gin lacks the value of "
            f"{printable(', '.join(lost))}, which was bound from Python"
        )
    if "scaler.mean" in state and getattr(model, "scaler", None) is None:
        raise ConfigError(
            "with these bindings, the agent would see unscaled observations: it was trained with "
            "Normalize, so keep that in OffPolicy.transforms"
        )
    try:
        with reading(file):
            for name, part in model.named_children():  # the agent, and any scaler
                own = {k.partition(".")[2]: v for k, v in state.items() if k.startswith(f"{name}.")}
                part.load_state_dict(own)
    except FormatError as error:
        if not bindings:
            raise
        cause = printable(" ".join(str(error.__context__).split()))
        raise ConfigError(
            f"with these bindings, the agent no longer fits its saved weights: {cause}"
        ) from None
    return model, state["_extra_state"]["steps"]


class _Unknown(torch.Tensor):
    """Stands for an `is_first` that was not given. A policy without memory never looks at it."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise InvalidValueError(
            "this policy remembers earlier steps, so it must know where episodes begin: "
            "pass is_first=True after a reset, and is_first=False otherwise"
        )


class TrainedPolicy:
    """A run's greedy policy, as a function from observations to actions. `load_policy` makes it.

    Attributes:
        module: what it calls, as ``module(observation, is_first, env_ids) -> (action, extras)``
            on batches of tensors. It includes any scaling and frame stacking, but no clipping.
    """

    def __init__(
        self, module: nn.Module, observation_spec: Nest, action_space: gymnasium.Space[Any]
    ) -> None:
        self.module = module
        self._observation_spec = observation_spec
        self._action_space = action_space

    def __call__(self, observation: Nest, is_first: ArrayLike | None = None) -> Any:
        """The action for one env's observation, or the actions for a vector env's.

        Args:
            observation: as the run's env gives it, or a batch of those. Tensors serve too.
            is_first: whether it begins an episode; for a batch, one flag or one for each env. Only
                a policy with memory, such as a frame stack, needs it. Each call of such a policy
                must be for the same envs.

        Returns:
            What the env's ``step`` takes: NumPy values, clipped to the bounds of a ``Box``.

        Raises:
            ShapeError: if `observation` does not fit the env's space.
            InvalidValueError: if the policy has memory, and `is_first` is missing.
        """
        specs = nest.flatten_with_path(self._observation_spec)
        leaves = nest.flatten_up_to(self._observation_spec, observation)
        is_batch = np.ndim(leaves[0]) > specs[0][1].ndim
        count = len(leaves[0]) if is_batch else 1
        outer = (count,) if is_batch else ()
        tensors = []
        for (path, spec), leaf in zip(specs, leaves, strict=True):
            array = as_values(join_path("observation", path), leaf, spec, outer, None)
            tensors.append(for_policy(array).reshape(count, *spec.shape))
        batch = nest.pack_sequence_as(self._observation_spec, tensors)
        actions = choose_actions(self.module, batch, _flags(is_first, count), self._action_space)
        return actions if is_batch else next(iterate(batch_space(self._action_space, 1), actions))


def _flags(is_first: ArrayLike | None, count: int) -> torch.Tensor:
    if is_first is None:
        return torch.zeros(count, dtype=torch.bool).as_subclass(_Unknown)
    outer = (count,) if np.ndim(is_first) else ()
    flags = as_values("is_first", is_first, TensorSpec((), torch.bool), outer, None)
    return for_policy(np.broadcast_to(flags, count))


def load_policy(run_folder: str | Path, best: bool = False) -> TrainedPolicy:
    """The greedy policy of a run, as a function from raw observations to actions.

    It does not read the run's buffer, and leaves gin's bindings and torch's generator as they were.
    It does load the run's config, which may import modules, and makes one env to learn its spaces.

    Args:
        run_folder: the `root_dir` of a run, which may still be going.
        best: takes the agent of the evaluation with the highest return, and not the last one.

    Raises:
        FormatError: if that is no run folder, or its checkpoint is missing or damaged.
        ConfigError: if its config cannot be loaded, or lacks a value that the policy needs.
    """
    with keeping_bindings(), torch.random.fork_rng(devices=[]):
        model, _ = load_learner(run_folder, best)
        module = model.policy(True).eval()
    return TrainedPolicy(module, model.step_spec["observation"], model.action_space)
