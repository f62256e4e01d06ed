"""The rows of a batch: each anchor's window, and the episode that each of its rows is in."""

from typing import NamedTuple

import torch

from alfbuf.caching import cached_property
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import POSITION_BITS, EpisodeEntries, Index, RowEntries
from alfbuf.engine.device.selection import DrawnAnchors
from alfbuf.engine.plan import Window

# The fields of a `BatchInfo`, in order.
INFO_FIELDS = (
    "env_ids",
    "positions",
    "probabilities",
    "importance_weights",
    "mask",
    "is_first",
    "is_last",
)


class LocatedRows(NamedTuple):
    """N rows of a batch, one window after another. Each tensor is ``[N, 1]``.

    Padding lies at the null row. So does the whole window of a draw that found no anchor.

    Attributes:
        rows: Their row numbers.
        positions: Their positions. That of the null row is 0.
        episode: The entries of their episodes, or None if the buffer has no episodes.
    """

    rows: torch.Tensor
    positions: torch.Tensor
    episode: EpisodeEntries | None


def locate(
    index: Index,
    window: Window,
    rows: torch.Tensor,
    positions: torch.Tensor | None,
    may_be_final: bool = True,
) -> LocatedRows:
    """Looks up the positions and the episodes of some rows.

    Args:
        index: The buffer's index.
        window: The batch's window, which says whether it has final rows.
        rows: The row numbers, ``[N, 1]``. None of them may be barred.
        positions: Their positions, if they are known. Without a row table, they must be.
        may_be_final: False says that none is a final row, which saves an operation.
    """
    if not index.has_episodes:
        return LocatedRows(rows, index.positions_at(rows, positions), None)
    entries = RowEntries(*index.row_table[:, rows])
    episode = index.episodes_at(entries.episode_row)
    if index.marks_final_rows and not window.final_rows:
        # In this batch every row is a step. Only the null row's episode keeps having none.
        episode = episode._replace(steps_stop=episode.last + (rows != index.null_row))
    if positions is None:
        positions = entries.marked_position
        if may_be_final and index.marks_final_rows:
            positions = positions & POSITION_BITS
    return LocatedRows(rows, positions, episode)


