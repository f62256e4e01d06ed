"""The running mean and variance of some leaves, as part of a buffer's state."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from alfbuf.engine.device.engine import DeviceEngine
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import Statistics
from alfbuf.engine.reading import read_rows
from alfbuf.replay.part import State
from alfbuf.specs import TensorSpec
from alfbuf.store.index import positions_between
from alfbuf.store.inputs import widen_bfloat16
from alfbuf.store.record import Record
from alfbuf.store.schema import Entry, integers
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

_NUMBERS_AT_ONCE = 2**18  # to count before writers get the lock back
_TOO_LARGE = 1e100  # for sums of squares to stay finite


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
    """Counts each step once, when statistics are next asked for, so writers pay nothing.

    The state has two slots. An update fills the one that is not in use and then names it, so a
    process that dies part-way does no harm. A slot holds the count, the mean and the sum of squared
    deviations of each number, and the position up to which each env was counted.

    Args:
        name: starts the names of the state's arrays.
        groups: paths of leaves. Those in one group have the same shape, and are pooled.

    Attributes:
        places: for each path, where its numbers lie among all `size` of them.
    """

    def __init__(
        self, name: str, record: Record, groups: Sequence[Sequence[str]], min_std: float
    ) -> None:
        self.places: dict[str, Place] = {}
        self.size, self._min_std = 0, min_std
        for group in groups:
            spec = record.specs[record.indices[group[0]]]
            self.places |= dict.fromkeys(group, Place(self.size, tuple(spec.shape)))
            self.size += spec.numel
        self._leaves = [record.indices[path] for path in self.places]
        self._names = [f"{name}_{part}" for part in ("slot", "sums", "counted")]

    @property
    def statistics(self) -> Statistics:
        """The same, for an engine that counts steps as it writes them."""
        numbers = [place.run for place in self.places.values()]
        return Statistics(self._leaves, numbers, self.size, self._min_std, self._names)

    def entries(self, envs: int) -> dict[str, Entry]:
        specs = integers(), TensorSpec((2, 3, self.size), torch.float64), integers(2, envs)
        return dict(zip(self._names, map(Entry, specs), strict=True))

    def as_tensors(self, engine: Engine) -> tuple[torch.Tensor, torch.Tensor]:
        """As `current`. From a buffer on a device, they come without waiting for it."""
        if isinstance(engine, DeviceEngine) and (moments := engine.state.moments):
            return engine.run(lambda _: moments.mean_and_std())
        mean, std = self.current(engine)
        return torch.from_numpy(mean), torch.from_numpy(std)

    def current(self, engine: Engine) -> tuple[Array, Array]:
        """The mean and standard deviation ``[size]`` of all so far; 0 and 1 before any step."""
        store = engine.store
        slot, sums, counted = (store.state[name] for name in self._names)
        stride, wanted = max(_NUMBERS_AT_ONCE // max(self.size * store.envs, 1), 1), None
        while True:
            with store.lock:
                wanted = store.next.copy() if wanted is None else np.minimum(wanted, store.next)
                now = int(slot)
                low = np.maximum(counted[now], store.oldest)
                if (low < wanted).any():
                    high = np.maximum(np.minimum(low + stride, wanted), low)
                    sums[1 - now], counted[1 - now] = sums[now], high
                    self._count(engine, sums[1 - now], *positions_between(low, high))
                    slot[...] = now = 1 - now
                    low = high
                if (low >= wanted).all():
                    count, mean, squares = sums[now].copy()
                    break
        std = np.maximum(np.sqrt(squares / np.maximum(count, 1)), self._min_std)
        return mean, np.where(count > 0, std, 1)

    def _count(self, engine: Engine, sums: Array, env_ids: Array, positions: Array) -> None:
        """Merges rows into `sums`, by the rule of Chan, Golub and LeVeque."""
        episode = engine.store.index.extent(env_ids, positions)
        is_step = ~(episode.has_final_row & (positions == episode.stop - 1) | episode.is_dropped)
        leaves = read_rows(engine, self._leaves, env_ids, positions)
        for leaf, place in zip(leaves, self.places.values(), strict=True):
            values = as_doubles(leaf).reshape(len(positions), math.prod(place.shape))
            counts = is_step[:, None] & (np.abs(values) < _TOO_LARGE)
            count, mean, squares = sums[:, place.run]
            deviations = np.where(counts, values - mean, 0)
            more = counts.sum(0)
            shift = deviations.sum(0) / np.maximum(more, 1)
            share = more / np.maximum(count + more, 1)
            squares += ((deviations - shift) ** 2 * counts).sum(0) + shift**2 * count * share
            mean += shift * share
            count += more


def as_doubles(leaf: torch.Tensor) -> Array:
    values = as_array(leaf)
    return (widen_bfloat16(values) if leaf.dtype is torch.bfloat16 else values).astype(np.float64)


def make_sense(state: State, prefix: str) -> bool:
    """Whether the saved arrays of each `Moments` whose name starts with `prefix` could be real."""
    for key in state:
        if key.startswith(prefix) and key.endswith("_slot"):
            name, slot = key.removesuffix("slot"), int(state[key])
            if slot not in (0, 1):
                return False
            sums, counted = state[name + "sums"][slot], state[name + "counted"][slot]
            if not (np.isfinite(sums).all() and (sums[::2] >= 0).all() and (counted >= 0).all()):
                return False
    return True
