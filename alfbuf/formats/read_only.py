"""Opens a file or a folder for ``load(read_only=True)``, which leaves the rows where they lie."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from alfbuf.errors import StateError
from alfbuf.formats.description import reading
from alfbuf.formats.mapped_file import open_file
from alfbuf.formats.mapped_folder import open_folder
from alfbuf.formats.recovery import update_largest_priority
from alfbuf.formats.state_dict import PRIORITIES_KEY, check_constants
from alfbuf.store import metadata_slots
from alfbuf.store.read_only import ReadOnlyStore
from alfbuf.store.schema import METADATA_KEY, Schema

_OPEN_TRIES = 3


@dataclasses.dataclass(frozen=True)
class ReadOnlyPath:
    """The `path` that `load` passes to a buffer's constructor to have the rows read in place."""

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def open(
        self, schema: Schema, description: Mapping[str, object], is_shared: bool
    ) -> ReadOnlyStore:
        """Returns a store over the stored rows. It tries again if a writer changes them meanwhile.

        Args:
            is_shared: whether the store's own arrays, such as its priorities, are in shared memory.
        """
        for _ in range(_OPEN_TRIES - 1):
            with contextlib.suppress(StateError):
                return self._open_once(schema, description, is_shared)
        return self._open_once(schema, description, is_shared)

    def _open_once(
        self, schema: Schema, description: Mapping[str, object], is_shared: bool
    ) -> ReadOnlyStore:
        path = self.path.resolve()
        with reading(path):
            if path.is_dir():
                opened = open_folder(path, schema, description)
            else:
                opened = open_file(path, schema)
        store = ReadOnlyStore.from_state(opened.schema, opened.rows, opened.state, is_shared)
        opened.rows.require_unchanged()  # Otherwise the copied episode index may be of other rows.
        check_constants(opened.schema, store.arrays, str(path))
        metadata_slots.decode(store.arrays[METADATA_KEY], str(path))  # It raises for damage.
        if "priorities" in store.state:
            if PRIORITIES_KEY in opened.state:
                # A learner may have raised a priority after the largest one was copied.
                update_largest_priority(store)
            else:
                store.state["priorities"][...] = store.state["largest_priority"]
        with store.lock:
            store.restart_episodes()
        return store
