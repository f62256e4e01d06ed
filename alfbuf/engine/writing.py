"""What Python does to a write's leaves: reading their flags, and setting stored rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array, to_device
from alfbuf.system.memory import Array


def flags_of(store: Store, leaves: Sequence[Any]) -> tuple[Array, Array]:
    """Where a write's steps terminated, and where they have either flag, ``[envs, time]``."""
    assert store.schema.endings
    terminated = store.schema.endings.terminated
    truncated = store.schema.endings.truncated
    flags = [as_array(leaves[leaf]) for leaf in (terminated, truncated) if leaf >= 0]
    return flags[0], flags[0] | flags[-1]


def scatter(rows: tuple[Array, Array], columns: Sequence[Any], inputs: Sequence[Any]) -> None:
    """``column[env_ids, slots] = input`` for distinct rows, on any device."""
    flat_rows = None
    for column, values in zip(columns, inputs, strict=True):
        if isinstance(column, np.ndarray):
            column[rows] = as_array(values)
            continue
        if flat_rows is None:
            flat_rows = to_device(rows[0] * column.shape[1] + rows[1], column.device)
        column.flatten(0, 1)[flat_rows] = to_device(values, column.device).view(column.dtype)
