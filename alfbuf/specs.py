"""Specs: the shape and dtype of one field of one step."""

import dataclasses
import inspect
import itertools
import math
import operator
import reprlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch

from alfbuf import limits, nest
from alfbuf.errors import BoundsError, DTypeError, InvalidValueError, ShapeError
from alfbuf.nest.records import as_nest
from alfbuf.nest.structure import Nest, describe_path

__all__ = ["BoundedTensorSpec", "TensorSpec", "spec_like"]

# Every dtype that can be stored, and the NumPy dtype that carries its bits.
CARRIERS: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
} | {torch.bfloat16: np.dtype("int16")}

AXES = limits.MAX_AXES_ON_NUMPY_1 if np.__version__.startswith("1.") else limits.MAX_AXES

OuterDims = Sequence[int] | None


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


_DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in CARRIERS}


def as_dtype(dtype: Any) -> torch.dtype:
    """The torch dtype for a torch dtype, a NumPy dtype or a name."""
    try:
        name = dtype_name(dtype) if isinstance(dtype, torch.dtype | str) else np.dtype(dtype).name
        return _DTYPES_BY_NAME[name]
    except (KeyError, TypeError, ValueError, RecursionError):
        shown = reprlib.repr(dtype)
        raise DTypeError(f"cannot store dtype {shown}; use one of {[*_DTYPES_BY_NAME]}") from None


