"""A semaphore in shared memory.

multiprocessing's semaphores have names in /dev/shm, which a killed process can leave behind.
"""

import ctypes
import time

from alfbuf.system.choice import backend
from alfbuf.system.memory import Array
from alfbuf.system.processes import yield_core

# It takes at most 32 bytes. With a cache line to itself, it is not slowed by writes beside it.
SEMAPHORE_BYTES = 64


class Semaphore:
    """Whoever takes a post sees all that the poster wrote before it.

    Neither side makes a system call unless a taker has to sleep.

    Args:
        memory: `SEMAPHORE_BYTES` shared bytes, which are zero at first.
        is_new: true in the one process that sets the semaphore up, before any other uses it.
    """

    def __init__(self, memory: Array, *, is_new: bool) -> None:
        self._memory = memory  # keeps the address valid
        self._address = ctypes.byref(ctypes.c_char.from_buffer(memory.data))
        self._post, self._take, self._taken = backend.post, backend.take_post, backend.TAKEN
        if is_new:
            backend.reset_semaphore(self._address)

    def post(self) -> None:
        self._post(self._address)

    def take(self) -> bool:
        """Takes one post if there is one, without waiting. Returns whether it did."""
        return self._take(self._address) == self._taken  # type: ignore[no-any-return]

    def wait(self, spin: float, sleep: float) -> bool:
        """Like `take`, but polls for `spin` seconds and then sleeps for up to `sleep` seconds.

        A signal ends the sleep early, so that Python can run its handler.
        """
        take, address, taken = self._take, self._address, self._taken
        stop_spinning = time.monotonic() + spin
        while take(address) != taken:
            if time.monotonic() >= stop_spinning:
                return bool(backend.await_post(address, sleep))
            yield_core()
        return True
