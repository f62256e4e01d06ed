"""A user's transform as nodes of a plan.

In the layout "transitions" the next observation is stored apart. It still has to come out as in the
other layouts, where it is the observation one row on. So unless the transform changes that field
itself, it is asked for the observation one row on, and is shown the stored next observation there.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from alfbuf import nest
from alfbuf.byte_specs import is_object
from alfbuf.engine.plan import Check, Computed
from alfbuf.engine.reading import HERE, Reading
from alfbuf.errors import DTypeError, InvalidValueError, OutOfRangeError, ShapeError
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Rows,
    Source,
    Stage,
    Transform,
    next_paths,
)
from alfbuf.store import tensors
from alfbuf.store.inputs import as_integers
from alfbuf.store.record import Record
from alfbuf.store.schema import HANDLE
from alfbuf.system.memory import Array

# Checking `keeps_flags` takes a fifth of a batch's time, so it is done once in so many batches.
_FLAG_CHECK_PERIOD = 16


class _Promise(NamedTuple):
    """What a transform has declared: its `output_spec`, its `reach` and `keeps_flags`."""

    record: Record
    behind: float
    ahead: float
    keeps_flag: bool


def lower(
    transform: Transform, source: Source, stage: Stage, given: Record
) -> tuple[Record, Source, list[Check]]:
    """The record after `transform`, whose `output_spec` gave the record `given`; and its nodes."""
    episodes = stage.episodes
    record = given
    observation = episodes.observation
    following = episodes.next_observation
    has_twins = episodes.stores_next and stage.record.are_alike(observation, following)
    if has_twins and _lacks_change(stage.record, given, observation, following):
        record = Record(nest.set_field(given.spec, following, given.part(observation).spec))
    has_twins = has_twins and record.are_alike(observation, following)

    twins = next_paths(record, episodes) if has_twins else {}
    originals = {twin: path for path, twin in twins.items()}

    promise = _Promise(record, *transform.reach(episodes), _keeps_flag(transform, stage, record))

    batches = itertools.count()

    def bind(reading: Reading) -> _Bound:
        return reading.once(value, lambda: _Bound(transform, source, stage, promise, reading))

    def check_flag(reading: Reading) -> None:
        if next(batches) % _FLAG_CHECK_PERIOD == 0:
            bind(reading).check_flag()

    def value(path: str, reading: Reading, offsets: Array) -> torch.Tensor:
        bound = bind(reading)
        if path in originals:
            return bound.read_following(path, originals[path], offsets, record is given)
        return bound.read(path, offsets)

    checks: list[Check] = [check_flag] if promise.keeps_flag else []
    return record, lambda path: Computed(functools.partial(value, path)), checks


def has_flag(record: Record, episodes: Episodes) -> bool:
    """Whether `terminated` is still there, as one bool."""
    return record.shapes(episodes.terminated) == [("", (), torch.bool)]


def _keeps_flag(transform: Transform, stage: Stage, after: Record) -> bool:
    episodes = stage.episodes
    return transform.keeps_flags and has_flag(stage.record, episodes) and has_flag(after, episodes)


def _lacks_change(before: Record, after: Record, observation: str, following: str) -> bool:
    """Whether a transform changed the spec of the observation, and left that of the next one."""
    is_changed = after.shapes(observation) not in ([], before.shapes(observation))
    return is_changed and after.shapes(following) == before.shapes(following)


class _Bound:
    """A transform that is bound to one batch, and held to its promise."""

    def __init__(
        self,
        transform: Transform,
        source: Source,
        stage: Stage,
        promise: _Promise,
        reading: Reading,
    ) -> None:
        stage = stage._replace(keeps_flags=stage.keeps_flags and transform.keeps_flags)
        self._source = source
        self._reading = reading
        self._rows = Rows(reading, stage)
        self._promise = promise
        self._name = type(transform).__name__
        self._twins = next_paths(stage.record, stage.episodes)
        self._last_read: Any = None
        self._newest: Array | None = None  # beyond these offsets, observations are next ones
        self._asked = HERE  # the offsets at which the transform is being read
        # A window's rows all read the goal of its anchor.
        has_goals = isinstance(transform, PlannedTransform) and transform.relabelling() is not None
        self._to_anchor = self._rows.width - 1 if has_goals else 0
        self._transform = transform

    def _read(self, path: str, offsets: Array) -> torch.Tensor:
        reading = self._reading
        bind = self._transform.bind
        # The reading keeps it. Here it would make a cycle, which would keep the store open.
        read = reading.once(self, lambda: bind(self._read_in_reach, self._rows, reading.rng))
        self._asked = offsets
        values = read(path, offsets)
        if not isinstance(values, torch.Tensor):
            raise DTypeError(f"field {path!r}: {self._name} gave {type(values)}, not a tensor")
        spec = self._promise.record.spec_at(path)
        shape = (len(self._rows.positions), offsets.shape[1], *spec.shape)
        dtype = spec.dtype
        if is_object(spec):  # which passes through as a handle
            shape = shape + HANDLE.shape
            dtype = HANDLE.dtype
        if values.shape != shape or values.dtype is not dtype:
            raise ShapeError(
                f"field {path!r}: the output_spec of {self._name} promises {dtype} of shape "
                f"{shape}, and it gave {values.dtype} of shape {tuple(values.shape)}"
            )
        return values

    def check_flag(self) -> None:
        """Raises if the transform changes `terminated` at the batch's own rows."""
        path = self._rows.episodes.terminated
        stored = self._reading.value(self._source(path), HERE)
        if not _have_same_bits(self._read(path, HERE), stored):
            raise InvalidValueError(
                f"{self._name} changed {path!r}, so it must have keeps_flags = False"
            )

    def read(self, path: str, offsets: Array) -> torch.Tensor:
        """A copy, since later steps write in place, which a tensor that is kept would not bear."""
        return tensors.dense_copy(self._read(path, offsets))

    def read_following(
        self, path: str, original: str, offsets: Array, may_be_changed: bool
    ) -> torch.Tensor:
        """A leaf of the stored next observation, whose path in the observation is `original`."""
        rows = self._rows
        if may_be_changed:
            values = self._read(path, offsets)
            is_passed_on = values is self._last_read
            if not (is_passed_on and _have_same_bits(values, self._read_source(path, offsets))):
                return tensors.dense_copy(values)
        columns = rows.clip(offsets).T[..., None]
        last = rows.last
        parts = []
        try:
            rows.last = last + 1
            for self._newest in columns:
                parts.append(self.read(original, self._newest + 1))
        finally:
            rows.last = last
            self._newest = None
        return tensors.concatenate(parts, 1)

    def _read_in_reach(self, path: str, offsets: Array) -> torch.Tensor:
        """The `read` that the transform gets."""
        if offsets is not HERE:
            offsets = as_integers("offsets", offsets)
            count = len(self._rows.positions)
            if offsets.ndim != 2 or len(offsets) not in (1, count):
                raise ShapeError(f"offsets are [{count}, k] or [1, k], got {offsets.shape}")
            if offsets is not self._asked:
                self._check_reach(path, offsets)
        return self._read_source(path, offsets)

    def _check_reach(self, path: str, offsets: Array) -> None:
        """A row that is out of reach may not be stored yet, or any more."""
        (lowest, highest), (low, high) = _range_of(offsets), _range_of(self._asked)
        behind = low - lowest - self._to_anchor
        ahead = highest - high - self._to_anchor
        declared = self._promise.behind, self._promise.ahead
        if behind > declared[0] or ahead > declared[1]:
            needed = max(behind, declared[0]), max(ahead, declared[1])
            raise OutOfRangeError(
                f"{self._name} read {path!r} beyond its reach of {declared} rows behind and ahead: "
                f"its reach() must give at least {needed}"
            )

    def _read_source(self, path: str, offsets: Array) -> torch.Tensor:
        reading = self._reading
        values = reading.value(self._source(path), offsets)
        if self._newest is not None and (twin := self._twins.get(path)):
            following = reading.value(self._source(twin), offsets - 1)
            values = tensors.assign(values, offsets > self._newest, following)
        self._last_read = values
        return values


def _range_of(offsets: Array) -> tuple[int, int]:
    """The lowest and the highest of some offsets and 0."""
    if offsets is HERE or not offsets.size:
        return 0, 0
    # These take a third of the time of `min` and `max`.
    return min(offsets.item(offsets.argmin()), 0), max(offsets.item(offsets.argmax()), 0)


def _have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return tensors.as_array(one).tobytes() == tensors.as_array(other).tobytes()
