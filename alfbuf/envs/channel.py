"""Messages between the parent and one worker.

A short message goes through shared memory, with no system call. A long one goes over a socket.
"""

import contextlib
import math
import socket
import time
from collections.abc import Callable

from alfbuf.system.memory import Array, SharedMemory
from alfbuf.system.processes import NO_SIGPIPE
from alfbuf.system.semaphore import SEMAPHORE_BYTES, Semaphore

# The most messages that may be sent one way and not yet received. The sender keeps to this.
MAX_UNREAD = 32
SLOT_BYTES = 2048
# How often a process that waits for another makes sure that it is still alive.
CHECK_SECONDS = 0.1

# A mailbox is a semaphore, a header of int64 words, and a ring of slots.
_SENT = 0
_HUNG_UP = 1
_LENGTHS = 2
_SLOTS_START = 512
_MAILBOX_BYTES = _SLOTS_START + MAX_UNREAD * SLOT_BYTES
CHANNEL_BYTES = 2 * _MAILBOX_BYTES


class _Mailbox:
    """The messages that go one way. `unread` is posted once for each, and once for a hang-up."""

    def __init__(self, memory: Array) -> None:
        self.unread = Semaphore(memory[:SEMAPHORE_BYTES])
        self.header = memory[SEMAPHORE_BYTES:_SLOTS_START].data.cast("q")
        self.slots = [slot.data for slot in memory[_SLOTS_START:].reshape(MAX_UNREAD, SLOT_BYTES)]


class Channel:
    """One end. It raises `ConnectionError` once the other has hung up.

    Args:
        end: one of a pair of sockets.
        memory: `CHANNEL_BYTES` bytes, the same for both ends. The parent's end is made first.
        timeout: a long message that makes no progress for so many seconds raises `TimeoutError`.
        is_peer_alive: a long message raises `ConnectionError` once this is false. The socket
            cannot tell, since a dead worker's own children may hold it open.

    Attributes:
        unread: take one post from it before each `receive`. It is never posted for a death.
    """

    def __init__(
        self,
        end: socket.socket,
        memory: SharedMemory,
        *,
        is_parent: bool,
        timeout: float = math.inf,
        is_peer_alive: Callable[[], bool] = lambda: True,
    ) -> None:
        halves = memory.array[:CHANNEL_BYTES].reshape(2, _MAILBOX_BYTES)
        requests, replies = (_Mailbox(half) for half in halves)
        self._outbox, self._inbox = (requests, replies) if is_parent else (replies, requests)
        self.unread = self._inbox.unread
        self._end = end
        self._timeout = timeout
        self._is_peer_alive = is_peer_alive
        self._sent = self._received = 0
        end.settimeout(CHECK_SECONDS)

    def announce(self, message: bytes) -> bool:
        """Sends a short message whole. Returns False for a long one: `finish` must follow."""
        if self._inbox.header[_HUNG_UP]:
            raise ConnectionResetError("the other process hung up")
        outbox = self._outbox
        slot = self._sent % MAX_UNREAD
        length = len(message)
        if length <= SLOT_BYTES:
            outbox.slots[slot][:length] = message
        outbox.header[_LENGTHS + slot] = length
        outbox.header[_SENT] = self._sent = self._sent + 1
        outbox.unread.post()
        return length <= SLOT_BYTES

    def finish(self, message: bytes) -> None:
        """Sends the body of a long message. It may block until the other end reads it."""
        self._transfer(lambda rest: self._end.send(rest, NO_SIGPIPE), memoryview(message))

    def receive(self) -> bytes | bytearray:
        inbox = self._inbox
        slot = self._received % MAX_UNREAD
        if inbox.header[_SENT] == self._received:
            raise ConnectionResetError("the other process hung up")
        self._received += 1
        length = inbox.header[_LENGTHS + slot]
        if length <= SLOT_BYTES:
            return inbox.slots[slot][:length].tobytes()
        message = bytearray(length)
        self._transfer(self._end.recv_into, memoryview(message))
        return message

    def hang_up(self) -> None:
        self._outbox.header[_HUNG_UP] = 1
        self._outbox.unread.post()
        # A plain close would go unnoticed while a forked process holds a copy of this end.
        with contextlib.suppress(OSError), self._end:
            self._end.shutdown(socket.SHUT_RDWR)

    def _transfer(self, move: Callable[[memoryview], int], rest: memoryview) -> None:
        """Calls `move`, which returns how many bytes it sent or received, until none are left."""
        last_progress = time.monotonic()
        while rest:
            try:
                count = move(rest)
            except TimeoutError:
                if not self._is_peer_alive():
                    raise ConnectionResetError("the other process ended") from None
                if time.monotonic() - last_progress > self._timeout:
                    raise
                continue
            if not count:
                raise ConnectionResetError("the other process hung up")
            rest = rest[count:]
            last_progress = time.monotonic()
