"""OGBench's npz files, in which ``terminals`` marks the row of each final observation."""

import contextlib
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from alfbuf.datasets.importers.column_sources import source_with_final_rows
from alfbuf.datasets.importers.columns import read_flags
from alfbuf.datasets.importers.episode_ends import ends_from_last_rows
from alfbuf.datasets.importers.named_arrays import as_columns
from alfbuf.datasets.importers.source import Source
from alfbuf.datasets.paths import drop_excluded
from alfbuf.errors import FormatError
from alfbuf.system.memory import Array

_REQUIRED = ("observations", "actions", "terminals")
# In a file with any of these arrays, ``terminals`` means something else.
_NEVER_STORED = ("rewards", "next_observations", "timeouts", "valids", "masks")


def read(path: Path, stack: contextlib.ExitStack, *, exclude: Sequence[str] = ()) -> Source:
    """Reads a file. All of its episodes are truncated, since OGBench stores no terminations."""
    archive = stack.enter_context(zipfile.ZipFile(path))
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    has_required = all(key in members for key in _REQUIRED)
    if not has_required or any(key in members for key in _NEVER_STORED):
        raise FormatError(
            f"{path} is not as OGBench stores its datasets: it holds {list(members)!r:.200}. "
            "alfbuf.data.from_arrays takes any arrays, with their layout"
        )
    arrays = {
        key: _NpyColumn(stack.enter_context(archive.open(name))) for key, name in members.items()
    }
    left_out: dict[str, str] = {}
    columns = as_columns(arrays, str(path), _REQUIRED, left_out)
    ends = ends_from_last_rows(read_flags(columns.pop("terminals"), "terminals"))
    columns = drop_excluded(columns, exclude, left_out)
    terminated = np.zeros(len(ends), bool)
    return source_with_final_rows("OGBench", columns, ends, terminated, left_out)


class _NpyColumn:
    """An array in an npz file. NumPy would read it whole, and this reads the rows asked for."""

    def __init__(self, stream: IO[bytes]) -> None:
        if np.lib.format.read_magic(stream) == (1, 0):
            header = np.lib.format.read_array_header_1_0(stream)
        else:
            header = np.lib.format.read_array_header_2_0(stream)
        self.shape, self._is_column_major, self.dtype = header
        self._stream = stream
        self._data_offset = stream.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if not self._is_column_major:
            low, high, _ = rows.indices(self.shape[0])
            return self._read_flat(low, high).reshape(high - low, *self.shape[1:])
        # No row's values lie together, so the whole array has to be read.
        if self._whole is None:
            self._whole = self._read_flat(0, self.shape[0]).reshape(self.shape, order="F")
        return self._whole[rows]

    def _read_flat(self, low: int, high: int) -> Array:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream.seek(self._data_offset + low * row_bytes)
        return np.frombuffer(self._stream.read((high - low) * row_bytes), self.dtype)
