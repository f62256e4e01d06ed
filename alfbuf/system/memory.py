"""Blocks of zeroed memory: private to one process, or shared between many."""

import abc
import contextlib
import errno
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, NoReturn, Protocol, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from alfbuf.errors import InvalidValueError, NoSpaceError, UnsupportedError
from alfbuf.system import files
from alfbuf.system.available import (
    MAP_NORESERVE,
    available_memory,
    has_addresses_to_spare,
    installed_memory,
)
from alfbuf.system.choice import NAME, backend, require_sharing

Array: TypeAlias = npt.NDArray[Any]

# Up to this size, memory is taken unchecked, because reading the limits takes longer than that.
UNCHECKED_BYTES = 2**20

# Private memory that has to move gets a mapping this many times its size, so it seldom moves again.
_SPARE_MAPPING_FACTOR = 256


def require_memory(size: int) -> None:
    """Raises a `NoSpaceError` if this process cannot get `size` more bytes."""
    if size <= UNCHECKED_BYTES:
        return
    available = available_memory()
    if available is None:
        available = installed_memory()
    if available is None:
        private_memory(size)  # Windows gives no figure, but refuses what it cannot provide.
    elif size > available:
        raise NoSpaceError(f"{size:,} bytes of memory are needed, and {available:,} are available")


def private_memory(size: int, flags: int = 0) -> Array:
    """Maps `size` zero bytes, with any extra `flags` for mmap. A forked child gets a copy.

    A page takes real memory only when it is first used.
    """
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, size)
        else:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | flags)
    except (OSError, MemoryError, OverflowError) as error:
        raise _cannot_map(size, error) from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel may have no huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)  # Random reads then miss the TLB far less.
    return np.frombuffer(mapping, np.uint8)


class Memory(abc.ABC):
    """A block of bytes that begin as zeros, and that can be enlarged.

    Attributes:
        array: the bytes, as a uint8 array. Views of it keep the memory mapped.
        is_shared: whether other processes can see the same bytes.
        share_to_grow_by: the fraction of its size by which a large ring grows in this kind of
            memory. It is larger where bytes that are reserved but unused cost less.
    """

    array: Array
    is_shared: bool
    share_to_grow_by: float

    def require_room(self, size: int) -> None:
        """Raises a `NoSpaceError` unless `size` more bytes of this kind of memory can be had."""
        require_memory(size)

    @abc.abstractmethod
    def enlarged(self, size: int, start: int) -> Array:
        """Returns these bytes in an array of at least `size`, for the caller to assign to `array`.

        Where space must be reserved, it is reserved from the offset `start` on.
        """

    def catch_up(self, size: int) -> None:
        """Makes `array` at least `size` long, after another process has enlarged the memory."""
        return

    def sync(self) -> None:
        """Waits until all writes have reached the disk, if the bytes are those of a file."""
        return

    def discard(self, start: int, stop: int) -> None:
        """Zeroes the bytes from `start` up to `stop`, and frees their whole pages if it can."""
        pages_start = min(start + -start % mmap.PAGESIZE, stop)
        pages_stop = max(stop - stop % mmap.PAGESIZE, pages_start)
        pages = self.array[pages_start:pages_stop]
        if len(pages):
            are_freed = backend.free_pages(pages.ctypes.data, len(pages), self.is_shared)
            if not are_freed:
                pages[:] = 0
        for edge in (self.array[start:pages_start], self.array[pages_stop:stop]):
            if edge.any():  # Writing zeros over zeros would only take a real page.
                edge[:] = 0


class PrivateMemory(Memory):
    """The memory of one process.

    When it outgrows its mapping, it is copied to a new one. Older views keep the old bytes.
    """

    is_shared = False
    share_to_grow_by = 1 / 2

    def __init__(self, size: int) -> None:
        self.array = private_memory(size)[:size]

    def enlarged(self, size: int, start: int) -> Array:
        mapped = self.array.base  # the whole mapping, of which `array` is the first part
        assert isinstance(mapped, np.ndarray)
        if size > len(mapped):
            require_memory(len(self.array))
            mapped = _with_room_to_grow(size)
            mapped[: len(self.array)] = self.array
        return mapped[: max(size, len(self.array))]


