"""Listing a buffer's episodes, and reading their rows as they are stored.

The caller must hold the buffer's lock throughout, unless nobody can write to the buffer.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from alfbuf.byte_specs import TextSpec
from alfbuf.engine.interface import Engine
from alfbuf.engine.reading import read_as_written, read_rows
from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes, needs_episodes_error
from alfbuf.replay.listing import EpisodeList, StoredEpisodes, episode_ranges, stored_episodes
from alfbuf.replay.reader import Reader
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.index import Runs
from alfbuf.store.objects import as_texts
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array
from alfbuf.typing import Integers

# A caller's ``episodes=``: a list of them, or the env id and the position of one row of each.
EpisodeChoice: TypeAlias = EpisodeList | tuple[Integers, Integers]

# An export reads this many times as much at once as the store's own work on all rows does.
_CHUNK_FACTOR = 8


class Rows(NamedTuple):
    """Some rows of one env of a buffer, at rising `positions`. Nothing is read until you ask."""

    engine: Engine
    env: int
    positions: Array

    @property
    def length(self) -> int:
        return len(self.positions)

    def select(self, which: slice | Array) -> "Rows":
        """Returns the rows with these indices among its own."""
        return Rows(self.engine, self.env, self.positions[which])

    def evenly_spaced(self, count: int) -> "Rows":
        """Returns at most `count` of the rows, from the first to the last."""
        indices = np.linspace(0, self.length - 1, count).round().astype(np.int64)
        return self.select(np.unique(indices))

    def in_chunks(self, row_bytes: int) -> Iterator["Rows"]:
        """Splits consecutive rows of this size into chunks of some tens of megabytes."""
        run = Runs(self.positions[:1], self.positions[-1:] + 1)
        for _, positions in run.in_chunks(row_bytes // _CHUNK_FACTOR):
            yield Rows(self.engine, self.env, positions)

    def read_leaf(self, path: str) -> Array:
        """Returns a leaf's values, ``[rows, *shape]``. Text is `str`, and bfloat16 is float32."""
        record = self.engine.store.record
        env = np.array(self.env, np.int64)
        (values,) = read_rows(self.engine, [record.indices[path]], env, self.positions)
        if isinstance(record.spec_at(path), TextSpec):
            return np.array(as_texts(as_array(values)), object)
        return as_array(values.float() if values.dtype is torch.bfloat16 else values)

    def read_field(self, path: str) -> Nest:
        """Returns the nest of a field's leaves, each as `read_leaf` gives it."""
        field = self.engine.store.record.part(path)
        return field.pack([self.read_leaf(leaf) for leaf in field.paths])

    def read_encoded(self, path: str) -> Array:
        """Returns the stored bytes of a leaf of images or of video, as objects ``[rows]``."""
        record = self.engine.store.record
        env = np.array(self.env, np.int64)
        spec = record.spec_at(path)
        return read_as_written(self.engine, record.indices[path], env, self.positions, spec)


class StoredEpisode(NamedTuple):
    """The stored rows of one episode: the positions from `first` up to, but without, `stop`."""

    env: int
    first: int
    stop: int
    has_final_row: bool

    def rows(self, engine: Engine) -> Rows:
        """Returns all of its rows, with any final row."""
        return Rows(engine, self.env, np.arange(self.first, self.stop, dtype=np.int64))

    def steps(self, engine: Engine) -> Rows:
        """Returns its rows without any final row."""
        rows = self.rows(engine)
        return rows.select(slice(-1)) if self.has_final_row else rows


def layout_to_export(buffer: object, export: str) -> Episodes:
    """Returns the `episodes` of `buffer`, or raises unless it is a `ReplayBuffer` that has them.

    `export` names what is being written, for the error's message.
    """
    if isinstance(buffer, Reader):
        raise InvalidValueError(
            f"{export} needs a ReplayBuffer, got a Reader: pass reader.buffer, and choose the "
            "episodes to write with episodes="
        )
    if not isinstance(buffer, ReplayBuffer):
        raise InvalidValueError(
            f"{export} needs a ReplayBuffer that was made with episodes=, "
            f"got {type(buffer).__name__}"
        )
    if buffer.episodes is None:
        raise needs_episodes_error(export)
    return buffer.episodes


def list_stored_episodes(engine: Engine, chosen: EpisodeChoice | None) -> list[StoredEpisode]:
    """Returns the chosen episodes, or by default all, env by env. Dropped ones are left out."""
    store = engine.store
    if chosen is None:
        found = stored_episodes(store, np.arange(store.envs, dtype=np.int64))
    else:
        env_ids, firsts, _ = episode_ranges(store, chosen)
        found = StoredEpisodes.holding(store, env_ids, firsts)
        found = found.subset(~found.bounds.is_dropped)
    columns = [found.env_ids, found.firsts, found.bounds.stop, found.bounds.has_final_row]
    lists = [column.tolist() for column in columns]
    return [StoredEpisode(*values) for values in zip(*lists, strict=True)]
