"""Checking and converting what callers pass in. Every message about a bad input is here."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from alfbuf.errors import (
    AlfbufError,
    DTypeError,
    InvalidValueError,
    OutOfRangeError,
    ShapeError,
    StructureError,
    UnsupportedError,
)
from alfbuf.nest.records import is_sequence
from alfbuf.specs import CARRIERS, TensorSpec, dtype_name
from alfbuf.store.index import EPISODE_MASK
from alfbuf.store.tensors import as_array, has_memory, is_host
from alfbuf.system.memory import Array

# A value may move up this order. It moves down only to bool or an integer, and only unchanged.
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_NUMBERS = {bool, int, float}
_FOREIGN = 2  # `isbuiltin` of a dtype that a library added, such as JAX's bfloat16
_INT64 = CARRIERS[torch.int64]


def as_count(name: str, value: Any, minimum: int = 1, maximum: int = 2**62) -> int:
    _refuse_mask(name, value)
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool):
        raise DTypeError(f"{name} must be an integer, got {value!r}")
    if count < minimum:
        raise InvalidValueError(f"{name} must be at least {minimum}, got {count}")
    if count > maximum:
        raise InvalidValueError(f"{name} must be at most {maximum:,}, got {count:,}")
    return count


def as_number(name: str, value: Any, minimum: float = 0, maximum: float = math.inf) -> float:
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise DTypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (minimum <= number <= maximum and math.isfinite(number)):
        limits = f"from {minimum} to {maximum}" if maximum < math.inf else f"at least {minimum}"
        wanted = f"finite and {limits}" if minimum > -math.inf else "finite"
        raise InvalidValueError(f"{name} must be {wanted}, got {value}")
    return number


def as_length(name: str, value: Any) -> int:
    """A number of rows of one env."""
    return as_count(name, value, maximum=EPISODE_MASK + 1)


def as_fraction(name: str, value: Any) -> float:
    return as_number(name, value, maximum=1)


def as_timeout(timeout: Any) -> float | None:
    """Seconds, or None for no limit. A time that has already passed means not to wait."""
    if timeout is None or timeout == math.inf:
        return None
    if type(timeout) in (int, float) and timeout >= 0:
        return float(timeout)
    return max(as_number("timeout", timeout, -math.inf), 0)


def as_device(name: str, device: Any) -> torch.device:
    """The device with its index filled in."""
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise UnsupportedError(f"{name}={device!r} cannot be used here: {reason}") from None


def as_integers(name: str, values: Any) -> Array:
    """A contiguous int64 array of any shape."""
    array = values if type(values) is np.ndarray else _as_numbers(name, values)
    if array.dtype is not _INT64:
        if array.dtype.kind not in "iu" and array.size:
            hint = "; np.flatnonzero gives a mask's indices" if array.dtype == bool else ""
            raise DTypeError(f"{name}: expected integers, got {array.dtype}{hint}")
        array = _cast(name, array, torch.int64)
    return _packed(array)


def as_env_ids(values: Any, envs: int) -> Array:
    """Env ids of any shape. They may repeat."""
    ids = as_integers("env_ids", values)
    outside = ids[(ids < 0) | (ids >= envs)]
    if outside.size:
        raise OutOfRangeError(f"env_ids: expected ids from 0 to {envs - 1}, got {outside[0]}")
    return ids


def as_distinct_env_ids(values: Any, envs: int) -> Array:
    """A list of env ids in which none repeats. None means all."""
    if values is None:
        return np.arange(envs, dtype=np.int64)
    ids = np.atleast_1d(as_env_ids(values, envs)).copy()
    if ids.ndim != 1:
        raise ShapeError(f"env_ids: expected one axis, got shape {ids.shape}")
    if len(set(ids.tolist())) < len(ids):
        raise InvalidValueError(f"env_ids: {np.bincount(ids).argmax()} is there more than once")
    return ids


def as_row_indices(env_ids: Any, positions: Any) -> tuple[Array, Array]:
    """Env ids and positions, broadcast against each other."""
    ids = as_integers("env_ids", env_ids)
    places = as_integers("positions", positions)
    if ids.shape != places.shape:
        try:
            ids, places = (array.copy() for array in np.broadcast_arrays(ids, places))
        except ValueError:
            raise ShapeError(
                f"env_ids of shape {ids.shape} and positions of {places.shape} do not broadcast"
            ) from None
    return ids, places


def as_values(
    name: str, value: Any, spec: TensorSpec, outer: tuple[int, ...], device: torch.device | None
) -> Any:
    """`value` in the dtype of `spec`, with shape ``[*outer, *spec.shape]``; -1 is any size.

    Returns a contiguous array of the dtype's carrier. A tensor on an accelerator stays there if
    `device`, where it is going, is one too. A scalar may come with a last axis of 1.
    """
    stays = device is not None and not is_host(device)
    is_there = stays and isinstance(value, torch.Tensor) and not is_host(value.device)
    if is_there and (value.is_meta or has_memory(value)):
        value = with_shape(name, value, spec, outer)
        if value.dtype == spec.dtype or (
            not spec.is_discrete and torch.can_cast(value.dtype, spec.dtype)
        ):
            result = value.detach().to(spec.dtype).resolve_conj().resolve_neg()
            is_narrowed = may_overflow(value.dtype, spec.dtype) and not value.is_meta
            if not (is_narrowed and has_overflowed(value, result)):
                return result
    array = with_shape(name, _as_numbers(name, value), spec, outer)
    may_be_rounded = array.dtype.kind == "f" and spec.is_discrete and is_sequence(value)
    if may_be_rounded and (np.abs(array, dtype=float) >= 2**53).any():
        raise DTypeError(f"{name}: a list with numbers this large is read as floats; pass an array")
    return _packed(_cast(name, array, spec.dtype))


def may_overflow(given: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether the floating dtype `wanted` lacks room for some finite value of `given`."""
    if given in (wanted, torch.bool):
        return False
    limits = torch.finfo if given.is_floating_point or given.is_complex else torch.iinfo
    return limits(given).max > torch.finfo(wanted).max


