"""Wraps a user's transform in plan nodes, and holds it to what it has declared.

Each leaf of its output becomes a `Computed` node, which calls the function that `bind` returned.

The layout "transitions" needs more. In the other layouts, the next observation is the observation
one row on, so it goes through the transform without any help. In "transitions" it is a field of its
own, but it has to come out the same. So unless the transform changes that field itself, it is asked
for the observation one row on. Where it then reads the observation of that row, it is given the
stored next observation of the row before.
"""

import functools
import itertools
from typing import NamedTuple

import torch

from alfbuf import nest
from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.engine.plan import Check, Computed, Node
from alfbuf.engine.reading import HERE, Reading
from alfbuf.errors import DTypeError, InvalidValueError, OutOfRangeError, ShapeError
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.next_observation import next_paths
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Read,
    Rows,
    Source,
    Stage,
    Transform,
)
from alfbuf.store import tensors
from alfbuf.store.inputs import as_integers
from alfbuf.store.record import Record
from alfbuf.store.schema import HANDLE
from alfbuf.system.memory import Array

# Checking `keeps_flags` takes a fifth of a batch's time, so it is done once in so many batches.
_FLAG_CHECK_PERIOD = 16


class _Declared(NamedTuple):
    """What a transform has declared: the fields of its `output_spec`, and its `reach`."""

    record: Record
    behind: float
    ahead: float


class UserNodes:
    """The nodes for the output of one transform that runs in Python.

    Args:
        source: the nodes of the transform's input.
        stage: the fields of that input.
        declared: the fields that the transform's `output_spec` gave.

    Attributes:
        record: the fields of the output. They are those that were declared, except that a stored
            next observation follows any change to the observation's spec.
    """

    def __init__(
        self, transform: Transform, source: Source, stage: Stage, declared: Record
    ) -> None:
        episodes = stage.episodes
        observation = episodes.observation
        next_observation = episodes.next_observation
        self.record = declared
        # A transform that ignores the next observation's spec cannot be making that field itself.
        self._may_make_next = True
        self._observation_path_of: dict[str, str] = {}
        if episodes.stores_next and stage.record.are_alike(observation, next_observation):
            if _changes_only_observation(stage.record, declared, episodes):
                new_spec = declared.part(observation).spec
                self.record = Record(nest.set_field(declared.spec, next_observation, new_spec))
                self._may_make_next = False
            if self.record.are_alike(observation, next_observation):
                for path, next_path in next_paths(self.record, episodes).items():
                    self._observation_path_of[next_path] = path

        behind, ahead = transform.reach(episodes)
        self._declared = _Declared(self.record, behind, ahead)
        self._transform = transform
        self._source = source
        self._stage = stage
        self._batch_numbers = itertools.count()

    def node(self, path: str) -> Node:
        """Returns the node for a leaf of `record`."""
        return Computed(functools.partial(self._read, path))

    def checks(self) -> list[Check]:
        """Returns the checks that the engine is to run for each batch."""
        episodes = self._stage.episodes
        if (
            self._transform.keeps_flags
            and has_terminated_flag(self._stage.record, episodes)
            and has_terminated_flag(self.record, episodes)
        ):
            return [self._check_flag_now_and_then]
        return []

    def _read(self, path: str, reading: Reading, offsets: Array) -> torch.Tensor:
        bound = self._bound_to(reading)
        if path not in self._observation_path_of:
            return bound.read(path, offsets)
        if self._may_make_next:
            changed = bound.read_if_changed(path, offsets)
            if changed is not None:
                return changed
        return bound.read_one_row_on(self._observation_path_of[path], offsets)

    def _check_flag_now_and_then(self, reading: Reading) -> None:
        if next(self._batch_numbers) % _FLAG_CHECK_PERIOD == 0:
            self._bound_to(reading).check_keeps_flag()

    def _bound_to(self, reading: Reading) -> "_BoundTransform":
        """Returns the one `_BoundTransform` that all leaves of a batch share."""

        def bind() -> _BoundTransform:
            return _BoundTransform(
                self._transform, self._source, self._stage, self._declared, reading
            )

        return reading.memo.once(self, bind)


def has_terminated_flag(record: Record, episodes: Episodes) -> bool:
    """Returns whether the record still has `terminated`, as one bool."""
    return record.shapes(episodes.terminated) == [("", (), torch.bool)]


def _changes_only_observation(before: Record, after: Record, episodes: Episodes) -> bool:
    """Returns whether a transform changed the spec of the observation, but not of the next one."""
    observation = after.shapes(episodes.observation)
    if not observation or observation == before.shapes(episodes.observation):
        return False
    return after.shapes(episodes.next_observation) == before.shapes(episodes.next_observation)


