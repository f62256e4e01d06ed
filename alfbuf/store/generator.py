"""The state of a store's random generator, and the ways to seed it.

The state is the array "generator". An engine's random numbers are a function of its key, its count
of calls and the sample's index. A plain copy would repeat the draws of its original, so a copy in
another process gets a new key, which is derived from the old one.
"""

import contextlib
from typing import TYPE_CHECKING

import numpy as np

from alfbuf.system import ranks
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    from alfbuf.store.store import Store

# The indices of the array's 64-bit words.
ROWS_CHECKSUM = 0  # a checksum of the rows, which is set only in a state_dict
RANK = 1  # the rank that the key belongs to
CALLS = 2  # how many calls have drawn with the key
KEY = slice(4, 6)

# The reasons for deriving a new key. Each is mixed into that key, so no two give the same one.
FORKED_COPY = 0
SENT_COPY = 1
OTHER_RANK = 2
LOADER_WORKER = 3


def seed(store: "Store", seed: int | list[int]) -> None:
    """Starts the generator afresh. Hold the lock, unless nobody else has the store yet."""
    words = _words_of(store)
    words[:] = 0
    words[KEY] = _key_from(seed)
    reseed_for_rank(store)


def change_seed(store: "Store", seed: int) -> None:
    """Sets the key from `seed`, and keeps the count of calls.

    So passing the seed that the store already has changes nothing. This needs no lock, because a
    draw that sees half of the new key is as random as any other.
    """
    words = _words_of(store)
    key = _key_from(seed)
    rank = int(words[RANK])
    if rank != 0:
        key = _derived_key(key, calls=0, reason=OTHER_RANK, number=rank)
    words[KEY] = key


def reseed(store: "Store", reason: int, number: int) -> None:
    """Gives a copy of a store draws that differ from those of its original.

    Args:
        reason: why there is a copy, such as `FORKED_COPY`.
        number: tells this copy from the others that were made for the same reason.
    """
    words = _words_of(store)
    # A device engine counts the calls on the device, and taking the lock fetches that count.
    has_device_engine = store.device_link and store.device_link.engine
    with store.cursor_lock if has_device_engine else contextlib.nullcontext():
        words[KEY] = _derived_key(words[KEY], int(words[CALLS]), reason, number)
        words[CALLS] = 0
        store.publish()


def reseed_for_rank(store: "Store") -> None:
    """Gives this process's rank its own draws, unless the key already belongs to that rank."""
    rank = ranks.rank_in_job()
    words = _words_of(store)
    if rank is not None and rank != words[RANK]:
        reseed(store, OTHER_RANK, rank)
        words[RANK] = rank


def _words_of(store: "Store") -> Array:
    return store.state["generator"].view(np.uint64)


def _derived_key(key: Array, calls: int, reason: int, number: int) -> Array:
    return _key_from([*key.tolist(), calls, reason, number])


def _key_from(entropy: int | list[int]) -> Array:
    return np.random.SeedSequence(entropy).generate_state(2, np.uint64)
