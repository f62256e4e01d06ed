"""The column of bytes: for each env, a ring that holds the fields of no fixed size.

A byte's *address* counts up as a position does, and the byte lies at ``address % room``. In its
place among the fixed columns, each value has a *handle*: its address, and a word with its CRC-32,
its length and one flag. The address of an empty value means nothing.

A row of video has several values, and so several handles. Rows of one block may have the same one
among theirs, and then share those bytes.

New values go at the ring's end, so one that has replaced another lies after those of later rows.
Each row has a *start*, below which no value of it, or of a later row, lies. A writer that wants
bytes first moves its env's oldest position past the rows that start in them. So the rule for rows
serves bytes too: what was read is intact if its row is still stored afterwards.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from alfbuf.byte_specs import CompressedSpec
from alfbuf.errors import FormatError, InvalidValueError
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

# The flag says that the value was XORed with its leaf's reference before it was compressed.
ADDRESS, WORD = range(2)
_LENGTH_MASK = 2**31 - 1
_CRC_SHIFT = 32

# An env with this end has starts that must be worked out again from its handles, before any write.
STALE = -1

_NO_ADDRESS = 2**62  # above all


def lengths_of(handles: Array) -> Array:
    return handles[..., WORD] >> 1 & _LENGTH_MASK


def are_relative(handles: Array) -> Array:
    return handles[..., WORD] & 1 == 1  # type: ignore[no-any-return]


def words_for(pieces: Sequence[Any], is_relative: Array, reference: Array | None) -> Array:
    """The second words of handles. A relative value's CRC covers the reference too."""
    salt = zlib.crc32(reference.data) if reference is not None and is_relative.any() else 0
    sums = np.fromiter(
        map(zlib.crc32, pieces, (salt * is_relative).tolist()), np.int64, len(pieces)
    )
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    return sums << _CRC_SHIFT | lengths << 1 | is_relative  # type: ignore[no-any-return]


def cut(memory: Array, starts: Array, lengths: Array) -> list[bytes]:
    """Copies of some runs of the bytes `memory`."""
    whole = memory.data
    bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return [whole[start:stop].tobytes() for start, stop in bounds]


def never_fits(schema: Schema, needed: int, is_whole_write: bool) -> InvalidValueError:
    """For one row, or a write that must be kept whole, with more bytes than an env has."""
    return InvalidValueError(
        f"{'this write' if is_whole_write else 'a row'} needs {needed:,} bytes, and so can never "
        f"fit in {schema.room:,}: pass a max_bytes of at least {needed * schema.envs:,}, or none"
    )


class Packer:
    """Lays the values of an env's rows side by side, from address 0. A shared one is laid once.

    Attributes:
        size: the bytes of the values so far.
    """

    def __init__(self, schema: Schema) -> None:
        self.size = 0
        self._rows_that_share = schema.longest_block
        # Of the values in the last of those rows: the old addresses, and the new ones.
        self._recent: Array | None = None

    def pack(self, handles: Array) -> tuple[Array, Array]:
        """Takes the handles ``[rows, handles, 2]`` of the next rows.

        Gives the new address of each, and whether its value is one that has not been laid before.
        """
        lengths = lengths_of(handles)
        if self._rows_that_share:
            return self._pack_shared(np.where(lengths > 0, handles[..., ADDRESS], -1), lengths)
        return self._lay(lengths), lengths > 0

    def _lay(self, lengths: Array) -> Array:
        addresses: Array = self.size + lengths.cumsum().reshape(lengths.shape) - lengths
        self.size += int(lengths.sum())
        return addresses

    def _pack_shared(self, old: Array, lengths: Array) -> tuple[Array, Array]:
        recent_old, recent_new = (old[:0], old[:0]) if self._recent is None else self._recent
        known = len(recent_old)
        old = np.concatenate([recent_old, old])
        _, firsts, which = np.unique(old.ravel(), return_index=True, return_inverse=True)
        first_use = firsts[which].reshape(old.shape)
        numbers = np.arange(old.size, dtype=np.int64).reshape(old.shape)
        is_new = (first_use == numbers)[known:] & (lengths > 0)
        laid = np.concatenate([recent_new, self._lay(lengths * is_new)])
        new = np.where(old < 0, 0, laid.ravel()[first_use])
        self._recent = np.stack([old, new])[:, -self._rows_that_share :]
        return new[known:], is_new


