"""The file that `save` writes: the stored rows, in the safetensors format.

The format's library takes whole tensors, so the bytes are streamed here, straight from and to the
ring. Another thread works out their checksum meanwhile.
"""

import concurrent.futures
import json
import math
import operator
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from alfbuf.engine.native import _host
from alfbuf.errors import FormatError, InvalidValueError, UnsupportedError
from alfbuf.formats import disk, durability, migrations
from alfbuf.formats.description import MAX_HEADER_BYTES, bare_schema, check_version, reading
from alfbuf.formats.saved_rows import SavedRows, slices
from alfbuf.formats.state_dict import (
    VERSION,
    VERSION_KEY,
    check_constants,
    check_cursors,
    saved_entries,
)
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store import growth, metadata_slots
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.index import CHUNK_BYTES, CURSORS, EPISODE, NEXT, OLDEST
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, DATA, METADATA_KEY, STATE, Entry, Kind
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_tensor
from alfbuf.system.memory import Array

_CHECKSUMS = struct.Struct("<II")  # CRC-32 of the header, and of all the tensors before this one


def write(file: Path, store: Store, description: dict[str, Any]) -> None:
    """Replaces `file` in one step, once the new one is on the disk."""
    file = _checked_target(file, store)
    entries = dict(sorted(saved_entries(store.schema).items(), key=_widest_first))
    with disk.replacing(file) as stream, store.lock_when_no_write_is_open(), store.copying_out():
        rows = SavedRows(store)
        entries[METADATA_KEY] = _text_entry(len(rows.whole(METADATA_KEY)))
        bounds = np.concatenate([store.cursors, rows.addresses])
        header = _header(entries, bounds, description)
        stream.write(header)
        pieces = (piece for key in entries for piece in _pieces(store, rows, key, bounds))
        chunks = (_as_bytes(piece) for piece in pieces)
        checksum = _checksum(_through(stream.write, chunks))
        stream.write(_CHECKSUMS.pack(zlib.crc32(header), checksum))


