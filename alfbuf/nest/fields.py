"""Reading, replacing, adding and removing the parts of a nest, by their paths."""

import contextlib
import reprlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from alfbuf.errors import FieldError, StructureError
from alfbuf.limits import MAX_DEPTH
from alfbuf.nest.keywords import also_takes
from alfbuf.nest.records import make_namedtuple
from alfbuf.nest.structure import (
    Nest,
    children,
    flatten,
    flatten_with_path,
    is_namedtuple,
    is_nested,
    join_path,
    structure_of,
    too_deep,
    with_children,
)


class _DottedKeys(NamedTuple):
    """The keys of a dict that begin with `name` and a dot, taken together as one field.

    For example, the keys "a.b" and "a.c" stand for a dict with the keys "b" and "c" at the key "a".
    """

    name: str

    def pop_from(self, items: dict[Any, Nest]) -> dict[str, Nest]:
        """Removes these keys from `items`, and returns the dict that they stand for."""
        prefix = f"{self.name}."
        keys = [key for key in items if isinstance(key, str) and key.startswith(prefix)]
        return {key.removeprefix(prefix): items.pop(key) for key in keys}

    def items_for(self, value: Nest) -> dict[str, Nest]:
        """Returns the items that store `value` as this field. It is the inverse of `pop_from`."""
        if not isinstance(value, dict):
            return {self.name: value}
        return {f"{self.name}.{key}": item for key, item in value.items()}


@also_takes(nested="nest", field="path")
def get_field(nest: Nest, path: str | None) -> Nest:
    """Returns the leaf or the sub-nest of `nest` at `path`. An empty path, or None, gives `nest`.

    A key with dots counts as a path, so ``"a"`` of ``{"a.b": 1}`` is ``{"b": 1}``. But the path of
    a leaf names only that leaf, so ``"a"`` of ``{"a": 0, "a.b": 1}`` is 0.

    Raises:
        FieldError: if there is no field at that path.
    """
    return _follow(nest, _keys_to(nest, path))


@also_takes(nested="nest", field="path", new_value="value")
def set_field(nest: Nest, path: str | None, value: Nest) -> Nest:
    """Returns a copy of `nest` with `value` at `path`. It leaves `nest` as it is.

    Raises:
        FieldError: if there is no field at that path.
    """
    return transform_nest(nest, path, lambda _: value)


@also_takes(nested="nest", field="path", func="fn")
def transform_nest(nest: Nest, path: str | None, fn: Callable[[Nest], Nest]) -> Nest:
    """Returns a copy of `nest` in which the part at `path` is replaced by what `fn` makes of it.

    Raises:
        FieldError: if there is no field at that path.
    """

    def replace(node: Nest, keys: list[Hashable]) -> Nest:
        if not keys:
            return fn(node)
        key, *inner_keys = keys
        items = children(node)
        if isinstance(key, _DottedKeys):
            new_part = fn(key.pop_from(items))
            items.update(key.items_for(new_part))
        else:
            items[key] = replace(items[key], inner_keys)
        return with_children(node, items)

    return replace(nest, _keys_to(nest, path))


def transform_nests(
    nests: Sequence[Nest], field: str | None, func: Callable[[list[Nest]], Sequence[Nest]]
) -> list[Nest]:
    """Replaces one field in several nests with one call, and returns a list of the new nests.

    Args:
        nests: the nests, which are left as they are.
        field: the path of the field.
        func: takes a list with each nest's value of the field, and returns as many new values.

    Raises:
        FieldError: if a nest has no field at that path.
        StructureError: if `func` returns another number of values.
    """
    parts = func([get_field(nest, field) for nest in nests])
    if len(parts) != len(nests):
        raise StructureError(
            f"func must give one value for each of {len(nests)} nests, got {len(parts)}"
        )
    return [set_field(nest, field, part) for nest, part in zip(nests, parts, strict=True)]


def find_field(nest: Nest, name: str, ignore_empty: bool = True) -> list[Nest]:
    """Returns the values of all fields with a given name, in the order of `flatten`.

    Args:
        nest: the nest to search, at every depth. The search does not go on inside a match.
        name: a key of a dict, or the name of a namedtuple's field.
        ignore_empty: whether to leave out the matches that are None or empty containers.
    """
    structure_of(nest)  # This raises for a nest that contains itself.
    found = []
    stack = [(False, nest)]
    while stack:
        is_match, node = stack.pop()
        if is_match:
            is_empty = node is None or (is_nested(node) and not node)
            if not (ignore_empty and is_empty):
                found.append(node)
        elif is_nested(node):
            for key, item in reversed(_children_in_flat_order(node)):
                stack.append((has_names(node) and key == name, item))
    return found


def _children_in_flat_order(container: Nest) -> list[tuple[Hashable, Nest]]:
    """Returns ``(key, item)`` for each child, in the order in which `flatten` visits them."""
    items = list(children(container).items())
    numbered = with_children(container, {key: index for index, (key, _) in enumerate(items)})
    return [items[index] for index in flatten(numbered)]


