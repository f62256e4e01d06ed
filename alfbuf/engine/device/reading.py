"""Computing the nodes of a plan at the rows of a batch. plan.py says what each node means."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from alfbuf.caching import Memo, cached_property
from alfbuf.engine import plan
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import EpisodeEntries, Index
from alfbuf.engine.device.inputs import Inputs
from alfbuf.engine.device.moments import Moments, scale_node
from alfbuf.engine.device.windows import LocatedRows
from alfbuf.specs import TensorSpec
from alfbuf.store import tensors
from alfbuf.store.store import Store

_REWARDS_AT_ONCE = 2**24


class SourceRows:
    """The rows at which a node is read: for each of a batch's N rows, k rows of its episode.

    Many nodes need only the positions, or only the row numbers. So each is computed at first use.

    Args:
        shape: ``(N, k)``.
        get_positions: Computes the positions, ``[N, k]``.
        get_rows: Computes the row numbers, ``[N, k]``.
    """

    def __init__(
        self,
        shape: Sequence[int],
        get_positions: Callable[[], torch.Tensor],
        get_rows: Callable[[], torch.Tensor],
    ) -> None:
        self.shape = tuple(shape)
        self._get_positions = get_positions
        self._get_rows = get_rows

    @cached_property
    def positions(self) -> torch.Tensor:
        return self._get_positions()

    @cached_property
    def rows(self) -> torch.Tensor:
        return self._get_rows()

    def columns(self, which: slice) -> "SourceRows":
        """Returns the same slice of the k source rows for every row of the batch."""
        row_count, width = self.shape
        shape = (row_count, len(range(width)[which]))
        return SourceRows(shape, lambda: self.positions[:, which], lambda: self.rows[:, which])

    def gather(self, columns: torch.Tensor) -> "SourceRows":
        """Returns one of the k source rows for each row of the batch, by its index ``[N, 1]``."""
        return SourceRows(
            columns.shape,
            lambda: self.positions.gather(1, columns),
            lambda: self.rows.gather(1, columns),
        )


class Goals(NamedTuple):
    """Which rows get a new goal, and the position of the step that gives it, ``[N, 1]``."""

    is_relabelled: torch.Tensor
    positions: torch.Tensor


class _StepsTaken(NamedTuple):
    """The steps that a `Steps` takes from each of some source rows ``[N, k]`` on.

    Attributes:
        counts: The number of steps.
        terminated: Whether the last of them terminated. It is None if the stored flag says that.
    """

    counts: torch.Tensor
    terminated: torch.Tensor | None


class Reading:
    """Computes the values of nodes for one batch of N rows.

    The function of a `Computed` node can use it as it uses the `Reading` of ../reading.py.

    Attributes:
        here: The batch's own rows, ``[N, 1]``.
        goals: The new goals. If the plan relabels, set this before you read any node.
        most_steps: An upper bound on the number of steps from any row to its episode's end.
    """

    goals: Goals

    def __init__(
        self,
        store: Store,
        index: Index,
        constants: Constants,
        inputs: Inputs,
        moments: Moments | None,
        located: LocatedRows,
    ) -> None:
        self.here = SourceRows(located.rows.shape, lambda: located.positions, lambda: located.rows)
        self.most_steps = index.max_length
        self._store = store
        self._index = index
        self._constants = constants
        self._inputs = inputs
        self._moments = moments
        self._located = located
        self.memo = Memo()

    @property
    def episode(self) -> EpisodeEntries:
        """The entries of each row's episode, ``[N, 1]``. The buffer must have episodes."""
        assert self._located.episode
        return self._located.episode

    @cached_property
    def env_ids(self) -> torch.Tensor:
        """Each row's env id, ``[N, 1]``. Padding is in the spare env that has the null row."""
        return self._located.rows // self._index.max_length

    @cached_property
    def first_stored(self) -> torch.Tensor:
        """The position of the first stored row of each row's episode, ``[N, 1]``."""
        oldest = self._index.oldest(self._index.all_cursors)
        return torch.maximum(self.episode.begin, oldest[self.env_ids, 0])

    @cached_property
    def steps(self) -> torch.Tensor:
        """The number of the episode's stored steps from each row on, ``[N]``."""
        return (self.episode.steps_stop - self._located.positions)[:, 0]

    @property
    def is_relabelled(self) -> torch.Tensor:
        """Which rows get a new goal, ``[N]``."""
        return self.goals.is_relabelled[:, 0]

    def kept(self, node: plan.Node) -> torch.Tensor:
        """Returns the value of `node` at the rows themselves. It is cached, so do not change it."""
        return self.memo.once(node, lambda: self.value(node, self.here))

    def close(self) -> None:
        """Empties the cache, which refers back to this object and would hold on to memory."""
        self.memo.clear()

    def clip(self, sources: SourceRows) -> torch.Tensor:
        """Returns the offsets ``[N, k]`` of `sources`, which lie within the episodes already."""
        return sources.positions - self._located.positions

    def checked(self, name: str, result: object, spec: TensorSpec, count: int) -> torch.Tensor:
        """Converts what a user's function returned to a tensor ``[count, *spec.shape]``."""
        return self._inputs.values(name, result, spec, (count,))

    def at(self, positions: torch.Tensor, are_ahead: bool = False) -> SourceRows:
        """Returns the rows at `positions`, ``[N, k]``, clamped to the edges of each row's episode.

        `are_ahead` says that no position lies before its row of the batch, which saves operations.
        """
        first = None if are_ahead else self.first_stored
        clamped = positions.clamp(first, self.episode.last)
        return SourceRows(
            clamped.shape, lambda: clamped, lambda: self._index.rows_of(self.env_ids, clamped)
        )

    def stored_terminated(self, sources: SourceRows) -> torch.Tensor:
        """Returns the flag `terminated` at `sources`, as it is stored."""
        endings = self._store.schema.endings
        assert endings
        return self._column(endings.terminated, sources)

    def value(self, node: plan.Node, sources: SourceRows | torch.Tensor) -> torch.Tensor:
        """Returns a new tensor ``[N, k, *shape]`` with the values of `node` at `sources`.

        `sources` may also be a tensor of offsets, ``[N, k]``.
        """
        if isinstance(sources, torch.Tensor):
            sources = self.at(self._located.positions + sources)
        match node:
            case plan.Column():
                return self._column(node.leaf, sources)
            case plan.Computed():
                return node.function(self, sources)
            case plan.Scaled():
                values = self.value(node.source, sources)
                return scale_node(node, values, self._mean_and_std(node.statistics))
            case plan.Frames():
                return self._frames(node, sources)
            case plan.Chunked():
                return self._chunked(node, sources)
            case plan.Sum():
                return self._sum(node, sources)
            case plan.Discount():
                return self._discount(node)
            case plan.AfterSteps():
                return self._after_steps(node)
            case plan.AtGoal():
                return self.value(node.source, self.at(self.goals.positions + node.shift))
            case plan.Relabelled():
                stored = self.value(node.stored, sources)
                return tensors.assign(stored, self.is_relabelled, self.kept(node.goal))

    def _column(self, leaf: int, sources: SourceRows) -> torch.Tensor:
        spec = self._store.record.specs[leaf]
        column = self._store.flat_columns[leaf]
        rows = sources.rows
        if rows.is_contiguous():  # `index_select` has the faster kernel for wide rows.
            values = column.index_select(0, rows.view(-1)).view(sources.shape + spec.shape)
        else:
            values = column[rows]
        return values if values.dtype is spec.dtype else values.view(spec.dtype)

    def _mean_and_std(self, statistics: plan.Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        if not statistics.fixed:
            assert self._moments
            return self.memo.once(plan.Scaled, self._moments.mean_and_std)
        means, stds = statistics.fixed
        real = self._constants.real
        return self._constants.uploaded(means, real), self._constants.uploaded(stds, real)

    def _frames(self, node: plan.Frames, sources: SourceRows) -> torch.Tensor:
        parts = []
        if node.offsets:
            frames = self.value(node.source, self.at(self._positions_near(sources, node.offsets)))
            parts.append(torch.unflatten(frames, 1, (-1, len(node.offsets))))
        if node.newest:
            parts.append(self.value(node.newest, sources)[:, :, None])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def _chunked(self, node: plan.Chunked, sources: SourceRows) -> torch.Tensor:
        wanted = self._positions_near(sources, node.offsets)
        last_step = self.episode.last if node.takes_last else self.episode.steps_stop - 1
        if node.source is None:
            values = (wanted < self.first_stored) | (wanted > last_step)
        else:
            values = self.value(node.source, self.at(torch.minimum(wanted, last_step)))
        return torch.unflatten(values, 1, (-1, len(node.offsets)))

    def _sum(self, node: plan.Sum, sources: SourceRows) -> torch.Tensor:
        counts = self._steps_taken(node.steps, sources).counts
        powers = self._constants.powers(node.steps.gamma, self._most_steps_of(node.steps))
        zero = self._constants.scalar(0, powers.dtype)
        total = None
        for offsets, ahead in self._steps_in_chunks(node.steps, sources):
            rewards = self.value(node.rewards, ahead)
            result_dtype = plan.real_dtype(rewards.dtype)
            if not rewards.is_floating_point():
                rewards = rewards.to(powers.dtype)
            rewards = torch.unflatten(rewards, 1, (-1, len(offsets)))  # [N, k, steps, *shape]
            reward_axes = (1,) * (rewards.ndim - 3)
            # Unused rewards are replaced and not multiplied by 0, since a final row's may be NaN.
            is_taken = self._constants.integers(offsets) < counts[..., None]
            rewards = torch.where(is_taken.view(is_taken.shape + reward_axes), rewards, zero)
            discounts = powers[offsets.start : offsets.stop].view(-1, *reward_axes)
            part = rewards.mul_(discounts).sum(2)
            total = part if total is None else total.add_(part)
        assert total is not None
        return total.to(result_dtype)

    def _discount(self, node: plan.Discount) -> torch.Tensor:
        steps = node.steps
        by_count = self._constants.discounts(steps.gamma, self._most_steps_of(steps), node.dtype)
        discounts = by_count[self._steps_taken(steps, self.here).counts]
        return discounts.masked_fill_(self._last_step_terminated(steps), 0)

    def _after_steps(self, node: plan.AfterSteps) -> torch.Tensor:
        steps = node.steps
        counts, terminated = self._steps_taken(steps, self.here)
        if node.shift:
            after_last_step = self._rows_by_count(steps).columns(slice(1, None)).gather(counts)
            return self.value(node.source, after_last_step)
        if node.source is steps.terminated:  # It is known by now, and a user's code is slow.
            assert terminated is not None
            return torch.where(counts > 0, terminated, self.kept(node.source))
        if terminated is None and self._is_stored_terminated(node.source):
            return self._last_step_terminated(steps)  # `Discount` shares this read.
        return self.value(node.source, self._last_step(steps))

    def _is_stored_terminated(self, node: plan.Node) -> bool:
        endings = self._store.schema.endings
        return bool(endings and isinstance(node, plan.Column) and node.leaf == endings.terminated)

    def _positions_near(self, sources: SourceRows, offsets: Sequence[int]) -> torch.Tensor:
        """Returns the positions at `offsets` from each source row, ``[N, k * len(offsets)]``."""
        return (sources.positions[..., None] + self._constants.integers(offsets)).flatten(1)

    def _most_steps_of(self, steps: plan.Steps) -> int:
        return min(steps.limit, self._index.max_length)

    def _rows_by_count(self, steps: plan.Steps) -> SourceRows:
        """Returns the rows at the offsets ``0, 0, 1, 2, ..., limit``, for steps with a limit.

        If n steps are taken, column n holds the last of them, and column n + 1 the row after it. If
        none is taken, as on a final row, both columns hold the row itself.
        """

        def find() -> SourceRows:
            offsets = (0, *range(self._most_steps_of(steps) + 1))
            return self.at(self._positions_near(self.here, offsets), are_ahead=True)

        return self.memo.once(("rows by count", steps), find)

    def _steps_in_chunks(
        self, steps: plan.Steps, sources: SourceRows
    ) -> Iterator[tuple[range, SourceRows]]:
        """Yields the offsets and the rows of all steps that may be taken from `sources` on.

        Steps with no limit come a chunk at a time, which bounds the memory that they take.
        """
        if steps.limit < plan.UNBOUNDED:
            assert sources is self.here  # No transform can follow NStep, and read it elsewhere.
            offsets = range(self._most_steps_of(steps))
            yield offsets, self._rows_by_count(steps).columns(slice(1, -1))
            return
        row_count, width = sources.shape
        chunk_size = max(_REWARDS_AT_ONCE // (row_count * width), 1)
        for first in range(0, self.most_steps, chunk_size):
            offsets = range(first, min(first + chunk_size, self.most_steps))
            yield offsets, self.at(self._positions_near(sources, offsets), are_ahead=True)

    def _steps_taken(self, steps: plan.Steps, sources: SourceRows) -> _StepsTaken:
        return self.memo.once((steps, sources), lambda: self._count_steps(steps, sources))

    def _count_steps(self, steps: plan.Steps, sources: SourceRows) -> _StepsTaken:
        stop = self.episode.last + 1 if steps.takes_last else self.episode.steps_stop
        counts = stop - sources.positions
        if steps.limit < plan.UNBOUNDED:
            counts.clamp_(max=steps.limit)
        if steps.terminated is None:
            return _StepsTaken(counts, None)

        terminated = torch.zeros_like(counts, dtype=torch.bool)
        for offsets, ahead in self._steps_in_chunks(steps, sources):
            flags = self.value(steps.terminated, ahead).view(*counts.shape, -1)
            counts_if_last = self._constants.integers(range(offsets.start + 1, offsets.stop + 1))
            counts_to_flag = torch.where(flags, counts_if_last, plan.UNBOUNDED).amin(2)
            terminated |= counts_to_flag <= counts
            counts = torch.minimum(counts, counts_to_flag)
        return _StepsTaken(counts, terminated)

    def _last_step(self, steps: plan.Steps) -> SourceRows:
        counts = self._steps_taken(steps, self.here).counts
        return self.memo.once(
            ("last step", steps), lambda: self._rows_by_count(steps).gather(counts)
        )

    def _last_step_terminated(self, steps: plan.Steps) -> torch.Tensor:
        """Says whether the last step terminated, ``[N, 1]``. With no steps, it may say either."""
        terminated = self._steps_taken(steps, self.here).terminated
        if terminated is not None:
            return terminated
        return self.memo.once(
            ("terminated", steps), lambda: self.stored_terminated(self._last_step(steps))
        )
