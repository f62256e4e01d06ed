"""Blocks of zeroed memory: private to one process, or shared between many."""

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from multiprocessing import reduction
from typing import Any, Self

import numpy as np

from alfbuf.errors import InvalidValueError, NoSpaceError, UnsupportedError
from alfbuf.ipc.limits import available_memory
from alfbuf.kernels import plain_monitor
from alfbuf.kernels.protocol import Array

# Reading the limits takes longer than making a block smaller than this.
_UNCHECKED_BYTES = 2**20
_CLOSE_ON_EXEC = 1


def require_sharing() -> None:
    if not plain_monitor.CAN_SHARE:
        raise UnsupportedError(
            f"sharing between processes needs 64-bit Linux with glibc; this is {sys.platform}. "
            "Buffers without allow_multiprocess or path work here."
        )


def require_memory(size: int) -> None:
    available = available_memory() if size > _UNCHECKED_BYTES else None
    if available is not None and size > available:
        raise NoSpaceError(f"{size:,} bytes of memory are needed, and {available:,} are available")


def private_memory(size: int) -> Array:
    """`size` zero bytes, of which a forked child gets a copy. Pages are taken at first use."""
    require_memory(size)
    if sys.platform != "linux":
        return np.zeros(size, np.uint8)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)  # random reads then miss the TLB far less
    return np.frombuffer(mapping, np.uint8)


class SharedMemory:
    """Zeroed bytes that processes share.

    The memory is reserved at once, has no name in any file system, and is freed when the last
    process that holds it ends, however it ends. It travels through `multiprocessing` under every
    start method; plain `pickle` refuses it.

    Args:
        size: the number of bytes.

    Attributes:
        array: the bytes, as a uint8 array. Views of it keep the memory mapped.
    """

    array: Array

    def __init__(self, size: int) -> None:
        require_sharing()
        if size < 1:
            raise InvalidValueError(f"size must be at least 1, got {size}")
        require_memory(size)
        self._own(_nameless_file())
        try:
            os.posix_fallocate(self._descriptor, 0, size)  # or a later write could get SIGBUS
        except OSError as error:
            raise NoSpaceError(f"cannot reserve {size:,} bytes of shared memory: {error}") from None
        self._map()

    def __init_subclass__(cls) -> None:
        reduction.register(cls, _send)

    def __reduce__(self) -> Any:
        raise UnsupportedError("shared memory can be sent only through multiprocessing")

    @classmethod
    def _adopt(cls, descriptor: int) -> Self:
        memory = cls.__new__(cls)
        memory._own(descriptor)
        memory._map()
        return memory

    def _own(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def _map(self) -> None:
        self.array = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)


def _nameless_file() -> int:
    # Through the C library, since conda's Pythons are built without os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"alfbuf", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _send(memory: SharedMemory) -> tuple[Any, ...]:
    return _receive, (type(memory), reduction.DupFd(memory._descriptor))


def _receive(kind: type[SharedMemory], descriptor: Any) -> SharedMemory:
    return kind._adopt(descriptor.detach())


reduction.register(SharedMemory, _send)
