"""Counts the memory that this process's private buffers will still take as they fill.

The system hands out a page at its first use, so its own figures do not show that yet.
"""

import gc
import os
import weakref

import numpy as np

from alfbuf.errors import NoSpaceError
from alfbuf.store.index import NEXT
from alfbuf.store.schema import Schema
from alfbuf.system.memory import Array, require_memory

_SMALL_BYTES = 2**20  # a buffer of this size decides nothing

# For each buffer, by the id of its cursors: its schema, and those cursors.
_filling: dict[int, tuple[Schema, weakref.ref[Array]]] = {}


def require_room(schema: Schema) -> None:
    """Raises unless a new buffer can fill up beside all the others."""
    size = _size_of(schema)
    if size <= _SMALL_BYTES:
        return
    require_memory(size)
    try:
        require_memory(size + _still_to_take())
    except NoSpaceError:
        gc.collect()  # a buffer that nobody uses may be waiting for the collector
        others = _still_to_take()
        try:
            require_memory(size + others)
        except NoSpaceError as error:
            raise NoSpaceError(
                f"{error}: {size:,} for this buffer, and {others:,} that the other buffers of this "
                "process will take as they fill. Pass a smaller max_length or capacity, or path="
            ) from None


def hold_room(schema: Schema, cursors: Array) -> None:
    """Counts a buffer for as long as its `cursors` live."""
    key = id(cursors)
    forget = _filling.pop  # the module's names may be gone when the last buffer goes
    _filling[key] = (schema, weakref.ref(cursors, lambda _: forget(key, None)))


def release_room(cursors: Array) -> None:
    _filling.pop(id(cursors), None)


def _size_of(schema: Schema) -> int:
    return sum(map(schema.nbytes, schema.entries.values()))


def _still_to_take() -> int:
    total = 0
    for schema, reference in _filling.copy().values():
        if (cursors := reference()) is not None:
            rows = schema.envs * schema.max_length
            written = int(np.minimum(cursors[NEXT], schema.max_length).sum())
            total += _size_of(schema) * (rows - written) // rows
    return total


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_filling.clear)  # a child does not fill what it inherits
