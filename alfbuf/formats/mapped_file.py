"""Reads a saved file in place, through a mapping. Opening it reads no rows."""

import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alfbuf.formats.file_reader import FileReader
from alfbuf.specs import NUMPY_DTYPES
from alfbuf.store import growth, metadata_slots
from alfbuf.store.index import NEXT, OLDEST
from alfbuf.store.read_only import Rows, changed, keys_of_rows
from alfbuf.store.schema import METADATA_KEY, Entry, Schema
from alfbuf.store.unrolled import Unrolled
from alfbuf.system import files
from alfbuf.system.memory import Array


class FileSignature(NamedTuple):
    """What the file system says of a file. It changes if the file is written to or replaced."""

    inode: int
    size: int
    modified_ns: int


class OpenedInPlace(NamedTuple):
    """A file or a folder that was opened for reading in place.

    Attributes:
        schema: the schema that was asked for, with the sizes that the stored rings need.
        rows: the arrays that stay where they lie.
        state: the other arrays that were found, by key. The caller copies them. A ring among them
            may be an `Unrolled`.
    """

    schema: Schema
    rows: Rows
    state: dict[str, Any]


def signature_of(status: os.stat_result) -> FileSignature:
    return FileSignature(status.st_ino, status.st_size, status.st_mtime_ns)


class MappedFile:
    """A saved file, mapped read-only. It stays the same file, even if another takes its name.

    Attributes:
        reader: has checked the file's header, and knows where its tensors lie.
        file_bytes: the whole file, as uint8.
        signature: the file's signature from before any of it was read.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._descriptor = files.open_file(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.signature = signature_of(os.fstat(self._descriptor))
        # The stream is named after the path, for messages, but reads the file that is open already.
        with open(file, "rb", opener=lambda *_: os.dup(self._descriptor)) as stream:
            self.reader = FileReader(stream)
            self.file_bytes = np.asarray(np.memmap(stream, mode="r"))

    def sized(self, schema: Schema) -> Schema:
        """Returns `schema` with each size that can grow set large enough for the file's rows."""
        contents = self.reader.contents
        length = growth.length_for(contents.cursors[[OLDEST, NEXT]])
        return schema.sized(length, growth.room_for(contents.addresses))

    def array(self, schema: Schema, key: str, entry: Entry) -> Array | Unrolled:
        """Returns one of the file's arrays. `reader.check_entries` must have accepted its entry.

        A ring comes as an `Unrolled`. Only the metadata is copied.
        """
        if key == METADATA_KEY:
            text = self._tensor(key, entry, tuple(self.reader.tensor_headers[key]["shape"]))
            return metadata_slots.slots_holding(text.tobytes())
        if not entry.is_ring:
            return self._tensor(key, entry, entry.spec.shape)
        lows, highs = self.reader.contents.item_range(entry.kind)
        items = self._tensor(key, entry, (int((highs - lows).sum()), *entry.spec.shape))
        ring_length = schema.shape(entry)[1]
        return Unrolled(items, lows, highs, ring_length)

    def verify(self) -> None:
        """Reads the whole file, and raises a `FormatError` if it fails its checksum."""
        self.reader.verify_mapped(self.file_bytes)

    def was_written_to(self) -> bool:
        """Returns whether the file was changed in place. `save` never does that: it replaces it."""
        return signature_of(os.fstat(self._descriptor)) != self.signature

    def _tensor(self, key: str, entry: Entry, shape: tuple[int, ...]) -> Array:
        begin, _ = self.reader.tensor_headers[key]["data_offsets"]
        offset = self.reader.data_start + begin
        return np.ndarray(shape, NUMPY_DTYPES[entry.spec.dtype], self.file_bytes, offset)


class FileRows(Rows):
    """The rows of a mapped file."""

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

    def __reduce__(self) -> tuple[object, ...]:
        return _map_again, (self._mapped.file, self._mapped.signature, self._schema)


def open_file(file: Path, schema: Schema) -> OpenedInPlace:
    """Maps a saved file, and checks that its tensors fit `schema`."""
    mapped = MappedFile(file)
    schema = mapped.sized(schema)
    left_out = {*mapped.reader.absent_keys(schema.entries), *keys_of_rows(schema)}
    state = {
        key: mapped.array(schema, key, entry)
        for key, entry in schema.entries.items()
        if key not in left_out
    }
    return OpenedInPlace(schema, FileRows(mapped, schema), state)


def _map_again(file: Path, signature: FileSignature, schema: Schema) -> FileRows:
    """Unpickles a `FileRows`. It raises a `StateError` if the file is no longer the same."""
    if not file.exists():
        raise changed(file)
    mapped = MappedFile(file)
    if mapped.signature != signature:
        raise changed(file)
    return FileRows(mapped, schema)
