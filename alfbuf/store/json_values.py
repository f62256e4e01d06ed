"""Converting Python values to JSON, for metadata. What JSON would change is refused."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch

from alfbuf.errors import InvalidValueError
from alfbuf.system.memory import Array
from alfbuf.typing import Json

MAX_DEPTH = 32  # containers inside one another, the outermost included

# The keys and the indices that lead from the outermost dict to a value.
KeyPath: TypeAlias = tuple[str | int, ...]


def encode(value: object, max_bytes: int) -> bytes:
    """Returns `value` as JSON in UTF-8. Tuples, arrays and tensors become lists or numbers.

    Raises:
        InvalidValueError: if JSON cannot hold the value, or needs more than `max_bytes` for it.
    """
    plain = _Converter(max_bytes).convert(value, ())
    try:
        text = json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
    except ValueError as error:  # Python refuses to print an integer of thousands of digits.
        raise InvalidValueError(f"metadata cannot hold a number: {error}") from None
    # UTF-8 cannot hold a lone surrogate, so it is escaped. Python and JSON write that alike.
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > max_bytes:
        raise _too_large(max_bytes)
    return encoded


class _Converter:
    """Turns a value into plain dicts, lists and scalars.

    It keeps a lower bound on the size of the JSON, so that it gives up early on a huge value.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._least_bytes = 0

    def convert(self, value: object, path: KeyPath) -> Json:
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            value = self._as_lists(value, path)
        self._least_bytes += 1
        if isinstance(value, str):
            self._least_bytes += len(value)
        if self._least_bytes > self._max_bytes:
            raise _too_large(self._max_bytes)
        if value is None or isinstance(value, str | int | float):
            return value
        is_binary = isinstance(value, bytes | bytearray | memoryview)
        if is_binary or not isinstance(value, Mapping | Sequence):
            raise _refusal(path, f"is of type {type(value).__name__}")
        if len(path) >= MAX_DEPTH:
            raise InvalidValueError(
                f"{_describe(path[:3])} is nested more than {MAX_DEPTH} deep, or holds itself"
            )
        if isinstance(value, Sequence):
            return [self.convert(item, (*path, index)) for index, item in enumerate(value)]
        for key in value:
            if not isinstance(key, str):
                raise InvalidValueError(
                    f"{_describe(path)} has the key {key!r:.80}, which is no str"
                )
        return {key: self.convert(item, (*path, key)) for key, item in value.items()}

    def _as_lists(self, array: Array | np.generic | torch.Tensor, path: KeyPath) -> object:
        """Returns an array's values as nested lists, or as a scalar if it has no axes."""
        if isinstance(array, torch.Tensor):
            if array.is_meta or array.is_nested or array.layout is not torch.strided:
                raise _refusal(path, "is a tensor with no plain values")
        elif array.dtype.kind in "mM":  # `tolist` would turn some times into bare integers.
            raise _refusal(path, f"has the dtype {array.dtype}")
        if math.prod(max(size, 1) for size in array.shape) > self._max_bytes:
            raise _too_large(self._max_bytes)
        return array.tolist()


def _describe(path: KeyPath) -> str:
    return "metadata" + "".join(f"[{key!r:.40}]" for key in path)


def _refusal(path: KeyPath, reason: str) -> InvalidValueError:
    return InvalidValueError(
        f"{_describe(path)} {reason}. Metadata holds None, bools, real numbers and str, in dicts, "
        "lists, arrays and tensors"
    )


def _too_large(max_bytes: int) -> InvalidValueError:
    return InvalidValueError(
        f"metadata takes at most {max_bytes:,} bytes as JSON, and this would be more. "
        "Keep what is large in a field, or in a file of its own"
    )
