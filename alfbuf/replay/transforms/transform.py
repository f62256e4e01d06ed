"""What a transform must do, and what it is told."""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from alfbuf.engine.plan import Computed, Node, Relabelling
from alfbuf.engine.reading import Reading
from alfbuf.errors import FieldError, InvalidValueError, StructureError
from alfbuf.nest.fields import add_field, has_field, has_names
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import Part
from alfbuf.store.record import Record
from alfbuf.system.memory import Array

Read: TypeAlias = Callable[[str, Array], torch.Tensor]
Source: TypeAlias = Callable[[str], Node]  # gives the node of the leaf at a path


class Stage(NamedTuple):
    """What the transforms before one have made of the stored rows.

    Attributes:
        keeps_flags: whether `terminated` is still as it is stored.
    """

    record: Record
    episodes: Episodes
    keeps_flags: bool


class Rows:
    """The N rows of one batch: its anchors, or all the rows of its windows, one after another.

    Its attributes are NumPy arrays ``[N]``, and must not be changed.

    Attributes:
        env_ids: of the rows.
        positions: of the rows.
        first: the offset, at most 0, of the first stored row of each row's episode.
        last: the offset of its last stored row, which may be a final row.
        steps: the stored steps from each row on, itself included; 0 on a final row.
        episodes: the buffer's `Episodes`.
        width: the rows in each window; 1 for single steps.
        burn_in: the index of the anchor in each window.
    """

    def __init__(self, reading: Reading, stage: Stage) -> None:
        self.reading, self.stage = reading, stage  # for the `bind` of a built-in transform
        self.episodes = stage.episodes
        self.burn_in = reading.window.burn_in
        self.width = reading.window.burn_in + reading.window.length
        self.env_ids = reading.env_ids
        self.positions = reading.positions
        self.first = reading.first
        self.last = reading.last
        self.steps = reading.steps

    def clip(self, offsets: Array) -> Array:
        """`offsets` as ``[N, k]``, stopped at the edges of each row's episode, as reads are."""
        clipped: Array = np.maximum(offsets, self.first[:, None])
        np.minimum(clipped, self.last[:, None], out=clipped)
        return clipped

    def read_next(self, read: Read, path: str, offsets: Array) -> torch.Tensor:
        """A leaf of the observation that followed the steps at `offsets`, in any layout."""
        if not self.episodes.stores_next:
            if not self.reading.window.final_rows:
                raise InvalidValueError("in 'no_final', set reads_next = True on the transform")
            return read(path, offsets + 1)
        return read(next_paths(self.stage.record, self.episodes).get(path, path), offsets)


class Transform(Part, abc.ABC):
    """Changes what is read at an anchor. Subclass it to write your own.

    Attributes:
        keeps_flags: set it to True if the transform never changes `terminated`. Later ones then
            need not read that field. A batch in which it does change raises.
        reads_next: set it to True if it needs a step's next observation. In ``"no_final"``, rows
            that lack one are then no anchors.
        takes_cut_episodes: set it to True if it reaches to an episode's end, and is also right
            where a cut came before the end. Otherwise such a reach bars cut episodes.
    """

    keeps_flags: bool = False
    reads_next: bool = False
    takes_cut_episodes: bool = False

    @property
    def needs_host(self) -> bool:
        """Whether it has to know a batch's rows on the host, even if they are stored on a GPU."""
        return True

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        """The most rows behind and ahead of a row that it reads; `math.inf` for a whole episode.

        An anchor is valid only if that much is stored, or its episode's edge is. The reaches of
        a buffer's transforms add up. A read beyond it raises.
        """
        return 0, 0

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        """The spec of a row after this transform, given the one before it."""
        return spec

    def check_order(self, before: Sequence["Transform"], episodes: Episodes) -> None:
        """Raises if this transform would be wrong after those listed `before` it."""
        for earlier in before:
            earlier.check_followed_by(self, episodes)

    @abc.abstractmethod
    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        """Wraps the reader of the transforms before it, for one batch.

        ``read(path, offsets)`` takes the path of a leaf and int64 offsets ``[N, k]`` or
        ``[1, k]`` from the rows. It gives a new tensor ``[N, k, *shape]``. Offsets stop at the
        edges of each row's episode.
        """

    def check_followed_by(self, later: "Transform", episodes: Episodes) -> None:
        """Raises if `later` would be wrong after this transform."""


class PlannedTransform(Transform):
    """A transform that describes itself as nodes of a plan, for the engine to run."""

    @abc.abstractmethod
    def lower(self, source: Source, stage: Stage) -> Source:
        """The nodes after this transform, given those before it."""

    @property
    def needs_host(self) -> bool:
        return not self.is_as_planned()

    def relabelling(self) -> Relabelling | None:
        return None

    def is_as_planned(self) -> bool:
        """False for a user's subclass with a `bind` of its own."""
        return type(self).bind is PlannedTransform.bind

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        if relabelling := self.relabelling():
            rows.reading.choose_goals(relabelling)
        source = functools.cache(lambda path: Computed(lambda _, offsets: read(path, offsets)))
        lowered = functools.cache(self.lower(source, rows.stage))
        return lambda path, offsets: rows.reading.value(lowered(path), offsets)


def source_of(nodes: dict[str, Node]) -> Source:
    def source(path: str) -> Node:
        if path not in nodes:
            raise FieldError(f"read needs the path of a leaf, got {path!r}; there are {[*nodes]}")
        return nodes[path]

    return source


def refuse_order(earlier: Transform, later: Transform, reason: str) -> InvalidValueError:
    first = type(later).__name__
    second = type(earlier).__name__
    return InvalidValueError(f"list {first} before {second} in transforms: {reason}")


def with_fields(transform: Transform, spec: Nest, fields: dict[str, Any]) -> Nest:
    name = type(transform).__name__
    if not has_names(spec):
        raise StructureError(f"{name} adds {[*fields]}, so data_spec must be a dict or namedtuple")
    if taken := [path for path in fields if has_field(spec, path)]:
        raise FieldError(f"{name} adds {taken}, which the record has already")
    for path, field in fields.items():
        spec = add_field(spec, path, field)
    return spec


def with_axis(record: Record, paths: Iterable[str], size: int) -> Nest:
    """The record's spec, in which the leaves at `paths` have a new first axis."""
    specs = {path: record.spec_at(path) for path in paths}
    return record.with_specs(
        {path: spec.replace(shape=(size, *spec.shape)) for path, spec in specs.items()}
    )


def next_paths(record: Record, episodes: Episodes) -> dict[str, str]:
    """For each leaf of the observation, its path in the next observation, stored or not."""
    return {
        path: episodes.next_observation + path.removeprefix(episodes.observation)
        for path in record.paths_in(episodes.observation)
    }


def check_next_observation(record: Record, episodes: Episodes, field: str) -> None:
    """Raises unless the next observation is stored with a twin of `field`, if it has to be."""
    twin = episodes.next_path(field)
    if not episodes.stores_next or twin is None:
        return
    if next_paths(record, episodes).keys() >= {*record.paths_in(field)}:
        episodes.field(record, "next_observation")
        record.require_alike(field, twin)
