"""Drawing the anchors of a batch by a plan's `DrawRule`, and finding the probability of each."""

import math
from typing import NamedTuple

import torch

from alfbuf.caching import cached_property
from alfbuf.engine.device import anchors
from alfbuf.engine.device.drawing import Candidates, DrawnRows, WeightedRows, WholeIntervals
from alfbuf.engine.device.state import DeviceState
from alfbuf.engine.plan import Plan


class GivenAnchors(NamedTuple):
    """Anchors ``[groups, size]`` that a caller names. They need not be valid, or even stored."""

    env_ids: torch.Tensor
    positions: torch.Tensor


class DrawnAnchors(NamedTuple):
    """The anchors of one batch. Each tensor is ``[groups, size]``, or broadcasts to that.

    Attributes:
        rows: Their row numbers. In a group that has no valid anchor, these are arbitrary.
        positions: Their positions, or None if those still have to be looked up.
        has_anchors: Whether the group has a valid anchor.
        weights: Their weights, or None if each weighs 1.
        masses: The number that an anchor's weight is divided by to give its probability.
        spare_numbers: Further random numbers for each anchor, ``[count, groups, size]``.
        were_given: Which given anchors were valid and so were kept, or None if none were given.
    """

    rows: torch.Tensor
    positions: torch.Tensor | None
    has_anchors: torch.Tensor
    weights: torch.Tensor | None
    masses: torch.Tensor
    spare_numbers: torch.Tensor
    were_given: torch.Tensor | None


class _ShareCandidates(NamedTuple):
    """One `Share` of a batch: its recent anchors, and its ratio, which is 0 where it has none."""

    candidates: Candidates
    ratio: torch.Tensor