class ByteRing:
    """Over the arrays of a store, or of a state_dict, which has no starts and no ends.

    Attributes:
        room: the bytes of each env.
        piece: how many of those lie together. The envs' pieces take turns.
        leaf_of_handle: for each of a row's handles, in the order of `handles_at`, its leaf.
    """

    def __init__(self, schema: Schema, arrays: Mapping[str, Array]) -> None:
        self._schema = schema
        self._arrays = dict(arrays)
        memory = arrays[BYTES_KEY]
        self._unrolled = memory if isinstance(memory, Unrolled) else None
        self._pieces = memory if self._unrolled or memory.ndim == 3 else memory[:, None]
        self.piece = memory.shape[-1]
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
        """The leaf's reference row, and then one byte that says whether it has been set."""
        return self._arrays.get(reference_key(leaf))

    # Bytes, by their addresses

    def parts(self, env: int, low: int, high: int) -> Iterator[Array]:
        """Views of a few megabytes each that cover some addresses, in order. Some have two axes."""
        if self._unrolled:
            for first in range(low, high, CHUNK_BYTES):
                yield self._unrolled.between(env, first, min(first + CHUNK_BYTES, high))
            return
        pieces = self._pieces[env]
        while low < high:
            piece, offset = divmod(low % self.room, self.piece)
            size = min(high - low, CHUNK_BYTES)
            count = 0 if offset else size // self.piece
            part = pieces[piece : piece + count] if count else pieces[piece, offset : offset + size]
            yield part
            low += part.size

    def read(self, env: int, low: int, high: int) -> Array:
        """A copy."""
        values = np.empty(high - low, np.uint8)
        done = 0
        for part in self.parts(env, low, high):
            values[done : done + part.size].reshape(part.shape)[...] = part
            done += part.size
        return values

    def write(self, env: int, address: int, values: Array) -> None:
        done = 0
        for part in self.parts(env, address, address + len(values)):
            part[...] = values[done : done + part.size].reshape(part.shape)
            done += part.size

    def copy_from(self, source: "ByteRing", env: int, low: int, high: int) -> None:
        """Takes some bytes of a ring of any size, at the same addresses."""
        for part in source.parts(env, low, high):
            self.write(env, low, part.reshape(-1))
            low += part.size

    # Values, by their handles

    def handles_at(self, env_ids: Any, positions: Array) -> Array:
        """``[rows, handles, 2]``: all that each row has, leaf after leaf."""
        slots = positions % self._max_length
        found = [column[env_ids, slots] for column in self._handles.values()]
        return np.concatenate([each if each.ndim == 3 else each[:, None] for each in found], 1)

    def handles_between(self, env: int, first: int, stop: int) -> Iterator[tuple[Array, Array]]:
        """The positions and handles of some rows, a few megabytes at a time."""
        rows = Runs(np.array([first], np.int64), np.array([stop], np.int64))
        for _, positions in rows.in_chunks(16 * len(self.leaf_of_handle)):
            yield positions, self.handles_at(env, positions)

    def get(self, env_ids: Array, handles: Array) -> list[bytes]:
        """Copies of the values of the handles ``[n, ..., 2]``. Any handle is safe to read at."""
        env_ids = np.repeat(env_ids, math.prod(handles.shape[1:-1]))
        handles = handles.reshape(-1, 2)
        addresses = handles[:, ADDRESS] % self.room
        lengths = np.minimum(lengths_of(handles), self.room)
        if self._unrolled:
            return cut(self._unrolled.items, self._unrolled.find(env_ids, addresses), lengths)
        pieces, offsets = np.divmod(addresses, self.piece)
        is_split = offsets + lengths > self.piece
        starts = (pieces * self._schema.envs + env_ids) * self.piece + offsets
        values = cut(np.swapaxes(self._pieces, 0, 1).reshape(-1), starts, lengths * ~is_split)
        for at in np.flatnonzero(is_split).tolist():
            low = int(addresses[at])
            values[at] = self.read(env_ids[at], low, low + int(lengths[at])).tobytes()
        return values

    def are_sound(self, env_ids: Array, positions: Array) -> Array:
        """Which rows' values have their CRCs."""
        is_sound = np.ones(len(positions), bool)
        all_handles = self.handles_at(env_ids, positions).swapaxes(0, 1)
        for leaf, handles in zip(self.leaf_of_handle.tolist(), all_handles, strict=True):
            is_sound &= (handles[:, ADDRESS] >= 0) & (handles[:, ADDRESS] < 2**61)
            is_sound &= lengths_of(handles) <= self.room
            # Garbage can claim the whole ring in every row, so only so much is read at once.
            batch = (lengths_of(handles) * is_sound).cumsum() >> 24
            for rows in np.split(
                np.flatnonzero(is_sound), np.flatnonzero(np.diff(batch[is_sound])) + 1
            ):
                pieces = self.get(env_ids[rows], handles[rows])
                words = words_for(pieces, are_relative(handles[rows]), self.reference(leaf))
                is_sound[rows] = words == handles[rows, WORD]
        return is_sound

    def check(self) -> None:
        """Raises a `FormatError` unless every stored row is sound."""
        oldest, end = self._cursors[: NEXT + 1]
        low, high = self.find_extents()
        for env_ids, positions in Runs(oldest, end).in_chunks(0):
            is_sound = (high - low)[env_ids] <= self.room
            if not (is_sound.all() and (is_sound := self.are_sound(env_ids, positions)).all()):
                raise FormatError(
                    f"the stored bytes are damaged at position {positions[~is_sound][0]} "
                    f"of env {env_ids[~is_sound][0]}"
                )

    def size_between(self, env: int, first: int, stop: int) -> int:
        """The bytes of some rows' values."""
        packer = Packer(self._schema)
        for _, handles in self.handles_between(env, first, stop):
            packer.pack(handles)
        return packer.size

    def row_bound(self) -> int:
        """No stored row has more bytes."""
        return sum(int(lengths_of(column).max((0, 1)).sum()) for column in self._handles.values())

    def ratio(self) -> float:
        """The size of the compressed fields' values when decoded, over their stored size."""
        plain = 0
        stored = 0
        for env_ids, positions in Runs(*self._cursors[: NEXT + 1]).in_chunks(0):
            for leaf, column in self._handles.items():
                if isinstance(spec := self._schema.record.specs[leaf], CompressedSpec):
                    handles = column[env_ids, positions % self._max_length]
                    lengths = lengths_of(handles).reshape(len(positions), -1)
                    plain += int(np.count_nonzero(lengths[:, 0])) * spec.numel * spec.dtype.itemsize
                    if spec.block:
                        lengths[1:][(handles[1:] == handles[:-1]).all(-1)] = 0
                    stored += int(lengths.sum())
        return plain / stored if stored else 1.0

    # Which addresses are in use

    def find_starts(self, env: int, first: int, stop: int) -> tuple[Array, int]:
        """From the handles of some rows: the start of each, and the address after their values."""
        starts = np.empty(stop - first, np.int64)
        end = 0
        for positions, handles in self.handles_between(env, first, stop):
            lengths = lengths_of(handles)
            addresses = handles[..., ADDRESS]
            starts[positions - first] = addresses.min(1, initial=_NO_ADDRESS, where=lengths > 0)
            end = int((addresses + lengths).max(initial=end, where=lengths > 0))
        np.minimum.accumulate(starts[::-1], out=starts[::-1])
        return np.minimum(starts, end, out=starts), end

    def find_extents(self) -> Array:
        """As `extents`, but from the handles."""
        extents = np.zeros((2, self._schema.envs), np.int64)
        for env, first, stop in self._stored_rows():
            starts, end = self.find_starts(env, first, stop)
            extents[:, env] = starts[0], end
        return extents

    def renew_starts(self) -> None:
        """Under the lock: works out those that are stale."""
        for env, first, stop in self._stored_rows(self.ends == STALE):
            starts, end = self.find_starts(env, first, stop)
            slots = np.arange(first, stop, dtype=np.int64) % self._max_length
            self._arrays[BYTE_STARTS_KEY][env, slots] = starts
            self.ends[env] = end
        self.ends[self.ends == STALE] = 0

    def starts_at(self, env_ids: Any, positions: Any) -> Array:
        return self._arrays[BYTE_STARTS_KEY][env_ids, positions % self._max_length]  # type: ignore[no-any-return]

    def extents(self) -> Array:
        """Under the lock: ``[2, envs]``, from and up to where each env holds bytes; 0 if empty."""
        self.renew_starts()
        oldest, end = self._cursors[: NEXT + 1]
        lows = self.starts_at(np.arange(len(oldest), dtype=np.int64), oldest)
        return np.where(oldest < end, [lows, self.ends], 0)

    def in_use(self) -> int:
        low, high = self.extents()
        return int((high - low).sum())

    def _stored_rows(self, among: Any = True) -> Iterator[tuple[int, int, int]]:
        """Each env that has rows, with their first position and the one after their last."""
        oldest = self._cursors[OLDEST]
        end = self._cursors[NEXT]
        for env in np.flatnonzero((oldest < end) & among).tolist():
            yield env, int(oldest[env]), int(end[env])
