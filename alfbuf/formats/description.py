"""What the formats share: a buffer's description as JSON values, versions, and damage."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec
from alfbuf.errors import FormatError, UnsupportedError
from alfbuf.nest.records import make_namedtuple
from alfbuf.nest.structure import Nest
from alfbuf.specs import BoundedTensorSpec, TensorSpec, dtype_name
from alfbuf.store.record import Record
from alfbuf.store.schema import Schema
from alfbuf.store.tensors import has_memory

MAX_HEADER_BYTES = 10**8  # of a file's header, as in safetensors, and of a folder's manifest


@contextlib.contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Turns what a description of the wrong form raises into one clear error."""
    try:
        yield
    except FormatError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        ArithmeticError,
    ) as error:
        raise FormatError(f"{source} is damaged, or not alfbuf's: {error!r:.500}") from None


def check_version(version: Any, newest: int, what: str) -> None:
    if type(version) is not int or version < 1:
        raise FormatError(f"{what} has no valid format version: {version!r:.80}")
    if version > newest:
        raise FormatError(
            f"{what} has format version {version}, and this alfbuf reads up to "
            f"{newest}: it was written by a newer release"
        )


def check_tensor(key: str, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    if not is_dense or tensor.is_meta or tensor.is_nested or not has_memory(tensor):
        raise FormatError(f"{key!r}: expected a dense tensor with values, got {tensor!r:.80}")
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise FormatError(
            f"{key!r}: expected {dtype} of shape {shape}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )


def bare_schema(description: dict[str, Any]) -> Schema:
    """The arrays of the buffer that is described, without those of its parts."""
    record = Record(decode_spec(description["data_spec"]))
    return Schema(
        record,
        description["num_environments"],
        description["max_length"],
        max_bytes=description.get("max_bytes"),
    )


def encode_spec(spec: Nest) -> dict[str, Any]:
    if isinstance(spec, CompressedSpec):
        settings = {"codec": spec.codec, "settings": dict(spec.settings)}
        return {"type": "compressed", "spec": encode_spec(spec.spec), **settings}
    if isinstance(spec, RaggedSpec):
        return {"type": "ragged", "shape": list(spec.item_shape), "dtype": dtype_name(spec.dtype)}
    if isinstance(spec, TextSpec):
        return {"type": "text"}
    if isinstance(spec, TensorSpec):
        leaf = {"type": "tensor", "shape": list(spec.shape), "dtype": dtype_name(spec.dtype)}
        if isinstance(spec, BoundedTensorSpec):
            leaf |= {"minimum": spec.minimum.real.tolist(), "maximum": spec.maximum.real.tolist()}
        return leaf
    if isinstance(spec, dict):
        for key in spec:
            if type(key) not in (str, int):
                raise UnsupportedError(f"a file can hold only str and int keys, got {key!r}")
        return {"type": "dict", "keys": list(spec), "items": [*map(encode_spec, spec.values())]}
    node = {"type": type(spec).__name__, "items": [*map(encode_spec, spec)]}
    if hasattr(spec, "_fields"):
        node |= {"type": "namedtuple", "name": type(spec).__name__, "keys": list(spec._fields)}
    return node


def decode_spec(node: dict[str, Any]) -> Nest:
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
    items = [*map(decode_spec, node["items"])]
    if node["type"] == "dict":
        return dict(zip(node["keys"], items, strict=True))
    if node["type"] == "namedtuple":
        # A stand-in for the class that was saved, which a file must not be able to import.
        return make_namedtuple(node["name"], tuple(node["keys"]), items)
    return {"list": list, "tuple": tuple}[node["type"]](items)
