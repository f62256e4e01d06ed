"""Nests of NumPy arrays in shared memory, and checked writes into them.

`map_arrays` and `write` run for every step, so they know only the nests that spaces give: plain
dicts and tuples. `alfbuf.nest` knows more, and is slower.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from alfbuf import nest
from alfbuf.errors import StructureError
from alfbuf.nest.records import named_items
from alfbuf.nest.structure import Nest
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store.inputs import as_values
from alfbuf.store.tensors import as_tensor
from alfbuf.system.memory import SharedMemory, private_memory

ALL = slice(None)
_CACHE_LINE = 64


def batched(spec: Nest, *outer: int) -> Nest:
    """`spec` with the axes `outer` before each shape."""
    return nest.map_structure(lambda leaf: TensorSpec((*outer, *leaf.shape), leaf.dtype), spec)


class SharedArrays:
    """One zeroed array for each leaf of `spec`, in a block that travels through multiprocessing.

    With `is_private` the block is this process's own, and stays here.
    """

    def __init__(
        self, spec: Nest, memory: SharedMemory | None = None, is_private: bool = False
    ) -> None:
        leaves = nest.flatten(spec)
        sizes = [leaf.numel * leaf.dtype.itemsize for leaf in leaves]
        starts = np.cumsum(
            [0, *(math.ceil(size / _CACHE_LINE) * _CACHE_LINE for size in sizes)], dtype=np.int64
        )
        self._spec = spec
        self.is_private = is_private
        size = int(starts[-1])
        self._memory = None if is_private else memory or SharedMemory(size)
        block = self._memory.array if self._memory else private_memory(size)
        arrays = [
            np.ndarray(leaf.shape, CARRIERS[leaf.dtype], block, start)
            for leaf, start in zip(leaves, starts, strict=False)
        ]
        self.arrays: Nest = nest.pack_sequence_as(spec, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._spec, self._memory)

    def tensors(self) -> Nest:
        """Tensors on the same memory as `arrays`."""
        return nest.map_structure(
            lambda array, leaf: as_tensor(array, leaf.dtype), self.arrays, self._spec
        )


def map_arrays(fn: Callable[[Any], Any], arrays: Nest) -> Nest:
    if type(arrays) is dict:
        return {key: map_arrays(fn, part) for key, part in arrays.items()}
    if type(arrays) is tuple:
        return tuple(map_arrays(fn, part) for part in arrays)
    return fn(arrays)


def take(arrays: Nest, rows: Any) -> Nest:
    """A copy of `rows` of each array."""
    if type(arrays) is not np.ndarray:
        return map_arrays(lambda array: take(array, rows), arrays)
    # Indexing by an array copies already.
    return arrays[rows] if type(rows) is np.ndarray else arrays[rows].copy()


def write(arrays: Nest, index: Any, value: Nest, path: str) -> None:
    """``array[index] = leaf`` for each array, with no broadcasting and no lossy change of kind."""
    if type(arrays) is np.ndarray:
        if index is ALL:
            shape = arrays.shape
        else:
            shape = arrays.shape[1:] if type(index) is int else arrays[index].shape
        if type(value) is not np.ndarray or value.dtype != arrays.dtype or value.shape != shape:
            value = as_values(f"field {path!r}", value, _scalar_spec(arrays.dtype), shape, None)
        arrays[index] = value
    elif type(arrays) is dict:
        items = value if type(value) is dict else named_items(value)
        if items is None or items.keys() != arrays.keys():
            got = type(value).__name__ if items is None else list(items)
            raise StructureError(f"field {path!r}: expected a dict of {list(arrays)}, got {got}")
        for key, part in arrays.items():
            write(part, index, items[key], f"{path}.{key}")
    else:
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(arrays):
            raise StructureError(f"field {path!r}: expected {len(arrays)} parts, got {value!r}")
        for key, part in enumerate(arrays):
            write(part, index, value[key], f"{path}.{key}")


@functools.cache
def _scalar_spec(dtype: np.dtype[Any]) -> TensorSpec:
    return TensorSpec((), dtype)
