"""Nests with another structure than the one given: pruned, cut to the top level, or transposed."""

from typing import Any

from alfbuf.errors import StructureError
from alfbuf.nest.structure import (
    Nest,
    children,
    describe_kind,
    describe_path,
    flatten_up_to,
    is_nested,
    join_path,
    map_structure_up_to,
    pack_sequence_as,
    structure_of,
    with_children,
    wrong_keys,
)


def nest_top_level(nested: Nest) -> Nest:
    """The outermost container, with None for each of its values. A leaf gives itself."""
    return with_children(nested, dict.fromkeys(children(nested))) if is_nested(nested) else nested


def transpose(nested: Nest, shallow_nest: Nest = None, new_shallow_nest: Nest = None) -> Nest:
    """Swaps the outer and the inner structure: a list of dicts gives a dict of lists.

    Args:
        shallow_nest: the outer structure; by default the top level.
        new_shallow_nest: the inner structure, which becomes the outer; by default all of it.
    """
    outer = nest_top_level(nested) if shallow_nest is None else shallow_nest
    parts = flatten_up_to(outer, nested)
    if new_shallow_nest is None and not parts:
        raise StructureError("an empty nest has no inner structure: pass new_shallow_nest")
    inner = parts[0] if new_shallow_nest is None else new_shallow_nest
    # `inner` is mapped over too, so that there is a call for each leaf even with no parts.
    return map_structure_up_to(inner, lambda _, *row: pack_sequence_as(outer, row), inner, *parts)


def prune_nest_like(nest: Nest, slim_nest: Nest, value_to_match: Any = None) -> Nest:
    """`nest` with only the fields of `slim_nest`. Where that has `value_to_match`, so has this.

    Only dicts lose fields. Other containers must be of the same kind and length in both.
    """

    def prune(node: Nest, slim: Nest, path: str) -> Nest:
        if _is_same(slim, value_to_match):
            return value_to_match
        if not (is_nested(node) or is_nested(slim)):
            return node
        if describe_kind(node) != describe_kind(slim):
            raise StructureError(
                f"{describe_path(path)}: expected {describe_kind(slim)}, got {describe_kind(node)}"
            )
        items = children(node)
        kept = children(slim)
        if missing := [join_path(path, key) for key in kept if key not in items]:
            raise wrong_keys(path, missing, [])
        for key, part in kept.items():
            kept[key] = prune(items[key], part, join_path(path, key))
        return with_children(node, kept)

    structure_of(slim_nest)  # which refuses a nest that contains itself
    return prune(nest, slim_nest, "")


def _is_same(value: Any, marker: Any) -> bool:
    """A tensor or an array, whose ``==`` gives no single answer, is the same only as itself."""
    return value is marker or (type(value) is type(marker) and (value == marker) is True)