def add_field(nest: Nest, path: str, value: Nest) -> Nest:
    """Returns a copy of a dict or namedtuple that has `value` at the new `path`.

    The field goes into the innermost dict or namedtuple that lies on the path, with the rest of the
    path as its key. A namedtuple becomes one of the same name with one more field, or a dict if the
    key is not a valid name for a field.
    """
    items = children(nest)
    for key, item in items.items():
        if path.startswith(f"{key}.") and has_names(item):
            items[key] = add_field(item, path.removeprefix(f"{key}."), value)
            return with_children(nest, items)
    items[path] = value
    if isinstance(nest, dict):
        return items
    extended = make_namedtuple(type(nest).__name__, tuple(items), list(items.values()))
    return extended if extended._fields == tuple(items) else items


def without_fields(nest: Nest, paths: list[str]) -> Nest:
    """Returns a copy of a nest of dicts, lists and tuples that lacks the fields at `paths`.

    Raises:
        FieldError: if a path is empty, or names no field.
    """
    for path in paths:
        if not _keys_to(nest, path):
            raise FieldError(f"expected the path of a field, got {path!r}")
    unwanted = {str(path) for path in paths}
    unwanted_leaves = unwanted & {path for path, _ in flatten_with_path(nest)}
    unwanted_containers = unwanted - unwanted_leaves

    def is_unwanted(path: str, node: Nest) -> bool:
        if path in unwanted_leaves and not is_nested(node):
            return True
        return any(f"{path}.".startswith(f"{container}.") for container in unwanted_containers)

    def prune(node: Nest, path: str) -> Nest:
        if not is_nested(node):
            return node
        kept = {}
        for key, item in children(node).items():
            item_path = join_path(path, key)
            if not is_unwanted(item_path, item):
                kept[key] = prune(item, item_path)
        return with_children(node, kept)

    return prune(nest, "")


def has_field(nest: Nest, path: str) -> bool:
    """Returns whether `path` names a leaf or a sub-nest of `nest`."""
    return _search(nest, path) is not None


def is_dotted(nest: Nest, path: str) -> bool:
    """Returns whether the field at `path` exists only as dotted keys, as "a" in ``{"a.b": 1}``."""
    return any(isinstance(key, _DottedKeys) for key in _keys_to(nest, path))


def has_names(nest: Nest) -> bool:
    """Returns whether `nest` is a container whose children have names: a dict or a namedtuple."""
    return isinstance(nest, dict) or is_namedtuple(nest)


def _keys_to(nest: Nest, path: str | None) -> list[Hashable]:
    """Returns the keys that lead from `nest` to the field at `path`, or raises a `FieldError`.

    Each is a key of `children`, except that the last may be a `_DottedKeys`.
    """
    if path is None:
        return []
    if not isinstance(path, str):
        return _keys_to_non_string(nest, path)
    if not path:
        return []
    keys = _search(nest, str(path))
    if keys is None:
        known = [leaf_path for leaf_path, _ in flatten_with_path(nest)]
        raise FieldError(f"there is no field {path!r}; the fields are {known}")
    return keys


def _keys_to_non_string(nest: Nest, path: object) -> list[Hashable]:
    """Takes a path that is not a string, such as an index, for the string that it prints as."""
    with contextlib.suppress(RecursionError):  # It may be a deep nest that was passed by mistake.
        keys = _search(nest, str(path))
        if keys:
            return keys
    raise FieldError(f"a path is a string such as 'observation.joints.0', got {reprlib.repr(path)}")


def _search(node: Nest, path: str, depth: int = 1) -> list[Hashable] | None:
    """Returns the keys that lead from `node` to the field at `path`, or None if there is none.

    A key may contain a dot, so the path cannot simply be split. Instead each key is compared with
    the start of the path. If the path matches in several places, a leaf wins over a container.
    """
    if not is_nested(node):
        return None
    if depth > MAX_DEPTH:
        raise too_deep()
    matches: list[list[Hashable]] = []
    for key, item in children(node).items():
        prefix = f"{key}."
        if path == str(key):
            matches.append([key])
        elif path.startswith(prefix):
            inner_keys = _search(item, path.removeprefix(prefix), depth + 1)
            if inner_keys:
                matches.append([key, *inner_keys])
    if len(matches) > 1:
        for keys in matches:
            if not is_nested(_follow(node, keys)):
                return keys
    if matches:
        return matches[0]
    dotted = _DottedKeys(path)
    if isinstance(node, dict) and dotted.pop_from(dict(node)):
        return [dotted]
    return None


def _follow(nest: Nest, keys: list[Hashable]) -> Nest:
    """Returns the part of `nest` that `keys` lead to."""
    for key in keys:
        items = children(nest)
        nest = key.pop_from(items) if isinstance(key, _DottedKeys) else items[key]
    return nest
