"""Making specs from gymnasium's spaces."""

from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from alfbuf import nest
from alfbuf.byte_specs import RaggedSpec, TextSpec, is_ragged_or_text
from alfbuf.envs.rewards import reward_shape
from alfbuf.errors import DTypeError, InvalidValueError
from alfbuf.nest.fields import without_fields
from alfbuf.nest.structure import Nest, join_path
from alfbuf.replay.layouts import FlagSpec, autoreset_mode_of
from alfbuf.specs import BoundedTensorSpec, TensorSpec, as_dtype
from alfbuf.system.memory import Array


def spec_from_space(space: gymnasium.Space[object]) -> Nest:
    """Returns the nested spec of one element of `space`, with its dtypes and bounds.

    ``Dict`` gives a dict and ``Tuple`` a tuple. ``Box``, ``Discrete``, ``MultiDiscrete`` and
    ``MultiBinary`` give a `BoundedTensorSpec`. ``Text`` gives a `TextSpec`, and a ``Sequence``
    of arrays a `RaggedSpec`.

    Args:
        space: a gymnasium space.

    Returns:
        A spec, or a nest of specs, with no batch axis.

    Raises:
        InvalidValueError: for any other kind of space.
        DTypeError: if a buffer cannot store the space's dtype.
    """
    return _specs_of(_as_nest(space))


def step_spec(
    env: gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any],
    float_dtype: torch.dtype | npt.DTypeLike | None = None,
    exclude: Iterable[str] = (),
    *,
    check_layout: bool = True,
) -> dict[str, Nest]:
    """Returns the spec of one step of an env.

    Args:
        env: a gymnasium env or vector env. For a vector env, the spec describes one of its envs.
        float_dtype: the dtype of every floating field, in place of its own.
        exclude: the paths of fields to leave out, such as ``"observation.mission"``.
        check_layout: a `ReplayBuffer` with this spec refuses a layout that does not fit the
            env's autoreset mode. Pass False if you rearrange its steps before you add them.

    Returns:
        A dict of specs with no batch axis. Its fields are ``observation``, ``action``, ``reward``
        (float32, in the shape of the env's ``reward_space`` if it has one), ``terminated`` and
        ``truncated`` (bool).

    Raises:
        InvalidValueError: if `env` is no env, or has a space that `spec_from_space` refuses.
        DTypeError: if `float_dtype` is not a floating dtype.
    """
    if isinstance(env, VectorEnv):
        observation_space = env.single_observation_space
        action_space = env.single_action_space
    elif isinstance(env, gymnasium.Env):
        observation_space = env.observation_space
        action_space = env.action_space
    else:
        raise InvalidValueError(f"expected a gymnasium Env or VectorEnv, got {env!r}")
    spec = _step_spec(observation_space, action_space, reward_shape(env), exclude)
    if float_dtype is not None:
        spec = _with_float_dtype(spec, as_dtype(float_dtype))
    mode = autoreset_mode_of(env) if check_layout else None
    if mode:
        # The flags' specs carry the autoreset mode to the buffer, which checks its layout by it.
        spec |= {name: FlagSpec(mode) for name in ("terminated", "truncated") if name in spec}
    return spec


def fixed_size_step_spec(
    observation_space: gymnasium.Space[object],
    action_space: gymnasium.Space[object],
    reward_shape: tuple[int, ...] = (),
) -> dict[str, Nest]:
    """Returns the spec of a step that has to fit into arrays. It raises for Text and Sequence."""
    return require_fixed(_step_spec(observation_space, action_space, reward_shape))


def require_fixed(spec: dict[str, Nest]) -> dict[str, Nest]:
    """Returns `spec`, or raises if one of its fields has no fixed shape and dtype."""
    # The paths are sorted, so in reverse the observation is reported before the action.
    for path, leaf in reversed(nest.flatten_with_path(spec)):
        if is_ragged_or_text(leaf):
            kind = "Text" if isinstance(leaf, TextSpec) else "Sequence"
            raise InvalidValueError(
                f"the space of {path!r} is {kind}, which has no fixed shape and dtype. A buffer "
                "can store it, but here it has to be left out with a wrapper"
            )
    return spec