class Archive:
    """An open file whose header has been checked.

    Attributes:
        description: of the buffer that was saved.
        entries: for each tensor, its dtype, shape and offsets, as the format gives them.
        data_start: the place in the file from which those offsets count.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._name = stream.name
        size = os.fstat(stream.fileno()).st_size
        prefix = stream.read(9)
        length = int.from_bytes(prefix[:8], "little")
        if prefix[8:] != b"{":
            raise FormatError(f"{self._name} is not a file that alfbuf saved")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise self._damaged(f"it has {size:,} bytes, and claims a header of {length:,}")
        stream.seek(0)
        header = stream.read(8 + length)
        self.data_start = len(header)
        with reading(self._name):
            self.entries: dict[str, Any] = json.loads(header[8:])
            metadata = self.entries.pop("__metadata__", {})
            if metadata.get("format") != "alfbuf":
                raise FormatError(f"{self._name} is not a file that alfbuf saved")
            self._version = int(metadata["version"])
            check_version(self._version, VERSION, self._name)
            expected = self.data_start + self.entries.pop("crc32")["data_offsets"][1]
            if size != expected:
                raise self._damaged(f"it has {size:,} of {expected:,} bytes")
            stream.seek(size - _CHECKSUMS.size)
            header_checksum, self._checksum = _CHECKSUMS.unpack(stream.read())
            if zlib.crc32(header) != header_checksum:
                raise self._damaged("its header fails its checksum")
            description = json.loads(metadata["buffer"])
            self.description = migrations.upgrade_description(self._version, description)
            self._data_bytes = size - self.data_start - _CHECKSUMS.size
            self.cursors = self._read_cursors()
            addresses = self._checked_addresses(json.loads(metadata.get("addresses", "0")))
            self._bounds = np.concatenate([self.cursors, addresses])
            # Before anyone allocates what the description asks for.
            self.check_entries(saved_entries(bare_schema(self.description)))
            self._lengths = self._measure()

    def verify(self) -> None:
        self._stream.seek(self.data_start)
        self._compare(_checksum(self._skip(self._data_bytes)))

    def verify_mapped(self, block: Array) -> None:
        """As `verify`, for the whole file's bytes."""
        self._compare(_host.crc32(block[self.data_start :][: self._data_bytes]))

    def read_into(self, store: Store, check: Callable[[dict[str, Array]], None]) -> None:
        """Fills a new store of any `max_length` with the newest rows, if `check` accepts them."""
        bounds = self._bounds.copy()
        wanted = store.schema.entries
        cursors = bounds[:CURSORS]
        cursors[OLDEST] = np.maximum(cursors[OLDEST], cursors[NEXT] - store.schema.longest)
        length = growth.length_for(cursors[[OLDEST, NEXT]])
        sizes = store.schema.sized(length, growth.room_for(bounds[CURSORS:]))
        fresh = self.fresh_keys(wanted)

        def chunks() -> Iterator[Array]:
            for key, length in self._lengths.items():
                if key in wanted and key != CURSORS_KEY:
                    yield from self._read_array(store, key, bounds)
                else:
                    yield from self._skip(length)

        def fill() -> None:
            self._stream.seek(self.data_start)
            self._compare(_checksum(chunks()))
            if STATE + "priorities" in fresh:
                for piece in _rings(store, STATE + "priorities", bounds):
                    piece[...] = store.state["largest_priority"]
            check_constants(store.schema, store.arrays, self._name)
            metadata_slots.decode(store.arrays[METADATA_KEY], self._name)
            check(store.state | {"cursors": cursors})
            if store.bytes:
                ByteRing(store.schema, store.arrays | {CURSORS_KEY: cursors}).check()

        durability.load(store, cursors, fill, sizes)

    def fresh_keys(self, wanted: dict[str, Entry]) -> set[str]:
        """Those of new parts and of later versions, which start afresh. It checks the others."""
        fresh = {key for key in wanted if key.startswith(STATE) and key not in self.entries}
        fresh.difference_update(migrations.required_in(self._version))
        self.check_entries({key: wanted[key] for key in wanted if key not in fresh})
        return fresh

    def extent(self, kind: Kind) -> tuple[Array, Array]:
        """For each env, the numbers from and up to which a ring's items are saved."""
        return _extent(kind, self._bounds, self._version)

    def check_entries(self, wanted: dict[str, Entry]) -> None:
        too_new = migrations.added_after(self._version, wanted.keys() - self.entries.keys())
        for key, entry in wanted.items():
            if key in too_new:
                continue
            there = self.entries.get(key, {})
            if key == METADATA_KEY:
                size = there.get("shape", [0])[0]
                entry = _text_entry(min(max(size, 0), metadata_slots.MAX_BYTES))
            offset = there.get("data_offsets", [0])[0]
            here = _entry(entry, self.extent(entry.kind), offset)
            if there != here:
                raise FormatError(
                    f"{self._name} does not fit the spec: {key!r} is {there or None} there, "
                    f"and {here} here"
                )

    def _measure(self) -> dict[str, int]:
        """The bytes of each tensor, in the order in which they lie."""
        spans = sorted((entry["data_offsets"], key) for key, entry in self.entries.items())
        lengths = {key: operator.index(end - begin) for (begin, end), key in spans}
        begins, ends = zip(*(span for span, _ in spans), strict=True)
        if (*begins, self._data_bytes) != (0, *ends) or min(lengths.values()) < 0:
            raise self._damaged("its tensors do not fill it")
        return lengths

    def _read_cursors(self) -> Array:
        envs = self.description["num_environments"]
        begin, end = self.entries[CURSORS_KEY]["data_offsets"]
        if not 0 <= begin < end == begin + 8 * CURSORS * envs <= self._data_bytes:
            raise self._damaged(f"it does not hold the cursors of {envs} envs")
        self._stream.seek(self.data_start + begin)
        cursors = np.frombuffer(self._stream.read(end - begin), np.int64).reshape(CURSORS, envs)
        check_cursors(cursors, bare_schema(self.description).longest)
        return cursors

    def _checked_addresses(self, given: Any) -> Array:
        envs = self.cursors.shape[1]
        low, high = addresses = np.broadcast_to(np.array(given, np.int64), (2, envs))
        schema = bare_schema(self.description)
        room = self._data_bytes if schema.room_grows else schema.room
        if not ((low >= 0) & (low <= high) & (high < 2**62) & (high - low <= room)).all():
            raise self._damaged("the addresses of its bytes make no sense")
        return addresses

    def _read_array(self, store: Store, key: str, bounds: Array) -> Iterator[Array]:
        entry = store.schema.entries[key]
        if key == METADATA_KEY:
            text = self._read(np.empty(self._lengths[key], np.uint8))
            store.arrays[key][...] = metadata_slots.holding(text.tobytes())
            yield text
            return
        if not entry.is_ring:
            yield self._read(store.arrays[key])
            return
        saved_low, high = self.extent(entry.kind)
        if store.bytes and key == BYTES_KEY:
            for env in range(store.envs):
                yield from map(self._read_part, store.bytes.parts(env, saved_low[env], high[env]))
            return
        low = _extent(entry.kind, bounds, self._version)[0]
        dtype = entry.spec.dtype
        whole: Any = store.arrays[key] if key in store.arrays else store.alias(key)
        for env in range(store.envs):
            yield from self._skip(
                int(low[env] - saved_low[env]) * entry.spec.numel * dtype.itemsize
            )
            for piece in slices(whole, env, int(low[env]), int(high[env])):
                if isinstance(piece, np.ndarray):
                    yield self._read_part(piece)
                    continue
                staged = np.empty(piece.shape, CARRIERS[dtype])
                yield self._read(staged)
                piece[...] = as_tensor(staged, dtype)

    def _read_part(self, part: Array) -> Array:
        """As `_read`, for a target that need not be contiguous."""
        if part.flags.c_contiguous:
            return self._read(part)
        staged = np.empty(part.shape, part.dtype)
        chunk = self._read(staged)
        part[...] = staged
        return chunk

    def _read(self, target: Array) -> Array:
        chunk = _as_bytes(target)
        if self._stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise self._damaged("it ends early")
        return chunk

    def _skip(self, length: int) -> Iterator[Array]:
        for done in range(0, length, CHUNK_BYTES):
            yield self._read(np.empty(min(CHUNK_BYTES, length - done), np.uint8))

    def _compare(self, checksum: int) -> None:
        if checksum != self._checksum:
            raise self._damaged("its data fails its checksum")

    def _damaged(self, reason: str) -> FormatError:
        return FormatError(f"{self._name} is truncated or damaged: {reason}")


