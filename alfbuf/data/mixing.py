"""Batches drawn from several buffers in fixed shares."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.byte_specs import Ragged
from alfbuf.data.mixable import require_mixable, require_same_settings
from alfbuf.errors import InvalidValueError, UnsupportedError
from alfbuf.nest.structure import Nest, children, is_nested, with_children
from alfbuf.replay.batch_info import INFO_FIELDS, BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.writes import PRIORITY
from alfbuf.store.inputs import as_count, as_env_ids, as_handles, as_number, as_values
from alfbuf.store.objects import is_text
from alfbuf.store.tensors import as_array, concatenate, is_host

Batch = tuple[Nest, BatchInfo]


def mix(buffers: Sequence[ReplayBuffer], shares: Sequence[float] | None = None) -> "Mixture":
    """Several buffers as one source, with `get_batch`, `can_sample` and `update_priority`.

    Args:
        buffers: their batches must have the same fields, shapes, dtypes and device. None may have
            `Normalize`, and they must agree on each gamma and on the offsets of each `Chunk`.
        shares: a positive number for each buffer, on any scale; by default equal ones.
    """
    return Mixture(buffers, shares)


@eager
class Mixture:
    """What `mix` gives. The buffers' envs are numbered on, from one buffer to the next."""

    def __init__(self, buffers: Sequence[ReplayBuffer], shares: Sequence[float] | None) -> None:
        require_mixable(buffers)
        self._buffers = tuple(buffers)
        self._shares = _as_shares(shares, len(buffers))
        self._first_envs = np.cumsum([0, *(buffer.num_environments for buffer in buffers)]).tolist()

    @property
    def buffers(self) -> tuple[ReplayBuffer, ...]:
        """The buffers, in the order of their samples in a batch."""
        return self._buffers

    @property
    def shares(self) -> tuple[float, ...]:
        """Each buffer's share of a batch. They add up to 1, and cannot be assigned."""
        return tuple(map(float, _fractions(self._shares)))

    @shares.setter
    def shares(self, shares: Sequence[float]) -> None:
        # A DataLoader's workers hold copies of the mix, which an assignment would not reach.
        raise UnsupportedError(
            "the shares of a mix are fixed: make another with mix(old.buffers, shares), "
            "which copies no data"
        )

    def get_batch(self, batch_size: int, batch_length: int | None = None, **options: Any) -> Batch:
        """As `ReplayBuffer.get_batch`: each buffer's share of the batch, one after another.

        `BatchInfo.probabilities` include the share. Importance weights are scaled so that each
        buffer also has its share of their sum. The `timeout` applies to each buffer in turn.
        """
        return self.join(
            batch_size, lambda buffer, size: buffer.get_batch(size, batch_length, **options)
        )

    def can_sample(
        self, batch_size: int | None = None, batch_length: int | None = None, **options: Any
    ) -> bool:
        """Whether every buffer could give its share now; by default, one sample each."""
        sizes = [1] * len(self.buffers) if batch_size is None else self._sizes(batch_size)
        return all(
            buffer.can_sample(size, batch_length, **options)
            for buffer, size in zip(self.buffers, sizes, strict=True)
        )

    def update_priority(self, env_ids: Any, positions: Any, priorities: Any) -> None:
        """Sends each priority to the buffer that its step is in, if that one takes priorities."""
        ids, positions = as_handles(as_env_ids(env_ids, self._first_envs[-1]), positions)
        values = as_values("priorities", priorities, PRIORITY, ids.shape, None)
        takers = [
            (buffer, first)
            for buffer, first in zip(self.buffers, self._first_envs, strict=False)
            if buffer.selector.takes_priorities
        ]
        updates = []
        # All are checked before any is made. With no taker, the first buffer says why not.
        for buffer, first in takers or [(self.buffers[0], 0)]:
            own = (first <= ids) & (ids < first + buffer.num_environments)
            handles = ids[own] - first, positions[own]
            buffer.selector.check_priorities(values[own])
            with buffer.core_store.lock:
                buffer.core_store.find_stored(*handles, may_be_gone=True)
            updates.append((buffer, handles, values[own]))
        for buffer, handles, own_values in updates:
            buffer.update_priority(*handles, own_values)

    def _sizes(self, batch_size: int) -> tuple[int, ...]:
        return _split(as_count("batch_size", batch_size), self._shares)

    def join(self, batch_size: int, draw: Callable[[ReplayBuffer, int], Batch]) -> Batch:
        """One batch of what ``draw(buffer, size)`` gives for each buffer."""
        sizes = self._sizes(batch_size)
        require_same_settings(self.buffers)  # a gamma can be assigned at any time
        batches, infos = zip(*map(draw, self.buffers, sizes), strict=True)
        for info, size, first in zip(infos, sizes, self._first_envs, strict=False):
            _editable(info.env_ids)[...] += first
            _editable(info.probabilities)[...] *= size / sum(sizes)
        _balance([info.importance_weights for info in infos])
        axis = infos[0].env_ids.ndim - 1
        fields = [concatenate([getattr(i, name) for i in infos], axis) for name in INFO_FIELDS]
        batch = _joined(batches, axis)
        return batch, BatchInfo(*fields)


def _as_shares(shares: Sequence[float] | None, count: int) -> tuple[float, ...]:
    if shares is None:
        return (1.0,) * count
    refusal = InvalidValueError(f"shares: expected {count} positive numbers, got {shares!r:.200}")
    if isinstance(shares, Mapping | set | frozenset) or not np.iterable(shares):
        raise refusal
    numbers = tuple(as_number("a share", share) for share in shares)
    if len(numbers) != count or not all(numbers):
        raise refusal
    return numbers


def _fractions(shares: Sequence[float]) -> list[Fraction]:
    """Each share's part of the whole. Fractions neither overflow nor round, as floats would."""
    total = sum(map(Fraction, shares))
    return [Fraction(share) / total for share in shares]


@functools.lru_cache
def _split(batch_size: int, shares: tuple[float, ...]) -> tuple[int, ...]:
    """Whole numbers that add up to `batch_size`: the largest remainders are rounded up."""
    exact = [fraction * batch_size for fraction in _fractions(shares)]
    sizes = [math.floor(size) for size in exact]
    by_remainder = sorted(range(len(sizes)), key=lambda index: sizes[index] - exact[index])
    for index in by_remainder[: batch_size - sum(sizes)]:
        sizes[index] += 1
    if 0 in sizes:
        index = sizes.index(0)
        raise InvalidValueError(
            f"a batch of {batch_size} is too small to hold buffer {index}'s share, "
            f"{float(exact[index] / batch_size):.3g}"
        )
    return tuple(sizes)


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
