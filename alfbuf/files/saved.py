"""Looks into a saved file, a folder or a state_dict, without making a buffer of it.

Nothing here takes a lock, changes what is stored, or copies a whole ring. So it can be used on a
folder that is being written to, although the rows that it then reads may be torn.
"""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import ByteSpec
from alfbuf.caching import cached_property
from alfbuf.engine.byte_fields import ByteField
from alfbuf.errors import FormatError
from alfbuf.formats import blocks
from alfbuf.formats.description import bare_schema
from alfbuf.formats.manifest import block_numbers, read_manifest
from alfbuf.formats.mapped_file import MappedFile
from alfbuf.formats.mapping import with_capacity
from alfbuf.formats.state_dict import check_cursors
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.listing import StoredEpisodes, stored_episodes
from alfbuf.replay.part import rebuild
from alfbuf.store import layout
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.index import CURSORS, NEXT, OLDEST, EpisodeIndex, Runs
from alfbuf.store.layout import Place
from alfbuf.store.read_only import STARTS_KEY, TAGS_KEY
from alfbuf.store.schema import (
    BYTES_KEY,
    CAPACITY_KEY,
    CHANGES_KEY,
    CURSORS_KEY,
    STATE,
    Entry,
    Schema,
    integers,
    reference_key,
)
from alfbuf.store.tensors import as_array
from alfbuf.store.unrolled import Unrolled
from alfbuf.system.memory import Array


class SavedBuffer(abc.ABC):
    """A stored buffer whose rows and episodes can be read.

    It has `cursors`, `oldest`, `sizes` and `index` as a `Store` has them, so that `stored_episodes`
    can list its episodes.

    Attributes:
        description: the buffer's description, as a file's header holds it.
        schema: has the arrays of the data, and none of the parts.
        episodes: the buffer's `Episodes` part, or None.
        nbytes: its size on the disk, or in the state_dict.
        cursors: int64 ``[CURSORS, envs]``.
    """

    nbytes: int
    cursors: Array

    def __init__(self, description: dict[str, Any], schema: Schema | None = None) -> None:
        self.description = description
        self.schema = schema or bare_schema(description)
        self.episodes: Episodes | None = rebuild(description.get("episodes"))
        self._entries = self.schema.entries.copy()
        if self.episodes:
            for name, entry in self.episodes.entries().items():
                self._entries[STATE + name] = entry

    @abc.abstractmethod
    def array(self, key: str) -> Any:
        """Returns an array by its key in a state_dict, or raises a `KeyError`.

        A ring may come as an `Unrolled`, which has a `shape` and takes ``[env_ids, slots]``.
        """

    @property
    def oldest(self) -> Array:
        """Each env's oldest stored position."""
        oldest: Array = self.cursors[OLDEST]
        return oldest

    def sizes(self, env_ids: Array | slice = slice(None)) -> Array:
        """Returns how many rows each of these envs stores. The default is all envs."""
        sizes: Array = self.cursors[NEXT] - self.oldest
        return sizes[env_ids]

    @property
    def index(self) -> EpisodeIndex:
        """The index of the episodes. Only a buffer with episodes has one."""
        assert self.episodes
        tags = self.array(TAGS_KEY)
        starts = self.array(STARTS_KEY)
        return EpisodeIndex(self.cursors, tags, starts, self.episodes.has_final_rows)

    @cached_property
    def listed_episodes(self) -> StoredEpisodes:
        """The stored episodes that are not dropped, env by env and oldest first.

        Damage, or a writer at work, can garble the index. So an episode is left out if it overlaps
        the one before it, or reaches past the end of its env.
        """
        all_envs = np.arange(self.schema.envs, dtype=np.int64)
        found = stored_episodes(self, all_envs)  # type: ignore[arg-type]
        overlaps = np.zeros(len(found.firsts), bool)
        is_same_env = found.env_ids[1:] == found.env_ids[:-1]
        overlaps[1:] = is_same_env & (found.firsts[1:] < found.bounds.stop[:-1])
        ends_in_range = found.bounds.stop <= self.cursors[NEXT, found.env_ids]
        return found.subset(ends_in_range & ~overlaps)

    def count_dropped_rows(self) -> int:
        """Returns how many of the stored rows belong to dropped episodes."""
        count = 0
        for env_ids, positions in Runs(self.oldest, self.cursors[NEXT]).in_chunks(0):
            count += int(self.index.episode_bounds(env_ids, positions).is_dropped.sum())
        return count

    def is_observation(self, leaf: int) -> bool:
        """Returns whether a leaf is part of the observation, and so has values in final rows."""
        if not self.episodes:
            return False
        record = self.schema.record
        return record.paths[leaf] in record.paths_in(self.episodes.observation)

    def read(self, leaf: int, env_ids: Array, positions: Array) -> Array:
        """Returns a leaf's values in n rows, decoded, as ``[n, *shape]``.

        A text or ragged field gives an array of n `bytes` objects.
        """
        spec = self.schema.record.specs[leaf]
        column = self.array(self.schema.data_keys[leaf])
        rows: Array = column[env_ids, positions % self.schema.max_length]
        if not isinstance(spec, ByteSpec):
            return rows
        key = reference_key(leaf)
        reference = self.array(key) if key in self._entries else None
        return ByteField(spec, reference).decode(self._bytes_at(env_ids, rows), rows)

    def _bytes_at(self, env_ids: Array, handles: Array) -> list[bytes]:
        keys = [BYTES_KEY, *self.schema.data_keys]
        arrays = {key: self.array(key) for key in keys} | {CURSORS_KEY: self.cursors}
        return ByteRing(self.schema, arrays).get(env_ids, handles)


