"""The nodes of `Hindsight`: new goals, and what the user's functions make of them."""

import functools
import math
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import is_object
from alfbuf.engine import interface as words
from alfbuf.engine.byte_fields import present
from alfbuf.engine.plan import AtGoal, Computed, Node, Relabelled, Rewarded
from alfbuf.engine.reading import HERE, Reading
from alfbuf.errors import StructureError
from alfbuf.nest.structure import Nest
from alfbuf.ragged import Ragged
from alfbuf.replay.transforms.transform import Source, Stage, next_paths
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import widen_bfloat16
from alfbuf.store.record import Record
from alfbuf.store.tensors import as_array, assign, repeat, take
from alfbuf.system.memory import Array


class Goals:
    """Lowers one `Hindsight`.

    Args:
        fields: the achieved path for each desired one. The first is the goal itself.
        info: the field whose rows `reward_fn` gets as a third argument, if the record has it.
        samplers: the user's functions among the strategies, by their indices there.
    """

    def __init__(
        self,
        hindsight: Any,
        fields: dict[str, str],
        info: str | None,
        samplers: dict[int, Any],
        source: Source,
        stage: Stage,
    ) -> None:
        self._hindsight = hindsight
        self._fields = fields
        self._samplers = samplers
        self._source = source
        self._record = stage.record
        self._episodes = stage.episodes
        self._twins = next_paths(stage.record, stage.episodes)
        self._shift = int(not stage.episodes.stores_next)
        self._desired, self._achieved = map(stage.record.part, next(iter(fields.items())))
        self._outcomes = [*map(self._following, self._achieved.paths)]
        has_info = info is not None and stage.record.paths_in(info) not in ([], [info])
        self._info = stage.record.part(info) if has_info else None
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
                    self._goals[self._twins.get(leaf, leaf)] = goal

    def node(self, path: str) -> Node:
        if path in self._goals:
            return Relabelled(self._source(path), self._goals[path])
        is_flag = path == self._episodes.terminated and callable(self._hindsight.terminated_fn)
        stored = self._source(path)
        if not (is_flag or path == self._episodes.reward):
            return stored
        function = functools.partial(self._judged, stored, is_flag)
        if is_flag or self._info:
            return Computed(function)
        goals = tuple(self._goals[leaf] for leaf in self._desired.paths)
        return Rewarded(function, stored, (*self._outcomes,), self._shift, goals, self._rewards)

    def _rewards(self, leaves: list[torch.Tensor]) -> object:
        """The user's rewards, for the leaves of the achieved goals and then of the new ones."""
        count = len(self._outcomes)
        achieved = self._achieved.pack(leaves[:count])
        return self._hindsight.reward_fn(achieved, self._desired.pack(leaves[count:]))

    def _following(self, path: str) -> Node:
        """The node that gives a leaf of a step's next observation, when read `_shift` rows on."""
        return self._source(path if self._shift else self._twins[path])

    def _reached(self, reading: Reading, offsets: Array) -> list[torch.Tensor]:
        """The leaves of what the steps at `offsets` achieved, ``[N * k, *shape]``."""
        following = offsets + self._shift
        return [reading.value(node, following).flatten(0, 1) for node in self._outcomes]

    def _infos(self, info: Record, reading: Reading, offsets: Array) -> list[Nest]:
        """For each of the ``N * k`` steps at `offsets`, its info, with NumPy's values or text."""
        columns: list[Any] = []
        for path, spec in zip(info.paths, info.specs, strict=True):
            if is_object(spec):
                rows = reading.objects(reading.engine.store.record.indices[path], offsets).ravel()
                values = present(spec, rows)
            else:
                values = reading.value(self._source(path), offsets).flatten(0, 1)
            if isinstance(values, Ragged):
                ends = as_array(values.lengths).cumsum()
                values = np.split(_as_numbers(values.values), ends[:-1])
            columns.append(_as_numbers(values) if isinstance(values, torch.Tensor) else values)
        return [info.pack(leaves) for leaves in zip(*columns, strict=True)]

    def _judged(
        self, stored: Node, is_flag: bool, reading: Reading, offsets: Array
    ) -> torch.Tensor:
        """The reward or the flag, worked out again on the steps that got a new goal."""
        values = reading.value(stored, offsets)
        offsets = offsets if offsets is HERE else reading.clip(offsets)
        name = "terminated_fn" if is_flag else "reward_fn"

        def judge(goals: list[torch.Tensor]) -> torch.Tensor:
            reached = self._achieved.pack(self._reached(reading, offsets))
            arguments: list[Nest] = [reached, self._desired.pack(goals)]
            if self._info and not is_flag:
                arguments.append(self._infos(self._info, reading, offsets))
            result = getattr(self._hindsight, name)(*arguments)
            return _like(reading, f"the result of {name}", result, values, values.shape[:2])

        paths = self._desired.paths
        width = offsets.shape[1]
        # These are copies, since the user's function may change them.
        new = judge([repeat(reading.kept(self._goals[leaf]), width) for leaf in paths])
        if is_flag:  # a termination that the old goal does not explain, such as a fall, stays
            old = [reading.value(self._source(leaf), offsets).flatten(0, 1) for leaf in paths]
            new = new | (values & ~judge(old))
        is_step = offsets < reading.steps[:, None]
        return assign(values, reading.is_relabelled[:, None] & is_step, new)

    def _with_sampled(self, leaf: str, drawn: Node, reading: Reading, _: Array) -> torch.Tensor:
        """The goals `drawn` from steps, with the user's in the windows whose strategy that is."""
        goals = reading.value(drawn, HERE)
        width = len(reading.row_infos) // len(reading.anchor_infos)
        strategies = reading.row_infos[:, words.ROW_FLAGS] >> words.STRATEGY_SHIFT
        for index, sampler in self._samplers.items():
            if (where := strategies == index).any():
                anchors = np.flatnonzero(where)[reading.window.burn_in :: width]
                sample = functools.partial(self._sample, sampler, reading, anchors)
                values = reading.once((self, index), sample)[leaf]
                new = _like(reading, f"the sampler's {leaf!r}", values, goals, anchors.shape)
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


def _as_numbers(values: torch.Tensor) -> Array:
    array = as_array(values)
    return widen_bfloat16(array) if values.dtype is torch.bfloat16 else array


def _like(
    reading: Reading, name: str, result: Any, model: torch.Tensor, outer: tuple[int, ...]
) -> torch.Tensor:
    """A user's flat `result` as ``[*outer, *shape]``, for a `model` that is ``[N, k, *shape]``."""
    spec = _spec(model.shape[2:], model.dtype)
    return reading.checked(name, result, spec, math.prod(outer)).reshape(*outer, *spec.shape)


_spec = functools.lru_cache(64)(TensorSpec)
