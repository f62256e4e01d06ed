"""`NStep` and `EpisodeReturn`, which sum discounted rewards over n steps or to an episode's end."""

import dataclasses
import math
from typing import ClassVar

from alfbuf import nest
from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.engine.plan import (
    UNBOUNDED,
    AfterSteps,
    Discount,
    Node,
    Setting,
    Steps,
    Sum,
    real_dtype,
)
from alfbuf.errors import DTypeError, FieldError, InvalidValueError
from alfbuf.nest.fields import has_field, is_dotted
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import built_in
from alfbuf.replay.transforms.next_observation import next_paths, require_matching_next
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    Transform,
    with_fields,
    wrong_order_error,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_fraction, as_length
from alfbuf.store.record import Record, is_within


@built_in
@dataclasses.dataclass
class NStep(PlannedTransform):
    """Makes transitions over `n` steps, or over fewer at an episode's end.

    It replaces the reward with the discounted sum of the steps' rewards. It adds the observation
    after the last of the steps, as the next observation. It also adds ``discount``, which is
    ``gamma ** steps``, or 0 after a termination. The reward and the discount are float32, or
    float64 if the stored reward is. ``terminated`` and ``truncated`` are those of the last step.

    Only `Map` may follow it in a buffer's transforms.

    Args:
        n: the most steps to sum. 1 gives plain transitions.
        gamma: the discount for each step, from 0 to 1. You can assign it later.

    Raises:
        InvalidValueError: if an argument is out of range. A buffer also refuses a spec that lacks
            the observation or the reward, or that already has a field that this adds.
    """

    n: int
    gamma: float

    reads_next = True
    _CHECKS: ClassVar = {"n": as_length, "gamma": as_fraction}
    ADJUSTABLE = ("gamma",)

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        # The last step is n - 1 rows ahead. Its next observation is in its own row, or the next.
        ahead = self.n - 1 if episodes.stores_next else self.n
        return 0, ahead

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        reward = _spec_of_summed_reward(record, episodes)
        added = {"discount": reward.replace(shape=())}
        observation = episodes.field(record, "observation").spec
        require_matching_next(record, episodes, episodes.observation)
        if not episodes.stores_next:
            key = episodes.next_observation
            if key in added or has_field(spec, key) or is_within(key, episodes.observation):
                raise FieldError(f"NStep adds {key!r}, which the record has already")
            if is_dotted(spec, episodes.observation):  # Flat keys get flat keys beside them.
                added |= {f"{key}.{name}": part for name, part in observation.items()}
            else:
                added[key] = observation
        return nest.set_field(with_fields(self, spec, added), episodes.reward, reward)

    def to_nodes(self, source: Source, stage: Stage) -> Source:
        record = stage.record
        episodes = stage.episodes
        steps = Steps(self.n, Setting(self, "gamma"), _changed_terminated(source, stage))
        # Each leaf of the next observation is read from an input leaf, `shift` rows after the last
        # of the steps.
        if episodes.stores_next:
            input_path_of = {path: path for path in record.paths_in(episodes.next_observation)}
            shift = 0
        else:
            next_path_of = next_paths(record, episodes)
            input_path_of = {next_path: path for path, next_path in next_path_of.items()}
            shift = 1

        def node(path: str) -> Node:
            if path == episodes.reward:
                return Sum(source(path), steps)
            if path == "discount":
                return Discount(steps, _spec_of_summed_reward(record, episodes).dtype)
            if path in (episodes.terminated, episodes.truncated) and self.n > 1:
                return AfterSteps(source(path), steps, shift=0)
            if path in input_path_of:
                return AfterSteps(source(input_path_of[path]), steps, shift)
            return source(path)

        return node

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        raise wrong_order_error(self, later, "NStep must be the last")


@built_in
@dataclasses.dataclass
class EpisodeReturn(PlannedTransform):
    """Adds ``discounted_return``: the discounted sum of rewards from a row to its episode's end.

    The sum has the reward's shape. It is float32, or float64 if the reward is. Only the rows of
    episodes that are closed and not cut are valid anchors. The work for a sample grows with the
    length of its episode.

    Args:
        gamma: the discount for each step, from 0 to 1. You can assign it later.

    Raises:
        InvalidValueError: if `gamma` is out of range.
    """

    gamma: float

    keeps_flags = True
    _CHECKS: ClassVar = {"gamma": as_fraction}
    ADJUSTABLE = ("gamma",)

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        return 0, math.inf

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        summed = _spec_of_summed_reward(Record(spec), episodes)
        return with_fields(self, spec, {"discounted_return": summed})

    def to_nodes(self, source: Source, stage: Stage) -> Source:
        steps = Steps(
            UNBOUNDED,
            Setting(self, "gamma"),
            _changed_terminated(source, stage),
            takes_last=not stage.episodes.has_final_rows,
        )
        summed = Sum(source(stage.episodes.reward), steps)
        return lambda path: summed if path == "discounted_return" else source(path)


def _changed_terminated(source: Source, stage: Stage) -> Node | None:
    """Returns the node of `terminated` if an earlier transform may have changed that, or else None.

    With None, the engine takes the stored flags from its episode index, which is quicker.
    """
    return None if stage.keeps_flags else source(stage.episodes.terminated)


def _spec_of_summed_reward(record: Record, episodes: Episodes) -> TensorSpec:
    """Returns the spec of a discounted sum of rewards, or raises if they cannot be summed."""
    reward = episodes.field(record, "reward").spec
    if not isinstance(reward, TensorSpec) or is_ragged_or_text(reward):
        raise InvalidValueError(f"field {episodes.reward!r} must be one tensor, got {reward}")
    if reward.dtype.is_complex:
        raise DTypeError(f"field {episodes.reward!r} must be real, got {reward.dtype}")
    return TensorSpec(reward.shape, real_dtype(reward.dtype))
