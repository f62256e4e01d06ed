"""Changing the structure of a nest: pruning it, cutting it to its top level, and transposing it."""

from alfbuf.errors import StructureError
from alfbuf.nest.structure import (
    Nest,
    children,
    describe_kind,
    flatten_up_to,
    is_nested,
    join_path,
    map_structure_up_to,
    pack_sequence_as,
    structure_of,
    with_children,
    wrong_keys,
    wrong_kind,
)


def nest_top_level(nested: Nest) -> Nest:
    """Returns the outermost container of `nested`, with None in place of each of its values.

    A leaf is returned as it is.
    """
    if not is_nested(nested):
        return nested
    return with_children(nested, dict.fromkeys(children(nested)))


def transpose(nested: Nest, shallow_nest: Nest = None, new_shallow_nest: Nest = None) -> Nest:
    """Swaps the outer and the inner structure of a nest: a list of dicts gives a dict of lists.

    Args:
        nested: the nest to transpose.
        shallow_nest: the outer structure. The default is the top level of `nested`.
        new_shallow_nest: the inner structure, which becomes the outer one. The default is the whole
            structure of the first inner part.

    Raises:
        StructureError: if `nested` does not have these structures, or if it is empty and
            `new_shallow_nest` is not given.
    """
    outer = nest_top_level(nested) if shallow_nest is None else shallow_nest
    parts = flatten_up_to(outer, nested)
    if new_shallow_nest is None and not parts:
        raise StructureError("an empty nest has no inner structure: pass new_shallow_nest")
    inner = parts[0] if new_shallow_nest is None else new_shallow_nest
    # `inner` is mapped over too, so that there is a call for each leaf even with no parts.
    return map_structure_up_to(inner, lambda _, *row: pack_sequence_as(outer, row), inner, *parts)


def prune_nest_like(nest: Nest, slim_nest: Nest, value_to_match: object = None) -> Nest:
    """Returns a copy of a nest that has only the fields of another.

    Args:
        nest: the nest to take the values from.
        slim_nest: has the fields to keep. Only dicts can lose fields, so any other container must
            have the same kind and length in both nests.
        value_to_match: wherever `slim_nest` has this value, the result has it too, in place of the
            part of `nest`.

    Raises:
        StructureError: if `slim_nest` has a field that `nest` lacks, or their containers differ.
    """

    def prune(node: Nest, slim: Nest, path: str) -> Nest:
        if _is_same(slim, value_to_match):
            return value_to_match
        if not (is_nested(node) or is_nested(slim)):
            return node
        if describe_kind(node) != describe_kind(slim):
            raise wrong_kind(path, slim, node)
        items = children(node)
        kept = children(slim)
        missing = [join_path(path, key) for key in kept if key not in items]
        if missing:
            raise wrong_keys(path, missing, [])
        for key, part in kept.items():
            kept[key] = prune(items[key], part, join_path(path, key))
        return with_children(node, kept)

    structure_of(slim_nest)  # This raises for a nest that contains itself.
    return prune(nest, slim_nest, "")


def _is_same(value: object, marker: object) -> bool:
    """Compares two leaves. A tensor or an array, whose ``==`` gives no bool, equals only itself."""
    return value is marker or (type(value) is type(marker) and (value == marker) is True)
