"""Checking and converting what callers pass in. Every message about a bad input is here.

The argument `name` is always what an error message calls the value.
"""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any, TypeVar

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
from alfbuf.specs import NUMPY_DTYPES, TensorSpec, dtype_name
from alfbuf.store.index import EPISODE_MASK
from alfbuf.store.tensors import as_array, has_memory, is_host
from alfbuf.system.memory import Array

_Values = TypeVar("_Values", Array, torch.Tensor)

# NumPy's kinds of dtype in order: bool, integer, float and complex. A value may be converted up
# this order. It is converted down only to a bool or an integer, and only if it stays the same.
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_PYTHON_NUMBERS = {bool, int, float}
_USER_DEFINED = 2  # `dtype.isbuiltin` of a dtype that a library added, such as JAX's bfloat16
_INT64 = NUMPY_DTYPES[torch.int64]
_EXACT_FLOAT_LIMIT = 2**53  # From here on, float64 does not hold every integer.
_BFLOAT16_NAN = 0x7FC0


def as_count(name: str, value: object, minimum: int = 1, maximum: int = 2**62) -> int:
    """Returns `value` as an int from `minimum` to `maximum`. A bool or a float is refused."""
    _refuse_mask(name, value)
    try:
        count = operator.index(value) if hasattr(value, "__index__") else None
    except TypeError:
        count = None
    if count is None or isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool:
        raise DTypeError(f"{name} must be an integer, got {value!r}")
    if count < minimum:
        raise InvalidValueError(f"{name} must be at least {minimum}, got {count}")
    if count > maximum:
        raise InvalidValueError(f"{name} must be at most {maximum:,}, got {count:,}")
    return count


def as_number(name: str, value: object, minimum: float = 0, maximum: float = math.inf) -> float:
    """Returns `value` as a finite float from `minimum` to `maximum`."""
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


def as_length(name: str, value: object) -> int:
    """Returns `value` as a positive number of rows that one env could hold."""
    return as_count(name, value, maximum=EPISODE_MASK + 1)


def as_fraction(name: str, value: object) -> float:
    """Returns `value` as a float from 0 to 1."""
    return as_number(name, value, maximum=1)


def as_timeout(timeout: float | None) -> float | None:
    """Returns `timeout` in seconds, or None for no limit. A negative time becomes 0."""
    if timeout is None or timeout == math.inf:
        return None
    if type(timeout) in (int, float) and timeout >= 0:
        return float(timeout)
    return max(as_number("timeout", timeout, minimum=-math.inf), 0)


def as_device(name: str, device: torch.device | str | int) -> torch.device:
    """Returns the device with its index filled in. Raises if this machine cannot use it."""
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise UnsupportedError(f"{name}={device!r} cannot be used here: {reason}") from None


def as_integers(name: str, values: object) -> Array:
    """Returns `values` as a contiguous int64 array of any shape. It may be the caller's own."""
    array = values if type(values) is np.ndarray else _as_numbers(name, values)
    if array.dtype is not _INT64:
        if array.dtype.kind not in "iu" and array.size:
            hint = "; np.flatnonzero gives a mask's indices" if array.dtype == bool else ""
            raise DTypeError(f"{name}: expected integers, got {array.dtype}{hint}")
        array = _cast(name, array, torch.int64)
    return _contiguous(array)


def as_env_ids(values: object, envs: int) -> Array:
    """Returns `values` as an array of ids below `envs`. It may have any shape, and repeats."""
    ids = as_integers("env_ids", values)
    outside = ids[(ids < 0) | (ids >= envs)]
    if outside.size:
        raise OutOfRangeError(f"env_ids: expected ids from 0 to {envs - 1}, got {outside[0]}")
    return ids


def as_distinct_env_ids(values: object, envs: int) -> Array:
    """Returns `values` as a new array ``[n]`` of env ids with no repeats. None means all envs."""
    if values is None:
        return np.arange(envs, dtype=np.int64)
    ids = np.atleast_1d(as_env_ids(values, envs)).copy()
    if ids.ndim != 1:
        raise ShapeError(f"env_ids: expected one axis, got shape {ids.shape}")
    if len(set(ids.tolist())) < len(ids):
        raise InvalidValueError(f"env_ids: {np.bincount(ids).argmax()} is there more than once")
    return ids


