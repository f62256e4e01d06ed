"""Columns: arrays with a value for each row of a dataset, which may still lie on disk."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from alfbuf import nest
from alfbuf.datasets.importers.source import rows_per_piece
from alfbuf.errors import FormatError, InvalidValueError, ShapeError
from alfbuf.nest.structure import Nest
from alfbuf.system.memory import Array

Readable = TypeVar("Readable")

# The reason that `Source.left_out` gives for a value that belongs to no row.
NOT_FOR_EACH_ROW = "not one for each row"


class Column(Protocol):
    """An array ``[rows, ...]``, such as NumPy's, h5py's or zarr's. A slice reads those rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """Stands for a column that cannot become a field, and so has to be named in ``exclude=``.

    Attributes:
        reason: completes a sentence that begins with the column's name.
    """

    reason: str


# A dataset's columns, by the paths of the fields that they become.
Columns: TypeAlias = dict[str, Column | Unreadable]


class ScalarColumn:
    """Reads a column ``[rows, 1]`` as ``[rows]``. A column of any other shape keeps that."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self.dtype = column.dtype
        self.shape = column.shape[:1] if column.shape[1:] == (1,) else column.shape

    def __getitem__(self, rows: slice) -> Array:
        return self._column[rows].reshape(-1, *self.shape[1:])


def field_name_for(name: str) -> str:
    """Returns the name of the field for a dataset's column, which must not take a flag's name."""
    return f"source_{name}" if name in ("terminated", "truncated") else name


def require_readable(columns: Mapping[str, Readable | Unreadable]) -> dict[str, Readable]:
    """Returns `columns`, if none is `Unreadable`. Nothing that a step holds is left out unasked."""
    readable: dict[str, Readable] = {}
    reasons = {}
    for path, column in columns.items():
        if isinstance(column, Unreadable):
            reasons[path] = column.reason
        else:
            readable[path] = column
    if reasons:
        faults = "; ".join(f"{path!r} {reason}" for path, reason in reasons.items())
        raise InvalidValueError(f"{faults}. Pass exclude={list(reasons)} to import the rest")
    return readable


def count_rows(columns: Nest, origin: str) -> int:
    """Returns the length that all columns of a nest must have. `origin` names them in an error."""
    shapes = {path: leaf.shape for path, leaf in nest.flatten_with_path(columns)}
    if not shapes:
        raise InvalidValueError(f"{origin} has no arrays")
    first_path, first_shape = next(iter(shapes.items()))
    for path, shape in shapes.items():
        if not shape:
            raise ShapeError(f"{origin}: {path!r} is a single value, and not one for each row")
        if shape[0] != first_shape[0]:
            raise ShapeError(
                f"{origin}: the arrays are of unequal length: "
                f"{first_path!r} has {first_shape[0]:,} rows, and {path!r} has {shape[0]:,}"
            )
    return int(first_shape[0])


def is_numeric(column: Column) -> bool:
    return column.dtype.kind in "biufc"


def as_texts(values: Iterable[str | bytes]) -> Array:
    """Returns an array of `str`. Bytes that are not UTF-8 become surrogates, so none is lost."""
    texts = [
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        for value in values
    ]
    return np.array(texts, object)


def read_flags(column: Column | Unreadable, name: str) -> Array:
    """Reads a whole column of bools, or of 0 and 1 in any dtype, as bools ``[rows]``."""
    if isinstance(column, Unreadable):
        raise FormatError(f"{name!r} must hold one flag for each row, and {column.reason}")
    scalars = ScalarColumn(column)
    if len(scalars.shape) != 1:
        raise ShapeError(f"{name!r} must hold one flag for each row, got shape {scalars.shape}")
    flags = np.empty(scalars.shape, bool)
    step = rows_per_piece(row_bytes=1)
    for low in range(0, len(flags), step):
        values = np.array(scalars[low : low + step].tolist())  # which also reads any tensor
        flags[low : low + step] = values == 1
        bad_rows = np.flatnonzero((values != 0) & (values != 1))
        if bad_rows.size:
            row = bad_rows[0]
            raise InvalidValueError(
                f"{name!r} must hold only 0 and 1, and row {low + row:,} is {values[row]}"
            )
    return flags
