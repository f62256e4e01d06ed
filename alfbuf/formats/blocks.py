"""The *blocks* of a folder, which are the files that hold its arrays, and how they are mapped.

Block 0 is ``alfbuf.bin``, and block N is ``alfbuf.N.bin``.
"""

import os
import re
import weakref
from collections.abc import Callable, Collection
from multiprocessing import reduction
from pathlib import Path
from typing import Protocol

import numpy as np

from alfbuf.errors import FormatError, NoSpaceError, StateError
from alfbuf.formats import disk
from alfbuf.formats.disk import BLOCK, LOG, STAGING_FOLDER
from alfbuf.system import files
from alfbuf.system.memory import Array, PrivateMemory, SharedMemory, sendable_descriptor


class FileBlock(SharedMemory):
    """A file of a folder, mapped so that writes reach the file and every other process."""

    share_to_grow_by = 1 / 16

    def require_room(self, size: int) -> None:
        free = files.free_bytes(self.descriptor)
        if free is not None and size > free:
            raise NoSpaceError(f"{size:,} bytes are needed on the disk, and {free:,} are available")


class MainBlock(FileBlock):
    """Block 0. Every buffer that has the folder open for writing holds a shared lock on its file.

    Attributes:
        log: the file descriptor of the folder's edit log.
    """

    log: int
    _folder: Path

    def attach(self, folder: Path, log: int) -> None:
        """Tells a new block its folder, and hands the edit log's descriptor over to it."""
        self._folder = folder.resolve()
        self.log = log
        os.set_inheritable(log, False)
        weakref.finalize(self, os.close, log).atexit = False

    def folder(self) -> Path:
        """Returns the folder that the block's file is in now.

        If the buffer was made in a staging folder, its files may since have moved up out of that.

        Raises:
            StateError: if the file is in neither place.
        """
        final = self._folder.parent if self._folder.name == STAGING_FOLDER else self._folder
        for folder in (final, self._folder):
            file = folder / BLOCK
            if file.exists() and os.path.samestat(file.stat(), os.fstat(self.descriptor)):
                return folder
        raise StateError(f"{final} was moved or deleted: open the buffer again where it is now")

    def reduce_for_multiprocessing(self) -> tuple[Callable[..., "MainBlock"], tuple[object, ...]]:
        """Pickles the block as its two file descriptors, for another process to map."""
        return _receive_main_block, (
            sendable_descriptor(self.descriptor),
            self._folder,
            sendable_descriptor(self.log),
        )


class PrivateBlock(PrivateMemory):
    """The first `size` bytes of a block, mapped copy-on-write, so that no write reaches its file.

    Attributes:
        status: what `os.fstat` said of the file when it was mapped.
    """

    def __init__(self, folder: Path, number: int, size: int) -> None:
        descriptor = files.open_file(file_of(folder, number), os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor).atexit = False
        # This lock keeps writers from shortening the file. Block 0 is never shortened, and a lock
        # on it would be taken for that of a writer.
        if number != 0:
            files.mark_read(descriptor)
        self.status = os.fstat(descriptor)
        try:
            self.array = files.map_private(descriptor, size)[:size]
        except OSError as error:
            raise NoSpaceError(f"cannot map {size:,} bytes of {folder}: {error}") from None


class _SentDescriptor(Protocol):
    """What `sendable_descriptor` gives, once it has arrived in another process."""

    def detach(self) -> int: ...


def _receive_main_block(
    descriptor: _SentDescriptor, folder: Path, log: _SentDescriptor
) -> MainBlock:
    block = MainBlock.over(descriptor.detach())
    block.attach(folder, log.detach())
    return block


reduction.register(MainBlock, MainBlock.reduce_for_multiprocessing)


def file_of(folder: Path, number: int) -> Path:
    """Returns the path of a block's file, which need not exist."""
    return folder / (f"alfbuf.{number}.bin" if number else BLOCK)


def existing_file_of(folder: Path, number: int) -> Path:
    """Returns the path of a block's file, or raises a `FormatError` if the file is missing."""
    file = file_of(folder, number)
    if not file.is_file():
        raise FormatError(f"{folder} is damaged: its {file.name}, which holds the rows, is missing")
    return file


def size_of(folder: Path, number: int) -> int:
    """Returns the size in bytes of a block's file, or raises a `FormatError` if it is missing."""
    return existing_file_of(folder, number).stat().st_size


def numbered_files(folder: Path) -> dict[int, Path]:
    """Returns the files of all blocks but block 0 by number, even those that no manifest names."""
    found = {}
    for file in folder.iterdir():
        match = re.fullmatch(disk.NUMBERED_BLOCK, file.name)
        if match:
            found[int(match[1])] = file
    return found


def is_folder_unused(folder: Path) -> bool:
    """Returns whether no buffer, in any process, has the folder open for writing."""
    with disk.opened(existing_file_of(folder, 0), os.O_RDWR) as descriptor:
        return files.is_unused(descriptor)


def remove_all_but(folder: Path, numbers: Collection[int]) -> None:
    """Removes every block but block 0 and these. The caller must be the folder's only user.

    Other blocks are left over when their arrays were replaced, or when a change was killed.
    """
    for number, file in numbered_files(folder).items():
        if number not in numbers:
            files.remove(file)


def map_read_only(folder: Path, number: int) -> Array:
    """Returns a read-only view of a block's bytes, which shows other processes' later writes."""
    return np.asarray(np.memmap(existing_file_of(folder, number), mode="r"))


def map_shared(folder: Path, number: int) -> FileBlock:
    """Maps a whole block for writing. For block 0, it also opens or makes the edit log."""
    descriptor = files.open_file(file_of(folder, number), os.O_RDWR)
    if number != 0:
        return FileBlock.over(descriptor)
    block = MainBlock.over(descriptor)
    if not (folder / LOG).exists():
        (folder / LOG).touch()
        files.sync_folder(folder)
    block.attach(folder, files.open_file(folder / LOG, os.O_RDWR))
    return block


def create(folder: Path, number: int, size: int) -> FileBlock:
    """Makes and maps a block of `size` zero bytes, which gets the permissions of block 0."""
    file = file_of(folder, number)
    files.remove(file)
    disk.reserve_file(file, size)
    file.chmod((folder / BLOCK).stat().st_mode)
    return map_shared(folder, number)
