"""Blocks of zeroed memory: private to one process, or shared between many."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
from multiprocessing import reduction
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from alfbuf.errors import InvalidValueError, NoSpaceError, UnsupportedError
from alfbuf.system import lock
from alfbuf.system.available import available_memory

Array: TypeAlias = npt.NDArray[Any]

# Reading the limits takes longer than making a block smaller than this.
_UNCHECKED_BYTES = 2**20
_CLOSE_ON_EXEC = 1


def require_sharing() -> None:
    if not lock.CAN_SHARE:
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
    try:
        if sys.platform != "linux":
            return np.zeros(size, np.uint8)
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, MemoryError, OverflowError) as error:
        raise _cannot_map(size, error) from None
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)  # random reads then miss the TLB far less
    return np.frombuffer(mapping, np.uint8)


class SharedMemory:
    """Zeroed bytes that processes share.

    The memory is reserved at once, has no name in any file system, and is freed when the last
    process that holds it ends, however it ends. It travels through `multiprocessing` under every
    start method; plain `pickle` refuses it.

    Attributes:
        array: the bytes, as a uint8 array. Views of it keep the memory mapped.
        descriptor: of the file behind them.
    """

    array: Array
    descriptor: int

    def __init__(self, size: int) -> None:
        require_sharing()
        if size < 1:
            raise InvalidValueError(f"size must be at least 1, got {size}")
        require_memory(size)
        # Through the C library, since conda's Pythons are built without os.memfd_create.
        descriptor = _libc().memfd_create(b"alfbuf", _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise _last_error()
        try:
            os.posix_fallocate(descriptor, 0, size)  # or a later write could get SIGBUS
        except OSError as error:
            os.close(descriptor)
            raise NoSpaceError(f"cannot reserve {size:,} bytes of shared memory: {error}") from None
        self._map(descriptor)

    def __init_subclass__(cls) -> None:
        reduction.register(cls, _send)

    def __reduce__(self) -> Any:
        raise UnsupportedError("shared memory can be sent only through multiprocessing")

    @classmethod
    def over(cls, descriptor: int) -> Self:
        """Maps a whole open file, and takes over its descriptor."""
        memory = cls.__new__(cls)
        cls._map(memory, descriptor)
        return memory

    @functools.cached_property
    def storage(self) -> torch.UntypedStorage:
        """The same bytes, as torch knows shared memory, so that it sends them without a copy."""
        storages: Any = torch.UntypedStorage
        try:
            storage = storages._new_shared_fd_cpu(self.descriptor, len(self.array))
        except RuntimeError as error:
            raise _cannot_map(len(self.array), error) from None
        os.set_inheritable(storage._get_shared_fd(), False)
        return storage  # type: ignore[no-any-return]

    def _map(self, descriptor: int) -> None:
        """Python's own mmap would take one more descriptor."""
        self.descriptor, size = descriptor, os.fstat(descriptor).st_size
        os.set_inheritable(descriptor, False)
        close = weakref.finalize(self, os.close, descriptor)
        access, length = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_size_t(size)
        address = _libc().mmap(None, length, access, mmap.MAP_SHARED, descriptor, ctypes.c_long())
        if address == -1:
            close()
            raise _cannot_map(size, _last_error())
        mapping = _Mapping(address, size)
        unmap = weakref.finalize(mapping, _libc().munmap, ctypes.c_void_p(address), length)
        close.atexit = unmap.atexit = False
        self.array = np.asarray(mapping)


class _Mapping:
    """What the arrays over a mapping keep alive."""

    def __init__(self, address: int, size: int) -> None:
        data = (address, False)
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_ssize_t
    return library


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _cannot_map(size: int, cause: Exception) -> NoSpaceError:
    return NoSpaceError(f"cannot map {size:,} bytes of memory: {str(cause).splitlines()[0]}")


def _send(memory: SharedMemory) -> tuple[Any, ...]:
    return _receive, (type(memory), reduction.DupFd(memory.descriptor))


def _receive(kind: type[SharedMemory], descriptor: Any) -> SharedMemory:
    return kind.over(descriptor.detach())


reduction.register(SharedMemory, _send)
