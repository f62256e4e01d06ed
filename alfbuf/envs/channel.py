"""Messages between the parent and one worker.

A short message goes through shared memory, with no system call. For a long one, only the length
goes that way, and the body goes over a socket.
"""

import contextlib
import math
import socket
import time
from collections.abc import Callable

from alfbuf.system.memory import Array, SharedMemory
from alfbuf.system.processes import NO_SIGPIPE
from alfbuf.system.semaphore import SEMAPHORE_BYTES, Semaphore

# The most messages that may be sent one way and not yet received. The sender must keep to this.
MAX_UNREAD = 32
# The size of the longest message that counts as short.
SLOT_BYTES = 2048
# How often a process that waits for another makes sure that the other is still alive.
LIVENESS_CHECK_SECONDS = 0.1

# A mailbox's header holds its semaphore and its counters. The slots follow it.
_HEADER_BYTES = 512
_MAILBOX_BYTES = _HEADER_BYTES + MAX_UNREAD * SLOT_BYTES
CHANNEL_BYTES = 2 * _MAILBOX_BYTES


class _Mailbox:
    """The messages that go in one direction, as views of shared memory.

    Attributes:
        unread: a semaphore, which is posted once for each message and once for a hang-up.
        num_sent: one int64, the number of messages sent so far.
        has_hung_up: one int64, which the sender sets to 1 when it hangs up.
        lengths: for each slot, the length of its message.
        slots: a ring with the bodies of short messages. Message ``n`` uses ``n % MAX_UNREAD``.
    """

    def __init__(self, memory: Array) -> None:
        self.unread = Semaphore(memory[:SEMAPHORE_BYTES])
        counters = memory[SEMAPHORE_BYTES:_HEADER_BYTES].data.cast("q")
        self.num_sent = counters[0:1]
        self.has_hung_up = counters[1:2]
        self.lengths = counters[2:]
        self.slots = [slot.data for slot in memory[_HEADER_BYTES:].reshape(MAX_UNREAD, SLOT_BYTES)]


class Channel:
    """One end of a two-way connection. It raises `ConnectionError` once the other has hung up.

    Args:
        own_socket: this end's socket of a connected pair.
        memory: at least `CHANNEL_BYTES` bytes, the same for both ends.
        is_parent: true for one end, and false for the other.
        timeout: a long message that makes no progress for so many seconds raises `TimeoutError`.
        is_peer_alive: a long message raises `ConnectionError` once this returns false. The socket
            cannot tell, since a dead worker's own children may hold it open.

    Attributes:
        unread: a semaphore that counts the messages that have come. Take one post from it before
            each `receive`. It is not posted when the other process dies.
    """

    def __init__(
        self,
        own_socket: socket.socket,
        memory: SharedMemory,
        *,
        is_parent: bool,
        timeout: float = math.inf,
        is_peer_alive: Callable[[], bool] = lambda: True,
    ) -> None:
        requests = _Mailbox(memory.array[:_MAILBOX_BYTES])
        replies = _Mailbox(memory.array[_MAILBOX_BYTES:CHANNEL_BYTES])
        self._outbox = requests if is_parent else replies
        self._inbox = replies if is_parent else requests
        self.unread = self._inbox.unread
        self._socket = own_socket
        self._timeout = timeout
        self._is_peer_alive = is_peer_alive
        self._num_sent = 0
        self._num_received = 0
        own_socket.settimeout(LIVENESS_CHECK_SECONDS)

    def start_send(self, message: bytes) -> bool:
        """Tells the other end that a message has come. It never blocks.

        Returns:
            True if the message was short, and so has been sent whole. Otherwise the caller must
            pass it to `finish_send` next.
        """
        if self._inbox.has_hung_up[0]:
            raise ConnectionResetError("the other process hung up")
        outbox = self._outbox
        slot = self._num_sent % MAX_UNREAD
        length = len(message)
        is_short = length <= SLOT_BYTES
        if is_short:
            outbox.slots[slot][:length] = message
        outbox.lengths[slot] = length
        self._num_sent += 1
        outbox.num_sent[0] = self._num_sent
        outbox.unread.post()
        return is_short

    def finish_send(self, message: bytes) -> None:
        """Sends the body of a long message. It may block until the other end reads it."""
        self._transfer(lambda rest: self._socket.send(rest, NO_SIGPIPE), memoryview(message))

    def receive(self) -> bytes | bytearray:
        """Returns the next message. The caller must have taken a post from `unread`."""
        inbox = self._inbox
        slot = self._num_received % MAX_UNREAD
        if inbox.num_sent[0] == self._num_received:  # so the post stood for a hang-up
            raise ConnectionResetError("the other process hung up")
        self._num_received += 1
        length = inbox.lengths[slot]
        if length <= SLOT_BYTES:
            return inbox.slots[slot][:length].tobytes()
        message = bytearray(length)
        self._transfer(self._socket.recv_into, memoryview(message))
        return message

    def hang_up(self) -> None:
        """Closes this end, and wakes the other one if it is waiting."""
        self._outbox.has_hung_up[0] = 1
        self._outbox.unread.post()
        # A plain close would go unnoticed while a forked process holds a copy of this socket.
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)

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
