"""Finding where a dataset's episodes end, and making the flags that tell a buffer so.

An episode's *end* is the number of rows up to and with its last, so it is the next one's start.
"""

from collections.abc import Collection, Mapping

import numpy as np
import numpy.typing as npt

from alfbuf.datasets.importers.columns import Column, Unreadable, read_flags
from alfbuf.errors import FieldError, InvalidValueError
from alfbuf.system.memory import Array


def ends_from_last_rows(is_last: Array) -> Array:
    """Returns each episode's end, given a bool for each row that is set on the last rows.

    Any rows after the last one that is set make an episode too.
    """
    ends = np.flatnonzero(is_last) + 1
    if is_last.size and not is_last[-1]:
        ends = np.append(ends, is_last.size)
    return ends


def checked_ends(values: npt.ArrayLike, rows: int, name: str) -> Array:
    """Returns `values` as int64, if they are ends that rise up to `rows`. Errors use `name`."""
    ends = np.asarray(values)
    if ends.ndim != 1 or not ends.size or ends.dtype.kind not in "iuf" or (ends % 1 != 0).any():
        raise InvalidValueError(f"{name} must be a list of whole numbers, got {values!r:.80}")
    ends = ends.astype(np.int64)
    starts = np.append(0, ends[:-1])
    out_of_order = np.flatnonzero(ends <= starts)
    if out_of_order.size:
        episode = out_of_order[0]
        raise InvalidValueError(
            f"{name} is out of order: episode {episode:,} ends at row {ends[episode]:,}, "
            f"and begins at row {starts[episode]:,}"
        )
    if ends[-1] != rows:
        raise InvalidValueError(
            f"{name} ends at row {ends[-1]:,}, and the arrays have {rows:,}. "
            "An end is the number of rows up to and with the episode"
        )
    return ends


def require_terminated_field(field: str, paths: Collection[str]) -> None:
    """Raises unless the caller's ``terminated=`` is one of `paths`."""
    if field not in paths:
        raise FieldError(f"terminated: there is no field {field!r}; there are {sorted(paths)}")


def read_terminations(
    columns: Mapping[str, Column | Unreadable], field: str | None, ends: Array
) -> Array:
    """Returns for each episode whether it terminated: whether `field` is set on its last row.

    Without a field, no episode terminated.
    """
    if field is None:
        return np.zeros(len(ends), bool)
    require_terminated_field(field, columns)
    return np.asarray(read_flags(columns[field], field)[ends - 1])


def make_flags(rows: int, last_steps: Array, terminated: Array) -> dict[str, Array]:
    """Returns the columns ``terminated`` and ``truncated``, each bool ``[rows]``.

    Args:
        rows: the length of the columns.
        last_steps: the row of each episode's last step.
        terminated: whether each episode terminated. One that did not is truncated.
    """
    flags = {"terminated": np.zeros(rows, bool), "truncated": np.zeros(rows, bool)}
    flags["terminated"][last_steps] = terminated
    flags["truncated"][last_steps] = ~terminated
    return flags
