"""Reading and replacing one part of a nest, by its path."""

import contextlib
import reprlib
from collections.abc import Callable, Sequence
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


class _Group(NamedTuple):
    """A dict's keys that begin with `name` and a dot. They spell a dict under the key `name`."""

    name: str

    def take(self, items: dict[Any, Nest]) -> dict[str, Nest]:
        """Removes the group from `items`, and gives it as that dict."""
        prefix = f"{self.name}."
        keys = [key for key in items if isinstance(key, str) and key.startswith(prefix)]
        return {key.removeprefix(prefix): items.pop(key) for key in keys}

    def spell(self, part: Nest) -> dict[str, Nest]:
        if not isinstance(part, dict):
            return {self.name: part}
        return {f"{self.name}.{key}": item for key, item in part.items()}


@also_takes(nested="nest", field="path")
def get_field(nest: Nest, path: str | None) -> Nest:
    """The leaf or sub-nest at `path`. An empty path gives `nest` itself.

    Dotted keys count as the paths that they spell: ``"a"`` of ``{"a.b": 1}`` is ``{"b": 1}``.
    A path that a leaf has names only that leaf: ``"a"`` of ``{"a": 0, "a.b": 1}`` is 0.
    """
    return _follow(nest, _keys_to(nest, path))


@also_takes(nested="nest", field="path", new_value="value")
def set_field(nest: Nest, path: str | None, value: Nest) -> Nest:
    """A copy of `nest` with `value` at `path`, which must exist. `nest` is left as it is."""
    return transform_nest(nest, path, lambda _: value)


@also_takes(nested="nest", field="path", func="fn")
def transform_nest(nest: Nest, path: str | None, fn: Callable[[Nest], Nest]) -> Nest:
    """A copy of `nest` in which the part at `path` is replaced by ``fn(part)``."""

    def replace(node: Nest, keys: list[Any]) -> Nest:
        if not keys:
            return fn(node)
        items = children(node)
        if isinstance(keys[0], _Group):
            items.update(keys[0].spell(fn(keys[0].take(items))))
        else:
            items[keys[0]] = replace(items[keys[0]], keys[1:])
        return with_children(node, items)

    return replace(nest, _keys_to(nest, path))


def transform_nests(
    nests: Sequence[Nest], field: str | None, func: Callable[[list[Nest]], Sequence[Nest]]
) -> list[Nest]:
    """Copies of `nests`. `func` takes the list of `field` from each, and gives its replacements."""
    parts = func([get_field(nest, field) for nest in nests])
    if len(parts) != len(nests):
        raise StructureError(
            f"func must give one value for each of {len(nests)} nests, got {len(parts)}"
        )
    return [set_field(nest, field, part) for nest, part in zip(nests, parts, strict=True)]


def find_field(nest: Nest, name: str, ignore_empty: bool = True) -> list[Nest]:
    """The values of the fields called `name`, at any depth, in the order of `flatten`.

    It does not look inside a match. `ignore_empty` leaves out None and empty containers.
    """
    structure_of(nest)  # which refuses a nest that contains itself
    found = []
    pending = [(False, nest)]
    while pending:
        is_match, node = pending.pop()
        if is_match:
            if not (ignore_empty and (node is None or (is_nested(node) and not node))):
                found.append(node)
        elif is_nested(node):
            items = [*children(node).items()]
            order = flatten(with_children(node, {key: at for at, (key, _) in enumerate(items)}))
            pending += [
                (has_names(node) and items[at][0] == name, items[at][1]) for at in order[::-1]
            ]
    return found


def add_field(nest: Nest, path: str, value: Nest) -> Nest:
    """A copy of a dict or namedtuple with a new field, in the innermost one that `path` names.

    A namedtuple gives one of the same name with one more field, or a dict if it cannot have that.
    """
    items = children(nest)
    for key, item in items.items():
        if path.startswith(f"{key}.") and has_names(item):
            items[key] = add_field(item, path.removeprefix(f"{key}."), value)
            return with_children(nest, items)
    items[path] = value
    if isinstance(nest, dict):
        return items
    extended = make_namedtuple(type(nest).__name__, (*items,), [*items.values()])
    return extended if extended._fields == (*items,) else items


def without_fields(nest: Nest, paths: list[str]) -> Nest:
    """A copy of a nest of dicts, lists and tuples, less the fields at `paths`, which must exist."""
    for path in paths:
        if not _keys_to(nest, path):
            raise FieldError(f"expected the path of a field, got {path!r}")
    leaves = set(map(str, paths)) & {path for path, _ in flatten_with_path(nest)}
    branches = set(map(str, paths)) - leaves

    def is_unwanted(path: str, node: Nest) -> bool:
        if path in leaves and not is_nested(node):
            return True
        return any(f"{path}.".startswith(f"{branch}.") for branch in branches)

    def rest(node: Nest, path: str) -> Nest:
        if not is_nested(node):
            return node
        items = ((key, join_path(path, key), item) for key, item in children(node).items())
        kept = {
            key: rest(item, inner) for key, inner, item in items if not is_unwanted(inner, item)
        }
        return with_children(node, kept)

    return rest(nest, "")


def has_field(nest: Nest, path: str) -> bool:
    return _search(nest, path, 1) is not None


def is_dotted(nest: Nest, path: str) -> bool:
    """Whether the field at `path` is there only as dotted keys that begin with its name."""
    return any(isinstance(key, _Group) for key in _keys_to(nest, path))


def has_names(nest: Nest) -> bool:
    return isinstance(nest, dict) or is_namedtuple(nest)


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
    """Matches keys against the path, rather than splitting it, since a key may hold a dot.

    So a path can match in several places. If one of them is a leaf, that is the one.
    """
    if not is_nested(node):
        return None
    if depth > MAX_DEPTH:
        raise too_deep()
    matches = []
    for key, item in children(node).items():
        prefix = f"{key}."
        if path == str(key):
            matches.append([key])
        elif path.startswith(prefix) and (keys := _search(item, path[len(prefix) :], depth + 1)):
            matches.append([key, *keys])
    if len(matches) > 1:
        return min(matches, key=lambda keys: is_nested(_follow(node, keys)))
    if matches:
        return matches[0]
    return [_Group(path)] if isinstance(node, dict) and _Group(path).take(dict(node)) else None


def _follow(nest: Nest, keys: list[Any]) -> Nest:
    for key in keys:
        items = children(nest)
        nest = key.take(items) if isinstance(key, _Group) else items[key]
    return nest
