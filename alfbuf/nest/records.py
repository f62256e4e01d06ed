"""Reading a user's *record*, which is the nest of values of one step or of one batch.

A record need not be a nest in the strict sense. It may use any mapping or dataclass, or be a flat
dict with dotted keys.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from alfbuf.errors import StructureError
from alfbuf.limits import MAX_DEPTH
from alfbuf.nest.structure import (
    Nest,
    SizeCheck,
    children,
    describe_path,
    is_namedtuple,
    is_nested,
    join_path,
    too_deep,
    with_children,
    wrong_keys,
    wrong_kind,
)

_Value = TypeVar("_Value")


def named_items(value: object) -> dict[Any, Any] | None:
    """Returns the items of a mapping, namedtuple or dataclass by name, and otherwise None."""
    if type(value) is dict:
        return value
    if isinstance(value, Mapping):
        keys = value.keys()  # Iterating over a TensorDict itself would give its rows.
        return {key: value[key] for key in keys}
    if is_namedtuple(value):
        return children(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def is_sequence(value: object) -> bool:
    """Returns whether `value` is a sequence other than a string or bytes."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def from_config(value: _Value) -> _Value:
    """Converts a container of Hydra's (OmegaConf) to plain objects. Other values pass unchanged.

    Such a container takes a dataclass, such as a spec or a transform, apart into its fields. This
    puts the dataclass together again.
    """
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_object(value)
    return value


def as_nest(record: object, is_leaf: Callable[[object], bool] = lambda _: False) -> Nest:
    """Returns a copy of `record` with a dict in place of each mapping and each dataclass.

    A mapping or dataclass for which `is_leaf` returns true stays as it is.

    Raises:
        StructureError: if `record` exceeds `alfbuf.limits`.
    """
    size_check = SizeCheck()

    def rebuild(node: Nest, depth: int) -> Nest:
        if not is_nested(node):
            named = None if is_leaf(node) else named_items(node)
            if named is None:
                return node
            node = named
        size_check.enter(node, depth)
        items = children(node)
        for key, item in items.items():
            items[key] = rebuild(item, depth + 1)
        return with_children(node, items)

    return rebuild(record, 1)


def make_namedtuple(name: str, fields: tuple[str, ...], items: list[Nest]) -> Nest:
    """Returns a namedtuple of `items` that can be pickled, though its class cannot be imported.

    A field whose name is not valid for a namedtuple is renamed after its position, as in ``_1``.
    """
    return _namedtuple_class(name, fields)(*items)


@functools.cache
def _namedtuple_class(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple  # mypy takes only literal names for a direct call.
    kind = make(name, fields, rename=True)
    kind.__reduce__ = lambda self: (make_namedtuple, (name, fields, list(self)))
    return kind


class Matcher:
    """Finds the values that a user's record has for the leaves of a model nest, such as a spec.

    Fields are matched by name, whichever kinds of container hold them. Where the model has a list,
    a tuple or a namedtuple, the record may instead have a sequence, which is matched by position.

    Args:
        model: the nest whose leaves are looked for.
        paths: the paths of those leaves, in the order in which `match` returns their values.
        root: the path of `model` itself. The record's outermost keys may begin with it.
    """

    def __init__(self, model: Nest, paths: Sequence[str], root: str) -> None:
        self._paths = paths
        self._leaves = set(paths)
        self._root = root
        self._containers: dict[str, Nest] = {}
        nodes = [(root, model)]
        for path, node in nodes:  # The list grows, so this walks the model breadth first.
            if is_nested(node):
                self._containers.setdefault(path, node)
                nodes += [(join_path(path, key), item) for key, item in children(node).items()]
        # Where the model has a key "a.b", a record may have a container "a" that the model lacks.
        self._prefixes: set[str] = set()
        for path, _ in nodes:
            prefix = _parent_of(path)
            while prefix and prefix not in self._prefixes:
                self._prefixes.add(prefix)
                prefix = _parent_of(prefix)

    def match(self, record: object) -> list[Any]:
        """Returns the value that `record` has for each of the paths.

        Raises:
            StructureError: if it lacks a field, has an extra one, or gives one twice.
        """
        found: dict[str, object] = {}
        extra: list[str] = []
        nodes = [(self._root, record, 1)]
        for path, node, depth in nodes:  # The list grows, so this walks the record breadth first.
            # A leaf under the key "" has the same path as its container.
            if path in self._leaves and not (path in self._containers and named_items(node)):
                if path in found:
                    raise StructureError(f"{describe_path(path)} is given twice")
                found[path] = node
            elif depth > MAX_DEPTH:
                raise too_deep()
            elif self._is_known(path):
                for key, item in self._children_of(path, node).items():
                    nodes.append((self._child_path(path, key, depth), item, depth + 1))
            else:
                extra.append(path)
        if extra or len(found) < len(self._paths):
            missing = [path for path in self._paths if path not in found]
            raise wrong_keys(self._root, missing, extra)
        return [found[path] for path in self._paths]

    def _is_known(self, path: str) -> bool:
        return path in self._leaves or path in self._containers or path in self._prefixes

    def _child_path(self, parent: str, key: object, depth: int) -> str:
        """Returns the path of the item under `key` in the record's container at `parent`."""
        if not parent:
            return str(key)
        path = join_path(parent, key)
        includes_root = (
            depth == 1 and not self._is_known(path) and str(key).startswith(f"{parent}.")
        )
        return str(key) if includes_root else path

    def _children_of(self, path: str, node: Nest) -> dict[object, object]:
        """Returns the items of the record's container at `path`, under the model's keys."""
        model = self._containers.get(path, {})
        items = named_items(node)
        # A namedtuple goes by position if the model's container has no names to match.
        if items is not None and not (type(model) in (list, tuple) and isinstance(node, tuple)):
            return items
        if is_sequence(node) and not isinstance(model, dict) and len(node) == len(model):
            return dict(zip(children(model), node, strict=True))
        raise wrong_kind(path, model, node)


def _parent_of(path: str) -> str:
    parent, _, _ = path.rpartition(".")
    return parent
