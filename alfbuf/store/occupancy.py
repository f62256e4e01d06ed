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

# The values of every entry of a schema, by its key. Only a column on an accelerator is a tensor.
Contents: TypeAlias = dict[str, Array | torch.Tensor]
# An index into a ring: a range of envs, and a range of their slots.
Region: TypeAlias = tuple[slice, slice]


def as_contents(schema: Schema, tensors: Mapping[str, torch.Tensor]) -> Contents:
    """Converts a snapshot's tensors to arrays, except for columns that may stay on an accelerator.

    Tensors on the host are not copied.
    """
    may_stay = set() if schema.stays_on_host else set(schema.data_keys)
    contents: Contents = {}
    for key in schema.entries:
        stays = key in may_stay and not is_host(tensors[key].device)
        contents[key] = tensors[key].detach() if stays else as_array(tensors[key])
    return contents


def as_tensors(schema: Schema, contents: Contents) -> dict[str, torch.Tensor]:
    """Converts `contents` to tensors that share its memory."""
    tensors = {}
    for key, values in contents.items():
        dtype = schema.entries[key].spec.dtype
        if isinstance(values, torch.Tensor):
            tensors[key] = values
        elif values.size:
            tensors[key] = as_tensor(values, dtype)
        else:  # At an empty array's address, torch.save would find the next array.
            tensors[key] = torch.empty(values.shape, dtype=dtype, device="cpu")
    return tensors


def zeros_like(values: Array | torch.Tensor, shape: tuple[int, ...]) -> Array | torch.Tensor:
    """Returns zeros of the given shape, with the type, dtype and device of `values`."""
    if isinstance(values, torch.Tensor):
        return values.new_zeros(shape)
    return np.zeros(shape, values.dtype)


def host_arrays(contents: Contents) -> dict[str, Array]:
    """Returns the entries of `contents` that are NumPy arrays."""
    return {key: array for key, array in contents.items() if not isinstance(array, torch.Tensor)}


def copy_into(target: Array | torch.Tensor, source: Array | torch.Tensor) -> None:
    """Copies values between any two arrays or tensors."""
    if isinstance(target, np.ndarray):
        target[...] = as_array(source)
    elif isinstance(source, np.ndarray):
        target.copy_(as_tensor(source, target.dtype))
    else:
        target.copy_(source)


def slots_between(low: int, high: int, length: int) -> list[slice]:
    """Returns the slots of the numbers from `low` up to `high`, in a ring of `length`.

    The list is in the order of the numbers. It has two slices if they wrap around.
    """
    start = low % length
    stop = start + high - low
    if stop <= length:
        return [slice(start, stop)] if start < stop else []
    return [slice(start, length), slice(0, stop - length)]


def numbers_in_use(cursors: Array, kind: Kind) -> Array:
    """Returns ``[2, envs]``: each env's first number in use, and the number after its last.

    The numbers are positions or episode numbers, by the ring's `kind`.
    """
    if kind is Kind.BY_POSITION:
        return cursors[[OLDEST, NEXT]]
    # No more episodes are stored than rows, but the open one counts even if it has none.
    episodes = np.maximum(cursors[NEXT] - cursors[OLDEST], 1)
    next_episode = cursors[EPISODE] + 1
    return np.stack([np.maximum(next_episode - episodes, 0), next_episode])


class Occupancy:
    """Finds the slots of each ring that hold a stored row, or the episode of a stored row.

    It does not cover the ring of bytes.

    Args:
        contents: must have the cursors. No other entry is read.
        dropped: the rows that `kept` leaves out, in the form that `find_dropped` returns.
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
        """Yields the slots in use of a ring in chunks, env by env and lowest slot first."""
        return self._chunks(key, is_used=True)

    def kept(self, key: str) -> Iterator[Region]:
        """Yields the slots in use of a ring, but leaves out dropped rows if the ring is a leaf's.

        `compact` may have freed the pages of those rows.
        """
        if not (self._dropped and key in self._schema.data_keys):
            yield from self.used(key)
            return
        max_slots = self._slots_per_chunk(key)
        for env, (low, high) in enumerate(self._bounds[Kind.BY_POSITION].T.tolist()):
            edges = [low, *self._dropped.get(env, ()), high]
            for first, stop in zip(edges[::2], edges[1::2], strict=True):
                for slots in slots_between(first, stop, self._schema.max_length):
                    yield from _split((slice(env, env + 1), slots), max_slots)

    def unused(self, key: str) -> Iterator[Region]:
        """Yields the slots of a ring that are not in use, chunk by chunk."""
        return self._chunks(key, is_used=False)

    def count(self, key: str) -> int:
        """Returns how many slots of a ring are in use, in all envs."""
        low, high = self._bounds[self._schema.entries[key].kind]
        return int((high - low).sum())

    def nbytes(self, key: str) -> int:
        """Returns the bytes in use of a ring, or the size of any other array."""
        entry = self._schema.entries[key]
        return entry.row_bytes * (self.count(key) if entry.is_ring else 1)

    def _chunks(self, key: str, is_used: bool) -> Iterator[Region]:
        entry = self._schema.entries[key]
        if (entry.kind, is_used) not in self._regions:
            length = self._schema.shape(entry)[1]
            low, high = self._bounds[entry.kind]
            if is_used:
                regions = _regions_between(low, high, length)
            else:
                regions = _regions_between(high, low + length, length)
            self._regions[entry.kind, is_used] = list(regions)
        for region in self._regions[entry.kind, is_used]:
            yield from _split(region, self._slots_per_chunk(key))

    def _slots_per_chunk(self, key: str) -> int:
        return math.ceil(CHUNK_BYTES / max(self._schema.entries[key].row_bytes, 1))


def _regions_between(low: Array, high: Array, length: int) -> Iterator[Region]:
    """Yields the slots of the numbers from `low` up to `high` of each env, lowest slot first.

    Neighbouring envs share a region if they use the same slots, and those do not wrap.
    """
    sizes = high - low
    starts = np.where(sizes == length, 0, low % length)
    ranges = zip(starts.tolist(), sizes.tolist(), strict=True)
    first_env = 0
    for (start, size), group in itertools.groupby(ranges):
        stop_env = first_env + len(list(group))
        runs = slots_between(start, start + size, length)
        if len(runs) == 1:
            yield slice(first_env, stop_env), runs[0]
        else:
            for env, slots in itertools.product(range(first_env, stop_env), reversed(runs)):
                yield slice(env, env + 1), slots
        first_env = stop_env


def _split(region: Region, max_slots: int) -> Iterator[Region]:
    """Cuts a region into smaller ones, each with at most `max_slots` slots in all its envs."""
    envs, slots = region
    max_envs = max(max_slots // (slots.stop - slots.start), 1)
    for env in range(envs.start, envs.stop, max_envs):
        some_envs = slice(env, min(env + max_envs, envs.stop))
        for slot in range(slots.start, slots.stop, max_slots):
            yield some_envs, slice(slot, min(slot + max_slots, slots.stop))
