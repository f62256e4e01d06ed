"""The features that a TensorFlow dataset's ``features.json`` lists, and reading their values."""

import abc
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from alfbuf.byte_specs import LARGEST_VALUE, CompressedSpec
from alfbuf.datasets.importers import stills
from alfbuf.datasets.importers.source import Unreadable, as_texts
from alfbuf.engine.byte_fields import decoded
from alfbuf.errors import FormatError
from alfbuf.specs import TensorSpec
from alfbuf.store.objects import Encoded
from alfbuf.system.memory import Array

_INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_FLOATS = ("float16", "float32", "float64")
_UNKNOWN = -1  # the size of an axis that may differ from value to value


class Feature(abc.ABC):
    """One leaf.

    Attributes:
        key: its name in a record, such as ``steps/observation/image``.
        value_bytes: the size of one value once it is decoded, as far as that is known.
    """

    def __init__(self, key: str, shape: tuple[int, ...], dtype: str) -> None:
        self.key = key
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self.value_bytes = abs(math.prod(shape)) * self._dtype.itemsize

    def stored(self, example: Mapping[str, Any], count: int) -> Any:
        """Its `count` values in a record, still encoded. They can be sliced."""
        if self.key not in example:
            raise FormatError(f"it lacks the feature {self.key!r}: exclude= can leave that out")
        return self._stored(example[self.key], count)

    def _stored(self, lists: Any, count: int) -> Any:
        return [*self._counted(lists.bytes_list.value, count)]

    @abc.abstractmethod
    def decode(self, values: Any) -> Array | Encoded:
        """A slice of what `stored` gave, as a leaf ``[rows, ...]``."""

    def _counted(self, values: Sequence[Any], count: int) -> Sequence[Any]:
        if len(values) != count:
            raise FormatError(f"{self.key!r} has {len(values):,} values, and needs {count:,}")
        return values


class _Text(Feature):
    def decode(self, values: Sequence[bytes]) -> Array:
        return as_texts(values)


class _Numbers(Feature):
    """A tensor whose numbers lie in a list of float32 or int64."""

    def _stored(self, lists: Any, count: int) -> Any:
        is_float = self._dtype.kind == "f"
        values = lists.float_list.value if is_float else lists.int64_list.value
        values = self._counted(values, count * math.prod(self._shape))
        numbers = np.array(values, np.float32 if is_float else np.int64)
        return numbers.astype(self._dtype).reshape(count, *self._shape)

    def decode(self, values: Array) -> Array:
        return values


class _PackedNumbers(Feature):
    """A tensor that lies as its own bytes, which may be compressed."""

    def __init__(self, key: str, shape: tuple[int, ...], dtype: str, is_compressed: bool) -> None:
        super().__init__(key, shape, dtype)
        self._is_compressed = is_compressed

    def decode(self, values: Any) -> Array:
        if self._is_compressed:
            limit = self.value_bytes + 1
            values = [zlib.decompressobj().decompress(each, limit) for each in values]
        if any(len(each) != self.value_bytes for each in values):
            raise FormatError(f"a value of {self.key!r} does not have {self.value_bytes:,} bytes")
        numbers = np.frombuffer(b"".join(values), self._dtype)
        return numbers.reshape(len(values), *self._shape)


class Image(Feature):
    """Its first value settles its codec, and any side that the dataset leaves open."""

    _spec: CompressedSpec | None = None

    def decode(self, values: Sequence[bytes]) -> Encoded:
        return stills.kept(values, self._spec_given(values[0]), self.key)

    def pixels(self, values: Sequence[bytes]) -> Array:
        """As `decode`, for a caller who does not keep their bytes. They may be of both formats."""
        spec = self._spec_given(values[0])
        return decoded(stills.kept(values, CompressedSpec(spec.spec, "png"), self.key))

    def _spec_given(self, first: bytes) -> CompressedSpec:
        if self._spec is None:
            sides = zip(self._shape[:2], stills.size_of(first), strict=True)
            size = [found if listed == _UNKNOWN else listed for listed, found in sides]
            pixels = TensorSpec((*size, *self._shape[2:]), self._dtype)
            self._spec = stills.spec_that_keeps(first, pixels)
        if self._spec is None:
            raise FormatError(
                f"the images of {self.key!r} are no PNG or JPEG that can give {self._dtype} "
                f"{self._shape}: exclude= can leave them out"
            )
        return self._spec


def features_in(node: Mapping[str, Any], key: str) -> Iterator[tuple[str, Feature | Unreadable]]:
    """The leaves under a node of ``features.json``, each with its key in a record."""
    if "featuresDict" not in node:
        yield key, _leaf(node, key, ())
        return
    for name, child in node["featuresDict"].get("features", {}).items():
        yield from features_in(child, f"{key}/{name}" if key else name)


def _leaf(node: Mapping[str, Any], key: str, outer: tuple[int, ...]) -> Feature | Unreadable:
    """`outer` has the lengths of the sequences that hold it."""
    if "sequence" in node:
        length = int(node["sequence"].get("length", 0))
        return _leaf(node["sequence"]["feature"], key, (*outer, length))
    if "classLabel" in node:
        node = {"tensor": {"dtype": "int64"}}
    if "text" in node:
        node = {"tensor": {"dtype": "string"}}
    described = node.get("tensor") or node.get("image")
    if described is None:
        return Unreadable(f"is a {node.get('pythonClassName')!r:.100}, which cannot be read")
    shape = (*outer, *map(int, described.get("shape", {}).get("dimensions", ())))
    dtype = described["dtype"]
    if dtype == "string" and not shape:
        return _Text(key, (), "object")
    if dtype not in (*_INTEGERS, *_FLOATS):
        return Unreadable(f"is {dtype!r:.40} of shape {shape}, which cannot be read")
    if "image" in node and len(shape) == 3:
        return Image(key, shape, dtype)
    encoding = described.get("encoding") or "none"
    if min(shape, default=0) < 0 or "image" in node or (outer and encoding != "none"):
        return Unreadable(f"is a sequence, or has no fixed shape: {shape}")
    if math.prod(shape) * np.dtype(dtype).itemsize > LARGEST_VALUE:
        return Unreadable(f"has values of more than 1 GiB: {shape}")
    if encoding == "none":
        return _Numbers(key, shape, dtype)
    return _PackedNumbers(key, shape, dtype, is_compressed=encoding == "zlib")
