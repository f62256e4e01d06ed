"""OGBench's npz files, in which `terminals` marks the row of each final observation."""

import contextlib
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from alfbuf.datasets.importers.groups import columns_of
from alfbuf.datasets.importers.source import Source, ends_at, from_final_rows, read_flags, without
from alfbuf.errors import FormatError
from alfbuf.system.memory import Array

_REQUIRED = ("observations", "actions", "terminals")
# Beside any of these, `terminals` means something else.
_FOREIGN = ("rewards", "next_observations", "timeouts", "valids", "masks")


def read(path: Path, stack: contextlib.ExitStack, *, exclude: Sequence[str] = ()) -> Source:
    archive = stack.enter_context(zipfile.ZipFile(path))
    left_out = dict[str, str]()
    names = {name.removesuffix(".npy"): name for name in archive.namelist()}
    if names.keys() & _FOREIGN or _REQUIRED - names.keys():
        raise FormatError(
            f"{path} is not as OGBench stores its datasets: it holds {[*names]!r:.200}. "
            "alfbuf.data.from_arrays takes any arrays, with their layout"
        )
    arrays = {key: _Member(stack.enter_context(archive.open(name))) for key, name in names.items()}
    columns = columns_of(arrays, str(path), _REQUIRED, left_out)
    ends = ends_at(read_flags(columns.pop("terminals"), "terminals"))
    columns = without(columns, exclude, left_out)
    return from_final_rows("OGBench", columns, ends, np.zeros(len(ends), bool), left_out)


class _Member:
    """An array in an npz file. NumPy would read it whole, and this reads the rows asked for."""

    def __init__(self, stream: IO[bytes]) -> None:
        npy = np.lib.format
        is_first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        self.shape, self._is_column_major, self.dtype = read_header(stream)
        self._stream = stream
        self._start = stream.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if not self._is_column_major:
            low, high, _ = rows.indices(self.shape[0])
            return self._read(low, high).reshape(high - low, *self.shape[1:])
        if self._whole is None:  # since no row's values lie together
            self._whole = self._read(0, self.shape[0]).reshape(self.shape, order="F")
        return self._whole[rows]

    def _read(self, low: int, high: int) -> Array:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream.seek(self._start + low * row_bytes)
        return np.frombuffer(self._stream.read((high - low) * row_bytes), self.dtype)
