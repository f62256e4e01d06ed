"""The column of bytes: for each env, a ring that holds the fields of no fixed size.

A byte's *address* counts up as a position does, and the byte lies at ``address % room``. A row's
values lie one after another, straight after those of the row before. In its place among the fixed
columns, each has a *handle*: its address, and a word with its CRC-32, its length and one flag.

A writer that wants bytes moves its env's oldest position first. So the rule for rows serves bytes
too: what was read is intact if its row is still stored afterwards.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.byte_specs import CompressedSpec
from alfbuf.errors import FormatError, InvalidValueError, NoSpaceError
from alfbuf.store.index import NEXT, OLDEST, Runs
from alfbuf.store.schema import BYTES_KEY, CURSORS_KEY, Schema, reference_key
from alfbuf.system.memory import Array

# The flag says that the value was XORed with its leaf's reference before it was compressed.
ADDRESS, WORD = range(2)
_LENGTH_MASK, _CRC_SHIFT = 2**31 - 1, 32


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
    whole, bounds = memory.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return [whole[start:stop].tobytes() for start, stop in bounds]


def never_fits(schema: Schema, needed: int, is_whole_write: bool) -> InvalidValueError:
    """For one row, or a write that must be kept whole, with more bytes than an env has."""
    return InvalidValueError(
        f"{'this write' if is_whole_write else 'a row'} needs {needed:,} bytes, and so can never "
        f"fit in {schema.room:,}: pass a max_bytes of at least {needed * schema.envs:,}"
    )


def default_used_up(schema: Schema, env: int, rows: int, needed: int) -> NoSpaceError:
    """For an env whose newest `rows` would take more bytes than the default room has."""
    estimate = needed * schema.max_length // rows * schema.envs
    return NoSpaceError(
        f"the default max_bytes, {schema.max_bytes:,}, is used up by {rows:,} rows of env {env}. "
        f"To keep all {schema.max_length:,}, pass a max_bytes above {estimate:,}; with any that "
        "you pass, the oldest rows go when it runs out. "
        "alfbuf.load(file, max_bytes=) takes over the rows of a saved buffer"
    )


class ByteRing:
    """Over the arrays of a store, or of a state_dict."""

    def __init__(self, schema: Schema, arrays: dict[str, Array]) -> None:
        self._schema, self._arrays = schema, arrays
        self._memory, self.room = self._arrays[BYTES_KEY].reshape(-1), self._schema.room
        self._cursors, self._max_length = self._arrays[CURSORS_KEY], self._schema.max_length
        self._handles = {
            leaf: self._arrays[self._schema.data_keys[leaf]] for leaf in self._schema.byte_leaves
        }
        self._first, self._last = (self._handles[self._schema.byte_leaves[at]] for at in (0, -1))

    def reference(self, leaf: int) -> Array | None:
        """The leaf's reference row, and then one byte that says whether it has been set."""
        return self._arrays.get(reference_key(leaf))

    def start_of(self, env_ids: Any, positions: Any) -> Array:
        return self._first[env_ids, positions % self._max_length, ADDRESS]  # type: ignore[no-any-return]

    def end_of(self, env_ids: Any, positions: Any) -> Array:
        handles = self._last[env_ids, positions % self._max_length]
        return handles[..., ADDRESS] + lengths_of(handles)  # type: ignore[no-any-return]

    def extent(self, env_ids: Array) -> Array:
        """``[2, n]``: the addresses from and up to which the envs hold bytes; 0 for empty ones."""
        oldest, end = self._cursors[OLDEST, env_ids], self._cursors[NEXT, env_ids]
        bounds = [self.start_of(env_ids, oldest), self.end_of(env_ids, end - 1)]
        return np.where(oldest < end, bounds, 0)

    def get(self, env_ids: Array, handles: Array) -> list[bytes]:
        """Copies of the values of the handles ``[n, 2]``. Any handle is safe to read at."""
        bases, starts = env_ids * self.room, handles[:, ADDRESS] % self.room
        lengths = np.minimum(lengths_of(handles), self.room)
        beyond = np.maximum(starts + lengths - self.room, 0)
        pieces = cut(self._memory, bases + starts, lengths - beyond)
        for at in beyond.nonzero()[0].tolist():
            pieces[at] += self._memory[bases[at] :][: beyond[at]].tobytes()
        return pieces

    def are_sound(self, env_ids: Array, positions: Array) -> Array:
        """Which rows' values follow one another, and have their CRCs."""
        address = self.start_of(env_ids, positions)
        is_sound: Array = (address >= 0) & (address < 2**61)
        for leaf, column in self._handles.items():
            handles = column[env_ids, positions % self._max_length]
            is_sound &= (handles[:, ADDRESS] == address) & (lengths_of(handles) <= self.room)
            # Garbage can claim the whole ring in every row, so only so much is read at once.
            batch = (lengths_of(handles) * is_sound).cumsum() >> 24
            for rows in np.split(
                np.flatnonzero(is_sound), np.flatnonzero(np.diff(batch[is_sound])) + 1
            ):
                pieces = self.get(env_ids[rows], handles[rows])
                words = words_for(pieces, are_relative(handles[rows]), self.reference(leaf))
                is_sound[rows] = words == handles[rows, WORD]
            address = address + lengths_of(handles)
        return is_sound

    def check(self) -> None:
        """Raises a `FormatError` unless every stored row is sound."""
        oldest, end = self._cursors[: NEXT + 1]
        low, high = self.extent(np.arange(len(end), dtype=np.int64))
        for env_ids, positions in Runs(oldest, end).in_chunks(0):
            is_sound = (high - low)[env_ids] <= self.room
            joins = self.start_of(env_ids, positions) == self.end_of(env_ids, positions - 1)
            is_sound &= joins | (positions == oldest[env_ids])
            if not (is_sound.all() and (is_sound := self.are_sound(env_ids, positions)).all()):
                raise FormatError(
                    f"the stored bytes are damaged at position {positions[~is_sound][0]} "
                    f"of env {env_ids[~is_sound][0]}"
                )

    def require_default_room(self, rows: Array, new_bytes: Array) -> None:
        """Raises if the default room cannot hold some more `rows` in each env, with those bytes."""
        if self._schema.is_room_given:
            return
        env_ids = np.arange(self._schema.envs, dtype=np.int64)
        oldest, end = self._cursors[: NEXT + 1]
        first_kept = np.maximum(oldest, end + rows - self._max_length)
        old_bytes = self.end_of(env_ids, end - 1) - self.start_of(env_ids, first_kept)
        needed = np.where(first_kept < end, old_bytes, 0) + new_bytes
        if needed[env := int(needed.argmax())] > self.room:
            rows_kept = int((end + rows - first_kept)[env])
            raise default_used_up(self._schema, env, rows_kept, int(needed[env]))

    def in_use(self) -> int:
        low, high = self.extent(np.arange(self._schema.envs, dtype=np.int64))
        return int((high - low).sum())

    def row_bound(self) -> int:
        """No stored row has more bytes."""
        return sum(int(lengths_of(column).max()) for column in self._handles.values())

    def ratio(self) -> float:
        plain = stored = 0
        for env_ids, positions in Runs(*self._cursors[: NEXT + 1]).in_chunks(0):
            for leaf, column in self._handles.items():
                if isinstance(spec := self._schema.record.specs[leaf], CompressedSpec):
                    plain += len(positions) * spec.numel * spec.dtype.itemsize
                    stored += int(lengths_of(column[env_ids, positions % self._max_length]).sum())
        return plain / stored if stored else 1.0
