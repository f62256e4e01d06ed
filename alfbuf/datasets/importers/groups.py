"""The arrays of an HDF5 group or an npz file, under our names for them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from alfbuf.datasets.importers import facts
from alfbuf.datasets.importers.source import (
    Columns,
    Scalars,
    Unreadable,
    as_texts,
    count_rows,
    is_numeric,
)
from alfbuf.errors import FormatError
from alfbuf.system.memory import Array

_NAMES = {
    "observations": "observation",
    "obs": "observation",
    "next_observations": "next_observation",
    "next_obs": "next_observation",
    "actions": "action",
    "rewards": "reward",
}
_ENDS = ("terminals", "timeouts", "episode_terminals")
_OURS = ("terminated", "truncated")


def arrays_in(group: Mapping[str, Any]) -> Columns:
    """Every array below `group`, by its dotted path."""
    found: Columns = {}
    for key, node in group.items():
        if isinstance(node, Mapping):
            found |= {f"{key}.{path}": array for path, array in arrays_in(node).items()}
        elif getattr(node, "shape", None) is not None:
            found[key] = node
    return found


def take_facts(arrays: Columns) -> dict[str, Any]:
    """Takes the single values, and the small arrays under ``metadata``, out of an HDF5 file's."""
    found = {}
    for key, array in [*arrays.items()]:
        head = key.partition(".")[0]
        describes_all = head == "metadata" or not array.shape
        if describes_all and head not in (*_NAMES, *_ENDS) and facts.is_small(array):
            found[key] = facts.with_text(arrays.pop(key)[()])
    return found


def columns_of(
    arrays: Columns, origin: str, required: Collection[str], left_out: dict[str, str]
) -> Columns:
    """The arrays by their fields' names. Single values and ``metadata`` go to `left_out`."""
    heads = {key: key.partition(".")[0] for key in arrays}
    if missing := [name for name in required if name not in heads.values()]:
        raise FormatError(f"{origin} has no {missing[0]!r}: it holds {[*arrays]!r:.200}")
    essential = {key: arrays[key] for key, head in heads.items() if head in (*_NAMES, *_ENDS)}
    rows = count_rows(essential, origin)
    columns: Columns = {}
    for key, array in arrays.items():
        name = _NAMES.get(heads[key], heads[key]) + key.removeprefix(heads[key])
        if name in _OURS:
            name = f"source_{name}"
        if name in columns:
            raise FormatError(f"{origin} has two arrays for the field {name!r}")
        if heads[key] == "metadata" or not array.shape:
            left_out[key] = "not one for each row"
        elif array.shape[0] != rows:
            columns[name] = Unreadable(f"has {array.shape[0]:,} rows, and there are {rows:,} steps")
        elif is_numeric(array):
            columns[name] = Scalars(array) if name == "reward" else array
        elif name in (*_NAMES.values(), *_ENDS):
            raise FormatError(f"{origin}: {key!r} holds {array.dtype}, and not numbers")
        elif _holds_text(array):
            columns[name] = _Texts(array)
        else:
            columns[name] = Unreadable("holds neither numbers nor one text for each row")
    return columns


def _holds_text(array: Any) -> bool:
    """h5py marks the dtype of strings that have no fixed length."""
    is_marked = (array.dtype.metadata or {}).get("vlen") in (str, bytes)
    return len(array.shape) == 1 and (array.dtype.kind in "SU" or is_marked)


class _Texts:
    """A column of strings, read as `str`."""

    dtype = np.dtype(object)

    def __init__(self, column: Any) -> None:
        self._column = column
        self.shape = column.shape

    def __getitem__(self, rows: slice) -> Array:
        return as_texts(self._column[rows])
