"""From gymnasium's spaces to specs."""

from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
import numpy.typing as npt
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from alfbuf import nest
from alfbuf.byte_specs import RaggedSpec, TextSpec, is_object
from alfbuf.envs.rewards import reward_shape
from alfbuf.errors import DTypeError, InvalidValueError
from alfbuf.nest.fields import without_fields
from alfbuf.nest.structure import Nest, join_path
from alfbuf.replay.layouts import FlagSpec, autoreset_mode_of
from alfbuf.specs import BoundedTensorSpec, TensorSpec, as_dtype


def spec_from_space(space: gymnasium.Space[Any]) -> Nest:
    """The nested spec of one element of `space`, with its dtypes and bounds.

    ``Dict`` gives a dict and ``Tuple`` a tuple. ``Box``, ``Discrete``, ``MultiDiscrete`` and
    ``MultiBinary`` give a `BoundedTensorSpec`. ``Text`` gives a `TextSpec`, and a ``Sequence``
    of arrays a `RaggedSpec`.

    Raises:
        InvalidValueError: for any other space.
    """
    return _specs_of(_as_nest(space))


def step_spec(
    env: gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any],
    float_dtype: Any = None,
    exclude: Iterable[str] = (),
    *,
    check_layout: bool = True,
) -> dict[str, Nest]:
    """The spec of one step of a single env, or of one of a vector env's envs.

    Its fields are ``observation``, ``action``, ``reward`` (float32, in the shape of the env's
    ``reward_space`` if it has one), ``terminated`` and ``truncated`` (bool).

    Args:
        float_dtype: the dtype of every floating field, in place of its own.
        exclude: the paths of fields to leave out, such as ``"observation.mission"``.
        check_layout: a `ReplayBuffer` with this spec refuses a layout that does not fit the
            env's autoreset mode. Pass False if you rearrange its steps before you add them.
    """
    if isinstance(env, VectorEnv):
        observation = env.single_observation_space
        action = env.single_action_space
    elif isinstance(env, gymnasium.Env):
        observation = env.observation_space
        action = env.action_space
    else:
        raise InvalidValueError(f"expected a gymnasium Env or VectorEnv, got {env!r}")
    spec = _step_spec(observation, action, reward_shape(env), exclude)
    if float_dtype is not None:
        spec = _with_floats(spec, as_dtype(float_dtype))
    if check_layout and (mode := autoreset_mode_of(env)):
        spec |= {name: FlagSpec(mode) for name in ("terminated", "truncated") if name in spec}
    return spec


def step_spec_of(*spaces_and_reward_shape: Any) -> dict[str, Nest]:
    """The spec of a step that lies in arrays, as those of a vector env or an agent do."""
    return require_fixed(_step_spec(*spaces_and_reward_shape))


def require_fixed(spec: dict[str, Nest]) -> dict[str, Nest]:
    for path, leaf in reversed(nest.flatten_with_path(spec)):  # the observation before the action
        if is_object(leaf):
            kind = "Text" if isinstance(leaf, TextSpec) else "Sequence"
            raise InvalidValueError(
                f"the space of {path!r} is {kind}, which has no fixed shape and dtype. A buffer "
                "can store it, but here it has to be left out with a wrapper"
            )
    return spec


def _step_spec(
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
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
    return {name: _specs_of(part, name) for name, part in without_fields(step, paths).items()}


def _as_nest(space: gymnasium.Space[Any]) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: _as_nest(part) for key, part in space.items()}
    return tuple(map(_as_nest, space)) if isinstance(space, spaces.Tuple) else space


def _specs_of(parts: Nest, root: str = "") -> Nest:
    def spec_of(path: str, part: Any) -> TensorSpec:
        return part if isinstance(part, TensorSpec) else _leaf_spec(part, join_path(root, path))

    return nest.map_structure_with_path(spec_of, parts)


def _with_floats(spec: dict[str, Nest], dtype: torch.dtype) -> dict[str, Nest]:
    if not dtype.is_floating_point:
        raise DTypeError(f"float_dtype must be a floating dtype, got {dtype}")

    def retyped(leaf: TensorSpec) -> TensorSpec:
        return leaf.replace(dtype=dtype) if leaf.dtype.is_floating_point else leaf

    return dict(nest.map_structure(retyped, spec))


def _leaf_spec(space: gymnasium.Space[Any], path: str) -> TensorSpec:
    where = f"the space of {path!r}" if path else "the space"
    match space:
        case spaces.Text():
            return TextSpec()
        case spaces.Sequence():
            item = _leaf_spec(space.feature_space, path)
            if is_object(item):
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


def _compact(bound: npt.NDArray[Any]) -> Any:
    """One number for a bound that is the same everywhere, as an image's is."""
    return bound.flat[0] if bound.size and np.all(bound == bound.flat[0]) else bound
