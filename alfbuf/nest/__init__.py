"""Functions on nests, which are dicts, lists, tuples and namedtuples inside one another.

Any other value is a leaf, including ``None``. An empty container has no leaves. The order of a
dict's keys never matters. A *path* names a part of a nest by its keys and indices, as in
``observation.joints.0``. The path of the whole nest is the empty string.
"""

from alfbuf.nest.fields import find_field, get_field, set_field, transform_nest, transform_nests
from alfbuf.nest.reshaping import nest_top_level, prune_nest_like, transpose
from alfbuf.nest.structure import (
    assert_same_structure,
    assert_same_structure_up_to,
    fast_map_structure,
    flatten,
    flatten_up_to,
    flatten_with_path,
    is_namedtuple,
    is_nested,
    map_structure,
    map_structure_up_to,
    map_structure_with_path,
    pack_sequence_as,
)
from alfbuf.nest.tensors import (
    batch_nested_tensor,
    convert_device,
    extract_any_leaf_from_nest,
    get_nest_batch_size,
    get_nest_shape,
    get_nest_size,
    get_outer_rank,
    stack_nests,
    sum_nest,
    unbatch_nested_tensor,
    zeros_like,
)

__all__ = [
    "assert_same_structure",
    "assert_same_structure_up_to",
    "batch_nested_tensor",
    "convert_device",
    "extract_any_leaf_from_nest",
    "fast_map_structure",
    "find_field",
    "flatten",
    "flatten_up_to",
    "flatten_with_path",
    "get_field",
    "get_nest_batch_size",
    "get_nest_shape",
    "get_nest_size",
    "get_outer_rank",
    "is_namedtuple",
    "is_nested",
    "map_structure",
    "map_structure_up_to",
    "map_structure_with_path",
    "nest_top_level",
    "pack_sequence_as",
    "prune_nest_like",
    "set_field",
    "stack_nests",
    "sum_nest",
    "transform_nest",
    "transform_nests",
    "transpose",
    "unbatch_nested_tensor",
    "zeros_like",
]
