"""The plain twin of the C core. It also serves storage on an accelerator."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import torch

from alfbuf.kernels.plain_monitor import BaseMonitor
from alfbuf.kernels.protocol import (
    BEGIN,
    CLOSED,
    CURSORS,
    DECLINED,
    END,
    ENDING,
    EPISODE,
    EPISODE_MASK,
    FANOUT,
    FULL,
    IS_CLOSED,
    IS_TERMINATED,
    KEEP,
    OPEN,
    OPENED,
    PHASE,
    START,
    STEPS_STOP,
    STOP,
    WRITTEN,
    Array,
    Column,
    Tagging,
    monitor_words,
    tree_levels,
)
from alfbuf.kernels.tensors import as_array, to_device


class Writer:
    """Appends rows to a ring whose cursors are the monitor's first words.

    `outline` is a nest like the records, whose dicts list their keys in the order of `columns`.
    """

    def __init__(
        self,
        monitor: BaseMonitor,
        envs: int,
        max_length: int,
        columns: tuple[Column, ...],
        tagging: Tagging | None,
        outline: Any,
    ) -> None:
        self._monitor, self._max_length = monitor, max_length
        self._cursors = monitor_words(monitor.memory)[: CURSORS * envs].reshape(CURSORS, envs)
        self._columns, self._tagging = columns, tagging
        self._flatten = optree.tree_structure(outline).flatten_up_to
        self._end_words = END * envs + np.arange(envs)
        # An accelerator's leaves, ``[max_length, envs, ...]``, if `offer` can write to them. It
        # reads no flags, and would not check a signed value for a leaf stored as its signed twin.
        self._rings = []
        if not (tagging or any(c.kind == "u" and c.rows.itemsize > 1 for c in columns)):
            tensors: list[Any] = [c.rows for c in columns if torch.is_tensor(c.rows)]
            self._rings = [rows.unflatten(0, (envs, -1)).transpose(0, 1) for rows in tensors]
        self._forms = [(ring.shape[1:], ring.dtype, ring.device) for ring in self._rings]

    def offer(self, record: Any, env_ids: Any, mode: int) -> int:
        """Appends a caller's record if it needs no conversion.

        The twin takes only an accelerator's usual write: one step for every env, all at the same
        position. That is one copy a leaf, with no index to send to the device.

        Args:
            record: leaves ``[envs, time, *shape]``, with the time axis only if `mode` is TIMED.
            env_ids: distinct int64 ids, None for all envs, or an int for no env axis.
        """
        if mode or env_ids is not None or not self._rings:
            return DECLINED
        try:
            leaves: list[Any] = self._flatten(record)
            if [(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves] != self._forms:
                return DECLINED
        except (ValueError, AttributeError):
            return DECLINED
        with self._monitor:
            start, end = self._cursors[START], self._cursors[END]
            if np.count_nonzero(end - end[0]):
                return DECLINED
            following, slot = end + 1, int(end[0]) % self._max_length
            self._monitor.notify()
            np.maximum(start, following - self._max_length, out=start)
            for ring, leaf in zip(self._rings, leaves, strict=True):
                ring[slot] = leaf.detach() if leaf.requires_grad else leaf
            for column in self._columns[len(leaves) :]:
                column.rows[slot :: self._max_length] = column.fill
            self._monitor.commit(self._end_words, following)
        return WRITTEN

    def append(self, leaves: Sequence[Any], ids: Array, mode: int, lengths: Array | None) -> int:
        """Retires the slots to reuse, copies the rows in, and publishes them all at once.

        Args:
            leaves: checked inputs ``[len(ids), time, *shape]``, one for each column; trailing
                columns with a fill may be left out.
            lengths: how many of each env's rows to write; None for all.

        Returns:
            WRITTEN, or FULL if `mode` has KEEP.
        """
        envs, steps = self._cursors.shape[1], leaves[0].shape[1]
        if lengths is None:
            lengths = np.full(len(ids), steps)
        inputs = [
            leaf.reshape(len(ids) * steps, *column.rows.shape[1:])
            for leaf, column in zip(leaves, self._columns, strict=False)
        ]
        offsets = np.arange(steps)
        kept = (offsets < lengths[:, None]) & (offsets >= lengths[:, None] - self._max_length)
        flags = self._read_flags(inputs, kept.shape)

        with self._monitor:
            cursors = self._cursors[:, ids]
            start = np.maximum(cursors[START], cursors[END] + lengths - self._max_length)
            if mode & KEEP and (start > cursors[START]).any():
                return FULL
            self._monitor.notify()
            self._cursors[START, ids] = np.minimum(start, cursors[END])
            positions = cursors[END, :, None] + offsets
            rows = (ids[:, None] * self._max_length + positions % self._max_length)[kept]
            self._copy(inputs, None if kept.all() else np.flatnonzero(kept), rows)
            if self._tagging and steps:
                self._tag(self._tagging, cursors, ids, lengths, positions, kept, rows, flags)
            cursors[START] = start
            cursors[END] += lengths
            words = np.arange(CURSORS)[:, None] * envs + ids
            self._monitor.commit(words.ravel(), cursors.ravel())
        return WRITTEN

    def _read_flags(self, inputs: list[Any], shape: tuple[int, ...]) -> list[Array]:
        indices = (self._tagging.terminated, self._tagging.truncated) if self._tagging else ()
        flags = [inputs[index] if index >= 0 else np.zeros(shape, bool) for index in indices]
        return [
            (as_array(flag) if torch.is_tensor(flag) else flag).reshape(shape) for flag in flags
        ]

    def _copy(self, inputs: list[Any], chosen: Array | None, rows: Array) -> None:
        given = len(inputs)
        scatter(rows, [column.rows for column in self._columns[:given]], inputs, chosen)
        for column in self._columns[given:]:
            column.rows[rows] = column.fill

    def _tag(
        self,
        tagging: Tagging,
        cursors: Array,
        ids: Array,
        lengths: Array,
        positions: Array,
        kept: Array,
        rows: Array,
        flags: list[Array],
    ) -> None:
        """Tags the new rows with their episode, and moves the episode `cursors` on."""
        terminated, truncated = flags
        phase = cursors[PHASE]
        ends = terminated | truncated
        is_final = np.zeros_like(ends)
        if tagging.final_rows:
            # A final row's own flags mean nothing, so in a run of flags every other one counts.
            ends = np.column_stack([phase == ENDING, ends])
            index = np.arange(ends.shape[1])
            ends &= (index - np.maximum.accumulate(np.where(ends, -1, index), axis=1)) % 2 == 1
            is_final, ends = ends[:, :-1], ends[:, 1:]
        closes = is_final if tagging.final_rows else ends
        opens = np.column_stack([(phase != OPEN) & (phase != ENDING), closes[:, :-1]])
        episodes = cursors[EPISODE, :, None] + opens.cumsum(axis=1)
        opened = np.where(opens, positions, cursors[OPENED, :, None])
        opened = np.maximum.accumulate(opened, axis=1)
        phases = np.where(closes, CLOSED, np.where(ends, ENDING, OPEN))

        tagging.tags[rows] = ((episodes & EPISODE_MASK) << 1 | terminated & ~is_final)[kept]
        slots = ids[:, None] * self._max_length + episodes % self._max_length
        tagging.starts[slots[kept]] = opened[kept]
        moved = np.flatnonzero(lengths)
        for which, values in [(EPISODE, episodes), (OPENED, opened), (PHASE, phases)]:
            cursors[which, moved] = values[moved, lengths[moved] - 1]


def scatter(
    rows: Array, columns: Sequence[Any], inputs: Sequence[Any], chosen: Array | None = None
) -> None:
    """``column[rows] = input[chosen]`` for distinct rows, on the host or on an accelerator."""
    on_device: list[torch.Tensor | None] = []
    for column, values in zip(columns, inputs, strict=True):
        if isinstance(column, np.ndarray):
            values = as_array(values) if torch.is_tensor(values) else values
            column[rows] = values if chosen is None else values[chosen]
            continue
        device = column.device
        if not on_device:
            on_device = [
                None if index is None else to_device(index, device) for index in (rows, chosen)
            ]
        values = to_device(values, device).view(column.dtype)
        column[on_device[0]] = values if chosen is None else values[on_device[1]]


def gather(rows: Array, columns: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
    """``output[...] = column[rows]`` for each column."""
    for column, output in zip(columns, outputs, strict=True):
        # The default mode would copy through a temporary.
        np.take(column, rows, axis=0, out=output, mode="clip")


def locate(
    low: Array, high: Array, first_env: int, max_length: int, fractions: Array, out: Array
) -> int:
    """Maps `fractions` in [0, 1) evenly onto the positions ``low[env] <= p < high[env]``.

    Fills `out`, ``[3, len(fractions)]``, with env ids (from `first_env`), positions and rows.
    Returns the number of such positions; if that is 0, `out` is left as it is.
    """
    sizes = np.maximum(high - low, 0)
    total = int(sizes.sum())
    if total:
        before = sizes.cumsum() - sizes
        ranks = np.minimum((fractions * total).astype(np.int64), total - 1)
        envs = np.searchsorted(before, ranks, side="right") - 1
        out[0] = envs + first_env
        out[1] = low[envs] + ranks - before[envs]
        out[2] = out[0] * max_length + out[1] % max_length
    return total


def resolve(cursors: Array, max_length: int, env_ids: Array, positions: Array, rows: Array) -> int:
    """Fills `rows` with the row of each env id and position, or -1 if there is none.

    Returns how many there are of those.
    """
    envs = np.clip(env_ids, 0, cursors.shape[1] - 1)
    stored = (envs == env_ids) & (cursors[START, envs] <= positions)
    stored &= positions < cursors[END, envs]
    rows[...] = np.where(stored, envs * max_length + positions % max_length, -1)
    return int(rows.size - np.count_nonzero(stored))


def episode_bounds(
    cursors: Array,
    tags: Array,
    starts: Array,
    final_rows: bool,
    env_ids: Array,
    positions: Array,
    out: Array,
) -> None:
    """Fills `out`, ``[BOUNDS, *positions.shape]``, for the episodes of stored rows."""
    max_length = len(tags) // cursors.shape[1]
    start, end, newest, _, phase = cursors[:, env_ids]

    def at(ring: Array, numbers: Array) -> Array:
        found: Array = ring[env_ids * max_length + numbers % max_length]
        return found

    age = (newest - (at(tags, positions) >> 1)) & EPISODE_MASK
    out[BEGIN] = begin = at(starts, newest - age)
    out[STOP] = stop = np.where(age > 0, at(starts, newest - age + 1), end)
    out[IS_CLOSED] = closed = (age > 0) | (phase == CLOSED)
    out[STEPS_STOP] = steps_stop = stop - (final_rows & closed & (at(tags, stop - 1) & 1 == 0))
    out[IS_TERMINATED] = at(tags, steps_stop - 1) & 1 & (steps_stop > np.maximum(begin, start))


def nearby_rows(rows: Array, edges: Array, offsets: Array, max_length: int, out: Array) -> None:
    """Fills `out`, ``[N, k]``, with the rows that lie `offsets` positions from `rows`, ``[N]``.

    `offsets` is ``[N, k]`` or ``[1, k]``, and stops at `edges`, ``[2, N]``, in the same env.
    """
    slots, (first, last) = rows[:, None] % max_length, edges[:, :, None]
    moved = (slots + np.minimum(np.maximum(offsets, first), last)) % max_length
    out[...] = rows[:, None] - slots + moved


def survey(
    cursors: Array,
    tags: Array,
    rule: tuple[int, int, bool],
    low: Array,
    high: Array,
    census: Array,
    valid: Array,
    rows: Array,
) -> int:
    """Updates `valid`, a bool for each row, and `census` to the intervals from `low` to `high`.

    Both ends must only have moved up. Lists the rows that it set in `rows`, and returns how many.
    If they fill it, call again.

    Args:
        rule: a row in its interval is valid if the rows this far behind it and this far ahead are
            in one episode, and, if the bool is true, it is not a final row.
    """
    (seen_low, seen_high, counts), (behind, ahead, must_be_step) = census, rule
    max_length, done = len(valid) // len(low), 0

    def take(first: Array, stop: Array) -> tuple[Array, Array, Array]:
        """As many of those positions as `rows` has room for, and how many of each env's."""
        ends = np.minimum(np.maximum(stop - first, 0).cumsum(), len(rows) - done)
        sizes = np.diff(ends, prepend=0)
        envs = np.arange(len(low)).repeat(sizes)
        return envs, np.arange(ends[-1]) + (first - ends + sizes)[envs], sizes

    def mark(envs: Array, positions: Array, passes: Any) -> int:
        rows[done : done + len(envs)] = marked = envs * max_length + positions % max_length
        np.add.at(counts, envs, np.subtract(passes, valid[marked], dtype=np.int64))
        valid[marked] = passes
        return done + len(envs)

    def tag(offset: int) -> Array:
        found: Array = tags[envs * max_length + (positions + offset) % max_length]
        return found

    envs, positions, sizes = take(seen_low, np.minimum(low, seen_high))
    done = mark(envs, positions, False)
    if done == len(rows):
        seen_low += sizes
        return done
    seen_low[:] = low
    first = np.maximum(low, seen_high - must_be_step)
    envs, positions, sizes = take(first, high)
    passes = np.ones(len(envs), bool)
    if behind or ahead:
        passes &= tag(-behind) >> 1 == tag(ahead) >> 1
    if must_be_step:
        is_newest, is_open = positions + 1 == cursors[END, envs], cursors[PHASE, envs] != CLOSED
        passes &= (tag(0) & 1 == 1) | np.where(is_newest, is_open, tag(0) >> 1 == tag(1) >> 1)
    np.copyto(seen_high, first + sizes, where=sizes > 0)
    return mark(envs, positions, passes)