def _step_spec(
    observation_space: gymnasium.Space[object],
    action_space: gymnasium.Space[object],
    reward_shape: tuple[int, ...] = (),
    exclude: Iterable[str] = (),
) -> dict[str, Nest]:
    step = {
        "observation": _as_nest(observation_space),
        "action": _as_nest(action_space),
        "reward": TensorSpec(reward_shape, torch.float32),
        "terminated": TensorSpec((), torch.bool),
        "truncated": TensorSpec((), torch.bool),
    }
    paths = [exclude] if isinstance(exclude, str) else list(exclude)
    # Fields are left out before they are converted, since their spaces may have no spec.
    kept = without_fields(step, paths)
    return {name: _specs_of(field, name) for name, field in kept.items()}


def _as_nest(space: gymnasium.Space[object]) -> Nest:
    """Turns ``Dict`` and ``Tuple`` spaces into dicts and tuples, with spaces as their leaves."""
    if isinstance(space, spaces.Dict):
        return {key: _as_nest(subspace) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_nest(subspace) for subspace in space)
    return space


def _specs_of(nested_spaces: Nest, root: str = "") -> Nest:
    """Replaces each space in a nest by its spec. `root` is the nest's path in error messages."""

    def spec_of(path: str, leaf: TensorSpec | gymnasium.Space[object]) -> TensorSpec:
        if isinstance(leaf, TensorSpec):
            return leaf
        return _leaf_spec(leaf, join_path(root, path))

    return nest.map_structure_with_path(spec_of, nested_spaces)


def _with_float_dtype(spec: dict[str, Nest], dtype: torch.dtype) -> dict[str, Nest]:
    if not dtype.is_floating_point:
        raise DTypeError(f"float_dtype must be a floating dtype, got {dtype}")

    def retyped(leaf: TensorSpec) -> TensorSpec:
        return leaf.replace(dtype=dtype) if leaf.dtype.is_floating_point else leaf

    return dict(nest.map_structure(retyped, spec))


def _leaf_spec(space: gymnasium.Space[object], path: str) -> TensorSpec:
    """Returns the spec of a space that is neither a ``Dict`` nor a ``Tuple``."""
    where = f"the space of {path!r}" if path else "the space"
    match space:
        case spaces.Text():
            return TextSpec()
        case spaces.Sequence():
            item = _leaf_spec(space.feature_space, path)
            if is_ragged_or_text(item):
                raise InvalidValueError(f"{where} is a Sequence of items that have no fixed size")
            return RaggedSpec(item.shape, item.dtype)
        case spaces.Box():
            low = space.low
            high = space.high
        case spaces.Discrete():
            low = np.asarray(space.start)
            high = np.asarray(space.start + (space.n - 1))
        case spaces.MultiDiscrete():
            low = space.start
            high = space.start + (space.nvec - 1)
        case spaces.MultiBinary():
            low = np.asarray(0)
            high = np.asarray(1)
        case _:
            raise InvalidValueError(
                f"{where} is {type(space).__name__}, which has no fixed shape and dtype: "
                f"{space!r}. Use Box, Discrete, MultiDiscrete, MultiBinary, Text, a "
                "Sequence of arrays, or a Dict or Tuple of them"
            )
    try:
        return BoundedTensorSpec(space.shape or (), space.dtype, _compact(low), _compact(high))
    except DTypeError as error:
        raise DTypeError(f"{where}: {error}") from None


def _compact(bound: Array) -> npt.ArrayLike:
    """Returns one number if the bound is the same everywhere, as an image's is, or else `bound`."""
    if bound.size and np.all(bound == bound.flat[0]):
        number: np.generic = bound.flat[0]
        return number
    return bound
