"""Taking a queue's items in several parts, for a `get_batch` that cannot have them all at once.

A producer may find no room although the queue has fewer items than a consumer waits for: its bytes
have run out, or the producer has a batch too. Both would then wait for ever. So the consumer takes
what is there, and waits for the rest. If it then times out, it sets those items aside for its next
get, so that none is lost.
"""

import collections
import contextlib
import os
import weakref
from typing import TypeAlias

import numpy as np

from alfbuf.buffers import writes
from alfbuf.engine.interface import BUSY, DONE, EMPTY, ENDED, LOCK_WAIT_SECONDS, Engine
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.store import stalls
from alfbuf.store.runtime import QUEUE_CLOSED
from alfbuf.system.memory import Array

# A queue is a ring buffer with one env.
QUEUE_ENV_IDS = np.zeros(1, np.int64)

# One item, as a leaf ``[1, ...]`` for each field.
Item: TypeAlias = list[Array]


class SetAside(collections.deque[Item]):
    """The items that have left a queue's ring, and that this process has yet to give, oldest first.

    A forked child's copy is emptied, since the items stay with the parent.
    """

    def __init__(self) -> None:
        super().__init__()
        _in_this_process[id(self)] = self

    def move_to(self, items: list[Item], count: int) -> None:
        """Moves its oldest items to the end of `items`, until that has `count` or none is left."""
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while self and len(items) < count:
                items.append(self.popleft())


class Take:
    """One `get` or `get_batch` that could not be made at once.

    Args:
        outputs: for each field, the array that `count` items go to if they come in one part.
        is_batch: whether the caller can use the items in parts.

    Attributes:
        items: those that it has taken so far, if they come in parts. Otherwise it stays empty.
    """

    def __init__(
        self,
        engine: Engine,
        allocator: OutputAllocator,
        set_aside: SetAside,
        outputs: list[Array],
        count: int,
        is_batch: bool,
    ) -> None:
        self.items: list[Item] = []
        self._engine = engine
        self._store = engine.store
        self._allocator = allocator
        self._set_aside = set_aside
        self._outputs = outputs
        self._count = count
        self._is_batch = is_batch

    def attempt(self, is_stopped: bool) -> int:
        """Tries to get the items that are still missing, and returns a status."""
        runtime = self._store.runtime
        is_closed = runtime.signals[QUEUE_CLOSED]  # Read first, since no item can come after it.
        self._set_aside.move_to(self.items, self._count)
        if self.items:
            status = self._take_from_ring(self._count - len(self.items))
        else:
            status = self._engine.take(self._count, self._outputs)
        if status != EMPTY:
            return status
        may_be_stalled = runtime.arrays["stalls"][0]
        if self._is_batch and (is_closed or may_be_stalled):
            status = self._store.lock.call(self._take_what_is_there, LOCK_WAIT_SECONDS, BUSY)
        if status == EMPTY and is_closed:
            return DONE if self.items else ENDED
        return status

    def join_items(self, outputs: list[Array]) -> None:
        """Copies `items` to `outputs`, which has an array of the right size for each field."""
        for field, output in enumerate(outputs):
            rows = [item[field] for item in self.items]
            output[...] = np.concatenate(rows).reshape(output.shape)

    def give_up(self) -> None:
        """Sets `items` aside for the next get."""
        self._set_aside.extendleft(reversed(self.items))

    def _take_from_ring(self, count: int) -> int:
        """Moves `count` items from the ring to `items`, or none if it has fewer."""
        if not count:
            return DONE
        arrays, _ = self._allocator.make((count,), False)
        status = self._engine.take(count, arrays)
        if status == DONE:
            self.items.extend([array[row : row + 1] for array in arrays] for row in range(count))
        return status

    def _take_what_is_there(self) -> int:
        """Takes what the ring holds, if it will get no more until then. Hold the lock."""
        store = self._store
        missing = self._count - len(self.items)
        available = min(int(store.sizes(0)), missing)
        if not store.runtime.signals[QUEUE_CLOSED]:
            if not stalls.are_stalled(store, QUEUE_ENV_IDS).any():
                return EMPTY
            if store.schema.given_sizes.max_bytes and available < missing:
                raise writes.too_few_bytes(store, self._count)
        status = self._take_from_ring(available)
        if status == DONE and available < missing:
            return EMPTY
        return status


_in_this_process: weakref.WeakValueDictionary[int, SetAside] = weakref.WeakValueDictionary()


def _leave_items_to_parent() -> None:
    for set_aside in _in_this_process.values():
        set_aside.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_items_to_parent)
