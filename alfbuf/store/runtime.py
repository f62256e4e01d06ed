"""The state that only running processes need: the lock, signals, leases and caches.

None of it is saved. The C engine reads the same memory, so the layout here must match its structs.

A writer with much to copy leaves the lock meanwhile. It first *claims* the positions that it will
fill, and takes a *lease*: a mutex that it holds while it copies, so that others can see if it dies.
"""

import math
import os
import time
from typing import NamedTuple

import numpy as np

from alfbuf.errors import StateError, UnsupportedError
from alfbuf.store.layout import ALIGNMENT, round_up
from alfbuf.store.schema import Schema
from alfbuf.store.writers import Writers
from alfbuf.system import lock
from alfbuf.system.memory import Array

# Processes can share a buffer only if they agree on this number. Raise it with any change to the
# layout or the meaning of the memory that this file describes.
RUNTIME_VERSION = 4

# The indices in `RuntimeState.signals`. The first two are the words of `Event` objects.
STOPS = 0  # counts stops and revivals, so it is odd while the buffer is stopped
QUEUE_CLOSED = 1  # whether a queue is closed
LOADS = 2  # counts loads and other changes after which every cache must be built again
LEASES_IN_USE = 3  # a bit for each lease
NEWEST_CLAIM = 4  # the serial number of the newest claim
LEASES_WITHHELD = 5  # how many of the next long copies get no lease, and so keep the lock
HAS_DROPS = 6  # whether any episode may have been dropped
IS_INHERITED = 7  # whether this is a child's copy of a buffer that its parent did not share
REPLACEMENTS = 8  # counts the times that all rows were replaced
SIGNALS = 9  # the number of signals

LEASES = 32
LONGEST_COPY_SECONDS = 0.5  # A writer that takes longer is stuck, and is not waited for.
_LEASE_BYTES = 128
_POLL_SECONDS = 1e-4  # between two looks at the leases

# The indices of the int64 words that follow the mutex in a lease.
_SERIAL = 0
_IS_COPYING = 1

FANOUT = 8  # the children of each node of a sum tree
WEIGHTED_CACHES = 4  # how many anchor caches a buffer with priorities has, which processes share
UNWEIGHTED_CACHES = 8  # how many anchor caches each process keeps for draws without priorities
CACHE_HEADER = 16  # the int64 words at the start of an anchor cache
LOGGED_DROPS = 256  # An anchor cache that has missed more drops than this is built again.

_WORDS_PER_DROP = 3  # the env id, the episode's first position, and the position after its last
_AGREED_SETTINGS = 8
_WORD_BYTES = 8


def tree_levels(max_length: int) -> list[int]:
    """Returns the offset of each level of an env's sum tree, and then the tree's size.

    A node of the first level sums FANOUT slots. Every level is padded with zeros to a multiple of
    FANOUT, and the last one holds the root.
    """
    offsets = [0]
    width = max_length
    while True:
        width = (width + FANOUT - 1) // FANOUT
        offsets.append(offsets[-1] + round_up(width, FANOUT))
        if width <= 1:
            return offsets


def cache_words(schema: Schema) -> int:
    """Returns the size of one anchor cache in int64 words.

    It holds a header, and for each env two bounds, a sum tree and a bit for each slot.
    """
    levels = tree_levels(schema.max_length)
    bound_words = round_up(2 * schema.envs, FANOUT)
    tree_words = levels[-1]
    bit_words = levels[1] // _WORD_BYTES  # There is a byte for each node of the first level.
    return round_up(CACHE_HEADER + bound_words + schema.envs * (tree_words + bit_words), FANOUT)


