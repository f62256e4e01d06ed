"""Opening a file or a folder in place, with no write to it."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from alfbuf.errors import StateError
from alfbuf.formats.description import reading
from alfbuf.formats.mapped_file import open_file
from alfbuf.formats.mapped_folder import open_folder
from alfbuf.formats.state_dict import check_constants
from alfbuf.store import metadata_slots
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.schema import METADATA_KEY, STATE, Schema

_TRIES = 3


@dataclasses.dataclass(frozen=True)
class ReadOnlyPath:
    """What `load` gives a buffer's constructor as its `path`, to have it read in place."""

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def open(self, schema: Schema, description: dict[str, Any], is_shared: bool) -> ReadOnlyStore:
        """`is_shared` is said of the store's own arrays, such as its priorities."""
        for _ in range(_TRIES - 1):
            with contextlib.suppress(StateError):  # a writer has changed rows meanwhile
                return self._open_once(schema, description, is_shared)
        return self._open_once(schema, description, is_shared)

    def _open_once(
        self, schema: Schema, description: dict[str, Any], is_shared: bool
    ) -> ReadOnlyStore:
        path = self.path.resolve()
        with reading(path):
            if path.is_dir():
                schema, rows, state = open_folder(path, schema, description)
            else:
                schema, rows, state = open_file(path, schema)
        store = ReadOnlyStore.holding(schema, rows, state, is_shared)
        rows.require_unchanged()  # or the copy of the index may be of other rows
        check_constants(schema, store.arrays, str(path))
        metadata_slots.decode(store.arrays[METADATA_KEY], str(path))
        if "priorities" in store.state:
            _settle_priorities(store, are_stored=STATE + "priorities" in state)
        with store.lock:
            store.restart_episodes()
        return store


def _settle_priorities(store: ReadOnlyStore, are_stored: bool) -> None:
    priorities = store.state["priorities"]
    largest = store.state["largest_priority"]
    if are_stored:  # a learner may have raised one after the largest was copied
        largest[...] = priorities.max(initial=float(largest))
    else:
        priorities[...] = largest
