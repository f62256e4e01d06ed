"""Keeping a policy's actions within what the env says that it takes."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from alfbuf.nest.structure import Nest


def clip_in_place(actions: Nest, space: gymnasium.Space[Any]) -> None:
    """Clips the floating arrays ``[B, ...]`` in `actions` to the bounds of one env's `space`."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            clip_in_place(actions[key], part)
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            clip_in_place(actions[index], part)
    elif isinstance(space, spaces.Box) and _is_float_batch(actions, space):
        np.clip(actions, space.low, space.high, out=actions)


def _is_float_batch(actions: Nest, space: spaces.Box) -> bool:
    if not isinstance(actions, np.ndarray):
        return False
    return bool(actions.dtype.kind == "f" and actions.shape[1:] == space.shape)
