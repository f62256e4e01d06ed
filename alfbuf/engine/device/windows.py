"""The rows of a batch: each anchor's window, its episodes, and what `BatchInfo` says of them."""

from typing import NamedTuple

import torch

from alfbuf.caching import cached_property
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import POSITION_BITS, EpisodeEntries, Index, RowEntries
from alfbuf.engine.device.selection import AnchorInfos
from alfbuf.engine.plan import Window

INFO_FIELDS = (
    "env_ids",
    "positions",
    "probabilities",
    "importance_weights",
    "mask",
    "is_first",
    "is_last",
)


class Located(NamedTuple):
    """The N rows of a batch, one window after another. Each tensor is ``[N, 1]``.

    Padding, and the whole window of a draw that found no anchor, lies at the null row.

    Attributes:
        positions: 0 at the null row.
        episode: without episodes, None.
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
) -> Located:
    """Looks up rows ``[N, 1]`` that may be drawn. Without a table of rows, it needs `positions`."""
    if not index.has_episodes:
        return Located(rows, index.positions_at(rows, positions), None)
    entries = RowEntries(*index.row_table[:, rows])
    episode = index.episodes_at(entries.episode_row)
    if index.marks_final_rows and not window.final_rows:
        episode = episode._replace(steps_stop=episode.last + (rows != index.null_row))
    if positions is None:
        positions = entries.marked_position
        if may_be_final and index.marks_final_rows:
            positions = positions & POSITION_BITS
    return Located(rows, positions, episode)


def windows_at(index: Index, constants: Constants, window: Window, anchors: Located) -> Located:
    """The rows of the windows at some anchors."""
    if window.burn_in + window.length == 1:
        return anchors
    positions = anchors.positions + constants.integers(range(-window.burn_in, window.length))
    is_real = anchors.rows != index.null_row
    if window.boundary == "pad":
        assert anchors.episode
        is_real = (
            is_real & (anchors.episode.begin <= positions) & (positions <= anchors.episode.last)
        )
    rows = index.rows_of(anchors.rows // index.max_length, positions)
    rows = torch.where(is_real, rows, index.null_row)
    return locate(index, window, rows.view(-1, 1), (positions * is_real).view(-1, 1))


class Info:
    """The fields of a `BatchInfo`. Each is worked out when first read, from tensors of its own.

    Args:
        shape: of the anchors.
        time: the shape of one window's rows.
        beta: the exponent of the importance weights.

    Attributes:
        early_ends: where a transform ends an episode before its last step, if it may.
        is_over: the later rows of those episodes.
    """

    def __init__(
        self,
        index: Index,
        anchor_infos: AnchorInfos,
        anchors: Located,
        rows: Located,
        shape: tuple[int, ...],
        time: tuple[int, ...],
        burn_in: int,
        beta: torch.Tensor | float | None,
    ) -> None:
        self.anchors = anchors
        self.device = anchors.rows.device
        self.early_ends: torch.Tensor | None = None
        self.is_over: torch.Tensor | None = None
        self._null_row = index.size
        self._max_length = index.max_length
        self._real = (
            anchor_infos.masses.dtype if anchor_infos.masses.is_floating_point() else torch.float32
        )
        self._has_anchors = anchor_infos.has_anchors
        self._weights = anchor_infos.weights
        self._masses = anchor_infos.masses
        self._rows = rows
        self._shape = shape
        self._time = time
        self._burn_in = burn_in
        self._beta = beta

    def gave(self, env_ids: object, positions: object) -> bool:
        """Whether these are its very tensors, and torch knows that nobody has changed them."""
        made = vars(self)
        if env_ids is not made.get("env_ids", self) or positions is not made.get("positions"):
            return False
        handles = self.env_ids, self.positions
        return not any(each.is_inference() or each._version for each in handles)

    @cached_property
    def env_ids(self) -> torch.Tensor:
        return (self.anchors.rows % self._null_row // self._max_length).view(self._shape)

    @cached_property
    def positions(self) -> torch.Tensor:
        positions = self.anchors.positions.view(len(self._has_anchors), -1)
        return positions.masked_fill(self._lacks_anchors, -1).view(self._shape)

    @cached_property
    def probabilities(self) -> torch.Tensor:
        weights = 1 if self._weights is None else self._weights
        return self._for_each_anchor(weights / self._masses.to(self._real))

    @cached_property
    def importance_weights(self) -> torch.Tensor:
        """The count of anchors cancels out, and a group's least likely anchor weighs most."""
        if self._beta is None or self._weights is None:
            return self._for_each_anchor(self._has_anchors)
        return self._for_each_anchor((self._weights.amin(1, True) / self._weights) ** self._beta)

    @cached_property
    def is_real(self) -> torch.Tensor:
        """``[N, 1]``."""
        return self._rows.rows != self._null_row

    @cached_property
    def mask(self) -> torch.Tensor:
        rows = self._rows
        mask = (
            self.is_real.clone()
            if rows.episode is None
            else rows.positions < rows.episode.steps_stop
        )
        if self.is_over is not None:
            mask &= ~self.is_over
        if self._burn_in:
            mask.view(-1, *self._time)[:, : self._burn_in] = False
        return mask.view(self._shape + self._time)

    @cached_property
    def is_first(self) -> torch.Tensor:
        rows = self._rows
        if rows.episode is None:
            return self._nowhere()
        return (self.is_real & (rows.positions == rows.episode.begin)).view(
            self._shape + self._time
        )

    @cached_property
    def is_last(self) -> torch.Tensor:
        rows = self._rows
        if rows.episode is None:
            return self._nowhere()
        is_last = rows.positions == rows.episode.closing
        if self.early_ends is not None:
            is_last |= self.early_ends
        if self.is_over is not None:
            is_last &= ~self.is_over
        return is_last.view(self._shape + self._time)

    @cached_property
    def _lacks_anchors(self) -> torch.Tensor:
        return ~self._has_anchors

    def _nowhere(self) -> torch.Tensor:
        return self._rows.rows.new_zeros(self._shape + self._time, dtype=torch.bool)

    def _for_each_anchor(self, values: torch.Tensor) -> torch.Tensor:
        """Values that broadcast to ``[groups, size]`` as float32; 0 where nothing was drawn."""
        size = self._shape[-1]
        return values.expand(-1, size).float().masked_fill(self._lacks_anchors, 0).view(self._shape)
