"""The named arrays of an HDF5 group or an npz file, as columns under our names for them."""

import contextlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from alfbuf.datasets.importers.columns import (
    NOT_FOR_EACH_ROW,
    Column,
    Columns,
    ScalarColumn,
    Unreadable,
    as_texts,
    count_rows,
    field_name_for,
    is_numeric,
)
from alfbuf.errors import FormatError
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    import h5py

# The names that these formats give the arrays of a step, and the names of our fields for them.
_FIELD_NAMES = {
    "observations": "observation",
    "obs": "observation",
    "next_observations": "next_observation",
    "next_obs": "next_observation",
    "actions": "action",
    "rewards": "reward",
}
_END_FLAGS = ("terminals", "timeouts", "episode_terminals")
_STANDARD_NAMES = (*_FIELD_NAMES, *_END_FLAGS)

# An array with more values, such as a policy's weights, is no description of the dataset.
_MOST_METADATA_VALUES = 64


def arrays_in(group: Mapping[str, Any]) -> dict[str, "h5py.Dataset"]:
    """Returns every array below an HDF5 group, by its dotted path. None of them is read."""
    found = {}
    for key, node in group.items():
        if isinstance(node, Mapping):
            for path, array in arrays_in(node).items():
                found[f"{key}.{path}"] = array
        elif getattr(node, "shape", None) is not None:
            found[key] = node
    return found


def read_attributes(group: "h5py.Group") -> dict[str, object]:
    """Returns the attributes of an HDF5 group, without any of a type that h5py cannot read."""
    found = {}
    for key in group.attrs:
        with contextlib.suppress(OSError, TypeError):
            found[key] = _decode_bytes(group.attrs[key])
    return found


def pop_metadata(arrays: dict[str, "h5py.Dataset"]) -> dict[str, object]:
    """Removes the arrays that describe the whole dataset from `arrays`, and returns their values.

    Those are the single values, and the small arrays in the group ``metadata``.
    """
    found = {}
    for key, array in list(arrays.items()):
        if _top_name(key) in _STANDARD_NAMES or not _describes_whole_dataset(key, array):
            continue
        has_json_type = array.dtype.kind in "biuf" or _has_text_dtype(array)
        if has_json_type and array.size <= _MOST_METADATA_VALUES:
            found[key] = _decode_bytes(array[()])
            del arrays[key]
    return found


def as_columns(
    arrays: Mapping[str, Column], origin: str, required: Collection[str], left_out: dict[str, str]
) -> Columns:
    """Returns the arrays that have a value for each row, by the paths of their fields.

    Args:
        arrays: by their dotted paths in the file.
        origin: names them in an error.
        required: the names of the arrays or groups that must be there.
        left_out: gets a note of each single value, and of each array in the group ``metadata``.
    """
    top_names = {_top_name(key) for key in arrays}
    for name in required:
        if name not in top_names:
            raise FormatError(f"{origin} has no {name!r}: it holds {list(arrays)!r:.200}")
    standard = {key: array for key, array in arrays.items() if _top_name(key) in _STANDARD_NAMES}
    rows = count_rows(standard, origin)

    columns: Columns = {}
    for key, array in arrays.items():
        path = _field_path_for(key)
        if path in columns:
            raise FormatError(f"{origin} has two arrays for the field {path!r}")
        if _describes_whole_dataset(key, array):
            left_out[key] = NOT_FOR_EACH_ROW
        elif array.shape[0] != rows:
            columns[path] = Unreadable(f"has {array.shape[0]:,} rows, and there are {rows:,} steps")
        elif is_numeric(array):
            columns[path] = ScalarColumn(array) if path == "reward" else array
        elif path in _FIELD_NAMES.values() or path in _END_FLAGS:
            raise FormatError(f"{origin}: {key!r} holds {array.dtype}, and not numbers")
        elif len(array.shape) == 1 and _has_text_dtype(array):
            columns[path] = _TextColumn(array)
        else:
            columns[path] = Unreadable("holds neither numbers nor one text for each row")
    return columns


def _top_name(key: str) -> str:
    return key.partition(".")[0]


def _field_path_for(key: str) -> str:
    """Returns the path of an array's field, such as ``observation.image`` for ``obs.image``."""
    top_name, dot, rest = key.partition(".")
    return field_name_for(_FIELD_NAMES.get(top_name, top_name) + dot + rest)


def _describes_whole_dataset(key: str, array: Column) -> bool:
    return _top_name(key) == "metadata" or not array.shape


def _has_text_dtype(array: Column) -> bool:
    # h5py gives strings of no fixed length the dtype `object`, and marks that dtype.
    marks = array.dtype.metadata
    is_marked = marks is not None and marks.get("vlen") in (str, bytes)
    return array.dtype.kind in "SU" or is_marked


def _decode_bytes(value: object) -> object:
    """Returns a value from h5py with `str` in place of any bytes in it."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        value = value.tolist()
    if isinstance(value, list):
        return [_decode_bytes(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value


class _TextColumn:
    """Reads a column of strings or bytes as `str`."""

    dtype = np.dtype(object)

    def __init__(self, column: Column) -> None:
        self._column = column
        self.shape = column.shape

    def __getitem__(self, rows: slice) -> Array:
        return as_texts(self._column[rows])
