"""From gymnasium's spaces to specs."""

from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from alfbuf.errors import DTypeError, InvalidValueError
from alfbuf.nest.structure import Nest, join_path
from alfbuf.specs import BoundedTensorSpec, TensorSpec


def spec_from_space(space: gymnasium.Space[Any]) -> Nest:
    """The nested spec of one element of `space`, with its dtypes and bounds.

    ``Dict`` gives a dict and ``Tuple`` a tuple. ``Box``, ``Discrete``, ``MultiDiscrete`` and
    ``MultiBinary`` give a `BoundedTensorSpec`.

    Raises:
        InvalidValueError: for any other space, since its elements have no fixed shape.
    """
    return named_spec(space, "")


def step_spec(env: gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]) -> dict[str, Nest]:
    """The spec of one step of a single env, or of one of a vector env's envs.

    Its fields are ``observation``, ``action``, ``reward`` (float32), ``terminated`` and
    ``truncated`` (bool).
    """
    if isinstance(env, VectorEnv):
        return step_spec_of(env.single_observation_space, env.single_action_space)
    if isinstance(env, gymnasium.Env):
        return step_spec_of(env.observation_space, env.action_space)
    raise InvalidValueError(f"expected a gymnasium Env or VectorEnv, got {env!r}")


def step_spec_of(
    observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]
) -> dict[str, Nest]:
    return {
        "observation": named_spec(observation_space, "observation"),
        "action": named_spec(action_space, "action"),
        "reward": TensorSpec((), torch.float32),
        "terminated": TensorSpec((), torch.bool),
        "truncated": TensorSpec((), torch.bool),
    }


def named_spec(space: gymnasium.Space[Any], path: str) -> Nest:
    """`spec_from_space`, with `path` before the names in its errors."""
    where = f"the space of {path!r}" if path else "the space"
    match space:
        case spaces.Dict():
            return {key: named_spec(part, join_path(path, key)) for key, part in space.items()}
        case spaces.Tuple():
            return tuple(named_spec(part, join_path(path, i)) for i, part in enumerate(space))
        case spaces.Box():
            low, high = space.low, space.high
        case spaces.Discrete():
            low, high = np.asarray(space.start), np.asarray(space.start + (space.n - 1))
        case spaces.MultiDiscrete():
            low, high = space.start, space.start + (space.nvec - 1)
        case spaces.MultiBinary():
            low, high = np.asarray(0), np.asarray(1)
        case _:
            raise InvalidValueError(
                f"{where} is {type(space).__name__}, which has no fixed shape and dtype: "
                f"{space!r}. Use Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple "
                "of them"
            )
    try:
        return BoundedTensorSpec(space.shape or (), space.dtype, _compact(low), _compact(high))
    except DTypeError as error:
        raise DTypeError(f"{where}: {error}") from None


def _compact(bound: npt.NDArray[Any]) -> Any:
    """One number for a bound that is the same everywhere, as an image's is."""
    return bound.flat[0] if bound.size and np.all(bound == bound.flat[0]) else bound
