"""Nests: dicts, lists, tuples and namedtuples, with anything else as a leaf.

Dict key order never matters. ``None`` is a leaf and an empty container has none. A path reads
``observation.joints.0``; the path of the nest itself is the empty string.
"""

from alfbuf.nest.fields import get_field, set_field, transform_nest
from alfbuf.nest.structure import (
    assert_same_structure,
    flatten,
    flatten_up_to,
    flatten_with_path,
    is_nested,
    map_structure,
    map_structure_up_to,
    map_structure_with_path,
    pack_sequence_as,
)
from alfbuf.nest.tensors import convert_device, get_nest_batch_size, stack_nests

__all__ = [
    "assert_same_structure",
    "convert_device",
    "flatten",
    "flatten_up_to",
    "flatten_with_path",
    "get_field",
    "get_nest_batch_size",
    "is_nested",
    "map_structure",
    "map_structure_up_to",
    "map_structure_with_path",
    "pack_sequence_as",
    "set_field",
    "stack_nests",
    "transform_nest",
]
