"""Moving values between NumPy and torch, bit for bit.

Work on host memory is done in NumPy, because a forked child hangs in torch's parallel operations
once its parent has used them.
"""

import math
from typing import Any

import numpy as np
import torch

from alfbuf.errors import NoSpaceError, UnsupportedError
from alfbuf.specs import CARRIERS
from alfbuf.system.memory import Array, private_memory, require_memory

# It gives -1 outside a backward pass. `ModuleTracker.is_bw` says the same, in thrice the time.
_backward_pass = torch._C._current_graph_task_id
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

# On a device, each column has a row of zeros to read, and a row to write to in vain.
SPARE_ROWS = 2


def is_host(device: torch.device) -> bool:
    """Whether work on this device's memory is done in C and NumPy, and not by torch."""
    return device.type == "cpu"


def widest_float(device: torch.device) -> torch.dtype:
    """float64, unless the device lacks it, as Apple's do."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def zeros_on(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that can be changed in any mode. On the host, pages are taken at first use."""
    size = math.prod(shape) * dtype.itemsize
    try:
        with torch.inference_mode(False):
            if device.type != "cpu" or not size:
                return torch.zeros(shape, dtype=dtype, device=device)
            require_memory(size)
            return torch.from_numpy(private_memory(size)).view(dtype).view(shape)
    except torch.OutOfMemoryError as error:
        raise NoSpaceError(f"{size:,} more bytes are needed on {device}: {error}") from None


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a tensor whose storage was freed or cut, and for tracers' stand-ins."""
    if tensor._is_zerotensor() or not tensor.numel():
        return True
    try:
        storage = tensor.untyped_storage()
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in steps)
        return storage.data_ptr() != 0 and (last + 1) * tensor.itemsize <= storage.nbytes()
    except RuntimeError:
        return False


def refuse_capture() -> None:
    """Raises if this thread is recording a CUDA graph."""
    cuda: Any = torch.cuda
    if cuda.is_initialized() and cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "a buffer cannot be used while a CUDA graph is captured, since a replay would not move "
            "its cursors: call it outside the graph, and copy to or from the graph's tensors"
        )


def refuse_backward_pass(call: str) -> None:
    """Raises if this thread is in a backward pass."""
    if _backward_pass() != -1:
        raise UnsupportedError(
            f"{call} was called in a backward pass. Activation checkpointing repeats it there, "
            "which would add the rows twice, or take the gradient of another batch: call it "
            "outside the checkpointed function"
        )


def as_array(tensor: torch.Tensor | Array) -> Array:
    """A tensor's values on the host, without a copy if they are there. bfloat16 comes as int16."""
    if isinstance(tensor, np.ndarray):  # of objects, which has no tensor
        return tensor
    if tensor._is_zerotensor():  # autograd makes zeros that have no memory
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.detach().resolve_neg().view(torch.int16)
    return tensor.numpy(force=True)


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `as_array`. The result shares the array's memory."""
    if array.dtype.hasobject:
        return array  # type: ignore[return-value]
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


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


def upload(values: Array, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A new tensor of `dtype` on `device`. For bfloat16, `values` are its carrier."""
    with np.errstate(over="ignore"):
        array = np.asarray(values, CARRIERS[dtype])
    tensor = to_device(array.copy() if device.type == "cpu" else array, device)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


def assign(
    target: torch.Tensor, where: Array | torch.Tensor, source: torch.Tensor | None
) -> torch.Tensor:
    """`target` with the values of `source`, or zeros, where a mask over its first axes is true.

    `source` broadcasts against `target`. With a NumPy mask, a `target` on the host is changed.
    """
    if isinstance(where, np.ndarray) and not np.count_nonzero(where):
        return target
    where = where.reshape(where.shape + (1,) * (target.ndim - where.ndim))
    if isinstance(target, np.ndarray):  # of objects, each of which is bytes
        return np.where(where, np.array(b"", object), target)
    if isinstance(where, np.ndarray) and is_host(target.device):
        np.copyto(as_array(target), False if source is None else as_array(source), where=where)
        return target
    mask = to_device(where, target.device)
    kept = as_signed(target)
    new = kept.new_zeros(()) if source is None else as_signed(source)
    return torch.where(mask, new, kept).view(target.dtype)


def take(source: torch.Tensor, indices: Array) -> torch.Tensor:
    """``source[indices]``, for integers on the host."""
    if is_host(source.device):
        return as_tensor(as_array(source).take(indices, 0), source.dtype)
    return as_signed(source)[to_device(indices, source.device)].view(source.dtype)


def repeat(source: torch.Tensor, count: int) -> torch.Tensor:
    """A new tensor ``[N * count, *shape]``, from one that is ``[N, 1, *shape]``."""
    if is_host(source.device):
        return as_tensor(as_array(source)[:, 0].repeat(count, 0), source.dtype)
    return as_signed(source).repeat_interleave(count, 1).flatten(0, 1).view(source.dtype)


def concatenate(parts: list[torch.Tensor], axis: int) -> torch.Tensor:
    """As `torch.cat`. A single part is given back as it is."""
    if len(parts) == 1:
        return parts[0]
    if is_host(parts[0].device):
        return as_tensor(np.concatenate([*map(as_array, parts)], axis), parts[0].dtype)
    return torch.cat(parts, axis)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous, detached copy."""
    if is_host(tensor.device):
        return as_tensor(as_array(tensor).copy(), tensor.dtype)
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def move_all(leaves: list[Any], device: torch.device) -> list[Any]:
    """Outputs on `device`. Those that are no tensors stay as they are."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_pinned = device.type == "cuda" and leaf.is_cpu and leaf.is_pinned()
        return leaf.to(device, non_blocking=True) if is_pinned else to_device(leaf, device)

    return [*map(move, leaves)]
