"""What the writer and the reader of a saved file agree on: which items it has, and where.

The file is in the safetensors format. It has the length of its header, the header as JSON, and then
the tensors with no gaps between them. Of each ring it holds only the items that are in use, oldest
first and env after env. The last tensor holds the checksums.
"""

import math
import struct
from typing import NamedTuple, TypedDict

import numpy as np
import torch

from alfbuf.formats import migrations
from alfbuf.specs import NUMPY_DTYPES, TensorSpec
from alfbuf.store.index import EPISODE, NEXT, OLDEST
from alfbuf.store.schema import Entry, Kind
from alfbuf.system.memory import Array

LENGTH_BYTES = 8  # The size of the little-endian number that gives the header's length.

# The last tensor holds the CRC-32 of the header, and then that of all the other tensors.
CRC_KEY = "crc32"
CRC_PAIR = struct.Struct("<II")


class TensorHeader(TypedDict):
    """A tensor's entry in the header. Its two offsets count from the end of the header."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]


class FileContents(NamedTuple):
    """Says which items of each ring a file holds.

    Attributes:
        cursors: the buffer's cursors, ``[CURSORS, envs]``.
        addresses: ``[2, envs]``, the first address of each env's bytes and the one after its last.
        version: the file's format version.
    """

    cursors: Array
    addresses: Array
    version: int

    def item_range(self, kind: Kind) -> tuple[Array, Array]:
        """Returns the number of each env's first item in such a ring, and the one after its last.

        The numbers are positions, episode numbers or addresses, as `kind` says.
        """
        if kind is Kind.BY_ADDRESS:
            return self.addresses[0], self.addresses[1]
        if kind is Kind.BY_EPISODE:
            # There are no more stored episodes than rows. The newest is saved even if its rows are
            # gone, because it may go on, and it may have been dropped.
            rows = self.cursors[NEXT] - self.cursors[OLDEST]
            count = np.maximum(rows, migrations.fewest_episodes_in_file(self.version))
            high = self.cursors[EPISODE] + 1
            return np.maximum(high - count, 0), high
        return self.cursors[OLDEST], self.cursors[NEXT]

    def tensor_header(self, entry: Entry, offset: int) -> TensorHeader:
        """Returns what the header says of an array whose bytes begin at `offset`."""
        shape = list(entry.spec.shape)
        dtype = entry.spec.dtype
        if entry.is_ring:
            low, high = self.item_range(entry.kind)
            shape.insert(0, int((high - low).sum()))
        if dtype.is_complex:
            shape.append(2)
            dtype = dtype.to_real()
        end = offset + math.prod(shape) * dtype.itemsize
        return TensorHeader(dtype=_safetensors_name(dtype), shape=shape, data_offsets=[offset, end])


def metadata_entry(text_bytes: int) -> Entry:
    """Describes the metadata as a file holds it: only its text, without the two slots."""
    return Entry(TensorSpec((text_bytes,), torch.uint8))


def _safetensors_name(dtype: torch.dtype) -> str:
    if dtype is torch.bool:
        return "BOOL"
    if dtype is torch.bfloat16:
        return "BF16"
    return f"{NUMPY_DTYPES[dtype].kind.upper()}{8 * dtype.itemsize}"  # For example, "F32" or "U8".
