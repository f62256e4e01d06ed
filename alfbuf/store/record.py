"""A nested spec, flattened once."""

from typing import Any

import torch

from alfbuf import nest
from alfbuf.byte_specs import is_object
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
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_values
from alfbuf.store.objects import Encoded, as_objects


def is_within(path: str, field: str) -> bool:
    """Whether `path` is `field`, or begins with it and a dot.

    That does not make it a part of `field`, which may be a leaf beside it. `Record.paths_in` knows.
    """
    return not field or path == field or path.startswith(f"{field}.")


class Record:
    """The fields of one step.

    Args:
        spec: a nest of `TensorSpec`.
        root: where `spec` stands in a larger nest.

    Attributes:
        paths: of the leaves, in the order of `nest.flatten`.
        specs: likewise.
        pack: makes a nest from leaves in that order.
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

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle recurses only into what it has not seen, so the deepest containers come first.
        nodes = [self.spec]
        for node in nodes:
            nodes += filter(nest.is_nested, children(node).values()) if nest.is_nested(node) else ()
        return _from_nodes, (nodes[::-1], self._root)

    @property
    def spec(self) -> Nest:
        return self.pack(self.specs)

    def outline(self) -> Nest:
        """A nest of indices in which every dict lists its keys in the order of the leaves."""

        def ordered(node: Nest) -> Nest:
            if not nest.is_nested(node):
                return node
            items = dict(zip(children(node), map(ordered, children(node).values()), strict=True))
            if isinstance(node, dict):
                return dict(sorted(items.items(), key=lambda item: nest.flatten(item[1])))
            return with_children(node, items)

        return ordered(self.pack(range(len(self.paths))))

    def part(self, path: str | None) -> "Record":
        """The leaf or sub-nest at `path`."""
        if not isinstance(path, str):
            nest.get_field(self.spec, path)  # which takes an index, and refuses the rest
            path = "" if path is None else str(path)
        if path not in self._parts:
            part = Record(nest.get_field(self.spec, path), path)
            if part.paths != [path]:
                self._require_together(path, part.paths)
            self._parts[path] = part
        return self._parts[path]

    def _require_together(self, field: str, paths: list[str]) -> None:
        """The engine takes a part for a run of leaves, and transforms for all that lie within."""
        within = [path for path in self.paths if is_within(path, field)]
        first = self.indices[paths[0]] if paths else 0
        if not paths == within == self.paths[first : first + len(paths)]:
            raise FieldError(
                f"field {field!r} is spread over {within}: nest them all, or give all dotted keys"
            )

    def paths_in(self, field: str) -> list[str]:
        """The paths of the leaves that `field` names, if any.

        A leaf's path names that leaf alone: ``action.joint`` is no part of a leaf ``action``.
        """
        within = [path for path in self.paths if is_within(path, field)]
        return self.part(field).paths if len(within) > 1 and field in self.indices else within

    def spec_at(self, path: str) -> TensorSpec:
        """The spec of the leaf at `path`."""
        return self.specs[self.indices[path]]

    def with_specs(self, changed: dict[str, TensorSpec]) -> Nest:
        """The nested spec, with other specs for the leaves at some paths."""
        return self.pack(map(changed.get, self.paths, self.specs))

    def shapes(self, field: str) -> list[Any]:
        """The path within `field`, the shape and the dtype of each of its leaves, if it has any."""
        specs = {path: self.spec_at(path) for path in self.paths_in(field)}
        return [
            (path.removeprefix(field), spec.shape, spec if is_object(spec) else spec.dtype)
            for path, spec in specs.items()
        ]

    def are_alike(self, path: str, other: str) -> bool:
        """Whether two fields are there, with the same structure, shapes and dtypes."""
        return [] != self.shapes(path) == self.shapes(other)

    def require_alike(self, path: str, other: str) -> None:
        one = self.part(path)
        another = self.part(other)
        if self.shapes(path) != self.shapes(other):
            raise StructureError(
                f"fields {path!r} and {other!r} must have the same spec, "
                f"got {one.spec} and {another.spec}"
            )

    def flatten(self, values: Any) -> list[Any]:
        """The parts of a record, in any kind of container, that stand at `paths`."""
        return self._matcher.match(values)

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.spec, self.paths, self._root)

    def convert(
        self, values: Nest, outer: tuple[int, ...], device: torch.device | None = None
    ) -> list[Any]:
        """The leaves of `values` through `as_values`. The first one settles any size of -1."""
        leaves = []
        for path, spec, leaf in zip(self.paths, self.specs, self.flatten(values), strict=True):
            given = describe_path(path), leaf, spec, outer
            if isinstance(leaf, Encoded) and leaf.spec == spec:
                leaves.append(leaf.values)
            else:
                leaves.append(as_objects(*given) if is_object(spec) else as_values(*given, device))
            outer = tuple(leaves[-1].shape[: len(outer)])
        return leaves


def _from_nodes(nodes: list[Nest], root: str) -> Record:
    return Record(nodes[-1], root)
