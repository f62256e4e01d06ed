"""Helpers for nests whose leaves are tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from alfbuf.errors import ShapeError, StructureError
from alfbuf.nest.keywords import also_takes
from alfbuf.nest.structure import (
    Nest,
    assert_same_structure,
    describe_path,
    flatten,
    flatten_up_to,
    flatten_with_path,
    map_structure,
)
from alfbuf.ragged import Ragged


def extract_any_leaf_from_nest(nest: Nest) -> Any:
    """Returns the first leaf of `nest` that is not None, or None if there is no such leaf."""
    return next((leaf for leaf in flatten(nest) if leaf is not None), None)


def get_nest_shape(nest: Nest) -> tuple[int, ...]:
    """Returns the `shape` of the first leaf of `nest` that is not None.

    Raises:
        StructureError: if there is no such leaf.
    """
    leaf = extract_any_leaf_from_nest(nest)
    if leaf is None:
        raise StructureError("a nest without leaves has no shape")
    shape: tuple[int, ...] = leaf.shape
    return shape


def get_nest_size(nest: Nest, dim: int) -> int:
    """Returns the size on the axis `dim` of the first leaf of `nest` that is not None.

    Raises:
        StructureError: if there is no such leaf.
        ShapeError: if that leaf has no such axis.
    """
    shape = get_nest_shape(nest)
    if not -len(shape) <= dim < len(shape):
        raise ShapeError(f"a leaf of shape {tuple(shape)} has no axis {dim}")
    return int(shape[dim])


def get_outer_rank(tensors: Nest, specs: Nest) -> int:
    """Returns how many axes each leaf of `tensors` has in front of the shape that `specs` gives it.

    A nest without leaves gives 0.

    Raises:
        StructureError: if the two nests differ in structure.
        ShapeError: if a leaf's shape does not end in its spec's, or the leaves disagree.
    """
    assert_same_structure(specs, tensors)
    outer_rank = None
    pairs = zip(flatten_with_path(specs), flatten_up_to(specs, tensors), strict=True)
    for (path, spec), tensor in pairs:
        shape = tuple(tensor.shape)
        inner_shape = tuple(spec.shape)
        own_rank = max(len(shape) - len(inner_shape), 0)
        if outer_rank is None:
            outer_rank = own_rank
        if own_rank != outer_rank or shape[outer_rank:] != inner_shape:
            raise ShapeError(
                f"{describe_path(path)}: expected {outer_rank} axes and then {inner_shape}, "
                f"got {shape}"
            )
    return outer_rank or 0


def get_nest_batch_size(nest: Nest) -> int:
    """Returns the size of the first axis, which all leaves of `nest` must share.

    Raises:
        StructureError: if there are no leaves.
        ShapeError: if a leaf has no axes, or the leaves disagree.
    """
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
    """Returns `nested_tensor` with a new first axis of size 1 on each leaf."""
    return map_structure(lambda leaf: leaf[None], nested_tensor)


def unbatch_nested_tensor(nested_tensor: Nest) -> Nest:
    """Returns `nested_tensor` without the first axis of each leaf.

    Raises:
        ShapeError: unless that axis has the size 1.
    """
    if flatten(nested_tensor):
        size = get_nest_batch_size(nested_tensor)
        if size != 1:
            raise ShapeError(f"expected a batch of 1, got one of {size}")
    return map_structure(lambda leaf: leaf[0], nested_tensor)


def zeros_like(nested: Nest) -> Nest:
    """Returns a nest of zeros with the shape, dtype and device of each tensor in `nested`."""
    return map_structure(torch.zeros_like, nested)


def sum_nest(nested: Nest) -> Any:
    """Returns the element-wise sum of the leaves of `nested`, or 0 if it has none."""
    return sum(flatten(nested))


def stack_nests(nests: Sequence[Nest], dim: int = 0) -> Nest:
    """Returns one nest whose leaves are those of `nests`, stacked along a new axis `dim`.

    Leaves that are arrays or numbers become tensors.

    Raises:
        StructureError: if there are no nests, or they differ in structure.
    """
    if not nests:
        raise StructureError("there are no nests to stack")

    def stack(*leaves: object) -> torch.Tensor:
        return torch.stack([torch.as_tensor(leaf) for leaf in leaves], dim)

    return map_structure(stack, *nests)


@also_takes(nests="nest")
def convert_device(nest: Nest, device: torch.device | str | None = None) -> Nest:
    """Returns `nest` with each tensor and each `Ragged` on `device`.

    The default is torch's default device. Other leaves stay as they are.
    """
    target = torch.get_default_device() if device is None else device
    return map_structure(
        lambda leaf: leaf.to(target) if isinstance(leaf, torch.Tensor | Ragged) else leaf, nest
    )
