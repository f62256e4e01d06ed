"""Batches drawn from several buffers in given shares."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.engine import randomness
from alfbuf.errors import InvalidValueError
from alfbuf.feeding.mix_checks import Member, require_mixable, require_same_settings
from alfbuf.nest.structure import Nest, children, is_nested, with_children
from alfbuf.ragged import Ragged
from alfbuf.replay.batch_info import INFO_FIELDS, BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer, buffer_of
from alfbuf.replay.writes import PRIORITY_SPEC
from alfbuf.store.inputs import as_count, as_env_ids, as_number, as_row_indices, as_values
from alfbuf.store.objects import is_text
from alfbuf.store.tensors import as_array, concatenate, is_host
from alfbuf.system.memory import Array
from alfbuf.typing import Integers, Numbers

# A boundary this near to a whole number, relative to the batch size, is off only by rounding.
_ROUNDING_ERROR = 1e-13


def mix(buffers: Sequence[Member], shares: Sequence[float] | None = None) -> "Mixture":
    """Makes one source of several buffers or readers, each of which gives a share of every batch.

    Args:
        buffers: a list or tuple of them. Their batches must have the same fields, shapes, dtypes
            and device. They must agree on each gamma, on the offsets of each `Chunk`, and on the
            statistics of `Normalize`.
        shares: a number for each buffer, on any scale. By default they are equal. A buffer whose
            share is 0 is not drawn from.

    Returns:
        An object with `get_batch`, `can_sample` and `update_priority`, whose `shares` can be
        assigned.

    Raises:
        StructureError: if the batches differ in their fields, shapes or dtypes.
        InvalidValueError: if the buffers disagree in another way, or no share is above 0.
    """
    return Mixture(buffers, shares)


class _PriorityUpdate(NamedTuple):
    """The part of an `update_priority` that goes to one buffer, in that buffer's own env ids."""

    buffer: ReplayBuffer
    env_ids: Array
    positions: Array
    priorities: Array


@eager
class Mixture:
    """Several buffers or readers as one source. `mix` makes it.

    The envs of all the buffers are numbered in one sequence. If the first buffer has 4 envs, then
    env 0 of the second has the id 4, both in a `BatchInfo` and for `update_priority`.
    """

    def __init__(self, buffers: Sequence[Member], shares: Sequence[float] | None) -> None:
        require_mixable(buffers)
        self._buffers = tuple(buffers)
        # The id of each buffer's first env, and then the number of all envs.
        env_counts = [buffer.internals.store.envs for buffer in buffers]
        self._first_envs = np.cumsum([0, *env_counts]).tolist()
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
        """Each buffer's share of a batch. They add up to 1.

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

    def get_batch(
        self, batch_size: int, batch_length: int | None = None, **options: Any
    ) -> tuple[Nest, BatchInfo]:
        """Draws each buffer's share of a batch, and joins the shares in the buffers' order.

        A share that is no whole number of samples is rounded up or down at random, with the right
        mean. `BatchInfo.probabilities` include the share. Importance weights are scaled so that
        each buffer also has its share of their sum.

        Args:
            batch_size: the samples from all buffers together.
            batch_length: None gives single steps, and a number gives windows of that length.
            **options: the other arguments of `ReplayBuffer.get_batch`. The `timeout` applies to
                each buffer in turn.

        Returns:
            The batch and its info, with the shapes that `ReplayBuffer.get_batch` gives.

        Raises:
            NotEnoughDataError: if a buffer cannot give its share, and the call does not wait.
            InvalidValueError: if a gamma has been assigned, and the buffers no longer agree on it.
        """
        require_same_settings(self.buffers)
        shares = self.shares
        sizes = self._draw_sizes(as_count("batch_size", batch_size), shares)
        batches = []
        infos = []
        for index, size in enumerate(sizes):
            if not size:
                continue
            batch, info = self.buffers[index].get_batch(size, batch_length, **options)
            _view_for_arithmetic(info.env_ids)[...] += self._first_envs[index]
            _view_for_arithmetic(info.probabilities)[...] *= shares[index]
            batches.append(batch)
            infos.append(info)
        _equalize_mean_weights([info.importance_weights for info in infos])
        batch_axis = infos[0].env_ids.ndim - 1  # with groups=, it is the second
        info_fields = [
            concatenate([getattr(info, name) for info in infos], batch_axis) for name in INFO_FIELDS
        ]
        return _concatenate_batches(batches, batch_axis), BatchInfo(*info_fields)

    def can_sample(
        self, batch_size: int | None = None, batch_length: int | None = None, **options: Any
    ) -> bool:
        """Returns whether every buffer could now give its share of a batch, rounded up.

        Args:
            batch_size: the samples from all buffers together. By default, it asks for one sample
                from each buffer that has a share.
            batch_length: None asks for single steps, and a number for windows of that length.
            **options: the other arguments of `ReplayBuffer.can_sample`.
        """
        shares = self.shares
        total = 1 if batch_size is None else as_count("batch_size", batch_size)
        exact_sizes = np.diff(_share_boundaries(total, shares))
        largest_sizes = np.ceil(exact_sizes).astype(np.int64).tolist()
        return all(
            buffer.can_sample(max(size, 1), batch_length, **options)
            for buffer, share, size in zip(self.buffers, shares, largest_sizes, strict=True)
            if share
        )

    def update_priority(self, env_ids: Integers, positions: Integers, priorities: Numbers) -> None:
        """Sends each priority to the buffer that its step is in, if that buffer takes priorities.

        All of them are checked before any is set.

        Args:
            env_ids: those of a `BatchInfo` that `get_batch` returned.
            positions: those of the same info. They broadcast against `env_ids`.
            priorities: one for each step.

        Raises:
            InvalidValueError: if a step or a priority is not valid.
            UnsupportedError: if no buffer takes priorities.
        """
        ids, rows = as_row_indices(as_env_ids(env_ids, self._first_envs[-1]), positions)
        values = as_values("priorities", priorities, PRIORITY_SPEC, ids.shape, None)
        if not any(member.selector.takes_priorities for member in self.buffers):
            self.buffers[0].selector.check_priorities(values)  # raises, and says why
        updates = []
        for member, first_env in zip(self.buffers, self._first_envs, strict=False):
            if not member.selector.takes_priorities:
                continue
            buffer = buffer_of(member)
            is_own = (first_env <= ids) & (ids < first_env + buffer.num_environments)
            update = _PriorityUpdate(buffer, ids[is_own] - first_env, rows[is_own], values[is_own])
            buffer.selector.check_priorities(update.priorities)
            store = buffer.internals.store
            with store.lock:
                store.find_stored(update.env_ids, update.positions, may_be_gone=True)
            updates.append(update)
        for update in updates:
            update.buffer.update_priority(update.env_ids, update.positions, update.priorities)

    def _draw_sizes(self, batch_size: int, shares: Sequence[float]) -> list[int]:
        """Returns how many samples each buffer gives to one batch.

        One random threshold rounds all the boundaries, so each size is its exact share rounded up
        or down, and the sizes add up to `batch_size`.
        """
        boundaries = _share_boundaries(batch_size, shares)
        fractions = boundaries % 1
        if fractions.any():
            rounds_up = fractions > self._random_fraction()
            boundaries = np.floor(boundaries) + rounds_up
        sizes: list[int] = np.diff(boundaries).astype(np.int64).tolist()
        return sizes

    def _random_fraction(self) -> Array:
        """Draws a number in [0, 1) from the generator of a buffer, on the host if there is one.

        A buffer's generator is saved with it, and differs between ranks and workers.
        """
        buffers = [buffer_of(member) for member in self.buffers]
        on_host = (buffer for buffer in buffers if buffer.internals.store.on_host)
        buffer = next(on_host, buffers[0])
        with buffer.internals.store.cursor_lock:
            return randomness.next_fractions(buffer.internals.engine, 1)


def _as_shares(shares: Sequence[float] | None, count: int) -> Array:
    """Checks a caller's shares, and scales the largest to 1, so that their sum cannot overflow."""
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
    scaled: Array = numbers / numbers.max()
    return scaled


