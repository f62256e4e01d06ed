"""A lock and an event like those of multiprocessing, which a killed process cannot jam.

Their methods are written in C, in alfbuf/system. The classes here give them memory: either their
own, or a place in a buffer's.
"""

from collections.abc import Callable
from typing import Any, Self

from alfbuf.errors import UnsupportedError
from alfbuf.system import _native
from alfbuf.system.lock import LOCK_BYTES, reset_mutex
from alfbuf.system.memory import Array, SharedMemory

_EVENT_WORD_BYTES = 8


class RLock(_native.Lock):
    """A recursive lock for processes and threads, used like `multiprocessing.RLock`.

    When its holder dies, it passes to the next in line. Ctrl-C ends a wait for it, and never
    leaves it held after a ``with`` block. `multiprocessing.Condition` does not take it.
    """

    _shared: SharedMemory | None = None

    def __init__(self) -> None:
        self.__setstate__({"_shared": _memory_with_a_lock(LOCK_BYTES)})

    @classmethod
    def over(
        cls,
        memory: Array,
        repair: Callable[[], None] | None = None,
        refresh: Callable[[bool], None] | None = None,
    ) -> Self:
        """Returns a lock that uses the existing mutex in a buffer's memory.

        Args:
            memory: `LOCK_BYTES` bytes that begin with a mutex made by `reset_mutex`.
            repair: is called by a new holder who finds that a change was cut off, or that the store
                has been replaced.
            refresh: is called each time the lock is taken, after any repair. Its argument says
                whether this is the thread's outermost hold.
        """
        lock = cls.__new__(cls)
        _native.Lock.__init__(lock, memory, repair, refresh)
        return lock

    def __getstate__(self) -> dict[str, Any]:
        _require_own_memory(self._shared)
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["_shared"].array)
        vars(self).update(state)


class Event(_native.Event):
    """A flag that processes and threads can wait for, used like `multiprocessing.Event`.

    Any of them may be killed at any moment without holding up the others.
    """

    _shared: SharedMemory | None = None

    def __init__(self) -> None:
        self.__setstate__({"_shared": _memory_with_a_lock(LOCK_BYTES + _EVENT_WORD_BYTES)})

    @classmethod
    def over(cls, lock: RLock, word: Array) -> Self:
        """Returns an event that lives in a buffer's memory.

        Args:
            lock: the buffer's lock, which guards the event.
            word: an array whose first int64 holds the event's state.
        """
        event = cls.__new__(cls)
        _native.Event.__init__(event, lock, word)
        return event

    def __getstate__(self) -> dict[str, Any]:
        _require_own_memory(self._shared)
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        memory = state["_shared"].array
        super().__init__(RLock.over(memory), memory[LOCK_BYTES:])
        vars(self).update(state)


def _memory_with_a_lock(size: int) -> SharedMemory:
    """Returns `size` new shared bytes that begin with a free lock."""
    shared = SharedMemory(size)
    reset_mutex(shared.array, is_recursive=True)
    return shared


def _require_own_memory(shared: SharedMemory | None) -> None:
    """Raises for a lock or an event that lies in a buffer's memory, and so cannot be pickled."""
    if shared is None:
        raise UnsupportedError("a buffer's lock or event cannot be sent alone: send the buffer")
