"""Blocks of zeroed memory: private to one process, or shared between many."""

import abc
import contextlib
import errno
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
from alfbuf.system import files
from alfbuf.system.available import available_memory, has_addresses_to_spare, installed_memory
from alfbuf.system.choice import NAME, backend, require_sharing

Array: TypeAlias = npt.NDArray[Any]

# Reading the limits takes longer than making a block smaller than this.
_UNCHECKED_BYTES = 2**20

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_ROOM_TO_GROW = 256  # private memory is mapped so many times as large, so that it seldom moves


def require_memory(size: int) -> None:
    if size <= _UNCHECKED_BYTES:
        return
    if (available := available_memory()) is None:
        available = installed_memory()
    if available is None:
        private_memory(size)  # Windows gives no figure, but refuses what it cannot provide
    elif size > available:
        raise NoSpaceError(f"{size:,} bytes of memory are needed, and {available:,} are available")


def private_memory(size: int, flags: int = 0) -> Array:
    """`size` zero bytes, of which a forked child gets a copy. Pages are taken at first use."""
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, size)
        else:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | flags)
    except (OSError, MemoryError, OverflowError) as error:
        raise _cannot_map(size, error) from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)  # random reads then miss the TLB far less
    return np.frombuffer(mapping, np.uint8)


class Memory(abc.ABC):
    """Bytes that begin as zeros, and can become more.

    Attributes:
        array: the bytes, as a uint8 array. Views of it keep the memory mapped.
        share_to_grow_by: the less that bytes in reserve cost, the larger it is.
    """

    array: Array
    is_shared: bool
    share_to_grow_by: float

    def require_room(self, size: int) -> None:
        """Raises a `NoSpaceError` unless so many more bytes of this kind can be had."""
        require_memory(size)

    @abc.abstractmethod
    def enlarged(self, size: int, start: int) -> Array:
        """What `array` can become: at least `size` bytes, reserved from `start` on."""

    def catch_up(self, size: int) -> None:
        """After another process has enlarged it: makes `array` at least so long."""
        return

    def sync(self) -> None:
        """Returns when all that was written to the bytes is on the disk, if they are a file's."""
        return

    def discard(self, start: int, stop: int) -> None:
        """Makes some bytes zeros. Where the system can, it takes their whole pages back."""
        first_page = min(start + -start % mmap.PAGESIZE, stop)
        last_page = max(stop - stop % mmap.PAGESIZE, first_page)
        pages = self.array[first_page:last_page]
        if len(pages) and not backend.free_pages(pages.ctypes.data, len(pages), self.is_shared):
            pages[:] = 0
        for edge in self.array[start:first_page], self.array[last_page:stop]:
            if edge.any():  # a write would take the page again
                edge[:] = 0


class PrivateMemory(Memory):
    """Of one process. When it outgrows its mapping it moves, and old views keep the old bytes."""

    is_shared = False
    share_to_grow_by = 1 / 2

    def __init__(self, size: int) -> None:
        self.array = private_memory(size)[:size]

    def enlarged(self, size: int, start: int) -> Array:
        mapped: Any = self.array.base
        if size > len(mapped):
            require_memory(len(self.array))
            mapped = _with_room_to_grow(size)
            mapped[: len(self.array)] = self.array
        return mapped[: max(size, len(self.array))]  # type: ignore[no-any-return]


def _with_room_to_grow(size: int) -> Array:
    ample = min(_ROOM_TO_GROW * size, installed_memory() or 0) if has_addresses_to_spare() else 0
    with contextlib.suppress(NoSpaceError):  # the system may count even pages that are not used
        return private_memory(max(ample, 2 * size), _MAP_NORESERVE)
    return private_memory(size)


class SharedMemory(Memory):
    """Zeroed bytes that processes share.

    The memory is reserved at once, has no name in any file system, and is freed when the last
    process that holds it ends, however it ends. It travels through `multiprocessing` under every
    start method; plain `pickle` refuses it.

    Attributes:
        descriptor: of the file behind the bytes.
    """

    is_shared = True
    share_to_grow_by = 1 / 4
    descriptor: int

    def __init__(self, size: int, can_grow: bool = False) -> None:
        require_sharing()
        if size < 1:
            raise InvalidValueError(f"size must be at least 1, got {size}")
        require_memory(size)
        descriptor = backend.growing_file() if can_grow else backend.nameless_file()
        try:
            _reserve(descriptor, size, 0)
        except NoSpaceError:
            os.close(descriptor)
            raise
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

    def enlarged(self, size: int, start: int) -> Array:
        _reserve(self.descriptor, size, start)
        return self._mapped(size) if size > len(self.array) else self.array

    def catch_up(self, size: int) -> None:
        if size > len(self.array):
            self.array = self._mapped(size)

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

    def _mapped(self, size: int) -> Array:
        try:
            return files.map_shared(self.descriptor, size)  # type: ignore[no-any-return]
        except OSError as error:
            raise _cannot_map(size, error) from None


def _reserve(descriptor: int, size: int, start: int) -> None:
    """Without this, a later write could get SIGBUS."""
    try:
        files.allocate(descriptor, size, start)
    except OSError as error:
        raise NoSpaceError(f"cannot reserve {size - start:,} bytes: {error}") from None


def sendable(descriptor: int) -> Any:
    """An object for multiprocessing to pickle. In the receiver, `detach()` gives the descriptor."""
    require_sharing()
    return reduction.DupFd(descriptor)


def _cannot_map(size: int, cause: Exception) -> NoSpaceError:
    reason = str(cause).splitlines()[0]
    if os.strerror(errno.EMFILE) in reason:
        reason += ". Raise `ulimit -n`: each array that grows or was added is a file"
    return NoSpaceError(f"cannot map {size:,} bytes of memory: {reason}")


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
