"""Specs: the shape and dtype of one field of one step."""

import dataclasses
import inspect
import itertools
import math
import operator
import reprlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from alfbuf import limits, nest
from alfbuf.errors import BoundsError, DTypeError, InvalidValueError, ShapeError
from alfbuf.nest.records import as_nest
from alfbuf.nest.structure import Nest, describe_path
from alfbuf.typing import TensorLike

__all__ = ["BoundedTensorSpec", "TensorSpec", "spec_like"]

# Every dtype that can be stored, and the NumPy dtype that holds its bits. NumPy has no bfloat16,
# so those bits are held as int16.
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.bool: np.dtype("bool"),
    torch.uint8: np.dtype("uint8"),
    torch.uint16: np.dtype("uint16"),
    torch.uint32: np.dtype("uint32"),
    torch.uint64: np.dtype("uint64"),
    torch.int8: np.dtype("int8"),
    torch.int16: np.dtype("int16"),
    torch.int32: np.dtype("int32"),
    torch.int64: np.dtype("int64"),
    torch.float16: np.dtype("float16"),
    torch.float32: np.dtype("float32"),
    torch.float64: np.dtype("float64"),
    torch.complex64: np.dtype("complex64"),
    torch.complex128: np.dtype("complex128"),
    torch.bfloat16: np.dtype("int16"),
}

# The most axes that an array can have under the installed NumPy.
MAX_ARRAY_AXES = limits.MAX_AXES_ON_NUMPY_1 if np.__version__.startswith("1.") else limits.MAX_AXES

# A torch dtype, a NumPy dtype, or the name of one. As in NumPy, None means float64.
DTypeLike: TypeAlias = torch.dtype | npt.DTypeLike | None

# The sizes of the axes that come before a spec's own, such as a batch axis. None means no axes.
OuterDims: TypeAlias = Sequence[int] | None

_SEED_LIMIT = 2**62


def dtype_name(dtype: torch.dtype | str) -> str:
    """Returns the name of `dtype` without the "torch." in front, such as ``"float32"``."""
    return str(dtype).removeprefix("torch.")


_DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in NUMPY_DTYPES}


def as_dtype(dtype: DTypeLike) -> torch.dtype:
    """Converts `dtype` to a torch dtype. Raises a `DTypeError` if a buffer cannot store it."""
    try:
        name = dtype_name(dtype) if isinstance(dtype, torch.dtype | str) else np.dtype(dtype).name
        return _DTYPES_BY_NAME[name]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise DTypeError(
            f"cannot store dtype {reprlib.repr(dtype)}; use one of {list(_DTYPES_BY_NAME)}"
        ) from None


