"""The lock, the event and the semaphore, in C. Import choice.py before any use."""

from collections.abc import Callable
from typing import Self, TypeVar

from alfbuf.system.memory import Array

_Result = TypeVar("_Result")

HAS_LINUX_BACKEND: int
MUTEX_BYTES: int
STORE_ID_AT: int

class Lock:
    """A recursive lock that passes to the next in line when its holder dies.

    Args:
        memory: the `Lock` of lock.h, which starts with a mutex that `reset_mutex` has made.
        repair: called by whoever takes the lock and finds it unsettled, or its seal broken.
        refresh: called next, each time, with whether this is the thread's outermost hold.
    """

    def __init__(
        self,
        memory: Array,
        repair: Callable[[], None] | None = None,
        refresh: Callable[[bool], None] | None = None,
    ) -> None: ...
    @property
    def memory(self) -> Array: ...
    @property
    def version(self) -> int:
        """Counts changes, modulo 2**32."""

    def __enter__(self, timeout: float = ...) -> bool: ...
    def __exit__(self, *error: object) -> None: ...
    def acquire(self, block: bool = True, timeout: float | None = None) -> bool: ...
    def release(self) -> None: ...
    def held(self) -> bool:
        """Whether this thread holds the lock."""

    def call(
        self, function: Callable[[], _Result], timeout: float, otherwise: _Result, /
    ) -> _Result:
        """Calls `function` with the lock held, if that comes in `timeout` seconds."""

    def when(self, is_ready: Callable[[], bool], patience: float, /) -> Self:
        """The same lock, to be taken at a moment when `is_ready`, called under it, is true.

        After `patience` seconds, or if this thread holds the lock already, any moment will do.
        """

    def set_mid_change(self, value: bool, /) -> None:
        """Says whether the holder is in the middle of a change, which `repair` can finish."""

    def notify(self) -> None:
        """Wakes all waiters. Call it under the lock, before the change, so a death loses nobody."""

    def wait(self, seen: int, timeout: float, /) -> None:
        """Sleeps, without the lock, while `version` is `seen`. It may return early."""

class Flag:
    """A flag that `lock` guards. `word` is one int64, which counts its sets and clears."""

    def __init__(self, lock: Lock, word: Array) -> None: ...
    def is_set(self) -> bool: ...
    def set(self) -> None: ...
    def clear(self) -> None: ...
    def wait(self, timeout: float | None = None) -> bool: ...

def choose_backend(name: str, /) -> object:
    """Gives a capsule for the engine's module. Only the first call chooses."""

def fence() -> None:
    """Makes other processors see this thread's earlier writes before its later ones."""

def reset_mutex(mutex: Array, is_recursive: bool) -> None:
    """Makes a free mutex that passes on when its holder dies. Nobody may be using the old one."""

def holder_of(mutex: Array, /) -> int:
    """The id of the living thread or process that holds the mutex in these bytes, or 0."""

def post(semaphore: memoryview, /) -> None: ...
def take_post(semaphore: memoryview, /) -> bool: ...
def await_post(semaphore: memoryview, seconds: float, /) -> None:
    """Sleeps while there is no post. A signal ends it."""

# Not on Windows.
def enrol(roll: int, /) -> None: ...
def write_back(mapped: Array, /) -> None: ...
