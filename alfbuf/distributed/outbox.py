"""Gathering a writer's steps into chunks for the shards."""

import secrets

import numpy as np

from alfbuf.distributed.buffer_arguments import BufferArguments
from alfbuf.distributed.messages import Chunk
from alfbuf.engine.reading import read_as_written
from alfbuf.specs import bytes_of
from alfbuf.store.record import Record
from alfbuf.system.memory import Array

# The room that an outbox has for all its envs, unless their steps need more. It can be generous,
# since memory is used only as far as the steps between two sends fill it.
_DEFAULT_BYTES = 2**30
# The room for byte fields that each env has in any case.
_MIN_SPARE_BYTES = 2**16


class Outbox:
    """Holds a writer's steps until they are sent to their shards.

    The steps lie in a short `ReplayBuffer`, so they are checked and converted just as in a local
    buffer.

    Args:
        arguments: the shards' arguments.
        envs: the ids of the writer's envs.
        max_steps: the most steps that an env may get between one `take` and the next.

    Attributes:
        buffer: the buffer to add the steps to. It numbers the writer's envs from 0.
    """

    def __init__(self, arguments: BufferArguments, envs: range, max_steps: int) -> None:
        max_rows = 2 * max_steps  # Each step may bring a final row.
        max_bytes_per_env = _max_bytes_per_env(arguments, len(envs), max_rows)
        arguments = arguments._replace(max_length=max_rows, max_bytes_per_env=max_bytes_per_env)
        self.buffer = arguments.make_buffer(len(envs), seed=0)
        self._first_env_id = envs.start
        self._store = self.buffer.internals.store
        # For each env, the position of the first row that has not been taken yet.
        self._first_untaken = np.zeros(len(envs), np.int64)
        # They start at random, so that a shard sees a gap when a new writer takes over an env.
        self._sequence_numbers = np.full(len(envs), secrets.randbits(62))

    @property
    def rows_added(self) -> int:
        """The number of rows written so far, including final rows and those already taken."""
        return int(self._store.next.sum())

    @property
    def largest_priority(self) -> float:
        """The priority that a step gets if the writer gives none."""
        return float(self._store.state.get("largest_priority", 1))

    def raise_largest_priority(self, priority: float) -> None:
        """Makes `largest_priority` at least `priority`, if the selector has priorities."""
        if priority > self.largest_priority and self.buffer.selector.takes_priorities:
            self._store.state["largest_priority"][...] = priority

    def has_rows(self, envs: range) -> bool:
        """Whether `take` would return a chunk."""
        return self._buffer_ids_with_rows(envs).size > 0

    def take(self, envs: range) -> Chunk | None:
        """Removes the waiting rows of `envs`, and returns them. Returns None if there are none."""
        ids = self._buffer_ids_with_rows(envs)
        if not ids.size:
            return None
        store = self._store
        starts = store.oldest[ids]
        # Rows may have been evicted for lack of bytes. Skipping a number tells the shard so.
        self._sequence_numbers[ids[starts > self._first_untaken[ids]]] += 1
        lengths = store.next[ids] - starts
        positions = starts[:, None] + np.arange(lengths.max(), dtype=np.int64)
        leaves = [
            read_as_written(self.buffer.internals.engine, leaf, ids, positions, spec)
            for leaf, spec in enumerate(store.record.specs)
        ]
        priorities = None
        if "priorities" in store.state:
            priorities = store.state["priorities"][ids[:, None], positions % store.max_length]
        chunk = Chunk(
            env_ids=ids + self._first_env_id,
            sequence_numbers=self._sequence_numbers[ids],
            lengths=lengths,
            begins_with_final_row=self._is_final_row(ids, starts),
            leaves=leaves,
            priorities=priorities,
        )
        self._first_untaken[ids] = store.next[ids]
        self.buffer.clear(ids)
        self._sequence_numbers[ids] += 1
        return chunk

    def end_episodes(self, buffer_ids: Array) -> None:
        """Ends the open episodes of some envs, whose rows must all have been taken.

        It skips a sequence number, so the shard ends them too, even if it is never told to.
        """
        self.buffer.end_episodes(buffer_ids)
        self._sequence_numbers[buffer_ids] += 1

    def _buffer_ids_with_rows(self, envs: range) -> Array:
        """Returns the ids in `buffer` of those `envs` that have rows waiting."""
        ids = np.arange(envs.start, envs.stop, dtype=np.int64) - self._first_env_id
        with_rows: Array = ids[self._store.next[ids] > self._first_untaken[ids]]
        return with_rows

    def _is_final_row(self, buffer_ids: Array, positions: Array) -> Array:
        if not self.buffer.episodes:
            return np.zeros(len(buffer_ids), bool)
        episode = self._store.index.episode_bounds(buffer_ids, positions)
        end_of_steps = np.where(episode.has_final_row, episode.stop - 1, episode.stop)
        return positions >= end_of_steps


def _max_bytes_per_env(arguments: BufferArguments, num_envs: int, max_rows: int) -> int:
    """Returns the room for each env of an outbox, which is never more than it has in its shard."""
    row_bytes = sum(bytes_of(spec) for spec in Record(arguments.data_spec).specs)
    room: int = max(2 * max_rows * row_bytes + _MIN_SPARE_BYTES, _DEFAULT_BYTES // num_envs)
    if arguments.max_bytes_per_env is None:
        return room
    return min(room, arguments.max_bytes_per_env)
