"""The JSON that describes a stored buffer, and the checks on it that the formats share.

A buffer's *description* is a dict of JSON values with its class, spec, sizes and parts. A file has
it in its header, and a folder in its manifest. docs/formats.md lists its keys.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec
from alfbuf.errors import FormatError, UnsupportedError
from alfbuf.nest.records import make_namedtuple
from alfbuf.nest.structure import Nest
from alfbuf.specs import BoundedTensorSpec, TensorSpec, dtype_name
from alfbuf.store.record import Record
from alfbuf.store.schema import Schema
from alfbuf.store.tensors import has_memory

# The largest header of a file, and the largest manifest of a folder. It is safetensors' own limit.
MAX_HEADER_BYTES = 10**8

# The parts of a `ReplayBuffer` that may be exchanged when it is loaded. Its episodes may not.
PART_NAMES = ("selector", "transforms", "limiter")

# What code can raise when it is given JSON of another form than it expects.
_MALFORMED_DATA_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    ArithmeticError,
)


class ArrayListing(TypedDict):
    """What a folder's manifest says of one array. The length of an array that grows is None."""

    offset: int
    dtype: str
    shape: list[int | None]
    block: NotRequired[int]
    time_major: NotRequired[bool]


class Manifest(TypedDict):
    """A folder's manifest. `buffer` is the description, and `salts` came with version 3."""

    version: int
    buffer: dict[str, Any]
    arrays: dict[str, ArrayListing]
    salts: NotRequired[list[int]]


@contextlib.contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Turns the errors that malformed data causes in the `with` block into one `FormatError`.

    So the code inside may use what it has read from `source` as if it had the right form.
    """
    try:
        yield
    except FormatError:
        raise
    except _MALFORMED_DATA_ERRORS as error:
        raise FormatError(f"{source} is damaged, or not alfbuf's: {error!r:.500}") from None


def check_version(version: object, newest: int, what: str) -> None:
    """Raises a `FormatError` about `what`, unless `version` is an int from 1 to `newest`."""
    if type(version) is not int or version < 1:
        raise FormatError(f"{what} has no valid format version: {version!r:.80}")
    if version > newest:
        raise FormatError(
            f"{what} has format version {version}, and this alfbuf reads up to "
            f"{newest}: it was written by a newer release"
        )


def check_tensor(key: str, tensor: object, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Raises a `FormatError` unless `tensor` is a dense tensor of this shape and dtype."""
    if not (isinstance(tensor, torch.Tensor) and _has_dense_values(tensor)):
        raise FormatError(f"{key!r}: expected a dense tensor with values, got {tensor!r:.80}")
    if tensor.shape != shape or tensor.dtype != dtype:
        raise FormatError(
            f"{key!r}: expected {dtype} of shape {shape}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )


def _has_dense_values(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    return has_memory(tensor)


def bare_schema(description: Mapping[str, Any]) -> Schema:
    """Returns the schema of the described buffer, without the arrays of any of its parts."""
    record = Record(decode_spec(description["data_spec"]))
    return Schema(
        record,
        description["num_environments"],
        description["max_length"],
        max_bytes=description.get("max_bytes"),
    )


def encode_spec(spec: Nest) -> dict[str, object]:
    """Returns a nest of specs as JSON values. `decode_spec` is the inverse.

    Raises:
        UnsupportedError: if a dict has a key that is neither a str nor an int.
    """
    if isinstance(spec, TensorSpec):
        return _encode_leaf(spec)
    # Both directions use `map`, because a comprehension would take a second Python frame a level.
    if isinstance(spec, dict):
        for key in spec:
            if type(key) not in (str, int):
                raise UnsupportedError(f"a file can hold only str and int keys, got {key!r}")
        return {"type": "dict", "keys": list(spec), "items": list(map(encode_spec, spec.values()))}
    items = list(map(encode_spec, spec))
    class_name = type(spec).__name__
    if hasattr(spec, "_fields"):
        return {
            "type": "namedtuple",
            "items": items,
            "name": class_name,
            "keys": list(spec._fields),
        }
    return {"type": class_name, "items": items}


def _encode_leaf(spec: TensorSpec) -> dict[str, object]:
    if isinstance(spec, CompressedSpec):
        return {
            "type": "compressed",
            "spec": _encode_leaf(spec.spec),
            "codec": spec.codec,
            "settings": dict(spec.settings),
        }
    if isinstance(spec, RaggedSpec):
        return {"type": "ragged", "shape": list(spec.item_shape), "dtype": dtype_name(spec.dtype)}
    if isinstance(spec, TextSpec):
        return {"type": "text"}
    leaf: dict[str, object] = {
        "type": "tensor",
        "shape": list(spec.shape),
        "dtype": dtype_name(spec.dtype),
    }
    if isinstance(spec, BoundedTensorSpec):
        leaf["minimum"] = spec.minimum.real.tolist()
        leaf["maximum"] = spec.maximum.real.tolist()
    return leaf


def decode_spec(node: Mapping[str, Any]) -> Nest:
    """Returns the nest of specs that `encode_spec` made `node` from. Call it under `reading`."""
    if node["type"] == "compressed":
        return CompressedSpec(decode_spec(node["spec"]), node["codec"], **node["settings"])
    if node["type"] == "ragged":
        return RaggedSpec(node["shape"], str(node["dtype"]))
    if node["type"] == "text":
        return TextSpec()
    if node["type"] == "tensor":
        shape = node["shape"]
        dtype = str(node["dtype"])
        if "minimum" in node:
            return BoundedTensorSpec(shape, dtype, node["minimum"], node["maximum"])
        return TensorSpec(shape, dtype)
    items = list(map(decode_spec, node["items"]))
    if node["type"] == "dict":
        return dict(zip(node["keys"], items, strict=True))
    if node["type"] == "namedtuple":
        # This stands in for the saved class, because a file must not be able to import anything.
        return make_namedtuple(node["name"], tuple(node["keys"]), items)
    sequence_class = {"list": list, "tuple": tuple}[node["type"]]
    return sequence_class(items)
