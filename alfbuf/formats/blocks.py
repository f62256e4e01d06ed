"""The files of a folder that hold its arrays, as mapped memory."""

import os
import re
import weakref
from collections.abc import Collection
from multiprocessing import reduction
from pathlib import Path
from typing import Any

import numpy as np

from alfbuf.errors import FormatError, NoSpaceError, StateError
from alfbuf.formats import disk
from alfbuf.formats.disk import BLOCK, FILLING, LOG
from alfbuf.system import files
from alfbuf.system.memory import Array, PrivateMemory, SharedMemory, sendable


class FileBlock(SharedMemory):
    """A file of a folder, mapped."""

    share_to_grow_by = 1 / 16

    def require_room(self, size: int) -> None:
        free = files.free_bytes(self.descriptor)
        if free is not None and size > free:
            raise NoSpaceError(f"{size:,} bytes are needed on the disk, and {free:,} are available")


class MainBlock(FileBlock):
    """Block 0, which every user of the folder marks as used.

    Attributes:
        log: the descriptor of the folder's log of edits.
    """

    log: int
    _folder: Path

    def in_folder(self, folder: Path, log: int) -> "MainBlock":
        self._folder = folder.resolve()
        self.log = log
        os.set_inheritable(log, False)
        weakref.finalize(self, os.close, log).atexit = False
        return self

    def folder(self) -> Path:
        """Where the block is now. A folder that was being filled has moved up."""
        folder = self._folder.parent if self._folder.name == FILLING else self._folder
        for each in (folder, self._folder):
            file = each / BLOCK
            if file.exists() and os.path.samestat(file.stat(), os.fstat(self.descriptor)):
                return each
        raise StateError(f"{folder} was moved or deleted: open the buffer again where it is now")

    def reduced(self) -> tuple[Any, ...]:
        return _receive, (sendable(self.descriptor), self._folder, sendable(self.log))


class PrivateBlock(PrivateMemory):
    """The first `size` bytes of a folder's file, mapped so that no write reaches it.

    Attributes:
        status: of the file, when it was mapped.
    """

    def __init__(self, folder: Path, number: int, size: int) -> None:
        descriptor = files.open_file(file_of(folder, number), os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor).atexit = False
        if number:  # so that nobody shortens it. A mark on block 0 would pass for a writer's.
            files.mark_read(descriptor)
        self.status = os.fstat(descriptor)
        try:
            self.array = files.map_private(descriptor, size)[:size]
        except OSError as error:
            raise NoSpaceError(f"cannot map {size:,} bytes of {folder}: {error}") from None


def _receive(descriptor: Any, folder: Path, log: Any) -> MainBlock:
    return MainBlock.over(descriptor.detach()).in_folder(folder, log.detach())


reduction.register(MainBlock, MainBlock.reduced)


def file_of(folder: Path, number: int) -> Path:
    return folder / (f"alfbuf.{number}.bin" if number else BLOCK)


def numbered_files(folder: Path) -> dict[int, Path]:
    """Those of all blocks but 0, whether or not the manifest names them."""
    matches = (re.fullmatch(disk.NUMBERED_BLOCK, file.name) for file in folder.iterdir())
    return {int(match[1]): folder / match[0] for match in matches if match}


def remove_others(folder: Path, numbers: Collection[int]) -> None:
    """For the only user: removes the blocks that were replaced, or that a killed change left."""
    for number, file in numbered_files(folder).items():
        if number not in numbers:
            files.remove(file)


def size_of(folder: Path, number: int) -> int:
    file = file_of(folder, number)
    if not file.is_file():
        raise FormatError(f"{folder} is damaged: its {file.name}, which holds the rows, is missing")
    return file.stat().st_size


def viewed(folder: Path, number: int) -> Array:
    """A block's bytes as every process sees them, to read only."""
    size_of(folder, number)  # which says if it is missing
    return np.asarray(np.memmap(file_of(folder, number), mode="r"))


def mapped(folder: Path, number: int) -> FileBlock:
    descriptor = files.open_file(file_of(folder, number), os.O_RDWR)
    if number:
        return FileBlock.over(descriptor)
    block = MainBlock.over(descriptor)
    if not (folder / LOG).exists():
        (folder / LOG).touch()
        files.sync_folder(folder)
    return block.in_folder(folder, files.open_file(folder / LOG, os.O_RDWR))


def created(folder: Path, number: int, size: int) -> FileBlock:
    """A block of zeros, which others may use as they may use block 0."""
    file = file_of(folder, number)
    files.remove(file)
    disk.reserve_file(file, size)
    file.chmod((folder / BLOCK).stat().st_mode)
    return mapped(folder, number)
