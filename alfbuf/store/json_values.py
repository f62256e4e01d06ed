"""Python's values as JSON, for metadata. What JSON would change or cannot hold is refused."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.errors import InvalidValueError

MAX_DEPTH = 32  # containers inside one another, the outermost included


def encode(value: Any, max_bytes: int) -> bytes:
    """`value` as JSON in UTF-8. Tuples, arrays and tensors become lists or numbers."""
    plain = _Converter(max_bytes).convert(value, ())
    try:
        text = json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
    except ValueError as error:  # Python prints no integer of thousands of digits
        raise InvalidValueError(f"metadata cannot hold a number: {error}") from None
    # UTF-8 has no lone surrogates, and Python's escape for one is also JSON's.
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > max_bytes:
        raise _too_large(max_bytes)
    return encoded


class _Converter:
    """It counts a byte for each value, so that it gives up early on a huge one."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._count = 0

    def convert(self, value: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            value = self._as_lists(value, path)
        self._count += 1 + (len(value) if isinstance(value, str) else 0)
        if self._count > self._max_bytes:
            raise _too_large(self._max_bytes)
        if value is None or isinstance(value, str | int | float):
            return value
        is_binary = isinstance(value, bytes | bytearray | memoryview)
        if is_binary or not isinstance(value, Mapping | Sequence):
            raise _refused(path, f"is of type {type(value).__name__}")
        if len(path) >= MAX_DEPTH:
            raise InvalidValueError(
                f"{_name(path[:3])} is nested more than {MAX_DEPTH} deep, or holds itself"
            )
        if isinstance(value, Sequence):
            return [self.convert(item, (*path, index)) for index, item in enumerate(value)]
        for key in value:
            if not isinstance(key, str):
                raise InvalidValueError(f"{_name(path)} has the key {key!r:.80}, which is no str")
        return {key: self.convert(item, (*path, key)) for key, item in value.items()}

    def _as_lists(self, array: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(array, torch.Tensor):
            if array.is_meta or array.is_nested or array.layout is not torch.strided:
                raise _refused(path, "is a tensor with no plain values")
        elif array.dtype.kind in "mM":  # some of which `tolist` would turn into bare integers
            raise _refused(path, f"has the dtype {array.dtype}")
        if math.prod(max(size, 1) for size in array.shape) > self._max_bytes:
            raise _too_large(self._max_bytes)
        return array.tolist()


def _name(path: tuple[str | int, ...]) -> str:
    return "metadata" + "".join(f"[{key!r:.40}]" for key in path)


def _refused(path: tuple[str | int, ...], reason: str) -> InvalidValueError:
    return InvalidValueError(
        f"{_name(path)} {reason}. Metadata holds None, bools, real numbers and str, in dicts, "
        "lists, arrays and tensors"
    )


def _too_large(max_bytes: int) -> InvalidValueError:
    return InvalidValueError(
        f"metadata takes at most {max_bytes:,} bytes as JSON, and this would be more. "
        "Keep what is large in a field, or in a file of its own"
    )
