"""D4RL's files: flat arrays, in which either flag marks an episode's last action."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.datasets.importers.groups import arrays_in, columns_of, take_facts
from alfbuf.datasets.importers.source import (
    Columns,
    Source,
    ends_at,
    from_steps,
    read_flags,
    without,
)
from alfbuf.errors import InvalidValueError
from alfbuf.store.inputs import as_count
from alfbuf.system.memory import Array

# The shapes of an observation and an action in the kitchen envs. Nothing else marks their files.
_KITCHEN_SHAPES = [(60,), (9,)]


def read(
    file: Any,
    *,
    exclude: Sequence[str] = (),
    max_episode_steps: int | None = None,
    split_on_terminals: bool | None = None,
    terminals_are_truncations: bool | None = None,
) -> Source:
    name = file.filename
    left_out: dict[str, str] = {}
    arrays = arrays_in(file)
    attributes = take_facts(arrays)
    columns = columns_of(arrays, name, ("observations", "actions", "terminals"), left_out)
    terminals = read_flags(columns.pop("terminals"), "terminals")
    if terminals_are_truncations is None and terminals.any() and _is_kitchen(columns):
        raise InvalidValueError(
            f"{name} has the shapes of D4RL's kitchen files, whose 'terminals' marks where a "
            "demonstration stops, though the task goes on. Pass terminals_are_truncations=True "
            "for such a file, or False if they are terminations"
        )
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
    if split_on_terminals is None and (runs := terminals[1:] & (terminals & ~timeouts)[:-1]).any():
        raise InvalidValueError(
            f"{name} sets 'terminals' on rows {runs.argmax():,} and {runs.argmax() + 1:,}, as "
            "antmaze does near the goal, with no reset. Pass split_on_terminals=True to end an "
            "episode at each such row, or False to keep 'terminals' as a plain field"
        )
    if split_on_terminals is not None and not split_on_terminals:
        columns["terminals"] = terminals
        terminals = np.zeros_like(terminals)
    is_last = terminals | timeouts
    if max_episode_steps is not None:
        limits = _limits(is_last, as_count("max_episode_steps", max_episode_steps))
        # Where no timeout is stored, `terminals` is the old gym's `done`, which a limit set too.
        terminals = terminals & ~(limits & ~timeouts)
        is_last |= limits
    ends = ends_at(is_last)
    terminated = terminals[ends - 1] & (not terminals_are_truncations)
    source = from_steps("D4RL", without(columns, exclude, left_out), ends, terminated, left_out)
    return source.with_facts(attributes=attributes)


def _is_kitchen(columns: Columns) -> bool:
    shapes = [columns[name].shape[1:] for name in ("observation", "action") if name in columns]
    return shapes == _KITCHEN_SHAPES


def _limits(is_last: Array, limit: int) -> Array:
    """The rows that are the `limit`-th step since an ending."""
    marks = np.zeros_like(is_last)
    ends = ends_at(is_last).tolist()
    for start, stop in zip([0, *ends], ends, strict=False):
        marks[start + limit - 1 : stop : limit] = True
    return marks
