"""One shard: a `ReplayBuffer` for some consecutive envs, in a Ray actor."""

import traceback
from pathlib import Path

import numpy as np

from alfbuf.distributed.attributes import PickledAttributes, apply_attributes
from alfbuf.distributed.buffer_arguments import BufferArguments
from alfbuf.distributed.messages import (
    Chunk,
    PriorityUpdates,
    SampleRequest,
    SampleResponse,
    Samples,
    ShardReply,
)
from alfbuf.engine.interface import CONVERTED, extents_of
from alfbuf.errors import FormatError, StateError
from alfbuf.files.loading import load
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.index import ENDING, PHASE
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

# A shard that restarts has lost rows, and its buffer will use their positions again. So each
# restart raises the positions that the learner sees by this much. A priority update for a row from
# before the restart can then be told apart, and skipped.
_POSITIONS_PER_RESTART = 2**44


class Shard:
    """Holds the rows of some envs, and answers the messages of messages.py.

    Its buffer numbers envs from 0, so the shard translates env ids and positions both ways.

    Args:
        arguments: what to make the buffer from.
        envs: the ids of the shard's envs.
        seed: the seed of a new buffer. A checkpoint brings its own.
        num_restarts: how often this shard has been started before.
        checkpoint: the file to start from, or None to start empty.
    """

    def __init__(
        self,
        arguments: BufferArguments,
        envs: range,
        seed: int,
        num_restarts: int,
        checkpoint: Path | None,
    ) -> None:
        if checkpoint is None:
            self._buffer = arguments.make_buffer(len(envs), seed)
        else:
            self._buffer = _load_buffer(checkpoint, arguments, len(envs))
        self._first_env_id = envs.start
        self._position_offset = num_restarts * _POSITIONS_PER_RESTART
        # No chunk has the number -1, so each env's first chunk closes any episode that was loaded.
        self._expected_sequence_numbers = np.full(len(envs), -1, np.int64)
        self._applied_attributes: PickledAttributes = {}

    def exchange(
        self,
        chunk: Chunk | None = None,
        ended_env_ids: Array | None = None,
        updates: PriorityUpdates | None = None,
        request: SampleRequest | None = None,
    ) -> ShardReply:
        """Writes rows, ends episodes, updates priorities and draws samples, in that order.

        All four are one call, because each call through Ray is slow. With no arguments, it only
        reports the shard's state, and so shows that the shard is alive.
        """
        if chunk is not None:
            self._write(chunk)
        if ended_env_ids is not None:
            self._buffer.end_episodes(ended_env_ids - self._first_env_id)
        if updates is not None:
            self._update_priorities(updates)
        response = None
        if request is not None:
            try:
                response = self._sample(request)
            except Exception:  # A user's transform may raise. That must not fail the writes.
                response = SampleResponse(mass=0, error=traceback.format_exc())
        next_positions = self._buffer.internals.store.next + self._position_offset
        return ShardReply(len(self._buffer), next_positions, response)

    def save(self, file: Path) -> ShardReply:
        if not file.parent.is_dir():
            raise StateError(f"a shard's node cannot see {file.parent}: use a shared folder")
        self._buffer.save(file)
        return self.exchange()

    def _write(self, chunk: Chunk) -> None:
        """Appends the chunk's rows. Where earlier rows were lost, it first cuts the episode."""
        engine = self._buffer.internals.engine
        ids = chunk.env_ids - self._first_env_id
        ids_after_gap = ids[self._expected_sequence_numbers[ids] != chunk.sequence_numbers]
        if ids_after_gap.size:
            self._buffer.end_episodes(ids_after_gap, cut=True)
        self._expected_sequence_numbers[ids] = chunk.sequence_numbers + 1

        # A final row whose episode was lost would pass for the first row of the next episode.
        awaits_final_row = engine.store.cursors[PHASE, ids] == ENDING
        has_stray_final_row = chunk.begins_with_final_row & ~awaits_final_row
        if has_stray_final_row.any():
            chunk = _without_first_rows(chunk, has_stray_final_row)

        leaves = [_as_engine_input(leaf) for leaf in chunk.leaves]
        priorities = None if chunk.priorities is None else _as_engine_input(chunk.priorities)
        extents = extents_of(chunk.lengths)
        status, _ = engine.retry(
            lambda _: engine.append(leaves, ids, CONVERTED, None, priorities, extents), None
        )
        if status:
            raise StateError("a chunk of rows does not fit the shard's buffer")

    def _update_priorities(self, updates: PriorityUpdates) -> None:
        """Applies the updates, except those for rows from before the shard's last restart."""
        current = updates.where(updates.positions >= self._position_offset)
        self._buffer.update_priority(
            current.env_ids - self._first_env_id,
            current.positions - self._position_offset,
            current.priorities,
        )

    def _sample(self, request: SampleRequest) -> SampleResponse:
        self._apply_learners_changes(request)
        sampler = self._buffer.internals.sampler
        maker = sampler.batch_maker(
            request.batch_length, request.boundary, request.burn_in, None, request.fields
        )
        mass = float(sampler.masses(maker)[0])
        if mass == 0 or request.size == 0:
            return SampleResponse(mass)
        leaves, info = sampler.sample(maker, request.size, None)
        samples = Samples(
            probabilities=as_array(info.probabilities),
            env_ids=as_array(info.env_ids + self._first_env_id),
            positions=as_array(info.positions + self._position_offset),
            mask=as_array(info.mask),
            is_first=as_array(info.is_first),
            is_last=as_array(info.is_last),
            leaves=[as_array(leaf) for leaf in leaves],
        )
        return SampleResponse(mass, samples)

    def _apply_learners_changes(self, request: SampleRequest) -> None:
        """Copies the learner's settings and attributes to the shard's selector and transforms."""
        buffer = self._buffer
        apply_attributes(buffer.transforms, request.attributes, self._applied_attributes)
        self._applied_attributes = request.attributes
        parts = (buffer.selector, *buffer.transforms)
        for part, settings in zip(parts, request.settings, strict=True):
            for name, value in settings.items():
                setattr(part, name, value)


