"""The base classes of transforms, and helpers for writing one.

This package's __init__.py lists the steps for adding a built-in transform.
"""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from alfbuf.engine.plan import Computed, Node, Relabelling
from alfbuf.engine.reading import Reading
from alfbuf.errors import FieldError, InvalidValueError, StructureError
from alfbuf.nest.fields import add_field, has_field, has_names
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import Part
from alfbuf.replay.transforms.next_observation import next_paths
from alfbuf.store.record import Record
from alfbuf.system.memory import Array

# ``read(path, offsets)`` returns the values of a leaf at some offsets from each row of a batch.
Read: TypeAlias = Callable[[str, Array], torch.Tensor]

# ``source(path)`` returns the node that says how to read a leaf.
Source: TypeAlias = Callable[[str], Node]


class Stage(NamedTuple):
    """The input of one transform, which is what the transforms before it make of the stored rows.

    Attributes:
        record: the fields of one row after those transforms.
        episodes: the buffer's layout, and the paths of its observation, reward and flags.
        keeps_flags: whether `terminated` is still as it is stored.
    """

    record: Record
    episodes: Episodes
    keeps_flags: bool


class Rows:
    """The N rows of one batch: its anchors, or all the rows of its windows, one after another.

    The buffer makes this object from its `reading` of the batch and the transform's `stage`, and
    passes it to `Transform.bind`. The first five attributes are int64 NumPy arrays ``[N]``, which
    you must not change.

    Attributes:
        env_ids: the env of each row.
        positions: the position of each row.
        first: the offset from each row to the first stored row of its episode, which is at most 0.
        last: the offset to its episode's last stored row, which may be a final row.
        steps: how many steps of its episode are stored from each row on, itself included. It is 0
            on a final row.
        episodes: the buffer's `Episodes`.
        width: the number of rows in each window, or 1 for single steps.
        burn_in: the index of the anchor in each window.
    """

    def __init__(self, reading: Reading, stage: Stage) -> None:
        # These two are not for users. `PlannedTransform.bind` needs them.
        self.reading = reading
        self.stage = stage

        self.episodes = stage.episodes
        self.burn_in = reading.window.burn_in
        self.width = reading.window.burn_in + reading.window.length
        self.env_ids = reading.env_ids
        self.positions = reading.positions
        self.first = reading.first
        self.last = reading.last
        self.steps = reading.steps

    def clip(self, offsets: Array) -> Array:
        """Stops offsets at the edges of each row's episode, as `read` does.

        Args:
            offsets: int64 ``[N, k]``, or ``[1, k]`` for the same offsets from every row.

        Returns:
            A new array ``[N, k]``, with the offsets of the rows that `read` would really read.
        """
        clipped: Array = np.maximum(offsets, self.first[:, None])
        np.minimum(clipped, self.last[:, None], out=clipped)
        return clipped

    def read_next(self, read: Read, path: str, offsets: Array) -> torch.Tensor:
        """Reads a leaf of the observation that followed some steps, in any layout.

        Args:
            read: the function that `bind` was given.
            path: the path of the leaf in the observation, not in the next observation.
            offsets: int64 ``[N, k]`` or ``[1, k]``, from each row to the steps.

        Returns:
            A new tensor ``[N, k, *shape]``.

        Raises:
            InvalidValueError: in the layout ``"no_final"``, unless a transform sets `reads_next`.
        """
        if self.episodes.stores_next:
            next_path = next_paths(self.stage.record, self.episodes).get(path, path)
            return read(next_path, offsets)
        if not self.reading.window.final_rows:
            raise InvalidValueError("in 'no_final', set reads_next = True on the transform")
        return read(path, offsets + 1)


