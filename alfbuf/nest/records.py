"""Records as users have them: in any kind of container, or flat with dotted keys."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from alfbuf.errors import StructureError
from alfbuf.limits import MAX_DEPTH, MAX_LEAVES
from alfbuf.nest.structure import (
    Nest,
    children,
    describe_kind,
    describe_path,
    is_namedtuple,
    is_nested,
    join_path,
    too_deep,
    too_large,
    with_children,
    wrong_keys,
)

_Value = TypeVar("_Value")


def named_items(value: Any) -> dict[Any, Any] | None:
    """What a mapping, namedtuple or dataclass holds, by name. None for anything else."""
    if type(value) is dict:
        return value
    if isinstance(value, Mapping):
        keys = value.keys()  # iterating over a TensorDict gives its rows
        return {key: value[key] for key in keys}
    if is_namedtuple(value):
        return children(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def from_config(value: _Value) -> _Value:
    """The objects that one of Hydra's containers stands for; any other value as it is.

    Those containers take a dataclass, such as a spec or a transform, apart into its fields.
    """
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_object(value)
    return value


def as_nest(record: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Nest:
    """`record` with a dict in place of each mapping and dataclass, except where `is_leaf`."""
    room = MAX_LEAVES

    def rebuild(node: Any, depth: int) -> Nest:
        nonlocal room
        if not is_nested(node):
            if is_leaf(node) or (named := named_items(node)) is None:
                return node
            node = named
        room -= len(node)
        if room < 0:
            raise too_large()
        if depth > MAX_DEPTH:
            raise too_deep()
        items = children(node)
        for key, item in items.items():
            items[key] = rebuild(item, depth + 1)
        return with_children(node, items)

    return rebuild(record, 1)


def make_namedtuple(name: str, fields: tuple[str, ...], items: list[Any]) -> Any:
    """A namedtuple that can be pickled, though its class cannot be imported."""
    return _namedtuple_class(name, fields)(*items)


@functools.cache
def _namedtuple_class(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    kind = make(name, fields, rename=True)
    kind.__reduce__ = lambda self: (make_namedtuple, (name, fields, list(self)))
    return kind


class Matcher:
    """Finds the parts of a record that stand at the leaves of `model`, by their paths.

    Names match names, whichever containers hold them. Where the model has an order, as a list,
    tuple or namedtuple has, a record may go by that instead.

    Args:
        model: a nest.
        paths: of its leaves, in the order in which they are wanted.
        root: the path of `model` itself. The record's outermost keys may begin with it.
    """

    def __init__(self, model: Nest, paths: Sequence[str], root: str) -> None:
        self._paths = paths
        self._leaves = set(paths)
        self._root = root
        self._containers: dict[str, Nest] = {}
        nodes = [(root, model)]
        for path, node in nodes:
            if is_nested(node):
                self._containers.setdefault(path, node)
                nodes += [(join_path(path, key), item) for key, item in children(node).items()]
        # A dotted key spells containers that the model does not have.
        self._spelled: set[str] = set()
        for path, _ in nodes:
            while (path := path.rpartition(".")[0]) and path not in self._spelled:
                self._spelled.add(path)

    def match(self, record: Any) -> list[Any]:
        found: dict[str, Any] = {}
        extra: list[str] = []
        nodes = [(self._root, record, 1)]
        for path, node, depth in nodes:
            # A leaf under the key "" has the path of its container.
            if path in self._leaves and not (path in self._containers and named_items(node)):
                if path in found:
                    raise StructureError(f"{describe_path(path)} is given twice")
                found[path] = node
            elif depth > MAX_DEPTH:
                raise too_deep()
            elif self._is_known(path):
                for key, item in self._items(path, node).items():
                    nodes.append((self._path_of(path, key, depth), item, depth + 1))
            else:
                extra.append(path)
        if extra or len(found) < len(self._paths):
            missing = [path for path in self._paths if path not in found]
            raise wrong_keys(self._root, missing, extra)
        return [found[path] for path in self._paths]

    def _is_known(self, path: str) -> bool:
        return path in self._leaves or path in self._containers or path in self._spelled

    def _path_of(self, parent: str, key: Any, depth: int) -> str:
        if not parent:
            return str(key)
        path = join_path(parent, key)
        is_whole = depth == 1 and not self._is_known(path) and str(key).startswith(f"{parent}.")
        return str(key) if is_whole else path

    def _items(self, path: str, node: Any) -> dict[Any, Any]:
        model = self._containers.get(path, {})
        items = named_items(node)
        if items is not None and not (type(model) in (list, tuple) and isinstance(node, tuple)):
            return items
        if is_sequence(node) and not isinstance(model, dict) and len(node) == len(model):
            return dict(zip(children(model), node, strict=True))
        raise StructureError(
            f"{describe_path(path)}: expected {describe_kind(model)}, got {describe_kind(node)}"
        )
