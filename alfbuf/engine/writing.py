"""The write protocol: retire the slots to reuse, copy, then publish. append.c says the same."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.store import checksums, index
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array, to_device
from alfbuf.system import lock
from alfbuf.system.memory import Array


def flags_of(store: Store, leaves: Sequence[Any]) -> tuple[Array, Array]:
    """Where a write's steps terminated, and where they have either flag, ``[envs, time]``."""
    assert store.schema.endings
    terminated, truncated = store.schema.endings.terminated, store.schema.endings.truncated
    flags = [_on_host(leaves[leaf]) for leaf in (terminated, truncated) if leaf >= 0]
    return flags[0], flags[0] | flags[-1]


def with_final_rows(
    store: Store, leaves: Any, final: Any, priorities: Any, lengths: Array, is_whole_episode: bool
) -> tuple[list[Any], Any, Array]:
    """A write's leaves, priorities and lengths, with final rows that are zero but for `final`."""
    if final is None:
        return leaves, priorities, lengths
    assert store.schema.endings
    lengths = lengths + (flags_of(store, leaves)[1][:, -1] | is_whole_episode)
    if priorities is not None:
        priorities = np.column_stack([priorities, priorities[:, -1]])
    longer = [
        np.concatenate([leaf, np.zeros_like(leaf[:, :1])], 1) for leaf in map(_on_host, leaves)
    ]
    observation = store.record.part(store.schema.endings.observation)
    for path, values in zip(observation.paths, final, strict=True):
        longer[store.record.indices[path]][:, -1] = _on_host(values)
    return longer, priorities, lengths