def _checked_target(given: Path, store: Store) -> Path:
    """The file that a save to `given` replaces."""
    given = disk.user_path(given)
    file = given.resolve()
    if file.is_dir() or not file.parent.is_dir():
        raise InvalidValueError(f"cannot save to {file}: expected a file in a folder that exists")
    if disk.is_of_a_folder(given) or durability.is_own_file(store, file):
        raise InvalidValueError(
            f"cannot save to {given}: it is a file of a buffer's folder, which that would ruin. "
            "Pass another name. To put a folder's rows on the disk, call flush()"
        )
    return file


def _text_entry(size: int) -> Entry:
    """A file has only the text of the metadata, and not the slots that hold it."""
    return Entry(TensorSpec((size,), torch.uint8))


def _widest_first(item: tuple[str, Entry]) -> int:
    """The format allows no gaps, so only this order keeps every tensor aligned."""
    return -item[1].spec.dtype.itemsize


def _extent(kind: Kind, bounds: Array, version: int = VERSION) -> tuple[Array, Array]:
    """For each env, the numbers from and up to which a ring's items are saved.

    Args:
        bounds: the cursors, and then the addresses from and up to which each env holds bytes.
    """
    if kind is Kind.BY_ADDRESS:
        return bounds[CURSORS], bounds[CURSORS + 1]
    if kind is Kind.BY_EPISODE:
        # There are no more stored episodes than rows. The newest is saved even if its rows are
        # gone, since it may go on, and may be dropped.
        fewest = migrations.fewest_episodes_in_file(version)
        count = np.maximum(bounds[NEXT] - bounds[OLDEST], fewest)
        high = bounds[EPISODE] + 1
        return np.maximum(high - count, 0), high
    return bounds[OLDEST], bounds[NEXT]


