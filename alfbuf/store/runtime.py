"""What only running processes need: the lock, signals, claims and caches. None of it is stored."""

import math
import os
import time
from typing import Any

import numpy as np

from alfbuf.errors import StateError, UnsupportedError
from alfbuf.store.layout import ALIGNMENT
from alfbuf.store.schema import Schema
from alfbuf.store.writers import Writers
from alfbuf.system import lock
from alfbuf.system.memory import Array

# Processes can share a buffer only if they agree on this. Raise it with any change to this file.
RUNTIME_VERSION = 4

# The signals, by their indices. The first two are the words of events.
STOPS = 0  # counts stops and revivals, so it is odd while the buffer is stopped
QUEUE_CLOSED = 1  # whether a queue is closed
LOADS = 2  # counts loads, after which no cache holds
LEASES_IN_USE = 3  # a bit for each
NEWEST_CLAIM = 4  # its serial number
LEASES_WITHHELD = 5  # how many of the next long copies get no ticket
HAS_DROPS = 6  # whether any episode may be dropped
IS_INHERITED = 7  # whether this is a child's copy of a buffer that its parent did not share
CONTENTS = 8  # counts the times that all rows were replaced
SIGNALS = 9

# A ticket stands for one copy outside the lock: a mutex that the copier holds, then these words.
LEASES = 32
_LEASE_BYTES = 128
_SERIAL, _IS_COPYING = range(2)

_AGREED = 8  # how many settings the users of a folder can agree on

FANOUT = 8  # of the sum trees
WEIGHTED_CACHES = 4  # how many windows keep their tree under priorities
UNWEIGHTED_CACHES = 8  # how many views each process keeps for draws that need no priorities
CACHE_HEADER = 16  # int64 words
LOGGED_DROPS = 256  # a view that has missed more of them is built anew


