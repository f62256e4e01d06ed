"""`Record`: a nested spec that has been flattened once, so its leaves can be found by path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from alfbuf import nest
from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.caching import cached_property
from alfbuf.errors import FieldError, StructureError
from alfbuf.nest.records import Matcher, as_nest, from_config
from alfbuf.nest.structure import (
    Nest,
    children,
    describe_path,
    join_path,
    structure_of,
    with_children,
)
from alfbuf.specs import TensorSpec, bytes_of
from alfbuf.store.inputs import as_values
from alfbuf.store.objects import Encoded, as_objects


def is_within(path: str, field: str) -> bool:
    """Whether `path` is `field`, or begins with `field` and a dot. Every path is within "".

    This compares only the text. A leaf ``action.joint`` may stand beside a leaf ``action`` without
    being a part of it, and `Record.paths_in` tells those cases apart.
    """
    return not field or path == field or path.startswith(f"{field}.")


class LeafShape(NamedTuple):
    """What two leaves must have in common for one to take the other's values.

    Attributes:
        path: the leaf's path without that of the field that it is in, such as "" or ".joints".
        shape: the shape of one value.
        dtype: its dtype. For a text or ragged leaf, this is its whole spec.
    """

    path: str
    shape: tuple[int, ...]
    dtype: torch.dtype | TensorSpec


class Record:
    """The fields of one step.

    Args:
        spec: a nest of `TensorSpec`.
        root: the path at which `spec` stands in a larger nest. Every leaf's path begins with it.

    Attributes:
        paths: the path of each leaf, in the order of `nest.flatten`.
        specs: the spec of each leaf, in that order.
        indices: the index of each leaf in that order, by its path.
        pack: a function that makes a nest from leaves in that order.
    """

    def __init__(self, spec: Nest, root: str = "") -> None:
        spec = as_nest(from_config(spec), is_leaf=lambda node: isinstance(node, TensorSpec))
        leaves = nest.flatten_with_path(spec)
        self.paths = [join_path(root, path) for path, _ in leaves]
        self.specs: list[TensorSpec] = [leaf for _, leaf in leaves]
        self.indices = {path: index for index, path in enumerate(self.paths)}
        for index, (path, leaf) in enumerate(zip(self.paths, self.specs, strict=True)):
            if not isinstance(leaf, TensorSpec):
                raise StructureError(f"{describe_path(path)}: expected a TensorSpec, got {leaf!r}")
            if self.indices[path] != index:
                raise StructureError(f"two fields have the path {path!r}")
        self.pack = structure_of(spec).unflatten
        self._root = root
        self._parts: dict[str, Record] = {}

    def __reduce__(self) -> tuple[Callable[..., "Record"], tuple[list[Nest], str]]:
        # pickle does not recurse into an object that it has seen. So giving it every container,
        # the deepest first, keeps a deep nest from exhausting the stack.
        nodes = [self.spec]
        for node in nodes:  # The list grows as the loop goes, level by level.
            if nest.is_nested(node):
                nodes += [child for child in children(node).values() if nest.is_nested(child)]
        return _from_nodes, (nodes[::-1], self._root)

    @property
    def spec(self) -> Nest:
        """The nested spec."""
        return self.pack(self.specs)

    @property
    def row_bytes(self) -> int:
        """The size of one value of every leaf."""
        return sum(bytes_of(spec) for spec in self.specs)

    def outline(self) -> Nest:
        """Returns a nest of the leaves' indices, in which each dict is sorted by those."""

        def ordered(node: Nest) -> Nest:
            if not nest.is_nested(node):
                return node
            items = {}
            for key, child in children(node).items():  # A comprehension would take another frame.
                items[key] = ordered(child)
            if isinstance(node, dict):
                return dict(sorted(items.items(), key=lambda item: nest.flatten(item[1])))
            return with_children(node, items)

        return ordered(self.pack(range(len(self.paths))))

    def part(self, path: str | None) -> "Record":
        """Returns the record of the leaf or the sub-nest at `path`. None stands for the whole."""
        if not isinstance(path, str):
            nest.get_field(self.spec, path)  # This raises for all but None or an index.
            path = "" if path is None else str(path)
        if path not in self._parts:
            part = Record(nest.get_field(self.spec, path), path)
            if part.paths != [path]:
                self._require_together(path, part.paths)
            self._parts[path] = part
        return self._parts[path]

    def _require_together(self, field: str, paths: list[str]) -> None:
        """Raises unless the `paths` of `field` are adjacent, and no other path lies within it.

        The engines take a field to be one run of leaves, and transforms take it to be every path
        within it. So the two must be the same.
        """
        within = [path for path in self.paths if is_within(path, field)]
        first = self.indices[paths[0]] if paths else 0
        if paths != within or paths != self.paths[first : first + len(paths)]:
            raise FieldError(
                f"field {field!r} is spread over {within}: nest them all, or give all dotted keys"
            )

    def paths_in(self, field: str) -> list[str]:
        """Returns the paths of the leaves that `field` names, or an empty list if there are none.

        A leaf's path names that leaf alone: ``action.joint`` is no part of a leaf ``action``.
        """
        within = [path for path in self.paths if is_within(path, field)]
        if len(within) > 1 and field in self.indices:
            return self.part(field).paths
        return within

    def spec_at(self, path: str) -> TensorSpec:
        """Returns the spec of the leaf at `path`."""
        return self.specs[self.indices[path]]

    def with_specs(self, changed: dict[str, TensorSpec]) -> Nest:
        """Returns the nested spec, with the specs in `changed` at their paths."""
        leaves = zip(self.paths, self.specs, strict=True)
        return self.pack([changed.get(path, spec) for path, spec in leaves])

    def shapes(self, field: str) -> list[LeafShape]:
        """Describes each leaf of `field`. The list is empty if there is no such field."""
        shapes = []
        for path in self.paths_in(field):
            spec = self.spec_at(path)
            dtype = spec if is_ragged_or_text(spec) else spec.dtype
            shapes.append(LeafShape(path.removeprefix(field), spec.shape, dtype))
        return shapes

    def are_alike(self, path: str, other: str) -> bool:
        """Whether both fields exist, and have the same structure, shapes and dtypes."""
        shapes = self.shapes(path)
        return bool(shapes) and shapes == self.shapes(other)

    def require_alike(self, path: str, other: str) -> None:
        """Raises unless both fields exist, and have the same structure, shapes and dtypes."""
        one = self.part(path)
        another = self.part(other)
        if self.shapes(path) != self.shapes(other):
            raise StructureError(
                f"fields {path!r} and {other!r} must have the same spec, "
                f"got {one.spec} and {another.spec}"
            )

    def flatten(self, values: Nest) -> list[Any]:
        """Returns the value at each of `paths` in `values`, which may use any kind of container."""
        return self._matcher.match(values)

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.spec, self.paths, self._root)

    def convert(
        self, values: Nest, outer: tuple[int, ...], device: torch.device | None = None
    ) -> list[Any]:
        """Flattens `values`, and checks and converts each leaf with `as_values` or `as_objects`.

        Args:
            outer: the sizes of the leading axes. A size of -1 is taken from the first leaf.
            device: where the values are going, or None for the host.
        """
        leaves = []
        for path, spec, leaf in zip(self.paths, self.specs, self.flatten(values), strict=True):
            if isinstance(leaf, Encoded) and leaf.spec == spec:
                converted = leaf.values
            elif is_ragged_or_text(spec):
                converted = as_objects(describe_path(path), leaf, spec, outer)
            else:
                converted = as_values(describe_path(path), leaf, spec, outer, device)
            leaves.append(converted)
            outer = tuple(converted.shape[: len(outer)])
        return leaves


def _from_nodes(nodes: list[Nest], root: str) -> Record:
    """Rebuilds a pickled record. Stored pickles name this function, so it must keep its name."""
    return Record(nodes[-1], root)
