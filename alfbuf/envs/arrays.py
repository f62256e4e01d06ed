"""Nests of NumPy arrays in shared memory, and checked writes into them.

`map_arrays` and `write` run for every step, so they open only what spaces give: dicts and tuples.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from alfbuf import nest
from alfbuf.errors import DTypeError, ShapeError, StructureError
from alfbuf.ipc import SharedMemory
from alfbuf.kernels.protocol import Array
from alfbuf.nest.structure import Nest
from alfbuf.specs import CARRIERS, TensorSpec

_CACHE_LINE = 64


def batched(spec: Nest, *outer: int) -> Nest:
    """`spec` with the axes `outer` before each shape."""
    return nest.map_structure(lambda leaf: TensorSpec((*outer, *leaf.shape), leaf.dtype), spec)


class SharedArrays:
    """One zeroed array for each leaf of `spec`, in a block that travels through multiprocessing."""

    def __init__(self, spec: Nest, memory: SharedMemory | None = None) -> None:
        leaves = nest.flatten(spec)
        sizes = [leaf.numel * leaf.dtype.itemsize for leaf in leaves]
        starts = np.cumsum([0, *(math.ceil(size / _CACHE_LINE) * _CACHE_LINE for size in sizes)])
        self._spec, self._memory = spec, memory or SharedMemory(int(starts[-1]))
        arrays = [
            np.ndarray(leaf.shape, CARRIERS[leaf.dtype], self._memory.array, start)
            for leaf, start in zip(leaves, starts, strict=False)
        ]
        self.arrays: Nest = nest.pack_sequence_as(spec, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._spec, self._memory)

    def tensors(self) -> Nest:
        """Tensors on the same memory as `arrays`."""
        return nest.map_structure(
            lambda array, leaf: torch.from_numpy(array).view(leaf.dtype), self.arrays, self._spec
        )


def map_arrays(fn: Callable[[Any], Any], arrays: Nest) -> Nest:
    if type(arrays) is dict:
        return {key: map_arrays(fn, part) for key, part in arrays.items()}
    if type(arrays) is tuple:
        return tuple(map_arrays(fn, part) for part in arrays)
    return fn(arrays)


def take(arrays: Nest, rows: Any) -> Nest:
    """A copy of `rows` of each array."""
    if type(rows) is np.ndarray:
        return map_arrays(lambda array: array[rows], arrays)
    return map_arrays(lambda array: array[rows].copy(), arrays)


def write(arrays: Nest, index: Any, value: Nest, path: str) -> None:
    """``array[index] = leaf`` for each array, with no broadcasting and no lossy change of kind."""
    if type(arrays) is np.ndarray:
        shape = arrays.shape[1:] if type(index) is int else arrays[index].shape
        if type(value) is not np.ndarray or value.dtype != arrays.dtype or value.shape != shape:
            value = _convert(value, shape, arrays.dtype, path)
        arrays[index] = value
    elif type(arrays) is dict:
        if not isinstance(value, dict) or value.keys() != arrays.keys():
            got = list(value) if isinstance(value, dict) else type(value).__name__
            raise StructureError(f"field {path!r}: expected a dict of {list(arrays)}, got {got}")
        for key, part in arrays.items():
            write(part, index, value[key], f"{path}.{key}")
    else:
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(arrays):
            raise StructureError(f"field {path!r}: expected {len(arrays)} parts, got {value!r}")
        for key, part in enumerate(arrays):
            write(part, index, value[key], f"{path}.{key}")


def _convert(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], path: str) -> Array:
    given = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    if given.shape != shape:
        raise ShapeError(f"field {path!r}: expected shape {shape}, got {given.shape}")
    if given.dtype == dtype:
        return given
    is_discrete = dtype.kind in "biu"
    if given.dtype.kind not in ("biu" if is_discrete else "biuf"):
        raise DTypeError(f"field {path!r}: expected {dtype}, got {given.dtype}")
    converted: Array = given.astype(dtype)
    if is_discrete and np.any(converted != given):
        raise DTypeError(f"field {path!r}: {given[converted != given][0]} does not fit {dtype}")
    return converted
