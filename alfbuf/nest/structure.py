"""Flattening, packing and comparing nests."""

from collections.abc import Callable, Iterable, Sized
from typing import Any, TypeAlias

import optree

from alfbuf.errors import StructureError
from alfbuf.limits import MAX_DEPTH, MAX_LEAVES
from alfbuf.nest.keywords import also_takes

# A leaf, or containers of any depth. Python's types cannot say more about it than that.
Nest: TypeAlias = Any


def is_nested(value: object) -> bool:
    """Returns whether `value` is a container: a dict, list, tuple or namedtuple."""
    return isinstance(value, dict) or type(value) in (list, tuple) or is_namedtuple(value)


def is_namedtuple(value: object) -> bool:
    """Returns whether `value` is an instance of a namedtuple class."""
    return optree.is_namedtuple_instance(value)


def children(container: Nest) -> dict[Any, Nest]:
    """Returns a new dict of what `container` holds, by key, field name or index."""
    if isinstance(container, dict):
        return dict(container)
    keys = getattr(container, "_fields", range(len(container)))
    return dict(zip(keys, container, strict=True))


def with_children(container: Nest, items: dict[Any, Nest]) -> Nest:
    """Returns a container of the same kind that holds `items`. Any dict gives a plain dict."""
    if isinstance(container, dict):
        return items
    if is_namedtuple(container):
        return container._make(items.values())
    return type(container)(items.values())


def join_path(*parts: object) -> str:
    """Joins paths, keys and indices into one dotted path. Empty strings are left out."""
    return ".".join(str(part) for part in parts if part != "")


def describe_path(path: str) -> str:
    """Returns the words by which an error message names the part at `path`."""
    return f"field {path!r}" if path else "the record"


def too_deep() -> StructureError:
    """Returns the error for a nest that is deeper than `MAX_DEPTH`."""
    return StructureError(f"the nest is more than {MAX_DEPTH} levels deep, or it contains itself")


class SizeCheck:
    """Stops one walk over a nest as soon as the nest turns out to exceed `alfbuf.limits`."""

    def __init__(self) -> None:
        self._leaves_left = MAX_LEAVES

    def enter(self, container: Sized, depth: int) -> None:
        """Counts a container's children. The outermost container has the depth 1."""
        self._leaves_left -= len(container)
        if self._leaves_left < 0:
            raise StructureError(f"the nest has more than {MAX_LEAVES:,} leaves and containers")
        if depth > MAX_DEPTH:
            raise too_deep()


def wrong_keys(path: str, missing: list[str], extra: list[str]) -> StructureError:
    """Returns the error for a container at `path` that lacks some paths, or has extra ones."""
    faults = []
    if missing:
        faults.append(f"lacks {missing}")
    if extra:
        faults.append(f"has extra {extra}")
    return StructureError(f"{describe_path(path)} {' and '.join(faults)}")


def wrong_kind(path: str, expected: Nest, actual: Nest) -> StructureError:
    """Returns the error for a part at `path` that is another kind of container than expected."""
    return StructureError(
        f"{describe_path(path)}: expected {describe_kind(expected)}, got {describe_kind(actual)}"
    )


def structure_of(nest: Nest) -> optree.PyTreeSpec:
    """Returns optree's description of `nest`, with which it can be flattened or packed many times.

    This also checks the nest's size. So call it before you walk a nest recursively yourself.

    Raises:
        StructureError: if `nest` exceeds `alfbuf.limits`, or contains itself.
    """
    size_check = SizeCheck()

    # optree would keep an OrderedDict's order and look inside a deque. So it is given a copy that
    # has only plain containers, with 0 for each leaf. The recursive functions in this file use
    # loops, because a comprehension would take a second Python frame for each level.
    def skeleton(container: Nest, depth: int) -> Nest:
        size_check.enter(container, depth)
        items = children(container)
        for key, item in items.items():
            items[key] = skeleton(item, depth + 1) if is_nested(item) else 0
        return with_children(container, items)

    tree: Nest = skeleton(nest, 1) if is_nested(nest) else 0
    return optree.tree_structure(tree)


def flatten(nest: Nest) -> list[Any]:
    """Returns a list of the leaves of `nest`, depth first, with each dict's keys sorted."""
    return flatten_up_to(nest, nest)


def flatten_with_path(nest: Nest) -> list[tuple[str, Any]]:
    """Returns ``(path, leaf)`` for each leaf of `nest`, in the order of `flatten`."""
    leaves = flatten(nest)  # This comes first, because it checks the nest's size.
    paths = flatten(_leaves_as_paths(nest, ""))
    return list(zip(paths, leaves, strict=True))


def flatten_up_to(shallow_nest: Nest, nest: Nest) -> list[Any]:
    """Returns a list of the parts of `nest` that lie where `shallow_nest` has its leaves.

    Those parts may be nests themselves. They come in the order of `flatten`.

    Raises:
        StructureError: if `nest` does not have the containers of `shallow_nest`.
    """
    structure = structure_of(shallow_nest)
    try:
        return structure.flatten_up_to(nest)
    except (ValueError, RecursionError):  # optree recurses to print the part that did not fit.
        pass
    # optree is stricter about classes than we are. If the nests do differ, this raises our error.
    return structure.flatten_up_to(_conform(shallow_nest, nest, ""))


