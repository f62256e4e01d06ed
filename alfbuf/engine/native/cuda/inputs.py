"""A call's inputs as contiguous tensors on the GPU. A deferred call reads no value back."""

from typing import Any

import numpy as np
import torch

from alfbuf.errors import UnsupportedError
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import (
    as_handles,
    as_integers,
    as_values,
    has_overflowed,
    may_overflow,
    with_shape,
)
from alfbuf.store.tensors import as_tensor, has_memory, to_device

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Inputs:
    """`is_lossy` is None, or one bool on the GPU: whether a conversion there changed a value."""

    def __init__(self, device: torch.device, is_deferred: bool, is_captured: bool) -> None:
        self._device, self._is_deferred, self._is_captured = device, is_deferred, is_captured
        self.is_lossy: torch.Tensor | None = None

    def is_there(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device == self._device

    def open(self, name: str, value: Any, spec: TensorSpec, outer: tuple[int, ...]) -> torch.Tensor:
        """As `as_values`."""
        if self.is_there(value) and value.layout is torch.strided and _is_real(value):
            tensor: torch.Tensor = with_shape(name, value, spec, outer)
            if tensor.dtype is spec.dtype:
                return tensor.resolve_conj().resolve_neg().contiguous()
            if not spec.is_discrete and torch.can_cast(tensor.dtype, spec.dtype):
                result = tensor.detach().to(spec.dtype).resolve_conj().contiguous()
                if may_overflow(tensor.dtype, spec.dtype):
                    self._note_loss(has_overflowed(tensor, result))
                return result
            if self._is_deferred and not tensor.is_complex():
                return self._narrowed(tensor.detach(), spec.dtype).contiguous()
        return self.upload(name, as_values(name, value, spec, outer, None), spec.dtype)

    def handle(self, name: str, value: Any) -> torch.Tensor:
        """Env ids or positions, as `as_integers`."""
        if self.is_there(value) and value.dtype in _INTEGERS and _is_real(value):
            return value.to(torch.int64).contiguous()  # type: ignore[no-any-return]
        return self.upload(name, as_integers(name, value), torch.int64)

    def upload(self, name: str, values: Any, dtype: torch.dtype) -> torch.Tensor:
        """For values that have been checked."""
        if self._is_captured:
            raise UnsupportedError(
                f"{name}: a CUDA graph can capture only inputs that are tensors on the buffer's GPU"
            )
        if not isinstance(values, torch.Tensor):
            values = as_tensor(values if values.flags.writeable else values.copy(), dtype)
        return to_device(values, self._device).contiguous()

    def _narrowed(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        result = tensor.to(dtype)
        differs = ((result.to(tensor.dtype) != tensor) | (result.double() != tensor.double())).any()
        self._note_loss(differs)
        return result

    def _note_loss(self, is_lossy: torch.Tensor) -> None:
        self.is_lossy = is_lossy if self.is_lossy is None else self.is_lossy | is_lossy


def broadcast(env_ids: torch.Tensor, positions: torch.Tensor) -> list[torch.Tensor]:
    shapes = (np.broadcast_to(0, each.shape) for each in (env_ids, positions))
    shape = as_handles(*shapes)[0].shape  # which has the message for those that do not fit
    return [each.expand(shape).contiguous() for each in (env_ids, positions)]


def _is_real(tensor: torch.Tensor) -> bool:
    """Whether a kernel could read it. Only an unusual tensor is looked at closely."""
    try:
        return (tensor.data_ptr() != 0 and tensor.storage_offset() == 0) or (
            has_memory(tensor) and not tensor._is_zerotensor()
        )
    except RuntimeError:
        return False