def as_row_indices(env_ids: object, positions: object) -> tuple[Array, Array]:
    """Returns env ids and positions as int64 arrays of one shape. Their ranges are not checked."""
    id_array = as_integers("env_ids", env_ids)
    position_array = as_integers("positions", positions)
    if id_array.shape == position_array.shape:
        return id_array, position_array
    try:
        all_ids, all_positions = np.broadcast_arrays(id_array, position_array)
        return all_ids.copy(), all_positions.copy()
    except ValueError:
        raise ShapeError(
            f"env_ids of shape {id_array.shape} and positions of {position_array.shape} "
            "do not broadcast"
        ) from None


def as_values(
    name: str, value: object, spec: TensorSpec, outer: tuple[int, ...], device: torch.device | None
) -> Any:
    """Converts one leaf's values to the dtype of `spec`, and checks their shape.

    Args:
        value: an array, a tensor, a number or nested lists, of the shape ``[*outer, *spec.shape]``.
            The values of a scalar field may have an extra last axis of 1.
        outer: the sizes of the leading axes, where -1 allows any size.
        device: where the values are going, or None for the host.

    Returns:
        A contiguous NumPy array, with bfloat16 carried as int16. But if both `value` and `device`
        are on an accelerator, it is a tensor that stays there, unless the values need a check.
    """
    goes_to_accelerator = device is not None and not is_host(device)
    if goes_to_accelerator and isinstance(value, torch.Tensor) and _is_on_accelerator(value):
        value = with_shape(name, value, spec, outer)
        converted = _cast_on_device(value, spec)
        if converted is not None:
            return converted
    array = with_shape(name, _as_numbers(name, value), spec, outer)
    may_be_rounded = array.dtype.kind == "f" and spec.is_discrete and is_sequence(value)
    if may_be_rounded and (np.abs(array, dtype=float) >= _EXACT_FLOAT_LIMIT).any():
        raise DTypeError(f"{name}: a list with numbers this large is read as floats; pass an array")
    return _contiguous(_cast(name, array, spec.dtype))


def _is_on_accelerator(tensor: torch.Tensor) -> bool:
    """Whether the tensor has its values off the host. The device "meta" counts as having them."""
    return not is_host(tensor.device) and (tensor.is_meta or has_memory(tensor))


