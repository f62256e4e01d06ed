"""The nodes of `Hindsight`: the new goals, and the rewards and flags that follow from them.

The engine chooses which anchors are relabelled, and from which step each takes its goal. The nodes
here read that goal, and call the user's functions. In this file, a batch has N rows, and a node is
read at k offsets from each.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch

from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.engine.byte_fields import present
from alfbuf.engine.interface import ROW_FLAGS, STRATEGY_SHIFT
from alfbuf.engine.plan import AtGoal, Computed, Node, Relabelled, Rewarded
from alfbuf.engine.reading import HERE, Reading
from alfbuf.errors import StructureError
from alfbuf.nest.structure import Nest
from alfbuf.ragged import Ragged
from alfbuf.replay.transforms.next_observation import next_paths
from alfbuf.replay.transforms.transform import Source, Stage
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import widen_bfloat16
from alfbuf.store.record import Record
from alfbuf.store.tensors import as_array, assign, repeat, take
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    from alfbuf.replay.transforms.hindsight import Hindsight

# ``sampler(achieved, desired, rng)`` is a user's strategy, which returns new goals.
GoalSampler: TypeAlias = Callable[[Nest, Nest, np.random.Generator], Nest]

# Making a spec checks its arguments, which is too slow to do for every batch.
_cached_spec = functools.lru_cache(64)(TensorSpec)


class GoalNodes:
    """The nodes for the output of one `Hindsight`.

    Args:
        fields: the path of the achieved field for each desired one. The first pair is the goal
            that the user's functions get, and the others are the extra goals.
        info: the field whose rows `reward_fn` gets as a third argument, if the record has it.
        samplers: the user's functions among the strategies, by their indices among those.
        source: the nodes of the transform's input.
        stage: the fields of that input.
    """

    def __init__(
        self,
        hindsight: "Hindsight",
        fields: dict[str, str],
        info: str | None,
        samplers: dict[int, GoalSampler],
        source: Source,
        stage: Stage,
    ) -> None:
        record = stage.record
        self._hindsight = hindsight
        self._fields = fields
        self._samplers = samplers
        self._source = source
        self._record = record
        self._episodes = stage.episodes
        self._next_path_of = next_paths(record, stage.episodes)
        # A step's next observation is read this many rows after the step.
        self._shift = 0 if stage.episodes.stores_next else 1

        desired_goal, achieved_goal = next(iter(fields.items()))
        self._desired = record.part(desired_goal)
        self._achieved = record.part(achieved_goal)
        self._achieved_nodes = [self._next_value_node(path) for path in self._achieved.paths]

        # An info is a dict of leaves, so a single leaf of that name does not count as one.
        self._info = None
        if info is not None and record.paths_in(info) not in ([], [info]):
            self._info = record.part(info)

        # For each leaf that is relabelled, the node that gives its new value.
        self._new_goals: dict[str, Node] = {}
        for desired, achieved in fields.items():
            for path in record.part(desired).paths:
                self._add_new_goal(path, achieved + path.removeprefix(desired))

    def node(self, path: str) -> Node:
        """Returns the node for a leaf of the output."""
        stored = self._source(path)
        if path in self._new_goals:
            return Relabelled(stored, self._new_goals[path])
        if path == self._episodes.terminated and callable(self._hindsight.terminated_fn):
            return Computed(functools.partial(self._read_terminated, stored))
        if path != self._episodes.reward:
            return stored
        read_reward = functools.partial(self._read_reward, stored)
        if self._info:
            return Computed(read_reward)
        # With no infos to gather, an engine can read the goals itself, and only call `reward_fn`.
        achieved = tuple(self._achieved_nodes)
        goals = tuple(self._new_goals[leaf] for leaf in self._desired.paths)
        return Rewarded(read_reward, stored, achieved, self._shift, goals, self._call_reward_fn)

    def _add_new_goal(self, desired_path: str, achieved_path: str) -> None:
        goal: Node = AtGoal(self._next_value_node(achieved_path), self._shift)
        if self._samplers:
            goal = Computed(functools.partial(self._read_goal_with_samplers, desired_path, goal))
        self._new_goals[desired_path] = goal
        if self._episodes.stores_next and desired_path in self._next_path_of:
            self._new_goals[self._next_path_of[desired_path]] = goal

    def _next_value_node(self, path: str) -> Node:
        """Returns the node that gives a leaf's value after a step, when read `_shift` rows on."""
        return self._source(self._next_path_of[path] if self._episodes.stores_next else path)

    def _call_reward_fn(self, leaves: list[torch.Tensor]) -> object:
        """Calls `reward_fn` with the leaves of the achieved goals, followed by those of the new."""
        count = len(self._achieved_nodes)
        achieved = self._achieved.pack(leaves[:count])
        desired = self._desired.pack(leaves[count:])
        return self._hindsight.reward_fn(achieved, desired)

    def _read_reward(self, stored: Node, reading: Reading, offsets: Array) -> torch.Tensor:
        """Reads the reward, and works it out again for the steps that got a new goal."""
        rewards = reading.value(stored, offsets)
        if offsets is not HERE:
            offsets = reading.clip(offsets)
        goals = self._read_new_goals(reading, offsets)
        arguments = [self._achieved.pack(self._read_achieved(reading, offsets)), goals]
        if self._info:
            arguments.append(self._read_infos(self._info, reading, offsets))
        result = self._hindsight.reward_fn(*arguments)
        new_rewards = _checked(
            reading, "the result of reward_fn", result, rewards, rewards.shape[:2]
        )
        return assign(rewards, _is_relabelled_step(reading, offsets), new_rewards)

    def _read_terminated(self, stored: Node, reading: Reading, offsets: Array) -> torch.Tensor:
        """Reads `terminated`, and works it out again for the steps that got a new goal."""
        flags = reading.value(stored, offsets)
        if offsets is not HERE:
            offsets = reading.clip(offsets)
        terminated_fn = self._hindsight.terminated_fn
        assert callable(terminated_fn)

        def reaches(goals: Nest) -> torch.Tensor:
            result = terminated_fn(
                self._achieved.pack(self._read_achieved(reading, offsets)), goals
            )
            return _checked(reading, "the result of terminated_fn", result, flags, flags.shape[:2])

        reaches_new_goal = reaches(self._read_new_goals(reading, offsets))
        reaches_old_goal = reaches(self._desired.pack(self._read_old_goals(reading, offsets)))
        # A termination that the old goal does not explain, such as a fall, stays.
        new_flags = reaches_new_goal | (flags & ~reaches_old_goal)
        return assign(flags, _is_relabelled_step(reading, offsets), new_flags)

    def _read_achieved(self, reading: Reading, offsets: Array) -> list[torch.Tensor]:
        """Returns the leaves ``[N * k, *shape]`` of what the steps at `offsets` achieved."""
        next_offsets = offsets + self._shift
        return [reading.value(node, next_offsets).flatten(0, 1) for node in self._achieved_nodes]

    def _read_old_goals(self, reading: Reading, offsets: Array) -> list[torch.Tensor]:
        """Returns the leaves ``[N * k, *shape]`` of the goals that the steps at `offsets` had."""
        nodes = [self._source(path) for path in self._desired.paths]
        return [reading.value(node, offsets).flatten(0, 1) for node in nodes]

    def _read_new_goals(self, reading: Reading, offsets: Array) -> Nest:
        """Returns each row's new goal k times, as a nest with leaves ``[N * k, *shape]``.

        The leaves are copies, since a user's function may change them.
        """
        goals = [reading.kept(self._new_goals[path]) for path in self._desired.paths]
        return self._desired.pack([repeat(goal, offsets.shape[1]) for goal in goals])

    def _read_infos(self, info: Record, reading: Reading, offsets: Array) -> list[Nest]:
        """Returns the infos of the ``N * k`` steps at `offsets`, with NumPy values or text."""
        columns = []
        for path, spec in zip(info.paths, info.specs, strict=True):
            if is_ragged_or_text(spec):
                leaf = reading.engine.store.record.indices[path]
                values = present(spec, reading.objects(leaf, offsets).ravel())
            else:
                values = reading.value(self._source(path), offsets).flatten(0, 1)
            if isinstance(values, Ragged):
                ends = as_array(values.lengths).cumsum()
                values = np.split(_as_numpy(values.values), ends[:-1])
            elif isinstance(values, torch.Tensor):
                values = _as_numpy(values)
            columns.append(values)
        return [info.pack(leaves) for leaves in zip(*columns, strict=True)]

    def _read_goal_with_samplers(
        self, path: str, from_step: Node, reading: Reading, _offsets: Array
    ) -> torch.Tensor:
        """Returns one leaf ``[N, 1, *shape]`` of each row's new goal.

        It is what the node `from_step` gives, except in the windows whose strategy is a sampler.
        """
        goals = reading.value(from_step, HERE)
        rows_per_window = len(reading.row_infos) // len(reading.anchor_infos)
        strategies = reading.row_infos[:, ROW_FLAGS] >> STRATEGY_SHIFT
        for index, sampler in self._samplers.items():
            uses_sampler = strategies == index
            if not uses_sampler.any():
                continue
            anchors = np.flatnonzero(uses_sampler)[reading.window.burn_in :: rows_per_window]
            # The sampler is called once for a batch, and all the leaves share its result.
            call_sampler = functools.partial(self._call_sampler, sampler, reading, anchors)
            result = reading.memo.once((self, index), call_sampler)[path]
            sampled = _checked(reading, f"the sampler's {path!r}", result, goals, anchors.shape)
            # Each row that uses the sampler gets the goal of its window. The others keep theirs.
            window_of_row = np.maximum(uses_sampler.cumsum() - 1, 0) // rows_per_window
            goals = assign(goals, uses_sampler, take(sampled, window_of_row)[:, None])
        return goals

    def _call_sampler(
        self, sampler: GoalSampler, reading: Reading, anchors: Array
    ) -> dict[str, object]:
        """Returns, by path, the leaves of a sampler's new goals for the batch's rows `anchors`."""
        achieved = [take(leaf, anchors) for leaf in self._read_achieved(reading, HERE)]
        desired = [take(leaf, anchors) for leaf in self._read_old_goals(reading, HERE)]
        result = sampler(self._achieved.pack(achieved), self._desired.pack(desired), reading.rng)
        if not self._hindsight.extra_goals:
            result = {self._hindsight.desired_goal: result}
        elif not isinstance(result, dict) or result.keys() != self._fields.keys():
            raise StructureError(f"the sampler must give a dict with the keys {[*self._fields]}")
        leaves: dict[str, object] = {}
        for field in self._fields:
            part = self._record.part(field)
            leaves.update(zip(part.paths, part.flatten(result[field]), strict=True))
        return leaves


def _is_relabelled_step(reading: Reading, offsets: Array) -> Array:
    """Returns bool ``[N, k]``: where a row got a new goal, and the offset leads to a step."""
    is_step = offsets < reading.steps[:, None]
    is_relabelled: Array = reading.is_relabelled[:, None] & is_step
    return is_relabelled


def _as_numpy(values: torch.Tensor) -> Array:
    array = as_array(values)
    return widen_bfloat16(array) if values.dtype is torch.bfloat16 else array


def _checked(
    reading: Reading, name: str, result: object, like: torch.Tensor, outer: tuple[int, ...]
) -> torch.Tensor:
    """Checks what a user's function returned, and converts it to a tensor ``[*outer, *shape]``.

    Args:
        name: what an error calls the result.
        result: values with one batch axis, whose length is the product of `outer`.
        like: a tensor ``[N, k, *shape]`` that has the wanted shape and dtype.
    """
    spec = _cached_spec(like.shape[2:], like.dtype)
    return reading.checked(name, result, spec, math.prod(outer)).reshape(*outer, *spec.shape)
