"""A call's inputs as tensors on the buffer's device. Those that are there already stay there."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch

from alfbuf.engine.device.calls import Call, Fault
from alfbuf.errors import UnsupportedError
from alfbuf.specs import TensorSpec
from alfbuf.store import tensors
from alfbuf.store.inputs import (
    as_integers,
    as_row_indices,
    as_values,
    has_overflowed,
    may_overflow,
    with_shape,
)

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_PRIORITY = TensorSpec((), torch.float64)


class Inputs:
    """Checks shapes at once. What depends on values that lie on the device, `call` checks.

    Args:
        own_memory: the addresses of the buffer's storages, with which no input may overlap.
    """

    def __init__(self, call: Call, device: torch.device, own_memory: Container[int] = ()) -> None:
        self._call = call
        self._device = device
        self._own_memory = own_memory

    def is_on_device(self, value: Any) -> bool:
        """Whether `value` is a tensor that torch's operations can read there."""
        if not isinstance(value, torch.Tensor) or value.device != self._device:
            return False
        is_dense = value.layout is torch.strided and not value.is_nested
        if not is_dense or value._is_zerotensor():
            return False
        return value.is_meta or tensors.has_memory(value)

    def values(
        self, name: str, value: Any, spec: TensorSpec, outer: tuple[int, ...]
    ) -> torch.Tensor:
        """As `as_values`: `value` in the dtype of `spec`, and the shape ``[*outer, *shape]``."""
        if not self.is_on_device(value) or (value.is_complex() and not spec.dtype.is_complex):
            self._refuse_capture(name)
            return self.upload(as_values(name, value, spec, outer, None), spec.dtype)
        tensor: torch.Tensor = with_shape(name, value, spec, outer)
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.dtype is not spec.dtype:
            return self._converted(tensor, spec)
        return tensor.clone() if tensor.untyped_storage().data_ptr() in self._own_memory else tensor

    def integers(self, name: str, value: Any) -> torch.Tensor:
        """Env ids or positions of any shape, as int64."""
        if self.is_on_device(value) and value.dtype in _INTEGERS:
            integers: torch.Tensor = value.long()
            return integers
        self._refuse_capture(name)
        return self.upload(as_integers(name, value), torch.int64)

    def handles(self, env_ids: Any, positions: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Env ids and positions, broadcast against each other."""
        ids = self.integers("env_ids", env_ids)
        places = self.integers("positions", positions)
        if ids.shape == places.shape:
            return ids, places
        # as_row_indices has the message for shapes that do not fit.
        shape = as_row_indices(np.broadcast_to(0, ids.shape), np.broadcast_to(0, places.shape))[
            0
        ].shape
        return ids.expand(shape), places.expand(shape)

    def priorities(self, value: Any, outer: tuple[int, ...]) -> torch.Tensor:
        """In any dtype of real numbers, since the first operation on them widens it."""
        if self.is_on_device(value) and value.dtype in _FLOATS + _INTEGERS:
            tensor: torch.Tensor = with_shape("priorities", value, _PRIORITY, outer)
            return tensor.detach()
        self._refuse_capture("priorities")
        values = as_values("priorities", value, _PRIORITY, outer, None)
        return self.upload(values, tensors.widest_float(self._device))

    def upload(self, values: Any, dtype: torch.dtype) -> torch.Tensor:
        """For an array or a tensor whose values have been checked."""
        if isinstance(values, torch.Tensor):
            return values.to(self._device)
        return tensors.upload(values, dtype, self._device)

    def _converted(self, tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        result = tensor.to(spec.dtype)
        if not spec.is_discrete:
            if may_overflow(tensor.dtype, spec.dtype):
                self._call.require(~has_overflowed(tensor, result), Fault.LOSSY_VALUE)
        elif spec.dtype is torch.bool:
            self._call.require((result.to(tensor.dtype) == tensor).all(), Fault.LOSSY_VALUE)
        elif not _holds_all(spec.dtype, tensor.dtype):
            # The way back alone would miss a number that wraps round, as -1 does in a uint8.
            is_same = result.to(tensor.dtype) == tensor
            is_same &= result.float().signbit() == (tensor.float() < 0)
            is_same &= (result.float() - tensor.float()).abs() <= tensor.float().abs() / 2**20
            self._call.require(is_same.all(), Fault.LOSSY_VALUE)
        return result

    def _refuse_capture(self, name: str) -> None:
        if self._call.is_captured:
            raise UnsupportedError(
                f"{name}: a CUDA graph can capture only inputs that are tensors on the buffer's GPU"
            )


def _holds_all(wanted: torch.dtype, given: torch.dtype) -> bool:
    """Whether the integer dtype `wanted` has every value of `given`."""
    if given is torch.bool:
        return True
    if given.is_floating_point:
        return False
    outer = torch.iinfo(wanted)
    inner = torch.iinfo(given)
    return outer.min <= inner.min and inner.max <= outer.max
