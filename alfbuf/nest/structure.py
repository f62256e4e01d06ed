"""Flattening, packing and comparing nests."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import optree

from alfbuf.errors import StructureError
from alfbuf.limits import MAX_DEPTH, MAX_LEAVES
from alfbuf.nest.keywords import also_takes

Nest: TypeAlias = Any


def is_nested(value: Any) -> bool:
    """Whether `value` is a dict, list, tuple or namedtuple."""
    return isinstance(value, dict) or type(value) in (list, tuple) or is_namedtuple(value)


def is_namedtuple(value: Any) -> bool:
    """Whether `value` is an instance of a namedtuple class."""
    return optree.is_namedtuple_instance(value)


def children(container: Nest) -> dict[Any, Nest]:
    """What a container holds, by key, field name or index."""
    if isinstance(container, dict):
        return dict(container)
    return dict(zip(getattr(container, "_fields", range(len(container))), container, strict=True))


def with_children(container: Nest, items: dict[Any, Nest]) -> Nest:
    """A container of the same kind that holds `items`. Any kind of dict gives a plain one."""
    if isinstance(container, dict):
        return items
    if is_namedtuple(container):
        return container._make(items.values())
    return type(container)(items.values())


def join_path(*parts: Any) -> str:
    return ".".join(str(part) for part in parts if part != "")


def describe_path(path: str) -> str:
    return f"field {path!r}" if path else "the record"


def too_deep() -> StructureError:
    return StructureError(f"the nest is more than {MAX_DEPTH} levels deep, or it contains itself")


def too_large() -> StructureError:
    return StructureError(f"the nest has more than {MAX_LEAVES:,} leaves and containers")


def wrong_keys(path: str, missing: list[str], extra: list[str]) -> StructureError:
    faults = [
        f"{what} {paths}" for what, paths in [("lacks", missing), ("has extra", extra)] if paths
    ]
    return StructureError(f"{describe_path(path)} {' and '.join(faults)}")


def structure_of(nest: Nest) -> optree.PyTreeSpec:
    """optree's description of `nest`, for those who flatten or pack it many times.

    Raises:
        StructureError: if `nest` is beyond `alfbuf.limits`. Call this before any other walk.
    """
    room = MAX_LEAVES

    # optree keeps an OrderedDict's order and opens deques, so it is shown only our containers.
    # The walks in this file use loops, since a comprehension would take a second frame a level.
    def outline(container: Nest, depth: int) -> Nest:
        nonlocal room
        room -= len(container)
        if room < 0:
            raise too_large()
        if depth > MAX_DEPTH:
            raise too_deep()
        items = children(container)
        for key, item in items.items():
            items[key] = outline(item, depth + 1) if is_nested(item) else 0
        return with_children(container, items)

    tree: Any = outline(nest, 1) if is_nested(nest) else 0
    return optree.tree_structure(tree)


def flatten(nest: Nest) -> list[Any]:
    """The leaves of `nest`, depth first, with dict keys sorted."""
    return flatten_up_to(nest, nest)


def flatten_with_path(nest: Nest) -> list[tuple[str, Any]]:
    """``(path, leaf)`` for each leaf, in the order of `flatten`."""
    leaves = flatten(nest)
    return list(zip(flatten(_paths(nest, "")), leaves, strict=True))


def flatten_up_to(shallow_nest: Nest, nest: Nest) -> list[Any]:
    """The parts of `nest` that stand where `shallow_nest` has its leaves."""
    structure = structure_of(shallow_nest)
    try:
        return structure.flatten_up_to(nest)
    except (ValueError, RecursionError):  # optree's message prints the part, however deep
        pass
    return structure.flatten_up_to(_conform(shallow_nest, nest, ""))


@also_takes(flat_seq="flat")
def pack_sequence_as(nest: Nest, flat: Iterable[Any]) -> Nest:
    """A nest shaped like `nest` whose leaves are `flat`: the inverse of `flatten`."""
    structure = structure_of(nest)
    leaves = list(flat)
    if len(leaves) != structure.num_leaves:
        raise StructureError(f"expected {structure.num_leaves} leaves, got {len(leaves)}")
    return structure.unflatten(leaves)


@also_takes(nest1="nest", nest2="other")
def assert_same_structure(nest: Nest, other: Nest) -> None:
    """Raises a `StructureError` that names the path where the two differ."""
    _flatten_alike(nest, other)


def assert_same_structure_up_to(shallow_nest: Nest, deep_nest: Nest) -> None:
    """Raises a `StructureError` unless `deep_nest` has the containers of `shallow_nest`."""
    flatten_up_to(shallow_nest, deep_nest)


def map_structure(fn: Callable[..., Any], *nests: Nest) -> Nest:
    """``fn(*leaves)`` at each leaf of nests that share one structure."""
    return map_structure_with_path(lambda _, *leaves: fn(*leaves), *nests)


def fast_map_structure(func: Callable[..., Any], *structure: Nest) -> Nest:
    """`map_structure`, under the name that ALF gives to its unchecked form. This one checks."""
    return map_structure(func, *structure)


def map_structure_with_path(fn: Callable[..., Any], *nests: Nest) -> Nest:
    """``fn(path, *leaves)`` at each leaf of nests that share one structure."""
    first, *others = nests
    columns = [_flatten_alike(first, other) for other in others]
    rows = zip(flatten_with_path(first), *columns, strict=True)
    return pack_sequence_as(first, [fn(*named, *leaves) for named, *leaves in rows])


def map_structure_up_to(shallow_nest: Nest, fn: Callable[..., Any], *nests: Nest) -> Nest:
    """``fn(*parts)`` on the parts of `nests` that stand at each leaf of `shallow_nest`."""
    columns = [flatten_up_to(shallow_nest, nest) for nest in nests]
    return pack_sequence_as(shallow_nest, [fn(*parts) for parts in zip(*columns, strict=True)])


def _paths(node: Nest, path: str) -> Nest:
    if not is_nested(node):
        return path
    items = children(node)
    for key, item in items.items():
        items[key] = _paths(item, join_path(path, key))
    return with_children(node, items)


def _flatten_alike(nest: Nest, other: Nest) -> list[Any]:
    leaves = flatten_up_to(nest, other)
    for index, leaf in enumerate(leaves):
        if is_nested(leaf):
            path = flatten_with_path(nest)[index][0]
            raise StructureError(
                f"{describe_path(path)}: expected a leaf, got {describe_kind(leaf)}"
            )
    return leaves


def _conform(model: Nest, node: Nest, path: str) -> Nest:
    """`node` in the containers of `model`. Namedtuples match by their fields, not their class."""
    if not is_nested(model):
        return node
    if describe_kind(model) != describe_kind(node):
        raise StructureError(
            f"{describe_path(path)}: expected {describe_kind(model)}, got {describe_kind(node)}"
        )
    wanted = children(model)
    given = children(node)
    if wanted.keys() != given.keys():
        missing = [join_path(path, key) for key in wanted if key not in given]
        extra = [join_path(path, key) for key in given if key not in wanted]
        raise wrong_keys(path, missing, extra)
    for key, item in wanted.items():
        wanted[key] = _conform(item, given[key], join_path(path, key))
    return with_children(model, wanted)


def describe_kind(node: Nest) -> str:
    if isinstance(node, dict):
        return "a dict"
    if is_namedtuple(node):
        return f"a namedtuple with fields {node._fields}"
    if is_nested(node):
        return f"a {type(node).__name__} of {len(node)}"
    return f"a leaf of type {type(node).__name__}"
