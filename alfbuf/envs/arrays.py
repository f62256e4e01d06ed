"""Nests of NumPy arrays in shared memory, and checked writes into them.

`map_arrays`, `copy_rows` and `write_rows` run for every step, so they know only the nests that
spaces give: plain dicts and tuples. `alfbuf.nest` knows more kinds, and is slower.
"""

import functools
import math
from collections.abc import Callable
from typing import Self, TypeAlias

import numpy as np

from alfbuf import nest
from alfbuf.errors import StructureError
from alfbuf.nest.records import named_items
from alfbuf.nest.structure import Nest
from alfbuf.specs import NUMPY_DTYPES, TensorSpec, bytes_of
from alfbuf.store.inputs import as_values
from alfbuf.store.tensors import as_tensor
from alfbuf.system.memory import Array, SharedMemory, private_memory

# An index into the first axis of an array, or into its first two.
Rows: TypeAlias = int | slice | Array | tuple[int | Array, int]

ALL_ROWS = slice(None)
_CACHE_LINE_BYTES = 64


def batched_spec(spec: Nest, *outer: int) -> Nest:
    """Returns `spec` with the axes `outer` put before the shape of each leaf."""
    return nest.map_structure(lambda leaf: TensorSpec((*outer, *leaf.shape), leaf.dtype), spec)


class SharedArrays:
    """One zeroed array for each leaf of a spec, all in one block of shared memory.

    A process that gets this object through multiprocessing sees the same memory.

    Args:
        spec: the shapes and dtypes of the arrays.
        memory: the block to use, in a process that receives the object. By default it is new.
        is_private: whether to use private memory, for arrays that stay in this process.

    Attributes:
        arrays: the arrays, in the structure of `spec`.
    """

    def __init__(
        self, spec: Nest, memory: SharedMemory | None = None, is_private: bool = False
    ) -> None:
        self._spec = spec
        self.is_private = is_private
        leaves = nest.flatten(spec)
        offsets = []
        size = 0
        for leaf in leaves:
            offsets.append(size)
            cache_lines = math.ceil(bytes_of(leaf) / _CACHE_LINE_BYTES)
            size += cache_lines * _CACHE_LINE_BYTES

        if is_private:
            self._memory = None
            block = private_memory(size)
        else:
            self._memory = memory or SharedMemory(size)
            block = self._memory.array
        arrays = [
            np.ndarray(leaf.shape, NUMPY_DTYPES[leaf.dtype], block, offset)
            for leaf, offset in zip(leaves, offsets, strict=True)
        ]
        self.arrays: Nest = nest.pack_sequence_as(spec, arrays)

    def __reduce__(self) -> tuple[type[Self], tuple[Nest, SharedMemory | None]]:
        return type(self), (self._spec, self._memory)

    def tensors(self) -> Nest:
        """Returns tensors on the same memory as `arrays`."""
        return nest.map_structure(
            lambda array, leaf: as_tensor(array, leaf.dtype), self.arrays, self._spec
        )


def map_arrays(fn: Callable[[Nest], object], arrays: Nest) -> Nest:
    """Applies `fn` to each leaf of a nest of plain dicts and tuples."""
    if type(arrays) is dict:
        return {key: map_arrays(fn, child) for key, child in arrays.items()}
    if type(arrays) is tuple:
        return tuple(map_arrays(fn, child) for child in arrays)
    return fn(arrays)


def copy_rows(arrays: Nest, rows: Rows) -> Nest:
    """Returns a copy of ``array[rows]`` for each array of the nest."""
    if type(arrays) is not np.ndarray:
        return map_arrays(lambda array: copy_rows(array, rows), arrays)
    if type(rows) is np.ndarray:
        return arrays[rows]  # Indexing by an array copies already.
    return arrays[rows].copy()


def write_rows(arrays: Nest, rows: Rows, value: Nest, path: str) -> None:
    """Does ``array[rows] = leaf`` for each array of `arrays` and the matching leaf of `value`.

    Unlike NumPy, it refuses to broadcast, and refuses a conversion that would lose information,
    such as from a fraction to an integer. `path` is the field's name in error messages.
    """
    if type(arrays) is np.ndarray:
        # The first two cases find the shape without indexing, for speed.
        if rows is ALL_ROWS:
            shape = arrays.shape
        elif type(rows) is int:
            shape = arrays.shape[1:]
        else:
            shape = arrays[rows].shape
        if type(value) is not np.ndarray or value.dtype != arrays.dtype or value.shape != shape:
            value = as_values(f"field {path!r}", value, _scalar_spec(arrays.dtype), shape, None)
        arrays[rows] = value
    elif type(arrays) is dict:
        items = value if type(value) is dict else named_items(value)
        if items is None or items.keys() != arrays.keys():
            got = type(value).__name__ if items is None else list(items)
            raise StructureError(f"field {path!r}: expected a dict of {list(arrays)}, got {got}")
        for key, child in arrays.items():
            write_rows(child, rows, items[key], f"{path}.{key}")
    else:
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(arrays):
            raise StructureError(f"field {path!r}: expected {len(arrays)} parts, got {value!r}")
        for index, child in enumerate(arrays):
            write_rows(child, rows, value[index], f"{path}.{index}")


@functools.cache
def _scalar_spec(dtype: np.dtype[np.generic]) -> TensorSpec:
    return TensorSpec((), dtype)