def write(
    store: Store,
    leaves: Sequence[Any],
    ids: Array,
    lengths: Array,
    most_kept: Array,
    priorities: Array | None,
    is_whole_episode: bool,
) -> None:
    """Under the lock: appends the first `lengths` of each env's rows ``[len(ids), time, ...]``."""
    writers = store.live.writers
    written = ids[lengths > 0]
    if store.schema.endings:
        store.restart_episodes(written[writers.are_others(written)])
        writers.last[written] = writers.own_id
    doubts = writers.doubts[ids] != 0
    cursors, offsets = store.cursors[:, ids], np.arange(leaves[0].shape[1], dtype=np.int64)
    positions = cursors[index.NEXT, :, None] + offsets
    is_kept = (offsets < lengths[:, None]) & (offsets >= (lengths - most_kept)[:, None])
    chosen = np.flatnonzero(is_kept)
    rows = ids[chosen // max(len(offsets), 1)], positions[is_kept] % store.max_length
    oldest = np.maximum(cursors[index.OLDEST], cursors[index.NEXT] + lengths - store.max_length)
    oldest = np.where(lengths > most_kept, cursors[index.NEXT] + lengths - most_kept, oldest)

    store.lock.notify()
    store.oldest[ids] = np.minimum(oldest, cursors[index.NEXT])
    lock.fence()

    inputs = [leaf.reshape(is_kept.size, *leaf.shape[2:]) for leaf in leaves]
    scatter(rows, store.columns, inputs, None if is_kept.all() else chosen)
    for name, initial in store.initial_rows().items():
        store.state[name][rows] = initial
    if "priorities" in store.state:
        largest = store.state["largest_priority"]
        store.state["priorities"][rows] = largest if priorities is None else priorities[is_kept]
    place = []
    if store.schema.endings and chosen.size:
        tags, episodes, opened = _tag(
            store, leaves, cursors, doubts, lengths, positions, is_whole_episode
        )
        writers.doubts[ids] |= doubts
        writers.left_open[written] = cursors[index.PHASE, lengths > 0] != index.CLOSED
        store.index.tags[rows] = tags[is_kept]
        starts, where = store.index.starts, (rows[0], episodes[is_kept] % store.max_length)
        goes_on = (opened < positions[:, :1])[is_kept]
        is_noted = goes_on & (starts[where] & ~index.DROPPED == opened[is_kept])
        starts[where] = np.where(is_noted, starts[where], opened[is_kept])
        place = [tags[is_kept], opened[is_kept]]
    if store.checksums is not None and chosen.size:
        terms = [checksums.leaf_term(leaf, each[rows]) for leaf, each in enumerate(store.columns)]
        store.checksums[rows] = sum(terms, checksums.place_term(positions[is_kept], *place))

    cursors[index.OLDEST] = oldest
    cursors[index.NEXT] += lengths
    store.commit(np.arange(index.CURSORS, dtype=np.int64)[:, None] * store.envs + ids, cursors)
    writers.doubts[ids] = doubts  # a doubt ends last, so a death can only make it cost one more row


def scatter(
    rows: tuple[Array, Array], columns: Sequence[Any], inputs: Sequence[Any], chosen: Array | None
) -> None:
    """``column[env_ids, slots] = input[chosen]`` for distinct rows, on any device."""
    on_device: list[torch.Tensor] = []
    for column, values in zip(columns, inputs, strict=True):
        if isinstance(column, np.ndarray):
            column[rows] = _on_host(values) if chosen is None else _on_host(values)[chosen]
            continue
        if not on_device:
            wanted = [rows[0] * column.shape[1] + rows[1], *([] if chosen is None else [chosen])]
            on_device = [to_device(each, column.device) for each in wanted]
        values = to_device(values, column.device).view(column.dtype)
        column.flatten(0, 1)[on_device[0]] = values if chosen is None else values[on_device[1]]


def _tag(
    store: Store,
    leaves: Sequence[Any],
    cursors: Array,
    doubts: Array,
    lengths: Array,
    positions: Array,
    is_whole_episode: bool,
) -> tuple[Array, Array, Array]:
    """Each new row's tag, episode and its start. Also moves `cursors` and `doubts` on."""
    assert store.schema.endings
    terminated, ends = flags_of(store, leaves)
    phase = cursors[index.PHASE] * (not is_whole_episode)
    is_doubted = np.zeros_like(ends)
    if is_whole_episode:
        was_ending = cursors[index.PHASE] & index.ENDING != 0
        doubts |= was_ending & store.schema.endings.takes_final_rows
    elif doubts.any():
        # If a flagged row in doubt was a step after all, a final row follows it.
        lasts = np.logical_and.accumulate(np.column_stack([doubts, ends]), axis=1)
        is_doubted = lasts[:, :-1]
        doubts[:] = lasts[np.arange(len(lasts), dtype=np.int64), lengths]
        ends = ends & ~is_doubted
    is_final, closes = np.zeros_like(ends), ends
    if store.index.final_rows:
        # A final row's own flags mean nothing, so in a run of flags every other one counts.
        ends = np.column_stack([phase == index.ENDING, ends])
        steps = np.arange(ends.shape[1], dtype=np.int64)
        ends &= (steps - np.maximum.accumulate(np.where(ends, -1, steps), axis=1)) % 2 == 1
        is_final = closes = ends[:, :-1] | is_doubted
        ends = ends[:, 1:]
    opens = np.column_stack([(phase != index.OPEN) & (phase != index.ENDING), closes[:, :-1]])
    episodes = cursors[index.EPISODE, :, None] + opens.cumsum(axis=1)
    opened = np.where(opens, positions, cursors[index.OPENED_AT, :, None])
    opened = np.maximum.accumulate(opened, axis=1)
    phases = np.where(ends, index.ENDING, index.OPEN) * ~(closes | is_whole_episode)
    moved = np.flatnonzero(lengths)
    for which, values in {index.EPISODE: episodes, index.OPENED_AT: opened}.items():
        cursors[which, moved] = values[moved, lengths[moved] - 1]
    cursors[index.PHASE, moved] = phases[moved, lengths[moved] - 1]
    return (episodes & index.EPISODE_MASK) << 1 | terminated & ~is_final, episodes, opened


def _on_host(leaf: Any) -> Array:
    return as_array(leaf) if isinstance(leaf, torch.Tensor) else leaf