def _entry(entry: Entry, extent: tuple[Array, Array], offset: int) -> dict[str, Any]:
    shape = list(entry.spec.shape)
    dtype = entry.spec.dtype
    if entry.is_ring:
        low, high = extent
        shape.insert(0, int((high - low).sum()))
    if dtype.is_complex:
        shape = [*shape, 2]
        dtype = dtype.to_real()
    name = {torch.bool: "BOOL", torch.bfloat16: "BF16"}.get(dtype)
    return {
        "dtype": name or f"{CARRIERS[dtype].kind.upper()}{8 * dtype.itemsize}",
        "shape": shape,
        "data_offsets": [offset, offset + math.prod(shape) * dtype.itemsize],
    }


def _header(saved: dict[str, Entry], bounds: Array, description: dict[str, Any]) -> bytes:
    try:
        metadata = {"format": "alfbuf", "version": str(VERSION), "buffer": json.dumps(description)}
    except RecursionError:
        raise UnsupportedError("the spec is nested too deeply for a file") from None
    if BYTES_KEY in saved:
        metadata["addresses"] = json.dumps(bounds[CURSORS:].tolist())
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for key, entry in saved.items():
        entries[key] = _entry(entry, _extent(entry.kind, bounds), offset)
        offset = entries[key]["data_offsets"][1]
    size = _CHECKSUMS.size
    entries["crc32"] = {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset + size]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 16 + 8)
    if len(text) > MAX_HEADER_BYTES:
        raise UnsupportedError(f"the spec needs a header of over {MAX_HEADER_BYTES:,} bytes")
    return len(text).to_bytes(8, "little") + text


def _pieces(store: Store, rows: SavedRows, key: str, bounds: Array) -> Iterable[Array]:
    if key == VERSION_KEY:
        return [np.array(VERSION, np.int64)]
    if key == BYTES_KEY:
        return rows.bytes()
    if key.startswith(DATA):
        return rows.data(store.schema.data_keys.index(key))
    if store.schema.entries[key].is_ring:
        return map(np.ascontiguousarray, _rings(store, key, bounds))
    return [rows.whole(key)]


def _rings(store: Store, key: str, bounds: Array) -> Iterator[Array]:
    """Slices of a ring of the parts' state that cover what is saved of it, env after env."""
    low, high = _extent(store.schema.entries[key].kind, bounds)
    for env in range(store.envs):
        yield from slices(store.arrays[key], env, int(low[env]), int(high[env]))


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _through(action: Callable[[Any], Any], chunks: Iterable[Array]) -> Iterator[Array]:
    for chunk in chunks:
        action(chunk)
        yield chunk


def _checksum(chunks: Iterable[Array]) -> int:
    """CRC-32 of `chunks`. Each large one is summed while the next is being made."""
    checksum = 0
    pending = None
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for chunk in chunks:
            checksum = pending.result() if pending else checksum
            pending = None
            if len(chunk) < CHUNK_BYTES // 16:
                checksum = zlib.crc32(chunk.data, checksum)
            else:
                pending = pool.submit(zlib.crc32, chunk.data, checksum)
    return pending.result() if pending else checksum
