"""Reading and replacing one part of a nest, by its path."""

import contextlib
import reprlib
from collections.abc import Callable
from typing import Any

from alfbuf.errors import FieldError
from alfbuf.limits import MAX_DEPTH
from alfbuf.nest.structure import (
    Nest,
    children,
    flatten_with_path,
    is_nested,
    too_deep,
    with_children,
)


def get_field(nest: Nest, path: str | None) -> Nest:
    """The leaf or sub-nest at `path`. An empty path gives `nest` itself."""
    for key in _keys_to(nest, path):
        nest = children(nest)[key]
    return nest


def set_field(nest: Nest, path: str | None, value: Nest) -> Nest:
    """A copy of `nest` with `value` at `path`, which must exist. `nest` is left as it is."""
    return transform_nest(nest, path, lambda _: value)


def transform_nest(nest: Nest, path: str | None, fn: Callable[[Nest], Nest]) -> Nest:
    """A copy of `nest` in which the part at `path` is replaced by ``fn(part)``."""

    def replace(node: Nest, keys: list[Any]) -> Nest:
        if not keys:
            return fn(node)
        items = children(node)
        items[keys[0]] = replace(items[keys[0]], keys[1:])
        return with_children(node, items)

    return replace(nest, _keys_to(nest, path))


def _keys_to(nest: Nest, path: str | None) -> list[Any]:
    if path is None:
        return []
    if not isinstance(path, str):
        return _key_like(nest, path)
    keys = _search(nest, str(path), 1) if path else []
    if keys is None:
        known = [leaf_path for leaf_path, _ in flatten_with_path(nest)]
        raise FieldError(f"there is no field {path!r}; the fields are {known}")
    return keys


def _key_like(nest: Nest, key: Any) -> list[Any]:
    """A key that is no string, such as an index, stands for the path that it prints as."""
    with contextlib.suppress(RecursionError):
        if keys := _search(nest, str(key), 1):
            return keys
    raise FieldError(f"a path is a string such as 'observation.joints.0', got {reprlib.repr(key)}")


def _search(node: Nest, path: str, depth: int) -> list[Any] | None:
    """Matches keys against the path, rather than splitting it, since a key may hold a dot."""
    if not is_nested(node):
        return None
    if depth > MAX_DEPTH:
        raise too_deep()
    for key, item in children(node).items():
        if path == str(key):
            return [key]
        prefix = f"{key}."
        if path.startswith(prefix) and (keys := _search(item, path[len(prefix) :], depth + 1)):
            return [key, *keys]
    return None