@also_takes(flat_seq="flat")
def pack_sequence_as(nest: Nest, flat: Iterable[object]) -> Nest:
    """Returns a nest with the structure of `nest`, whose leaves are the items of `flat`.

    This is the inverse of `flatten`.

    Raises:
        StructureError: if `flat` does not have one item for each leaf of `nest`.
    """
    structure = structure_of(nest)
    leaves = list(flat)
    if len(leaves) != structure.num_leaves:
        raise StructureError(f"expected {structure.num_leaves} leaves, got {len(leaves)}")
    return structure.unflatten(leaves)


@also_takes(nest1="nest", nest2="other")
def assert_same_structure(nest: Nest, other: Nest) -> None:
    """Checks that `nest` and `other` have the same containers and keys.

    Raises:
        StructureError: if they differ. The message names the path at which they do.
    """
    _flatten_alike(nest, other)


def assert_same_structure_up_to(shallow_nest: Nest, deep_nest: Nest) -> None:
    """Checks that `deep_nest` has the containers of `shallow_nest`.

    Where `shallow_nest` has a leaf, `deep_nest` may have anything.

    Raises:
        StructureError: if it does not have them.
    """
    flatten_up_to(shallow_nest, deep_nest)


def map_structure(fn: Callable[..., object], *nests: Nest) -> Nest:
    """Calls `fn` on the leaves of some nests, and returns a nest of the results.

    Args:
        fn: is called as ``fn(*leaves)`` at each path, with one leaf from each nest.
        *nests: one or more nests of the same structure, which is also that of the result.

    Raises:
        StructureError: if the nests differ in structure.
    """
    return map_structure_with_path(lambda _, *leaves: fn(*leaves), *nests)


def fast_map_structure(func: Callable[..., object], *structure: Nest) -> Nest:
    """Returns ``map_structure(func, *structure)``.

    ALF's function of this name calls `func` without checking that the nests have the same
    structure. This one does check.
    """
    return map_structure(func, *structure)


def map_structure_with_path(fn: Callable[..., object], *nests: Nest) -> Nest:
    """Works like `map_structure`, but calls `fn` as ``fn(path, *leaves)``."""
    first, *others = nests
    leaves_of_others = [_flatten_alike(first, other) for other in others]
    results = []
    for (path, leaf), *other_leaves in zip(
        flatten_with_path(first), *leaves_of_others, strict=True
    ):
        results.append(fn(path, leaf, *other_leaves))
    return pack_sequence_as(first, results)


def map_structure_up_to(shallow_nest: Nest, fn: Callable[..., object], *nests: Nest) -> Nest:
    """Works like `map_structure`, but goes only as deep as `shallow_nest` does.

    Args:
        shallow_nest: gives the structure of the result. Its leaves are not used.
        fn: is called as ``fn(*parts)`` at the path of each leaf of `shallow_nest`, with the part
            that each nest has there.
        *nests: the nests to take the parts from.

    Raises:
        StructureError: if a nest does not have the containers of `shallow_nest`.
    """
    flattened = [flatten_up_to(shallow_nest, nest) for nest in nests]
    results = [fn(*parts) for parts in zip(*flattened, strict=True)]
    return pack_sequence_as(shallow_nest, results)


def _leaves_as_paths(node: Nest, path: str) -> Nest:
    """Returns a copy of `node`, whose own path is `path`, with each leaf replaced by its path."""
    if not is_nested(node):
        return path
    items = children(node)
    for key, item in items.items():
        items[key] = _leaves_as_paths(item, join_path(path, key))
    return with_children(node, items)


def _flatten_alike(nest: Nest, other: Nest) -> list[Any]:
    """Returns the leaves of `other`, and raises unless it has exactly the structure of `nest`."""
    leaves = flatten_up_to(nest, other)
    for index, leaf in enumerate(leaves):
        if is_nested(leaf):
            path, _ = flatten_with_path(nest)[index]
            raise StructureError(
                f"{describe_path(path)}: expected a leaf, got {describe_kind(leaf)}"
            )
    return leaves


def _conform(model: Nest, node: Nest, path: str) -> Nest:
    """Returns a copy of `node` in the container classes of `model`, or raises where they differ.

    Two namedtuples match if they have the same fields, whatever their classes.
    """
    if not is_nested(model):
        return node
    if describe_kind(model) != describe_kind(node):
        raise wrong_kind(path, model, node)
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
    """Returns words such as "a list of 3". Two containers can match only if these are equal."""
    if isinstance(node, dict):
        return "a dict"
    if is_namedtuple(node):
        return f"a namedtuple with fields {node._fields}"
    if is_nested(node):
        return f"a {type(node).__name__} of {len(node)}"
    return f"a leaf of type {type(node).__name__}"
