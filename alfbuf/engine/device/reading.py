"""The values of a plan's nodes at the rows of a batch. plan.py says what each node means."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from alfbuf.caching import cached_property
from alfbuf.engine import plan
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import EpisodeEntries, Index
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.moments import Moments, scale_node
from alfbuf.engine.device.windows import Located
from alfbuf.specs import TensorSpec
from alfbuf.store import tensors
from alfbuf.store.store import Store

T = TypeVar("T")

_REWARDS_AT_ONCE = 2**24


class Places:
    """For each of a batch's N rows, k stored rows of its episode.

    Args:
        positions: gives their positions, ``[N, k]``.
        rows: gives their rows. Each function is called once at most, and only if it is needed.
    """

    def __init__(
        self,
        shape: Sequence[int],
        positions: Callable[[], torch.Tensor],
        rows: Callable[[], torch.Tensor],
    ) -> None:
        self.shape = tuple(shape)
        self._positions = positions
        self._rows = rows

    @cached_property
    def positions(self) -> torch.Tensor:
        return self._positions()

    @cached_property
    def rows(self) -> torch.Tensor:
        return self._rows()

    def columns(self, which: slice) -> "Places":
        shape = self.shape[0], len(range(self.shape[1])[which])
        return Places(shape, lambda: self.positions[:, which], lambda: self.rows[:, which])

    def anchor_info(self, columns: torch.Tensor) -> "Places":
        """One of each row's places, by its column ``[N, 1]``."""
        return Places(
            columns.shape,
            lambda: self.positions.gather(1, columns),
            lambda: self.rows.gather(1, columns),
        )


class Goals(NamedTuple):
    """Which rows get a new goal, and the position of the step that gives it, ``[N, 1]``."""

    is_relabelled: torch.Tensor
    positions: torch.Tensor


class _Taken(NamedTuple):
    """The steps that a `Steps` takes from some places ``[N, k]`` on.

    Attributes:
        counts: how many.
        terminated: whether the last of them terminated, if a transform decides that.
    """

    counts: torch.Tensor
    terminated: torch.Tensor | None


