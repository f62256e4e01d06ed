"""The ring of bytes, in which each env keeps the values of its fields of no fixed size.

A byte's *address* counts up as a position does, and the byte lies at ``address % room``.

The column of such a field holds a *handle* for each value. A handle is two int64 words: the value's
address, and a word that packs its CRC-32, its length and one flag. The address of an empty value
means nothing. A row of video has several values, and so several handles. Rows of one block may have
a handle in common, and then share those bytes.

A compressed leaf may have a *reference*, which is the first value that it was given. A *relative*
value was XORed with the reference before it was compressed. The handle's flag says so.

New values go at the ring's end, so a value that has replaced another lies after those of later
rows. Each row therefore has a *start*: the lowest address of any value of that row or a later one.
A writer that needs bytes first evicts the rows whose starts lie in them. So the rule for rows also
holds for bytes: what was read is intact if its row is still stored afterwards.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from alfbuf.byte_specs import CompressedSpec
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.specs import bytes_of
from alfbuf.store.index import CHUNK_BYTES, NEXT, OLDEST, Runs
from alfbuf.store.schema import (
    BYTE_ENDS_KEY,
    BYTE_STARTS_KEY,
    BYTES_KEY,
    CURSORS_KEY,
    HANDLE,
    Schema,
    reference_key,
)
from alfbuf.store.unrolled import Unrolled
from alfbuf.system.memory import Array

# The indices of a handle's two words.
ADDRESS = 0
WORD = 1  # ``crc << _CRC_SHIFT | length << _LENGTH_SHIFT | is_relative``

_CRC_SHIFT = 32
_LENGTH_SHIFT = 1
_LENGTH_MASK = 2**31 - 1
_HANDLE_BYTES = bytes_of(HANDLE)

# If an env's end is this, its starts must be worked out again from its handles before any write.
STALE = -1

_ADDRESS_LIMIT = 2**61  # Only a damaged handle has an address this high.
_NO_ADDRESS = 2**62  # It loses against any real address in a search for the lowest.


def lengths_of(handles: Array) -> Array:
    """Returns the length in bytes of the value of each of the handles ``[..., 2]``."""
    return (handles[..., WORD] >> _LENGTH_SHIFT) & _LENGTH_MASK


def are_relative(handles: Array) -> Array:
    """Returns a mask of the handles ``[..., 2]`` whose values were XORed with the reference."""
    is_relative: Array = (handles[..., WORD] & 1) == 1
    return is_relative


def handle_words_for(values: Sequence[bytes], is_relative: Array, reference: Array | None) -> Array:
    """Returns the second word of each value's handle.

    The CRC of a relative value covers the `reference` too, so damage to that is also found.
    """
    reference_crc = 0
    if reference is not None and is_relative.any():
        reference_crc = zlib.crc32(reference.data)
    first_crcs = np.where(is_relative, np.int64(reference_crc), 0).tolist()
    crcs = np.fromiter(map(zlib.crc32, values, first_crcs), np.int64, len(values))
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    words: Array = (crcs << _CRC_SHIFT) | (lengths << _LENGTH_SHIFT) | is_relative
    return words


def never_fits_error(schema: Schema, needed: int, is_whole_write: bool) -> InvalidValueError:
    """Returns the error for something that needs more bytes than an env has room for.

    That is one row, or with `is_whole_write`, a write whose rows must all be stored together.
    """
    subject = "this write" if is_whole_write else "a row"
    return InvalidValueError(
        f"{subject} needs {needed:,} bytes, and so can never "
        f"fit in {schema.room:,}: pass a max_bytes of at least {needed * schema.envs:,}, or none"
    )


def _copy_runs(memory: Array, starts: Array, lengths: Array) -> list[bytes]:
    """Returns a copy of each of some runs of the flat bytes `memory`."""
    whole = memory.data
    bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return [whole[start:stop].tobytes() for start, stop in bounds]


class PackedAddresses(NamedTuple):
    """Where a `Packer` has put the values of some handles. Both arrays are ``[rows, handles]``.

    Attributes:
        addresses: the new address of each value.
        is_new: whether the value takes new bytes, being neither empty nor placed before.
    """

    addresses: Array
    is_new: Array


class Packer:
    """Assigns new addresses to the values of one env's rows, so they lie end to end from address 0.

    It moves no bytes. A packet of video that several rows share is placed only once.

    Attributes:
        size: the bytes of the values that have been placed so far.
    """

    def __init__(self, schema: Schema) -> None:
        self.size = 0
        self._longest_block = schema.longest_block
        # The old addresses, stacked on the new, of the last rows that may share with later ones.
        self._recent: Array | None = None

    def pack(self, handles: Array) -> PackedAddresses:
        """Places the values of the next rows, whose handles are ``[rows, handles, 2]``."""
        lengths = lengths_of(handles)
        if not self._longest_block:
            return PackedAddresses(self._place(lengths), lengths > 0)
        old_addresses = np.where(lengths > 0, handles[..., ADDRESS], -1)
        return self._pack_shared(old_addresses, lengths)

    def _place(self, lengths: Array) -> Array:
        """Returns the addresses of values with these lengths, after all that came before."""
        addresses: Array = self.size + lengths.cumsum().reshape(lengths.shape) - lengths
        self.size += int(lengths.sum())
        return addresses

    def _pack_shared(self, old: Array, lengths: Array) -> PackedAddresses:
        """Gives values with the same `old` address the same new one. An empty value has -1."""
        if self._recent is None:
            self._recent = np.stack([old[:0], old[:0]])
        recent_old, recent_new = self._recent
        recent_rows = len(recent_old)
        old = np.concatenate([recent_old, old])

        # For each handle, find the flat index of the first handle that has its old address.
        _, first_indices, inverse = np.unique(old.ravel(), return_index=True, return_inverse=True)
        first_use = first_indices[inverse].reshape(old.shape)
        own_index = np.arange(old.size, dtype=np.int64).reshape(old.shape)
        is_new = (first_use == own_index)[recent_rows:] & (lengths > 0)

        placed = np.concatenate([recent_new, self._place(np.where(is_new, lengths, 0))])
        new = np.where(old < 0, 0, placed.ravel()[first_use])
        self._recent = np.stack([old, new])[:, -self._longest_block :]
        return PackedAddresses(new[recent_rows:], is_new)


class ByteRing:
    """Reads and writes the rings of bytes of all envs.

    Args:
        schema: says which leaves have handles.
        arrays: those of a store or of a state_dict, by their keys. A state_dict stores neither
            starts nor ends, so `ends`, `renew_starts`, `starts_at`, `extents` and `in_use` need a
            store.

    Attributes:
        room: the bytes of each env.
        segment_bytes: how many of an env's bytes lie together in memory. If that is less than
            `room`, the envs' segments take turns.
        leaf_of_handle: the leaf of each of a row's handles, in the order of `handles_at`.
    """

    def __init__(self, schema: Schema, arrays: Mapping[str, Array]) -> None:
        self._schema = schema
        self._arrays = dict(arrays)
        memory = arrays[BYTES_KEY]
        self._unrolled = memory if isinstance(memory, Unrolled) else None
        self._segments = memory  # [envs, segments, bytes], unless the bytes are unrolled
        if not self._unrolled and memory.ndim != 3:
            self._segments = memory[:, None]
        self.segment_bytes = memory.shape[-1]
        self.room = math.prod(memory.shape[1:])
        self._cursors = arrays[CURSORS_KEY]
        self._max_length = schema.max_length
        self._handles = {leaf: arrays[schema.data_keys[leaf]] for leaf in schema.byte_leaves}
        counts = [schema.stored.specs[leaf].numel // HANDLE.numel for leaf in schema.byte_leaves]
        self.leaf_of_handle = np.repeat(np.array(schema.byte_leaves, np.int64), counts)

    @property
    def ends(self) -> Array:
        """For each env, the address of its next byte, or `STALE`."""
        return self._arrays[BYTE_ENDS_KEY]

    def reference(self, leaf: int) -> Array | None:
        """Returns the leaf's reference, followed by a byte that says whether it has been set.

        It is None for a leaf that uses no reference.
        """
        return self._arrays.get(reference_key(leaf))

    # Bytes, by their addresses. Each range is from `low` up to, but not including, `high`.

    def parts(self, env: int, low: int, high: int) -> Iterator[Array]:
        """Yields views that cover a range of addresses in order, each of at most `CHUNK_BYTES`.

        A view of whole segments is ``[segments, bytes]``. Any other view is flat.
        """
        if self._unrolled:
            for first in range(low, high, CHUNK_BYTES):
                yield self._unrolled.between(env, first, min(first + CHUNK_BYTES, high))
            return
        segments = self._segments[env]
        while low < high:
            segment, offset = divmod(low % self.room, self.segment_bytes)
            size = min(high - low, CHUNK_BYTES)
            if offset == 0 and size >= self.segment_bytes:
                part = segments[segment : segment + size // self.segment_bytes]
            else:
                part = segments[segment, offset : offset + size]
            yield part
            low += part.size

    def read(self, env: int, low: int, high: int) -> Array:
        """Returns a flat copy of the bytes in a range of addresses."""
        values = np.empty(high - low, np.uint8)
        done = 0
        for part in self.parts(env, low, high):
            values[done : done + part.size].reshape(part.shape)[...] = part
            done += part.size
        return values

    def write(self, env: int, address: int, values: Array) -> None:
        """Copies the flat bytes `values` into an env's ring, from `address` on."""
        done = 0
        for part in self.parts(env, address, address + len(values)):
            part[...] = values[done : done + part.size].reshape(part.shape)
            done += part.size

    def copy_from(self, source: "ByteRing", env: int, low: int, high: int) -> None:
        """Copies a range of addresses from `source`, whose room may differ from this ring's."""
        for part in source.parts(env, low, high):
            self.write(env, low, part.reshape(-1))
            low += part.size

    # Values, by their handles. Each range of positions is from `first` up to `stop`.

    def handles_at(self, env_ids: Array | int, positions: Array) -> Array:
        """Returns a copy of all the handles of some rows, leaf by leaf: ``[rows, handles, 2]``."""
        slots = positions % self._max_length
        by_leaf = []
        for column in self._handles.values():
            handles = column[env_ids, slots]
            by_leaf.append(handles if handles.ndim == 3 else handles[:, None])
        return np.concatenate(by_leaf, axis=1)

    def handles_between(self, env: int, first: int, stop: int) -> Iterator[tuple[Array, Array]]:
        """Yields the positions and the handles of a range of rows, one chunk at a time."""
        rows = Runs(np.array([first], np.int64), np.array([stop], np.int64))
        for _, positions in rows.in_chunks(_HANDLE_BYTES * len(self.leaf_of_handle)):
            yield positions, self.handles_at(env, positions)

    def get(self, env_ids: Array, handles: Array) -> list[bytes]:
        """Returns a copy of the value of each of the handles ``[n, ..., 2]``, in a flat list.

        `env_ids` is ``[n]``. A damaged handle gives garbage, but never reads outside the memory.
        """
        env_ids = np.repeat(env_ids, math.prod(handles.shape[1:-1]))
        handles = handles.reshape(-1, HANDLE.numel)
        addresses = handles[:, ADDRESS] % self.room
        lengths = np.minimum(lengths_of(handles), self.room)
        if self._unrolled:
            starts = self._unrolled.find(env_ids, addresses)
            return _copy_runs(self._unrolled.items, starts, lengths)

        # Most values lie within one segment, and so are one run of the flat memory.
        segments, offsets = np.divmod(addresses, self.segment_bytes)
        is_split = offsets + lengths > self.segment_bytes
        flat = np.swapaxes(self._segments, 0, 1).reshape(-1)
        starts = (segments * self._schema.envs + env_ids) * self.segment_bytes + offsets
        values = _copy_runs(flat, starts, np.where(is_split, 0, lengths))
        for index in np.flatnonzero(is_split).tolist():
            low = int(addresses[index])
            values[index] = self.read(env_ids[index], low, low + int(lengths[index])).tobytes()
        return values

    def are_sound(self, env_ids: Array, positions: Array) -> Array:
        """Returns a mask of the rows in which every value matches the CRC in its handle."""
        is_sound = np.ones(len(positions), bool)
        all_handles = self.handles_at(env_ids, positions).swapaxes(0, 1)
        for leaf, handles in zip(self.leaf_of_handle.tolist(), all_handles, strict=True):
            lengths = lengths_of(handles)
            is_sound &= (handles[:, ADDRESS] >= 0) & (handles[:, ADDRESS] < _ADDRESS_LIMIT)
            is_sound &= lengths <= self.room
            # Every damaged handle may claim the whole ring, so the values are read chunk by chunk.
            candidates = np.flatnonzero(is_sound)
            chunk_numbers = lengths[candidates].cumsum() // CHUNK_BYTES
            chunk_starts = np.flatnonzero(np.diff(chunk_numbers)) + 1
            for rows in np.split(candidates, chunk_starts):
                values = self.get(env_ids[rows], handles[rows])
                words = handle_words_for(values, are_relative(handles[rows]), self.reference(leaf))
                is_sound[rows] = words == handles[rows, WORD]
        return is_sound

    def check(self) -> None:
        """Raises a `FormatError` unless each env's values fit its room and match their CRCs."""
        low, high = self.find_extents()
        env_fits = high - low <= self.room
        for env_ids, positions in self._all_rows().in_chunks(0):
            is_sound = env_fits[env_ids]
            if is_sound.all():
                is_sound = self.are_sound(env_ids, positions)
            if not is_sound.all():
                raise FormatError(
                    f"the stored bytes are damaged at position {positions[~is_sound][0]} "
                    f"of env {env_ids[~is_sound][0]}"
                )

    def size_between(self, env: int, first: int, stop: int) -> int:
        """Returns the bytes of the values of a range of rows. A shared value counts once."""
        packer = Packer(self._schema)
        for _, handles in self.handles_between(env, first, stop):
            packer.pack(handles)
        return packer.size

    def row_bound(self) -> int:
        """Returns an upper bound on the bytes of any one stored row."""
        longest_values = [lengths_of(column).max(axis=(0, 1)) for column in self._handles.values()]
        return sum(int(lengths.sum()) for lengths in longest_values)

    def ratio(self) -> float:
        """Returns the decoded size of the compressed fields' values, over their stored size."""
        decoded_bytes = 0
        stored_bytes = 0
        for env_ids, positions in self._all_rows().in_chunks(0):
            for leaf, column in self._handles.items():
                spec = self._schema.record.specs[leaf]
                if not isinstance(spec, CompressedSpec):
                    continue
                handles = column[env_ids, positions % self._max_length]
                lengths = lengths_of(handles).reshape(len(positions), -1)
                rows_with_values = int(np.count_nonzero(lengths[:, 0]))
                decoded_bytes += rows_with_values * bytes_of(spec)
                if spec.block:
                    is_shared_with_row_before = (handles[1:] == handles[:-1]).all(axis=-1)
                    lengths[1:][is_shared_with_row_before] = 0
                stored_bytes += int(lengths.sum())
        return decoded_bytes / stored_bytes if stored_bytes else 1.0

    # Which addresses are in use

    def find_starts(self, env: int, first: int, stop: int) -> tuple[Array, int]:
        """Works out the starts of a range of rows from their handles.

        Returns each row's start, and the address after the last byte of all their values.
        """
        starts = np.empty(stop - first, np.int64)
        end = 0
        for positions, handles in self.handles_between(env, first, stop):
            lengths = lengths_of(handles)
            addresses = handles[..., ADDRESS]
            starts[positions - first] = addresses.min(1, initial=_NO_ADDRESS, where=lengths > 0)
            end = int((addresses + lengths).max(initial=end, where=lengths > 0))
        np.minimum.accumulate(starts[::-1], out=starts[::-1])  # A start covers later rows too.
        np.minimum(starts, end, out=starts)
        return starts, end

    def find_extents(self) -> Array:
        """Returns what `extents` does, but works it out from the handles, and changes nothing."""
        extents = np.zeros((2, self._schema.envs), np.int64)
        for env, first, stop in self._envs_with_rows():
            starts, end = self.find_starts(env, first, stop)
            extents[:, env] = starts[0], end
        return extents

    def renew_starts(self) -> None:
        """Works out the starts and the end of each env whose end is `STALE`. Hold the lock."""
        for env, first, stop in self._envs_with_rows(among=self.ends == STALE):
            starts, end = self.find_starts(env, first, stop)
            slots = np.arange(first, stop, dtype=np.int64) % self._max_length
            self._arrays[BYTE_STARTS_KEY][env, slots] = starts
            self.ends[env] = end
        self.ends[self.ends == STALE] = 0  # These envs have no rows.

    def starts_at(self, env_ids: Array | int, positions: Array | int) -> Array:
        """Returns the stored starts of some rows, whose envs must not be stale."""
        starts: Array = self._arrays[BYTE_STARTS_KEY][env_ids, positions % self._max_length]
        return starts

    def extents(self) -> Array:
        """Returns ``[2, envs]``: each env's lowest address in use, and the one after its highest.

        Both are 0 for an env with no rows. Hold the lock.
        """
        self.renew_starts()
        oldest = self._cursors[OLDEST]
        lows = self.starts_at(np.arange(len(oldest), dtype=np.int64), oldest)
        return np.where(oldest < self._cursors[NEXT], [lows, self.ends], 0)

    def in_use(self) -> int:
        """Returns the bytes within the `extents` of all envs. Hold the lock."""
        low, high = self.extents()
        return int((high - low).sum())

    def _all_rows(self) -> Runs:
        return Runs(self._cursors[OLDEST], self._cursors[NEXT])

    def _envs_with_rows(self, among: Array | bool = True) -> Iterator[tuple[int, int, int]]:
        """Yields each env in the mask `among` that stores rows, with their range of positions."""
        oldest = self._cursors[OLDEST]
        end = self._cursors[NEXT]
        for env in np.flatnonzero((oldest < end) & among).tolist():
            yield env, int(oldest[env]), int(end[env])
