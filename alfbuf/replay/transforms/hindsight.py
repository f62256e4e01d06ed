"""Hindsight experience replay: goals that were reached, in place of those that were set."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

from alfbuf import nest
from alfbuf.buffers.inputs import as_fraction, as_number, as_values
from alfbuf.buffers.record import Record, is_within
from alfbuf.errors import InvalidValueError, StructureError
from alfbuf.kernels.protocol import Array
from alfbuf.kernels.tensors import as_tensor, assign, take, to_device
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.frame_stack import FrameStack
from alfbuf.replay.transforms.returns import EpisodeReturn
from alfbuf.replay.transforms.transform import (
    HERE,
    Read,
    Rows,
    Transform,
    check_next_observation,
    refuse_order,
)
from alfbuf.specs import TensorSpec

GoalFunction: TypeAlias = Callable[[Any, Any], Any]
Strategy: TypeAlias = str | Callable[[Any, Any, np.random.Generator], Any]

_STRATEGIES = ("future", "final", "episode")


@dataclasses.dataclass
class Hindsight(Transform):
    """Gives a share of the anchors a new goal, in every row of their episode that is read.

    An episode that terminated and was closed without its final observation keeps its goals.

    Args:
        reward_fn: ``reward_fn(achieved, desired)`` gives rewards ``[n]`` for goals ``[n, ...]``.
            `achieved` is from the next observation.
        strategy: the goal achieved by a step at or after the anchor (``"future"``), by the last
            step (``"final"``) or by any step (``"episode"``); a function
            ``sampler(achieved, desired, rng)`` that gives new goals from the anchors' own; or a
            dict from those to weights. With `extra_goals`, a sampler gives a dict by path.
        fraction: the share of anchors to relabel.
        terminated_fn: like `reward_fn`, for the flag. Needed if reaching the goal ends an episode.
            A stored termination that it does not give for the stored goal is kept.
        achieved_goal: the path of a field in the observation.
        desired_goal: the path of a field with the same spec.
        extra_goals: more fields to relabel from the same step: achieved paths by desired path.
    """

    reward_fn: GoalFunction
    strategy: Strategy | Mapping[Strategy, float] = "future"
    fraction: float = 0.8
    terminated_fn: GoalFunction | None = None
    _: dataclasses.KW_ONLY
    achieved_goal: str = "observation.achieved_goal"
    desired_goal: str = "observation.desired_goal"
    extra_goals: Mapping[str, str] | None = None

    _CHECKS: ClassVar = {"fraction": as_fraction}
    _ADJUSTABLE = ("fraction",)

    def __post_init__(self) -> None:
        for name in ("reward_fn", "terminated_fn")[: 1 + (self.terminated_fn is not None)]:
            if not callable(getattr(self, name)):
                raise InvalidValueError(f"{name} must be callable, got {getattr(self, name)!r}")
        if not isinstance(self.extra_goals, Mapping | None):
            raise InvalidValueError(f"extra_goals must be a dict, got {self.extra_goals!r}")
        self._fields = {self.desired_goal: self.achieved_goal, **(self.extra_goals or {})}
        mix = self.strategy.items() if isinstance(self.strategy, Mapping) else [(self.strategy, 1)]
        for strategy, _ in mix:
            if not (callable(strategy) or strategy in _STRATEGIES):
                raise InvalidValueError(
                    f"a strategy is one of {_STRATEGIES} or a function, got {strategy!r}"
                )
        used = [(strategy, weight) for strategy, weight in mix if as_number("a weight", weight)]
        if not used:
            raise InvalidValueError("strategy needs a weight that is more than 0")
        self._strategies = [strategy for strategy, _ in used]
        self._thresholds = np.cumsum([weight for _, weight in used], dtype=float)
        self._thresholds /= self._thresholds[-1]

    @property
    def keeps_flags(self) -> bool:  # type: ignore[override]
        return self.terminated_fn is None

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        if all(map(callable, self._strategies)):
            return 0, int(episodes.has_final_rows)
        return math.inf if "episode" in self._strategies else 0, math.inf

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        if not isinstance(episodes.field(record, "reward").spec, TensorSpec):
            raise InvalidValueError(f"field {episodes.reward!r} must be one tensor")
        for desired, achieved in self._fields.items():
            record.require_alike(desired, achieved)
            if desired == achieved:
                raise InvalidValueError(f"{desired!r} cannot be both desired and achieved")
            if not is_within(achieved, episodes.observation):
                raise InvalidValueError(
                    f"the achieved goal {achieved!r} must be in the observation, "
                    f"{episodes.observation!r}, since its next value is needed"
                )
            check_next_observation(record, episodes, achieved)
            check_next_observation(record, episodes, desired)
            twin = episodes.next_path(desired) if episodes.has_final_rows else None
            if twin and any(is_within(path, twin) for path in record.paths):
                raise InvalidValueError(
                    f"the stored {twin!r} would keep the old goal: pass episodes='transitions', "
                    "or leave the next observation to NStep"
                )
        return spec

    def check_order(self, before: Sequence[Transform], episodes: Episodes) -> None:
        super().check_order(before, episodes)
        touched = [*self._fields, *self._fields.values(), episodes.reward]
        for earlier in before:
            if isinstance(earlier, Hindsight):
                raise InvalidValueError("list Hindsight once: its strategy can be a weighted mix")
            if isinstance(earlier, EpisodeReturn):
                raise refuse_order(earlier, self, "or the return would be that of the old goal")
            if isinstance(earlier, FrameStack) and any(
                is_within(path, earlier.field) or is_within(earlier.field, path) for path in touched
            ):
                raise refuse_order(earlier, self, "or reward_fn would get stacks of goals")

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        episodes, record = rows.episodes, rows._record
        anchors = np.arange(rows.burn_in, len(rows.steps), rows.width)
        own_anchor = anchors.repeat(rows.width)
        relabel, strategy, place = rng.random((3, len(anchors))).repeat(rows.width, axis=1)
        begins = rows.positions + rows.first
        chosen = (relabel < self.fraction) & (rows.steps[own_anchor] > 0)
        chosen &= (begins == begins[own_anchor]) & ~rows._lacks_final_observation
        strategies = np.searchsorted(self._thresholds, strategy, side="right")
        goals = self._goals(read, rows, own_anchor, strategies, place, rng)
        achieved, desired = record.part(self.achieved_goal), record.part(self.desired_goal)

        def judge(name: str, offsets: Array, wanted: list[Any], like: torch.Tensor) -> torch.Tensor:
            """The user's function `name`, on what the steps at `offsets` achieved."""
            reached = [rows.read_next(read, leaf, offsets).flatten(0, 1) for leaf in achieved.paths]
            result = getattr(self, name)(achieved.pack(reached), desired.pack(wanted))
            return _like(f"the result of {name}", result, like, offsets.size).view(like.shape)

        def read_relabelled(path: str, offsets: Array) -> torch.Tensor:
            values = read(path, offsets)
            if path in goals:
                return assign(values, chosen, goals[path])
            is_flag = path == episodes.terminated and not self.keeps_flags
            if not (is_flag or path == episodes.reward):
                return values
            offsets = rows.clip(offsets)
            each_row = np.arange(len(offsets)).repeat(offsets.shape[1])
            wanted = [take(goals[leaf], each_row)[:, 0] for leaf in desired.paths]
            new = judge("terminated_fn" if is_flag else "reward_fn", offsets, wanted, values)
            if is_flag:  # a termination that the old goal does not explain, such as a fall, stays
                old = [read(leaf, offsets).flatten(0, 1) for leaf in desired.paths]
                new = new | (values & ~judge("terminated_fn", offsets, old, values))
            return assign(values, chosen[:, None] & (offsets < rows.steps[:, None]), new)

        return read_relabelled

    def _goals(
        self,
        read: Read,
        rows: Rows,
        own_anchor: Array,
        strategies: Array,
        place: Array,
        rng: np.random.Generator,
    ) -> dict[str, torch.Tensor]:
        """For each desired leaf, each row's new goal, ``[N, 1, *shape]``."""
        to_anchor = rows.positions[own_anchor] - rows.positions
        earliest = {"future": to_anchor, "final": rows.steps - 1, "episode": rows.first}
        offsets = to_anchor
        for index, strategy in enumerate(self._strategies):
            if isinstance(strategy, str):
                low = earliest[strategy]
                drawn = low + (place * (rows.steps - low)).astype(np.int64)
                offsets = np.where(strategies == index, drawn, offsets)
        offsets = offsets[:, None]
        goals = {
            leaf: rows.read_next(read, achieved + leaf.removeprefix(desired), offsets)
            for desired, achieved in self._fields.items()
            for leaf in rows._record.part(desired).paths
        }
        for index, strategy in enumerate(self._strategies):
            if callable(strategy) and (where := strategies == index).any():
                sampled = self._sample(strategy, read, rows, own_anchor[where], rng)
                for leaf, (values, which) in sampled.items():
                    new = _like(f"the sampler's {leaf!r}", values, goals[leaf], which.max() + 1)
                    spread = np.zeros(len(where), np.int64)
                    spread[where] = which
                    goals[leaf] = assign(goals[leaf], where, take(new, spread)[:, None])
        if not rows.episodes.has_final_rows:
            goals |= {rows.episodes.next_path(leaf) or leaf: goals[leaf] for leaf in goals}
        return goals

    def _sample(
        self, sampler: Any, read: Read, rows: Rows, own_anchor: Array, rng: np.random.Generator
    ) -> dict[str, tuple[Any, Array]]:
        """For each desired leaf, a user's goals, and which of them goes with each anchor given."""
        anchors, which = np.unique(own_anchor, return_inverse=True)
        record = rows._record
        achieved, desired = record.part(self.achieved_goal), record.part(self.desired_goal)
        reached = [take(rows.read_next(read, leaf, HERE), anchors)[:, 0] for leaf in achieved.paths]
        wanted = [take(read(leaf, HERE), anchors)[:, 0] for leaf in desired.paths]
        result = sampler(achieved.pack(reached), desired.pack(wanted), rng)
        if not self.extra_goals:
            result = {self.desired_goal: result}
        elif not isinstance(result, dict) or result.keys() != self._fields.keys():
            raise StructureError(f"the sampler must give a dict with the keys {[*self._fields]}")
        return {
            leaf: (values, which)
            for field in self._fields
            for part in [record.part(field)]
            for leaf, values in zip(part.paths, part.flatten(result[field]), strict=True)
        }


def _like(name: str, result: Any, model: torch.Tensor, count: int) -> torch.Tensor:
    """A user's `result` as ``[count, *shape]``, for a `model` that is ``[N, k, *shape]``."""
    spec = TensorSpec.from_tensor(model, 2)
    values = as_values(name, result, spec, (int(count),), model.device)
    if isinstance(values, np.ndarray):
        values = as_tensor(np.require(values, requirements="W"), spec.dtype)
    return to_device(values, model.device)


class GoalEnvReward:
    """A `reward_fn` for `Hindsight` that calls a gymnasium goal env's ``compute_reward``.

    That gets batches of goals as NumPy arrays, and an array of empty infos.
    """

    def __init__(self, env: Any) -> None:
        try:
            self._compute_reward = env.get_wrapper_attr("compute_reward")
        except AttributeError:
            raise InvalidValueError(
                f"expected a single gymnasium env with compute_reward, got {env!r}"
            ) from None

    def __call__(self, achieved: Nest, desired: Nest) -> Any:
        goals = nest.map_structure(lambda leaf: leaf.numpy(force=True), (achieved, desired))
        infos = np.array([{} for _ in range(nest.get_nest_batch_size(achieved))])
        return self._compute_reward(*goals, infos)
