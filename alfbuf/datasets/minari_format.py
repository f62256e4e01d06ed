"""What the importer and the exporter of Minari's datasets share.

In Minari, an episode of n steps has n + 1 observations and infos, and n of everything else.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest, join_path
from alfbuf.specs import TensorSpec
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    import gymnasium

INFOS = "infos"  # the field of a buffer that holds a dataset's infos

Episode = TypeVar("Episode")


def spec_of_space(space: "gymnasium.Space[Any]", path: str) -> Nest:
    """Returns the nest of specs for a space's values. `path` names the space in an error."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: spec_of_space(part, join_path(path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(spec_of_space(part, join_path(path, i)) for i, part in enumerate(space))
    if space.shape is None:
        raise InvalidValueError(f"the space of {path!r} has no fixed shape and dtype: {space!r}")
    return TensorSpec(space.shape, space.dtype)


def holds_exactly(dtype: torch.dtype, values: Array) -> bool:
    """Returns whether no value would change on becoming `dtype`."""
    target = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array_equal(values.astype(target), values, equal_nan=True)


def with_blank_row(values: Array) -> Array:
    """Returns `values` with one more row at the end: zeros, or an empty text."""
    blank = "" if values.dtype.hasobject else 0
    return np.concatenate([values, np.full((1, *values.shape[1:]), blank, values.dtype)])


def with_progress_bar(
    episodes: Iterable[Episode], total: int, dataset_id: str, is_shown: bool
) -> Iterable[Episode]:
    from tqdm import tqdm

    counted: Iterable[Episode] = tqdm(
        episodes, desc=dataset_id, total=total, unit="episode", disable=not is_shown
    )
    return counted