def _as_engine_input(array: Array) -> Array:
    """Returns `array`, or a copy of it if it is not contiguous and aligned."""
    return np.require(array, requirements=["C", "A"])


def _without_first_rows(chunk: Chunk, mask: Array) -> Chunk:
    """Returns a copy of `chunk` that lacks the first row of each env where `mask` is true."""

    def shifted(rows: Array) -> Array:
        rows = rows.copy()
        rows[mask, :-1] = rows[mask, 1:]
        return rows

    return chunk._replace(
        lengths=np.where(mask, chunk.lengths - 1, chunk.lengths),
        begins_with_final_row=chunk.begins_with_final_row & ~mask,
        leaves=[shifted(leaf) for leaf in chunk.leaves],
        priorities=None if chunk.priorities is None else shifted(chunk.priorities),
    )


def _load_buffer(file: Path, arguments: BufferArguments, num_envs: int) -> ReplayBuffer:
    """Loads a shard's checkpoint, or raises unless it has this shard's envs and layout."""
    if not file.is_file():
        raise FormatError(f"{file} is missing, or the shard's node cannot see it")
    buffer: ReplayBuffer = load(
        file,
        data_spec=arguments.data_spec,
        max_length=arguments.max_length,
        max_bytes=arguments.total_max_bytes(num_envs),
        selector=arguments.selector,
        transforms=arguments.transforms,
    )
    saved = (buffer.num_environments, buffer.episodes)
    wanted = (num_envs, arguments.episodes)
    if saved != wanted:
        raise FormatError(f"{file} has the envs and episodes {saved}, and the shard {wanted}")
    return buffer
