"""A ring whose block is a file in a folder, mapped by every process that opens it."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from alfbuf.buffers.checkpoint import check_cursors, check_version
from alfbuf.buffers.layout import FORMAT_VERSION, Layout
from alfbuf.buffers.ring import Ring
from alfbuf.buffers.storage import GENERATION, require_host
from alfbuf.errors import FormatError, NoSpaceError
from alfbuf.ipc.memory import SharedMemory, require_sharing
from alfbuf.specs import dtype_name

MANIFEST, BLOCK, _DRAFT = "alfbuf.json", "alfbuf.bin", "alfbuf.json.partial"


class MappedFile(SharedMemory):
    """Shared memory that a file backs."""

    def flush(self) -> None:
        os.fsync(self._descriptor)  # on Linux this also writes what went through the mapping


def read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    try:
        manifest = json.loads(file.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise FormatError(f"{folder} is not a buffer's folder: it has no {MANIFEST}") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is damaged: {error}") from None
    check_version(manifest.get("version") if isinstance(manifest, dict) else None, str(file))
    for key in ("buffer", "arrays"):
        if not isinstance(manifest.get(key), dict):
            raise FormatError(f"{file} is damaged: it has no {key!r}")
    return dict(manifest)


def open_ring(
    folder: Path, layout: Layout, device: torch.device, description: dict[str, Any], seed: int
) -> Ring:
    """Opens the ring in `folder`, or makes one there. Other processes may be doing the same."""
    require_sharing()
    require_host(device)
    import fcntl  # not on every platform

    arrays = {
        key: {"offset": offset, "dtype": dtype_name(spec.dtype), "shape": list(spec.shape)}
        for key, (offset, spec, _) in layout.places.items()
    }
    manifest = {"version": FORMAT_VERSION, "buffer": description, "arrays": arrays}
    folder.mkdir(parents=True, exist_ok=True)
    with opened(folder, os.O_RDONLY) as directory:
        fcntl.flock(directory, fcntl.LOCK_EX)  # one opener at a time
        try:
            if not (folder / MANIFEST).exists():
                _create(folder, layout, manifest, seed)
                os.fsync(directory)
            _check_same(folder, manifest, layout.total_bytes)
            # Every user holds a shared lock on the block, for as long as it has it mapped.
            block = os.open(folder / BLOCK, os.O_RDWR)
            ring = Ring(layout, device, MappedFile._adopt(block))
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(block, fcntl.LOCK_EX | fcntl.LOCK_NB)
                try:
                    _reopen(ring)
                finally:  # after an error, its traceback may keep the block open for long
                    fcntl.flock(block, fcntl.LOCK_UN)
            fcntl.flock(block, fcntl.LOCK_SH)
        finally:
            fcntl.flock(directory, fcntl.LOCK_UN)  # closing would not do if a thread has forked
    return ring


def remove(folder: Path) -> None:
    """Deletes a buffer's files, and no others."""
    for name in (BLOCK, MANIFEST, _DRAFT):
        (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _create(folder: Path, layout: Layout, manifest: dict[str, Any], seed: int) -> None:
    """The manifest gets its name last, so a killed creation is known by the draft."""
    block, draft = folder / BLOCK, folder / _DRAFT
    if block.exists() and not draft.exists():
        raise FormatError(f"{folder} has {BLOCK}, but its {MANIFEST} is missing")
    block.unlink(missing_ok=True)
    size, free = layout.total_bytes, shutil.disk_usage(folder).free
    if size > free:
        raise NoSpaceError(f"{size:,} bytes are needed in {folder}, and {free:,} are available")
    with draft.open("w", encoding="utf-8") as file:
        json.dump(manifest, file)
        file.flush()
        os.fsync(file.fileno())
    with opened(block, os.O_RDWR | os.O_CREAT) as descriptor:
        try:
            os.posix_fallocate(descriptor, 0, size)  # or a later write could get SIGBUS
        except OSError as error:
            remove(folder)
            raise NoSpaceError(f"cannot reserve {size:,} bytes in {folder}: {error}") from None
        Ring(layout, torch.device("cpu"), MappedFile._adopt(os.dup(descriptor))).initialize(seed)
        os.fsync(descriptor)
    draft.rename(folder / MANIFEST)


def _check_same(folder: Path, wanted: dict[str, Any], size: int) -> None:
    found = read_manifest(folder)
    pairs = [
        (key, found["buffer"].get(key), wanted["buffer"].get(key))
        for key in ("class", "num_environments", "max_length", "episodes")
    ]
    keys = sorted(found["arrays"].keys() | wanted["arrays"].keys())
    # A missing array shifts the others, so it is the one to name.
    keys.sort(key=lambda key: key in found["arrays"] and key in wanted["arrays"])
    pairs += [(key, found["arrays"].get(key), wanted["arrays"].get(key)) for key in keys]
    for key, there, here in pairs:
        if there != here:
            raise FormatError(
                f"{folder} holds a different buffer: {key!r} is {there} there, and {here} here"
            )
    actual = (folder / BLOCK).stat().st_size if (folder / BLOCK).exists() else 0
    if actual != size:
        raise FormatError(f"{folder / BLOCK} is damaged: it has {actual:,} of {size:,} bytes")


def _reopen(ring: Ring) -> None:
    """For the only user of a folder: nothing that earlier processes left in it is still live."""
    ring.monitor.reset()
    with ring.monitor:
        check_cursors(ring.cursors, ring.max_length)
        ring.state["signals"][:GENERATION] = 0
        # Not the next number: a power cut may have kept caches that already carry that one.
        ring.signals[GENERATION] = int.from_bytes(os.urandom(7))
        ring.restart_episodes()
