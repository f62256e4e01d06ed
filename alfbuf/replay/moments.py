"""The running statistics of some leaves, as part of a buffer's state."""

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

Numbers = TypeVar("Numbers", Array, torch.Tensor)


class Place(NamedTuple):
    """Where a leaf's numbers lie among those of all the leaves."""

    start: int
    shape: tuple[int, ...]

    @property
    def run(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def of(self, numbers: Numbers) -> Numbers:
        return numbers[self.run].reshape(self.shape)


class Moments:
    """Declares the state. On the host, a step is counted when statistics are next asked for.

    The state has two slots. An update fills the one that is not in use and then names it, so a
    process that dies part-way does no harm. A slot holds the count, the mean and the sum of squared
    deviations of each number, and the position up to which each env was counted. For a range, the
    least and the largest value take the places of the second and the third.

    Args:
        name: starts the names of the state's arrays.
        groups: paths of leaves. Those in one group have the same shape, and are pooled.
        fixed: if given, the center and the spread of each number. There is then no state.

    Attributes:
        places: for each path, where its numbers lie among all `size` of them.
    """

    def __init__(
        self,
        name: str,
        record: Record,
        groups: Sequence[Sequence[str]],
        min_std: float,
        is_range: bool,
        fixed: tuple[tuple[float, ...], tuple[float, ...]] | None,
    ) -> None:
        self.is_running = fixed is None
        self._is_range = is_range
        self._fixed = fixed
        self.places: dict[str, Place] = {}
        self.size = 0
        self._min_std = min_std
        for group in groups:
            spec = record.specs[record.indices[group[0]]]
            self.places |= dict.fromkeys(group, Place(self.size, tuple(spec.shape)))
            self.size += spec.numel
        self._leaves = [record.indices[path] for path in self.places]
        self._names = [f"{name}_{part}" for part in ("slot", "sums", "counted")]

    @property
    def statistics(self) -> Statistics:
        """The same, as an engine takes it."""
        numbers = [place.run for place in self.places.values()]
        return Statistics(
            self._leaves,
            numbers,
            self.size,
            self._min_std,
            self._names,
            self._is_range,
            self._fixed,
        )

    def forget(self, state: State) -> None:
        """Under the lock, on the host: has the stored steps counted anew."""
        slot, sums, counted = (state[name] for name in self._names)
        other = 1 - int(slot)
        sums[other] = 0
        counted[other] = 0
        slot[...] = other

    def entries(self, envs: int) -> dict[str, Entry]:
        specs = integers(), TensorSpec((2, 3, self.size), torch.float64), integers(2, envs)
        return dict(zip(self._names, map(Entry, specs), strict=True)) if self.is_running else {}


def make_sense(state: State, prefix: str, is_range: bool) -> bool:
    """Whether the saved arrays of each `Moments` whose name starts with `prefix` could be real."""
    for key in state:
        if key.startswith(prefix) and key.endswith("_slot"):
            name = key.removesuffix("slot")
            slot = int(state[key])
            if slot not in (0, 1):
                return False
            sums = state[name + "sums"][slot]
            counted = state[name + "counted"][slot]
            if not (np.isfinite(sums).all() and (counted >= 0).all()):
                return False
            if (sums[0] < 0).any() or (sums[2] < (sums[1] if is_range else 0)).any():
                return False
    return True
