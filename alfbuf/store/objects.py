"""Converting text and ragged values to and from NumPy arrays of `bytes` objects."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import LARGEST_VALUE, CompressedSpec, RaggedSpec
from alfbuf.errors import DTypeError, FormatError, ShapeError
from alfbuf.ragged import Ragged
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_integers, as_values, describe_shape, matches_shape
from alfbuf.system.memory import Array

# With this error handler, UTF-8 takes every str, even one that holds half of a surrogate pair.
_KEEP_SURROGATES = "surrogatepass"


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Values that an importer has already encoded, to pass to a write in place of a leaf.

    Attributes:
        spec: the spec that a field must have to take them.
        values: an array of objects. Each is `bytes`, or for a video, all the values of one frame.
    """

    spec: CompressedSpec
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Array | None) -> "Encoded":
        return Encoded(self.spec, self.values[rows])


def object_array(items: Sequence[object], shape: tuple[int, ...]) -> Array:
    """Returns an array of objects that holds each item whole, even one that is a sequence."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def is_text(value: object) -> bool:
    """Whether a leaf of a batch is that of a text field: a list of `str`, or nested such lists."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], str) or is_text(value[0])


def as_objects(name: str, value: object, spec: TensorSpec, outer: tuple[int, ...]) -> Array:
    """Converts a text or ragged leaf's values to an array of `bytes` objects, one for each row.

    Args:
        name: what an error message calls the leaf.
        value: nested sequences with an item for each row, or a `Ragged`.
        outer: the shape that the rows must have, where -1 allows any size.
    """
    if isinstance(spec, RaggedSpec) and isinstance(value, Ragged):
        rows, shape = _rows_of_ragged(name, value)
    else:
        rows, shape = _rows_of_sequences(name, value, len(outer))
    if not matches_shape(shape, outer):
        raise ShapeError(f"{name}: expected {describe_shape(outer)} rows, got {shape}")
    encoded = [_as_bytes(name, row, spec) for row in rows]
    if max(map(len, encoded), default=0) > LARGEST_VALUE:
        raise _too_large(name)
    return object_array(encoded, shape)


def _too_large(name: str) -> ShapeError:
    return ShapeError(f"{name}: a value can have at most 1 GiB")


def _rows_of_sequences(name: str, value: Any, depth: int) -> tuple[list[object], tuple[int, ...]]:
    """Returns the items that lie `depth` levels down in nested sequences, and each level's size."""
    rows = [value]
    shape = []
    for _ in range(depth):
        for row in rows:
            if not (isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0):
                raise ShapeError(
                    f"{name}: expected a list with an item for each row, got {row!r:.80}"
                )
        sizes = {len(row) for row in rows}
        if len(sizes) > 1:
            raise ShapeError(f"{name}: expected as many rows for each env, got {sorted(sizes)}")
        shape.append(max(sizes, default=0))
        rows = [item for row in rows for item in row]
    return rows, tuple(shape)


def _rows_of_ragged(name: str, given: Ragged) -> tuple[list[object], tuple[int, ...]]:
    """Returns the values of each row of a `Ragged`, and the shape of its lengths."""
    lengths = as_integers(f"the lengths of {name}", given.lengths)
    if lengths.min(initial=0) < 0 or sum(lengths.ravel().tolist()) != len(given.values):
        raise ShapeError(f"{name}: its lengths do not add up to its {len(given.values)} values")
    values = given.values.cpu() if isinstance(given.values, torch.Tensor) else given.values
    edges = [0, *lengths.cumsum().tolist()]
    return [values[start:stop] for start, stop in itertools.pairwise(edges)], lengths.shape


def _as_bytes(name: str, row: object, spec: TensorSpec) -> bytes:
    """Returns one row's value as it is stored: a ragged field's raw items, or a text's UTF-8."""
    if isinstance(spec, RaggedSpec):
        if isinstance(row, list | tuple) and not row:
            return b""
        item = TensorSpec(spec.item_shape, spec.dtype)
        if math.prod(getattr(row, "shape", ())) * spec.dtype.itemsize > LARGEST_VALUE:
            raise _too_large(name)  # It is refused here, before it is copied.
        return bytes(as_values(name, row, item, outer=(-1,), device=None).tobytes())
    if isinstance(row, np.ndarray) and not row.ndim:
        row = row.item()
    if not isinstance(row, str):
        raise DTypeError(f"{name}: expected a str, got {row!r:.80}")
    return row.encode("utf-8", _KEEP_SURROGATES)


def as_texts(encoded: Array) -> Any:
    """Decodes an array of `bytes` to nested lists of `str`, or to one `str` if it has no axes."""
    try:
        texts = [value.decode("utf-8", _KEEP_SURROGATES) for value in encoded.flat]
    except UnicodeDecodeError as error:
        raise FormatError(f"stored text is damaged: {error}") from None
    return object_array(texts, encoded.shape).tolist()
