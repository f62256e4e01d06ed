"""Writes the file that `save` makes. file_layout.py says what is in it.

The safetensors library takes only whole tensors, which would mean a copy of every ring. So this
module streams the bytes itself, straight from the rings.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.formats import disk
from alfbuf.formats.chunks import as_bytes, crc32_of, ring_chunks
from alfbuf.formats.description import MAX_HEADER_BYTES
from alfbuf.formats.file_layout import (
    CRC_KEY,
    CRC_PAIR,
    LENGTH_BYTES,
    FileContents,
    TensorHeader,
    metadata_entry,
)
from alfbuf.formats.folder_store import has_open
from alfbuf.formats.saved_rows import SavedRows
from alfbuf.formats.state_dict import VERSION, VERSION_KEY, saved_entries
from alfbuf.store.schema import BYTES_KEY, DATA, METADATA_KEY, Entry
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

_DATA_ALIGNMENT = 16  # The first tensor begins at a multiple of this many bytes.


def write(file: Path, store: Store, description: Mapping[str, object]) -> None:
    """Saves `store` as `file`. An old file is replaced only once the new one is on the disk.

    It holds the store's lock while it writes the rows, but not while it waits for the disk.
    """
    file = _checked_target(file, store)
    entries = _widest_first(saved_entries(store.schema))
    with (
        disk.replacing(file) as stream,
        store.lock_when_no_write_is_open(),
        store.copying_all_rows(),
    ):
        rows = SavedRows(store)
        entries[METADATA_KEY] = metadata_entry(len(rows.whole_array(METADATA_KEY)))
        contents = FileContents(store.cursors.copy(), rows.addresses, VERSION)
        header = _header(entries, contents, description)
        stream.write(header)
        chunks = (chunk for key in entries for chunk in _chunks_of(store, rows, contents, key))
        data_crc = crc32_of(_write_each(stream, chunks))
        stream.write(CRC_PAIR.pack(zlib.crc32(header), data_crc))


def _checked_target(given: Path, store: Store) -> Path:
    """Returns the file that a save to `given` replaces, or raises if it must not be replaced."""
    given = disk.user_path(given)
    file = given.resolve()
    if file.is_dir() or not file.parent.is_dir():
        raise InvalidValueError(f"cannot save to {file}: expected a file in a folder that exists")
    if disk.belongs_to_a_buffer_folder(given) or has_open(store, file):
        raise InvalidValueError(
            f"cannot save to {given}: it is a file of a buffer's folder, which that would ruin. "
            "Pass another name. To put a folder's rows on the disk, call flush()"
        )
    return file


def _widest_first(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Puts the widest dtypes first. The format has no gaps, so only that keeps tensors aligned."""
    keys = sorted(entries, key=lambda key: -entries[key].spec.dtype.itemsize)
    return {key: entries[key] for key in keys}


def _header(
    entries: Mapping[str, Entry], contents: FileContents, description: Mapping[str, object]
) -> bytes:
    """Returns all the bytes that come before the first tensor."""
    try:
        metadata = {"format": "alfbuf", "version": str(VERSION), "buffer": json.dumps(description)}
    except RecursionError:
        raise UnsupportedError("the spec is nested too deeply for a file") from None
    if BYTES_KEY in entries:
        metadata["addresses"] = json.dumps(contents.addresses.tolist())
    tensors: dict[str, TensorHeader] = {}
    offset = 0
    for key, entry in entries.items():
        tensors[key] = contents.tensor_header(entry, offset)
        _, offset = tensors[key]["data_offsets"]
    tensors[CRC_KEY] = TensorHeader(
        dtype="U8", shape=[CRC_PAIR.size], data_offsets=[offset, offset + CRC_PAIR.size]
    )
    text = json.dumps({"__metadata__": metadata, **tensors}).encode()
    padding = -len(text) % _DATA_ALIGNMENT + (_DATA_ALIGNMENT - LENGTH_BYTES)
    text += b" " * padding
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedError(f"the spec needs a header of over {MAX_HEADER_BYTES:,} bytes")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _chunks_of(store: Store, rows: SavedRows, contents: FileContents, key: str) -> Iterator[Array]:
    """Yields the arrays that make up the file's tensor `key`, in order."""
    if key == VERSION_KEY:
        yield np.array(VERSION, np.int64)
    elif key == BYTES_KEY:
        yield from rows.byte_chunks()
    elif key.startswith(DATA):
        yield from rows.leaf_chunks(store.schema.data_keys.index(key))
    elif store.schema.entries[key].is_ring:
        low, high = contents.item_range(store.schema.entries[key].kind)
        for env in range(store.envs):
            yield from map(as_array, ring_chunks(store, key, env, int(low[env]), int(high[env])))
    else:
        yield rows.whole_array(key)


def _write_each(stream: BinaryIO, chunks: Iterable[Array]) -> Iterator[Array]:
    """Writes each chunk to `stream`, and then yields its bytes for the checksum."""
    for chunk in chunks:
        chunk_bytes = as_bytes(chunk)
        stream.write(chunk_bytes.data)
        yield chunk_bytes
