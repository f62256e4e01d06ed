"""The plain twin of the C core's writer. It also serves storage on an accelerator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import torch

from alfbuf.kernels.plain_monitor import BaseMonitor
from alfbuf.kernels.protocol import (
    CLOSED,
    CURSORS,
    DECLINED,
    END,
    ENDING,
    EPISODE,
    EPISODE_MASK,
    FULL,
    KEEP,
    OPEN,
    OPENED,
    PHASE,
    START,
    WRITTEN,
    Array,
    Column,
    Tagging,
    monitor_words,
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
