"""Batches drawn from several buffers in fixed shares."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from alfbuf import nest
from alfbuf.buffers.eager import eager
from alfbuf.byte_specs import Ragged
from alfbuf.errors import InvalidValueError, StructureError
from alfbuf.nest.structure import Nest, children, is_nested, with_children
from alfbuf.replay.batch_info import INFO_FIELDS, BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.writes import PRIORITY
from alfbuf.store.inputs import as_count, as_env_ids, as_handles, as_number, as_values
from alfbuf.store.objects import is_text
from alfbuf.store.record import Record
from alfbuf.store.tensors import as_array, concatenate, is_host

Batch = tuple[Nest, BatchInfo]


def mix(buffers: Sequence[ReplayBuffer], shares: Sequence[float] | None = None) -> "Mixture":
    """Several buffers as one source, with `get_batch`, `can_sample` and `update_priority`.

    Args:
        buffers: their batches must have the same fields, shapes, dtypes and device.
        shares: a positive number for each buffer, on any scale; by default equal ones.
    """
    return Mixture(buffers, shares)


@eager
class Mixture:
    """What `mix` gives. The buffers' envs are numbered on, from one buffer to the next."""

    def __init__(self, buffers: Sequence[ReplayBuffer], shares: Sequence[float] | None) -> None:
        if not (isinstance(buffers, list | tuple) and buffers):
            raise InvalidValueError("buffers: expected a list of at least one ReplayBuffer")
        for index, buffer in enumerate(buffers):
            if not isinstance(buffer, ReplayBuffer):
                kind = type(buffer).__name__
                raise InvalidValueError(f"buffers: expected a ReplayBuffer, got a {kind}")
            _require_alike(buffers[0], buffer, index)
        given = [1.0] * len(buffers) if shares is None else shares
        weights = np.array([as_number("a share", share) for share in given])
        if len(weights) != len(buffers) or not weights.all():
            raise InvalidValueError(
                f"shares: expected {len(buffers)} positive numbers, got {weights.tolist()}"
            )
        self.buffers, self._shares = tuple(buffers), weights / weights.sum()
        self._first_envs = np.cumsum([0, *(buffer.num_environments for buffer in buffers)]).tolist()

    def get_batch(self, batch_size: int, batch_length: int | None = None, **options: Any) -> Batch:
        """As `ReplayBuffer.get_batch`: each buffer's share of the batch, one after another.

        `BatchInfo.probabilities` include the share. Importance weights are each buffer's own, and
        so is the `timeout`.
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

    def _sizes(self, batch_size: int) -> list[int]:
        """Whole numbers that add up to `batch_size`: the largest remainders are rounded up."""
        exact = self._shares * as_count("batch_size", batch_size)
        sizes = exact.astype(np.int64)
        sizes[np.argsort(sizes - exact, kind="stable")[: batch_size - sizes.sum()]] += 1
        if not sizes.all():
            raise InvalidValueError(
                f"a batch of {batch_size} is too small to hold buffer {sizes.argmin()}'s share, "
                f"{self._shares[sizes.argmin()]:.3g}"
            )
        return [*map(int, sizes)]

    def join(self, batch_size: int, draw: Callable[[ReplayBuffer, int], Batch]) -> Batch:
        sizes = self._sizes(batch_size)
        batches, infos = zip(*map(draw, self.buffers, sizes), strict=True)
        for info, size, first in zip(infos, sizes, self._first_envs, strict=False):
            _editable(info.env_ids)[...] += first
            _editable(info.probabilities)[...] *= size / batch_size
        axis = infos[0].env_ids.ndim - 1
        fields = [concatenate([getattr(i, name) for i in infos], axis) for name in INFO_FIELDS]
        batch = _joined(batches, axis)
        return batch, BatchInfo(*fields)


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


def _require_alike(first: ReplayBuffer, other: ReplayBuffer, index: int) -> None:
    names = "buffer 0", f"buffer {index}"
    nest.assert_same_structure(first.output_spec, other.output_spec)
    ours, theirs = Record(first.output_spec), Record(other.output_spec)
    for path, one, two in zip(ours.paths, ours.specs, theirs.specs, strict=True):
        if (one.shape, one.dtype) != (two.shape, two.dtype):
            raise StructureError(f"field {path!r} is {one} in {names[0]} and {two} in {names[1]}")
    if first.output_device != other.output_device:
        raise InvalidValueError(
            f"{names[0]} gives batches on {first.output_device} and {names[1]} on "
            f"{other.output_device}: give them the same output_device"
        )


# On the host this uses NumPy, since torch's parallel operations can hang in a forked child.
def _editable(tensor: torch.Tensor) -> Any:
    return as_array(tensor) if is_host(tensor.device) else tensor
