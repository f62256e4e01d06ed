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


def with_final_rows(
    store: Store, leaves: Any, final: Any, priorities: Any, lengths: Array, is_whole_episode: bool
) -> tuple[list[Any], Any, Array]:
    """A write's leaves, priorities and lengths, with final rows that are zero but for `final`."""
    if final is None:
        return leaves, priorities, lengths
    assert store.schema.endings
    lengths = lengths + (flags_of(store, leaves)[1][:, -1] | is_whole_episode)
    if priorities is not None:
        priorities = np.column_stack([priorities, priorities[:, -1]])
    longer = [
        np.concatenate([leaf, np.zeros_like(leaf[:, :1])], 1) for leaf in map(_on_host, leaves)
    ]
    observation = store.record.part(store.schema.endings.observation)
    for path, values in zip(observation.paths, final, strict=True):
        longer[store.record.indices[path]][:, -1] = _on_host(values)
    return longer, priorities, lengths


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
