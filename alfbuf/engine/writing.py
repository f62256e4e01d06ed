"""What Python does to a write's leaves: reading their flags, and setting stored rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array, to_device
from alfbuf.system.memory import Array


def flags_of(store: Store, leaves: Sequence[Any]) -> tuple[Array, Array]:
    """Where a write's steps terminated, and where they have either flag, ``[envs, time]``."""
    assert store.schema.endings
    terminated, truncated = store.schema.endings.terminated, store.schema.endings.truncated
    flags = [_on_host(leaves[leaf]) for leaf in (terminated, truncated) if leaf >= 0]
    return flags[0], flags[0] | flags[-1]


def scatter(
    rows: tuple[Array, Array], columns: Sequence[Any], inputs: Sequence[Any], chosen: Array | None
) -> None:
    """``column[env_ids, slots] = input[chosen]`` for distinct rows, on any device."""
    on_device: list[torch.Tensor] = []
    for column, values in zip(columns, inputs, strict=True):
        if isinstance(column, np.ndarray):
            column[rows] = _on_host(values) if chosen is None else _on_host(values)[chosen]
            continue
        if not on_device:
            wanted = [rows[0] * column.shape[1] + rows[1], *([] if chosen is None else [chosen])]
            on_device = [to_device(each, column.device) for each in wanted]
        values = to_device(values, column.device).view(column.dtype)
        column.flatten(0, 1)[on_device[0]] = values if chosen is None else values[on_device[1]]


def _on_host(leaf: Any) -> Array:
    return as_array(leaf) if isinstance(leaf, torch.Tensor) else leaf