def has_overflowed(given: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """One bool, on their device: whether converting made a finite value infinite."""
    return (result.isinf() & given.isfinite()).any()


def _refuse_mask(name: str, value: Any) -> None:
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise DTypeError(f"{name}: a mask cannot be stored; pass array.filled(value)")


def _packed(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def with_shape(name: str, values: Any, spec: TensorSpec, outer: tuple[int, ...]) -> Any:
    shape = tuple(values.shape)
    wanted = (*outer, *spec.shape)
    if shape == wanted:
        return values
    kept = shape[:-1] if not spec.shape and shape[len(outer) :] == (1,) else shape
    if len(kept) != len(wanted) or any(
        size not in (-1, given) for size, given in zip(wanted, kept, strict=True)
    ):
        shown = str(wanted).replace("-1", "n")
        raise ShapeError(f"{name}: expected shape {shown}, got {shape}")
    return values if kept is shape else values[..., 0]


def _as_numbers(name: str, value: Any) -> Array:
    try:
        if isinstance(value, torch.Tensor):
            if value.layout is torch.strided and not has_memory(value):
                raise DTypeError(
                    f"{name}: the tensor has no values in memory, as under torch.func or on 'meta'"
                )
            array = as_array(value)
            return widen_bfloat16(array) if value.dtype is torch.bfloat16 else array
        if type(value) is not np.ndarray and isinstance(value, Mapping):
            raise StructureError(f"{name}: expected a leaf, got a {type(value).__name__}")
        _refuse_mask(name, value)
        if isinstance(value, list | tuple) and not _NUMBERS.issuperset(map(type, value)):
            value = [_as_numbers(name, item) for item in value]
        array = np.asarray(value)
    except AlfbufError:
        raise
    except ValueError as error:
        raise ShapeError(f"{name}: expected one regular array: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise DTypeError(f"{name}: cannot read the values: {error}") from None
    if array.dtype.isbuiltin == _FOREIGN and np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)
    if array.dtype.kind not in _RANKS:
        raise DTypeError(f"{name}: expected numbers of at most 64 bits, got {value!r:.80}")
    return array


def _cast(name: str, array: Array, dtype: torch.dtype) -> Array:
    if dtype is torch.float64 and array.dtype.char in "efd":  # priorities, which need no checks
        return array.astype(np.float64, copy=False)
    given = array
    target: Any = np.dtype(np.float32) if dtype is torch.bfloat16 else CARRIERS[dtype]
    if array.dtype != target:
        if array.size and _RANKS[array.dtype.kind] > _RANKS[target.kind]:
            _require_unchanged(name, array, dtype)
        if array.size and target.kind in "iu" and not np.can_cast(array.dtype, target):
            limits = np.iinfo(target)
            for extreme in (int(array.min()), int(array.max())):
                if not limits.min <= extreme <= limits.max:
                    raise DTypeError(f"{name}: {extreme} does not fit {target}")
        with np.errstate(over="ignore"):
            array = array.astype(target)
    if dtype is torch.bfloat16:
        array = _round_to_bfloat16(array)
        _require_finite(name, given, widen_bfloat16(array), dtype)
    elif array is not given and target.kind in "fc":
        _require_finite(name, given, array, dtype)
    return array


def _require_finite(name: str, given: Array, result: Array, dtype: torch.dtype) -> None:
    """Raises if converting made a finite value infinite."""
    is_infinite = np.isinf(result)
    if is_infinite.any() and (is_lost := is_infinite & np.isfinite(given)).any():
        raise DTypeError(
            f"{name}: {given[is_lost][0]} does not fit {dtype_name(dtype)}, which ends at "
            f"{torch.finfo(dtype).max:.6g}: give the field a wider dtype, or clip the values"
        )


def _require_unchanged(name: str, array: Array, dtype: torch.dtype) -> None:
    """Raises unless the values are 0 and 1 for a bool, or whole numbers for an integer."""
    if array.dtype.kind == "c":
        cause = ""
    else:
        if dtype is torch.bool:
            fits = (array == 0) | (array == 1)
        else:
            fits = np.isfinite(array) & (np.trunc(array) == array)
        if fits.all():
            return
        wanted = "0 or 1" if dtype is torch.bool else "whole"
        cause = f" with the value {array[~fits][0]}, which is not {wanted}"
    raise DTypeError(f"{name}: expected {dtype_name(dtype)}, got {array.dtype}{cause}")


def widen_bfloat16(carrier: Array) -> Array:
    bits = carrier.view(np.uint16).astype(np.uint32)
    bits <<= np.uint32(16)  # in place, or NumPy 1 widens a single number to int64
    return bits.view(np.float32)


def _round_to_bfloat16(array: Array) -> Array:
    """To the nearest, and at a tie to the even one, as torch rounds."""
    bits = array.view(np.uint32).astype(np.int64)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.int16)
