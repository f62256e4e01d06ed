"""Messages over a socket. multiprocessing's `Connection` is slower, and can block for ever."""

import contextlib
import math
import socket
import struct

_LENGTH = struct.Struct("Q")


class Channel:
    """One end. It raises `ConnectionError` once the other is gone."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def fileno(self) -> int:
        return self._end.fileno()

    def set_timeout(self, seconds: float) -> None:
        """A transfer that makes no progress for `seconds` raises `BlockingIOError`."""
        self._end.setblocking(True)
        limit = struct.pack("ll", math.ceil(seconds) if seconds < math.inf else 0, 0)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._end.setsockopt(socket.SOL_SOCKET, option, limit)

    def send(self, message: bytes) -> None:
        self._end.sendall(_LENGTH.pack(len(message)) + message, socket.MSG_NOSIGNAL)

    def receive(self) -> bytes:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def hang_up(self) -> None:
        """A plain close would go unnoticed while a forked process holds a copy of this end."""
        with contextlib.suppress(OSError), self._end:
            self._end.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._end.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("the other process hung up")
            data += more
        return data
