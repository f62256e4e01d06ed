"""Some of a record's fields, as ``fields=`` names them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import optree

from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest, children, is_nested, with_children
from alfbuf.specs import TensorSpec
from alfbuf.store.record import Record

Fields: TypeAlias = Iterable[str] | None


class Selection(NamedTuple):
    """As a `Record`, with `leaves`: the index of each chosen leaf in the whole record."""

    leaves: list[int]
    paths: list[str]
    specs: list[TensorSpec]
    pack: Callable[[Iterable[Any]], Nest]


def as_fields(fields: Any) -> tuple[str, ...] | None:
    """A caller's `fields` in a form that can be a key. None stands for all."""
    if fields is None or isinstance(fields, str):
        return fields if fields is None else (fields,)
    paths = tuple(fields) if isinstance(fields, Iterable) else ()
    if not (paths and all(isinstance(path, str) for path in paths)):
        raise InvalidValueError(f"fields: expected a list of at least one path, got {fields!r:.80}")
    return paths


def select(record: Record, fields: Any = None) -> Selection:
    """Dicts lose the other keys. Tuples and lists have None in the others' places."""
    if (paths := as_fields(fields)) is None:
        return Selection([*range(len(record.paths))], record.paths, record.specs, record.pack)
    wanted = {record.indices[leaf] for path in paths for leaf in record.part(path).paths}
    if not wanted:
        raise InvalidValueError(f"fields: {[*paths]} hold no values")

    def prune(node: Nest) -> Nest:
        if not is_nested(node):
            return node if node in wanted else None
        items = {key: prune(item) for key, item in children(node).items()}
        kept = {key: item for key, item in items.items() if item is not None}
        return with_children(node, kept if isinstance(node, dict) else items) if kept else None

    leaves, structure = optree.tree_flatten(prune(record.pack(range(len(record.paths)))))
    chosen = [record.paths[leaf] for leaf in leaves], [record.specs[leaf] for leaf in leaves]
    return Selection(leaves, *chosen, structure.unflatten)
