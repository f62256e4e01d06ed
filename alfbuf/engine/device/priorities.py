"""Each row's priority, and the weight that a draw gives it."""

import math
from typing import NamedTuple

import torch

from alfbuf.engine.device.calls import Call, Fault
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import Index
from alfbuf.engine.plan import LARGEST_WEIGHT, SMALLEST_MASS, Weighting
from alfbuf.store.tensors import SPARE_ROWS, zeros_on


class _Range(NamedTuple):
    """Within these bounds, sums of weights and fractions of those sums keep their precision."""

    smallest_mass: float
    largest_weight: float


_RANGES = {
    torch.float64: _Range(SMALLEST_MASS, LARGEST_WEIGHT),
    torch.float32: _Range(1e-28, 1e26),
}


class Priorities:
    """No sums are kept between calls, so none can drift, and every window uses the same weights.

    Attributes:
        table: ``[2, rows + 2]``: the priorities, and their weights ``(priority + eps) ** alpha``.
        largest: ``[2, 1]``: the largest priority so far, and its weight.
        smallest_mass: ``[1]``: the least sum of weights that a draw accepts. It is infinite while
            an assignment has made some weight too large.
    """

    def __init__(self, index: Index, constants: Constants, weighting: Weighting | None) -> None:
        device = index.device
        real = constants.real
        self._index = index
        self._weighting = weighting
        self._range = _RANGES[real]
        self.table = zeros_on(device, (2, index.size + SPARE_ROWS), real)
        self.largest = torch.ones(2, 1, dtype=real, device=device)
        self.smallest_mass = torch.zeros(1, dtype=real, device=device)
        self.last_writers = zeros_on(device, (index.size + SPARE_ROWS,), torch.int32)
        # One addition and one power give three rows: the priority, its weight, and its square
        # root. The root is NaN for a negative priority, so the largest root checks both bounds.
        self.shifts = torch.zeros(3, 1, dtype=real, device=device)
        self.exponents = torch.ones(3, 1, dtype=real, device=device)
        self.exponents[2] = 0.5
        self.largest_root = torch.zeros((), dtype=real, device=device)

    @property
    def weights(self) -> torch.Tensor:
        return self.table[1]

    def weigh_all(self) -> None:
        """After a load, and after alpha or eps was assigned."""
        alpha, eps = (each.value for each in self._weighting) if self._weighting else (0.0, 0.0)
        limits = torch.finfo(self.table.dtype)
        # A power of 0 would give a weight of 1 even to a priority of 0.
        alpha = max(alpha, limits.tiny)
        largest_base = math.exp(
            min(math.log(self._range.largest_weight) / alpha, math.log(limits.max / 2))
        )
        self.shifts[1] = eps
        self.exponents[1] = alpha
        self.largest_root.fill_(math.sqrt(max(largest_base - eps, 0)))
        for priorities, weights in (self.table, self.largest):
            weights.copy_((priorities + eps).pow_(alpha).clamp_(max=self._range.largest_weight))
        self.smallest_mass.fill_(self._range.smallest_mass)
        self.smallest_mass.masked_fill_(self.largest[0].sqrt() > self.largest_root, math.inf)

    def weigh(self, call: Call, priorities: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Checks `priorities`, ``[n]``. Gives them with their weights, and the largest of both."""
        values = (priorities + self.shifts).pow_(self.exponents)
        largest = values.amax(1, keepdim=True)
        call.require(largest[2, 0] <= self.largest_root, Fault.BAD_PRIORITY)
        return values[:2], largest[:2]

    def note_largest(self, call: Call, largest: torch.Tensor) -> None:
        call.change(self.largest.clamp_, min=call.unless_refused(largest, self.largest))

    def update(
        self,
        call: Call,
        rows: torch.Tensor,
        priorities: torch.Tensor,
        is_stored: torch.Tensor | None,
        order: torch.Tensor,
    ) -> None:
        """Prepares to set the priorities of `rows`, ``[n]``. Of duplicates, the last wins.

        Args:
            is_stored: which of the rows count; None for all.
            order: the numbers from 0 up to n, as int32.
        """
        trash_row = self._index.trash_row
        values, largest = self.weigh(call, priorities)
        if is_stored is not None:
            rows = torch.where(is_stored, rows, trash_row)
            largest = (values * is_stored).amax(1, keepdim=True)
        rows = call.unless_refused(rows, trash_row)
        # A GPU writes duplicates in any order, so all of them get the values of the last.
        self.last_writers.scatter_reduce_(0, rows, order, "amax", include_self=False)
        values = values.index_select(1, self.last_writers.index_select(0, rows))
        call.change(self.table.index_copy_, 1, rows, values)
        self.note_largest(call, largest)

    def find_rows(
        self, call: Call, env_ids: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Checks a caller's handles ``[n]``. Gives their rows, and which of them are stored."""
        index = self._index
        known_ids = env_ids.clamp(0, index.envs - 1)
        call.require((known_ids == env_ids).all(), Fault.UNKNOWN_ENV)
        cursors = index.cursors_of(known_ids)
        positions = positions[:, None]
        was_reached = (positions >= 0) & (
            positions < torch.maximum(cursors.next, cursors.furthest_positions)
        )
        call.require(was_reached.all(), Fault.NEVER_STORED)
        is_stored = (index.oldest(cursors) <= positions) & (positions < cursors.next)
        return index.rows_in(cursors, positions)[:, 0], is_stored[:, 0]
