"""A lock and an event with the interface of multiprocessing's, which a death cannot jam.

Their methods are C. These classes give them memory of their own, or a place in a buffer's.
"""

from collections.abc import Callable
from typing import Any, Self

from alfbuf.errors import UnsupportedError
from alfbuf.system import _native
from alfbuf.system.lock import LOCK_BYTES, reset_mutex
from alfbuf.system.memory import Array, SharedMemory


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
        """The lock that lies in a buffer's memory. _native.pyi describes the arguments."""
        lock = cls.__new__(cls)
        _native.Lock.__init__(lock, memory, repair, refresh)
        return lock

    def __getstate__(self) -> dict[str, Any]:
        _require_own(self._shared)
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["_shared"].array)
        vars(self).update(state)


class Event(_native.Flag):
    """A flag that processes and threads can wait for, used like `multiprocessing.Event`.

    Any of them may be killed at any moment without holding up the others.
    """

    _shared: SharedMemory | None = None

    def __init__(self) -> None:
        self.__setstate__({"_shared": _memory_with_a_lock(LOCK_BYTES + 8)})

    @classmethod
    def over(cls, lock: RLock, word: Array) -> Self:
        """The event that is one int64 of a buffer's memory, under that buffer's lock."""
        event = cls.__new__(cls)
        _native.Flag.__init__(event, lock, word)
        return event

    def __getstate__(self) -> dict[str, Any]:
        _require_own(self._shared)
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        memory = state["_shared"].array
        super().__init__(RLock.over(memory), memory[LOCK_BYTES:])
        vars(self).update(state)


def _memory_with_a_lock(size: int) -> SharedMemory:
    shared = SharedMemory(size)
    reset_mutex(shared.array, is_recursive=True)
    return shared


def _require_own(shared: SharedMemory | None) -> None:
    if shared is None:
        raise UnsupportedError("a buffer's lock or event cannot be sent alone: send the buffer")