def _share_boundaries(batch_size: int, shares: Sequence[float]) -> Array:
    """Returns the sample at which each share begins, with any fraction, and then `batch_size`."""
    boundaries = np.cumsum([0, *shares])
    boundaries *= batch_size / boundaries[-1]
    whole = boundaries.round()
    return np.where(abs(boundaries - whole) < _ROUNDING_ERROR * batch_size, whole, boundaries)


def _equalize_mean_weights(weights: Sequence[torch.Tensor]) -> None:
    """Scales each buffer's importance weights ``[..., size]``, in place, to the same mean.

    A prioritized buffer's weights are divided by their largest, so most are far below the ones of a
    uniform buffer. Every buffer is scaled down to the smallest mean, so no weight exceeds 1.
    """
    views = [_view_for_arithmetic(each) for each in weights]
    means = [view.mean(-1)[..., None] for view in views]
    # A draw with sync=False may find no anchor. Its mean of 0 counts as 1, so that it does not
    # scale the others down. NumPy and torch spell only these operations alike.
    means = [mean + (mean == 0) for mean in means]
    smallest = means[0]
    for mean in means[1:]:
        smallest = smallest.clip(max=mean)
    for view, mean in zip(views, means, strict=True):
        view *= smallest / mean


def _concatenate_batches(batches: Sequence[Nest], axis: int) -> Nest:
    """Joins batches of one structure, or the same field of each, along their batch axis."""
    first = batches[0]
    if first is None:  # a field that fields= has left out
        return None
    if isinstance(first, Ragged):
        return _concatenate_ragged(batches, axis)
    if is_text(first):
        return np.concatenate([np.array(batch, object) for batch in batches], axis).tolist()
    if is_nested(first):
        joined = {
            key: _concatenate_batches([children(batch)[key] for batch in batches], axis)
            for key in children(first)
        }
        return with_children(first, joined)
    return concatenate(list(batches), axis)


def _concatenate_ragged(parts: Sequence[Ragged], axis: int) -> Ragged:
    """Joins ragged fields. With groups, the values lie group by group, and in each part by part."""
    groups_of_parts = []
    for part in parts:
        values_in_group = part.lengths.flatten(axis).sum(-1).reshape(-1).tolist()
        groups_of_parts.append(torch.split(part.values, values_in_group))
    ordered: list[torch.Tensor] = []
    for group in zip(*groups_of_parts, strict=True):
        ordered.extend(group)
    lengths = concatenate([part.lengths for part in parts], axis)
    return Ragged(concatenate(ordered, 0), lengths)


def _view_for_arithmetic(tensor: torch.Tensor) -> Any:
    """Returns a NumPy view of a tensor on the host, and any other tensor as it is.

    torch's parallel operations on the host can hang in a forked child.
    """
    return as_array(tensor) if is_host(tensor.device) else tensor
