"""Flat arrays that the caller has in hand."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from alfbuf import nest
from alfbuf.datasets.importers.columns import count_rows, read_flags
from alfbuf.datasets.importers.episode_ends import checked_ends
from alfbuf.datasets.importers.source import Piece, Source, read_pieces
from alfbuf.datasets.paths import nest_by_dots
from alfbuf.errors import InvalidValueError, ShapeError
from alfbuf.nest.fields import add_field, has_names
from alfbuf.nest.records import named_items
from alfbuf.nest.structure import Nest, children, with_children
from alfbuf.replay.episodes import Episodes
from alfbuf.system.memory import Array

_FORMAT_NAME = "arrays"


def read(arrays: Nest, episodes: Episodes | str, episode_ends: npt.ArrayLike | None) -> Source:
    """Makes the source for the arguments of `from_arrays`. The caller's arrays are not changed."""
    if not isinstance(episodes, Episodes):
        episodes = Episodes(episodes)
    if episodes.layout == "same_step":
        raise InvalidValueError(
            "flat arrays have no place for the final observations of 'same_step': pass "
            "episodes='next_step' if they are rows, and 'no_final' if they are lost"
        )
    tree = _as_columns(arrays)
    rows = count_rows(tree, _FORMAT_NAME)
    leaves = dict(nest.flatten_with_path(tree))
    flag_names = [episodes.terminated]
    if episodes.truncated:
        flag_names.append(episodes.truncated)
    if episode_ends is None and leaves.keys().isdisjoint(flag_names):
        raise InvalidValueError(
            f"nothing says where episodes end: pass episode_ends=, or arrays named {flag_names}"
        )
    flags = {name: read_flags(leaves.get(name, np.zeros(rows, bool)), name) for name in flag_names}

    stops = {rows}  # where a piece has to end its episode, since no flag may do that
    if episode_ends is not None:
        ends = checked_ends(episode_ends, rows, "episode_ends")
        stops.update(_flag_last_steps(flags, ends, episodes).tolist())
    for name, values in flags.items():
        if name in leaves:
            tree = nest.set_field(tree, name, values)
        elif has_names(tree):
            tree = add_field(tree, name, values)

    def pieces() -> Iterator[Piece]:
        start = 0
        for stop in sorted(stops):
            yield from read_pieces(tree, _FORMAT_NAME, start, stop)
            start = stop

    return Source(_FORMAT_NAME, episodes, rows, pieces)


def _flag_last_steps(flags: dict[str, Array], ends: Array, episodes: Episodes) -> Array:
    """Sets the flag ``truncated``, in place, on each episode's last step that has no flag.

    Returns the ends that no flag can mark. Those are the ends of episodes without a step, and if
    the layout has no flag ``truncated``, also those of the episodes that did not terminate.
    """
    final_rows = 1 if episodes.has_final_rows else 0
    has_step = np.diff(ends, prepend=0) > final_rows
    last_steps = ends[has_step] - 1 - final_rows
    is_flagged = np.any(list(flags.values()), axis=0)
    _refuse_stray_flags(is_flagged, last_steps, episodes.has_final_rows)
    lacks_flag = ~is_flagged[last_steps]
    if not episodes.truncated:
        return np.concatenate([ends[~has_step], ends[has_step][lacks_flag]])
    flags[episodes.truncated][last_steps[lacks_flag]] = True
    return ends[~has_step]


def _refuse_stray_flags(is_flagged: Array, last_steps: Array, has_final_rows: bool) -> None:
    """Raises if a flag is set inside an episode. A final row may repeat its last step's flag."""
    is_stray = is_flagged.copy()
    is_stray[last_steps] = False
    hint = ""
    if has_final_rows:
        is_stray[last_steps + 1] &= ~is_flagged[last_steps]
        hint = ". In 'next_step' an episode's last row is no step: do you mean 'no_final'?"
    if is_stray.any():
        raise InvalidValueError(
            f"row {is_stray.argmax():,} has a flag set, and by episode_ends it is not the last "
            f"step of its episode{hint}"
        )


def _as_columns(node: Nest) -> Nest:
    """Returns a caller's arrays as a nest of columns.

    Every mapping, such as an npz file, becomes a dict. A list is one array, with an item for each
    row.
    """
    if isinstance(node, tuple):
        columns = {key: _as_columns(child) for key, child in children(node).items()}
        return with_children(node, columns)
    items = named_items(node)
    if items is not None:
        return nest_by_dots({key: _as_columns(value) for key, value in items.items()})
    if hasattr(node, "shape") and hasattr(node, "dtype"):
        return node
    try:
        return np.asarray(node)
    except ValueError as error:
        raise ShapeError(f"{_FORMAT_NAME}: expected one regular array: {error}") from None
