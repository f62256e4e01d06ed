"""Maps the blocks that a folder's manifest names, and makes a store over them."""

import contextlib
import os
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from alfbuf.errors import FormatError
from alfbuf.formats import blocks, disk, migrations
from alfbuf.formats.description import Manifest
from alfbuf.formats.manifest import folder_entries, stored_places, stored_salts
from alfbuf.store.index import DROPPED
from alfbuf.store.layout import Allocation, block_sizes
from alfbuf.store.runtime import runtime_bytes
from alfbuf.store.schema import CAPACITY_KEY, SEGMENT_BYTES, Kind, Schema
from alfbuf.store.store import MAY_WRAP, ROOM, ROWS, Store
from alfbuf.system import files
from alfbuf.system.memory import Array, Memory, PrivateMemory

# A power cut can undo the last growth of a file, which is then shorter than the folder's capacity
# says. If the capacity needs more than this multiple of the file plus these bytes, that is damage.
_MAX_LOST_GROWTH_FACTOR = 16
_MAX_LOST_GROWTH_BYTES = 2**24

_MAX_LENGTH = 2**30  # The most rows that any ring can have.


def _map_for_writing(folder: Path, number: int, size: int) -> Memory:
    """Maps a block, after lengthening its file if that has fewer than `size` bytes."""
    actual_size = blocks.size_of(folder, number)
    if actual_size < size:
        disk.reserve_file(blocks.file_of(folder, number), size, start=actual_size)
    return blocks.map_shared(folder, number)


def map_store(
    folder: Path,
    manifest: Manifest,
    schema: Schema,
    may_lack: Collection[str] = (),
    may_be_truncated: bool = False,
    map_block: Callable[[Path, int, int], Memory] = _map_for_writing,
) -> Store:
    """Returns a store over the folder's arrays. It takes the arguments of `map_allocation`.

    The store's lock and caches are in this process's private memory, and not in the folder's
    runtime file. So it cannot be used together with other writers.
    """
    schema, allocation = map_allocation(
        folder, manifest, schema, may_lack, may_be_truncated, map_block
    )
    allocation.runtime = PrivateMemory(runtime_bytes(schema))
    return Store(schema, torch.device("cpu"), allocation)


def map_allocation(
    folder: Path,
    manifest: Manifest,
    schema: Schema,
    may_lack: Collection[str] = (),
    may_be_truncated: bool = False,
    map_block: Callable[[Path, int, int], Memory] = _map_for_writing,
) -> tuple[Schema, Allocation]:
    """Maps the blocks that hold the arrays of `schema`.

    Args:
        may_lack: the keys of the arrays that the folder need not have.
        may_be_truncated: whether a power cut may have left the files of growing arrays too short.
        map_block: is given the folder, a block's number and a size, and maps at least that size.

    Returns:
        The schema with the sizes that the folder has now, and the folder's memory. The `runtime` of
        that memory is a placeholder, which the caller must replace.

    Raises:
        FormatError: if the manifest does not fit the schema, or a block is missing or too short.
    """
    schema = migrations.folder_schema(manifest, schema)
    places = stored_places(folder, manifest, schema, may_lack)
    entries = {key: entry for key, entry in folder_entries(schema).items() if key in places}

    # The arrays of fixed size come first, because one of them holds the sizes of the others.
    fixed = {key: entry for key, entry in entries.items() if not schema.can_grow(entry)}
    sizes = {0: 1}  # Block 0 is mapped even if it holds no array, as after a repair.
    sizes |= block_sizes(schema, fixed, places, unit=1)
    mapped: dict[int, Memory] = {}
    for number, size in sizes.items():
        _require_size(folder, number, size)
        mapped[number] = map_block(folder, number, size)
    allocation = Allocation(mapped, places, mapped[0], salts=stored_salts(manifest, schema))

    if CAPACITY_KEY in places:
        capacity = allocation.array(schema, CAPACITY_KEY, entries[CAPACITY_KEY])
        schema = with_capacity(schema, capacity)
    growing = {key: entry for key, entry in entries.items() if key not in fixed}
    for number, size in block_sizes(schema, growing, places).items():
        plausible = (
            _MAX_LOST_GROWTH_FACTOR * blocks.size_of(folder, number) + _MAX_LOST_GROWTH_BYTES
        )
        if not (may_be_truncated and size <= plausible):
            _require_size(folder, number, size)
        mapped[number] = map_block(folder, number, size)
    return schema, allocation


def with_capacity(schema: Schema, capacity: Array) -> Schema:
    """Checks the sizes in a folder's array `CAPACITY_KEY`, and returns `schema` with them."""
    rows = int(capacity[ROWS])
    room = int(capacity[ROOM])
    sized = schema.sized(rows, room)  # This ignores a size that cannot grow.
    is_length_valid = rows == sized.max_length and 0 < rows <= _MAX_LENGTH
    is_room_valid = room == sized.room
    if schema.room_grows:
        is_room_valid = is_room_valid and room > 0 and room % SEGMENT_BYTES == 0
    if not (is_length_valid and is_room_valid):
        raise FormatError(f"the folder is damaged: it claims {rows} rows and {room} bytes an env")
    return sized


def reserve_arrays(folder: Path, store: Store) -> None:
    """Allocates disk space for every array, since a copy of a folder may be sparse.

    It leaves the holes that `compact` made in place of dropped rows. The caller must be the
    folder's only user.
    """
    schema = store.schema
    skipped_rows = _rows_that_may_be_holes(store)
    for key, entry in folder_entries(schema).items():
        place = store.allocation.places.get(key)
        if place is None:
            continue
        start = place.offset
        if entry.kind is Kind.BY_POSITION and key in schema.data_keys:
            start += skipped_rows * schema.envs * entry.row_bytes
        stop = place.offset + schema.nbytes(entry)
        disk.reserve_file(blocks.file_of(folder, place.block), stop, start)


def _rows_that_may_be_holes(store: Store) -> int:
    """Returns how many slots at the start of each data ring need no disk space reserved.

    Only a growing buffer with dropped episodes has any. They are the slots that every env has
    filled already, and that no new row will reuse.
    """
    schema = store.schema
    has_drops = bool(schema.endings) and store.index.starts.max() >= DROPPED
    if not (schema.grows and has_drops) or store.capacity[MAY_WRAP]:
        return 0
    return min(max(int(store.next.min()), 0), store.max_length)


def trim_files(folder: Path, store: Store) -> None:
    """Removes the files, and the ends of files, that hold no array.

    The caller must be the folder's only user.
    """
    blocks.remove_all_but(folder, store.allocation.blocks.keys())
    for name in (disk.RUNTIME_DRAFT, disk.MANIFEST_DRAFT):
        files.remove(folder / name)
    growing = {key: entry for key, entry in store.entries.items() if store.schema.can_grow(entry)}
    for number, size in block_sizes(store.schema, growing, store.allocation.places).items():
        block = store.allocation.blocks[number]
        assert isinstance(block, blocks.FileBlock)
        # A read-only buffer may hold a lock on the file. It would crash if its pages went away.
        if blocks.size_of(folder, number) > size and files.is_unused(block.descriptor):
            block.array = block.array[:size]
            with contextlib.suppress(OSError):  # Windows cannot shorten a file that is mapped.
                os.ftruncate(block.descriptor, size)


def _require_size(folder: Path, number: int, size: int) -> None:
    actual_size = blocks.size_of(folder, number)
    if actual_size < size:
        file = blocks.file_of(folder, number)
        raise FormatError(f"{file} is damaged: it has {actual_size:,} of {size:,} bytes")
