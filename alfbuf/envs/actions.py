"""Clipping a policy's actions to the bounds of the env's action space."""

import gymnasium
import numpy as np
from gymnasium import spaces

from alfbuf.nest.structure import Nest


def clip_in_place(actions: Nest, space: gymnasium.Space[object]) -> None:
    """Clips the floating arrays ``[B, ...]`` in `actions` to the bounds of one env's `space`.

    A leaf of any other type, dtype or shape is left as it is.
    """
    if isinstance(space, spaces.Dict):
        for key, subspace in space.items():
            clip_in_place(actions[key], subspace)
    elif isinstance(space, spaces.Tuple):
        for index, subspace in enumerate(space):
            clip_in_place(actions[index], subspace)
    elif isinstance(space, spaces.Box) and _is_float_batch(actions, space):
        np.clip(actions, space.low, space.high, out=actions)


def _is_float_batch(actions: object, space: spaces.Box) -> bool:
    if not isinstance(actions, np.ndarray):
        return False
    return bool(actions.dtype.kind == "f" and actions.shape[1:] == space.shape)
