"""Which rows are valid anchors. `AnchorRule` in plan.py says what a kind of batch needs."""

from typing import NamedTuple

import torch

from alfbuf.engine.device.index import BARRED, FINAL, EpisodeEntries, Index, RowEntries
from alfbuf.engine.plan import AnchorRule


class Interval(NamedTuple):
    """Each env's valid anchors lie from `low` up to, but not including, `high`.

    Both are ``[envs, 1]``, and `high` may lie below `low`. A `low` of None is the oldest position.
    """

    low: torch.Tensor | None
    high: torch.Tensor


def interval_of(index: Index, rule: AnchorRule, newest: torch.Tensor | None) -> Interval:
    """Only an env's oldest episode can lack its start, and only its newest can be open.

    Args:
        newest: if given, only that many of each env's newest rows count.
    """
    cursors = index.cursors
    high = cursors.next
    if rule.after:
        high = torch.maximum(high - rule.after, cursors.open_from)
    if rule.ahead:
        high = high - rule.ahead
    if not (rule.before or rule.behind or newest is not None):
        return Interval(None, high)

    low = index.oldest(cursors)
    if rule.before:
        episode_rows = RowEntries(*index.row_table).episode_row[index.rows_in(cursors, low)]
        episode = index.episodes_at(episode_rows)
        lacks_its_start = (episode.begin < low) & (low < cursors.next)
        low = torch.where(lacks_its_start, torch.minimum(low + rule.before, episode.last + 1), low)
    if rule.behind:
        low = low + rule.behind
    if newest is not None:
        low = torch.maximum(low, cursors.next - newest)
    return Interval(low, high)


def has_holes(rule: AnchorRule, may_have_drops: bool) -> bool:
    """Whether some rows inside the intervals may be invalid."""
    return rule.must_be_step or rule.is_within or rule.bars_cut or may_have_drops


def valid_rows(
    index: Index, rule: AnchorRule, interval: Interval, may_have_drops: bool
) -> torch.Tensor:
    """bool ``[envs, max_length]``, by slot. It looks at every row, so it keeps nothing stale."""
    marked = index.by_slot(index.row_table[0])
    positions = marked
    if index.marks_final_rows and not rule.must_be_step:
        positions = marked & ~FINAL
    is_valid = positions < interval.high  # which no row is that still has a mark
    if interval.low is not None:
        is_valid &= positions >= interval.low
    is_cut = None
    if rule.bars_cut:
        episode_rows = RowEntries(*index.by_slot(index.row_table)).episode_row
        begins = EpisodeEntries(*index.episode_table).begin
        is_cut = (begins < index.cut_stops)[episode_rows]
        is_valid.masked_fill_(is_cut, False)
    if rule.is_within:
        episode_rows = RowEntries(*index.by_slot(index.row_table)).episode_row
        is_valid &= episode_rows.roll(rule.behind, 1) == episode_rows.roll(-rule.ahead, 1)
    elif (may_have_drops or rule.bars_cut) and rule.behind + rule.ahead:
        is_barred = marked >= BARRED
        if is_cut is not None:
            is_barred |= is_cut
        is_valid &= _count_in_windows(is_barred, rule.behind, rule.ahead) == 0
    return is_valid


def _count_in_windows(flags: torch.Tensor, behind: int, ahead: int) -> torch.Tensor:
    """For each slot of the rings `flags`, how many are set from `behind` it to `ahead` of it."""
    length = flags.shape[1]
    unrolled = torch.cat([flags[:, length - behind - 1 :], flags, flags[:, :ahead]], 1)
    running = unrolled.cumsum(1, dtype=torch.int32)
    return running[:, -length:] - running[:, :length]