def windows_at(
    index: Index, constants: Constants, window: Window, anchors: LocatedRows
) -> LocatedRows:
    """Returns all the rows of the windows at `anchors`, one window after another."""
    if window.width == 1:
        return anchors
    positions = anchors.positions + constants.integers(range(-window.burn_in, window.length))
    is_real = anchors.rows != index.null_row
    if window.boundary == "pad":
        assert anchors.episode
        is_in_episode = (anchors.episode.begin <= positions) & (positions <= anchors.episode.last)
        is_real = is_real & is_in_episode
    rows = index.rows_of(anchors.rows // index.max_length, positions)
    rows = torch.where(is_real, rows, index.null_row)
    positions = positions * is_real
    return locate(index, window, rows.view(-1, 1), positions.view(-1, 1))


class DeviceBatchInfo:
    """Computes each field of a `BatchInfo` when it is first read. That class describes the fields.

    It keeps only tensors that belong to its batch, so later calls to the buffer cannot change it.

    Args:
        index: The buffer's index.
        drawn: The result of the draw.
        anchors: The anchors' rows.
        rows: All the rows of their windows.
        shape: The shape that the fields of the anchors get.
        time: The shape of the time axis, which is ``()`` if there is none.
        burn_in: The number of rows before the anchor in each window.
        beta: The exponent of the importance weights, or None if all anchors weigh the same.

    Attributes:
        ends_early: ``[N, 1]``, true where a transform ends an episode before its last step. It is
            None if no transform can do that. Set it before any field is read.
        is_after_early_end: ``[N, 1]``, true on the later rows of those episodes, or None.
    """

    def __init__(
        self,
        index: Index,
        drawn: DrawnAnchors,
        anchors: LocatedRows,
        rows: LocatedRows,
        shape: tuple[int, ...],
        time: tuple[int, ...],
        burn_in: int,
        beta: torch.Tensor | float | None,
    ) -> None:
        self.anchors = anchors
        self.device = anchors.rows.device
        self.ends_early: torch.Tensor | None = None
        self.is_after_early_end: torch.Tensor | None = None
        self._null_row = index.size
        self._max_length = index.max_length
        self._has_anchors = drawn.has_anchors
        self._weights = drawn.weights
        self._masses = drawn.masses
        self._real = drawn.masses.dtype if drawn.masses.is_floating_point() else torch.float32
        self._rows = rows
        self._shape = shape
        self._time = time
        self._burn_in = burn_in
        self._beta = beta

    def has_unchanged_anchors(self, env_ids: object, positions: object) -> bool:
        """Says whether these are this info's own tensors, and nobody has changed them in place."""
        computed = vars(self)
        if "env_ids" not in computed or "positions" not in computed:
            return False
        if env_ids is not self.env_ids or positions is not self.positions:
            return False
        # Torch does not count the changes to an inference tensor.
        own = (self.env_ids, self.positions)
        return not any(tensor.is_inference() or tensor._version for tensor in own)

    @cached_property
    def env_ids(self) -> torch.Tensor:
        rows = self.anchors.rows % self._null_row  # This gives the null row the env id 0.
        return (rows // self._max_length).view(self._shape)

    @cached_property
    def positions(self) -> torch.Tensor:
        groups = len(self._has_anchors)
        positions = self.anchors.positions.view(groups, -1)
        return positions.masked_fill(self._lacks_anchors, -1).view(self._shape)

    @cached_property
    def probabilities(self) -> torch.Tensor:
        weights = 1 if self._weights is None else self._weights
        return self._for_each_anchor(weights / self._masses.to(self._real))

    @cached_property
    def importance_weights(self) -> torch.Tensor:
        """These follow the rule of `set_importance_weights` in interface.py."""
        if self._beta is None or self._weights is None:
            return self._for_each_anchor(self._has_anchors)
        least_weights = self._weights.amin(1, keepdim=True)
        return self._for_each_anchor((least_weights / self._weights) ** self._beta)

    @cached_property
    def is_real(self) -> torch.Tensor:
        """Which rows are not padding, ``[N, 1]``."""
        return self._rows.rows != self._null_row

    @cached_property
    def mask(self) -> torch.Tensor:
        episode = self._rows.episode
        if episode is None:
            mask = self.is_real.clone()
        else:
            mask = self._rows.positions < episode.steps_stop
        if self.is_after_early_end is not None:
            mask &= ~self.is_after_early_end
        if self._burn_in:
            mask.view(-1, *self._time)[:, : self._burn_in] = False
        return mask.view(self._shape + self._time)

    @cached_property
    def is_first(self) -> torch.Tensor:
        episode = self._rows.episode
        if episode is None:
            return self._all_false()
        is_first = self.is_real & (self._rows.positions == episode.begin)
        return is_first.view(self._shape + self._time)

    @cached_property
    def is_last(self) -> torch.Tensor:
        episode = self._rows.episode
        if episode is None:
            return self._all_false()
        is_last = self._rows.positions == episode.closing
        if self.ends_early is not None:
            is_last |= self.ends_early
        if self.is_after_early_end is not None:
            is_last &= ~self.is_after_early_end
        return is_last.view(self._shape + self._time)

    @cached_property
    def _lacks_anchors(self) -> torch.Tensor:
        return ~self._has_anchors

    def _all_false(self) -> torch.Tensor:
        return self._rows.rows.new_zeros(self._shape + self._time, dtype=torch.bool)

    def _for_each_anchor(self, values: torch.Tensor) -> torch.Tensor:
        """Broadcasts `values` to the anchors, as float32, with 0 in a group that drew nothing."""
        size = self._shape[-1]
        return values.expand(-1, size).float().masked_fill(self._lacks_anchors, 0).view(self._shape)
