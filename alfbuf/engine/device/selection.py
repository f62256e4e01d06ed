"""A selector's draw: which anchors a batch gets, and with what chance."""

from typing import NamedTuple

import torch

from alfbuf.caching import cached_property
from alfbuf.engine.device import anchors
from alfbuf.engine.device.drawing import Candidates, Found, WeightedRows, WholeIntervals
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.plan import Plan


class AnchorInfos(NamedTuple):
    """The anchors of one batch. Each tensor is ``[groups, size]``, or broadcasts to that.

    Attributes:
        found: in a group with nothing to draw, they are not anchors.
        has_anchors: whether the group has something to draw.
        weights: an anchor's chance is its weight over its mass. None stands for 1.
        numbers: ``[count, groups, size]``, more random numbers for each anchor.
    """

    found: Found
    has_anchors: torch.Tensor
    weights: torch.Tensor | None
    masses: torch.Tensor
    numbers: torch.Tensor


class Given(NamedTuple):
    """Anchors ``[groups, size]`` that a caller names. Those that are not valid are drawn anew."""

    env_ids: torch.Tensor
    positions: torch.Tensor


class Selection:
    """The valid anchors for one plan, at one moment. Tensors are made when first needed."""

    def __init__(self, state: DeviceState, plan: Plan, may_have_drops: bool) -> None:
        self._index = state.index
        self._constants = state.constants
        self._generator = state.generator
        self._priorities = state.priorities if plan.choice.beta else None
        self._plan = plan
        self._may_have_drops = may_have_drops

    @cached_property
    def candidates(self) -> Candidates:
        """All valid anchors, with the selector's weights."""
        return self._candidates(self._priorities.weights if self._priorities else None, None)

    def has_anchors(self) -> torch.Tensor:
        """bool ``[groups, 1]``."""
        masses = self.candidates.masses
        return masses >= self._priorities.smallest_mass if self._priorities else masses > 0

    def has_priorities(self) -> torch.Tensor:
        """bool ``[groups, 1]``: whether an anchor would weigh more than 0, but for rounding."""
        assert self._priorities
        bases = self._priorities.table[0] + self._priorities.shifts[1]
        return self._candidates(bases.sign_(), None).masses > 0

    def draw(
        self, size: int, more_numbers: int, given: Given | None = None
    ) -> tuple[AnchorInfos, torch.Tensor | None]:
        """Picks `size` anchors for each group. Also says which of the given ones were valid."""
        base = self.candidates
        shares = [
            self._candidates(None, self._constants.setting(share.steps, torch.int64))
            for share in self._plan.choice.shares
        ]
        counts = [more_numbers, base.numbers_per_draw]
        counts += [1 + share.numbers_per_draw for share in shares]
        shape = sum(counts), self._plan.groups, size
        numbers = self._generator.next_call(shape[0] * shape[1] * shape[2]).view(shape)
        spare_numbers, base_numbers, *share_numbers = torch.split(numbers, counts)

        found = base.draw(base_numbers)
        ratios = []
        is_free = torch.ones_like(found.rows, dtype=torch.bool) if shares else None
        for share, candidates, own in zip(
            self._plan.choice.shares, shares, share_numbers, strict=True
        ):
            assert is_free is not None
            ratios.append(self._constants.setting(share.ratio) * (candidates.masses > 0))
            is_taken = _spread(is_free, ratios[-1], self._generator.fractions(own[0, :, :1]))
            found = self._mixed(is_taken, candidates.draw(own[1:]), found)
            is_free = is_free & ~is_taken

        are_valid = None
        if given:
            rows, are_valid = self._look_up(given)
            found = self._mixed(are_valid, Found(rows, given.positions), found)

        weights = base.weights_at(found.rows)
        masses = base.masses
        if shares:
            weights = self._mixed_probabilities(found, weights, shares, ratios)
            masses = self._constants.scalar(1, self._constants.real)
        return AnchorInfos(found, self.has_anchors(), weights, masses, spare_numbers), are_valid

    def _candidates(self, weights: torch.Tensor | None, newest: torch.Tensor | None) -> Candidates:
        index = self._index
        rule = self._plan.rule
        groups = self._plan.groups
        interval = anchors.interval_of(index, rule, newest)
        if weights is None and not anchors.has_holes(rule, self._may_have_drops):
            return WholeIntervals(index, interval, groups)
        is_valid = anchors.valid_rows(index, rule, interval, self._may_have_drops)
        return WeightedRows(is_valid, weights, groups, self._generator, self._constants)

    def _look_up(self, given: Given) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows of a caller's anchors, and which of them are valid."""
        index = self._index
        env_ids = given.env_ids.clamp(0, index.envs - 1)
        rows = index.rows_of(env_ids, given.positions)
        is_stored = (env_ids == given.env_ids) & (given.positions < index.cursors.next[env_ids, 0])
        is_stored &= given.positions >= index.oldest(index.cursors)[env_ids, 0]
        return rows, is_stored & self.candidates.holds(rows, given.positions)

    def _mixed(self, is_first: torch.Tensor, first: Found, second: Found) -> Found:
        first_positions = self._index.positions_at(*first)
        second_positions = self._index.positions_at(*second)
        rows = torch.where(is_first, first.rows, second.rows)
        return Found(rows, torch.where(is_first, first_positions, second_positions))

    def _mixed_probabilities(
        self,
        found: Found,
        weights: torch.Tensor | None,
        shares: list[Candidates],
        ratios: list[torch.Tensor],
    ) -> torch.Tensor:
        """Each anchor's chance, with the shares mixed in from the innermost on."""
        real = self._constants.real
        positions = self._index.positions_at(*found)
        probabilities = (1 if weights is None else weights) / self.candidates.masses.to(real)
        for share, ratio in zip(reversed(shares), reversed(ratios), strict=True):
            own_probability = share.holds(found.rows, positions) / share.masses.to(real).clamp(
                min=1
            )
            probabilities = (1 - ratio) * probabilities + ratio * own_probability
        return probabilities


def _spread(is_free: torch.Tensor, ratio: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """The share `ratio` of each group's free places, evenly spread from a random `start`.

    So a share is exact but for its rounding, which is fair.
    """
    free_so_far = is_free.cumsum(1)
    taken_so_far = (free_so_far * ratio + start).floor_()
    return is_free & (taken_so_far > ((free_so_far - 1) * ratio + start).floor_())
