"""Two helpers for Python code that writes rows: reading their flags, and overwriting slots."""

from collections.abc import Sequence

import numpy as np
import torch

from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array, to_device
from alfbuf.system.memory import Array


def flags_of(store: Store, leaves: Sequence[torch.Tensor | Array]) -> tuple[Array, Array]:
    """Returns where the steps of a converted write terminated, and where they have either flag.

    Both results are bool ``[envs, time]``. The store must have episodes.
    """
    endings = store.schema.endings
    assert endings
    terminated = as_array(leaves[endings.terminated])
    if endings.truncated < 0:
        return terminated, terminated.copy()
    return terminated, terminated | as_array(leaves[endings.truncated])


def scatter(
    rows: tuple[Array, Array],
    columns: Sequence[torch.Tensor | Array],
    inputs: Sequence[torch.Tensor | Array],
) -> None:
    """Does ``column[env_ids, slots] = input`` for each column, on the host or on a device.

    `rows` holds the env ids and the slots, and must not name a row twice.
    """
    env_ids, slots = rows
    flat_rows = None
    for column, values in zip(columns, inputs, strict=True):
        if isinstance(column, np.ndarray):
            column[env_ids, slots] = as_array(values)
            continue
        if flat_rows is None:
            flat_rows = to_device(env_ids * column.shape[1] + slots, column.device)
        column.flatten(0, 1)[flat_rows] = to_device(values, column.device).view(column.dtype)
