"""Which parts of a store's rings are in use, so that a copy need not touch the rest."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import torch

from alfbuf.store.index import CHUNK_BYTES, EPISODE, NEXT, OLDEST
from alfbuf.store.schema import CURSORS_KEY, Kind, Schema
from alfbuf.store.tensors import as_array, as_tensor, is_host
from alfbuf.system.memory import Array

# Every entry of a schema, by its key. Only data on an accelerator is a tensor.
Contents: TypeAlias = dict[str, Array | torch.Tensor]
# Some envs and some of their slots: an index into a ring.
Region: TypeAlias = tuple[slice, slice]


def as_contents(schema: Schema, tensors: Mapping[str, torch.Tensor]) -> Contents:
    """`tensors` in the form that work on them takes. Those on the host are not copied."""
    may_stay = set() if schema.stays_on_host else set(schema.data_keys)
    contents: Contents = {}
    for key in schema.entries:
        stays = key in may_stay and not is_host(tensors[key].device)
        contents[key] = tensors[key].detach() if stays else as_array(tensors[key])
    return contents


def as_tensors(schema: Schema, contents: Contents) -> dict[str, torch.Tensor]:
    tensors = {}
    for key, values in contents.items():
        dtype = schema.entries[key].spec.dtype
        if isinstance(values, torch.Tensor):
            tensors[key] = values
        elif values.size:
            tensors[key] = as_tensor(values, dtype)
        else:  # torch.save would find the next array at its address
            tensors[key] = torch.empty(values.shape, dtype=dtype, device="cpu")
    return tensors


def zeros_like(values: Array | torch.Tensor, shape: tuple[int, ...]) -> Array | torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.new_zeros(shape)
    return np.zeros(shape, values.dtype)


def host_arrays(contents: Contents) -> dict[str, Array]:
    return {key: array for key, array in contents.items() if not isinstance(array, torch.Tensor)}


def copy_into(target: Array | torch.Tensor, source: Array | torch.Tensor) -> None:
    if isinstance(target, np.ndarray):
        target[...] = as_array(source)
    elif isinstance(source, np.ndarray):
        target.copy_(as_tensor(source, target.dtype))
    else:
        target.copy_(source)


def slots_between(low: int, high: int, length: int) -> list[slice]:
    """The slots of the numbers from `low` up to `high` in a ring of `length`, in their order."""
    start = low % length
    stop = start + high - low
    if stop <= length:
        return [slice(start, stop)] if start < stop else []
    return [slice(start, length), slice(0, stop - length)]


def numbers_in_use(cursors: Array, kind: Kind) -> Array:
    """``[2, envs]``: from and up to which position, or episode, each env's ring is in use."""
    if kind is Kind.BY_POSITION:
        return cursors[[OLDEST, NEXT]]
    # No more episodes are stored than rows, but the open one counts even if it has none.
    episodes = np.maximum(cursors[NEXT] - cursors[OLDEST], 1)
    next_episode = cursors[EPISODE] + 1
    return np.stack([np.maximum(next_episode - episodes, 0), next_episode])


class Occupancy:
    """The slots of each ring that hold a stored row, or an episode of one. It knows no bytes.

    Args:
        dropped: the rows that `kept` leaves out, as `find_dropped` gives them.
    """

    def __init__(
        self, schema: Schema, contents: Contents, dropped: Mapping[int, list[int]] | None = None
    ) -> None:
        self._dropped = dropped or {}
        cursors = as_array(contents[CURSORS_KEY])
        self._schema = schema
        kinds = Kind.BY_POSITION, Kind.BY_EPISODE
        self._bounds = {kind: numbers_in_use(cursors, kind) for kind in kinds}
        self._regions: dict[tuple[Kind, bool], list[Region]] = {}

    def used(self, key: str) -> Iterator[Region]:
        """The slots in use of a ring, env by env and slot by slot, a few megabytes at a time."""
        return self._pieces(key, is_used=True)

    def kept(self, key: str) -> Iterator[Region]:
        """As `used`, but without a leaf's dropped rows, whose pages `compact` may have freed."""
        if not (self._dropped and key in self._schema.data_keys):
            yield from self.used(key)
            return
        most_slots = self._most_slots(key)
        for env, (low, high) in enumerate(self._bounds[Kind.BY_POSITION].T.tolist()):
            edges = [low, *self._dropped.get(env, ()), high]
            for first, stop in zip(edges[::2], edges[1::2], strict=True):
                for slots in slots_between(first, stop, self._schema.max_length):
                    yield from _split((slice(env, env + 1), slots), most_slots)

    def unused(self, key: str) -> Iterator[Region]:
        """All its other slots, likewise."""
        return self._pieces(key, is_used=False)

    def count(self, key: str) -> int:
        """How many slots of a ring are in use."""
        low, high = self._bounds[self._schema.entries[key].kind]
        return int((high - low).sum())

    def nbytes(self, key: str) -> int:
        """The bytes in use of any entry."""
        entry = self._schema.entries[key]
        return entry.row_bytes * (self.count(key) if entry.is_ring else 1)

    def _pieces(self, key: str, is_used: bool) -> Iterator[Region]:
        entry = self._schema.entries[key]
        if (entry.kind, is_used) not in self._regions:
            length = self._schema.shape(entry)[1]
            low, high = self._bounds[entry.kind]
            bounds = (low, high) if is_used else (high, low + length)
            self._regions[entry.kind, is_used] = [*_regions_between(*bounds, length)]
        for region in self._regions[entry.kind, is_used]:
            yield from _split(region, self._most_slots(key))

    def _most_slots(self, key: str) -> int:
        return math.ceil(CHUNK_BYTES / max(self._schema.entries[key].row_bytes, 1))


def _regions_between(low: Array, high: Array, length: int) -> Iterator[Region]:
    """Neighbouring envs share a region if they have the same one run of slots."""
    sizes = high - low
    starts = np.where(sizes == length, 0, low % length)
    first = 0
    for (start, size), alike in itertools.groupby(
        zip(starts.tolist(), sizes.tolist(), strict=True)
    ):
        stop = first + len([*alike])
        runs = slots_between(start, start + size, length)
        if len(runs) == 1:
            yield slice(first, stop), runs[0]
        else:
            for env, slots in itertools.product(range(first, stop), reversed(runs)):
                yield slice(env, env + 1), slots
        first = stop


def _split(region: Region, most_slots: int) -> Iterator[Region]:
    envs, slots = region
    most_envs = max(most_slots // (slots.stop - slots.start), 1)
    for env in range(envs.start, envs.stop, most_envs):
        some_envs = slice(env, min(env + most_envs, envs.stop))
        for slot in range(slots.start, slots.stop, most_slots):
            yield some_envs, slice(slot, min(slot + most_slots, slots.stop))
