"""Which rows are valid anchors. `AnchorRule` in plan.py says what a kind of batch needs.

The rule has two parts. Each env has one interval of positions whose samples need only stored rows.
Inside that interval, some rows may still be invalid, such as final rows. Those are its *holes*.
"""

from typing import NamedTuple

import torch

from alfbuf.engine.device.index import BARRED, FINAL, EpisodeEntries, Index
from alfbuf.engine.plan import AnchorRule


class Interval(NamedTuple):
    """Each env's valid anchors lie from `low` up to, but not including, `high`.

    Both are ``[envs, 1]``, and `high` may lie below `low`. A `low` of None stands for the oldest
    stored position, and saves computing it.
    """

    low: torch.Tensor | None
    high: torch.Tensor


def interval_of(index: Index, rule: AnchorRule, newest: torch.Tensor | None) -> Interval:
    """Returns each env's interval. If `newest` is given, only that many of its newest rows count.

    One interval is enough, because only an env's oldest episode can lack its start, and only its
    newest episode can be open.
    """
    cursors = index.cursors
    high = cursors.next
    if rule.reach_ahead:  # The rows of closed episodes need nothing that is still to come.
        high = torch.maximum(high - rule.reach_ahead, cursors.open_from)
    if rule.window_ahead:
        high = high - rule.window_ahead
    if not (rule.reach_behind or rule.window_behind or newest is not None):
        return Interval(None, high)

    low = index.oldest(cursors)
    if rule.reach_behind:
        oldest_episode = index.episodes_at(index.episode_rows[index.rows_in(cursors, low)])
        lacks_its_start = (oldest_episode.begin < low) & (low < cursors.next)
        first_with_history = torch.minimum(low + rule.reach_behind, oldest_episode.last + 1)
        low = torch.where(lacks_its_start, first_with_history, low)
    if rule.window_behind:
        low = low + rule.window_behind
    if newest is not None:
        low = torch.maximum(low, cursors.next - newest)
    return Interval(low, high)


def has_holes(rule: AnchorRule, may_have_drops: bool) -> bool:
    """Says whether some rows inside the intervals may be invalid."""
    return rule.must_be_step or rule.is_within or rule.bars_cut or may_have_drops


def valid_rows(
    index: Index, rule: AnchorRule, interval: Interval, may_have_drops: bool
) -> torch.Tensor:
    """Says which slots hold valid anchors, as bool ``[envs, max_length]``.

    It looks at every row at each call, so there is no cache that could become stale.
    """
    marked_positions = index.by_slot(index.marked_positions)
    positions = marked_positions
    if index.marks_final_rows and not rule.must_be_step:
        positions = marked_positions & ~FINAL
    is_valid = positions < interval.high  # A row that still has FINAL or BARRED fails this.
    if interval.low is not None:
        is_valid &= positions >= interval.low

    is_cut = None
    if rule.bars_cut:
        is_cut_episode = EpisodeEntries(*index.episode_table).begin < index.cut_stops
        is_cut = is_cut_episode[index.by_slot(index.episode_rows)]
        is_valid.masked_fill_(is_cut, False)

    if rule.is_within:  # The first and the last row of the window must be in one episode.
        episode_rows = index.by_slot(index.episode_rows)
        is_valid &= episode_rows.roll(rule.window_behind, 1) == episode_rows.roll(
            -rule.window_ahead, 1
        )
    elif (may_have_drops or rule.bars_cut) and rule.window_behind + rule.window_ahead > 0:
        # The window may cross into another episode, which must not be dropped or cut either.
        is_barred = marked_positions >= BARRED
        if is_cut is not None:
            is_barred |= is_cut
        is_valid &= _count_in_windows(is_barred, rule.window_behind, rule.window_ahead) == 0
    return is_valid


def _count_in_windows(flags: torch.Tensor, behind: int, ahead: int) -> torch.Tensor:
    """Counts the true `flags` from `behind` slots before each slot to `ahead` slots after it.

    `flags` and the result are rings, ``[envs, max_length]``.
    """
    length = flags.shape[1]
    unrolled = torch.cat([flags[:, length - behind - 1 :], flags, flags[:, :ahead]], 1)
    running_counts = unrolled.cumsum(1, dtype=torch.int32)
    return running_counts[:, -length:] - running_counts[:, :length]