class Reading:
    """Works out nodes for one batch. A `Computed` node's function uses it as it would the host's.

    Attributes:
        here: the batch's own rows.
        goals: set it before reading, if the plan relabels.
        most_steps: no row has more steps than this from it on.
    """

    goals: Goals

    def __init__(
        self,
        store: Store,
        index: Index,
        constants: Constants,
        inputs: Inputs,
        moments: Moments | None,
        located: Located,
    ) -> None:
        self.moments = moments
        self.most_steps = index.max_length
        self.here = Places(located.rows.shape, lambda: located.positions, lambda: located.rows)
        self._store = store
        self._index = index
        self._constants = constants
        self._inputs = inputs
        self._located = located
        self._known: dict[Hashable, Any] = {}

    @property
    def episode(self) -> EpisodeEntries:
        assert self._located.episode
        return self._located.episode

    @cached_property
    def env_ids(self) -> torch.Tensor:
        """``[N, 1]``. Padding is in the first spare env, whose position 0 is the null row."""
        return self._located.rows // self._index.max_length

    @cached_property
    def first_stored(self) -> torch.Tensor:
        """``[N, 1]``, the position of the first stored row of each row's episode."""
        oldest = self._index.oldest(self._index.all_cursors)
        return torch.maximum(self.episode.begin, oldest[self.env_ids, 0])

    @cached_property
    def steps(self) -> torch.Tensor:
        """``[N]``, the stored steps from each row on."""
        return (self.episode.steps_stop - self._located.positions)[:, 0]

    @property
    def is_relabelled(self) -> torch.Tensor:
        """``[N]``."""
        return self.goals.is_relabelled[:, 0]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave the first time that this batch was asked for `key`."""
        if key not in self._known:
            self._known[key] = make()
        known: T = self._known[key]
        return known

    def kept(self, node: plan.Node) -> torch.Tensor:
        """The value of `node` at the rows themselves, which is shared and must not be changed."""
        return self.once(node, lambda: self.value(node, self.here))

    def close(self) -> None:
        """Drops what `once` keeps. That refers back to this, and so would hold on to memory."""
        self._known.clear()

    def clip(self, places: Places) -> torch.Tensor:
        """The offsets ``[N, k]`` of places from the batch's rows."""
        return places.positions - self._located.positions

    def checked(self, name: str, result: Any, spec: TensorSpec, count: int) -> torch.Tensor:
        """What a user's function gave, as a tensor ``[count, *spec.shape]``."""
        return self._inputs.values(name, result, spec, (count,))

    def value(self, node: plan.Node, places: Places | torch.Tensor) -> torch.Tensor:
        """A new tensor ``[N, k, *shape]``: `node` at some places, or at offsets ``[N, k]``."""
        if isinstance(places, torch.Tensor):
            places = self.at(self._located.positions + places)
        match node:
            case plan.Column():
                return self._column(node.leaf, places)
            case plan.Computed():
                return node.function(self, places)
            case plan.Scaled():
                values = self.value(node.source, places)
                if fixed := node.statistics.fixed:
                    mean, std = (self._constants.uploaded(x, self._constants.real) for x in fixed)
                    return scale_node(node, values, (mean, std))
                assert self.moments
                return scale_node(node, values, self.once(plan.Scaled, self.moments.mean_and_std))
            case plan.Frames():
                return self._frames(node, places)
            case plan.Chunked():
                return self._chunked(node, places)
            case plan.Sum():
                return self._sum(node, places)
            case plan.Discount():
                return self._discount(node)
            case plan.AfterSteps():
                return self._after_steps(node)
            case plan.AtGoal():
                return self.value(node.source, self.at(self.goals.positions + node.shift))
            case plan.Relabelled():
                stored = self.value(node.stored, places)
                return tensors.assign(stored, self.is_relabelled, self.kept(node.goal))

    def at(self, positions: torch.Tensor, are_ahead: bool = False) -> Places:
        """Positions ``[N, k]``, stopped at the edges of each row's episode.

        Args:
            are_ahead: whether none of them lies before its row, which is quicker.
        """
        first = None if are_ahead else self.first_stored
        clipped = positions.clamp(first, self.episode.last)
        return Places(
            clipped.shape, lambda: clipped, lambda: self._index.rows_of(self.env_ids, clipped)
        )

    def stored_flag(self, places: Places) -> torch.Tensor:
        """`terminated`, as it is stored."""
        endings = self._store.schema.endings
        assert endings
        return self._column(endings.terminated, places)

    def _column(self, leaf: int, places: Places) -> torch.Tensor:
        spec = self._store.record.specs[leaf]
        column = self._store.flat_columns[leaf]
        rows = places.rows
        if rows.is_contiguous():  # which has the faster kernel for wide rows
            values = column.index_select(0, rows.view(-1)).view(places.shape + spec.shape)
        else:
            values = column[rows]
        return values if values.dtype is spec.dtype else values.view(spec.dtype)

    def _around(self, places: Places, offsets: Sequence[int]) -> torch.Tensor:
        """The positions ``[N, k * len(offsets)]`` at those offsets from each place."""
        return (places.positions[..., None] + self._constants.integers(offsets)).flatten(1)

    def _frames(self, node: plan.Frames, places: Places) -> torch.Tensor:
        parts = []
        if node.offsets:
            frames = self.value(node.source, self.at(self._around(places, node.offsets)))
            parts.append(torch.unflatten(frames, 1, (-1, len(node.offsets))))
        if node.newest:
            parts.append(self.value(node.newest, places)[:, :, None])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def _chunked(self, node: plan.Chunked, places: Places) -> torch.Tensor:
        wanted = self._around(places, node.offsets)
        last = self.episode.last if node.takes_last else self.episode.steps_stop - 1
        if node.source is None:
            values = (wanted < self.first_stored) | (wanted > last)
        else:
            values = self.value(node.source, self.at(torch.minimum(wanted, last)))
        return torch.unflatten(values, 1, (-1, len(node.offsets)))

    def _trail(self, steps: plan.Steps) -> Places:
        """For bounded steps: each row, and then the places from it to `limit` rows on.

        So after n steps, column n has the last of them, and column n + 1 the row after it. With no
        steps, as on a final row, both are the row itself.
        """

        def make() -> Places:
            offsets = (0, *range(min(steps.limit, self._index.max_length) + 1))
            return self.at(self._around(self.here, offsets), are_ahead=True)

        return self.once(("trail", steps), make)

    def _stretches(self, steps: plan.Steps, places: Places) -> Iterator[tuple[range, Places]]:
        """The steps from some places on, a few at a time: their numbers, and where they lie."""
        if steps.limit < plan.UNBOUNDED:
            assert places is self.here  # since NStep is the last of the transforms
            trail = self._trail(steps)
            yield range(trail.shape[1] - 2), trail.columns(slice(1, -1))
            return
        stride = max(_REWARDS_AT_ONCE // (places.shape[0] * places.shape[1]), 1)
        for first in range(0, self.most_steps, stride):
            numbers = range(first, min(first + stride, self.most_steps))
            ahead = places.positions[..., None] + self._constants.integers(numbers)
            yield numbers, self.at(ahead.flatten(1), are_ahead=True)

    def _taken(self, steps: plan.Steps, places: Places) -> _Taken:
        return self.once((steps, places), lambda: self._take(steps, places))

    def _take(self, steps: plan.Steps, places: Places) -> _Taken:
        stop = self.episode.last + 1 if steps.takes_last else self.episode.steps_stop
        count = stop - places.positions
        if steps.limit < plan.UNBOUNDED:
            count.clamp_(max=steps.limit)
        if steps.terminated is None:
            return _Taken(count, None)
        terminated = torch.zeros_like(count, dtype=torch.bool)
        for numbers, ahead in self._stretches(steps, places):
            flags = self.value(steps.terminated, ahead).view(*count.shape, -1)
            after = self._constants.integers(range(numbers.start + 1, numbers.stop + 1))
            counts = torch.where(flags, after, plan.UNBOUNDED).amin(2)
            terminated |= counts <= count
            count = torch.minimum(count, counts)
        return _Taken(count, terminated)

    def _sum(self, node: plan.Sum, places: Places) -> torch.Tensor:
        """Unused rewards are replaced and not scaled, since a final row's may be NaN."""
        count = self._taken(node.steps, places).counts
        powers = self._constants.powers(
            node.steps.gamma, min(node.steps.limit, self._index.max_length)
        )
        zero = self._constants.scalar(0, powers.dtype)
        total = None
        for numbers, ahead in self._stretches(node.steps, places):
            rewards = self.value(node.rewards, ahead)
            dtype = torch.float64 if rewards.dtype is torch.float64 else torch.float32
            if not rewards.is_floating_point():
                rewards = rewards.to(powers.dtype)
            rewards = torch.unflatten(rewards, 1, (-1, len(numbers)))
            axes = (1,) * (rewards.ndim - 3)
            is_taken = self._constants.integers(numbers) < count[..., None]
            rewards = torch.where(is_taken.view(is_taken.shape + axes), rewards, zero)
            part = rewards.mul_(powers[numbers.start : numbers.stop].view(-1, *axes)).sum(2)
            total = part if total is None else total.add_(part)
        assert total is not None
        return total.to(dtype)

    def _last_step(self, steps: plan.Steps) -> Places:
        count = self._taken(steps, self.here).counts
        return self.once(("last", steps), lambda: self._trail(steps).anchor_info(count))

    def _has_terminated(self, steps: plan.Steps) -> torch.Tensor:
        """Whether the last step terminated. With no steps, it may be either."""
        terminated = self._taken(steps, self.here).terminated
        if terminated is not None:
            return terminated
        return self.once(("terminated", steps), lambda: self.stored_flag(self._last_step(steps)))

    def _discount(self, node: plan.Discount) -> torch.Tensor:
        steps = node.steps
        most = min(steps.limit, self._index.max_length)
        discounts = self._constants.discounts(steps.gamma, most, node.dtype)
        discount = discounts[self._taken(steps, self.here).counts]
        return discount.masked_fill_(self._has_terminated(steps), 0)

    def _after_steps(self, node: plan.AfterSteps) -> torch.Tensor:
        steps = node.steps
        count, terminated = self._taken(steps, self.here)
        if node.shift:
            return self.value(
                node.source, self._trail(steps).columns(slice(1, None)).anchor_info(count)
            )
        if node.source is steps.terminated:  # known by now, and a user's code is slow
            assert terminated is not None
            return torch.where(count > 0, terminated, self.kept(node.source))
        endings = self._store.schema.endings
        is_stored = isinstance(node.source, plan.Column) and terminated is None
        if is_stored and endings and plan.leaves_copied_by(node.source) == {endings.terminated}:
            return self._has_terminated(steps)
        return self.value(node.source, self._last_step(steps))
