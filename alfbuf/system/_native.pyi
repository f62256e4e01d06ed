"""The lock, the event and the semaphore, in C. Import choice.py before any use."""

from collections.abc import Callable
from typing import Self, TypeVar

from alfbuf.system.memory import Array

_Result = TypeVar("_Result")

HAS_LINUX_BACKEND: int
MUTEX_BYTES: int
STORE_ID_AT: int  # the offset of the store id, and of its copy after it, in a lock's memory

class Lock:
    """A recursive lock that passes to the next in line when its holder dies.

    Args:
        memory: the `Lock` of lock.h, which starts with a mutex that `reset_mutex` has made.
        repair: is called by a new holder who finds that the last one was in the middle of a
            change, or that the store id differs from its copy.
        refresh: is called each time the lock is taken, after any repair. Its argument says whether
            this is the thread's outermost hold.
    """

    def __init__(
        self,
        memory: Array,
        repair: Callable[[], None] | None = None,
        refresh: Callable[[bool], None] | None = None,
    ) -> None: ...
    @property
    def memory(self) -> Array:
        """The bytes that the lock lies in."""

    @property
    def version(self) -> int:
        """The number of calls of `notify`, modulo 2**32."""

    def __enter__(self, timeout: float = ...) -> bool: ...
    def __exit__(self, *error: object) -> None: ...
    def acquire(self, block: bool = True, timeout: float | None = None) -> bool: ...
    def release(self) -> None: ...
    def held(self) -> bool:
        """Whether this thread holds the lock."""

    def call(
        self, function: Callable[[], _Result], timeout: float, otherwise: _Result, /
    ) -> _Result:
        """Returns ``function()``, called under the lock, or `otherwise` after `timeout` seconds."""

    def when(self, is_ready: Callable[[], bool], max_wait: float, /) -> Self:
        """Returns the same lock, set to be taken only at a moment when `is_ready()` is true.

        `is_ready` is called under the lock. After `max_wait` seconds, or if this thread holds the
        lock already, any moment will do.
        """

    def set_mid_change(self, value: bool, /) -> None:
        """Records whether the holder is in the middle of a change, which `repair` can finish."""

    def notify(self) -> None:
        """Wakes all waiters.

        Call it under the lock and before the change. If the caller then dies, no waiter is left
        asleep after a change that has happened.
        """

    def wait(self, seen: int, timeout: float, /) -> None:
        """Sleeps while `version` is `seen`, and may return early. Do not hold the lock."""

class Event:
    """A flag that `lock` guards. `word` is one int64, which counts its sets and clears."""

    def __init__(self, lock: Lock, word: Array) -> None: ...
    def is_set(self) -> bool: ...
    def set(self) -> None: ...
    def clear(self) -> None: ...
    def wait(self, timeout: float | None = None) -> bool: ...

def choose_backend(name: str, /) -> object:
    """Chooses the back end at its first call, and returns it in a capsule for the C engine."""

def fence() -> None:
    """Makes other processors see this thread's earlier writes before its later ones."""

def reset_mutex(mutex: Array, is_recursive: bool) -> None:
    """Makes a free mutex that passes on when its holder dies. Nobody may be using the old one."""

def holder_of(mutex: Array, /) -> int:
    """Returns the id of the living thread or process that holds the mutex in these bytes, or 0."""

def post(semaphore: memoryview, /) -> None:
    """Adds one post to the semaphore in these bytes, and wakes those who wait for one."""

def take_post(semaphore: memoryview, /) -> bool:
    """Takes one post if there is one, without waiting. Returns whether it did."""

def await_post(semaphore: memoryview, seconds: float, /) -> None:
    """Sleeps until there is a post, for at most `seconds`. A signal ends the sleep."""

# Windows lacks the rest.

def register_process(registry: int, /) -> None:
    """Enters this process in the portable back end's process registry, given its descriptor."""

def write_back(mapped: Array, /) -> None:
    """Writes the changed pages of a mapping to its file, with msync."""