def as_shape(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """`shape` as a tuple. Raises a `ShapeError` unless an array of `dtype` can have it."""
    try:
        sizes = tuple(map(operator.index, itertools.islice(shape, AXES + 1)))
    except TypeError:
        raise ShapeError(f"a shape is a sequence of integers, got {reprlib.repr(shape)}") from None
    if len(sizes) > AXES:
        raise ShapeError(f"an array has at most {AXES} axes, with those that a buffer adds")
    extent = dtype.itemsize
    for size in sizes:
        extent *= abs(size) or 1
        if extent > limits.MAX_BYTES:
            raise ShapeError(f"the sizes of a shape multiply to over {limits.MAX_BYTES:,} bytes")
    if sizes and min(sizes) < 0:
        raise ShapeError(f"a shape has no negative sizes, got {sizes}")
    return sizes


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """The shape and dtype of one field of one step. Immutable, hashable and picklable.

    Args:
        shape: the field's shape, without env, batch or time axes.
        dtype: a torch dtype, a NumPy dtype or the name of one.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __init__(self, shape: Sequence[int], dtype: Any = torch.float32) -> None:
        dtype = as_dtype(dtype)
        object.__setattr__(self, "shape", as_shape(shape, dtype))
        object.__setattr__(self, "dtype", dtype)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype})"

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor, from_dim: int = 0) -> Self:
        """The spec of `tensor` without its first `from_dim` axes."""
        return cls(tensor.shape[from_dim:], tensor.dtype)

    @classmethod
    def from_array(cls, array: npt.ArrayLike, from_dim: int = 0) -> Self:
        """The spec of a NumPy array or scalar without its first `from_dim` axes."""
        values = np.asarray(array)
        return cls(values.shape[from_dim:], values.dtype)

    @classmethod
    def from_spec(cls, spec: "TensorSpec") -> Self:
        """A spec of this class with the settings of `spec`, which must have them all."""
        if not isinstance(spec, cls):
            raise InvalidValueError(f"expected a {cls.__name__}, got {reprlib.repr(spec)}")
        return cls(**{field.name: getattr(spec, field.name) for field in dataclasses.fields(cls)})

    @classmethod
    def is_bounded(cls) -> bool:
        """Whether it has a `minimum` and a `maximum`."""
        return issubclass(cls, BoundedTensorSpec)

    def replace(self, *values: Any, **changes: Any) -> Self:
        """A copy with some of the constructor's arguments changed. None changes nothing."""
        if values:
            changes = inspect.signature(type(self)).bind_partial(*values, **changes).arguments
        return dataclasses.replace(self, **{k: v for k, v in changes.items() if v is not None})

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def is_discrete(self) -> bool:
        """Whether the dtype is an integer or bool."""
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def is_continuous(self) -> bool:
        """Whether the dtype is floating or complex."""
        return not self.is_discrete

    @property
    def dtype_str(self) -> str:
        """The dtype's name, such as ``"float32"``."""
        return dtype_name(self.dtype)

    def constant(self, value: complex, outer_dims: OuterDims = None) -> torch.Tensor:
        """A tensor ``[*outer_dims, *shape]`` filled with `value`."""
        return torch.full(self._outer_shape(outer_dims), value, dtype=self.dtype)

    def zeros(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Zeros, ``[*outer_dims, *shape]``."""
        return self.constant(0, outer_dims)

    def ones(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Ones, ``[*outer_dims, *shape]``."""
        return self.constant(1, outer_dims)

    def numpy_constant(self, value: complex, outer_dims: OuterDims = None) -> npt.NDArray[Any]:
        """`constant` as a NumPy array. That has no bfloat16, so it is float32 for such a spec."""
        return np.full(self._outer_shape(outer_dims), value, self._numpy_dtype())

    def numpy_zeros(self, outer_dims: OuterDims = None) -> npt.NDArray[Any]:
        """`zeros` as a NumPy array."""
        return self.numpy_constant(0, outer_dims)

    def rand(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Uniform values in [0, 1), ``[*outer_dims, *shape]``. Not for discrete specs."""
        return torch.rand(self._outer_shape(outer_dims), dtype=self._continuous_dtype())

    def randn(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Standard normal values, ``[*outer_dims, *shape]``. Not for discrete specs."""
        return torch.randn(self._outer_shape(outer_dims), dtype=self._continuous_dtype())

    def _outer_shape(self, outer_dims: OuterDims) -> tuple[int, ...]:
        outer = () if outer_dims is None else as_shape(outer_dims, self.dtype)
        return as_shape(outer + self.shape, self.dtype)

    def _numpy_dtype(self) -> np.dtype[Any]:
        return CARRIERS[torch.float32 if self.dtype is torch.bfloat16 else self.dtype]

    def _continuous_dtype(self) -> torch.dtype:
        if self.is_discrete:
            raise DTypeError(f"rand and randn need a floating dtype, got {self.dtype}")
        return self.dtype


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class BoundedTensorSpec(TensorSpec):
    """A `TensorSpec` with inclusive bounds. They describe the field; writes do not check them.

    Args:
        minimum: a number, or an array that broadcasts to `shape`. Kept as a read-only array.
        maximum: likewise.
    """

    minimum: npt.NDArray[Any]
    maximum: npt.NDArray[Any]

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any = torch.float32,
        minimum: npt.ArrayLike = 0,
        maximum: npt.ArrayLike = 1,
    ) -> None:
        super().__init__(shape, dtype)
        object.__setattr__(self, "minimum", self._as_bound("minimum", minimum))
        object.__setattr__(self, "maximum", self._as_bound("maximum", maximum))
        if not np.all(self.minimum <= self.maximum):
            raise BoundsError(f"minimum {minimum!s} exceeds maximum {maximum!s}")

    def __repr__(self) -> str:
        return f"BoundedTensorSpec({self.shape}, {self.dtype}, {self.minimum}, {self.maximum})"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, BoundedTensorSpec)
            and (self.shape, self.dtype) == (other.shape, other.dtype)
            and bool(np.all(self.minimum == other.minimum) & np.all(self.maximum == other.maximum))
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shape, self.dtype, self.minimum, self.maximum)

    def sample(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Uniform values within the bounds, ``[*outer_dims, *shape]``, from torch's generator."""
        rng = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        return torch.tensor(self.numpy_sample(outer_dims, rng), dtype=self.dtype)

    def numpy_sample(self, outer_dims: OuterDims = None, rng: Any = np.random) -> npt.NDArray[Any]:
        """`sample` as a NumPy array, from a ``Generator``, a ``RandomState`` or NumPy's own."""
        low = self.minimum
        high = self.maximum
        shape = self._outer_shape(outer_dims)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            raise InvalidValueError(f"cannot sample between infinite bounds: {self}")
        if not isinstance(rng, np.random.Generator):
            rng = np.random.default_rng(rng.randint(2**62, dtype=np.int64))
        if self.is_discrete:
            return np.asarray(rng.integers(low, high, shape, low.dtype, endpoint=True))
        share = rng.random(shape)
        return np.asarray(np.clip((1 - share) * low + share * high, low, high), low.dtype)

    def _as_bound(self, name: str, value: npt.ArrayLike) -> npt.NDArray[Any]:
        try:
            given = np.asarray(value)
            with np.errstate(invalid="ignore", over="ignore"):
                bound = given.astype(self._numpy_dtype())
        except (TypeError, ValueError, OverflowError) as error:
            raise DTypeError(f"{name} must be numbers that fit {self.dtype}: {error}") from None
        if self.is_discrete and np.any(bound != given):
            raise DTypeError(f"{name} {value!s} does not fit {self.dtype}")
        try:
            np.broadcast_to(bound, self.shape)
        except ValueError:
            raise ShapeError(f"{name} of shape {bound.shape} does not fit {self.shape}") from None
        bound.flags.writeable = False
        return bound


def spec_like(example: Nest) -> Nest:
    """The nested spec of one example record.

    Leaves are tensors, arrays or Python numbers; a Python float gives float32, and an int int64.
    Any mapping, such as a TensorDict, and any dataclass gives a dict.
    """

    def spec_of(path: str, leaf: Any) -> TensorSpec:
        if isinstance(leaf, torch.Tensor):
            return TensorSpec.from_tensor(leaf)
        if type(leaf) is float:
            return TensorSpec((), torch.float32)
        if type(leaf) is int and -(2**63) <= leaf < 2**63:
            return TensorSpec((), torch.int64)
        try:
            return TensorSpec.from_array(leaf)
        except DTypeError:
            hint = "; give such a field a TextSpec() yourself" if isinstance(leaf, str) else ""
            raise DTypeError(f"{describe_path(path)}: cannot store {leaf!r}{hint}") from None

    return nest.map_structure_with_path(spec_of, as_nest(example))
