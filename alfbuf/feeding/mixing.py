"""Batches drawn from several buffers in given shares."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.engine import randomness
from alfbuf.errors import InvalidValueError
from alfbuf.feeding.mixable import Member, require_mixable, require_same_settings
from alfbuf.nest.structure import Nest, children, is_nested, with_children
from alfbuf.ragged import Ragged
from alfbuf.replay.batch_info import INFO_FIELDS, BatchInfo
from alfbuf.replay.replay_buffer import buffer_of
from alfbuf.replay.writes import PRIORITY
from alfbuf.store.inputs import as_count, as_env_ids, as_number, as_row_indices, as_values
from alfbuf.store.objects import is_text
from alfbuf.store.tensors import as_array, concatenate, is_host
from alfbuf.system.memory import Array

Batch = tuple[Nest, BatchInfo]


def mix(buffers: Sequence[Member], shares: Sequence[float] | None = None) -> "Mixture":
    """Buffers or readers as one source, with `get_batch`, `can_sample` and `update_priority`.

    Args:
        buffers: their batches must have the same fields, shapes, dtypes and device. They must agree
            on each gamma, on the offsets of each `Chunk`, and on the statistics of `Normalize`.
        shares: a number for each, on any scale; by default equal ones. One with 0 is not drawn.
    """
    return Mixture(buffers, shares)


@eager
class Mixture:
    """What `mix` gives. The buffers' envs are numbered on, from one to the next."""

    def __init__(self, buffers: Sequence[Member], shares: Sequence[float] | None) -> None:
        require_mixable(buffers)
        self._buffers = tuple(buffers)
        self._first_envs = np.cumsum([0, *(each.internals.store.envs for each in buffers)]).tolist()
        self._shares = torch.from_numpy(_as_shares(shares, len(buffers)))
        self._shares.share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shares.share_memory_()  # type: ignore[no-untyped-call]

    @property
    def buffers(self) -> tuple[Member, ...]:
        """The buffers and readers, in the order of their samples in a batch."""
        return self._buffers

    @property
    def shares(self) -> tuple[float, ...]:
        """Each one's share of a batch. They add up to 1.

        Assign them at any time, on any scale. That also reaches a DataLoader's workers.
        """
        shares = self._shares.numpy().copy()
        return tuple((shares / shares.sum()).tolist())

    @shares.setter
    def shares(self, shares: Sequence[float]) -> None:
        new = _as_shares(shares, len(self.buffers))
        stored = self._shares.numpy()
        np.maximum(stored, new, out=stored)  # so that no other process ever finds them all 0
        stored[:] = new

    def get_batch(self, batch_size: int, batch_length: int | None = None, **options: Any) -> Batch:
        """As `ReplayBuffer.get_batch`: each buffer's share of the batch, one after another.

        A share that is no whole number of samples is rounded up or down by chance, with the right
        mean. `BatchInfo.probabilities` include the share. Importance weights are scaled so that
        each buffer also has its share of their sum. The `timeout` applies to each buffer in turn.
        """
        require_same_settings(self.buffers)  # a gamma can be assigned at any time
        shares = self.shares
        sizes = self._sizes(_edges(as_count("batch_size", batch_size), shares))
        batches = []
        infos = []
        for index in np.flatnonzero(sizes).tolist():
            batch, info = self.buffers[index].get_batch(sizes[index], batch_length, **options)
            _editable(info.env_ids)[...] += self._first_envs[index]
            _editable(info.probabilities)[...] *= shares[index]
            batches.append(batch)
            infos.append(info)
        _balance([info.importance_weights for info in infos])
        axis = infos[0].env_ids.ndim - 1
        fields = [concatenate([getattr(i, name) for i in infos], axis) for name in INFO_FIELDS]
        return _joined(batches, axis), BatchInfo(*fields)

    def can_sample(
        self, batch_size: int | None = None, batch_length: int | None = None, **options: Any
    ) -> bool:
        """Whether every buffer with a share could give it now; by default, one sample each."""
        shares = self.shares
        size = 1 if batch_size is None else as_count("batch_size", batch_size)
        largest = np.ceil(np.diff(_edges(size, shares))).astype(np.int64).tolist()
        return all(
            buffer.can_sample(max(most, 1), batch_length, **options)
            for buffer, share, most in zip(self.buffers, shares, largest, strict=True)
            if share
        )

    def update_priority(self, env_ids: Any, positions: Any, priorities: Any) -> None:
        """Sends each priority to the buffer that its step is in, if that one takes priorities."""
        ids, positions = as_row_indices(as_env_ids(env_ids, self._first_envs[-1]), positions)
        values = as_values("priorities", priorities, PRIORITY, ids.shape, None)
        takers = [
            (buffer_of(member), first)
            for member, first in zip(self.buffers, self._first_envs, strict=False)
            if member.selector.takes_priorities
        ]
        if not takers:
            self.buffers[0].selector.check_priorities(values)  # which says why not
        updates = []
        # All are checked before any is made.
        for buffer, first in takers:
            own = (first <= ids) & (ids < first + buffer.num_environments)
            handles = ids[own] - first, positions[own]
            buffer.selector.check_priorities(values[own])
            with buffer.internals.store.lock:
                buffer.internals.store.find_stored(*handles, may_be_gone=True)
            updates.append((buffer, handles, values[own]))
        for buffer, handles, own_values in updates:
            buffer.update_priority(*handles, own_values)

    def _sizes(self, edges: Array) -> list[int]:
        """Each buffer's samples in one batch. One random shift rounds all the edges."""
        if (edges % 1).any():
            # A buffer's generator is saved with it, and differs between ranks and workers.
            buffers = [*map(buffer_of, self.buffers)]
            buffer = next((each for each in buffers if each.internals.store.on_host), buffers[0])
            with buffer.internals.store.cursor_lock:
                shift = randomness.next_fractions(buffer.internals.engine, 1)
            edges = np.floor(edges) + (edges % 1 > shift)
        return np.diff(edges).astype(np.int64).tolist()  # type: ignore[no-any-return]