def tree_levels(max_length: int) -> list[int]:
    """Where each level of an env's sum tree starts, and then the tree's size.

    A node of the first level sums FANOUT slots. Every level is padded with zeros to a multiple of
    FANOUT, and the last one holds the root.
    """
    offsets = [0]
    width = max_length
    while width > 1 or len(offsets) == 1:
        width = -(-width // FANOUT)
        offsets.append(offsets[-1] + width + -width % FANOUT)
    return offsets


def cache_words(schema: Schema) -> int:
    """The int64 words of a view: its header, two bounds an env, the trees, and a bit a row."""
    levels = tree_levels(schema.max_length)
    bounds = 2 * schema.envs + -2 * schema.envs % FANOUT
    words = CACHE_HEADER + bounds + schema.envs * (levels[-1] + levels[1] // 8)
    return words + -words % FANOUT


def _sizes(schema: Schema) -> dict[str, int]:
    """The int64 words of each array. Those that depend on `max_length` come last."""
    sizes = {"lock": lock.LOCK_BYTES // 8, "signals": SIGNALS, "limiter": 3}
    sizes["agreed"] = 2 * _AGREED
    sizes["tickets"] = LEASES * _LEASE_BYTES // 8
    sizes |= dict.fromkeys(["horizon", "edits", "claims", "reserved"], schema.envs)
    sizes |= dict.fromkeys(["reserved_bytes", "writers", "doubts", "stalls"], schema.envs)
    if schema.endings:
        sizes["drop_log"] = 1 + 3 * LOGGED_DROPS
    if schema.is_weighted:
        sizes |= {"weighting": 3, "views": WEIGHTED_CACHES * cache_words(schema)}
        sizes["weights"] = schema.envs * (schema.max_length + -schema.max_length % FANOUT)
    return {name: size + -size % (ALIGNMENT // 8) for name, size in sizes.items()}


def runtime_bytes(schema: Schema) -> int:
    return 8 * sum(_sizes(schema).values())


def _arrays_in(schema: Schema, memory: Array) -> dict[str, Array]:
    arrays = {}
    words = memory[: runtime_bytes(schema)].view(np.int64)
    for name, size in _sizes(schema).items():
        arrays[name], words = words[:size], words[size:]
    return arrays


def _caches_in(schema: Schema, memory: Array) -> dict[str, Array]:
    arrays = _arrays_in(schema, memory)
    return {name: arrays[name] for name in ("views", "weights") if name in arrays}


class RuntimeState:
    """Attaches to `runtime_bytes` of memory. If those are new, and so zero, call `initialize` next.

    Attributes:
        arrays: int64, by name. For each env, "horizon" is the furthest position that it reached
            before a load, "edits" counts changes to stored rows, "claims" has a bit for each ticket
            that writes to it, and "reserved" is the position after the last of those claims.
            Their bytes end at the address "reserved_bytes".
        changes: counts the edits of all envs. A folder stores it, for those who only read.
        writers: who wrote to each env last.
        agreed: float64 ``[2, n]``: whether each setting is agreed on, and its value.
    """

    def __init__(self, schema: Schema, memory: Array) -> None:
        self.arrays = _arrays_in(schema, memory)
        self.lock_memory = self.arrays["lock"].view(np.uint8)
        self.signals = self.arrays["signals"].data
        self.edits = self.arrays["edits"][: schema.envs]
        self.changes = np.zeros((), np.int64)
        self.is_read_only = False
        self.furthest_positions = self.arrays["horizon"][: schema.envs]
        self.writers = Writers(
            self.arrays["writers"][: schema.envs], self.arrays["doubts"][: schema.envs]
        )
        self.agreed = self.arrays["agreed"].view(np.float64).reshape(2, _AGREED)
        self._leases = self.arrays["tickets"].view(np.uint8).reshape(LEASES, _LEASE_BYTES)

    def initialize(self) -> None:
        """Makes the seal, a free lock and free tickets. Nobody may be using the old ones."""
        self.lock_memory[lock.STORE_ID_AT :][:16] = np.frombuffer(os.urandom(8) * 2, np.uint8)
        lock.reset_mutex(self.lock_memory, is_recursive=True)
        self._forget_claims()
        for lease in self._leases:
            lock.reset_mutex(lease, is_recursive=False)

    def bind_caches(self, schema: Schema, memory: Array) -> None:
        """For another `max_length`. The other arrays stay in the first mapping, as a lock must."""
        self.arrays.update(_caches_in(schema, memory))

    def forget_caches(self, schema: Schema, memory: Array) -> None:
        """Under the lock, before anyone binds them: what lies there was laid out differently."""
        for cache in _caches_in(schema, memory).values():
            cache[:] = 0

    def take_over_from(self, other: "RuntimeState") -> None:
        """For a store that takes the place of `other`'s, with the same rows."""
        self.writers.copy_from(other.writers)
        for name in ("horizon", "limiter", "agreed"):
            self.arrays[name][:] = other.arrays[name]
        for signal in (STOPS, QUEUE_CLOSED, HAS_DROPS):
            self.signals[signal] = other.signals[signal]

    def refuse_if_read_only(self) -> None:
        if self.is_read_only:
            raise UnsupportedError(
                "the buffer was opened with read_only=True, so it cannot be changed. Load it "
                "without that, or take copy.deepcopy(buffer) for a copy in memory"
            )

    def require_writable(self) -> None:
        """Call it before any change to the rows."""
        self.refuse_if_read_only()
        self.refuse_if_inherited()

    def refuse_if_inherited(self) -> None:
        """Call it before any change that the buffer's first process is meant to see."""
        if self.signals[IS_INHERITED]:
            raise StateError(
                "this process has only a copy of the buffer, so its parent would never see the "
                "change. Call buffer.share_memory() before the process starts, or take "
                "copy.deepcopy(buffer) here for a buffer of its own"
            )

    def note_edits(self, env_ids: Any = slice(None), are_of_rows: bool = True) -> None:
        """Under the lock, before stored rows change: tells those who read them without it."""
        self.edits[env_ids] += 1
        self.changes += are_of_rows
        lock.fence()

    def log_drops(self, env_ids: Array, begins: Array, stops: Array) -> None:
        """Under the lock, before episodes are dropped: tells the views where to look."""
        log = self.arrays["drop_log"]
        entries = log[1:][: 3 * LOGGED_DROPS].reshape(LOGGED_DROPS, 3)
        numbers = log[0] + np.arange(len(env_ids), dtype=np.int64)
        # The count comes first. If the caller dies, a stale entry bars only what is dropped.
        log[0] += len(env_ids)
        entries[numbers % LOGGED_DROPS] = np.stack([env_ids, begins, stops], axis=1)

    def copiers(self) -> list[int]:
        """The ids of the living threads that are copying outside the lock."""
        if not self.signals[LEASES_IN_USE]:
            return []
        busy = [t for t in self._leases if t[lock.MUTEX_BYTES :].view(np.int64)[_IS_COPYING]]
        return [thread for thread in map(lock.holder_of, busy) if thread]

    def is_overwriting(self, schema: Schema) -> bool:
        """Under the lock: whether a living writer has retired rows, and not yet replaced them."""
        if not self.signals[LEASES_IN_USE]:
            return False
        claimed = self.arrays["claims"] != 0
        is_alive = any(map(lock.holder_of, self._leases))
        wraps = self.arrays["reserved"] > schema.max_length
        wraps |= self.arrays["reserved_bytes"] > schema.room
        return is_alive and bool(wraps[claimed].any())

    def cancel_claims(self, timeout: float = math.inf) -> bool:
        """Under the lock: lets all copies end, and makes their writers begin again.

        Returns False, with nothing changed, if one is still going after `timeout` seconds.
        """
        deadline = time.monotonic() + timeout
        while self.copiers():
            if time.monotonic() > deadline:
                return False
            time.sleep(1e-4)
        if self.signals[LEASES_IN_USE]:
            self._forget_claims()
        return True

    def _forget_claims(self) -> None:
        self._leases[:, lock.MUTEX_BYTES :].view(np.int64)[:, [_SERIAL, _IS_COPYING]] = 0
        self.arrays["claims"][:] = 0
        self.signals[LEASES_IN_USE] = 0
