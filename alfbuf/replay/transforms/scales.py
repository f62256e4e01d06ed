"""From the statistics that a user gives `Normalize` to the center and spread of each number."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.errors import FieldError, InvalidValueError, ShapeError
from alfbuf.limits import MAX_DEPTH
from alfbuf.nest.records import from_config, named_items
from alfbuf.nest.structure import children, is_nested, join_path, too_deep
from alfbuf.store.record import Record, is_within
from alfbuf.system.memory import Array

# What each mode takes of a leaf's statistics.
_NEEDS = {"standard": ("mean", "std"), "range": ("min", "max"), "quantile": ("quantiles",)}


class Scale(NamedTuple):
    """One leaf's, in plain values, so that a file can hold it. The last two are flat."""

    path: str
    mode: str
    shape: tuple[int, ...]
    centers: tuple[float, ...]
    spreads: tuple[float, ...]


def as_mode(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value in _NEEDS):
        raise InvalidValueError(f"{name} must be one of {[*_NEEDS]}, got {value!r:.80}")
    return value


def scales_in(
    statistics: Any, fields: Sequence[str], mode: str, min_spread: float
) -> tuple[Scale, ...]:
    """Those of the leaves in `fields`. `statistics` may also be such a result, or lists of it."""
    statistics = from_config(statistics)
    if type(statistics) in (list, tuple) and all(map(_is_scale, statistics)):
        scales = [Scale(path, own, *map(tuple, numbers)) for path, own, *numbers in statistics]
        scales = [scale for scale in scales if scale.mode == mode]
    else:
        leaves = dict(_leaves_of(statistics, "", _NEEDS[mode], 0))
        if "" in leaves and len(fields) == 1:  # They are one leaf's, with no nest round them.
            leaves = {fields[0]: leaves[""]}
        scales = [
            _scale_of(path, figures, mode, min_spread)
            for path, figures in leaves.items()
            if any(is_within(path, field) for field in fields)
        ]
    for scale in scales:
        is_sound = np.isfinite([scale.centers, scale.spreads]).all(0)
        is_sound &= np.array(scale.spreads) >= 0
        if not is_sound.all():
            raise InvalidValueError(
                f"the statistics of {scale.path!r} must be finite, with a spread of at least 0, "
                f"and those of its number {is_sound.argmin()} are not"
            )
    if not scales:
        raise FieldError(
            f"mode={mode!r} needs statistics with the {[*_NEEDS[mode]]} of {[*fields]}, as "
            "buffer.statistics() gives them"
        )
    return tuple(sorted(scales))


def flat_scales(
    scales: Sequence[Scale], record: Record, paths: Sequence[str], min_spread: float
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The centers of all the numbers of some leaves, one leaf after another, and their spreads."""
    by_path = {scale.path: scale for scale in scales}
    parts = []
    for path in paths:
        if path not in by_path:
            raise FieldError(f"Normalize has statistics for {[*by_path]}, and none for {path!r}")
        scale = by_path[path]
        shape = record.spec_at(path).shape
        try:
            both = [np.reshape(each, scale.shape) for each in (scale.centers, scale.spreads)]
            parts.append([np.broadcast_to(each, shape).ravel() for each in both])
        except ValueError:
            raise ShapeError(
                f"the statistics of {path!r} have the shape {scale.shape}, and the field {shape}"
            ) from None
    centers, spreads = np.concatenate(parts, axis=1)
    return tuple(centers.tolist()), tuple(spreads.clip(min=min_spread).tolist())


def _is_scale(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 5 and isinstance(value[0], str)


def _leaves_of(
    node: Any, path: str, names: Sequence[str], depth: int
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each part of a nest that has numbers under all of `names`, with its path."""
    if depth > MAX_DEPTH:
        raise too_deep()
    items = named_items(node) or (children(node) if is_nested(node) else {})
    if all(name in items and named_items(items[name]) is None for name in names):
        yield path, items
        return
    for key, item in items.items():
        yield from _leaves_of(item, join_path(path, key), names, depth + 1)


def _scale_of(path: str, figures: Mapping[str, Any], mode: str, min_spread: float) -> Scale:
    try:
        given = [_as_reals(figures[name]) for name in _NEEDS[mode]]
        if mode == "quantile":
            if len(given[0]) < 2:
                raise ValueError("it takes at least two quantiles")
            given = _quantiles_or_range(given[0], figures, min_spread)
        first, second = np.broadcast_arrays(*given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidValueError(f"the statistics of {path!r} cannot be used: {error}") from None
    if mode != "standard":
        second = (second - first) / 2
        first = first + second
    return Scale(
        path, mode, first.shape, tuple(first.ravel().tolist()), tuple(second.ravel().tolist())
    )


def _quantiles_or_range(
    quantiles: Array, figures: Mapping[str, Any], min_spread: float
) -> list[Array]:
    """The quantiles of a number that rarely moves, such as a gripper's, say nothing of its size."""
    low = quantiles.min(0)
    high = quantiles.max(0)
    if not {"min", "max"} <= figures.keys():
        return [low, high]
    is_wide = high - low >= 2 * min_spread
    return [
        np.where(is_wide, low, _as_reals(figures["min"])),
        np.where(is_wide, high, _as_reals(figures["max"])),
    ]


def _as_reals(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    return np.asarray(values, np.float64)