def _as_shares(shares: Sequence[float] | None, count: int) -> Array:
    """Scaled so that the largest is 1, and their sum cannot overflow."""
    if shares is None:
        return np.ones(count)
    refusal = InvalidValueError(
        f"shares: expected {count} numbers, of which one is above 0, got {shares!r:.200}"
    )
    if isinstance(shares, Mapping | set | frozenset) or not np.iterable(shares):
        raise refusal
    numbers = np.array([as_number("a share", share) for share in shares])
    if len(numbers) != count or not numbers.any():
        raise refusal
    return numbers / numbers.max()  # type: ignore[no-any-return]


def _edges(batch_size: int, shares: Sequence[float]) -> Array:
    """Where each share of a batch begins, and then its end, in samples and their fractions."""
    edges = np.cumsum([0, *shares])
    edges *= batch_size / edges[-1]
    whole = edges.round()
    return np.where(abs(edges - whole) < 1e-13 * batch_size, whole, edges)


def _balance(weights: Sequence[torch.Tensor]) -> None:
    """Scales each buffer's importance weights ``[..., size]``, in place, to the same mean.

    A prioritized buffer's are divided by their largest, so most are far below a uniform buffer's
    ones. Every buffer is scaled down to the smallest mean, which keeps the largest weight at 1.
    """
    parts = [_editable(part) for part in weights]
    means = [part.mean(-1)[..., None] for part in parts]
    # A draw with sync=False may find no anchor. Its zeros must not scale the others down.
    means = [mean + (mean == 0) for mean in means]
    smallest = functools.reduce(lambda least, mean: least.clip(max=mean), means)
    for part, mean in zip(parts, means, strict=True):
        part *= smallest / mean


def _joined(parts: Sequence[Nest], axis: int) -> Nest:
    """Batches as one, whose anchors lie along `axis`."""
    first = parts[0]
    if isinstance(first, Ragged):
        lengths = concatenate([part.lengths for part in parts], axis)
        sizes = [part.lengths.flatten(axis).sum(-1).reshape(-1).tolist() for part in parts]
        groups = zip(*(p.values.split(s) for p, s in zip(parts, sizes, strict=True)), strict=True)
        return Ragged(concatenate([values for group in groups for values in group], 0), lengths)
    if is_text(first):
        return np.concatenate([np.array(part, object) for part in parts], axis).tolist()
    if is_nested(first):
        items = {key: [children(part)[key] for part in parts] for key in children(first)}
        return with_children(first, {key: _joined(each, axis) for key, each in items.items()})
    return None if first is None else concatenate([*parts], axis)


# On the host this uses NumPy, since torch's parallel operations can hang in a forked child.
def _editable(tensor: torch.Tensor) -> Any:
    return as_array(tensor) if is_host(tensor.device) else tensor
