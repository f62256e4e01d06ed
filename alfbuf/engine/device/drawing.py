"""Drawing anchors: among the rows of intervals, or by a weight for each row."""

from typing import NamedTuple, Protocol

import torch

from alfbuf.engine.device import randomness
from alfbuf.engine.device.anchors import Interval
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import Index
from alfbuf.engine.device.randomness import Generator

# Weights are summed in blocks of FANOUT, and those sums again, until few enough are left to choose
# among at once. float32 has the bits for about a thousand, and float64 for any number.
FANOUT = 32
_WIDEST_CHOICE = {torch.float32: 2**10, torch.float64: 2**40}


class Found(NamedTuple):
    """Some rows ``[groups, size]``, with their positions if those are known already."""

    rows: torch.Tensor
    positions: torch.Tensor | None


class Candidates(Protocol):
    """The valid anchors of each group of envs, at one moment.

    Attributes:
        masses: ``[groups, 1]``, the sum of their weights.
        numbers_per_draw: how many random numbers one anchor takes.
    """

    masses: torch.Tensor
    numbers_per_draw: int

    def draw(self, numbers: torch.Tensor) -> Found:
        """Anchors, for `numbers`, ``[numbers_per_draw, groups, size]``.

        In a group that has no mass, they are any rows or spare rows.
        """

    def weights_at(self, rows: torch.Tensor) -> torch.Tensor | None:
        """Those of valid anchors ``[groups, size]``. None if each weighs 1."""

    def holds(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Whether some stored rows are among them."""


class WholeIntervals:
    """Every row in each env's interval, with equal weights. It takes no look at the rows."""

    numbers_per_draw = 1

    def __init__(self, index: Index, interval: Interval, groups: int) -> None:
        self._index = index
        self._low = index.oldest(index.cursors) if interval.low is None else interval.low
        self._high = torch.maximum(interval.high, self._low)
        self._running = (self._high - self._low).view(groups, -1).cumsum(1)
        self.masses = self._running[:, -1:]
        # From an anchor's rank in its group to its position.
        self._to_position = self._high.view(groups, -1) - self._running
        self._limits = self.masses.clamp(min=1)
        self._all_but_last = self._running[:, :-1].contiguous()

    def draw(self, numbers: torch.Tensor) -> Found:
        groups, envs = self._running.shape
        ranks = randomness.below(numbers[0], self._limits)
        if envs == 1:
            positions = ranks + self._to_position
            return Found(self._index.rows_in(self._index.cursors, positions), positions)
        env_ids = torch.searchsorted(self._all_but_last, ranks, right=True)
        positions = ranks + self._to_position.gather(1, env_ids)
        if groups > 1:
            env_ids += self._index.env_ids[::envs, None]
        return Found(self._index.rows_of(env_ids, positions), positions)

    def weights_at(self, rows: torch.Tensor) -> None:
        return None

    def holds(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        env_ids = rows // self._index.max_length
        return (self._low[env_ids, 0] <= positions) & (positions < self._high[env_ids, 0])


class WeightedRows:
    """Any rows, in proportion to their weights.

    Args:
        is_valid: ``[envs, max_length]``.
        weights: for each row, or None if each weighs 1. With weights, it is good for one call.
    """

    def __init__(
        self,
        is_valid: torch.Tensor,
        weights: torch.Tensor | None,
        groups: int,
        generator: Generator,
        constants: Constants,
    ) -> None:
        real = constants.real
        self._is_valid = is_valid.view(-1)
        self._weights = weights
        self._generator = generator
        self._real = real
        self._group_size = is_valid.numel() // groups
        depth = 1
        while self._group_size > FANOUT**depth * _WIDEST_CHOICE[real]:
            depth += 1
        level = is_valid.view(groups, -1)
        padding = -self._group_size % FANOUT**depth
        if weights is not None:
            padded = constants.scratch((groups, self._group_size + padding))
            valid_weights = padded[:, : self._group_size]
            torch.mul(weights[: is_valid.numel()].view(groups, -1), level, out=valid_weights)
            level = padded
        elif padding:
            level = torch.constant_pad_nd(level, (0, padding))
        self._blocks = []  # ``[groups, blocks, FANOUT]`` for each level, from the rows up
        for _ in range(depth):
            self._blocks.append(level.view(groups, -1, FANOUT))
            level = self._blocks[-1].sum(2, dtype=real)
        self.masses = level.sum(1, keepdim=True)
        self._running = _running_sums(level, self.masses)
        self.numbers_per_draw = depth + 1

    def draw(self, numbers: torch.Tensor) -> Found:
        fractions = self._generator.fractions(numbers)
        chosen = _choose(self._running, fractions[0])
        for blocks, fraction in zip(reversed(self._blocks), fractions[1:], strict=True):
            children = blocks.gather(1, chosen[..., None].expand(-1, -1, FANOUT))
            running = _running_sums(children, children.sum(2, keepdim=True, dtype=self._real))
            child = _choose(running, fraction[..., None])[..., 0]
            chosen = child.add_(chosen, alpha=FANOUT)
        if len(chosen) > 1:
            first_rows = torch.arange(
                0, len(self._is_valid), self._group_size, device=chosen.device
            )
            chosen += first_rows[:, None]
        return Found(chosen, None)

    def weights_at(self, rows: torch.Tensor) -> torch.Tensor | None:
        return None if self._weights is None else self._weights[rows]

    def holds(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self._is_valid[rows]


def _running_sums(weights: torch.Tensor, totals: torch.Tensor) -> torch.Tensor:
    """Sums along the last axis that stand still wherever a weight is 0.

    A GPU adds in no fixed order. Rounding could then make a sum rise at an invalid row, which would
    be drawn. Adding twice the total and taking it away rounds the weights so that sums are exact.
    """
    return torch.add(weights, totals, alpha=2).sub_(totals, alpha=2).cumsum(-1)


def _choose(running: torch.Tensor, fractions: torch.Tensor) -> torch.Tensor:
    """The indices at which running sums first reach these fractions of their totals."""
    return torch.searchsorted(running, fractions * running[..., -1:])
