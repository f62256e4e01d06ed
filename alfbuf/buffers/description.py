"""Nested specs as JSON values, for the files that describe themselves."""

import collections
import functools
from typing import Any

from alfbuf.errors import UnsupportedError
from alfbuf.nest.structure import Nest
from alfbuf.specs import BoundedTensorSpec, TensorSpec, dtype_name


def encode_spec(spec: Nest) -> dict[str, Any]:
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
    if node["type"] == "tensor":
        shape, dtype = node["shape"], str(node["dtype"])
        if "minimum" in node:
            return BoundedTensorSpec(shape, dtype, node["minimum"], node["maximum"])
        return TensorSpec(shape, dtype)
    items = [*map(decode_spec, node["items"])]
    if node["type"] == "dict":
        return dict(zip(node["keys"], items, strict=True))
    if node["type"] == "namedtuple":
        return _named(node["name"], tuple(node["keys"]), items)
    return {"list": list, "tuple": tuple}[node["type"]](items)


def _named(name: str, fields: tuple[str, ...], items: list[Any]) -> Any:
    return _namedtuple_class(name, fields)(*items)


@functools.cache
def _namedtuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """A stand-in for the class that was saved, which a file must not be able to import."""
    make: Any = collections.namedtuple
    kind = make(name, fields, rename=True)
    kind.__reduce__ = lambda self: (_named, (name, fields, list(self)))
    return kind
