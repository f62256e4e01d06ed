"""A file that `save` wrote, mapped. Opening it reads only its header and its cursors."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from alfbuf.formats.file import Archive
from alfbuf.specs import CARRIERS
from alfbuf.store import growth, metadata_slots
from alfbuf.store.index import NEXT, OLDEST
from alfbuf.store.read_only import Rows, changed, keys_of_rows
from alfbuf.store.schema import METADATA_KEY, Entry, Kind, Schema
from alfbuf.store.unrolled import Unrolled
from alfbuf.system import files
from alfbuf.system.memory import Array

# A file's inode, its size and when it was last written to.
Signature = tuple[int, int, int]


def signature_of(status: os.stat_result) -> Signature:
    return status.st_ino, status.st_size, status.st_mtime_ns


class MappedFile:
    """It stays the same file, even if another takes its name.

    Attributes:
        block: all its bytes.
        signature: from before any of them was read.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._descriptor = files.open_file(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.signature = signature_of(os.fstat(self._descriptor))
        with open(file, "rb", opener=lambda *_: os.dup(self._descriptor)) as stream:
            self.archive = Archive(stream)
            self.block = np.asarray(np.memmap(stream, mode="r"))

    def sized(self, schema: Schema) -> Schema:
        """`schema`, with rings that hold the file's if they grow."""
        length = growth.length_for(self.archive.cursors[[OLDEST, NEXT]])
        room = growth.room_for(np.array(self.archive.extent(Kind.BY_ADDRESS)))
        return schema.sized(length, room)

    def array(self, schema: Schema, key: str, entry: Entry) -> Any:
        """One whose entry the archive has checked. A ring is an `Unrolled`."""
        if key == METADATA_KEY:
            text = self._tensor(key, entry, (*self.archive.entries[key]["shape"],))
            return metadata_slots.holding(text.tobytes())
        if not entry.is_ring:
            return self._tensor(key, entry, entry.spec.shape)
        lows, highs = self.archive.extent(entry.kind)
        items = self._tensor(key, entry, (int((highs - lows).sum()), *entry.spec.shape))
        return Unrolled(items, lows, highs, schema.shape(entry)[1])

    def verify(self) -> None:
        self.archive.verify_mapped(self.block)

    def was_written_to(self) -> bool:
        """`save` never does that: it puts a new file in the place of this one."""
        return signature_of(os.fstat(self._descriptor)) != self.signature

    def _tensor(self, key: str, entry: Entry, shape: tuple[int, ...]) -> Array:
        offset = self.archive.data_start + self.archive.entries[key]["data_offsets"][0]
        return np.ndarray(shape, CARRIERS[entry.spec.dtype], self.block, offset)


class FileRows(Rows):
    def __init__(self, mapped: MappedFile, schema: Schema) -> None:
        self.source = str(mapped.file)
        self.arrays = {
            key: mapped.array(schema, key, schema.entries[key]) for key in keys_of_rows(schema)
        }
        self._mapped = mapped
        self._schema = schema

    def differ(self) -> bool:
        return self._mapped.was_written_to()

    def verify(self) -> None:
        self._mapped.verify()

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_again, (self._mapped.file, self._mapped.signature, self._schema)


def open_file(file: Path, schema: Schema) -> tuple[Schema, Rows, dict[str, Any]]:
    """The schema with the file's sizes, its rows, and those other arrays that it has."""
    mapped = MappedFile(file)
    schema = mapped.sized(schema)
    left_out = {*mapped.archive.fresh_keys(schema.entries), *keys_of_rows(schema)}
    state = {
        key: mapped.array(schema, key, entry)
        for key, entry in schema.entries.items()
        if key not in left_out
    }
    return schema, FileRows(mapped, schema), state


def _map_again(file: Path, signature: Signature, schema: Schema) -> FileRows:
    mapped = MappedFile(file) if file.exists() else None
    if mapped is None or mapped.signature != signature:
        raise changed(file)
    return FileRows(mapped, schema)
