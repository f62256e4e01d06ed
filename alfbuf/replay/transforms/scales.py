"""Turns the fixed statistics that a user gives `Normalize` into centers and spreads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from alfbuf.errors import FieldError, InvalidValueError, ShapeError
from alfbuf.limits import MAX_DEPTH
from alfbuf.nest.records import from_config, named_items
from alfbuf.nest.structure import Nest, children, is_nested, join_path, too_deep
from alfbuf.replay.moments import FixedScales
from alfbuf.store.record import Record, is_within
from alfbuf.system.memory import Array

# The statistics of one leaf, by names such as "mean" and "std".
_LeafStatistics: TypeAlias = Mapping[str, object]

# The names that each mode needs in those.
_NAMES_BY_MODE = {"standard": ("mean", "std"), "range": ("min", "max"), "quantile": ("quantiles",)}


class Scale(NamedTuple):
    """How one leaf is scaled. It holds only plain values, so that a file can store it as JSON.

    Attributes:
        path: the path of the leaf.
        mode: the mode of `Normalize` for which the centers and spreads were worked out.
        shape: the shape of the statistics, which broadcasts to that of the leaf.
        centers: the value to subtract from each number, flattened.
        spreads: the value to divide each number by, flattened.
    """

    path: str
    mode: str
    shape: tuple[int, ...]
    centers: tuple[float, ...]
    spreads: tuple[float, ...]


def as_mode(name: str, value: object) -> str:
    if not (isinstance(value, str) and value in _NAMES_BY_MODE):
        raise InvalidValueError(f"{name} must be one of {[*_NAMES_BY_MODE]}, got {value!r:.80}")
    return value


def as_scales(
    statistics: Nest, fields: Sequence[str], mode: str, min_spread: float
) -> tuple[Scale, ...]:
    """Checks the `statistics` of a `Normalize`, and returns a `Scale` for each leaf in `fields`.

    `statistics` is either a user's nest, or what this function returned earlier. That comes back
    when a `Normalize` is copied or loaded, and in a file its tuples have become lists.
    """
    statistics = from_config(statistics)
    if type(statistics) in (list, tuple) and all(_is_stored_scale(each) for each in statistics):
        scales = [
            Scale(path, mode, tuple(shape), tuple(centers), tuple(spreads))
            for path, stored_mode, shape, centers, spreads in statistics
            if stored_mode == mode
        ]
    else:
        by_path = dict(_find_leaf_statistics(statistics, "", _NAMES_BY_MODE[mode], depth=0))
        if "" in by_path and len(fields) == 1:  # They are one leaf's, with no nest around them.
            by_path = {fields[0]: by_path[""]}
        scales = [
            _scale_of(path, leaf_statistics, mode, min_spread)
            for path, leaf_statistics in by_path.items()
            if any(is_within(path, field) for field in fields)
        ]
    for scale in scales:
        _require_usable(scale)
    if not scales:
        raise FieldError(
            f"mode={mode!r} needs statistics with the {[*_NAMES_BY_MODE[mode]]} of {[*fields]}, as "
            "buffer.statistics() gives them. Is that the name of a field?"
        )
    return tuple(sorted(scales))


def flat_scales(
    scales: Sequence[Scale], record: Record, paths: Sequence[str], min_spread: float
) -> FixedScales:
    """Broadcasts the scales to the shapes of the leaves at `paths`, and lays them end to end.

    A spread that is less than `min_spread` is raised to that.
    """
    by_path = {scale.path: scale for scale in scales}
    centers = []
    spreads = []
    for path in paths:
        if path not in by_path:
            raise FieldError(f"Normalize has statistics for {[*by_path]}, and none for {path!r}")
        scale = by_path[path]
        shape = record.spec_at(path).shape
        try:
            centers.append(np.broadcast_to(np.reshape(scale.centers, scale.shape), shape).ravel())
            spreads.append(np.broadcast_to(np.reshape(scale.spreads, scale.shape), shape).ravel())
        except ValueError:
            raise ShapeError(
                f"the statistics of {path!r} have the shape {scale.shape}, and the field {shape}"
            ) from None
    all_centers = np.concatenate(centers, dtype=np.float64)
    all_spreads = np.concatenate(spreads, dtype=np.float64).clip(min=min_spread)
    return FixedScales(_flat_tuple(all_centers), _flat_tuple(all_spreads))


def _is_stored_scale(value: object) -> bool:
    """Returns whether `value` has the form of a `Scale`, which begins with a path."""
    if not isinstance(value, list | tuple):
        return False
    return len(value) == len(Scale._fields) and isinstance(value[0], str)


def _require_usable(scale: Scale) -> None:
    is_usable = np.isfinite([scale.centers, scale.spreads]).all(axis=0)
    is_usable &= np.array(scale.spreads) >= 0
    if not is_usable.all():
        raise InvalidValueError(
            f"the statistics of {scale.path!r} must be finite, with a spread of at least 0, "
            f"and those of its number {is_usable.argmin()} are not"
        )


def _find_leaf_statistics(
    node: Nest, path: str, names: Sequence[str], depth: int
) -> Iterator[tuple[str, _LeafStatistics]]:
    """Yields the path and items of each container in a nest with numbers under all `names`."""
    if depth > MAX_DEPTH:
        raise too_deep()
    items = named_items(node) or {}
    if not items and is_nested(node):
        items = children(node)
    # A field can itself be called "mean". Its item is then a container, and not numbers.
    if all(name in items and named_items(items[name]) is None for name in names):
        yield path, items
        return
    for key, item in items.items():
        yield from _find_leaf_statistics(item, join_path(path, key), names, depth + 1)


def _scale_of(path: str, statistics: _LeafStatistics, mode: str, min_spread: float) -> Scale:
    try:
        if mode == "standard":
            centers, spreads = _broadcast_pair(statistics, "mean", "std")
        else:
            if mode == "range":
                low, high = _broadcast_pair(statistics, "min", "max")
            else:
                low, high = _outer_quantiles(statistics, min_spread)
            spreads = (high - low) / 2
            centers = low + spreads
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidValueError(f"the statistics of {path!r} cannot be used: {error}") from None
    return Scale(path, mode, centers.shape, _flat_tuple(centers), _flat_tuple(spreads))


def _broadcast_pair(statistics: _LeafStatistics, one: str, other: str) -> Sequence[Array]:
    return np.broadcast_arrays(_as_float64(statistics[one]), _as_float64(statistics[other]))


def _outer_quantiles(statistics: _LeafStatistics, min_spread: float) -> Sequence[Array]:
    """Returns the lowest and the highest quantile of each number.

    The quantiles of a number that rarely moves, such as a gripper's, say nothing of its size. So
    where they lie too close together, it returns the least and largest values, if those are given.
    """
    quantiles = _as_float64(statistics["quantiles"])
    if len(quantiles) < 2:
        raise ValueError("it takes at least two quantiles")
    low = quantiles.min(axis=0)
    high = quantiles.max(axis=0)
    if "min" in statistics and "max" in statistics:
        are_apart = high - low >= 2 * min_spread
        low = np.where(are_apart, low, _as_float64(statistics["min"]))
        high = np.where(are_apart, high, _as_float64(statistics["max"]))
    return np.broadcast_arrays(low, high)


def _as_float64(values: object) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    return np.asarray(values, np.float64)


def _flat_tuple(values: Array) -> tuple[float, ...]:
    return tuple(values.ravel().tolist())
