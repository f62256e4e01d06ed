"""One field of no fixed size: from its values to bytes, and back.

Frames of one game share most of their pixels. So a lossless field keeps its first value as a
*reference*, and stores a later one XORed with it wherever that makes it plainer.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from alfbuf.byte_specs import CompressedSpec
from alfbuf.specs import TensorSpec
from alfbuf.store.byte_ring import ADDRESS, WORD, are_relative, words_for
from alfbuf.store.codecs import Codec
from alfbuf.store.objects import object_array
from alfbuf.system import lock
from alfbuf.system.memory import Array


def spread(
    rows: list[bytes], is_relative: Array, reference: Array | None, which: Array, output: Array
) -> None:
    """Fills the bytes `output` with the decoded `rows` at the indices `which`; -1 gives zeros."""
    size = output.size // max(len(which), 1)
    for target, index in zip(output.reshape(len(which), size), which.tolist(), strict=True):
        target[:] = np.frombuffer(rows[index], np.uint8) if index >= 0 else 0
        if index >= 0 and is_relative[index]:
            target ^= reference


class Fetched(NamedTuple):
    """Copies of some distinct values, which no decoder may see before a recheck.

    Attributes:
        which: for each value that was asked for, the index of its piece; -1 if it is empty.
        reference: a copy of it, if the field has one.
    """

    codec: Codec | None
    pieces: list[bytes]
    which: Array
    is_relative: Array
    reference: Array | None

    def fill(self, outputs: Sequence[Array], spread: Callable[..., None] = spread) -> None:
        """The outputs take the values that were asked for, in their order."""
        rows, done = self.codec.decode(self.pieces) if self.codec else self.pieces, 0
        for output in outputs:
            flat = output.reshape(-1).view(np.uint8 if self.codec else object)
            count = flat.size // self.codec.size if self.codec else flat.size
            which, done = self.which[done : done + count], done + count
            if self.codec:
                spread(rows, self.is_relative, self.reference, which, flat)
            else:
                flat[:] = object_array([*rows, b""], (-1,))[which]


class ByteField:
    """Text and ragged values are bytes already, and so are those of a `spec` of None."""

    def __init__(self, spec: TensorSpec | None, reference: Array | None) -> None:
        self._codec = Codec(spec) if isinstance(spec, CompressedSpec) else None
        self._reference = reference

    @property
    def lacks_reference(self) -> bool:
        return self._reference is not None and not self._reference[-1]

    def set_reference(self, values: Array) -> None:
        """Under the lock."""
        if self._reference is not None and self.lacks_reference and len(values):
            self._reference[:-1] = values.reshape(-1).view(np.uint8)
            lock.fence()
            self._reference[-1] = True

    def encode(self, values: Array) -> tuple[Array, Array]:
        """The bytes of the values ``[n, ...]``, and the second words of their handles."""
        is_relative = np.zeros(len(values), bool)
        if self._codec is None or values.dtype.hasobject:
            pieces = [value or b"" for value in values]  # a final row's other fields are 0
        else:
            flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            rows = flat.reshape(-1, self._codec.size)
            pieces = []
            for first in range(0, len(rows), step := max(2**20 // self._codec.size, 1)):
                some = rows[first : first + step]
                if self._reference is not None:
                    some = _plainer(some, self._reference[:-1], is_relative[first : first + step])
                pieces += self._codec.encode(some)
        return object_array(pieces, (-1,)), words_for(pieces, is_relative, self._reference)

    def fetch(self, env_ids: Array, handles: Array, get: Callable[[Array, Array], Any]) -> Fetched:
        """Copies each distinct value of the handles ``[n, 2]`` once, through `get`."""
        addresses, which = handles[:, ADDRESS], np.full(len(env_ids), -1, np.int64)
        wanted = np.lexsort((addresses, env_ids))
        wanted = wanted[handles[wanted, WORD] != 0]
        ids, addresses, is_new = env_ids[wanted], addresses[wanted], np.ones(len(wanted), bool)
        is_new[1:] = (ids[1:] != ids[:-1]) | (addresses[1:] != addresses[:-1])
        which[wanted], handles = is_new.cumsum() - 1, handles[wanted[is_new]]
        is_relative, reference = are_relative(handles), None
        if self._reference is None:  # only damage could have set the flag
            is_relative[:] = False
        else:
            reference = self._reference[:-1].copy()
        return Fetched(self._codec, get(ids[is_new], handles), which, is_relative, reference)


def _plainer(rows: Array, reference: Array, is_relative: Array) -> Array:
    """Each row, or its XOR with `reference` if that changes less often from byte to byte."""

    def changes(values: Array) -> Array:
        return np.array([*map(np.count_nonzero, values[:, 1:] != values[:, :-1])])

    result = rows ^ reference
    is_relative[:] = changes(result) < 0.9 * changes(rows)
    result[~is_relative] = rows[~is_relative]
    return result
