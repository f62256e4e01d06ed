"""Discounted sums of rewards: over n steps, or to the episode's end."""

import dataclasses
import math
from typing import ClassVar

import torch

from alfbuf import nest
from alfbuf.byte_specs import is_object
from alfbuf.engine.plan import UNBOUNDED, AfterSteps, Discount, Node, Setting, Steps, Sum
from alfbuf.errors import DTypeError, FieldError, InvalidValueError
from alfbuf.nest.fields import has_field, is_dotted
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    Transform,
    check_next_observation,
    next_paths,
    refuse_order,
    with_fields,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_fraction, as_length
from alfbuf.store.record import Record, is_within


@dataclasses.dataclass
class NStep(PlannedTransform):
    """Transitions over up to `n` steps, fewer at an episode's end. Only `Map` may follow it.

    It replaces the reward with the discounted sum, and adds the next observation and
    ``discount``: ``gamma ** steps``, or 0 after a termination. Both numbers are float32, or float64
    if the reward is. ``terminated`` and ``truncated`` are those of the last step that was summed.
    """

    n: int
    gamma: float

    reads_next = True
    _CHECKS: ClassVar = {"n": as_length, "gamma": as_fraction}
    ADJUSTABLE = ("gamma",)

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        return 0, self.n - episodes.stores_next

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        total = _sum_spec(record, episodes)
        added = {"discount": total.replace(shape=())}
        observation = episodes.field(record, "observation").spec
        check_next_observation(record, episodes, episodes.observation)
        if not episodes.stores_next:
            key = episodes.next_observation
            if key in added or has_field(spec, key) or is_within(key, episodes.observation):
                raise FieldError(f"NStep adds {key!r}, which the record has already")
            if is_dotted(spec, episodes.observation):
                added |= {f"{key}.{name}": part for name, part in observation.items()}
            else:
                added[key] = observation
        return nest.set_field(with_fields(self, spec, added), episodes.reward, total)

    def lower(self, source: Source, stage: Stage) -> Source:
        episodes = stage.episodes
        steps = _steps(self, self.n, source, stage)
        if episodes.stores_next:
            following = {path: path for path in stage.record.paths_in(episodes.next_observation)}
        else:
            following = {twin: path for path, twin in next_paths(stage.record, episodes).items()}

        def transition(path: str) -> Node:
            if path == episodes.reward:
                return Sum(source(path), steps)
            if path == "discount":
                return Discount(steps, _sum_spec(stage.record, episodes).dtype)
            if path in (episodes.terminated, episodes.truncated) and self.n > 1:
                return AfterSteps(source(path), steps, shift=0)
            if path in following:
                shift = int(not episodes.stores_next)
                return AfterSteps(source(following[path]), steps, shift)
            return source(path)

        return transition

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        raise refuse_order(self, later, "NStep must be the last")


@dataclasses.dataclass
class EpisodeReturn(PlannedTransform):
    """Adds ``discounted_return``: the discounted sum of rewards from a row to its episode's end.

    Only rows of closed episodes that are not cut are anchors. A sample's work grows with the
    episodes' length.
    """

    gamma: float

    keeps_flags = True
    _CHECKS: ClassVar = {"gamma": as_fraction}
    ADJUSTABLE = ("gamma",)

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        return 0, math.inf

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        return with_fields(self, spec, {"discounted_return": _sum_spec(Record(spec), episodes)})

    def lower(self, source: Source, stage: Stage) -> Source:
        steps = _steps(self, UNBOUNDED, source, stage)
        steps = dataclasses.replace(steps, takes_last=not stage.episodes.has_final_rows)
        total = Sum(source(stage.episodes.reward), steps)
        return lambda path: total if path == "discounted_return" else source(path)


def _steps(owner: Transform, limit: int, source: Source, stage: Stage) -> Steps:
    terminated = None if stage.keeps_flags else source(stage.episodes.terminated)
    return Steps(limit, Setting(owner, "gamma"), terminated)


def _sum_spec(record: Record, episodes: Episodes) -> TensorSpec:
    reward = episodes.field(record, "reward").spec
    if not isinstance(reward, TensorSpec) or is_object(reward):
        raise InvalidValueError(f"field {episodes.reward!r} must be one tensor, got {reward}")
    if reward.dtype.is_complex:
        raise DTypeError(f"field {episodes.reward!r} must be real, got {reward.dtype}")
    wide = reward.dtype is torch.float64
    return TensorSpec(reward.shape, torch.float64 if wide else torch.float32)
