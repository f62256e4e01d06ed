"""Counts the memory that this process's private buffers will still take as they fill.

The system provides a page only at its first use, so its own figures leave that memory out.
"""

import gc
import os
import weakref
from typing import NamedTuple

import numpy as np

from alfbuf.errors import NoSpaceError
from alfbuf.store.index import NEXT
from alfbuf.store.schema import Schema
from alfbuf.system.memory import UNCHECKED_BYTES, Array, require_memory


class _CountedBuffer(NamedTuple):
    schema: Schema
    cursors: weakref.ref[Array]


_counted: dict[int, _CountedBuffer] = {}  # by the id of the cursors


def require_room(schema: Schema) -> None:
    """Raises a `NoSpaceError` unless a new buffer can fill up, along with all the others."""
    size = _size_of(schema)
    if size <= UNCHECKED_BYTES:
        return
    require_memory(size)
    try:
        require_memory(size + _still_to_take())
    except NoSpaceError:
        gc.collect()  # A buffer that nobody uses may be waiting for the collector.
        others = _still_to_take()
        try:
            require_memory(size + others)
        except NoSpaceError as error:
            raise NoSpaceError(
                f"{error}: {size:,} for this buffer, and {others:,} that the other buffers of this "
                "process will take as they fill. Pass a smaller max_length or capacity, or path="
            ) from None


def hold_room(schema: Schema, cursors: Array) -> None:
    """Counts a buffer's unused memory as taken, for as long as its `cursors` live."""
    key = id(cursors)
    forget = _counted.pop  # At exit, the module's names may be gone before the last buffer is.
    _counted[key] = _CountedBuffer(schema, weakref.ref(cursors, lambda _: forget(key, None)))


def release_room(cursors: Array) -> None:
    """Stops counting the buffer that has these `cursors`."""
    _counted.pop(id(cursors), None)


def _size_of(schema: Schema) -> int:
    return sum(schema.nbytes(entry) for entry in schema.entries.values())


def _still_to_take() -> int:
    """Returns the bytes of the counted buffers' slots that have never been written."""
    total = 0
    for buffer in _counted.copy().values():
        cursors = buffer.cursors()
        if cursors is None:
            continue
        schema = buffer.schema
        slots = schema.envs * schema.max_length
        written = int(np.minimum(cursors[NEXT], schema.max_length).sum())
        total += _size_of(schema) * (slots - written) // slots
    return total


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_counted.clear)  # A child does not fill what it inherits.