def _cast_on_device(tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor | None:
    """Returns `tensor` in the dtype of `spec`, or None if the host must check its values."""
    needs_cast = tensor.dtype != spec.dtype
    if needs_cast and (spec.is_discrete or not torch.can_cast(tensor.dtype, spec.dtype)):
        return None
    result = tensor.detach().to(spec.dtype).resolve_conj().resolve_neg()
    is_narrowed = may_overflow(tensor.dtype, spec.dtype) and not tensor.is_meta
    if is_narrowed and has_overflowed(tensor, result):
        return None
    return result


def may_overflow(given: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether some finite value of the dtype `given` is too large for the float dtype `wanted`."""
    if given in (wanted, torch.bool):
        return False
    limits = torch.finfo if given.is_floating_point or given.is_complex else torch.iinfo
    return limits(given).max > torch.finfo(wanted).max


def has_overflowed(given: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Returns whether a finite value of `given` is infinite in `result`, as a bool tensor."""
    return (result.isinf() & given.isfinite()).any()


def _refuse_mask(name: str, value: object) -> None:
    """Raises for a NumPy masked array that hides some of its values."""
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise DTypeError(f"{name}: a mask cannot be stored; pass array.filled(value)")


def _contiguous(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def with_shape(name: str, values: _Values, spec: TensorSpec, outer: tuple[int, ...]) -> _Values:
    """Returns `values` if their shape is ``[*outer, *spec.shape]``, and else raises a `ShapeError`.

    A size of -1 in `outer` allows any size. If a scalar field's values have an extra last axis of
    1, the result is a view without it.
    """
    shape = tuple(values.shape)
    wanted = (*outer, *spec.shape)
    if shape == wanted:
        return values
    has_extra_axis = not spec.shape and shape[len(outer) :] == (1,)
    if not matches_shape(shape[:-1] if has_extra_axis else shape, wanted):
        raise ShapeError(f"{name}: expected shape {describe_shape(wanted)}, got {shape}")
    return values[..., 0] if has_extra_axis else values


def matches_shape(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether `shape` is `wanted`, in which -1 stands for any size."""
    if len(shape) != len(wanted):
        return False
    return all(wanted_size in (-1, size) for size, wanted_size in zip(shape, wanted, strict=True))


def describe_shape(wanted: tuple[int, ...]) -> str:
    """Returns a shape as a message shows it, with "n" in place of -1."""
    return str(wanted).replace("-1", "n")


def _as_numbers(name: str, value: object) -> Array:
    """Returns `value` as a NumPy array of numbers. A dtype that NumPy lacks becomes float32."""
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
        if isinstance(value, list | tuple) and not _PYTHON_NUMBERS.issuperset(map(type, value)):
            value = [_as_numbers(name, item) for item in value]
        array = np.asarray(value)
    except AlfbufError:
        raise
    except ValueError as error:
        raise ShapeError(f"{name}: expected one regular array: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise DTypeError(f"{name}: cannot read the values: {error}") from None
    if array.dtype.isbuiltin == _USER_DEFINED and np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)
    if array.dtype.kind not in _KIND_ORDER:
        raise DTypeError(f"{name}: expected numbers of at most 64 bits, got {value!r:.80}")
    return array


def _cast(name: str, array: Array, dtype: torch.dtype) -> Array:
    """Converts `array` to the NumPy dtype that carries `dtype`.

    Floats may be rounded. Any other change to a value raises a `DTypeError`.
    """
    # Priorities take this short cut: float16, float32 and float64 fit float64 with no checks.
    if dtype is torch.float64 and array.dtype.char in "efd":
        return array.astype(np.float64, copy=False)
    given = array
    target = NUMPY_DTYPES[torch.float32 if dtype is torch.bfloat16 else dtype]
    if array.dtype != target:
        if array.size and _KIND_ORDER[array.dtype.kind] > _KIND_ORDER[target.kind]:
            _require_unchanged(name, array, dtype)
        if array.size and target.kind in "iu" and not np.can_cast(array.dtype, target):
            _require_in_range(name, array, target)
        with np.errstate(over="ignore"):
            array = array.astype(target)
    if dtype is torch.bfloat16:
        array = _round_to_bfloat16(array)
        _require_finite(name, given, widen_bfloat16(array), dtype)
    elif array is not given and target.kind in "fc":
        _require_finite(name, given, array, dtype)
    return array


def _require_in_range(name: str, array: Array, target: np.dtype[np.integer]) -> None:
    limits = np.iinfo(target)
    for extreme in (int(array.min()), int(array.max())):
        if not limits.min <= extreme <= limits.max:
            raise DTypeError(f"{name}: {extreme} does not fit {target}")


def _require_finite(name: str, given: Array, result: Array, dtype: torch.dtype) -> None:
    """Raises if converting made a finite value infinite."""
    is_infinite = np.isinf(result)
    if not is_infinite.any():
        return
    is_lost = is_infinite & np.isfinite(given)
    if is_lost.any():
        raise DTypeError(
            f"{name}: {given[is_lost][0]} does not fit {dtype_name(dtype)}, which ends at "
            f"{torch.finfo(dtype).max:.6g}: give the field a wider dtype, or clip the values"
        )


def _require_unchanged(name: str, array: Array, dtype: torch.dtype) -> None:
    """Raises unless the values are real, and are 0 or 1 for a bool, or whole for an integer."""
    mismatch = f"{name}: expected {dtype_name(dtype)}, got {array.dtype}"
    if array.dtype.kind == "c":
        raise DTypeError(mismatch)
    if dtype is torch.bool:
        wanted = "0 or 1"
        fits = (array == 0) | (array == 1)
    else:
        wanted = "whole"
        fits = np.isfinite(array) & (np.trunc(array) == array)
    if not fits.all():
        raise DTypeError(f"{mismatch} with the value {array[~fits][0]}, which is not {wanted}")


def widen_bfloat16(carrier: Array) -> Array:
    """Returns float32 values, given bfloat16 values that are carried as int16."""
    bits = carrier.view(np.uint16).astype(np.uint32)
    bits <<= np.uint32(16)  # Unless this is in place, NumPy 1 widens a single number to int64.
    return bits.view(np.float32)


def _round_to_bfloat16(array: Array) -> Array:
    """Rounds float32 to the nearest bfloat16, and at a tie to the even one, as torch does.

    A bfloat16 is the upper half of a float32. The result is carried as int16.
    """
    bits = array.view(np.uint32).astype(np.int64)
    is_odd = (bits >> 16) & 1
    rounded = (bits + 0x7FFF + is_odd) >> 16
    return np.where(np.isnan(array), _BFLOAT16_NAN, rounded).astype(np.int16)
