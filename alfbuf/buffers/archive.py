"""The file that `save` writes: the stored rows, in the safetensors format.

The format's library takes whole tensors, so the bytes are streamed here, straight from and to the
ring. Another thread works out their checksum meanwhile.
"""

import concurrent.futures
import contextlib
import json
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from alfbuf.buffers.checkpoint import check_constants, check_cursors, check_version
from alfbuf.buffers.copies import CURSORS_KEY, replace_contents
from alfbuf.buffers.folder import opened
from alfbuf.buffers.layout import FORMAT_VERSION, STATE, Kind, Place
from alfbuf.buffers.ring import Ring
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.kernels.protocol import CURSORS, END, EPISODE, START, Array
from alfbuf.kernels.tensors import as_array, as_tensor
from alfbuf.specs import CARRIERS

_CHUNK_BYTES = 2**22
_MAX_HEADER_BYTES = 10**8  # the format's own limit
_CHECKSUMS = struct.Struct("<II")  # CRC-32 of the header, and of all the tensors before this one


def write(file: Path, ring: Ring, description: dict[str, Any]) -> None:
    """Replaces `file` in one step, once the new one is on the disk."""
    file = file.resolve()
    if file.is_dir() or not file.parent.is_dir():
        raise InvalidValueError(f"cannot save to {file}: expected a file in a folder that exists")
    draft = file.with_name(f"{file.name}.{os.urandom(4).hex()}.partial")
    try:
        with draft.open("xb") as stream:
            if file.exists():
                shutil.copymode(file, draft)
            with ring.monitor:
                places = dict(sorted(ring.layout.saved.items(), key=_widest_first))
                header = _header(places, ring.cursors, description)
                stream.write(header)
                chunks = (
                    _as_bytes(piece)
                    for key, place in places.items()
                    for piece in _pieces(ring, key, *_extent(place.kind, ring.cursors))
                )
                checksum = _checksum(_through(stream.write, chunks))
            stream.write(_CHECKSUMS.pack(zlib.crc32(header), checksum))
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # or a power cut could undo the renaming
        with opened(file.parent, os.O_RDONLY) as directory:
            os.fsync(directory)


@contextlib.contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Turns what a description of the wrong form raises into one clear error."""
    try:
        yield
    except FormatError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise FormatError(f"{source} is damaged, or not alfbuf's: {error!r}") from None


class Archive:
    """An open file whose header has been checked.

    Attributes:
        description: of the buffer that was saved.
        entries: for each tensor, its dtype, shape and offsets, as the format gives them.
        data_start: the place in the file from which those offsets count.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._name = stream, stream.name
        size = os.fstat(stream.fileno()).st_size
        prefix = stream.read(9)
        length = int.from_bytes(prefix[:8], "little")
        if prefix[8:] != b"{":
            raise FormatError(f"{self._name} is not a file that alfbuf saved")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise self._damaged(f"it has {size:,} bytes, and claims a header of {length:,}")
        stream.seek(0)
        header = stream.read(8 + length)
        self.data_start = len(header)
        with reading(self._name):
            self.entries: dict[str, Any] = json.loads(header[8:])
            metadata = self.entries.pop("__metadata__", {})
            if metadata.get("format") != "alfbuf":
                raise FormatError(f"{self._name} is not a file that alfbuf saved")
            check_version(int(metadata["version"]), self._name)
            expected = self.data_start + self.entries.pop("crc32")["data_offsets"][1]
            if size != expected:
                raise self._damaged(f"it has {size:,} of {expected:,} bytes")
            stream.seek(size - _CHECKSUMS.size)
            header_checksum, self._checksum = _CHECKSUMS.unpack(stream.read())
            if zlib.crc32(header) != header_checksum:
                raise self._damaged("its header fails its checksum")
            self.description: dict[str, Any] = json.loads(metadata["buffer"])
            self._data_bytes = size - self.data_start - _CHECKSUMS.size
            self.cursors = self._read_cursors()

    def verify(self) -> None:
        self._stream.seek(self.data_start)
        self._compare(_checksum(self._skip(self._data_bytes)))

    def read_into(self, ring: Ring, check: Callable[[dict[str, Array]], None]) -> None:
        """Fills a new ring of any `max_length` with the newest rows, if `check` accepts them."""
        cursors = self.cursors.copy()
        cursors[START] = np.maximum(cursors[START], cursors[END] - ring.max_length)
        places = ring.layout.saved
        with reading(self._name):
            for key, place in places.items():
                # The state of a selector or limiter that is new to this buffer starts afresh.
                if key in self.entries or not key.startswith(STATE):
                    entry = self.entries.get(key, {})
                    wanted = _entry(place, self.cursors, entry.get("data_offsets", [0])[0])
                    if entry != wanted:
                        raise FormatError(
                            f"{self._name} does not fit the spec: {key!r} is {entry or None} "
                            f"there, and {wanted} here"
                        )
            entries = sorted(self.entries.items(), key=lambda item: item[1]["data_offsets"])
            begins, ends = np.array([entry["data_offsets"] for _, entry in entries], np.int64).T
            lengths = (ends - begins).tolist()
        if [*begins, self._data_bytes] != [0, *ends] or min(lengths) < 0:
            raise self._damaged("its tensors do not fill it")

        def chunks() -> Iterator[Array]:
            for (key, _), length in zip(entries, lengths, strict=True):
                if key in places and key != CURSORS_KEY:
                    yield from self._read_array(ring, key, cursors)
                else:
                    yield from self._skip(length)

        def fill() -> None:
            self._stream.seek(self.data_start)
            self._compare(_checksum(chunks()))
            for name, slot in ring.layout.slots.items():
                if slot.fill and STATE + name not in self.entries:
                    ring.state[name][...] = ring.state[slot.fill]
            check_constants(ring.layout, ring.state, self._name)
            check(ring.state | {"cursors": cursors})

        with ring.monitor:
            replace_contents(ring, cursors, fill)
            ring.restart_episodes()

    def _read_cursors(self) -> Array:
        envs = self.description["num_environments"]
        begin, end = self.entries[CURSORS_KEY]["data_offsets"]
        if not 0 <= begin < end == begin + 8 * CURSORS * envs <= self._data_bytes:
            raise self._damaged(f"it does not hold the cursors of {envs} envs")
        self._stream.seek(self.data_start + begin)
        cursors = np.frombuffer(self._stream.read(end - begin), np.int64).reshape(CURSORS, envs)
        check_cursors(cursors, self.description["max_length"])
        return cursors

    def _read_array(self, ring: Ring, key: str, cursors: Array) -> Iterator[Array]:
        place = ring.layout.places[key]
        if not place.is_ring:
            yield self._read(ring.arrays[key])
            return
        saved_low, high = _extent(place.kind, self.cursors)
        low = _extent(place.kind, cursors)[0]
        row_bytes = place.nbytes // (ring.envs * ring.max_length)
        whole = ring.arrays[key] if key in ring.arrays else ring.alias(key)
        for env in range(ring.envs):
            yield from self._skip(int(low[env] - saved_low[env]) * row_bytes)
            for piece in runs(whole[env], int(low[env]), int(high[env])):
                if isinstance(piece, np.ndarray):
                    yield self._read(piece)
                else:
                    staged = np.empty(piece.shape, CARRIERS[piece.dtype])
                    yield self._read(staged)
                    piece.copy_(as_tensor(staged, piece.dtype))

    def _read(self, target: Array) -> Array:
        chunk = _as_bytes(target)
        if self._stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise self._damaged("it ends early")
        return chunk

    def _skip(self, length: int) -> Iterator[Array]:
        for done in range(0, length, _CHUNK_BYTES):
            yield self._read(np.empty(min(_CHUNK_BYTES, length - done), np.uint8))

    def _compare(self, checksum: int) -> None:
        if checksum != self._checksum:
            raise self._damaged("its data fails its checksum")

    def _damaged(self, reason: str) -> FormatError:
        return FormatError(f"{self._name} is truncated or damaged: {reason}")