class SavedFolder(SavedBuffer):
    """A buffer's folder, which may be in use. Its cursors are copied, and its rows are mapped."""

    def __init__(self, source: Path) -> None:
        manifest = read_manifest(source)
        super().__init__(manifest["buffer"])
        self._source = source
        self._listings = manifest["arrays"]
        self.nbytes = sum(blocks.size_of(source, number) for number in block_numbers(manifest))
        self.cursors = self.array(CURSORS_KEY).copy()
        # The capacity is read after the cursors, so that it is large enough for them.
        if self.schema.grows or self.schema.room_grows:
            self._entries[CAPACITY_KEY] = self.schema.block_entries()[CAPACITY_KEY]
            self.schema = with_capacity(self.schema, self.array(CAPACITY_KEY))
        # A writer may have moved some cursors and not yet the others. So the oldest positions are
        # made to fit the next ones, and the cursors of the episodes are not checked.
        ends = self.cursors[NEXT]
        self.cursors[OLDEST] = self.oldest.clip(ends - self.schema.max_length, ends)
        positions_only = np.zeros((CURSORS, self.schema.envs), np.int64)
        positions_only[[OLDEST, NEXT]] = self.cursors[[OLDEST, NEXT]]
        check_cursors(positions_only, self.schema.max_length)

    def change_count(self) -> int:
        """Returns a number that goes up whenever stored rows change. It is 0 before version 3."""
        if CHANGES_KEY not in self._listings:
            return 0
        self._entries[CHANGES_KEY] = Entry(integers())
        return int(self.array(CHANGES_KEY))

    def array(self, key: str) -> Array:
        listing = self._listings[key]
        block = blocks.map_read_only(self._source, listing.get("block", 0))
        place = Place(listing["offset"], listing.get("time_major", False))
        return layout.view(self.schema, block, self._entries[key], place)


class SavedFile(SavedBuffer):
    """A file that `save` wrote. The constructor verifies its checksum."""

    def __init__(self, source: Path) -> None:
        self._file = MappedFile(source)
        self._file.verify()
        reader = self._file.reader
        super().__init__(reader.description)
        reader.check_entries(self._entries)
        self.nbytes = len(self._file.file_bytes)
        self.cursors = reader.contents.cursors
        self.schema = self._file.sized(self.schema)

    def array(self, key: str) -> Array | Unrolled:
        return self._file.array(self.schema, key, self._entries[key])


class SavedState(SavedBuffer):
    """A buffer's state_dict. That has no description, so the caller gives what is needed of one.

    Args:
        episodes: the description of the buffer's `Episodes` part, or None.
    """

    def __init__(self, schema: Schema, episodes: object, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__({"episodes": episodes}, schema)
        self._state = state
        self.cursors = as_array(state[CURSORS_KEY])
        self.nbytes = sum(value.nbytes for value in state.values() if torch.is_tensor(value))
        check_cursors(self.cursors, schema.max_length)

    def array(self, key: str) -> Array:
        entry = self._entries[key]
        tensor = self._state[key]
        if tensor.shape != self.schema.shape(entry) or tensor.dtype != entry.spec.dtype:
            raise FormatError(f"{key!r} does not fit the buffer's other arrays")
        return as_array(tensor)


def open_saved(source: Path) -> SavedBuffer:
    """Opens a buffer's folder, or a file that `save` wrote."""
    return SavedFolder(source) if source.is_dir() else SavedFile(source)
