"""Text and ragged values, to and from arrays of `bytes` objects."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import LARGEST_VALUE, CompressedSpec, RaggedSpec
from alfbuf.errors import DTypeError, FormatError, ShapeError
from alfbuf.ragged import Ragged
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_integers, as_values
from alfbuf.system.memory import Array

# This lets every str through, even one that holds half of a surrogate pair.
_ENCODING = "utf-8", "surrogatepass"


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Stands for a compressed leaf in a write, if an importer has its values encoded already.

    Attributes:
        spec: that of the only field that can take them.
        values: an array of objects. Each is `bytes`, or for a video a frame's values.
    """

    spec: CompressedSpec
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Array | None) -> "Encoded":
        return Encoded(self.spec, self.values[rows])


def object_array(items: Sequence[Any], shape: tuple[int, ...]) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def is_text(value: Any) -> bool:
    """Whether a part of a batch is that of a text field."""
    return (
        isinstance(value, list) and bool(value) and (isinstance(value[0], str) or is_text(value[0]))
    )


def as_objects(name: str, value: Any, spec: TensorSpec, outer: tuple[int, ...]) -> Array:
    """As `as_values`, for text and ragged fields."""
    if isinstance(spec, RaggedSpec) and isinstance(value, Ragged):
        rows, shape = _split(name, value, spec)
    else:
        rows, shape = _rows(name, value, len(outer))
    if len(shape) != len(outer) or any(a not in (-1, b) for a, b in zip(outer, shape, strict=True)):
        raise ShapeError(f"{name}: expected {str(outer).replace('-1', 'n')} rows, got {shape}")
    pieces = [_as_bytes(name, row, spec) for row in rows]
    if max(map(len, pieces), default=0) > LARGEST_VALUE:
        raise _too_large(name)
    return object_array(pieces, shape)


def _too_large(name: str) -> ShapeError:
    return ShapeError(f"{name}: a value can have at most 1 GiB")


def _rows(name: str, value: Any, depth: int) -> tuple[list[Any], tuple[int, ...]]:
    """The items that lie `depth` levels down in nested sequences, and the sizes of those."""
    rows = [value]
    shape = []
    for _ in range(depth):
        for row in rows:
            if not (isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0):
                raise ShapeError(
                    f"{name}: expected a list with an item for each row, got {row!r:.80}"
                )
        if len(sizes := {*map(len, rows)}) > 1:
            raise ShapeError(f"{name}: expected as many rows for each env, got {sorted(sizes)}")
        shape.append(max(sizes, default=0))
        rows = [item for row in rows for item in row]
    return rows, tuple(shape)


def _split(name: str, given: Ragged, spec: RaggedSpec) -> tuple[list[Any], tuple[int, ...]]:
    lengths = as_integers(f"the lengths of {name}", given.lengths)
    if lengths.min(initial=0) < 0 or sum(lengths.ravel().tolist()) != len(given.values):
        raise ShapeError(f"{name}: its lengths do not add up to its {len(given.values)} values")
    values = given.values.cpu() if isinstance(given.values, torch.Tensor) else given.values
    ends = lengths.cumsum().tolist()
    return [values[a:b] for a, b in zip([0, *ends], ends, strict=False)], lengths.shape


def _as_bytes(name: str, row: Any, spec: TensorSpec) -> bytes:
    if isinstance(spec, RaggedSpec):
        if isinstance(row, list | tuple) and not row:
            return b""
        item = TensorSpec(spec.item_shape, spec.dtype)
        if math.prod(getattr(row, "shape", ())) * spec.dtype.itemsize > LARGEST_VALUE:
            raise _too_large(name)  # before it is copied
        return bytes(as_values(name, row, item, (-1,), None).tobytes())
    if isinstance(row, np.ndarray) and not row.ndim:
        row = row.item()
    if not isinstance(row, str):
        raise DTypeError(f"{name}: expected a str, got {row!r:.80}")
    return row.encode(*_ENCODING)


def as_texts(pieces: Array) -> Any:
    """Nested lists of `str`, from an array of `bytes`."""
    try:
        texts = [piece.decode(*_ENCODING) for piece in pieces.flat]
    except UnicodeDecodeError as error:
        raise FormatError(f"stored text is damaged: {error}") from None
    return object_array(texts, pieces.shape).tolist()
