"""One shard: a `ReplayBuffer` for a run of envs, and the messages that it answers."""

import traceback
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alfbuf.distributed.attributes import Attributes, apply_attributes
from alfbuf.distributed.outbox import Chunk
from alfbuf.engine.interface import CONVERTED, extents_of
from alfbuf.errors import FormatError, StateError
from alfbuf.files.loading import load
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.store.index import ENDING, PHASE
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

# A shard that comes back has lost rows, and will use their positions again. So each life's
# positions start this far above those of the life before, which makes the old handles void.
LIFE_SPAN = 2**44


class Ask(NamedTuple):
    """A request for the shard's mass, and `size` samples, with the window of ``get_batch``.

    Attributes:
        settings: the numbers that can be assigned, for the selector and then each transform.
        attributes: those of the user's own transforms that have changed.
    """

    size: int
    batch_length: int | None
    boundary: str
    burn_in: int
    settings: list[dict[str, Any]]
    fields: tuple[str, ...] | None
    attributes: Attributes


class Answer(NamedTuple):
    """The reply to an `Ask`.

    Attributes:
        mass: the count of valid anchors, or the sum of their weights.
        columns: the samples' probabilities within the shard, env ids, positions, mask, is_first
            and is_last, then their leaves. Empty if none were drawn.
        error: the traceback, if drawing raised.
    """

    mass: float
    columns: list[Array]
    error: str | None = None


class Reply(NamedTuple):
    """The shard's stored rows, each env's next position, and any `Answer`."""

    size: int
    ends: Array
    answer: Answer | None


class Shard:
    """Env ids and positions in its messages are those of the whole buffer.

    Args:
        arguments: for `ReplayBuffer`, without the number of envs, and with one env's bytes.
        life: how often this shard has been started before.
        file: the checkpoint to start from.
    """

    def __init__(
        self, arguments: dict[str, Any], envs: range, seed: int, life: int, file: Path | None
    ) -> None:
        if arguments["max_bytes"] is not None:  # which is for one env
            arguments = arguments | {"max_bytes": arguments["max_bytes"] * len(envs)}
        if file is None:
            self._buffer = ReplayBuffer(**arguments, num_environments=len(envs), seed=seed)
        else:
            self._buffer = _load(file, arguments, len(envs))
        self._first = envs.start
        self._offset = life * LIFE_SPAN
        self._serials = np.full(len(envs), -1, np.int64)
        self._attributes: Attributes = {}

    def exchange(
        self,
        chunk: Chunk | None = None,
        ended: Array | None = None,
        updates: list[Array] | None = None,
        ask: Ask | None = None,
    ) -> Reply:
        """Writes, ends episodes, updates priorities, then draws: all in one call, as calls cost."""
        buffer = self._buffer
        if chunk is not None:
            self._write(chunk)
        if ended is not None:
            buffer.end_episodes(ended - self._first)
        if updates is not None:
            env_ids, positions, priorities = (each[updates[1] >= self._offset] for each in updates)
            buffer.update_priority(env_ids - self._first, positions - self._offset, priorities)
        try:
            answer = self._answer(ask) if ask else None
        except Exception:  # a user's transform: the fault of that batch, and not of the writes
            answer = Answer(0, [], traceback.format_exc())
        return Reply(len(buffer), buffer.internals.store.next + self._offset, answer)

    def save(self, file: Path) -> Reply:
        if not file.parent.is_dir():
            raise StateError(f"a shard's node cannot see {file.parent}: use a shared folder")
        self._buffer.save(file)
        return self.exchange()

    def _write(self, chunk: Chunk) -> None:
        engine = self._buffer.internals.engine
        ids = chunk.env_ids - self._first
        leaves = chunk.leaves
        if (gaps := ids[self._serials[ids] != chunk.serials]).size:
            self._buffer.end_episodes(gaps, cut=True)
        self._serials[ids] = chunk.serials + 1
        # A final row whose episode was lost would pass for the first row of the next.
        is_stray = chunk.begins_final & (engine.store.cursors[PHASE, ids] != ENDING)
        if is_stray.any():
            leaves = [leaf.copy() for leaf in leaves]
            for leaf in leaves:
                leaf[is_stray, :-1] = leaf[is_stray, 1:]
        leaves = [np.require(leaf, requirements=["C", "A"]) for leaf in leaves]
        count = len(engine.store.columns)
        priorities = leaves[count] if leaves[count:] else None
        lengths = chunk.lengths - is_stray
        write = leaves[:count], ids, CONVERTED, None, priorities, extents_of(lengths)
        if engine.retry(lambda _: engine.append(*write), None)[0]:
            raise StateError("a chunk of rows does not fit the shard's buffer")

    def _answer(self, ask: Ask) -> Answer:
        buffer = self._buffer
        size, length, boundary, burn_in, settings, fields, attributes = ask
        apply_attributes(buffer.transforms, attributes, self._attributes)
        self._attributes = attributes
        for part, values in zip((buffer.selector, *buffer.transforms), settings, strict=True):
            for name, value in values.items():
                setattr(part, name, value)
        kind = buffer.internals.sampler.kind(length, boundary, burn_in, None, fields)
        mass = float(buffer.internals.sampler.masses(kind)[0])
        if not (mass and size):
            return Answer(mass, [])
        leaves, info = buffer.internals.sampler.sample(kind, size, None)
        anchors = info.probabilities, info.env_ids + self._first, info.positions + self._offset
        columns = *anchors, info.mask, info.is_first, info.is_last, *leaves
        return Answer(mass, [*map(as_array, columns)])


def _load(file: Path, arguments: dict[str, Any], envs: int) -> ReplayBuffer:
    if not file.is_file():
        raise FormatError(f"{file} is missing, or the shard's node cannot see it")
    names = ("data_spec", "max_length", "max_bytes", "selector", "transforms")
    buffer: ReplayBuffer = load(file, **{name: arguments[name] for name in names})
    saved = (buffer.num_environments, buffer.episodes)
    wanted = (envs, arguments["episodes"])
    if saved != wanted:
        raise FormatError(f"{file} has the envs and episodes {saved}, and the shard {wanted}")
    return buffer
