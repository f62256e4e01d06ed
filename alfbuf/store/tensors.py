"""Moving values between NumPy and torch, bit for bit.

Work on host memory is done in NumPy, because a forked child hangs in torch's parallel operations
once its parent has used them.
"""

import math
from typing import Any

import numpy as np
import torch

from alfbuf.errors import NoSpaceError, UnsupportedError
from alfbuf.specs import NUMPY_DTYPES
from alfbuf.system.memory import Array, private_memory, require_memory

# It returns -1 outside a backward pass. The public `ModuleTracker.is_bw` takes three times as long.
_backward_pass_id = torch._C._current_graph_task_id
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

# On a device, each column ends in two extra rows, so that no shape depends on a tensor's values.
# Padding is read from one, which holds zeros. Rows that are not to be stored go to the other.
SPARE_ROWS = 2


def is_host(device: torch.device) -> bool:
    """Whether work on this device's memory is done in C and NumPy, and not by torch."""
    return device.type == "cpu"


def widest_float(device: torch.device) -> torch.dtype:
    """Returns float64, or float32 if the device lacks float64, as Apple's GPUs do."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def zeros_on(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Returns zeros that can be changed both inside and outside `torch.inference_mode`.

    On the host, a page takes real memory only when it is first used.
    """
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
    """Whether the tensor's values can be read.

    They cannot if its storage was freed or shortened, or if it is a tracer's stand-in.
    """
    if tensor._is_zerotensor() or not tensor.numel():
        return True
    try:
        storage = tensor.untyped_storage()
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in axes)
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
    """Raises if this thread is in a backward pass. `call` is the name that the message gives."""
    if _backward_pass_id() != -1:
        raise UnsupportedError(
            f"{call} was called in a backward pass. Activation checkpointing repeats it there, "
            "which would add the rows twice, or take the gradient of another batch: call it "
            "outside the checkpointed function"
        )


def as_array(tensor: torch.Tensor | Array) -> Array:
    """Returns a tensor's values as a NumPy array, without a copy if they are on the host.

    bfloat16 is carried as int16. An array is returned as it is.
    """
    if isinstance(tensor, np.ndarray):
        return tensor
    if tensor._is_zerotensor():  # Autograd makes zeros that have no memory.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.detach().resolve_neg().view(torch.int16)
    return tensor.numpy(force=True)


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """Returns a tensor of `dtype` that shares the array's memory. It undoes `as_array`.

    No tensor can hold objects, so an array of objects is returned as it is.
    """
    if array.dtype.hasobject:
        return array  # type: ignore[return-value]
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


def as_signed(tensor: torch.Tensor) -> torch.Tensor:
    """Views an unsigned tensor as signed, if torch cannot index its dtype on every device."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def to_device(values: Array | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns `values` as a tensor on `device`, without making the host wait for a CUDA stream.

    The result may share the memory of `values`, if they are on that device already.
    """
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values if values.flags.carray else values.copy())
        if device.type == "cpu":
            return values
    if device.type == "cuda" and values.is_cpu:
        # The caller may change its memory before the transfer runs, so that goes from a copy.
        pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        as_array(pinned)[...] = as_array(values)
        return pinned.to(device, non_blocking=True)
    return values.to(device)


def upload(values: Array, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Copies `values` to a new tensor of `dtype` on `device`. bfloat16 must come as int16 bits."""
    with np.errstate(over="ignore"):
        array = np.asarray(values, NUMPY_DTYPES[dtype])
    tensor = to_device(array.copy() if device.type == "cpu" else array, device)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


def assign(
    target: torch.Tensor, where: Array | torch.Tensor, source: torch.Tensor | None
) -> torch.Tensor:
    """Returns `target` with the values of `source` wherever the mask `where` is true.

    Args:
        target: a tensor, or an array of `bytes` objects. If it is a tensor on the host and the mask
            is a NumPy array, it is changed in place.
        where: a mask over the first axes of `target`.
        source: values that broadcast against `target`, or None for zeros. In an array of objects,
            the new values are always empty.
    """
    if isinstance(where, np.ndarray) and not np.count_nonzero(where):
        return target
    where = where.reshape(where.shape + (1,) * (target.ndim - where.ndim))
    if isinstance(target, np.ndarray):
        return np.where(where, np.array(b"", object), target)
    if isinstance(where, np.ndarray) and is_host(target.device):
        np.copyto(as_array(target), False if source is None else as_array(source), where=where)
        return target
    mask = to_device(where, target.device)
    kept = as_signed(target)
    new = kept.new_zeros(()) if source is None else as_signed(source)
    return torch.where(mask, new, kept).view(target.dtype)


def take(source: torch.Tensor, indices: Array) -> torch.Tensor:
    """Returns ``source[indices]``, where `indices` are integers on the host."""
    if is_host(source.device):
        return as_tensor(as_array(source).take(indices, 0), source.dtype)
    return as_signed(source)[to_device(indices, source.device)].view(source.dtype)


def repeat(source: torch.Tensor, count: int) -> torch.Tensor:
    """Repeats each row of ``[N, 1, *shape]``, and returns a new tensor ``[N * count, *shape]``."""
    if is_host(source.device):
        return as_tensor(as_array(source)[:, 0].repeat(count, 0), source.dtype)
    return as_signed(source).repeat_interleave(count, 1).flatten(0, 1).view(source.dtype)


def concatenate(parts: list[torch.Tensor], axis: int) -> torch.Tensor:
    """Joins tensors along `axis`, as `torch.cat` does. A single tensor is returned with no copy."""
    if len(parts) == 1:
        return parts[0]
    if is_host(parts[0].device):
        return as_tensor(np.concatenate([as_array(part) for part in parts], axis), parts[0].dtype)
    return torch.cat(parts, axis)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous, detached copy."""
    if is_host(tensor.device):
        return as_tensor(as_array(tensor).copy(), tensor.dtype)
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def move_all(leaves: list[Any], device: torch.device) -> list[Any]:
    """Returns a batch's leaves on `device`. A leaf that is no tensor stays as it is."""
    moved = []
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor):
            moved.append(leaf)
        elif device.type == "cuda" and leaf.is_cpu and leaf.is_pinned():
            moved.append(leaf.to(device, non_blocking=True))
        else:
            moved.append(to_device(leaf, device))
    return moved
