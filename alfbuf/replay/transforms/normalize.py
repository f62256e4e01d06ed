"""Fields scaled by their mean and standard deviation, their range or their quantiles."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar

from alfbuf.byte_specs import is_object
from alfbuf.engine.plan import Node, Scaled, real_dtype
from alfbuf.errors import DTypeError, FormatError, InvalidValueError, StructureError
from alfbuf.nest.records import is_sequence
from alfbuf.nest.structure import Nest
from alfbuf.replay import moments
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.moments import Moments, Place
from alfbuf.replay.part import State
from alfbuf.replay.transforms.hindsight import Hindsight
from alfbuf.replay.transforms.scales import as_mode, flat_scales, scales_in
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    Transform,
    check_next_observation,
    next_paths,
    refuse_order,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_number
from alfbuf.store.record import Record, is_within
from alfbuf.store.schema import Entry

_STATE = "normalize_"


def _as_paths(name: str, value: Any) -> tuple[str, ...]:
    paths = [value] if isinstance(value, str) else value
    if not (is_sequence(paths) and paths and all(type(p) is str for p in paths)):
        raise InvalidValueError(f"{name} must be a path or a list of paths, got {value!r}")
    return tuple(paths)


def _as_positive(name: str, value: Any) -> float:
    if not (number := as_number(name, value)):
        raise InvalidValueError(f"{name} must be more than 0")
    return number


def _as_clip(name: str, value: Any) -> float | None:
    if isinstance(value, str):
        raise DTypeError(f"{name} must be a number, got {value!r:.80}. A mode goes in mode=")
    return None if value is None else _as_positive(name, value)


def _check_stored_twin(record: Record, path: str, twin: str) -> None:
    """In any layout, a field with the name of a next value is scaled as one, so it must fit."""
    spec = record.spec_at(twin)
    if is_object(spec) or spec.dtype.is_complex or spec.shape != record.spec_at(path).shape:
        raise StructureError(
            f"Normalize would scale {twin!r} as the next value of {path!r}, which needs real "
            f"numbers of the same shape, got {spec}. Episodes(..., next_observation=) can name "
            "another field"
        )


@dataclasses.dataclass
class Normalize(PlannedTransform):
    """Gives ``(x - center) / spread`` for each number in `fields`, as float32, or float64 if it is.

    Without `statistics`, the buffer keeps running ones. Each batch first counts the steps written
    since the last, so a step that is overwritten before that is left out, as are final rows, NaN
    and numbers beyond 1e100. A field's next value uses the field's statistics. List it first, or
    straight after `Hindsight`.

    Args:
        fields: a path, or several.
        clip: the largest value to give, either way; or None.
        min_std: a number whose spread is less is divided by this.
        mode: ``"standard"`` takes the mean and the standard deviation. ``"range"`` maps the least
            value to -1 and the largest to 1. ``"quantile"`` does that with the lowest and highest
            of the quantiles in `statistics`, which it needs. Where those lie too close for
            `min_std`, it takes the range.
        statistics: fixed ones, as a buffer's or a reader's `statistics` gives them. A leaf may
            also have a dict with those of their names that the mode needs, whose values broadcast
            to its shape. The attribute keeps only what the mode takes of them.
        achieved_goal: if this and `desired_goal` are both among the fields, they share their
            statistics, so that a goal that is reached still equals the one that was set. Fixed
            statistics are those of the achieved goal.
    """

    fields: str | Sequence[str] = "observation"
    clip: float | None = 5.0
    min_std: float = 0.01
    _: dataclasses.KW_ONLY
    mode: str = "standard"
    statistics: Any = dataclasses.field(default=None, repr=False)
    achieved_goal: str = "observation.achieved_goal"
    desired_goal: str = "observation.desired_goal"

    keeps_flags = True
    _CHECKS: ClassVar = {
        "fields": _as_paths,
        "clip": _as_clip,
        "mode": as_mode,
        "min_std": _as_positive,
    }

    def __post_init__(self) -> None:
        _as_paths("each goal", [self.achieved_goal, self.desired_goal])
        if self.statistics is not None:
            vars(self)["statistics"] = scales_in(
                self.statistics, self.fields, self.mode, self.min_std
            )
        elif self.mode == "quantile":
            raise InvalidValueError(
                "a buffer keeps no running quantiles. Read it through buffer.reader(transforms="
                "[Normalize(fields, mode='quantile', statistics=buffer.statistics(fields))])"
            )

    def moments(self, record: Record, episodes: Episodes) -> Moments:
        """Where a buffer with this record keeps the statistics."""
        chosen = {path for field in self.fields for path in record.part(field).paths}
        if not chosen:
            raise InvalidValueError(f"Normalize found no leaf in {[*self.fields]}")
        twins = next_paths(record, episodes)
        groups: dict[str, list[str]] = {}
        for path in sorted(chosen):
            dtype = record.specs[record.indices[path]].dtype
            if is_object(record.specs[record.indices[path]]):
                raise DTypeError(f"Normalize cannot scale {path!r}, which is text or ragged")
            if dtype.is_complex or path in (episodes.terminated, episodes.truncated):
                raise DTypeError(f"Normalize cannot scale {path!r}, a flag or a complex number")
            if episodes.stores_next and path in record.paths_in(episodes.next_observation):
                raise InvalidValueError(
                    f"Normalize scales {path!r} along with the observation: name only that"
                )
            check_next_observation(record, episodes, path)
            twin = twins.get(path)
            if twin is not None and twin in record.indices and twin not in chosen:
                _check_stored_twin(record, path, twin)
            achieved = self.achieved_goal + path.removeprefix(self.desired_goal)
            is_goal = is_within(path, self.desired_goal) and achieved in chosen
            if is_goal:
                record.require_alike(path, achieved)
            groups.setdefault(achieved if is_goal else path, []).append(path)
        # A file that is loaded with other fields or mode finds no such name, and so counts afresh.
        is_range = self.mode == "range"
        name = f"{_STATE}{'range_' * is_range}{zlib.crc32(ascii([*groups.values()]).encode()):08x}"
        fixed = None
        if self.statistics is not None:
            fixed = flat_scales(self.statistics, record, [*groups], self.min_std)
        return Moments(name, record, [*groups.values()], self.min_std, is_range, fixed)

    def scaled_paths(self, record: Record, episodes: Episodes) -> dict[str, Place]:
        """The part of the statistics for each leaf, and for its next value, stored or not."""
        places = self.moments(record, episodes).places
        twins = next_paths(record, episodes)
        return {twins[path]: place for path, place in places.items() if path in twins} | places

    def entries_for(self, record: Record, episodes: Episodes, envs: int) -> dict[str, Entry]:
        return self.moments(record, episodes).entries(envs)

    def check_state(self, state: State) -> None:
        if not moments.make_sense(state, _STATE, self.mode == "range"):
            raise FormatError("the statistics of Normalize make no sense")

    def check_order(self, before: Sequence[Transform], episodes: Episodes) -> None:
        for earlier in before:
            if isinstance(earlier, Normalize):
                raise InvalidValueError("list Normalize once: it takes several fields")
            if not isinstance(earlier, Hindsight):
                raise refuse_order(earlier, self, "its statistics are those of the stored rows")

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        if isinstance(later, Hindsight):
            raise refuse_order(self, later, "or reward_fn would get scaled goals")

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        scaled = {}
        for path in self.scaled_paths(record, episodes).keys() & record.indices.keys():
            leaf = record.spec_at(path)
            scaled[path] = TensorSpec(leaf.shape, real_dtype(leaf.dtype))
        return record.with_specs(scaled)

    def lower(self, source: Source, stage: Stage) -> Source:
        statistics = self.moments(stage.record, stage.episodes).statistics
        places = self.scaled_paths(stage.record, stage.episodes)

        def normalized(path: str) -> Node:
            if path not in places:
                return source(path)
            return Scaled(source(path), statistics, places[path].run, self.clip)

        return normalized
