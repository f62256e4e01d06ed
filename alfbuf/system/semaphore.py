"""A semaphore in shared memory.

multiprocessing's semaphores have names in /dev/shm, which a killed process can leave behind.
"""

import time

from alfbuf.system import _native
from alfbuf.system.memory import Array
from alfbuf.system.processes import yield_core

# It takes 8 bytes. With a cache line to itself, it is not slowed by writes beside it.
SEMAPHORE_BYTES = 64


class Semaphore:
    """Whoever takes a post sees all that the poster wrote before it.

    Neither side makes a system call unless a taker has to sleep.

    Args:
        memory: `SEMAPHORE_BYTES` shared bytes, which are zero at first.
    """

    def __init__(self, memory: Array) -> None:
        self._memory = memory.data

    def post(self) -> None:
        _native.post(self._memory)

    def take(self) -> bool:
        """Takes one post if there is one, without waiting. Returns whether it did."""
        return _native.take_post(self._memory)

    def wait(self, spin: float, sleep: float) -> bool:
        """Like `take`, but polls for `spin` seconds and then sleeps for up to `sleep` seconds.

        A signal ends the sleep early, so that Python can run its handler.
        """
        stop_spinning = time.monotonic() + spin
        while not _native.take_post(self._memory):
            if time.monotonic() >= stop_spinning:
                _native.await_post(self._memory, sleep)
                return self.take()
            yield_core()
        return True
