"""A semaphore in shared memory.

multiprocessing's semaphores have names in /dev/shm, which a killed process can leave behind.
"""

import time

from alfbuf.system import _native
from alfbuf.system.memory import Array
from alfbuf.system.processes import yield_core

# A semaphore needs only 8 bytes. It gets a whole cache line, so that no write beside it slows it.
SEMAPHORE_BYTES = 64


class Semaphore:
    """A counting semaphore. Whoever takes a post sees all that the poster wrote before it.

    Neither side makes a system call unless a taker has to sleep.

    Args:
        memory: `SEMAPHORE_BYTES` shared bytes, which are zero at first.
    """

    def __init__(self, memory: Array) -> None:
        self._memory = memory.data

    def post(self) -> None:
        """Adds one post, and wakes those who wait for one."""
        _native.post(self._memory)

    def take(self) -> bool:
        """Takes one post if there is one, without waiting. Returns whether it did."""
        return _native.take_post(self._memory)

    def wait(self, spin: float, sleep: float) -> bool:
        """Waits for a post and takes it. Returns False if none came in time.

        It polls for `spin` seconds, and then sleeps for up to `sleep` seconds. A signal ends the
        sleep early, so that Python can run its handler.
        """
        stop_spinning = time.monotonic() + spin
        while not _native.take_post(self._memory):
            if time.monotonic() >= stop_spinning:
                _native.await_post(self._memory, sleep)
                return self.take()
            yield_core()
        return True
