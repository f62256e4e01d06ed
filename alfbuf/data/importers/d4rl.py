"""D4RL's files: flat arrays, in which either flag marks an episode's last action."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.data.importers.groups import arrays_in, columns_of
from alfbuf.data.importers.source import Source, ends_at, from_steps, read_flags, without
from alfbuf.errors import InvalidValueError
from alfbuf.store.inputs import as_count
from alfbuf.system.memory import Array


def read(
    file: Any,
    *,
    exclude: Sequence[str] = (),
    max_episode_steps: int | None = None,
    split_on_terminals: bool | None = None,
) -> Source:
    name, left_out = file.filename, dict[str, str]()
    columns = columns_of(arrays_in(file), name, ("observations", "actions", "terminals"), left_out)
    terminals = read_flags(columns.pop("terminals"), "terminals")
    timeouts = np.zeros_like(terminals)
    if "timeouts" in columns:
        timeouts = read_flags(columns.pop("timeouts"), "timeouts")
    elif max_episode_steps is None:
        raise InvalidValueError(
            f"{name} has no 'timeouts', so it does not say where a time limit ended an episode: "
            "pass the env's max_episode_steps="
        )
    if split_on_terminals is None and (runs := terminals[1:] & (terminals & ~timeouts)[:-1]).any():
        raise InvalidValueError(
            f"{name} sets 'terminals' on rows {runs.argmax():,} and {runs.argmax() + 1:,}, as "
            "antmaze does near the goal, with no reset. Pass split_on_terminals=True to end an "
            "episode at each such row, or False to keep 'terminals' as a plain field"
        )
    if split_on_terminals is not None and not split_on_terminals:
        columns["terminals"], terminals = terminals, np.zeros_like(terminals)
    if max_episode_steps is not None:
        limits = _limits(terminals | timeouts, as_count("max_episode_steps", max_episode_steps))
        limits &= ~timeouts
        # Where no timeout is stored, `terminals` is the old gym's `done`, which a limit set too.
        terminals, timeouts = terminals & ~limits, timeouts | limits
    ends = ends_at(terminals | timeouts)
    return from_steps(
        "D4RL", without(columns, exclude, left_out), ends, terminals[ends - 1], left_out
    )


def _limits(is_last: Array, limit: int) -> Array:
    """The rows that are the `limit`-th step since an ending."""
    marks, ends = np.zeros_like(is_last), ends_at(is_last).tolist()
    for start, stop in zip([0, *ends], ends, strict=False):
        marks[start + limit - 1 : stop : limit] = True
    return marks
