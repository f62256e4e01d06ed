"""`Normalize`, which scales fields by their standard deviation, their range or their quantiles."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import ClassVar

from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.engine.plan import Node, Scaled, real_dtype
from alfbuf.errors import DTypeError, FormatError, InvalidValueError, StructureError
from alfbuf.nest.records import is_sequence
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.moments import Moments, Place, are_plausible
from alfbuf.replay.part import State, built_in
from alfbuf.replay.transforms.hindsight import Hindsight
from alfbuf.replay.transforms.next_observation import (
    is_in_next_observation,
    next_paths,
    require_matching_next,
    stored_next_paths,
)
from alfbuf.replay.transforms.scales import as_mode, as_scales, flat_scales
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    Transform,
    wrong_order_error,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_number
from alfbuf.store.record import Record, is_within
from alfbuf.store.schema import Entry

_STATE_PREFIX = "normalize_"  # begins the names of the arrays that hold running statistics


def _as_paths(name: str, value: object) -> tuple[str, ...]:
    if type(value) is str:
        return (value,)
    paths = tuple(value) if isinstance(value, Sequence) and is_sequence(value) else ()
    if not (paths and all(type(path) is str for path in paths)):
        raise InvalidValueError(f"{name} must be a path or a list of paths, got {value!r}")
    return paths


def _as_positive(name: str, value: object) -> float:
    number = as_number(name, value)
    if number == 0:
        raise InvalidValueError(f"{name} must be more than 0")
    return number


def _as_clip(name: str, value: object) -> float | None:
    if isinstance(value, str):
        raise DTypeError(f"{name} must be a number, got {value!r:.80}. A mode goes in mode=")
    return None if value is None else _as_positive(name, value)


@built_in
@dataclasses.dataclass
class Normalize(PlannedTransform):
    """Scales each number in some fields to ``(x - center) / spread``.

    The results are float32, or float64 if the field is. A field of the observation is scaled in the
    next observation too, by the same statistics. List this transform first, or straight after
    `Hindsight`.

    Without `statistics`, the buffer keeps running ones. Each batch first counts the steps that were
    written since the last batch, so a step that is overwritten before that is left out. So are
    final rows, NaN and numbers beyond 1e100.

    Args:
        fields: the path of the field to scale, or a list of paths.
        clip: results are clipped to the range from ``-clip`` to ``clip``. None clips nothing.
        min_std: a number whose spread is less than this is divided by this instead.
        mode: ``"standard"`` takes the mean and the standard deviation. ``"range"`` maps the least
            value to -1 and the largest to 1. ``"quantile"`` does that with the lowest and highest
            of the quantiles in `statistics`, which it needs. Where those lie too close together for
            `min_std`, it takes the range.
        statistics: fixed statistics, as a buffer's or a reader's `statistics` returns them. For a
            leaf you may also give a dict with what the mode needs: "mean" and "std", "min" and
            "max", or "quantiles". Those values broadcast to the leaf's shape. The attribute keeps
            only the centers and spreads that the mode makes of them.
        achieved_goal: the path of the achieved goal. If both goals are among the fields, they share
            their statistics, so that a goal that is reached still equals the one that was set.
            Fixed statistics are then those of the achieved goal.
        desired_goal: the path of the desired goal.

    Raises:
        InvalidValueError: if an argument is out of range, if the mode is "quantile" and there are
            no `statistics`, or if those are not finite. A buffer also refuses to scale a flag,
            text, a ragged field or complex numbers.
        FieldError: if `statistics` has nothing that the mode can use for the fields.
    """

    fields: str | Sequence[str] = "observation"
    clip: float | None = 5.0
    min_std: float = 0.01
    _: dataclasses.KW_ONLY
    mode: str = "standard"
    statistics: Nest = dataclasses.field(default=None, repr=False)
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
            scales = as_scales(self.statistics, self.fields, self.mode, self.min_std)
            vars(self)["statistics"] = scales  # A second plain assignment would be refused.
        elif self.mode == "quantile":
            raise InvalidValueError(
                "a buffer keeps no running quantiles. Read it through buffer.reader(transforms="
                "[Normalize(fields, mode='quantile', statistics=buffer.statistics(fields))])"
            )

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        scaled = {}
        for path in self.scaled_paths(record, episodes):
            if path in record.indices:
                leaf = record.spec_at(path)
                scaled[path] = TensorSpec(leaf.shape, real_dtype(leaf.dtype))
        return record.with_specs(scaled)

    def to_nodes(self, source: Source, stage: Stage) -> Source:
        statistics = self.moments(stage.record, stage.episodes).statistics
        places = self.scaled_paths(stage.record, stage.episodes)

        def node(path: str) -> Node:
            if path in places:
                return Scaled(source(path), statistics, places[path].indices, self.clip)
            return source(path)

        return node

    def moments(self, record: Record, episodes: Episodes) -> Moments:
        """Checks the fields, and returns how a buffer lays out their statistics.

        Args:
            record: the buffer's fields.
            episodes: the buffer's layout.
        """
        groups = self._groups(record, episodes)
        # The name depends on the fields and the mode. So a file that is loaded with other ones has
        # no arrays of this name, and its steps are counted afresh.
        is_range = self.mode == "range"
        checksum = zlib.crc32(ascii(list(groups.values())).encode())
        name = f"{_STATE_PREFIX}{'range_' if is_range else ''}{checksum:08x}"
        fixed = None
        if self.statistics is not None:
            fixed = flat_scales(self.statistics, record, list(groups), self.min_std)
        return Moments(name, record, list(groups.values()), self.min_std, is_range, fixed)

    def scaled_paths(self, record: Record, episodes: Episodes) -> dict[str, Place]:
        """Returns, for the path of each leaf that is scaled, where its statistics lie.

        It includes the leaves of the next observation, whether or not that is stored.

        Args:
            record: the buffer's fields.
            episodes: the buffer's layout.
        """
        places = self.moments(record, episodes).places
        next_path_of = next_paths(record, episodes)
        next_places = {next_path_of[path]: places[path] for path in places if path in next_path_of}
        return next_places | places

    def entries_for(self, record: Record, episodes: Episodes | None, envs: int) -> dict[str, Entry]:
        assert episodes is not None  # The pipeline has refused a buffer without them.
        return self.moments(record, episodes).entries(envs)

    def check_state(self, state: State) -> None:
        if not are_plausible(state, _STATE_PREFIX, is_range=self.mode == "range"):
            raise FormatError("the statistics of Normalize make no sense")

    def check_order(self, before: Sequence[Transform], episodes: Episodes) -> None:
        for earlier in before:
            if isinstance(earlier, Normalize):
                raise InvalidValueError("list Normalize once: it takes several fields")
            if not isinstance(earlier, Hindsight):
                raise wrong_order_error(
                    earlier, self, "its statistics are those of the stored rows"
                )

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        if isinstance(later, Hindsight):
            raise wrong_order_error(self, later, "or reward_fn would get scaled goals")

    def _groups(self, record: Record, episodes: Episodes) -> dict[str, list[str]]:
        """Checks the leaves to scale, and puts those that share their statistics into one group.

        A leaf of the desired goal joins that of the achieved goal, whose path is the group's key.
        Every other leaf is a group by itself, under its own path.
        """
        paths = {path for field in self.fields for path in record.part(field).paths}
        if not paths:
            raise InvalidValueError(f"Normalize found no leaf in {[*self.fields]}")
        stored_next = stored_next_paths(record, episodes, paths)
        groups: dict[str, list[str]] = {}
        for path in sorted(paths):
            _require_scalable(record, episodes, path)
            if path in stored_next and stored_next[path] not in paths:
                _require_scalable_as_next(record, path, stored_next[path])
            key = path
            if is_within(path, self.desired_goal):
                achieved = self.achieved_goal + path.removeprefix(self.desired_goal)
                if achieved in paths:
                    record.require_alike(path, achieved)
                    key = achieved
            groups.setdefault(key, []).append(path)
        return groups


def _require_scalable(record: Record, episodes: Episodes, path: str) -> None:
    spec = record.spec_at(path)
    if is_ragged_or_text(spec):
        raise DTypeError(f"Normalize cannot scale {path!r}, which is text or ragged")
    if spec.dtype.is_complex or path in (episodes.terminated, episodes.truncated):
        raise DTypeError(f"Normalize cannot scale {path!r}, a flag or a complex number")
    if episodes.stores_next and is_in_next_observation(record, episodes, path):
        raise InvalidValueError(
            f"Normalize scales {path!r} along with the observation: name only that"
        )
    require_matching_next(record, episodes, path)


def _require_scalable_as_next(record: Record, path: str, next_path: str) -> None:
    """Raises unless the stored leaf at `next_path` can be scaled by the statistics of `path`."""
    spec = record.spec_at(next_path)
    if is_ragged_or_text(spec) or spec.dtype.is_complex or spec.shape != record.spec_at(path).shape:
        raise StructureError(
            f"Normalize would scale {next_path!r} as the next value of {path!r}, which needs real "
            f"numbers of the same shape, got {spec}. Episodes(..., next_observation=) can name "
            "another field"
        )
