"""Turning what was read from a store into what a caller gets."""

import numpy as np
import torch

from alfbuf.engine.byte_fields import present
from alfbuf.nest.structure import Nest
from alfbuf.store.record import Record
from alfbuf.store.selection import Selection
from alfbuf.store.store import Store
from alfbuf.store.tensors import move_all, to_device, upload, widest_float
from alfbuf.system.memory import Array


def deliver(
    store: Store,
    fields: Record | Selection,
    leaves: list[torch.Tensor],
    output_device: torch.device | None,
) -> Nest:
    """Puts the leaves that were read for some fields into those fields' nest, on a device.

    Text becomes lists of strings, and ragged fields become `Ragged`. With no `output_device`, the
    leaves stay where they are.
    """
    if store.schema.byte_leaves:
        specs_and_leaves = zip(fields.specs, leaves, strict=True)
        leaves = [present(spec, leaf, output_device) for spec, leaf in specs_and_leaves]
    if output_device is not None:
        leaves = move_all(leaves, output_device)
    return fields.pack(leaves)


def as_output(array: Array, device: torch.device) -> torch.Tensor:
    """Makes a tensor on `device` of an array. float64 narrows on a device that lacks it."""
    if array.dtype == np.float64:
        return upload(array, widest_float(device), device)
    return to_device(array, device)