def tree_set(trees: Array, max_length: int, rows: Array, weights: Array) -> None:
    """Sets leaves of the sum trees ``[envs, nodes]``, and adds their ancestors up again."""
    offsets = tree_levels(max_length)[:-1]
    envs, indices = np.divmod(rows, max_length)
    trees[envs, indices] = weights
    blocks = trees.reshape(len(trees), -1, FANOUT)
    for below, above in itertools.pairwise(offsets):
        indices = indices // FANOUT
        distinct = np.ones(len(envs), bool)
        distinct[1:] = (envs[1:] != envs[:-1]) | (indices[1:] != indices[:-1])
        envs, indices = envs[distinct], indices[distinct]
        # cumsum adds in the order that C does; sum does not.
        trees[envs, above + indices] = blocks[envs, below // FANOUT + indices].cumsum(axis=1)[:, -1]


def tree_find(
    trees: Array,
    low: Array,
    first_env: int,
    max_length: int,
    fractions: Array,
    out: Array,
    shares: Array,
) -> float:
    """Maps `fractions` in [0, 1) onto leaves, in proportion to their weight.

    Fills `out` as `locate` does, and `shares` with each leaf's share of the total weight.
    Returns that total; if it is 0, the outputs are left as they are.
    """
    *offsets, root, _ = tree_levels(max_length)
    if not trees[:, root].any():
        return 0.0
    sums = np.concatenate([[0.0], trees[:, root].cumsum()])
    targets = fractions * sums[-1]
    last_env = np.flatnonzero(trees[:, root])[-1]
    envs = np.minimum(np.searchsorted(sums, targets, side="right") - 1, last_env)
    targets -= sums[envs]
    indices, each = np.zeros_like(envs), np.arange(len(envs))
    blocks = trees.reshape(len(trees), -1, FANOUT)
    for offset in reversed(offsets):
        children = blocks[envs, offset // FANOUT + indices]
        running = children.cumsum(axis=1)
        last_child = FANOUT - 1 - (children[:, ::-1] > 0).argmax(axis=1)
        chosen = np.minimum((running <= targets[:, None]).sum(axis=1), last_child)
        targets -= np.where(chosen > 0, running[each, chosen - 1], 0)
        indices = indices * FANOUT + chosen
    out[0] = envs + first_env
    out[1] = low[envs] + (indices - low[envs]) % max_length
    out[2] = out[0] * max_length + indices
    shares[:] = trees[envs, indices] / sums[-1]
    return float(sums[-1])
