"""Blocks of zeroed memory: private to one process, or shared between many."""

import contextlib
import mmap
import os
import sys
import weakref
from multiprocessing import reduction
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from alfbuf.caching import cached_property
from alfbuf.errors import InvalidValueError, NoSpaceError, UnsupportedError
from alfbuf.system import files
from alfbuf.system.available import available_memory, installed_memory
from alfbuf.system.choice import NAME, backend, require_sharing

Array: TypeAlias = npt.NDArray[Any]

# Reading the limits takes longer than making a block smaller than this.
_UNCHECKED_BYTES = 2**20


def require_memory(size: int) -> None:
    if size <= _UNCHECKED_BYTES:
        return
    if (available := available_memory()) is None:
        available = installed_memory()
    if available is None:
        private_memory(size)  # Windows gives no figure, but refuses what it cannot provide
    elif size > available:
        raise NoSpaceError(f"{size:,} bytes of memory are needed, and {available:,} are available")


def private_memory(size: int) -> Array:
    """`size` zero bytes, of which a forked child gets a copy. Pages are taken at first use."""
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, size)
        else:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, MemoryError, OverflowError) as error:
        raise _cannot_map(size, error) from None
    if sys.platform == "linux":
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
        descriptor = backend.nameless_file()
        try:
            files.allocate(descriptor, size)  # or a later write could get SIGBUS
        except OSError as error:
            os.close(descriptor)
            raise NoSpaceError(f"cannot reserve {size:,} bytes of shared memory: {error}") from None
        self._map(descriptor, size)

    def __init_subclass__(cls) -> None:
        reduction.register(cls, _send)

    def __reduce__(self) -> Any:
        raise UnsupportedError("shared memory can be sent only through multiprocessing")

    @classmethod
    def over(cls, descriptor: int, size: int | None = None) -> Self:
        """Maps `size` bytes of an open file, or all of it, and takes over its descriptor."""
        memory = cls.__new__(cls)
        cls._map(memory, descriptor, os.fstat(descriptor).st_size if size is None else size)
        return memory

    @cached_property
    def storage(self) -> torch.UntypedStorage:
        """The same bytes, as torch knows shared memory, so that it sends them without a copy."""
        if sys.platform == "win32":  # where it is never sent
            return torch.from_numpy(self.array).untyped_storage()
        storages: Any = torch.UntypedStorage
        try:
            storage = storages._new_shared_fd_cpu(self.descriptor, len(self.array))
        except RuntimeError as error:
            raise _cannot_map(len(self.array), error) from None
        os.set_inheritable(storage._get_shared_fd(), False)
        return storage  # type: ignore[no-any-return]

    def sync(self) -> None:
        """Returns when all that was written to the bytes is on the disk, if they are a file's."""
        backend.write_back(self.array)
        files.sync(self.descriptor)

    def _map(self, descriptor: int, size: int) -> None:
        self.descriptor = descriptor
        os.set_inheritable(descriptor, False)
        close = weakref.finalize(self, os.close, descriptor)
        close.atexit = False
        try:
            backend.prepare_to_share()
            self.array = files.map_shared(descriptor, size)
        except OSError as error:
            close()
            raise _cannot_map(size, error) from None


def sendable(descriptor: int) -> Any:
    """An object for multiprocessing to pickle. In the receiver, `detach()` gives the descriptor."""
    require_sharing()
    return reduction.DupFd(descriptor)


def _cannot_map(size: int, cause: Exception) -> NoSpaceError:
    return NoSpaceError(f"cannot map {size:,} bytes of memory: {str(cause).splitlines()[0]}")


def _send(memory: SharedMemory) -> tuple[Any, ...]:
    # macOS rounds the size of the file up to whole pages.
    return _receive, (type(memory), sendable(memory.descriptor), len(memory.array), NAME)


def _receive(kind: type[SharedMemory], descriptor: Any, size: int, sender: str) -> SharedMemory:
    memory = kind.over(descriptor.detach(), size)
    if sender != NAME:
        raise UnsupportedError(
            f"this process is on the {NAME} back end, and was sent memory from the {sender} one: "
            "set ALFBUF_SYSTEM before the first process imports alfbuf"
        )
    return memory


reduction.register(SharedMemory, _send)