def _widest_first(item: tuple[str, Place]) -> int:
    """The format allows no gaps, so only this order keeps every tensor aligned."""
    return -item[1].spec.dtype.itemsize


def _extent(kind: Kind, cursors: Array) -> tuple[Array, Array]:
    """For each env, the numbers from and up to which a ring's items are saved."""
    if kind is Kind.BY_EPISODE:  # there are no more stored episodes than rows
        high = cursors[EPISODE] + 1
        return np.maximum(high - (cursors[END] - cursors[START]), 0), high
    return cursors[START], cursors[END]


def _entry(place: Place, cursors: Array, offset: int) -> dict[str, Any]:
    shape, dtype = list(place.spec.shape), place.spec.dtype
    if place.is_ring:
        low, high = _extent(place.kind, cursors)
        shape[:2] = [int((high - low).sum())]
    if dtype.is_complex:
        shape, dtype = [*shape, 2], dtype.to_real()
    name = {torch.bool: "BOOL", torch.bfloat16: "BF16"}.get(dtype)
    return {
        "dtype": name or f"{CARRIERS[dtype].kind.upper()}{8 * dtype.itemsize}",
        "shape": shape,
        "data_offsets": [offset, offset + int(np.prod(shape)) * dtype.itemsize],
    }


def _header(places: dict[str, Place], cursors: Array, description: dict[str, Any]) -> bytes:
    metadata = {"format": "alfbuf", "version": str(FORMAT_VERSION)}
    entries: dict[str, Any] = {"__metadata__": metadata | {"buffer": json.dumps(description)}}
    offset = 0
    for key, place in places.items():
        entries[key] = _entry(place, cursors, offset)
        offset = entries[key]["data_offsets"][1]
    size = _CHECKSUMS.size
    entries["crc32"] = {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset + size]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 16 + 8)
    return len(text).to_bytes(8, "little") + text


def _pieces(ring: Ring, key: str, low: Array, high: Array) -> Iterator[Array]:
    place = ring.layout.places[key]
    if not place.is_ring:
        yield ring.arrays[key]
        return
    whole = ring.arrays[key] if key in ring.arrays else ring.alias(key)
    for env in range(ring.envs):
        for piece in runs(whole[env], int(low[env]), int(high[env])):
            yield piece if isinstance(piece, np.ndarray) else as_array(piece)


def runs(rows: Any, low: int, high: int) -> Iterator[Any]:
    """Slices of one env's `rows` that cover the numbers from `low` to `high`, in order."""
    longest = max(_CHUNK_BYTES // max(rows[:1].nbytes, 1), 1)
    while low < high:
        slot = low % len(rows)
        length = min(high - low, len(rows) - slot, longest)
        yield rows[slot : slot + length]
        low += length


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _through(action: Callable[[Any], Any], chunks: Iterable[Array]) -> Iterator[Array]:
    for chunk in chunks:
        action(chunk)
        yield chunk


def _checksum(chunks: Iterable[Array]) -> int:
    """CRC-32 of `chunks`. Each large one is summed while the next is being made."""
    checksum, pending = 0, None
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for chunk in chunks:
            checksum, pending = pending.result() if pending else checksum, None
            if len(chunk) < _CHUNK_BYTES // 16:
                checksum = zlib.crc32(chunk.data, checksum)
            else:
                pending = pool.submit(zlib.crc32, chunk.data, checksum)
    return pending.result() if pending else checksum
