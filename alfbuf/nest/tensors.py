"""Helpers for nests whose leaves are tensors."""

from collections.abc import Sequence

import torch

from alfbuf.errors import ShapeError, StructureError
from alfbuf.nest.structure import Nest, describe_path, flatten_with_path, map_structure


def get_nest_batch_size(nest: Nest) -> int:
    """The length of the first axis, which all leaves must share."""
    leaves = flatten_with_path(nest)
    if not leaves:
        raise StructureError("a nest without leaves has no batch size")
    size = None
    for path, leaf in leaves:
        shape = tuple(getattr(leaf, "shape", ()))
        if not shape or size not in (None, shape[0]):
            wanted = "a batch axis" if size is None else f"a batch of {size}"
            raise ShapeError(f"{describe_path(path)}: expected {wanted}, got shape {shape}")
        size = shape[0]
    return int(shape[0])


def stack_nests(nests: Sequence[Nest], dim: int = 0) -> Nest:
    """One nest whose leaves are those of `nests`, stacked along a new axis `dim`."""
    if not nests:
        raise StructureError("there are no nests to stack")
    return map_structure(lambda *leaves: torch.stack([*map(torch.as_tensor, leaves)], dim), *nests)


def convert_device(nest: Nest, device: torch.device | str | None = None) -> Nest:
    """`nest` with its tensors on `device`, by default torch's. Other leaves stay as they are."""
    target = torch.get_default_device() if device is None else device
    return map_structure(lambda leaf: leaf.to(target) if torch.is_tensor(leaf) else leaf, nest)
