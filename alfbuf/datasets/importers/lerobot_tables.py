"""Reading the parquet files that hold the rows of a LeRobot dataset."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from alfbuf.datasets.importers.error_context import reporting_damage
from alfbuf.errors import FormatError, ShapeError
from alfbuf.system.memory import Array

# With a buffer, pyarrow does not read a row group, which may be the whole file, at once.
_READ_BUFFER_BYTES = 2**20


class TableRows(NamedTuple):
    """Some rows of a data file.

    Attributes:
        episodes: ``[rows]``, the index of each row's episode.
        times: ``[rows]``, the seconds since the start of that episode.
        columns: the columns that were asked for.
    """

    episodes: Array
    times: Array
    columns: pyarrow.RecordBatch


def read_rows(
    file: Path, names: Sequence[str], episodes: Sequence[int], most_rows: int
) -> Iterator[TableRows]:
    """Yields the rows of some episodes that lie in `file`, at most `most_rows` at a time.

    `names` are the columns to read. They must include ``episode_index`` and ``timestamp``.
    """
    wanted = np.array(episodes, np.int64)
    if not np.isin(read_whole_column([file], "episode_index"), wanted).any():
        return
    with _open(file, names) as table:
        for batch in table.iter_batches(most_rows, columns=names, use_threads=False):
            indices = column_as_array(batch, "episode_index").reshape(-1)
            is_wanted = np.isin(indices, wanted)
            if is_wanted.any():
                columns = batch.filter(pyarrow.array(is_wanted))
                times = column_as_array(columns, "timestamp").reshape(-1)
                yield TableRows(indices[is_wanted], times, columns)


def read_whole_column(files: Sequence[Path], name: str) -> Array:
    """Returns one column of all the files, end to end."""
    parts = []
    for file in files:
        with reporting_damage(file), _open(file, [name]) as table:
            parts += [column_as_array(batch, name) for batch in table.iter_batches(columns=[name])]
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


def column_names(file: Path) -> set[str]:
    with reporting_damage(file), _open(file, []) as table:
        return set(table.schema_arrow.names)


def column_as_array(batch: pyarrow.RecordBatch, name: str) -> Array:
    """Returns a column as an array ``[rows, ...]``, with an axis for each level of lists in it."""
    column = batch[name]
    shape = [len(column)]
    while True:
        column = getattr(column, "storage", column)  # the plain values of an extension type
        if column.null_count:
            raise FormatError(f"the column {name!r} has empty cells: exclude= can leave it out")
        holds_lists = hasattr(column, "flatten")
        if not holds_lists:
            values: Array = column.to_numpy(zero_copy_only=False)
            return values.reshape(shape)
        lengths = pyarrow.compute.list_value_length(column).unique().to_pylist()
        if len(lengths) > 1:
            raise ShapeError(f"the column {name!r} has rows of unequal length: {lengths[:5]}")
        shape += lengths
        column = column.flatten()


def _open(file: Path, required_columns: Sequence[str]) -> pyarrow.parquet.ParquetFile:
    table = pyarrow.parquet.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
    missing = set(required_columns) - set(table.schema_arrow.names)
    if missing:
        table.close()
        raise FormatError(f"{file} has no column {min(missing)!r}")
    return table
