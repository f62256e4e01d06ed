"""The statistics by which `Normalize` scales, and the arrays in which a buffer keeps running ones.

The numbers of all the scaled leaves are laid end to end, `size` of them in all. Running statistics
take three arrays of the buffer's state:

    <name>_slot     int64 []               which of the two copies in the other arrays is in use
    <name>_sums     float64 [2, 3, size]   for each number: its count, its mean, and the sum of its
                                           squared deviations from the mean
    <name>_counted  int64 [2, envs]        the position up to which each env's steps were counted

For the mode "range", the least and the largest value take the places of the mean and the sum.

An update fills the copy that is not in use and then switches the slot, so a process that dies
part-way does no harm. The engine makes the updates. On the host, it counts a step only when the
statistics are next asked for.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from alfbuf.engine.plan import Statistics
from alfbuf.replay.part import State
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry, integers
from alfbuf.system.memory import Array

_Vector = TypeVar("_Vector", Array, torch.Tensor)

_COPIES = 2
_SUMS_PER_NUMBER = 3


class Place(NamedTuple):
    """Where the numbers of one leaf lie among those of all the scaled leaves."""

    start: int
    shape: tuple[int, ...]

    @property
    def indices(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def values_in(self, vector: _Vector) -> _Vector:
        """Returns this leaf's part of a vector ``[size]``, in the leaf's shape."""
        return vector[self.indices].reshape(self.shape)


class FixedScales(NamedTuple):
    """The center and the spread of each of the `size` numbers, for statistics that are fixed."""

    centers: tuple[float, ...]
    spreads: tuple[float, ...]


class Moments:
    """Lays out the statistics of one `Normalize`, and declares the arrays for running ones.

    Args:
        name: the start of the names of those arrays.
        groups: the paths of the leaves to scale. The leaves in one group have the same shape, and
            share their statistics.
        min_std: the least spread that a number is divided by.
        is_range: whether the mode is "range".
        fixed: the statistics, if they are fixed. The buffer then keeps no arrays for them.

    Attributes:
        places: where the numbers of each leaf lie, by its path.
        size: how many numbers there are in all.
        is_running: whether the buffer keeps the statistics.
    """

    def __init__(
        self,
        name: str,
        record: Record,
        groups: Sequence[Sequence[str]],
        min_std: float,
        is_range: bool,
        fixed: FixedScales | None,
    ) -> None:
        self.is_running = fixed is None
        self._is_range = is_range
        self._fixed = fixed
        self._min_std = min_std
        self.places: dict[str, Place] = {}
        self.size = 0
        for group in groups:
            spec = record.spec_at(group[0])
            for path in group:
                self.places[path] = Place(self.size, tuple(spec.shape))
            self.size += spec.numel
        self._leaves = [record.indices[path] for path in self.places]
        self._names = _array_names(name)

    @property
    def statistics(self) -> Statistics:
        """This layout, in the form that an engine takes."""
        indices_of_leaves = [place.indices for place in self.places.values()]
        return Statistics(
            self._leaves,
            indices_of_leaves,
            self.size,
            self._min_std,
            self._names,
            self._is_range,
            self._fixed,
        )

    def entries(self, envs: int) -> dict[str, Entry]:
        """Declares the three arrays by name, or none if the statistics are fixed."""
        if not self.is_running:
            return {}
        slot_name, sums_name, counted_name = self._names
        return {
            slot_name: Entry(integers()),
            sums_name: Entry(TensorSpec((_COPIES, _SUMS_PER_NUMBER, self.size), torch.float64)),
            counted_name: Entry(integers(_COPIES, envs)),
        }

    def reset(self, state: State) -> None:
        """Empties the running statistics, so that the engine counts all the stored steps again.

        The buffer must be on the host, and the caller must hold its lock.
        """
        slot, sums, counted = (state[name] for name in self._names)
        unused = 1 - int(slot)
        sums[unused] = 0
        counted[unused] = 0
        slot[...] = unused


def are_plausible(state: State, prefix: str, is_range: bool) -> bool:
    """Returns whether all saved statistics whose names start with `prefix` could be real."""
    for key in state:
        if not (key.startswith(prefix) and key.endswith("_slot")):
            continue
        slot_name, sums_name, counted_name = _array_names(key.removesuffix("_slot"))
        slot = int(state[slot_name])
        if slot not in range(_COPIES):
            return False
        if not _are_sums_plausible(state[sums_name][slot], is_range):
            return False
        if (state[counted_name][slot] < 0).any():
            return False
    return True


def _are_sums_plausible(sums: Array, is_range: bool) -> bool:
    if not np.isfinite(sums).all():
        return False
    if is_range:
        counts, least, largest = sums
        return bool((counts >= 0).all() and (least <= largest).all())
    counts, _, squared_deviations = sums
    return bool((counts >= 0).all() and (squared_deviations >= 0).all())


def _array_names(name: str) -> list[str]:
    return [f"{name}_slot", f"{name}_sums", f"{name}_counted"]
