"""A stored buffer, read where it lies: with no lock, no change, and no copy of the whole."""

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
from alfbuf.formats import blocks, folder
from alfbuf.formats.description import bare_schema
from alfbuf.formats.mapped_file import MappedFile
from alfbuf.formats.mapping import sized_by
from alfbuf.formats.state_dict import check_cursors
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.listing import Stored, stored_episodes
from alfbuf.replay.part import rebuild
from alfbuf.store import layout
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.index import CURSORS, NEXT, OLDEST, EpisodeIndex, Runs
from alfbuf.store.layout import Place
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
from alfbuf.system.memory import Array


class Saved(abc.ABC):
    """It has as much of a `Store` as listing episodes needs.

    Attributes:
        description: of the buffer, as a file holds it.
        nbytes: that it takes where it lies.
    """

    nbytes: int
    cursors: Array

    def __init__(self, description: dict[str, Any], schema: Schema | None = None) -> None:
        self.description = description
        self.schema = schema or bare_schema(description)
        self.episodes: Episodes | None = rebuild(description.get("episodes"))
        self._entries = self.schema.entries.copy()
        for name, entry in self.episodes.entries().items() if self.episodes else ():
            self._entries[STATE + name] = entry

    @abc.abstractmethod
    def array(self, key: str) -> Any:
        """A ring among them need only have a `shape`, and take ``[env_ids, slots]``."""

    @property
    def oldest(self) -> Array:
        return self.cursors[OLDEST]  # type: ignore[no-any-return]

    def sizes(self, env_ids: Any = slice(None)) -> Array:
        return (self.cursors[NEXT] - self.oldest)[env_ids]  # type: ignore[no-any-return]

    @property
    def index(self) -> EpisodeIndex:
        assert self.episodes
        rings = (self.array(f"{STATE}episode_{name}") for name in ("tags", "starts"))
        return EpisodeIndex(self.cursors, next(rings), next(rings), self.episodes.has_final_rows)

    @cached_property
    def listed(self) -> Stored:
        """Its episodes. Those that a live writer or damage has garbled are left out."""
        found = stored_episodes(self, np.arange(self.schema.envs, dtype=np.int64))  # type: ignore[arg-type]
        follows = np.append(True, found.firsts[1:] >= found.extent.stop[:-1])[: len(found.firsts)]
        follows |= np.diff(found.env_ids, prepend=-1) != 0
        return found.only(follows & (found.extent.stop <= self.cursors[NEXT, found.env_ids]))

    def dropped_steps(self) -> int:
        rows = Runs(self.oldest, self.cursors[NEXT]).in_chunks(0)
        return sum(int(self.index.extent(*each).is_dropped.sum()) for each in rows)

    def read(self, leaf: int, env_ids: Array, positions: Array) -> Array:
        """``[N, *shape]``; for text and ragged fields, `bytes` objects."""
        spec = self.schema.record.specs[leaf]
        rows: Array = self.array(self.schema.data_keys[leaf])[
            env_ids, positions % self.schema.max_length
        ]
        if not isinstance(spec, ByteSpec):
            return rows
        key = reference_key(leaf)
        field = ByteField(spec, self.array(key) if key in self._entries else None)
        return field.decode(self._bytes(env_ids, rows), rows)

    def _bytes(self, env_ids: Array, handles: Array) -> list[bytes]:
        keys = [BYTES_KEY, *self.schema.data_keys]
        arrays = {key: self.array(key) for key in keys} | {CURSORS_KEY: self.cursors}
        return ByteRing(self.schema, arrays).get(env_ids, handles)


class SavedFolder(Saved):
    def __init__(self, source: Path) -> None:
        manifest = folder.read_manifest(source)
        super().__init__(manifest["buffer"])
        self._source = source
        self._listing = manifest["arrays"]
        numbers = {listing.get("block", 0) for listing in self._listing.values()}
        self.nbytes = sum(blocks.size_of(source, number) for number in numbers)
        self.cursors = self.array(CURSORS_KEY).copy()
        if self.schema.grows or self.schema.room_grows:  # after the cursors, so that it holds them
            self._entries[CAPACITY_KEY] = self.schema.block_entries()[CAPACITY_KEY]
            self.schema = sized_by(self.schema, self.array(CAPACITY_KEY))
        # A live writer may have been between its cursors.
        ends = self.cursors[NEXT]
        length = self.schema.max_length
        self.cursors[OLDEST] = self.oldest.clip(ends - length, ends)
        check_cursors(np.pad(self.cursors[: NEXT + 1], ((0, CURSORS - NEXT - 1), (0, 0))), length)

    def count_of_edits(self) -> int:
        """It goes up whenever stored rows change. A folder of an earlier version has none."""
        self._entries[CHANGES_KEY] = Entry(integers())
        return int(self.array(CHANGES_KEY)) if CHANGES_KEY in self._listing else 0

    def array(self, key: str) -> Any:
        listing = self._listing[key]
        block = blocks.viewed(self._source, listing.get("block", 0))
        place = Place(listing["offset"], listing.get("time_major", False))
        return layout.view(self.schema, block, self._entries[key], place)


class SavedFile(Saved):
    def __init__(self, source: Path) -> None:
        self._file = MappedFile(source)
        self._file.verify()
        archive = self._file.archive
        super().__init__(archive.description)
        archive.check_entries(self._entries)
        self.nbytes = len(self._file.block)
        self.cursors = archive.cursors
        self.schema = self._file.sized(self.schema)

    def array(self, key: str) -> Any:
        return self._file.array(self.schema, key, self._entries[key])


class SavedState(Saved):
    """A state_dict, which says neither what its fields were called nor how they are encoded."""

    def __init__(self, schema: Schema, episodes: Any, state: Mapping[str, torch.Tensor]) -> None:
        super().__init__({"episodes": episodes}, schema)
        self._state = state
        self.cursors = as_array(state[CURSORS_KEY])
        self.nbytes = sum(each.nbytes for each in state.values() if torch.is_tensor(each))
        check_cursors(self.cursors, schema.max_length)

    def array(self, key: str) -> Any:
        entry: Entry = self._entries[key]
        if (self._state[key].shape, self._state[key].dtype) != (
            self.schema.shape(entry),
            entry.spec.dtype,
        ):
            raise FormatError(f"{key!r} does not fit the buffer's other arrays")
        return as_array(self._state[key])


def open_saved(source: Path) -> Saved:
    return SavedFolder(source) if source.is_dir() else SavedFile(source)