def _array_sizes(schema: Schema) -> dict[str, int]:
    """Returns the length of each int64 array, in the order in which they lie in memory.

    The arrays that depend on `max_length` come last, so the others stay in place when it grows.
    """
    envs = schema.envs
    sizes = {
        "lock": lock.LOCK_BYTES // _WORD_BYTES,
        "signals": SIGNALS,
        "limiter": 3,  # the state of the `RateLimiter`
        "agreed": 2 * _AGREED_SETTINGS,  # See `AgreedSettings`.
        "leases": LEASES * _LEASE_BYTES // _WORD_BYTES,
        "furthest_positions": envs,
        "edits": envs,
        "claims": envs,  # a bit for each lease that writes to the env
        "reserved": envs,  # the position after the env's last claim
        "reserved_bytes": envs,  # the address after the bytes of the env's last claim
        "writers": envs,  # See writers.py for this and the next.
        "may_get_final_row": envs,
        "stalls": envs,  # See stalls.py.
    }
    if schema.endings:
        sizes["drop_log"] = 1 + _WORDS_PER_DROP * LOGGED_DROPS  # a count, and a ring of drops
    if schema.is_weighted:
        sizes["weighting"] = 3  # whether the weights are valid, and their alpha and eps
        sizes["anchor_caches"] = WEIGHTED_CACHES * cache_words(schema)
        sizes["weights"] = envs * round_up(schema.max_length, FANOUT)  # a float64 for each slot
    return {name: round_up(size, ALIGNMENT // _WORD_BYTES) for name, size in sizes.items()}


def runtime_bytes(schema: Schema) -> int:
    """Returns the size of the memory that a `RuntimeState` needs."""
    return _WORD_BYTES * sum(_array_sizes(schema).values())


def _arrays_in(schema: Schema, memory: Array) -> dict[str, Array]:
    """Cuts the bytes `memory` into the int64 arrays."""
    words = memory[: runtime_bytes(schema)].view(np.int64)
    arrays = {}
    start = 0
    for name, size in _array_sizes(schema).items():
        arrays[name] = words[start : start + size]
        start += size
    return arrays


def _caches_in(schema: Schema, memory: Array) -> dict[str, Array]:
    """Returns only the arrays whose size depends on `max_length`."""
    arrays = _arrays_in(schema, memory)
    return {name: arrays[name] for name in ("anchor_caches", "weights") if name in arrays}


class AgreedSettings(NamedTuple):
    """The settings that all the users of a folder must have in common. Both arrays are float64.

    Attributes:
        is_known: whether some user has stated each setting.
        values: the value that the first such user stated.
    """

    is_known: Array
    values: Array


class RuntimeState:
    """The runtime arrays of one store.

    Args:
        schema: that of the store.
        memory: at least `runtime_bytes` bytes. If they are new, call `initialize` next.

    Attributes:
        arrays: every array as int64, by the names in `_array_sizes`. Each is padded at its end.
        lock_memory: the bytes of the store's lock.
        store_ids: int64 ``[2]`` within the lock: a random store id and a copy of it. Making them
            differ tells every process that another store has taken over.
        signals: single words, at the indices `STOPS`, `LOADS` and so on.
        edits: for each env, a count of the changes to its stored rows.
        changes: one int64 that counts such changes in all envs. A folder stores it, so that those
            who opened the folder read-only notice them.
        furthest_positions: for each env, the furthest position that it reached before any load.
        writers: who wrote to each env last.
        agreed: the settings that the users of a folder have in common.
        is_read_only: whether the store was opened with ``read_only=True``.
    """

    def __init__(self, schema: Schema, memory: Array) -> None:
        self.arrays = _arrays_in(schema, memory)
        self.lock_memory = self.arrays["lock"].view(np.uint8)
        self.store_ids = self.lock_memory[lock.STORE_ID_AT :].view(np.int64)[:2]
        self.signals = self.arrays["signals"].data
        self.edits = self.arrays["edits"][: schema.envs]
        self.changes = np.zeros((), np.int64)
        self.is_read_only = False
        self.furthest_positions = self.arrays["furthest_positions"][: schema.envs]
        self.writers = Writers(
            last=self.arrays["writers"][: schema.envs],
            may_get_final_row=self.arrays["may_get_final_row"][: schema.envs],
        )
        is_known, values = self.arrays["agreed"].view(np.float64).reshape(2, _AGREED_SETTINGS)
        self.agreed = AgreedSettings(is_known, values)
        self._leases = self.arrays["leases"].view(np.uint8).reshape(LEASES, _LEASE_BYTES)
        self._lease_words = self._leases[:, lock.MUTEX_BYTES :].view(np.int64)

    def initialize(self) -> None:
        """Makes a new store id, a free lock and free leases. Nobody may be using the old ones."""
        self.store_ids[:] = np.frombuffer(os.urandom(_WORD_BYTES), np.int64)
        lock.reset_mutex(self.lock_memory, is_recursive=True)
        self._forget_claims()
        for lease in self._leases:
            lock.reset_mutex(lease, is_recursive=False)

    def bind_caches(self, schema: Schema, memory: Array) -> None:
        """Points the caches at `memory`, with the sizes for a new `max_length`.

        The other arrays stay in their first mapping, because a held lock must keep its address.
        """
        self.arrays.update(_caches_in(schema, memory))

    def forget_caches(self, schema: Schema, memory: Array) -> None:
        """Zeroes the caches' memory for a new `max_length`, since it holds the old layout.

        Call it under the lock, before any process binds those caches.
        """
        for cache in _caches_in(schema, memory).values():
            cache[:] = 0

    def take_over_from(self, other: "RuntimeState") -> None:
        """Copies what must carry over when this store replaces another that has the same rows."""
        self.writers.copy_from(other.writers)
        for name in ("furthest_positions", "limiter", "agreed"):
            self.arrays[name][:] = other.arrays[name]
        for signal in (STOPS, QUEUE_CLOSED, HAS_DROPS):
            self.signals[signal] = other.signals[signal]

    def require_writable(self) -> None:
        """Raises unless this process may change the rows. Call it before any such change."""
        self.refuse_if_read_only()
        self.refuse_change_to_inherited_copy()

    def refuse_if_read_only(self) -> None:
        """Raises an `UnsupportedError` if the store was opened with ``read_only=True``."""
        if self.is_read_only:
            raise UnsupportedError(
                "the buffer was opened with read_only=True, so it cannot be changed. Load it "
                "without that, or take copy.deepcopy(buffer) for a copy in memory"
            )

    def refuse_change_to_inherited_copy(self) -> None:
        """Raises a `StateError` in a child that has only a copy of its parent's private buffer.

        Call it before any change that the parent is meant to see.
        """
        if self.signals[IS_INHERITED]:
            raise StateError(
                "this process has only a copy of the buffer, so its parent would never see the "
                "change. Call buffer.share_memory() before the process starts, or take "
                "copy.deepcopy(buffer) here for a buffer of its own"
            )

    def note_edits(
        self, env_ids: Array | int | slice = slice(None), are_of_rows: bool = True
    ) -> None:
        """Warns those who read without the lock that these envs' stored rows are about to change.

        Call it under the lock, before the change.

        Args:
            are_of_rows: False if only the episode starts change. Read-only users of a folder have
                their own copy of those, so they are not warned.
        """
        self.edits[env_ids] += 1
        if are_of_rows:
            self.changes += 1
        lock.fence()

    def log_drops(self, env_ids: Array, begins: Array, stops: Array) -> None:
        """Logs the positions of some episodes, so that anchor caches need to look only there.

        Call it under the lock, before the episodes are dropped.
        """
        log = self.arrays["drop_log"]
        count = log[:1]
        entries = log[1:][: _WORDS_PER_DROP * LOGGED_DROPS].reshape(LOGGED_DROPS, _WORDS_PER_DROP)
        numbers = count + np.arange(len(env_ids), dtype=np.int64)
        # The count comes first. If the caller then dies, the caches read stale entries, and those
        # only rule out rows that are dropped already.
        count += len(env_ids)
        entries[numbers % LOGGED_DROPS] = np.stack([env_ids, begins, stops], axis=1)

    def copying_threads(self) -> list[int]:
        """Returns the ids of the living threads that are copying rows outside the lock."""
        if not self.signals[LEASES_IN_USE]:
            return []
        # Writers change these words meanwhile, and NumPy's search needs values that stay still.
        busy = np.flatnonzero(self._lease_words[:, _IS_COPYING].copy())
        holders = [lock.holder_of(self._leases[index]) for index in busy]
        return [holder for holder in holders if holder]

    def is_overwriting(self, schema: Schema) -> bool:
        """Whether a living writer has evicted rows, and not yet replaced them. Hold the lock."""
        if not self.signals[LEASES_IN_USE]:
            return False
        is_claimed = self.arrays["claims"] != 0
        has_living_writer = any(lock.holder_of(lease) for lease in self._leases)
        wraps = self.arrays["reserved"] > schema.max_length
        wraps |= self.arrays["reserved_bytes"] > schema.room
        return has_living_writer and bool(wraps[is_claimed].any())

    def cancel_claims(self, timeout: float = math.inf) -> bool:
        """Waits for all copies outside the lock to end, and makes their writers begin again.

        Hold the lock. Returns False, with nothing changed, if a copy is still going after `timeout`
        seconds.
        """
        deadline = time.monotonic() + timeout
        while self.copying_threads():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        if self.signals[LEASES_IN_USE]:
            self._forget_claims()
        return True

    def _forget_claims(self) -> None:
        self._lease_words[:, [_SERIAL, _IS_COPYING]] = 0
        self.arrays["claims"][:] = 0
        self.signals[LEASES_IN_USE] = 0
