"""A user's transform as nodes of a plan.

In the layout "transitions" the next observation is stored apart. It still has to come out as in the
other layouts, where it is the observation one row on. So unless the transform changes that field
itself, it is asked for the observation one row on, and is shown the stored next observation there.
"""

import functools
from typing import Any

import torch

from alfbuf import nest
from alfbuf.engine.plan import Computed
from alfbuf.engine.reading import HERE, Reading
from alfbuf.errors import DTypeError, ShapeError
from alfbuf.replay.transforms.transform import Rows, Source, Stage, Transform, next_paths
from alfbuf.store import tensors
from alfbuf.store.inputs import as_integers
from alfbuf.store.record import Record
from alfbuf.system.memory import Array


def lower(
    transform: Transform, source: Source, stage: Stage, given: Record
) -> tuple[Record, Source]:
    """The record after `transform`, whose `output_spec` gave the record `given`; and its nodes."""
    episodes, record = stage.episodes, given
    observation, following = episodes.observation, episodes.next_observation
    has_twins = episodes.stores_next and stage.record.are_alike(observation, following)
    if has_twins and _lacks_change(stage.record, given, observation, following):
        record = Record(nest.set_field(given.spec, following, given.part(observation).spec))
    has_twins = has_twins and record.are_alike(observation, following)

    twins = next_paths(record, episodes) if has_twins else {}
    originals = {twin: path for path, twin in twins.items()}

    def value(path: str, reading: Reading, offsets: Array) -> torch.Tensor:
        bound = reading.once(value, lambda: _Bound(transform, source, stage, reading))
        if path in originals:
            return bound.read_following(path, originals[path], offsets, record is given)
        return bound.read(path, offsets)

    return record, lambda path: Computed(functools.partial(value, path))


def _lacks_change(before: Record, after: Record, observation: str, following: str) -> bool:
    """Whether a transform changed the spec of the observation, and left that of the next one."""
    is_changed = after.shapes(observation) not in ([], before.shapes(observation))
    return is_changed and after.shapes(following) == before.shapes(following)


class _Bound:
    """A transform that is bound to one batch."""

    def __init__(
        self, transform: Transform, source: Source, stage: Stage, reading: Reading
    ) -> None:
        stage = stage._replace(keeps_flags=stage.keeps_flags and transform.keeps_flags)
        self._source, self._reading, self._rows = source, reading, Rows(reading, stage)
        self._last_read: Any = None
        self._newest: Array | None = None  # beyond these offsets, observations are next ones
        self._transform = transform
        self._twins = next_paths(stage.record, stage.episodes)

    def _read(self, path: str, offsets: Array) -> torch.Tensor:
        reading, bind = self._reading, self._transform.bind
        read = reading.once(self, lambda: bind(self._read_source, self._rows, reading.rng))
        return read(path, offsets)

    def read(self, path: str, offsets: Array) -> torch.Tensor:
        """A copy, since later steps write in place, which a tensor that is kept would not bear."""
        return _own_copy(path, self._read(path, offsets))

    def read_following(
        self, path: str, original: str, offsets: Array, may_be_changed: bool
    ) -> torch.Tensor:
        """A leaf of the stored next observation, whose path in the observation is `original`."""
        rows = self._rows
        if may_be_changed:
            values = self._read(path, offsets)
            is_passed_on = values is self._last_read
            if not (is_passed_on and _have_same_bits(values, self._read_source(path, offsets))):
                return _own_copy(path, values)
        columns, last, parts = rows.clip(offsets).T[..., None], rows.last, []
        try:
            rows.last = last + 1
            for self._newest in columns:
                parts.append(self.read(original, self._newest + 1))
        finally:
            rows.last, self._newest = last, None
        return tensors.concatenate(parts, 1)

    def _read_source(self, path: str, offsets: Array) -> torch.Tensor:
        reading, count = self._reading, len(self._rows.positions)
        if offsets is not HERE:
            offsets = as_integers("offsets", offsets)
            if offsets.ndim != 2 or len(offsets) not in (1, count):
                raise ShapeError(f"offsets are [{count}, k] or [1, k], got {offsets.shape}")
        values = reading.value(self._source(path), offsets)
        if self._newest is not None and (twin := self._twins.get(path)):
            following = reading.value(self._source(twin), offsets - 1)
            values = tensors.assign(values, offsets > self._newest, following)
        self._last_read = values
        return values


def _own_copy(path: str, values: Any) -> torch.Tensor:
    if not isinstance(values, torch.Tensor):
        raise DTypeError(f"field {path!r}: a transform gave {type(values)}, not a tensor")
    return tensors.dense_copy(values)


def _have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return tensors.as_array(one).tobytes() == tensors.as_array(other).tobytes()
