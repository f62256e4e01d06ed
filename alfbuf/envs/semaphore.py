"""A POSIX semaphore in shared memory.

multiprocessing's semaphores have names in /dev/shm, which a killed process can leave behind.
"""

import ctypes
import os
import time

from alfbuf.system.memory import Array

# A sem_t takes 32 bytes. With a cache line to itself, it is not slowed by writes beside it.
SEMAPHORE_BYTES = 64


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Semaphore:
    """Whoever takes a post sees all that the poster wrote before it.

    Neither side makes a system call unless a taker has to sleep.

    Args:
        memory: `SEMAPHORE_BYTES` shared bytes.
        is_new: true in the one process that sets the semaphore up, before any other uses it.
    """

    def __init__(self, memory: Array, *, is_new: bool) -> None:
        self._memory = memory  # keeps the address valid
        self._address = ctypes.byref(ctypes.c_char.from_buffer(memory.data))
        # PyDLL keeps the GIL, which another thread could otherwise hold for milliseconds.
        quick, blocking = ctypes.PyDLL(None), ctypes.CDLL(None)
        self._post, self._try_wait = quick.sem_post, quick.sem_trywait
        self._timed_wait = blocking.sem_timedwait
        self._clock_wait = getattr(blocking, "sem_clockwait", None)  # since glibc 2.30
        if is_new and quick.sem_init(self._address, 1, 0):
            raise OSError("this system has no semaphores that processes can share")

    def post(self) -> None:
        self._post(self._address)

    def take(self) -> bool:
        """Takes one post if there is one, without waiting. Returns whether it did."""
        return not self._try_wait(self._address)

    def wait(self, spin: float, sleep: float) -> bool:
        """Like `take`, but polls for `spin` seconds and then sleeps for up to `sleep` seconds.

        A signal ends the sleep early, so that Python can run its handler.
        """
        try_wait, address = self._try_wait, self._address
        stop_spinning = time.monotonic() + spin
        while try_wait(address):
            if time.monotonic() >= stop_spinning:
                return self._sleep(sleep)
            os.sched_yield()
        return True

    def _sleep(self, seconds: float) -> bool:
        if self._clock_wait is None:
            return not self._timed_wait(self._address, _deadline(time.CLOCK_REALTIME, seconds))
        clock = time.CLOCK_MONOTONIC
        return not self._clock_wait(self._address, clock, _deadline(clock, seconds))


def _deadline(clock: int, seconds: float) -> object:
    whole, nanoseconds = divmod(time.clock_gettime_ns(clock) + int(seconds * 1e9), 10**9)
    return ctypes.byref(_Timespec(whole, nanoseconds))
