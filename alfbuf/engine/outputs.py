"""Allocating a batch's outputs on the host. The C reuses the memory of large ones once freed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import is_ragged_or_text, numpy_dtype_of
from alfbuf.engine.native import _host
from alfbuf.errors import ShapeError
from alfbuf.specs import MAX_ARRAY_AXES, TensorSpec
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

_CACHED_ALLOCATORS = 1024


class OutputAllocator:
    """Allocates one unfilled output for each of some specs."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = specs
        self._most_outer_axes = MAX_ARRAY_AXES - max((len(spec.shape) for spec in specs), default=0)
        self._object_indices = [
            index for index, spec in enumerate(specs) if is_ragged_or_text(spec)
        ]
        self._layouts = tuple(
            (tuple(spec.shape), numpy_dtype_of(spec), spec.dtype is torch.bfloat16)
            for spec in specs
            if not is_ragged_or_text(spec)
        )

    def make(self, outer: tuple[int, ...], pinned: bool) -> tuple[list[Array], list[torch.Tensor]]:
        """Returns new outputs ``[*outer, *spec.shape]``, as arrays and as tensors over them.

        A text or ragged field gets an array of objects. No tensor can hold those, so that array is
        in both lists.
        """
        if len(outer) > self._most_outer_axes:
            raise ShapeError(
                f"a batch has at most {MAX_ARRAY_AXES} axes, with those that a buffer adds"
            )
        outputs = self._make_pinned(outer) if pinned else _host.new_outputs(outer, self._layouts)
        for index in self._object_indices:
            arrays, tensors = outputs
            objects: Any = np.empty(outer + self._specs[index].shape, object)
            arrays.insert(index, objects)
            tensors.insert(index, objects)
        return outputs

    def _make_pinned(self, outer: tuple[int, ...]) -> tuple[list[Array], list[torch.Tensor]]:
        tensors = [
            torch.empty(outer + spec.shape, dtype=spec.dtype, device="cpu", pin_memory=True)
            for spec in self._specs
            if not is_ragged_or_text(spec)
        ]
        return [as_array(tensor) for tensor in tensors], tensors


def allocators_for(specs: Sequence[TensorSpec]) -> Callable[..., OutputAllocator]:
    """Returns a cached function that takes indices into `specs`, and returns their allocator."""

    @functools.lru_cache(_CACHED_ALLOCATORS)
    def allocator(*leaves: int) -> OutputAllocator:
        return OutputAllocator([specs[leaf] for leaf in leaves])

    return allocator