def _with_room_to_grow(size: int) -> Array:
    """Maps at least `size` private bytes, and far more if the system allows that."""
    ample = 0
    if has_addresses_to_spare():
        ample = min(_SPARE_MAPPING_FACTOR * size, installed_memory() or 0)
    with contextlib.suppress(NoSpaceError):  # The system may count even pages that are not used.
        return private_memory(max(ample, 2 * size), MAP_NORESERVE)
    return private_memory(size)


class SharedMemory(Memory):
    """Zeroed bytes that processes share.

    The memory is reserved at once, has no name in any file system, and is freed when the last
    process that holds it ends, however it ends. It travels through `multiprocessing` under every
    start method; plain `pickle` refuses it.

    Args:
        size: the number of bytes.
        can_grow: whether `enlarged` may be called.

    Attributes:
        descriptor: the descriptor of the file behind the bytes.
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
        self._adopt_file(descriptor, size)

    def __init_subclass__(cls) -> None:
        reduction.register(cls, _send)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("shared memory can be sent only through multiprocessing")

    @classmethod
    def over(cls, descriptor: int, size: int | None = None) -> Self:
        """Maps `size` bytes of an open file, or all of it, and takes ownership of `descriptor`."""
        memory = cls.__new__(cls)
        cls._adopt_file(memory, descriptor, os.fstat(descriptor).st_size if size is None else size)
        return memory

    def enlarged(self, size: int, start: int) -> Array:
        _reserve(self.descriptor, size, start)
        return self._map_file(size) if size > len(self.array) else self.array

    def catch_up(self, size: int) -> None:
        if size > len(self.array):
            self.array = self._map_file(size)

    def storage(self) -> torch.UntypedStorage:
        """Returns the same bytes as a storage that torch can send to a process with no copy."""
        if sys.platform == "win32":  # There, it is never sent to another process.
            return torch.from_numpy(self.array).untyped_storage()
        storage_type: Any = torch.UntypedStorage  # Its private methods have no types.
        try:
            storage = storage_type._new_shared_fd_cpu(self.descriptor, len(self.array))
        except RuntimeError as error:
            raise _cannot_map(len(self.array), error) from None
        os.set_inheritable(storage._get_shared_fd(), False)
        return storage  # type: ignore[no-any-return]

    def sync(self) -> None:
        backend.write_back(self.array)
        files.sync(self.descriptor)

    def _adopt_file(self, descriptor: int, size: int) -> None:
        """Maps the file as `array`, and arranges to close it when this object is freed."""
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

    def _map_file(self, size: int) -> Array:
        try:
            return files.map_shared(self.descriptor, size)
        except OSError as error:
            raise _cannot_map(size, error) from None


def _reserve(descriptor: int, size: int, start: int) -> None:
    """Gives a file real space from `start` up to `size`, so that no later write gets SIGBUS."""
    try:
        files.allocate(descriptor, size, start)
    except OSError as error:
        raise NoSpaceError(f"cannot reserve {size - start:,} bytes: {error}") from None


class SentDescriptor(Protocol):
    """A file descriptor on its way to another process."""

    def detach(self) -> int:
        """Returns the receiver's own descriptor of the file. Call it once."""


def sendable_descriptor(descriptor: int) -> SentDescriptor:
    """Wraps a descriptor so that multiprocessing can pickle it, and pass it to the receiver."""
    require_sharing()
    sent: SentDescriptor = reduction.DupFd(descriptor)
    return sent


def _cannot_map(size: int, cause: Exception) -> NoSpaceError:
    reason = str(cause).splitlines()[0]
    if os.strerror(errno.EMFILE) in reason:
        reason += ". Raise `ulimit -n`: each array that grows or was added is a file"
    return NoSpaceError(f"cannot map {size:,} bytes of memory: {reason}")


def _send(memory: SharedMemory) -> tuple[Callable[..., SharedMemory], tuple[object, ...]]:
    # The size is sent too, because macOS rounds that of the file up to whole pages.
    return _receive, (type(memory), sendable_descriptor(memory.descriptor), len(memory.array), NAME)


def _receive(
    kind: type[SharedMemory], descriptor: SentDescriptor, size: int, sender: str
) -> SharedMemory:
    """Maps memory that was sent by a process on the back end `sender`."""
    memory = kind.over(descriptor.detach(), size)
    if sender != NAME:
        raise UnsupportedError(
            f"this process is on the {NAME} back end, and was sent memory from the {sender} one: "
            "set ALFBUF_SYSTEM before the first process imports alfbuf"
        )
    return memory


reduction.register(SharedMemory, _send)
