"""From a folder's manifest to a store over its files."""

import contextlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from alfbuf.errors import FormatError
from alfbuf.formats import blocks, disk, migrations
from alfbuf.formats.manifest import entries_of, stored_places, stored_salts
from alfbuf.store.index import DROPPED
from alfbuf.store.layout import Allocation, block_sizes
from alfbuf.store.runtime import runtime_bytes
from alfbuf.store.schema import CAPACITY_KEY, PIECE, Kind, Schema
from alfbuf.store.store import MAY_WRAP, ROOM, ROWS, Store
from alfbuf.system import files
from alfbuf.system.memory import Memory, PrivateMemory

# A power cut can undo the last growth of a file. A capacity that is further from it is damage.
_MOST_GROWTH = 16
_MOST_GROWTH_BYTES = 2**24


def _writable_block(folder: Path, number: int, size: int) -> Memory:
    if (actual := blocks.size_of(folder, number)) < size:
        disk.reserve_file(blocks.file_of(folder, number), size, actual)
    return blocks.mapped(folder, number)


def map_store(
    folder: Path,
    manifest: dict[str, Any],
    schema: Schema,
    may_lack: Collection[str] = (),
    may_be_cut: bool = False,
    map_block: Callable[[Path, int, int], Memory] = _writable_block,
) -> Store:
    """A store of the arrays that the folder has, whose lock and caches are this process's own.

    Args:
        may_be_cut: whether a power cut may have come since it was last used.
        map_block: as for `map_allocation`.
    """
    schema, allocation = map_allocation(folder, manifest, schema, may_lack, may_be_cut, map_block)
    allocation.runtime = PrivateMemory(runtime_bytes(schema))
    return Store(schema, torch.device("cpu"), allocation)


def map_allocation(
    folder: Path,
    manifest: dict[str, Any],
    schema: Schema,
    may_lack: Collection[str] = (),
    may_be_cut: bool = False,
    map_block: Callable[[Path, int, int], Memory] = _writable_block,
) -> tuple[Schema, Allocation]:
    """The schema with the sizes that the folder has now, and its memory but for the live file.

    Args:
        map_block: given the folder, a block's number and a size, maps at least so many bytes.
    """
    schema = migrations.folder_schema(manifest, schema)
    places = stored_places(folder, manifest, schema, may_lack)
    entries = {key: entry for key, entry in entries_of(schema).items() if key in places}
    fixed = {key: entry for key, entry in entries.items() if not schema.can_grow(entry)}
    mapped: dict[int, Memory] = {}
    for number, size in ({0: 1} | block_sizes(schema, fixed, places, unit=1)).items():
        _require_size(folder, number, size)
        mapped[number] = map_block(folder, number, size)
    allocation = Allocation(mapped, places, mapped[0], salts=stored_salts(manifest, schema))
    if CAPACITY_KEY in places:
        schema = sized_by(schema, allocation.array(schema, CAPACITY_KEY, entries[CAPACITY_KEY]))
    growing = {key: entry for key, entry in entries.items() if key not in fixed}
    for number, size in block_sizes(schema, growing, places).items():
        actual = blocks.size_of(folder, number)
        if not (may_be_cut and size <= _MOST_GROWTH * actual + _MOST_GROWTH_BYTES):
            _require_size(folder, number, size)
        mapped[number] = map_block(folder, number, size)
    return schema, allocation


def sized_by(schema: Schema, capacity: Any) -> Schema:
    """`schema`, with the sizes that a folder's array "capacity" gives."""
    rows = int(capacity[ROWS])
    room = int(capacity[ROOM])
    sized = schema.sized(rows, room)
    has_pieces = not schema.room_grows or (room > 0 and not room % PIECE)
    if (rows, room) != (sized.max_length, sized.room) or not (0 < rows <= 2**30 and has_pieces):
        raise FormatError(f"the folder is damaged: it claims {rows} rows and {room} bytes an env")
    return sized


def reserve_arrays(folder: Path, store: Store) -> None:
    """For the only user: fills the holes of a sparse copy, but not those that `compact` made."""
    schema = store.schema
    has_drops = bool(schema.endings) and store.index.starts.max() >= DROPPED
    may_have_holes = schema.grows and has_drops and not store.capacity[MAY_WRAP]
    filled = min(max(int(store.next.min()), 0), store.max_length) if may_have_holes else 0
    for key, entry in entries_of(schema).items():
        if (place := store.allocation.places.get(key)) is None:
            continue
        is_data = entry.kind is Kind.BY_POSITION and key in schema.data_keys
        start = place.offset + is_data * filled * schema.envs * entry.row_bytes
        stop = place.offset + schema.nbytes(entry)
        disk.reserve_file(blocks.file_of(folder, place.block), stop, start)


def trim_files(folder: Path, store: Store) -> None:
    """For the only user: removes the files, and the ends of files, that hold no array."""
    blocks.remove_others(folder, store.allocation.blocks.keys())
    for name in (disk.RUNTIME_DRAFT, disk.MANIFEST_DRAFT):
        files.remove(folder / name)
    growing = {key: entry for key, entry in store.entries.items() if store.schema.can_grow(entry)}
    for number, size in block_sizes(store.schema, growing, store.allocation.places).items():
        block: Any = store.allocation.blocks[number]
        # Whoever has marked it only reads, and would crash if pages went from under it.
        if blocks.size_of(folder, number) > size and files.is_unused(block.descriptor):
            block.array = block.array[:size]
            with contextlib.suppress(OSError):  # Windows shortens no file that is mapped
                os.ftruncate(block.descriptor, size)


def _require_size(folder: Path, number: int, size: int) -> None:
    if (actual := blocks.size_of(folder, number)) < size:
        file = blocks.file_of(folder, number)
        raise FormatError(f"{file} is damaged: it has {actual:,} of {size:,} bytes")
