"""Gathering a writer's steps into chunks for the shards."""

import secrets
from typing import Any, NamedTuple

import numpy as np

from alfbuf.engine.reading import read_as_written
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.record import Record
from alfbuf.system.memory import Array

_MOST_BYTES = 2**30  # Only those that a writer's steps take between two sends are ever touched.


class Chunk(NamedTuple):
    """The next rows of some envs, as a ring stores them.

    Attributes:
        env_ids: ``[n]``, as are the next three.
        serials: one more than in the env's chunk before. Any other value shows a gap.
        lengths: the rows of each env.
        begins_final: whether the first of them is a final row.
        leaves: ``[n, lengths.max(), ...]``, then the priorities if there are any.
    """

    env_ids: Array
    serials: Array
    lengths: Array
    begins_final: Array
    leaves: list[Array]


class Outbox:
    """A short `ReplayBuffer`, so that a write is checked and converted just as in a local one.

    Args:
        arguments: for `ReplayBuffer`, without the number of envs.
        envs: the writer's envs, which `buffer` numbers from 0.
        steps: the most writes from one `take` of an env to the next.
    """

    def __init__(self, arguments: dict[str, Any], envs: range, steps: int) -> None:
        # Each step may bring a final row.
        plain = 2 * sum(s.numel * s.dtype.itemsize for s in Record(arguments["data_spec"]).specs)
        room = min(
            arguments["max_bytes"] or 2**60,
            max(2 * steps * plain + 2**16, _MOST_BYTES // len(envs)),
        )
        arguments = {**arguments, "max_length": 2 * steps, "max_bytes": room * len(envs)}
        self.buffer = ReplayBuffer(**arguments, num_environments=len(envs), seed=0)
        self._first = envs.start
        self._store = self.buffer.internals.store
        self._taken = np.zeros(len(envs), np.int64)
        self._serials = np.full(len(envs), secrets.randbits(62))  # not an earlier writer's

    @property
    def added(self) -> int:
        """The rows written so far."""
        return int(self._store.next.sum())

    @property
    def largest_priority(self) -> float:
        """What a step gets if the writer gives none. Assigning never lowers it."""
        return float(self._store.state.get("largest_priority", 1))

    @largest_priority.setter
    def largest_priority(self, value: float) -> None:
        if value > self.largest_priority and self.buffer.selector.takes_priorities:
            self._store.state["largest_priority"][...] = value

    def has_rows(self, envs: range) -> bool:
        """Whether `take` would give a chunk."""
        ids = np.arange(envs.start, envs.stop, dtype=np.int64) - self._first
        return bool((self._store.next[ids] > self._taken[ids]).any())

    def take(self, envs: range) -> Chunk | None:
        """The rows of `envs` that were not taken yet."""
        store = self._store
        episodes = self.buffer.episodes
        ids = np.arange(envs.start, envs.stop, dtype=np.int64) - self._first
        ids = ids[store.next[ids] > self._taken[ids]]
        if not ids.size:
            return None
        starts = store.oldest[ids]
        self._serials[ids] += starts > self._taken[ids]  # a gap, where rows went for want of bytes
        serials = self._serials[ids]
        lengths = store.next[ids] - starts
        positions = starts[:, None] + np.arange(lengths.max(), dtype=np.int64)
        leaves = [
            read_as_written(self.buffer.internals.engine, leaf, ids, positions, spec)
            for leaf, spec in enumerate(store.record.specs)
        ]
        if "priorities" in store.state:
            leaves.append(store.state["priorities"][ids[:, None], positions % store.max_length])
        begins_final = np.zeros(len(ids), bool)
        if episodes:
            episode = store.index.extent(ids, starts)
            begins_final = starts >= episode.stop - episode.has_final_row
        self._taken[ids] = store.next[ids]
        self.buffer.clear(ids)
        self._serials[ids] += 1
        return Chunk(ids + self._first, serials, lengths, begins_final, leaves)

    def end_episodes(self, ids: Array) -> None:
        """Follows a `take`. Leaves a gap, so the episodes end even if the shard is never told."""
        self.buffer.end_episodes(ids)
        self._serials[ids] += 1