class AnchorSampler:
    """Draws anchors for one plan. It is good until the index changes."""

    def __init__(self, state: DeviceState, plan: Plan, may_have_drops: bool) -> None:
        self._index = state.index
        self._constants = state.constants
        self._generator = state.generator
        self._priorities = state.priorities if plan.draw_rule.beta else None
        self.plan = plan
        self._may_have_drops = may_have_drops

    @cached_property
    def candidates(self) -> Candidates:
        """All the valid anchors, with the weights that the plan draws by."""
        weights = self._priorities.weights if self._priorities else None
        return self._find_candidates(weights, newest=None)

    def has_anchors(self) -> torch.Tensor:
        """Says which groups have enough mass to draw from, as bool ``[groups, 1]``."""
        masses = self.candidates.masses
        return masses >= self._priorities.smallest_mass if self._priorities else masses > 0

    def has_positive_priorities(self) -> torch.Tensor:
        """Says which groups ``[groups, 1]`` have a valid anchor with ``priority + eps > 0``.

        Such a group can still fail `has_anchors`, if its weights are too small or too large to sum.
        """
        assert self._priorities
        bases = self._priorities.priorities + self._priorities.eps
        return self._find_candidates(bases.sign_(), newest=None).masses > 0

    def draw(self, size: int, spare_count: int, given: GivenAnchors | None = None) -> DrawnAnchors:
        """Draws `size` anchors for each group.

        Args:
            size: The number of anchors for each group.
            spare_count: How many further random numbers each anchor needs.
            given: Anchors that replace the drawn ones wherever they are valid.
        """
        base = self.candidates
        shares = self._find_shares()
        # A share takes one more number than its draws do, to choose its places in the batch.
        counts = [spare_count, base.numbers_per_draw]
        counts += [1 + share.candidates.numbers_per_draw for share in shares]
        shape = (sum(counts), self.plan.groups, size)
        numbers = self._generator.next_call(math.prod(shape)).view(shape)
        spare_numbers, base_numbers, *share_numbers = torch.split(numbers, counts)

        drawn = base.draw(base_numbers)
        if shares:
            drawn = self._mix_in_shares(drawn, shares, share_numbers)
        were_given = None
        if given:
            given_rows, were_given = self._look_up(given)
            drawn = self._where(were_given, DrawnRows(given_rows, given.positions), drawn)

        weights = base.weights_at(drawn.rows)
        masses = base.masses
        if shares:
            weights = self._mixed_probabilities(drawn, weights, shares)
            masses = self._constants.scalar(1, self._constants.real)
        return DrawnAnchors(
            rows=drawn.rows,
            positions=drawn.positions,
            has_anchors=self.has_anchors(),
            weights=weights,
            masses=masses,
            spare_numbers=spare_numbers,
            were_given=were_given,
        )

    def _find_candidates(
        self, weights: torch.Tensor | None, newest: torch.Tensor | None
    ) -> Candidates:
        """Returns the valid anchors, among each env's `newest` rows if that number is given."""
        index = self._index
        rule = self.plan.rule
        groups = self.plan.groups
        interval = anchors.interval_of(index, rule, newest)
        if weights is None and not anchors.has_holes(rule, self._may_have_drops):
            return WholeIntervals(index, interval, groups)
        is_valid = anchors.valid_rows(index, rule, interval, self._may_have_drops)
        return WeightedRows(is_valid, weights, groups, self._generator, self._constants)

    def _find_shares(self) -> list[_ShareCandidates]:
        shares = []
        for share in self.plan.draw_rule.shares:
            newest = self._constants.setting(share.steps, torch.int64)
            candidates = self._find_candidates(None, newest)
            ratio = self._constants.setting(share.ratio) * (candidates.masses > 0)
            shares.append(_ShareCandidates(candidates, ratio))
        return shares

    def _mix_in_shares(
        self, drawn: DrawnRows, shares: list[_ShareCandidates], share_numbers: list[torch.Tensor]
    ) -> DrawnRows:
        """Lets each share in turn replace some of the anchors that no earlier share replaced."""
        is_free = torch.ones_like(drawn.rows, dtype=torch.bool)
        for share, numbers in zip(shares, share_numbers, strict=True):
            start = self._generator.fractions(numbers[0, :, :1])
            is_taken = _spread_evenly(is_free, share.ratio, start)
            drawn = self._where(is_taken, share.candidates.draw(numbers[1:]), drawn)
            is_free = is_free & ~is_taken
        return drawn

    def _mixed_probabilities(
        self, drawn: DrawnRows, weights: torch.Tensor | None, shares: list[_ShareCandidates]
    ) -> torch.Tensor:
        """Returns the probability that one draw gives each anchor, with the shares mixed in."""
        real = self._constants.real
        positions = self._index.positions_at(drawn.rows, drawn.positions)
        probabilities = (1 if weights is None else weights) / self.candidates.masses.to(real)
        for candidates, ratio in reversed(shares):
            share_size = candidates.masses.to(real).clamp(min=1)
            probability_in_share = candidates.holds(drawn.rows, positions) / share_size
            probabilities = (1 - ratio) * probabilities + ratio * probability_in_share
        return probabilities

    def _look_up(self, given: GivenAnchors) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the row numbers of a caller's anchors, and which of them are valid."""
        index = self._index
        env_ids = given.env_ids.clamp(0, index.envs - 1)
        rows = index.rows_of(env_ids, given.positions)
        is_stored = (env_ids == given.env_ids) & (given.positions < index.cursors.next[env_ids, 0])
        is_stored &= given.positions >= index.oldest(index.cursors)[env_ids, 0]
        return rows, is_stored & self.candidates.holds(rows, given.positions)

    def _where(self, condition: torch.Tensor, chosen: DrawnRows, other: DrawnRows) -> DrawnRows:
        """Does `torch.where` on both the rows and their positions."""
        chosen_positions = self._index.positions_at(chosen.rows, chosen.positions)
        other_positions = self._index.positions_at(other.rows, other.positions)
        return DrawnRows(
            torch.where(condition, chosen.rows, other.rows),
            torch.where(condition, chosen_positions, other_positions),
        )


def _spread_evenly(is_free: torch.Tensor, ratio: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Chooses the fraction `ratio` of each group's free places ``[groups, size]``, evenly spaced.

    The number of chosen places is exact but for rounding, and the random `start` makes that fair.
    """
    free_so_far = is_free.cumsum(1)
    taken_so_far = (free_so_far * ratio + start).floor_()
    taken_before = ((free_so_far - 1) * ratio + start).floor_()
    return is_free & (taken_so_far > taken_before)
