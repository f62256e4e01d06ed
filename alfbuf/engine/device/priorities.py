"""Each row's priority, and the weight that a draw gives the row."""

import math
from typing import NamedTuple

import torch

from alfbuf.engine.device.calls import Call, Fault
from alfbuf.engine.device.constants import Constants
from alfbuf.engine.device.index import Index
from alfbuf.engine.plan import LARGEST_WEIGHT, SMALLEST_MASS, Weighting
from alfbuf.store.tensors import SPARE_ROWS, zeros_on


class _Limits(NamedTuple):
    """The bounds within which sums of weights, and fractions of them, keep their precision."""

    smallest_mass: float
    largest_weight: float


_LIMITS = {
    torch.float64: _Limits(SMALLEST_MASS, LARGEST_WEIGHT),
    torch.float32: _Limits(1e-28, 1e26),
}


class Priorities:
    """Keeps a priority and its weight, ``(priority + eps) ** alpha``, for each row.

    No sums of weights are kept between calls. So none can drift, and every kind of batch can use
    the same weights.

    Attributes:
        table: ``[2, size + 2]``, which stacks `priorities` and `weights` so one copy sets both.
        priorities: Each row's priority.
        weights: Each row's weight.
        largest: ``[2, 1]``: the largest priority so far, and its weight.
        eps: The setting, ``[1]``.
        alpha: The setting, ``[1]``.
        largest_root: The square root of the largest priority whose weight is allowed.
        smallest_mass: ``[1]``: the least sum of weights that a draw accepts. It is infinite while
            an assignment of alpha or eps has made some weight too large.
        last_writers: int32 ``[size + 2]``, which an update uses to resolve duplicate rows.
    """

    def __init__(self, index: Index, constants: Constants, weighting: Weighting | None) -> None:
        device = index.device
        real = constants.real
        self._index = index
        self._weighting = weighting
        self._limits = _LIMITS[real]
        self.table = zeros_on(device, (2, index.size + SPARE_ROWS), real)
        self.priorities = self.table[0]
        self.weights = self.table[1]
        self.largest = torch.ones(2, 1, dtype=real, device=device)
        self.largest_root = torch.zeros((), dtype=real, device=device)
        self.smallest_mass = torch.zeros(1, dtype=real, device=device)
        self.last_writers = zeros_on(device, (index.size + SPARE_ROWS,), torch.int32)
        # `(priority + shifts) ** exponents` gives three rows in two operations: the priority, its
        # weight and its square root. The root of a negative priority is NaN, so one comparison of
        # the largest root checks both bounds.
        self._shifts = torch.zeros(3, 1, dtype=real, device=device)
        self._exponents = torch.ones(3, 1, dtype=real, device=device)
        self._exponents[2] = 0.5
        self.eps = self._shifts[1]
        self.alpha = self._exponents[1]

    def weigh_all(self) -> None:
        """Computes every weight again, as a load or an assignment of alpha or eps requires."""
        alpha = self._weighting.alpha.value if self._weighting else 0.0
        eps = self._weighting.eps.value if self._weighting else 0.0
        floats = torch.finfo(self.table.dtype)
        alpha = max(alpha, floats.tiny)  # A power of 0 would give a priority of 0 the weight 1.
        largest_weight = self._limits.largest_weight
        log_of_largest_base = min(math.log(largest_weight) / alpha, math.log(floats.max / 2))
        largest_allowed_priority = max(math.exp(log_of_largest_base) - eps, 0)

        self.eps.fill_(eps)
        self.alpha.fill_(alpha)
        self.largest_root.fill_(math.sqrt(largest_allowed_priority))
        for priorities, weights in (self.table, self.largest):
            weights.copy_((priorities + eps).pow_(alpha).clamp_(max=largest_weight))
        is_too_large = self.largest[0].sqrt() > self.largest_root
        self.smallest_mass.fill_(self._limits.smallest_mass)
        self.smallest_mass.masked_fill_(is_too_large, math.inf)

    def weigh(self, call: Call, priorities: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Adds the check of some new priorities ``[n]``, and computes their weights.

        Returns:
            The priorities and their weights, ``[2, n]``, and the largest of each, ``[2, 1]``.
        """
        values = (priorities + self._shifts).pow_(self._exponents)
        largest = values.amax(1, keepdim=True)
        largest_root = largest[2, 0]
        call.require(largest_root <= self.largest_root, Fault.BAD_PRIORITY)
        return values[:2], largest[:2]

    def raise_largest(self, call: Call, largest: torch.Tensor) -> None:
        """Stages raising the largest priority and weight so far to at least `largest`."""
        call.stage(self.largest.clamp_, min=call.unless_refused(largest, self.largest))

    def update(
        self,
        call: Call,
        rows: torch.Tensor,
        priorities: torch.Tensor,
        is_stored: torch.Tensor | None,
        order: torch.Tensor,
    ) -> None:
        """Stages new priorities for some rows. If a row is named twice, the last priority wins.

        Args:
            call: The call.
            rows: The row numbers, ``[n]``.
            priorities: The new priorities, ``[n]``.
            is_stored: Which rows are still stored, or None if all are. The others are skipped.
            order: The numbers from 0 up to n, as int32.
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
        call.stage(self.table.index_copy_, 1, rows, values)
        self.raise_largest(call, largest)

    def find_rows(
        self, call: Call, env_ids: torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Adds the checks of a caller's env ids and positions ``[n]``.

        Returns:
            Their row numbers, and which of those rows are still stored.
        """
        index = self._index
        safe_ids = env_ids.clamp(0, index.envs - 1)
        call.require((safe_ids == env_ids).all(), Fault.UNKNOWN_ENV)
        cursors = index.cursors_of(safe_ids)
        positions = positions[:, None]
        furthest = torch.maximum(cursors.next, cursors.furthest_positions)
        was_ever_stored = (positions >= 0) & (positions < furthest)
        call.require(was_ever_stored.all(), Fault.NEVER_STORED)
        is_stored = (index.oldest(cursors) <= positions) & (positions < cursors.next)
        return index.rows_in(cursors, positions)[:, 0], is_stored[:, 0]
