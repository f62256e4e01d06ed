"""The features that a TensorFlow dataset's ``features.json`` lists, and reading their values."""

import abc
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from alfbuf.byte_specs import LARGEST_VALUE, CompressedSpec
from alfbuf.datasets.importers import images
from alfbuf.datasets.importers.columns import Unreadable, as_texts
from alfbuf.datasets.importers.tfrecords import Example
from alfbuf.engine.byte_fields import decoded
from alfbuf.errors import FormatError
from alfbuf.specs import TensorSpec
from alfbuf.store.objects import Encoded
from alfbuf.system.memory import Array

_INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_FLOATS = ("float16", "float32", "float64")
_UNKNOWN_SIZE = -1  # the size of an axis that may differ from value to value


Stored = TypeVar("Stored")  # a feature's values as they come out of a record


class Feature(abc.ABC, Generic[Stored]):
    """One leaf of a record.

    It is read in two steps, so that only a few rows of a long episode are decoded at a time:
    `extract` takes all its values out of a record, and `decode` gets slices of those.

    Attributes:
        key: its name in a record, such as ``steps/observation/image``.
        value_bytes: the size of one value once it is decoded, as far as that is known.
    """

    def __init__(self, key: str, shape: tuple[int, ...], dtype: str) -> None:
        self.key = key
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self.value_bytes = abs(math.prod(shape)) * self._dtype.itemsize

    @abc.abstractmethod
    def extract(self, example: Example, count: int) -> Stored:
        """Returns its values in a record, still encoded. There must be `count` of them."""

    @abc.abstractmethod
    def decode(self, values: Stored) -> Array | Encoded:
        """Turns a slice of what `extract` returned into a leaf ``[rows, ...]``."""

    def _read_list(self, example: Example, list_name: str, length: int) -> Sequence[Any]:
        """Returns the items of one of its lists in a record, which must have this length."""
        if self.key not in example:
            raise FormatError(f"it lacks the feature {self.key!r}: exclude= can leave that out")
        items: Sequence[Any] = getattr(example[self.key], list_name).value
        if len(items) != length:
            raise FormatError(f"{self.key!r} has {len(items):,} values, and needs {length:,}")
        return items


class _Numbers(Feature[Array]):
    """A tensor whose numbers lie in a list of float32 or int64."""

    def extract(self, example: Example, count: int) -> Array:
        length = count * math.prod(self._shape)
        numbers: Array
        if self._dtype.kind == "f":
            numbers = np.array(self._read_list(example, "float_list", length), np.float32)
        else:
            numbers = np.array(self._read_list(example, "int64_list", length), np.int64)
        return numbers.astype(self._dtype).reshape(count, *self._shape)

    def decode(self, values: Array) -> Array:
        return values


class _BytesFeature(Feature[Sequence[bytes]]):
    """A feature each of whose values is one byte string."""

    def extract(self, example: Example, count: int) -> list[bytes]:
        return list(self._read_list(example, "bytes_list", count))


class _Text(_BytesFeature):
    def decode(self, values: Sequence[bytes]) -> Array:
        return as_texts(values)


class _PackedNumbers(_BytesFeature):
    """A tensor that lies as its own bytes, which may be compressed."""

    def __init__(self, key: str, shape: tuple[int, ...], dtype: str, is_compressed: bool) -> None:
        super().__init__(key, shape, dtype)
        self._is_compressed = is_compressed

    def decode(self, values: Sequence[bytes]) -> Array:
        if self._is_compressed:
            limit = self.value_bytes + 1  # enough to tell that a value is too long
            values = [zlib.decompressobj().decompress(each, limit) for each in values]
        if any(len(each) != self.value_bytes for each in values):
            raise FormatError(f"a value of {self.key!r} does not have {self.value_bytes:,} bytes")
        numbers = np.frombuffer(b"".join(values), self._dtype)
        return numbers.reshape(len(values), *self._shape)


class Image(_BytesFeature):
    """PNG or JPEG files. The first settles the codec, and any side that the dataset leaves open."""

    _spec: CompressedSpec | None = None

    def decode(self, values: Sequence[bytes]) -> Encoded:
        """Returns the files for the buffer to store as they are."""
        return images.as_encoded(values, self._settled_spec(values[0]), self.key)

    def decode_to_pixels(self, values: Sequence[bytes]) -> Array:
        """Returns the pixels of the files, among which PNG and JPEG may be mixed."""
        pixels = self._settled_spec(values[0]).spec
        reads_both = CompressedSpec(pixels, "png")
        return decoded(images.as_encoded(values, reads_both, self.key))

    def _settled_spec(self, file: bytes) -> CompressedSpec:
        """Returns the spec for all of the images, which the first call works out from `file`."""
        if self._spec is None:
            sides = zip(self._shape[:2], images.size_of(file), strict=True)
            size = [found if listed == _UNKNOWN_SIZE else listed for listed, found in sides]
            pixels = TensorSpec((*size, *self._shape[2:]), self._dtype)
            self._spec = images.spec_for_bytes(file, pixels)
        if self._spec is None:
            raise FormatError(
                f"the images of {self.key!r} are no PNG or JPEG that can give {self._dtype} "
                f"{self._shape}: exclude= can leave them out"
            )
        return self._spec


def features_in(
    node: Mapping[str, Any], key: str
) -> Iterator[tuple[str, Feature[Any] | Unreadable]]:
    """Yields each leaf under the node of ``features.json`` that has this key, with its own key."""
    if "featuresDict" not in node:
        yield key, _parse_leaf(node, key)
        return
    for name, child in node["featuresDict"].get("features", {}).items():
        yield from features_in(child, f"{key}/{name}" if key else name)


def _parse_leaf(node: Mapping[str, Any], key: str) -> Feature[Any] | Unreadable:
    """Returns the feature that a leaf of ``features.json`` describes, or why it cannot be read."""
    sequence_lengths: tuple[int, ...] = ()
    while "sequence" in node:
        sequence_lengths += (int(node["sequence"].get("length", 0)),)
        node = node["sequence"]["feature"]
    if "classLabel" in node:
        node = {"tensor": {"dtype": "int64"}}
    if "text" in node:
        node = {"tensor": {"dtype": "string"}}
    described = node.get("tensor") or node.get("image")
    if described is None:
        return Unreadable(f"is a {node.get('pythonClassName')!r:.100}, which cannot be read")

    dimensions = described.get("shape", {}).get("dimensions", ())
    shape = sequence_lengths + tuple(int(size) for size in dimensions)
    dtype = described["dtype"]
    if dtype == "string" and not shape:
        return _Text(key, (), "object")
    if dtype not in (*_INTEGERS, *_FLOATS):
        return Unreadable(f"is {dtype!r:.40} of shape {shape}, which cannot be read")
    if "image" in node and len(shape) == 3:
        return Image(key, shape, dtype)

    encoding = described.get("encoding") or "none"
    has_open_axis = min(shape, default=0) < 0
    is_encoded_sequence = bool(sequence_lengths) and encoding != "none"
    if has_open_axis or is_encoded_sequence or "image" in node:
        return Unreadable(f"is a sequence, or has no fixed shape: {shape}")
    if math.prod(shape) * np.dtype(dtype).itemsize > LARGEST_VALUE:
        return Unreadable(f"has values of more than 1 GiB: {shape}")
    if encoding == "none":
        return _Numbers(key, shape, dtype)
    return _PackedNumbers(key, shape, dtype, is_compressed=encoding == "zlib")
