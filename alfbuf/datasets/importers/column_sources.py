"""Making a `Source` of a dataset's columns, for the three ways in which formats arrange them.

Each function takes the `format_name` and the `left_out` of the source that it makes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from alfbuf.datasets.importers.columns import Column, Unreadable, count_rows, require_readable
from alfbuf.datasets.importers.episode_ends import make_flags
from alfbuf.datasets.importers.error_context import prefixing_errors
from alfbuf.datasets.importers.source import Piece, Source, read_pieces
from alfbuf.datasets.paths import nest_by_dots
from alfbuf.errors import FormatError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.store.record import is_within
from alfbuf.system.memory import Array


class EpisodeColumns(NamedTuple):
    """One episode of a dataset that stores each apart.

    Attributes:
        columns: by path, a column, an `Unreadable`, or a tuple of columns.
        terminated: whether the episode terminated. If not, it is truncated.
    """

    columns: dict[str, Nest]
    terminated: bool


def source_from_steps(
    format_name: str,
    columns: Mapping[str, Column | Unreadable],
    ends: Array,
    terminated: Array,
    left_out: dict[str, str],
) -> Source:
    """Makes the source for columns that hold all episodes end to end, with a step in every row.

    `ends` and `terminated` have a value for each episode.
    """
    require_readable(columns)
    rows = int(ends[-1]) if ends.size else 0
    tree = nest_by_dots({**columns, **make_flags(rows, ends - 1, terminated)})

    def pieces() -> Iterator[Piece]:
        return read_pieces(tree, format_name, 0, rows)

    return Source(format_name, _layout_of_steps(columns), rows, pieces, left_out)


def source_with_final_rows(
    format_name: str,
    columns: Mapping[str, Column | Unreadable],
    ends: Array,
    terminated: Array,
    left_out: dict[str, str],
) -> Source:
    """Makes the source for columns in which each episode's last row is its final observation.

    The episodes lie end to end, and `ends` and `terminated` have a value for each. An episode of
    only one row has no step, and is left out.
    """
    require_readable(columns)
    rows = int(ends[-1]) if ends.size else 0
    has_step = np.diff(ends, prepend=0) > 1
    flags = make_flags(rows, ends[has_step] - 2, terminated[has_step])
    tree = nest_by_dots({**columns, **flags})
    skipped_rows = (ends[~has_step] - 1).tolist()
    note_stepless_episodes(len(skipped_rows), left_out)

    def pieces() -> Iterator[Piece]:
        start = 0
        for skipped in skipped_rows:
            yield from read_pieces(tree, format_name, start, skipped)
            start = skipped + 1
        yield from read_pieces(tree, format_name, start, rows)

    return Source(format_name, Episodes("next_step"), rows - len(skipped_rows), pieces, left_out)


def source_from_episodes(
    format_name: str,
    names: Sequence[str],
    open_episode: Callable[[str], EpisodeColumns],
    left_out: dict[str, str],
) -> Source:
    """Makes the source for episodes that each have their own columns, with a step in every row.

    `open_episode` is called twice with each of the `names`: now, to check and count the rows, and
    later to read them. So only one episode is open at a time.
    """
    lengths = {}
    paths: set[str] = set()
    for name in names:
        columns = open_episode(name).columns
        with prefixing_errors(name):
            require_readable(columns)
        lengths[name] = count_rows(columns, name)
        if not paths:
            paths = set(columns)
        unmatched = paths.symmetric_difference(columns)
        if unmatched:
            raise FormatError(
                f"only one of {names[0]!r} and {name!r} has the field {min(unmatched)!r}: "
                "exclude= can leave it out"
            )

    def pieces() -> Iterator[Piece]:
        for name, rows in lengths.items():
            if not rows:
                continue
            episode = open_episode(name)
            flags = make_flags(rows, np.array([rows - 1]), np.array([episode.terminated]))
            yield from read_pieces(nest_by_dots(episode.columns | flags), name, 0, rows)

    return Source(format_name, _layout_of_steps(paths), sum(lengths.values()), pieces, left_out)


def note_stepless_episodes(count: int, left_out: dict[str, str]) -> None:
    """Notes that so many episodes were left out, because each is only one observation."""
    if count:
        left_out[f"{count:,} episodes"] = "one observation, and no step"


def _layout_of_steps(paths: Iterable[str]) -> Episodes:
    """Returns the layout of a dataset with these fields, in which every row is a step."""
    has_next = any(is_within(path, "next_observation") for path in paths)
    return Episodes("transitions" if has_next else "no_final")