class Transform(Part, abc.ABC):
    """Changes what is read at an anchor. To write your own, subclass it and write `bind`.

    Also write `reach` if it reads other rows, and `output_spec` if it changes the spec.

    Attributes:
        keeps_flags: set it to True if the transform never changes `terminated`. Later ones then
            need not read that field. A batch in which it does change raises.
        reads_next: set it to True if it needs a step's next observation. In ``"no_final"``, rows
            that lack one are then not valid anchors.
        takes_cut_episodes: set it to True if it reaches to an episode's end, but is also right in
            an episode that was cut before its end. Otherwise, with such a reach, no sample comes
            from a cut episode.
    """

    keeps_flags: bool = False
    reads_next: bool = False
    takes_cut_episodes: bool = False

    @property
    def needs_host(self) -> bool:
        """Whether it has to know a batch's rows on the host, even if they are stored on a GPU."""
        return True

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        """Declares how far from a row this transform reads. By default it reads only the row.

        An anchor is valid only if that many rows are stored, or else the edge of its episode is.
        The reaches of a buffer's transforms add up. A read beyond the reach in `bind` raises.

        Args:
            episodes: the buffer's layout.

        Returns:
            The most rows that it reads behind a row, and the most ahead of it. `math.inf` stands
            for all rows up to the edge of the episode.
        """
        return 0, 0

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        """Returns the nested spec of one row after this transform. By default it is unchanged.

        It is called when the buffer is made, so it is also the place to refuse unfit fields.

        Args:
            spec: the nested spec of one row after the transforms before this one.
            episodes: the buffer's layout, and the paths of its observation, reward and flags.
        """
        return spec

    @abc.abstractmethod
    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        """Returns the function that reads this transform's output for one batch.

        Args:
            read: reads the output of the transforms before this one. ``read(path, offsets)`` takes
                the path of a leaf, and int64 offsets ``[N, k]`` or ``[1, k]`` from the batch's N
                rows. It returns a new tensor ``[N, k, *shape]``. Offsets stop at the edges of each
                row's episode.
            rows: the rows of the batch.
            rng: the generator to take all randomness from. It follows the buffer's seed.

        Returns:
            A function like `read`, for every leaf of `output_spec`.
        """

    def check_order(self, before: Sequence["Transform"], episodes: Episodes) -> None:
        """Raises if this transform would give wrong samples at its place in the list.

        By default, it asks each earlier transform whether this one may follow it.

        Args:
            before: the transforms that are listed before this one.
            episodes: the buffer's layout.
        """
        for earlier in before:
            earlier.check_followed_by(self, episodes)

    def check_followed_by(self, later: "Transform", episodes: Episodes) -> None:
        """Raises if the transform `later` would be wrong after this one, given these `episodes`."""


class PlannedTransform(Transform):
    """A transform that describes its output as the nodes of a plan, for the engine to run.

    A subclass writes `to_nodes` in place of `bind`. A node has a value at each row of an episode,
    and is made from other nodes, down to the `Column`s of stored leaves. All kinds of node are
    defined in alfbuf/engine/plan.py.
    """

    @abc.abstractmethod
    def to_nodes(self, source: Source, stage: Stage) -> Source:
        """Returns a function that gives the node for each leaf of `output_spec`, by its path.

        ``source(path)`` is the node for a leaf of `stage.record`, which is this transform's input.
        For a leaf that it does not change, the function returns that node as it is. This method is
        called when a buffer is made, and not for each batch.
        """

    @property
    def needs_host(self) -> bool:
        return not self.runs_in_engine()

    def relabelling(self) -> Relabelling | None:
        """Returns how the engine is to choose new goals, if this transform's nodes use any."""
        return None

    def runs_in_engine(self) -> bool:
        """Returns False for a user's subclass that overrides `bind`, which has to run in Python."""
        return type(self).bind is PlannedTransform.bind

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        # This works out the nodes in Python, for a user's subclass that calls ``super().bind``.
        relabelling = self.relabelling()
        if relabelling:
            rows.reading.choose_goals(relabelling)

        @functools.cache
        def input_node(path: str) -> Node:
            return Computed(lambda _, offsets: read(path, offsets))

        output_node = functools.cache(self.to_nodes(input_node, rows.stage))
        return lambda path, offsets: rows.reading.value(output_node(path), offsets)


def source_of(nodes: dict[str, Node]) -> Source:
    """Returns a `Source` that looks paths up in `nodes`, and raises a `FieldError` for others."""

    def source(path: str) -> Node:
        if path not in nodes:
            raise FieldError(f"read needs the path of a leaf, got {path!r}; there are {[*nodes]}")
        return nodes[path]

    return source


def wrong_order_error(earlier: Transform, later: Transform, reason: str) -> InvalidValueError:
    """Returns the error that tells a user to swap two transforms, and gives the `reason`."""
    return InvalidValueError(
        f"list {type(later).__name__} before {type(earlier).__name__} in transforms: {reason}"
    )


def with_fields(transform: Transform, spec: Nest, fields: dict[str, Nest]) -> Nest:
    """Returns `spec` with the `fields` that a transform adds, which are nested specs by path.

    It raises if `spec` has one of them already, or if its fields have no names. No dict is made on
    the way to a field: ``"a.b"`` becomes one flat key unless ``"a"`` is there. So to nest fields,
    add ``{"a": {}}`` first, as `Chunk` does for ``is_pad``.
    """
    name = type(transform).__name__
    if not has_names(spec):
        raise StructureError(f"{name} adds {[*fields]}, so data_spec must be a dict or namedtuple")
    taken = [path for path in fields if has_field(spec, path)]
    if taken:
        raise FieldError(f"{name} adds {taken}, which the record has already")
    for path, field in fields.items():
        spec = add_field(spec, path, field)
    return spec


def with_axis(record: Record, paths: Iterable[str], size: int) -> Nest:
    """Returns the record's spec, with a new first axis of `size` on the leaves at `paths`."""
    changed = {}
    for path in paths:
        spec = record.spec_at(path)
        changed[path] = spec.replace(shape=(size, *spec.shape))
    return record.with_specs(changed)


def as_path(name: str, value: object) -> str:
    """Checks the setting `name` of a transform, which has to be the path of a field."""
    if not (isinstance(value, str) and value):
        raise FieldError(f"{name}: expected a path such as 'action', got {value!r:.80}")
    return value
