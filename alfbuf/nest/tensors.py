"""Helpers for nests whose leaves are tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from alfbuf.errors import ShapeError, StructureError
from alfbuf.nest.keywords import also_takes
from alfbuf.nest.structure import (
    Nest,
    describe_path,
    flatten,
    flatten_with_path,
    map_structure,
    map_structure_with_path,
)
from alfbuf.ragged import Ragged


def extract_any_leaf_from_nest(nest: Nest) -> Any:
    """The first leaf that is not None, or None if there is none."""
    return next((leaf for leaf in flatten(nest) if leaf is not None), None)


def get_nest_shape(nest: Nest) -> Any:
    """The shape of the leaf that `extract_any_leaf_from_nest` gives."""
    if (leaf := extract_any_leaf_from_nest(nest)) is None:
        raise StructureError("a nest without leaves has no shape")
    return leaf.shape


def get_nest_size(nest: Nest, dim: int) -> int:
    """The size of `get_nest_shape` on the axis `dim`."""
    shape = get_nest_shape(nest)
    if not -len(shape) <= dim < len(shape):
        raise ShapeError(f"a leaf of shape {tuple(shape)} has no axis {dim}")
    return int(shape[dim])


def get_outer_rank(tensors: Nest, specs: Nest) -> int:
    """How many axes the leaves have before those of their specs. They must agree on it."""
    ranks: list[int] = []

    def measure(path: str, spec: Any, tensor: Any) -> None:
        shape = tuple(tensor.shape)
        inner = tuple(spec.shape)
        ranks.append(max(len(shape) - len(inner), 0))
        if shape[ranks[0] :] != inner or ranks[-1] != ranks[0]:
            raise ShapeError(
                f"{describe_path(path)}: expected {ranks[0]} axes and then {inner}, got {shape}"
            )

    map_structure_with_path(measure, specs, tensors)
    return ranks[0] if ranks else 0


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


def batch_nested_tensor(nested_tensor: Nest) -> Nest:
    """Each leaf with a new first axis of 1."""
    return map_structure(lambda leaf: leaf[None], nested_tensor)


def unbatch_nested_tensor(nested_tensor: Nest) -> Nest:
    """Each leaf without its first axis, which must be of size 1."""
    if flatten(nested_tensor) and (size := get_nest_batch_size(nested_tensor)) != 1:
        raise ShapeError(f"expected a batch of 1, got one of {size}")
    return map_structure(lambda leaf: leaf[0], nested_tensor)


def zeros_like(nested: Nest) -> Nest:
    """Zeros with the shape, dtype and device of each tensor."""
    return map_structure(torch.zeros_like, nested)


def sum_nest(nested: Nest) -> Any:
    """The leaves added to each other, or 0 if there are none."""
    return sum(flatten(nested))


def stack_nests(nests: Sequence[Nest], dim: int = 0) -> Nest:
    """One nest whose leaves are those of `nests`, stacked along a new axis `dim`."""
    if not nests:
        raise StructureError("there are no nests to stack")
    return map_structure(lambda *leaves: torch.stack([*map(torch.as_tensor, leaves)], dim), *nests)


@also_takes(nests="nest")
def convert_device(nest: Nest, device: torch.device | str | None = None) -> Nest:
    """`nest` with its tensors on `device`, by default torch's. Other leaves stay as they are."""
    target = torch.get_default_device() if device is None else device
    return map_structure(
        lambda leaf: leaf.to(target) if isinstance(leaf, torch.Tensor | Ragged) else leaf, nest
    )
