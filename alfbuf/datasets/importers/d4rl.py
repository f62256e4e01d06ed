"""D4RL's files: flat arrays, in which ``terminals`` or ``timeouts`` marks a last action."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from alfbuf.datasets.importers.column_sources import source_from_steps
from alfbuf.datasets.importers.columns import Columns, Unreadable, read_flags
from alfbuf.datasets.importers.episode_ends import ends_from_last_rows
from alfbuf.datasets.importers.named_arrays import arrays_in, as_columns, pop_metadata
from alfbuf.datasets.importers.source import Source
from alfbuf.datasets.paths import drop_excluded
from alfbuf.errors import InvalidValueError
from alfbuf.store.inputs import as_count
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    import h5py

_REQUIRED = ("observations", "actions", "terminals")
# The shapes of one row in the kitchen envs. Nothing else marks their files.
_KITCHEN_SHAPES = {"observation": (60,), "action": (9,)}


def read(
    file: "h5py.File",
    *,
    exclude: Sequence[str] = (),
    max_episode_steps: int | None = None,
    split_on_terminals: bool | None = None,
    terminals_are_truncations: bool | None = None,
) -> Source:
    """Reads a file. `from_hdf5` describes the options.

    D4RL's files disagree on what ``terminals`` means. Where a file leaves that in doubt, this
    raises an error that asks for the option which settles it.
    """
    name = file.filename
    left_out: dict[str, str] = {}
    arrays = arrays_in(file)
    attributes = pop_metadata(arrays)
    columns = as_columns(arrays, name, _REQUIRED, left_out)

    terminals = read_flags(columns.pop("terminals"), "terminals")
    if terminals_are_truncations is None and terminals.any():
        _refuse_kitchen(columns, name)
    if terminals_are_truncations and (max_episode_steps is not None or split_on_terminals is False):
        raise InvalidValueError(
            "terminals_are_truncations=True says that 'terminals' marks where episodes end: "
            "leave out max_episode_steps= and split_on_terminals=False"
        )
    timeouts = np.zeros_like(terminals)
    if "timeouts" in columns:
        timeouts = read_flags(columns.pop("timeouts"), "timeouts")
    elif max_episode_steps is None and not terminals_are_truncations:
        raise InvalidValueError(
            f"{name} has no 'timeouts', so it does not say where a time limit ended an episode: "
            "pass the env's max_episode_steps=, or terminals_are_truncations=True if no episode "
            "terminated"
        )
    if split_on_terminals is None:
        _refuse_repeated_terminals(terminals, timeouts, name)
    elif not split_on_terminals:
        columns["terminals"] = terminals
        terminals = np.zeros_like(terminals)

    is_last = terminals | timeouts
    if max_episode_steps is not None:
        at_limit = _rows_at_time_limit(is_last, as_count("max_episode_steps", max_episode_steps))
        # Where no timeout is stored, `terminals` is the old gym's `done`, which a limit set too.
        terminals = terminals & ~(at_limit & ~timeouts)
        is_last |= at_limit
    ends = ends_from_last_rows(is_last)
    terminated = np.zeros(len(ends), bool) if terminals_are_truncations else terminals[ends - 1]
    columns = drop_excluded(columns, exclude, left_out)
    source = source_from_steps("D4RL", columns, ends, terminated, left_out)
    return source.with_metadata(attributes=attributes)


def _refuse_kitchen(columns: Columns, file_name: str) -> None:
    """Raises if the columns have the shapes of a kitchen file."""
    for path, shape in _KITCHEN_SHAPES.items():
        column = columns.get(path)
        if column is None or isinstance(column, Unreadable) or column.shape[1:] != shape:
            return
    raise InvalidValueError(
        f"{file_name} has the shapes of D4RL's kitchen files, whose 'terminals' marks where a "
        "demonstration stops, though the task goes on. Pass terminals_are_truncations=True "
        "for such a file, or False if they are terminations"
    )


def _refuse_repeated_terminals(terminals: Array, timeouts: Array, file_name: str) -> None:
    """Raises if ``terminals`` is set on two rows in a row, and the first has no timeout."""
    is_repeated = (terminals & ~timeouts)[:-1] & terminals[1:]
    if is_repeated.any():
        row = is_repeated.argmax()
        raise InvalidValueError(
            f"{file_name} sets 'terminals' on rows {row:,} and {row + 1:,}, as "
            "antmaze does near the goal, with no reset. Pass split_on_terminals=True to end an "
            "episode at each such row, or False to keep 'terminals' as a plain field"
        )


def _rows_at_time_limit(is_last: Array, limit: int) -> Array:
    """Returns a bool for each row: whether it is the `limit`-th step since an episode ended."""
    at_limit = np.zeros_like(is_last)
    start = 0
    for stop in ends_from_last_rows(is_last).tolist():
        at_limit[start + limit - 1 : stop : limit] = True
        start = stop
    return at_limit
