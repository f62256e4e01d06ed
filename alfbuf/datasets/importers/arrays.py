"""Flat arrays that the caller has in hand."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from alfbuf import nest
from alfbuf.datasets.importers.source import (
    Piece,
    Source,
    checked_ends,
    count_rows,
    nested,
    pieces_of,
    read_flags,
)
from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.nest.fields import add_field, has_names
from alfbuf.nest.records import named_items
from alfbuf.nest.structure import Nest, children, with_children
from alfbuf.replay.episodes import Episodes
from alfbuf.system.memory import Array

_KIND = "arrays"


def read(arrays: Nest, episodes: Episodes | str, episode_ends: Any) -> Source:
    episodes = episodes if isinstance(episodes, Episodes) else Episodes(episodes)
    if episodes.layout == "same_step":
        raise InvalidValueError(
            "flat arrays have no place for the final observations of 'same_step': pass "
            "episodes='next_step' if they are rows, and 'no_final' if they are lost"
        )
    tree = _as_columns(arrays)
    rows = count_rows(tree, _KIND)
    leaves = dict(nest.flatten_with_path(tree))
    names = [episodes.terminated, *filter(None, [episodes.truncated])]
    if episode_ends is None and not leaves.keys() & names:
        raise InvalidValueError(
            f"nothing says where episodes end: pass episode_ends=, or arrays named {names}"
        )
    flags = [read_flags(leaves.get(name, np.zeros(rows, bool)), name) for name in names]
    stops = [rows]
    if episode_ends is not None:
        ends = checked_ends(episode_ends, rows, "episode_ends")
        stops = sorted({rows, *_mark_ends(flags, ends, episodes.has_final_rows).tolist()})
    for name, values in zip(names, flags, strict=True):
        if name in leaves:
            tree = nest.set_field(tree, name, values)
        elif has_names(tree):
            tree = add_field(tree, name, values)

    def pieces() -> Iterator[Piece]:
        for start, stop in zip([0, *stops], stops, strict=False):
            yield from pieces_of(tree, _KIND, start, stop)

    return Source(_KIND, episodes, rows, pieces)


def _mark_ends(flags: list[Array], ends: Array, has_final_rows: bool) -> Array:
    """Truncates each last step that has no flag. Returns the ends that no flag can mark."""
    has_step = np.diff(ends, prepend=0) > has_final_rows
    last_steps = ends[has_step] - 1 - has_final_rows
    is_set = flags[0] | flags[-1]
    is_stray = is_set.copy()
    is_stray[last_steps] = False
    if has_final_rows:  # whose flags may repeat those of the step before
        is_stray[last_steps + 1] &= ~is_set[last_steps]
    if is_stray.any():
        hint = ". In 'next_step' an episode's last row is no step: do you mean 'no_final'?"
        raise InvalidValueError(
            f"row {is_stray.argmax():,} has a flag set, and by episode_ends it is not the last "
            f"step of its episode{hint if has_final_rows else ''}"
        )
    unmarked = last_steps[~is_set[last_steps]]
    if len(flags) == 1:
        return np.concatenate([ends[~has_step], unmarked + 1 + has_final_rows])
    flags[1][unmarked] = True
    return ends[~has_step]


def _as_columns(node: Any) -> Nest:
    """Opens every mapping, such as an npz file. A list is one array, with an item for each row."""
    if isinstance(node, tuple):
        return with_children(node, {k: _as_columns(v) for k, v in children(node).items()})
    if (items := named_items(node)) is not None:
        return nested({key: _as_columns(value) for key, value in items.items()})
    if hasattr(node, "shape") and hasattr(node, "dtype"):
        return node
    try:
        return np.asarray(node)
    except ValueError as error:
        raise ShapeError(f"{_KIND}: expected one regular array: {error}") from None