class _BoundTransform:
    """A user's transform for one batch. It checks both what the transform reads and what it gives.

    Offsets are ``[N, k]`` or ``[1, k]`` from the batch's N rows, and values are ``[N, k, *shape]``.
    """

    def __init__(
        self,
        transform: Transform,
        source: Source,
        stage: Stage,
        declared: _Declared,
        reading: Reading,
    ) -> None:
        stage = stage._replace(keeps_flags=stage.keeps_flags and transform.keeps_flags)
        self._transform = transform
        self._name = type(transform).__name__
        self._source = source
        self._declared = declared
        self._reading = reading
        self._rows = Rows(reading, stage)
        self._next_path_of = next_paths(stage.record, stage.episodes)
        # The offsets at which the transform is being asked for its output.
        self._asked_offsets = HERE
        # The tensor that the transform was last given.
        self._last_input: torch.Tensor | None = None
        # During `read_one_row_on`, the offsets ``[N, 1]`` of the steps that are being read.
        self._step_offsets: Array | None = None
        # Every row of a window reads the goal of its anchor, which may be a whole window away.
        has_goals = isinstance(transform, PlannedTransform) and transform.relabelling() is not None
        self._extra_reach = self._rows.width - 1 if has_goals else 0

    def read(self, path: str, offsets: Array) -> torch.Tensor:
        """Returns a leaf of the transform's output.

        It is a copy, because later nodes write to it in place, and the transform may keep its own.
        """
        return tensors.dense_copy(self._read_output(path, offsets))

    def read_if_changed(self, path: str, offsets: Array) -> torch.Tensor | None:
        """Returns what `read` does, or None if the transform only passes that leaf through."""
        values = self._read_output(path, offsets)
        # It may have changed its input in place, so the values are compared with a fresh read too.
        if values is self._last_input and _are_identical(values, self._read_input(path, offsets)):
            return None
        return tensors.dense_copy(values)

    def read_one_row_on(self, path: str, offsets: Array) -> torch.Tensor:
        """Returns a leaf of the output's observation as it is after each of the steps at `offsets`.

        This is for "transitions". The transform sees an episode that is one row longer, and gets
        stored next observations in place of the observations after the step.
        """
        rows = self._rows
        clipped = rows.clip(offsets)
        last = rows.last
        columns = []
        try:
            rows.last = last + 1
            for column in range(clipped.shape[1]):
                self._step_offsets = clipped[:, column, None]
                columns.append(self.read(path, self._step_offsets + 1))
        finally:
            rows.last = last
            self._step_offsets = None
        return tensors.concatenate(columns, 1)

    def check_keeps_flag(self) -> None:
        """Raises if the transform changes `terminated` at the batch's own rows."""
        path = self._rows.episodes.terminated
        before = self._reading.value(self._source(path), HERE)
        if not _are_identical(self._read_output(path, HERE), before):
            raise InvalidValueError(
                f"{self._name} changed {path!r}, so it must have keeps_flags = False"
            )

    def _read_output(self, path: str, offsets: Array) -> torch.Tensor:
        """Calls the function that the transform's `bind` returned, and checks the result's spec."""
        reading = self._reading

        def bind() -> Read:
            return self._transform.bind(self._checked_read_input, self._rows, reading.rng)

        # The reading keeps that function. Here it would make a cycle, and so hold the store open.
        read = reading.memo.once(self, bind)
        self._asked_offsets = offsets
        values = read(path, offsets)
        if not isinstance(values, torch.Tensor):
            raise DTypeError(f"field {path!r}: {self._name} gave {type(values)}, not a tensor")
        spec = self._declared.record.spec_at(path)
        shape = (len(self._rows.positions), offsets.shape[1], *spec.shape)
        dtype = spec.dtype
        if is_ragged_or_text(spec):  # Text and ragged values pass through a transform as handles.
            shape = shape + HANDLE.shape
            dtype = HANDLE.dtype
        if values.shape != shape or values.dtype is not dtype:
            raise ShapeError(
                f"field {path!r}: the output_spec of {self._name} promises {dtype} of shape "
                f"{shape}, and it gave {values.dtype} of shape {tuple(values.shape)}"
            )
        return values

    def _checked_read_input(self, path: str, offsets: Array) -> torch.Tensor:
        """Checks the offsets, and reads the input there. This is the `read` that `bind` gets."""
        if offsets is not HERE:
            offsets = as_integers("offsets", offsets)
            count = len(self._rows.positions)
            if offsets.ndim != 2 or len(offsets) not in (1, count):
                raise ShapeError(f"offsets are [{count}, k] or [1, k], got {offsets.shape}")
            if offsets is not self._asked_offsets:
                self._check_reach(path, offsets)
        return self._read_input(path, offsets)

    def _check_reach(self, path: str, offsets: Array) -> None:
        """Raises for a read beyond the declared reach, where rows may not be stored."""
        lowest_read, highest_read = _range_of(offsets)
        lowest_asked, highest_asked = _range_of(self._asked_offsets)
        behind = lowest_asked - lowest_read - self._extra_reach
        ahead = highest_read - highest_asked - self._extra_reach
        declared = self._declared
        if behind > declared.behind or ahead > declared.ahead:
            needed = max(behind, declared.behind), max(ahead, declared.ahead)
            raise OutOfRangeError(
                f"{self._name} read {path!r} beyond its reach of {declared.behind, declared.ahead} "
                f"rows behind and ahead: its reach() must give at least {needed}"
            )

    def _read_input(self, path: str, offsets: Array) -> torch.Tensor:
        """Reads a leaf of what the transforms before this one give."""
        reading = self._reading
        values = reading.value(self._source(path), offsets)
        if self._step_offsets is not None and path in self._next_path_of:
            stored_next = reading.value(self._source(self._next_path_of[path]), offsets - 1)
            values = tensors.assign(values, offsets > self._step_offsets, stored_next)
        self._last_input = values
        return values


def _range_of(offsets: Array) -> tuple[int, int]:
    """Returns the lowest and the highest of some offsets, where 0 always counts among them."""
    if offsets is HERE or not offsets.size:
        return 0, 0
    # `argmin` and `argmax` take a third of the time of `min` and `max`.
    lowest = offsets.item(offsets.argmin())
    highest = offsets.item(offsets.argmax())
    return min(lowest, 0), max(highest, 0)


def _are_identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares two tensors bit by bit, so that a NaN equals itself."""
    return tensors.as_array(one).tobytes() == tensors.as_array(other).tobytes()
