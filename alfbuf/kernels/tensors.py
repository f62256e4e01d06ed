"""Moving values between NumPy and torch, bit for bit.

Work on host memory is done in NumPy, because a forked child hangs in torch's parallel operations
once its parent has used them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.kernels.protocol import Array
from alfbuf.specs import CARRIERS, TensorSpec

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_host(device: torch.device) -> bool:
    """Whether work on this device's memory is done by the kernels and NumPy, and not by torch."""
    return device.type == "cpu"


def as_array(tensor: torch.Tensor) -> Array:
    """A tensor's values on the host, without a copy if they are there. bfloat16 comes as int16."""
    # Autograd makes zeros that have no memory, for which torch 2.7 gives NumPy unfilled bytes.
    if tensor._is_zerotensor():
        tensor = tensor.clone()
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.detach().resolve_neg().view(torch.int16)
    return tensor.numpy(force=True)


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `as_array`. The result shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


class Blanks:
    """Makes unfilled outputs on the host, one for each spec, as arrays and as tensors."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = specs
        self._formats = [(spec.shape, CARRIERS[spec.dtype]) for spec in specs]
        self._has_bfloat16 = any(spec.dtype is torch.bfloat16 for spec in specs)

    def make(
        self, outer: tuple[int, ...], pinned: bool
    ) -> tuple[tuple[Array, ...], list[torch.Tensor]]:
        """Each is ``[*outer, *shape]``. An array and its tensor share their memory."""
        if pinned:
            tensors = [
                torch.empty(outer + spec.shape, dtype=spec.dtype, device="cpu", pin_memory=True)
                for spec in self._specs
            ]
            return tuple(map(as_array, tensors)), tensors
        arrays = tuple([np.empty(outer + shape, dtype) for shape, dtype in self._formats])
        return arrays, self.as_tensors(arrays)

    def as_tensors(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        """One array for each spec, as tensors of the specs' dtypes."""
        if self._has_bfloat16:
            return [*map(as_tensor, arrays, [spec.dtype for spec in self._specs])]
        return [*map(torch.from_numpy, arrays)]


def as_signed(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, in a dtype that torch can index and select on every device."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """An array or tensor on `device`, without making the host wait for a CUDA stream."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values if values.flags.carray else values.copy())
        if device.type == "cpu":
            return values  # type: ignore[no-any-return]
    if device.type == "cuda" and values.is_cpu:
        # A copy of our own, since the caller may change its memory before the transfer runs.
        pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        as_array(pinned)[...] = as_array(values)
        return pinned.to(device, non_blocking=True)
    result: torch.Tensor = values.to(device)
    return result


def assign(target: torch.Tensor, where: Array, source: torch.Tensor | None) -> torch.Tensor:
    """`target` with the values of `source`, or zeros, where a mask over its first axes is true.

    `source` broadcasts against `target`. On the host, `target` is changed in place.
    """
    if not where.any():
        return target
    if is_host(target.device):
        array = as_array(target)
        array[where] = (
            0 if source is None else np.broadcast_to(as_array(source), array.shape)[where]
        )
        return target
    mask = to_device(where, target.device).view(*where.shape, *[1] * (target.ndim - where.ndim))
    kept = as_signed(target)
    new = kept.new_zeros(()) if source is None else as_signed(source)
    return torch.where(mask, new, kept).view(target.dtype)


def take(source: torch.Tensor, indices: Array) -> torch.Tensor:
    """``source[indices]``, for indices on the host."""
    if is_host(source.device):
        return as_tensor(as_array(source)[indices], source.dtype)
    return as_signed(source)[to_device(indices, source.device)].view(source.dtype)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous, detached copy."""
    if is_host(tensor.device):
        return as_tensor(as_array(tensor).copy(), tensor.dtype)
    return tensor.detach().clone(memory_format=torch.contiguous_format)
