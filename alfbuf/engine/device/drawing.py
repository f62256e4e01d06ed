"""Two ways to draw among the valid anchors: uniformly from whole intervals, or by weight."""

from typing import NamedTuple, Protocol

import torch

from alfbuf.engine.device import randomness
from alfbuf.engine.device.anchors import Interval
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import Index
from alfbuf.engine.device.randomness import Generator

FANOUT = 32  # The number of children of each node in the sum tree of `WeightedRows`.
# The most nodes that the top level of that tree may have. A draw chooses among them at once, and
# float32 is precise enough for about a thousand.
_MOST_TOP_NODES = {torch.float32: 2**10, torch.float64: 2**40}


class DrawnRows(NamedTuple):
    """Row numbers ``[groups, size]``, and their positions if those came at no cost."""

    rows: torch.Tensor
    positions: torch.Tensor | None


class Candidates(Protocol):
    """The valid anchors of each group of envs at one moment, with a weight for each.

    Attributes:
        masses: The sum of the weights in each group, ``[groups, 1]``.
        numbers_per_draw: The count of random numbers that it takes to draw one anchor.
    """

    masses: torch.Tensor
    numbers_per_draw: int

    def draw(self, numbers: torch.Tensor) -> DrawnRows:
        """Draws anchors with the random `numbers`, ``[numbers_per_draw, groups, size]``.

        In a group whose mass is 0, the results are arbitrary rows, which are safe to look up.
        """

    def weights_at(self, rows: torch.Tensor) -> torch.Tensor | None:
        """Returns the weights of some valid anchors, or None if every anchor weighs 1."""

    def holds(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Says which of some stored rows are among the candidates."""


class WholeIntervals:
    """The `Candidates` for intervals that have no holes, in which every row weighs 1.

    It needs only the cursors. The anchors of a group are numbered env by env, and a draw picks one
    of those *ranks*.
    """

    numbers_per_draw = 1

    def __init__(self, index: Index, interval: Interval, groups: int) -> None:
        self._index = index
        self._low = index.oldest(index.cursors) if interval.low is None else interval.low
        self._high = torch.maximum(interval.high, self._low)
        # For each env, this is the rank after that of its last anchor.
        self._rank_stops = (self._high - self._low).view(groups, -1).cumsum(1)
        self.masses = self._rank_stops[:, -1:]
        self._rank_to_position = self._high.view(groups, -1) - self._rank_stops
        self._rank_limits = self.masses.clamp(min=1)
        self._env_boundaries = self._rank_stops[:, :-1].contiguous()

    def draw(self, numbers: torch.Tensor) -> DrawnRows:
        groups, envs_per_group = self._rank_stops.shape
        ranks = randomness.below(numbers[0], self._rank_limits)
        if envs_per_group == 1:
            positions = ranks + self._rank_to_position
            return DrawnRows(self._index.rows_in(self._index.cursors, positions), positions)
        env_ids = torch.searchsorted(self._env_boundaries, ranks, right=True)
        positions = ranks + self._rank_to_position.gather(1, env_ids)
        if groups > 1:  # So far, the ids were counted from each group's first env.
            env_ids += self._index.env_ids[::envs_per_group, None]
        return DrawnRows(self._index.rows_of(env_ids, positions), positions)

    def weights_at(self, rows: torch.Tensor) -> None:
        return None

    def holds(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        env_ids = rows // self._index.max_length
        return (self._low[env_ids, 0] <= positions) & (positions < self._high[env_ids, 0])


class WeightedRows:
    """The `Candidates` for any set of rows, with any weights.

    It builds a shallow sum tree over each group's rows. A draw chooses a node of the top level, and
    then one child at each level below, in proportion to their sums.

    Args:
        is_valid: Which slots hold valid anchors, ``[envs, max_length]``.
        weights: The weight of each row, or None if each weighs 1. With weights, the tree lies in
            scratch memory, so it serves only the current call.
        groups: The number of groups.
        generator: The buffer's generator.
        constants: The buffer's constants.
    """

    def __init__(
        self,
        is_valid: torch.Tensor,
        weights: torch.Tensor | None,
        groups: int,
        generator: Generator,
        constants: Constants,
    ) -> None:
        self._is_valid = is_valid.view(-1)
        self._weights = weights
        self._generator = generator
        self._real = constants.real
        self._rows_per_group = is_valid.numel() // groups
        depth = 1
        while self._rows_per_group > FANOUT**depth * _MOST_TOP_NODES[self._real]:
            depth += 1
        self.numbers_per_draw = depth + 1

        level = self._bottom_level(groups, depth, constants)
        self._levels = []  # Each is [groups, parents, FANOUT]. The first holds the rows.
        for _ in range(depth):
            children = level.view(groups, -1, FANOUT)
            self._levels.append(children)
            level = children.sum(2, dtype=self._real)
        self.masses = level.sum(1, keepdim=True)
        self._top_running_sums = _running_sums(level, self.masses)

    def draw(self, numbers: torch.Tensor) -> DrawnRows:
        fractions = self._generator.fractions(numbers)
        nodes = _choose(self._top_running_sums, fractions[0])
        for level, fraction in zip(reversed(self._levels), fractions[1:], strict=True):
            children = level.gather(1, nodes[..., None].expand(-1, -1, FANOUT))
            totals = children.sum(2, keepdim=True, dtype=self._real)
            child = _choose(_running_sums(children, totals), fraction[..., None])[..., 0]
            nodes = child.add_(nodes, alpha=FANOUT)
        groups = len(nodes)
        if groups > 1:  # So far, the rows were counted from each group's first row.
            row_count = len(self._is_valid)
            first_rows = torch.arange(0, row_count, self._rows_per_group, device=nodes.device)
            nodes += first_rows[:, None]
        return DrawnRows(nodes, None)

    def weights_at(self, rows: torch.Tensor) -> torch.Tensor | None:
        return None if self._weights is None else self._weights[rows]

    def holds(self, rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self._is_valid[rows]

    def _bottom_level(self, groups: int, depth: int, constants: Constants) -> torch.Tensor:
        """Returns each group's weights, with 0 for invalid rows, padded to fill whole subtrees."""
        is_valid = self._is_valid.view(groups, -1)
        padding = -self._rows_per_group % FANOUT**depth
        if self._weights is None:
            return torch.constant_pad_nd(is_valid, (0, padding)) if padding else is_valid
        weights = self._weights[: is_valid.numel()].view(groups, -1)
        padded = constants.scratch((groups, self._rows_per_group + padding))
        torch.mul(weights, is_valid, out=padded[:, : self._rows_per_group])
        return padded


def _running_sums(weights: torch.Tensor, totals: torch.Tensor) -> torch.Tensor:
    """Returns cumulative sums along the last axis that never rise at a weight of 0.

    A GPU adds in no fixed order. Rounding could then make a sum rise at an invalid row, which would
    be drawn. Adding twice the total and taking it away rounds the weights so that sums are exact.
    """
    return torch.add(weights, totals, alpha=2).sub_(totals, alpha=2).cumsum(-1)


def _choose(running_sums: torch.Tensor, fractions: torch.Tensor) -> torch.Tensor:
    """Returns the indices at which cumulative sums first reach these fractions of their totals."""
    return torch.searchsorted(running_sums, fractions * running_sums[..., -1:])
