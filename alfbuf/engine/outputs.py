"""Unfilled outputs on the host. A large one gets the memory of one that was freed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import carrier_of, is_object
from alfbuf.engine.native import _host
from alfbuf.errors import ShapeError
from alfbuf.specs import AXES, TensorSpec
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array


class OutputAllocator:
    """Makes one output for each spec, as an array and as a tensor."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = specs
        self._most_outer_axes = AXES - max((len(spec.shape) for spec in specs), default=0)
        self._objects = [index for index, spec in enumerate(specs) if is_object(spec)]
        self._layouts = tuple(
            (tuple(spec.shape), carrier_of(spec), spec.dtype is torch.bfloat16)
            for spec in specs
            if not is_object(spec)
        )

    def make(self, outer: tuple[int, ...], pinned: bool) -> tuple[list[Array], list[torch.Tensor]]:
        """Each is ``[*outer, *shape]``. An array and its tensor share their memory.

        An array of objects stands in for its own tensor.
        """
        if len(outer) > self._most_outer_axes:
            raise ShapeError(f"a batch has at most {AXES} axes, with those that a buffer adds")
        outputs = self._make_pinned(outer) if pinned else _host.new_outputs(outer, self._layouts)
        for index in self._objects:
            objects: Any = np.empty(outer + self._specs[index].shape, object)
            for leaves in outputs:
                leaves.insert(index, objects)
        return outputs

    def _make_pinned(self, outer: tuple[int, ...]) -> tuple[list[Array], list[torch.Tensor]]:
        tensors = [
            torch.empty(outer + spec.shape, dtype=spec.dtype, device="cpu", pin_memory=True)
            for spec in self._specs
            if not is_object(spec)
        ]
        return [as_array(tensor) for tensor in tensors], tensors


def allocators_for(specs: Sequence[TensorSpec]) -> Callable[..., OutputAllocator]:
    """Given the indices of some of `specs`, it gives their `OutputAllocator`."""
    return functools.lru_cache(1024)(lambda *leaves: OutputAllocator([specs[at] for at in leaves]))
