"""Writing, reading and removing rows. A row is ``env * max_length + position % max_length``."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from alfbuf import kernels
from alfbuf.buffers.inputs import as_distinct_env_ids, as_env_ids
from alfbuf.buffers.layout import Layout
from alfbuf.buffers.storage import Storage
from alfbuf.errors import BlockingError, OutOfRangeError, StateError
from alfbuf.ipc.locks import retry
from alfbuf.ipc.memory import SharedMemory
from alfbuf.kernels import plain_writer
from alfbuf.kernels.protocol import (
    CLOSED,
    DECLINED,
    END,
    PHASE,
    RESTART,
    START,
    TIMED,
    Array,
    Column,
    Tagging,
)
from alfbuf.kernels.tensors import Blanks, as_signed, to_device
from alfbuf.nest.structure import Nest
from alfbuf.specs import CARRIERS

T = TypeVar("T")

_SPAN_CHUNK = 2**16
_NOTHING = np.empty(0), np.empty((3, 0), np.int64)  # for a `locate` that only counts


class Ring(Storage):
    """One ring of rows for each env. Positions ``start[env] <= p < end[env]`` are stored.

    Only `offer`, `append` and `wait` take the lock. Callers hold it round the rest.

    Attributes:
        columns: for each leaf, ``[envs * max_length, *shape]``.
        offer: `Writer.offer`. If it declines a write, `check` that, then `append`.
    """

    def __init__(self, layout: Layout, device: torch.device, shared: SharedMemory | None) -> None:
        super().__init__(layout, device, shared)
        self.record, self.envs, self.max_length = layout.record, layout.envs, layout.max_length
        self.cursors = self.state["cursors"]
        self.start, self.end = self.cursors[START], self.cursors[END]
        self.columns = tuple(map(self._column, layout.data_keys))
        self.blanks = Blanks(self.record.specs)
        self._leaf_blanks = [Blanks([spec]) for spec in self.record.specs]
        self._writer = self._make_writer()
        self.offer = self._writer.offer

    def check(self, batch: Nest, env_ids: Any, mode: int) -> tuple[list[Any], Array]:
        """Converts a write, whole, to leaves ``[envs, time, ...]`` and distinct ids.

        An int for `env_ids` means that `batch` has no env axis.
        """
        ids = as_distinct_env_ids(env_ids, self.envs)
        outer = (() if type(env_ids) is int else (len(ids),)) + ((-1,) if mode & TIMED else ())
        leaves = self.record.convert(batch, outer, self.device)
        steps = leaves[0].shape[len(outer) - 1] if mode & TIMED else 1
        shapes = [(len(ids), steps, *spec.shape) for spec in self.record.specs]
        return [leaf.reshape(shape) for leaf, shape in zip(leaves, shapes, strict=True)], ids

    def append(
        self, leaves: Sequence[Any], ids: Array, mode: int = 0, lengths: Array | None = None
    ) -> int:
        """Writes what `check` gave. Returns WRITTEN, or FULL if `mode` has KEEP."""
        status = self._writer.append(leaves, ids, mode, lengths)
        if status == DECLINED:
            raise StateError("the inputs changed while they were being written")
        return status

    def read(self, rows: Array, pinned: bool = False) -> list[torch.Tensor]:
        """Every leaf at `rows`, as new tensors ``[*rows.shape, *shape]``."""
        if not self.on_host:
            return self._select(range(len(self.columns)), rows)
        arrays, tensors = self.blanks.make(rows.shape, pinned)
        kernels.gather(rows, self.columns, arrays)
        return tensors

    def read_leaf(self, leaf: int, rows: Array, pinned: bool = False) -> torch.Tensor:
        if not self.on_host:
            return self._select([leaf], rows)[0]
        arrays, tensors = self._leaf_blanks[leaf].make(rows.shape, pinned)
        kernels.gather(rows, (self.columns[leaf],), arrays)
        return tensors[0]

    def rows_at(self, env_ids: Any, positions: Array) -> Array:
        return np.asarray(env_ids * self.max_length + positions % self.max_length, order="C")

    def resolve(self, env_ids: Array, positions: Array, skip_gone: bool) -> tuple[Array, Any]:
        """The rows of handles that `as_handles` gave, and None; or, if some are gone and may be
        skipped, a flat array of the other rows, and a mask of the handles that those belong to.
        """
        rows = np.empty(positions.shape, np.int64)
        if not kernels.resolve(self.cursors, self.max_length, env_ids, positions, rows):
            return rows, None
        as_env_ids(env_ids, self.envs)
        wrong = rows < 0
        if skip_gone:
            reached = np.maximum(self.end, self.state["horizon"])
            wrong = (positions < 0) | (positions >= reached[env_ids])
        if wrong.any():
            env, position = env_ids[wrong][0], positions[wrong][0]
            raise OutOfRangeError(
                f"position {position} of env {env} is not stored: that env holds "
                f"positions from {self.start[env]} up to, but not including, {self.end[env]}"
            )
        return rows[rows >= 0], rows >= 0

    def sizes(self, env_ids: Any = slice(None)) -> Array:
        sizes: Array = self.end[env_ids] - self.start[env_ids]
        return sizes

    def set_cursor(self, which: int, ids: Array, values: Any) -> None:
        """Sets one cursor of distinct envs, as one step, and wakes all waiters."""
        self.monitor.commit(which * self.envs + ids, np.full(len(ids), values, np.int64))

    def restart_episodes(self, ids: Array | None = None) -> None:
        """Makes the next row begin a new episode, and changes nothing until it comes."""
        ids = np.arange(self.envs) if ids is None else ids
        phases = self.cursors[PHASE, ids]
        self.set_cursor(PHASE, ids, np.where(phases == CLOSED, CLOSED, phases | RESTART))

    def wait(self, attempt: Callable[[], T | None], timeout: float | None) -> T | None:
        """Calls `attempt` under the lock until it gives a result. None after `timeout` seconds."""
        if self.shared:
            return retry(self.monitor, attempt, timeout)
        with self.monitor:
            result = attempt()
        if result is None and timeout != 0:
            self.require_shared()
        return result

    def require_shared(self) -> None:
        if not self.shared:
            raise BlockingError(
                "only a shared buffer can wait: pass allow_multiprocess=True, for threads too"
            )

    def _select(self, leaves: Sequence[int], rows: Array) -> list[torch.Tensor]:
        index, tensors = to_device(rows.reshape(-1), self.device), []
        for leaf in leaves:
            found, dtype = self.columns[leaf].index_select(0, index), self.record.specs[leaf].dtype
            found = found if found.dtype is dtype else found.view(dtype)
            tensors.append(found if rows.ndim == 1 else found.view(rows.shape + found.shape[1:]))
        return tensors

    def _column(self, key: str) -> Any:
        whole = self.arrays[key] if self.on_host else self.alias(key)
        column: Any = whole.reshape(self.envs * self.max_length, *whole.shape[2:])
        return column if self.on_host else as_signed(column)

    def _make_writer(self) -> kernels.Writer:
        columns = []
        for rows, spec in zip(self.columns, self.record.specs, strict=True):
            kind = "x" if spec.dtype is torch.bfloat16 else CARRIERS[spec.dtype].kind
            columns.append(Column(rows, kind, None))
        for name, slot in self.layout.slots.items():
            if slot.fill:
                rows = self.state[name]
                columns.append(Column(rows, rows.dtype.kind, self.state[slot.fill]))
        flags = self.layout.flags
        tagging = flags and Tagging(
            self.state["episode_tags"], self.state["episode_starts"], *flags
        )
        outline = self.record.outline()
        writer = kernels.Writer if self.on_host else plain_writer.Writer
        return writer(self.monitor, self.envs, self.max_length, tuple(columns), tagging, outline)


def with_env_axis(env_ids: Any) -> Any:
    """A caller's `env_ids` for a write whose leaves have an env axis, which an int would deny."""
    return [env_ids] if type(env_ids) is int else env_ids


def count_between(low: Array, high: Array) -> int:
    """How many positions ``low[env] <= p < high[env]`` there are."""
    return kernels.locate(low, high, 0, 1, *_NOTHING)


def spans(low: Array, high: Array, first_env: int, max_length: int) -> Iterator[Array]:
    """Every position ``low[env] <= p < high[env]``, in chunks of picks as `locate` gives them."""
    total = count_between(low, high)
    for first in range(0, total, _SPAN_CHUNK):
        fractions = np.arange(first + 0.5, min(first + _SPAN_CHUNK, total)) / total
        picks = np.empty((3, len(fractions)), np.int64)
        kernels.locate(low, high, first_env, max_length, fractions, picks)
        yield picks
