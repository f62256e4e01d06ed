"""What a store in a folder has that a store in memory lacks: a few more arrays, and open files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from alfbuf.formats.blocks import MainBlock
from alfbuf.specs import TensorSpec
from alfbuf.store.schema import CHANGES_KEY, IS_CLEAN_KEY, Entry, Schema, integers
from alfbuf.store.store import Store
from alfbuf.system.memory import Array, SharedMemory

FLUSHED_KEY = "folder|flushed"  # Each env's next position at the last flush.
APPLIED_KEY = "folder|applied"  # How many bytes of the edit log have been applied to the arrays.
LIMITER_KEY = "folder|limiter"  # The `LimiterSettings` under which the drawn anchors were counted.


class LimiterSettings(NamedTuple):
    """The arguments of a buffer's limiter. They are all 0 if it has none."""

    ratio: float
    min_size: float
    tolerance: float


def extra_entries(schema: Schema) -> dict[str, Entry]:
    """Describes the arrays that a folder has beside those of `Schema.block_entries`."""
    return {
        FLUSHED_KEY: Entry(integers(schema.envs)),
        APPLIED_KEY: Entry(integers()),
        LIMITER_KEY: Entry(TensorSpec((len(LimiterSettings._fields),), "float64")),
        IS_CLEAN_KEY: Entry(integers()),
        CHANGES_KEY: Entry(integers()),
    }


def extra_array(store: Store, key: str) -> Array:
    """Returns a view of one of the arrays that `extra_entries` describes."""
    return store.allocation.array(store.schema, key, extra_entries(store.schema)[key])


def limiter_settings(description: Mapping[str, Any]) -> LimiterSettings:
    """Returns the arguments of the described buffer's limiter."""
    limiter = description.get("limiter") or {}
    arguments = limiter.get("with", {})
    return LimiterSettings(
        ratio=arguments.get("ratio", 0),
        min_size=arguments.get("min_size", 0),
        tolerance=arguments.get("tolerance", 0),
    )


def is_on_disk(store: Store) -> bool:
    """Returns whether the store lives in a folder."""
    return store.checksums is not None


def main_block(store: Store) -> MainBlock:
    """Returns block 0 of a store that lives in a folder."""
    block = store.allocation.blocks[0]
    assert isinstance(block, MainBlock)
    return block


def block_descriptors(store: Store) -> list[int]:
    """Returns the file descriptors of the blocks of a store that lives in a folder."""
    blocks = store.allocation.blocks.values()
    return [block.descriptor for block in blocks if isinstance(block, SharedMemory)]


def has_open(store: Store, file: Path) -> bool:
    """Returns whether `file` is one of the files that the store has open, under whatever name."""
    if not (is_on_disk(store) and file.exists()):
        return False
    runtime = store.allocation.runtime
    assert isinstance(runtime, SharedMemory)
    descriptors = [main_block(store).log, runtime.descriptor, *block_descriptors(store)]
    return any(os.path.samestat(file.stat(), os.fstat(descriptor)) for descriptor in descriptors)
