"""Converting a call's inputs to tensors on the buffer's device, without reading anything back."""

from collections.abc import Container
from typing import TypeGuard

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
from alfbuf.system.memory import Array
from alfbuf.typing import Integers, Numbers

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_PRIORITY = TensorSpec((), torch.float64)


class Inputs:
    """Converts the inputs of one call. In each method, `name` is what an error calls the input.

    A wrong shape raises at once, and so does a wrong value on the host. The check of a value that
    lies on the device is added to the call.

    Args:
        call: The call.
        device: The buffer's device.
        own_memory: The addresses of the buffer's own storages. An input in one of them is copied,
            since the write could overwrite it.
    """

    def __init__(self, call: Call, device: torch.device, own_memory: Container[int] = ()) -> None:
        self._call = call
        self._device = device
        self._own_memory = own_memory

    def is_on_device(self, value: object) -> TypeGuard[torch.Tensor]:
        """Says whether `value` is an ordinary tensor with its values on the buffer's device."""
        if not isinstance(value, torch.Tensor) or value.device != self._device:
            return False
        is_dense = value.layout is torch.strided and not value.is_nested
        if not is_dense or value._is_zerotensor():
            return False
        return value.is_meta or tensors.has_memory(value)

    def values(
        self, name: str, value: object, spec: TensorSpec, outer: tuple[int, ...]
    ) -> torch.Tensor:
        """Returns `value` in the dtype of `spec`, with the shape ``[*outer, *spec.shape]``.

        A -1 in `outer` stands for any size.
        """
        if not self.is_on_device(value) or (value.is_complex() and not spec.dtype.is_complex):
            self._refuse_capture(name)
            return self.upload(as_values(name, value, spec, outer, None), spec.dtype)
        tensor: torch.Tensor = with_shape(name, value, spec, outer)
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.dtype is not spec.dtype:
            return self._cast(tensor, spec)
        is_own = tensor.untyped_storage().data_ptr() in self._own_memory
        return tensor.clone() if is_own else tensor

    def integers(self, name: str, value: Integers) -> torch.Tensor:
        """Returns env ids or positions of any shape as int64."""
        if self.is_on_device(value) and value.dtype in _INTEGER_DTYPES:
            return value.long()
        self._refuse_capture(name)
        return self.upload(as_integers(name, value), torch.int64)

    def row_indices(
        self, env_ids: Integers, positions: Integers
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns env ids and positions as int64, broadcast against each other."""
        env_ids = self.integers("env_ids", env_ids)
        positions = self.integers("positions", positions)
        if env_ids.shape == positions.shape:
            return env_ids, positions
        # The host's function broadcasts stand-ins, so that it words the error if they do not fit.
        broadcast, _ = as_row_indices(
            np.broadcast_to(0, env_ids.shape), np.broadcast_to(0, positions.shape)
        )
        return env_ids.expand(broadcast.shape), positions.expand(broadcast.shape)

    def priorities(self, value: Numbers, outer: tuple[int, ...]) -> torch.Tensor:
        """Returns priorities of the shape `outer`. They keep their dtype, as weighing widens it."""
        if self.is_on_device(value) and value.dtype in _FLOAT_DTYPES + _INTEGER_DTYPES:
            tensor: torch.Tensor = with_shape("priorities", value, _PRIORITY, outer)
            return tensor.detach()
        self._refuse_capture("priorities")
        values = as_values("priorities", value, _PRIORITY, outer, None)
        return self.upload(values, tensors.widest_float(self._device))

    def upload(self, values: torch.Tensor | Array, dtype: torch.dtype) -> torch.Tensor:
        """Moves values that were checked already to the device. An array gets `dtype`."""
        if isinstance(values, torch.Tensor):
            return values.to(self._device)
        return tensors.upload(values, dtype, self._device)

    def _cast(self, tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        """Returns `tensor` in the dtype of `spec`, and adds the check that its values fit that."""
        result = tensor.to(spec.dtype)
        if not spec.is_discrete:
            if may_overflow(tensor.dtype, spec.dtype):
                self._call.require(~has_overflowed(tensor, result), Fault.LOSSY_VALUE)
        elif spec.dtype is torch.bool:
            self._call.require((result.to(tensor.dtype) == tensor).all(), Fault.LOSSY_VALUE)
        elif not _holds_all_values(spec.dtype, tensor.dtype):
            # Casting back alone would miss a number that wraps round, as -1 does in a uint8.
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


def _holds_all_values(wanted: torch.dtype, given: torch.dtype) -> bool:
    """Says whether the integer dtype `wanted` can hold every value of the dtype `given`."""
    if given is torch.bool:
        return True
    if given.is_floating_point:
        return False
    wanted_range = torch.iinfo(wanted)
    given_range = torch.iinfo(given)
    return wanted_range.min <= given_range.min and given_range.max <= wanted_range.max