def as_shape(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """Returns `shape` as a tuple. Raises a `ShapeError` unless an array of `dtype` can have it."""
    try:
        # One size too many is enough to refuse the shape, which may be an endless iterator.
        sizes = tuple(map(operator.index, itertools.islice(shape, MAX_ARRAY_AXES + 1)))
    except TypeError:
        raise ShapeError(f"a shape is a sequence of integers, got {reprlib.repr(shape)}") from None
    if len(sizes) > MAX_ARRAY_AXES:
        raise ShapeError(
            f"an array has at most {MAX_ARRAY_AXES} axes, with those that a buffer adds"
        )
    nbytes = dtype.itemsize
    for size in sizes:
        nbytes *= max(abs(size), 1)
        if nbytes > limits.MAX_BYTES:
            raise ShapeError(f"the sizes of a shape multiply to over {limits.MAX_BYTES:,} bytes")
    if sizes and min(sizes) < 0:
        raise ShapeError(f"a shape has no negative sizes, got {sizes}")
    return sizes


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """The shape and dtype of one field of one step. A spec is immutable, hashable and picklable.

    Args:
        shape: the field's shape, without env, batch or time axes.
        dtype: a torch dtype, a NumPy dtype or the name of one.

    Raises:
        ShapeError: if no array can have this shape.
        DTypeError: if a buffer cannot store this dtype.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype

    def __init__(self, shape: Sequence[int], dtype: DTypeLike = torch.float32) -> None:
        torch_dtype = as_dtype(dtype)
        object.__setattr__(self, "shape", as_shape(shape, torch_dtype))
        object.__setattr__(self, "dtype", torch_dtype)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype})"

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor, from_dim: int = 0) -> Self:
        """Returns the spec of `tensor` without its first `from_dim` axes."""
        return cls(tensor.shape[from_dim:], tensor.dtype)

    @classmethod
    def from_array(cls, array: TensorLike, from_dim: int = 0) -> Self:
        """Returns the spec of `array`, a NumPy array or scalar, less its first `from_dim` axes."""
        values = np.asarray(array)
        return cls(values.shape[from_dim:], values.dtype)

    @classmethod
    def from_spec(cls, spec: "TensorSpec") -> Self:
        """Returns a spec of this class that has the values of `spec`.

        So ``TensorSpec.from_spec(bounded)`` leaves the bounds out.

        Raises:
            InvalidValueError: if `spec` is not an instance of this class or of a subclass.
        """
        if not isinstance(spec, cls):
            raise InvalidValueError(f"expected a {cls.__name__}, got {reprlib.repr(spec)}")
        return cls(**{field.name: getattr(spec, field.name) for field in dataclasses.fields(cls)})

    @classmethod
    def is_bounded(cls) -> bool:
        """Returns whether specs of this class have a `minimum` and a `maximum`."""
        return issubclass(cls, BoundedTensorSpec)

    def replace(self, *values: Any, **changes: Any) -> Self:
        """Returns a copy in which some of the constructor's arguments are changed.

        It takes the arguments as the constructor does, by position or by name. An argument that
        is left out, or is None, keeps its value.
        """
        if values:
            changes = inspect.signature(type(self)).bind_partial(*values, **changes).arguments
        given = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(self, **given)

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
        """Returns a tensor ``[*outer_dims, *shape]`` that is filled with one value.

        Args:
            value: the number to fill it with.
            outer_dims: the sizes of the axes in front of the spec's own. None means no such axes.
        """
        return torch.full(self._full_shape(outer_dims), value, dtype=self.dtype)

    def zeros(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Returns a tensor of zeros whose shape is `outer_dims` followed by `shape`."""
        return self.constant(0, outer_dims)

    def ones(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Returns a tensor of ones whose shape is `outer_dims` followed by `shape`."""
        return self.constant(1, outer_dims)

    def numpy_constant(self, value: complex, outer_dims: OuterDims = None) -> npt.NDArray[Any]:
        """Returns a NumPy array full of `value`, whose shape is `outer_dims` followed by `shape`.

        NumPy has no bfloat16, so a bfloat16 spec gives float32.
        """
        return np.full(self._full_shape(outer_dims), value, self._numpy_dtype())

    def numpy_zeros(self, outer_dims: OuterDims = None) -> npt.NDArray[Any]:
        """Returns a NumPy array of zeros whose shape is `outer_dims` followed by `shape`."""
        return self.numpy_constant(0, outer_dims)

    def rand(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Returns uniform values in [0, 1), whose shape is `outer_dims` followed by `shape`.

        Raises:
            DTypeError: if the spec is discrete.
        """
        return torch.rand(self._full_shape(outer_dims), dtype=self._continuous_dtype())

    def randn(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Returns standard normal values, whose shape is `outer_dims` followed by `shape`.

        Raises:
            DTypeError: if the spec is discrete.
        """
        return torch.randn(self._full_shape(outer_dims), dtype=self._continuous_dtype())

    def _full_shape(self, outer_dims: OuterDims) -> tuple[int, ...]:
        outer = () if outer_dims is None else as_shape(outer_dims, self.dtype)
        return as_shape(outer + self.shape, self.dtype)

    def _numpy_dtype(self) -> np.dtype[Any]:
        return NUMPY_DTYPES[torch.float32 if self.dtype is torch.bfloat16 else self.dtype]

    def _continuous_dtype(self) -> torch.dtype:
        if self.is_discrete:
            raise DTypeError(f"rand and randn need a floating dtype, got {self.dtype}")
        return self.dtype


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class BoundedTensorSpec(TensorSpec):
    """A `TensorSpec` with inclusive bounds. They describe the field, and writes do not check them.

    Args:
        shape: the field's shape, without env, batch or time axes.
        dtype: a torch dtype, a NumPy dtype or the name of one.
        minimum: the lower bound, as a number or an array that broadcasts to `shape`. The spec
            keeps it as a read-only NumPy array.
        maximum: the upper bound, which is given and kept in the same way.

    Raises:
        BoundsError: if `minimum` exceeds `maximum` anywhere, or either is NaN.
        ShapeError: if a bound does not broadcast to `shape`.
        DTypeError: if `dtype` cannot hold a bound.
    """

    minimum: npt.NDArray[Any]
    maximum: npt.NDArray[Any]

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = torch.float32,
        minimum: TensorLike = 0,
        maximum: TensorLike = 1,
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

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.shape, self.dtype, self.minimum, self.maximum)

    def sample(self, outer_dims: OuterDims = None) -> torch.Tensor:
        """Returns a tensor ``[*outer_dims, *shape]`` of uniform values within the bounds.

        The values depend only on torch's global generator.

        Args:
            outer_dims: the sizes of the axes in front of the spec's own. None means no such axes.

        Raises:
            InvalidValueError: if a bound is infinite.
        """
        seed = int(torch.randint(_SEED_LIMIT, (), device="cpu"))
        rng = np.random.default_rng(seed)
        return torch.tensor(self.numpy_sample(outer_dims, rng), dtype=self.dtype)

    def numpy_sample(
        self,
        outer_dims: OuterDims = None,
        rng: np.random.Generator | np.random.RandomState | ModuleType = np.random,
    ) -> npt.NDArray[Any]:
        """Returns a NumPy array ``[*outer_dims, *shape]`` of uniform values within the bounds.

        Args:
            outer_dims: the sizes of the axes in front of the spec's own. None means no such axes.
            rng: a ``Generator`` or a ``RandomState``. The default is NumPy's global state.

        Raises:
            InvalidValueError: if a bound is infinite.
        """
        low = self.minimum
        high = self.maximum
        shape = self._full_shape(outer_dims)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            raise InvalidValueError(f"cannot sample between infinite bounds: {self}")
        if not isinstance(rng, np.random.Generator):
            rng = np.random.default_rng(rng.randint(_SEED_LIMIT, dtype=np.int64))
        if self.is_discrete:
            return np.asarray(rng.integers(low, high, shape, low.dtype, endpoint=True))
        fraction = rng.random(shape)
        values = (1 - fraction) * low + fraction * high  # `high - low` could overflow.
        return np.asarray(np.clip(values, low, high), low.dtype)

    def _as_bound(self, name: str, value: TensorLike) -> npt.NDArray[Any]:
        """Checks the bound called `name`, and returns it as a read-only array of this dtype."""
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
    """Returns the spec of a step, given an example of one.

    Args:
        example: one step, with no batch axis. Its leaves are tensors, arrays or Python numbers. A
            Python float gives float32, and an int gives int64.

    Returns:
        A nest of `TensorSpec` with the structure of `example`. Any mapping, such as a TensorDict,
        and any dataclass becomes a dict.

    Raises:
        DTypeError: if a leaf has no dtype that can be stored, as a string has none.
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


def bytes_of(spec: TensorSpec) -> int:
    """Returns how many bytes one value of this spec takes, such as a leaf in one row."""
    return spec.numel * spec.dtype.itemsize
