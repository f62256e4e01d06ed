"""The nodes of `Hindsight`: new goals, and what the user's functions make of them."""

import functools
from typing import Any

import numpy as np
import torch

from alfbuf.engine import interface as words
from alfbuf.engine.plan import AtGoal, Computed, Node, Relabelled
from alfbuf.engine.reading import HERE, Reading
from alfbuf.errors import StructureError
from alfbuf.replay.transforms.transform import Source, Stage
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_values
from alfbuf.store.tensors import as_tensor, assign, take, to_device
from alfbuf.system.memory import Array


class Goals:
    """Lowers one `Hindsight`.

    Args:
        fields: the achieved path for each desired one. The first is the goal itself.
        samplers: the user's functions among the strategies, by their indices there.
    """

    def __init__(
        self,
        hindsight: Any,
        fields: dict[str, str],
        samplers: dict[int, Any],
        source: Source,
        stage: Stage,
    ) -> None:
        self._hindsight, self._fields, self._samplers = hindsight, fields, samplers
        self._source, self._record, self._episodes = source, stage.record, stage.episodes
        self._shift = int(not stage.episodes.stores_next)
        self._desired, self._achieved = map(stage.record.part, next(iter(fields.items())))
        self._goals: dict[str, Node] = {}
        for desired, achieved in fields.items():
            for leaf in stage.record.part(desired).paths:
                goal: Node = AtGoal(
                    self._following(achieved + leaf.removeprefix(desired)), self._shift
                )
                if samplers:
                    goal = Computed(functools.partial(self._with_sampled, leaf, goal))
                self._goals[leaf] = goal
                if not self._shift:
                    self._goals[stage.episodes.next_path(leaf) or leaf] = goal

    def node(self, path: str) -> Node:
        if path in self._goals:
            return Relabelled(self._source(path), self._goals[path])
        is_flag = path == self._episodes.terminated and self._hindsight.terminated_fn is not None
        if is_flag or path == self._episodes.reward:
            return Computed(functools.partial(self._judged, self._source(path), is_flag))
        return self._source(path)

    def _following(self, path: str) -> Node:
        """The node that gives a leaf of a step's next observation, when read `_shift` rows on."""
        return self._source(path if self._shift else self._episodes.next_path(path) or path)

    def _reached(self, reading: Reading, offsets: Array) -> list[torch.Tensor]:
        """The leaves of what the steps at `offsets` achieved, ``[N * k, *shape]``."""
        nodes = map(self._following, self._achieved.paths)
        return [
            reading.value(node, reading.on_device(offsets) + self._shift).flatten(0, 1)
            for node in nodes
        ]

    def _judged(
        self, stored: Node, is_flag: bool, reading: Reading, offsets: Array
    ) -> torch.Tensor:
        """The reward or the flag, worked out again on the steps that got a new goal."""
        values = reading.value(stored, offsets)
        offsets = offsets if offsets is HERE else reading.clip(offsets)
        name = "terminated_fn" if is_flag else "reward_fn"

        def judge(wanted: list[torch.Tensor]) -> torch.Tensor:
            reached = self._achieved.pack(self._reached(reading, offsets))
            goals = self._desired.pack(wanted)
            result = getattr(self._hindsight, name)(reached, goals)
            return _like(
                f"the result of {name}", result, values, values.shape[0] * values.shape[1]
            ).view_as(values)

        new = judge([self._goal_at_each(leaf, reading, offsets) for leaf in self._desired.paths])
        if is_flag:  # a termination that the old goal does not explain, such as a fall, stays
            old = [
                reading.value(self._source(leaf), offsets).flatten(0, 1)
                for leaf in self._desired.paths
            ]
            new = new | (values & ~judge(old))
        is_step = reading.on_device(offsets) < reading.steps[:, None]
        return assign(values, reading.marked(words.IS_RELABELLED)[:, None] & is_step, new)

    def _goal_at_each(self, leaf: str, reading: Reading, offsets: Array) -> torch.Tensor:
        """A copy ``[N * k, *shape]``, since the user's function may change it."""
        goals = reading.once(self._goals[leaf], lambda: reading.value(self._goals[leaf], HERE))
        width = offsets.shape[1]
        return take(goals, reading.numbers(range(len(reading.spans) * width)) // width).flatten(
            0, 1
        )

    def _with_sampled(self, leaf: str, drawn: Node, reading: Reading, _: Array) -> torch.Tensor:
        """The goals `drawn` from steps, with the user's in the windows whose strategy that is."""
        goals, width = reading.value(drawn, HERE), len(reading.spans) // len(reading.picks)
        strategies = reading.spans[:, words.MARKS] >> words.STRATEGY_SHIFT
        for index, sampler in self._samplers.items():
            if (where := strategies == index).any():
                anchors = np.flatnonzero(where)[reading.window.burn_in :: width]
                sample = functools.partial(self._sample, sampler, reading, anchors)
                values = reading.once((self, index), sample)[leaf]
                new = _like(f"the sampler's {leaf!r}", values, goals, len(anchors))
                own = np.maximum(where.cumsum() - 1, 0) // width
                goals = assign(goals, where, take(new, own)[:, None])
        return goals

    def _sample(self, sampler: Any, reading: Reading, anchors: Array) -> dict[str, Any]:
        """For each desired leaf, a user's goals for the rows `anchors`."""
        reached = [take(leaf, anchors) for leaf in self._reached(reading, HERE)]
        stored = [reading.value(self._source(leaf), HERE)[:, 0] for leaf in self._desired.paths]
        wanted = [take(leaf, anchors) for leaf in stored]
        result = sampler(self._achieved.pack(reached), self._desired.pack(wanted), reading.rng)
        if not self._hindsight.extra_goals:
            result = {self._hindsight.desired_goal: result}
        elif not isinstance(result, dict) or result.keys() != self._fields.keys():
            raise StructureError(f"the sampler must give a dict with the keys {[*self._fields]}")
        return {
            leaf: values
            for field in self._fields
            for part in [self._record.part(field)]
            for leaf, values in zip(part.paths, part.flatten(result[field]), strict=True)
        }


def _like(name: str, result: Any, model: torch.Tensor, count: int) -> torch.Tensor:
    """A user's `result` as ``[count, *shape]``, for a `model` that is ``[N, k, *shape]``."""
    spec = _spec(model.shape[2:], model.dtype)
    values = as_values(name, result, spec, (count,), model.device)
    if isinstance(values, np.ndarray):
        values = as_tensor(values if values.flags.writeable else values.copy(), spec.dtype)
    return to_device(values, model.device)


_spec = functools.lru_cache(64)(TensorSpec)
