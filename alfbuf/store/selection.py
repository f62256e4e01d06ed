"""Choosing some of a record's fields, as the argument ``fields=`` does."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import optree

from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest, children, is_nested, with_children
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record

Fields: TypeAlias = Iterable[str] | None


class Selection(NamedTuple):
    """The chosen leaves of a record.

    Attributes:
        leaves: the index of each chosen leaf in the whole record.
        paths: the path of each chosen leaf.
        specs: the spec of each chosen leaf.
        pack: a function that makes a nest from the values of those leaves.
    """

    leaves: list[int]
    paths: list[str]
    specs: list[TensorSpec]
    pack: Callable[[Iterable[Any]], Nest]


def as_fields(fields: object) -> tuple[str, ...] | None:
    """Checks a caller's `fields`, and returns them as a tuple of paths. None stands for all."""
    if fields is None:
        return None
    if isinstance(fields, str):
        return (fields,)
    paths = tuple(fields) if isinstance(fields, Iterable) else ()
    if not (paths and all(isinstance(path, str) for path in paths)):
        raise InvalidValueError(f"fields: expected a list of at least one path, got {fields!r:.80}")
    return paths


def select(record: Record, fields: Fields = None) -> Selection:
    """Chooses the leaves of `record` that lie in `fields`, or all of them for None.

    In the nests that the selection packs, dicts lack the keys that were not chosen. Tuples and
    lists have None in those places.
    """
    all_leaves = list(range(len(record.paths)))
    paths = as_fields(fields)
    if paths is None:
        return Selection(all_leaves, record.paths, record.specs, record.pack)
    wanted = {record.indices[leaf] for path in paths for leaf in record.part(path).paths}
    if not wanted:
        raise InvalidValueError(f"fields: {list(paths)} hold no values")

    def prune(node: Nest) -> Nest:
        """Returns a nest of leaf indices with only the wanted ones, or None if it has none."""
        if not is_nested(node):
            return node if node in wanted else None
        items = {key: prune(item) for key, item in children(node).items()}
        kept = {key: item for key, item in items.items() if item is not None}
        if not kept:
            return None
        return with_children(node, kept if isinstance(node, dict) else items)

    leaves, structure = optree.tree_flatten(prune(record.pack(all_leaves)))
    return Selection(
        leaves=leaves,
        paths=[record.paths[leaf] for leaf in leaves],
        specs=[record.specs[leaf] for leaf in leaves],
        pack=structure.unflatten,
    )
