"""Checks a saved file, and streams it into a store. file_layout.py says what is in the file."""

import io
import json
import operator
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from alfbuf.engine.native import _host
from alfbuf.errors import FormatError
from alfbuf.formats import durability, migrations
from alfbuf.formats.chunks import as_bytes, crc32_of, ring_chunks
from alfbuf.formats.description import MAX_HEADER_BYTES, bare_schema, check_version, reading
from alfbuf.formats.file_layout import CRC_KEY, CRC_PAIR, LENGTH_BYTES, FileContents, metadata_entry
from alfbuf.formats.state_dict import (
    COUNTER_LIMIT,
    PRIORITIES_KEY,
    VERSION,
    check_constants,
    check_cursors,
    saved_entries,
)
from alfbuf.specs import NUMPY_DTYPES
from alfbuf.store import growth, metadata_slots
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.index import CHUNK_BYTES, CURSORS, NEXT, OLDEST
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, METADATA_KEY, STATE, Entry, Schema
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_tensor
from alfbuf.system.memory import Array

_ZIP_SIGNATURE = b"PK\x03\x04"  # `torch.save` writes a zip archive, which begins with this.


class FileReader:
    """A saved file that is open. The constructor checks its header and its cursors, but no rows.

    Attributes:
        description: the description of the buffer that was saved.
        tensor_headers: what the header says of each tensor but the checksums, by key.
        data_start: the offset in the file at which the first tensor begins.
        contents: says which items of each ring the file holds.

    Raises:
        FormatError: if the file is damaged, is not alfbuf's, or is of a newer version.
    """

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self._name = stream.name
        file_size = os.fstat(stream.fileno()).st_size
        header = self._read_header(file_size)
        self.data_start = len(header)
        self._data_bytes = file_size - self.data_start - CRC_PAIR.size
        with reading(self._name):
            self.tensor_headers: dict[str, Any] = json.loads(header[LENGTH_BYTES:])
            metadata = self.tensor_headers.pop("__metadata__", {})
            if metadata.get("format") != "alfbuf":
                raise self._foreign()
            version = int(metadata["version"])
            check_version(version, VERSION, self._name)
            expected_size = self.data_start + self.tensor_headers.pop(CRC_KEY)["data_offsets"][1]
            if file_size != expected_size:
                raise self._damaged(f"it has {file_size:,} of {expected_size:,} bytes")
            stream.seek(file_size - CRC_PAIR.size)
            header_crc, self._data_crc = CRC_PAIR.unpack(stream.read())
            if zlib.crc32(header) != header_crc:
                raise self._damaged("its header fails its checksum")
            self.description = migrations.upgrade_description(
                version, json.loads(metadata["buffer"])
            )
            schema = bare_schema(self.description)
            cursors = self._read_cursors(schema)
            addresses = self._checked_addresses(schema, json.loads(metadata.get("addresses", "0")))
            self.contents = FileContents(cursors, addresses, version)
            # This must come before anybody allocates what a damaged description asks for.
            self.check_entries(saved_entries(schema))
            self._tensor_bytes = self._measure_tensors()

    def verify_mapped(self, file_bytes: Array) -> None:
        """Given the whole file in memory, raises a `FormatError` if its data fails its checksum."""
        self._check_data_crc(_host.crc32(file_bytes[self.data_start :][: self._data_bytes]))

    def read_into(self, store: Store, check: Callable[[dict[str, Array]], None]) -> None:
        """Fills a new store from the file. If its rings are shorter, they get the newest rows.

        Args:
            check: is given the parts' state before the rows are published, and may raise.
        """
        cursors = self.contents.cursors.copy()
        cursors[OLDEST] = np.maximum(cursors[OLDEST], cursors[NEXT] - store.schema.longest)
        kept = self.contents._replace(cursors=cursors)
        length = growth.length_for(cursors[[OLDEST, NEXT]])
        sized_schema = store.schema.sized(length, growth.room_for(kept.addresses))
        absent = self.absent_keys(store.schema.entries)

        def fill() -> None:
            self._check_data_crc(crc32_of(self._read_tensors(store, kept)))
            if PRIORITIES_KEY in absent:
                _fill_with_largest_priority(store, cursors)
            check_constants(store.schema, store.arrays, self._name)
            metadata_slots.decode(store.arrays[METADATA_KEY], self._name)
            check(store.state | {"cursors": cursors})
            if store.bytes:
                ByteRing(store.schema, store.arrays | {CURSORS_KEY: cursors}).check()

        durability.load(store, cursors, fill, sized_schema)

    def absent_keys(self, wanted: Mapping[str, Entry]) -> set[str]:
        """Returns the wanted arrays that the file lacks for a good reason, and checks the rest.

        An array may be absent if it belongs to a part that the saved buffer did not have, or to a
        later version of the format. It then keeps its initial value.
        """
        absent = {key for key in wanted if key.startswith(STATE) and key not in self.tensor_headers}
        absent.difference_update(migrations.required_in(self.contents.version))
        self.check_entries({key: wanted[key] for key in wanted if key not in absent})
        return absent

    def check_entries(self, wanted: Mapping[str, Entry]) -> None:
        """Raises a `FormatError` unless the file has these arrays, in these shapes and dtypes."""
        missing = wanted.keys() - self.tensor_headers.keys()
        too_new = migrations.added_after(self.contents.version, missing)
        for key, entry in wanted.items():
            if key in too_new:
                continue
            found = self.tensor_headers.get(key, {})
            if key == METADATA_KEY:  # Its text may have any length up to the limit.
                text_bytes = found.get("shape", [0])[0]
                entry = metadata_entry(min(max(text_bytes, 0), metadata_slots.MAX_BYTES))
            offset = found.get("data_offsets", [0])[0]
            expected = self.contents.tensor_header(entry, offset)
            if found != expected:
                raise FormatError(
                    f"{self._name} does not fit the spec: {key!r} is {found or None} there, "
                    f"and {expected} here"
                )

    def _read_header(self, file_size: int) -> bytes:
        """Returns the header, with the number in front of it that gives its length."""
        prefix = self._stream.read(LENGTH_BYTES + 1)
        if prefix[LENGTH_BYTES:] != b"{":
            if prefix.startswith(_ZIP_SIGNATURE):
                raise FormatError(
                    f"{self._foreign()}. If torch.save wrote it, read it with torch.load, and "
                    "pass a state_dict to the load_state_dict of its buffer or model"
                )
            raise self._foreign()
        length = int.from_bytes(prefix[:LENGTH_BYTES], "little")
        if length > min(file_size - LENGTH_BYTES, MAX_HEADER_BYTES):
            raise self._damaged(f"it has {file_size:,} bytes, and claims a header of {length:,}")
        self._stream.seek(0)
        return self._stream.read(LENGTH_BYTES + length)

    def _read_cursors(self, schema: Schema) -> Array:
        begin, end = self.tensor_headers[CURSORS_KEY]["data_offsets"]
        size = schema.nbytes(schema.entries[CURSORS_KEY])
        if not (begin >= 0 and end == begin + size and end <= self._data_bytes):
            raise self._damaged(f"it does not hold the cursors of {schema.envs} envs")
        self._stream.seek(self.data_start + begin)
        cursors = np.frombuffer(self._stream.read(end - begin), np.int64).reshape(
            CURSORS, schema.envs
        )
        check_cursors(cursors, schema.longest)
        return cursors

    def _checked_addresses(self, schema: Schema, given: npt.ArrayLike) -> Array:
        """Returns the header's range of byte addresses for each env, as ``[2, envs]``."""
        addresses = np.broadcast_to(np.array(given, np.int64), (2, schema.envs)).copy()
        low, high = addresses
        room = self._data_bytes if schema.room_grows else schema.room
        if not ((low >= 0) & (low <= high) & (high < COUNTER_LIMIT) & (high - low <= room)).all():
            raise self._damaged("the addresses of its bytes make no sense")
        return addresses

    def _measure_tensors(self) -> dict[str, int]:
        """Returns each tensor's size in bytes, in the file's order. They must leave no gap."""
        keys = sorted(
            self.tensor_headers, key=lambda key: (self.tensor_headers[key]["data_offsets"], key)
        )
        sizes = {}
        previous_end = 0
        for key in keys:
            begin, end = self.tensor_headers[key]["data_offsets"]
            sizes[key] = operator.index(end - begin)
            if begin != previous_end or sizes[key] < 0:
                raise self._damaged("its tensors do not fill it")
            previous_end = end
        if previous_end != self._data_bytes:
            raise self._damaged("its tensors do not fill it")
        return sizes

    # The generators below read the file from front to back. Each yields every byte that it has
    # read, also those that the store does not take, so that the caller can work out the checksum.

    def _read_tensors(self, store: Store, kept: FileContents) -> Iterator[Array]:
        """Reads every tensor into the store, except for the cursors and those that it lacks."""
        self._stream.seek(self.data_start)
        for key, size in self._tensor_bytes.items():
            if key == CURSORS_KEY or key not in store.schema.entries:
                yield from self._skip(size)
            elif key == METADATA_KEY:
                text = self._read(np.empty(size, np.uint8))
                store.arrays[key][...] = metadata_slots.slots_holding(text.tobytes())
                yield text
            elif store.bytes and key == BYTES_KEY:
                low, high = self.contents.addresses
                for env in range(store.envs):
                    yield from map(self._read, store.bytes.parts(env, low[env], high[env]))
            elif store.schema.entries[key].is_ring:
                yield from self._read_ring(store, key, kept)
            else:
                yield self._read(store.arrays[key])

    def _read_ring(self, store: Store, key: str, kept: FileContents) -> Iterator[Array]:
        """Reads the items of a ring that `kept` names, and skips each env's older ones."""
        entry = store.schema.entries[key]
        saved_low, _ = self.contents.item_range(entry.kind)
        low, high = kept.item_range(entry.kind)
        for env in range(store.envs):
            yield from self._skip(int(low[env] - saved_low[env]) * entry.row_bytes)
            for chunk in ring_chunks(store, key, env, int(low[env]), int(high[env])):
                if isinstance(chunk, np.ndarray):
                    yield self._read(chunk)
                else:
                    on_host = np.empty(chunk.shape, NUMPY_DTYPES[entry.spec.dtype])
                    yield self._read(on_host)
                    chunk[...] = as_tensor(on_host, entry.spec.dtype)

    def _skip(self, size: int) -> Iterator[Array]:
        for done in range(0, size, CHUNK_BYTES):
            yield self._read(np.empty(min(CHUNK_BYTES, size - done), np.uint8))

    def _read(self, target: Array) -> Array:
        """Fills `target` with the file's next bytes, and returns those as flat uint8."""
        contiguous = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
        chunk = as_bytes(contiguous)
        if self._stream.readinto(chunk.data) != len(chunk):
            raise self._damaged("it ends early")
        if contiguous is not target:
            target[...] = contiguous
        return chunk

    def _check_data_crc(self, crc: int) -> None:
        if crc != self._data_crc:
            raise self._damaged("its data fails its checksum")

    def _foreign(self) -> FormatError:
        return FormatError(f"{self._name} is not a file that alfbuf saved")

    def _damaged(self, reason: str) -> FormatError:
        return FormatError(f"{self._name} is truncated or damaged: {reason}")


def _fill_with_largest_priority(store: Store, cursors: Array) -> None:
    """Gives the loaded rows the priority that a new row would get."""
    largest = float(store.state["largest_priority"])
    for env, (oldest, end) in enumerate(cursors[[OLDEST, NEXT]].T.tolist()):
        for chunk in ring_chunks(store, PRIORITIES_KEY, env, oldest, end):
            chunk[...] = largest
