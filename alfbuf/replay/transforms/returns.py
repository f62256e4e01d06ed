"""Discounted sums of rewards: over n steps, or to the episode's end."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import numpy as np
import torch

from alfbuf import nest
from alfbuf.buffers.inputs import as_fraction, as_length, widen_bfloat16
from alfbuf.buffers.record import Record, is_within
from alfbuf.errors import DTypeError, FieldError, InvalidValueError
from alfbuf.kernels.protocol import Array
from alfbuf.kernels.tensors import as_array, assign, is_host, to_device
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.transform import (
    Read,
    Rows,
    Transform,
    check_next_observation,
    refuse_order,
    with_fields,
)
from alfbuf.specs import TensorSpec

_CHUNK = 2**18  # the most rewards to read at once


@dataclasses.dataclass
class NStep(Transform):
    """Transitions over up to `n` steps, fewer at an episode's end. It must be listed last.

    It replaces the reward with the discounted sum, and adds the next observation and
    ``discount``: ``gamma ** steps``, or 0 after a termination. The flags stay those of the first
    step, so bootstrap with ``discount``. Both numbers are float32, or float64 if the reward is.
    """

    n: int
    gamma: float

    keeps_flags = True
    _CHECKS: ClassVar = {"n": as_length, "gamma": as_fraction}
    _ADJUSTABLE = ("gamma",)

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        return 0, self.n if episodes.has_final_rows else self.n - 1

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        total = _sum_spec(record, episodes)
        added = {"discount": total.replace(shape=())}
        observation = episodes.field(record, "observation").spec
        check_next_observation(record, episodes, episodes.observation)
        if episodes.has_final_rows:
            if (key := episodes.next_observation) in added or "." in key:
                raise FieldError(f"NStep cannot add the next observation under the key {key!r}")
            added[key] = observation
        return nest.set_field(with_fields(self, spec, added), episodes.reward, total)

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        episodes = rows.episodes
        total, steps, terminated = _discounted_sum(read, rows, None, self.n, self.gamma)
        discount = powers(self.gamma, _largest(steps) + 1)[steps].astype(_real_carrier(total))
        discount[terminated | (steps == 0)] = 0
        next_offsets = steps[:, None] if episodes.has_final_rows else steps[:, None] - 1

        def read_transition(path: str, offsets: Array) -> torch.Tensor:
            if path == episodes.reward:
                return total
            if path == "discount":
                return to_device(discount[:, None], total.device)
            if not is_within(path, episodes.next_observation):
                return read(path, offsets)
            if episodes.has_final_rows:
                path = episodes.observation + path.removeprefix(episodes.next_observation)
            return read(path, next_offsets)

        return read_transition

    def _check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        raise refuse_order(self, later, "NStep must be the last")


@dataclasses.dataclass
class EpisodeReturn(Transform):
    """Adds ``discounted_return``: the discounted sum of rewards from a row to its episode's end.

    Only rows of closed episodes are anchors. A sample's work grows with the episodes' length.
    """

    gamma: float

    keeps_flags = True
    _CHECKS: ClassVar = {"gamma": as_fraction}
    _ADJUSTABLE = ("gamma",)

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        return 0, math.inf

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        return with_fields(self, spec, {"discounted_return": _sum_spec(Record(spec), episodes)})

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        def read_return(path: str, offsets: Array) -> torch.Tensor:
            if path != "discounted_return":
                return read(path, offsets)
            sums = [
                _discounted_sum(read, rows, start, 2**62, self.gamma)[0]
                for start in rows.clip(offsets).T
            ]
            return sums[0] if len(sums) == 1 else torch.cat(sums, 1)

        return read_return


def _sum_spec(record: Record, episodes: Episodes) -> TensorSpec:
    reward = episodes.field(record, "reward").spec
    if not isinstance(reward, TensorSpec):
        raise InvalidValueError(f"field {episodes.reward!r} must be one tensor, got {reward}")
    if reward.dtype.is_complex:
        raise DTypeError(f"field {episodes.reward!r} must be real, got {reward.dtype}")
    wide = reward.dtype is torch.float64
    return TensorSpec(reward.shape, torch.float64 if wide else torch.float32)


@functools.lru_cache(64)
def powers(gamma: float, count: int) -> Array:
    return np.power(gamma, np.arange(count))


def _discounted_sum(
    read: Read, rows: Rows, start: Array | None, limit: int, gamma: float
) -> tuple[torch.Tensor, Array, Array]:
    """Sums up to `limit` rewards from the offsets `start`, by default 0, on.

    Returns the sums ``[N, 1, *shape]``, how many steps each covers, and whether the last of those
    terminated.
    """
    left = rows.steps if start is None else rows.steps - start
    steps, ends_terminated = np.minimum(left, limit), rows._ends_terminated
    if ends_terminated is None:
        terminated = np.zeros(len(steps), bool)
    else:
        terminated = ends_terminated & (left <= limit)
    longest, width = max(_largest(steps), 1), max(_CHUNK // len(steps), 1)
    total: Any = None
    for first in range(0, longest, width):
        counts = np.arange(first, min(first + width, longest))[None]
        offsets = counts if start is None else counts + start[:, None]
        if ends_terminated is None:
            flags = as_array(read(rows.episodes.terminated, offsets)) & (counts < steps[:, None])
            ends = flags.any(axis=1)
            steps = np.where(ends, first + flags.argmax(axis=1) + 1, steps)
            terminated |= ends
        rewards = read(rows.episodes.reward, offsets)
        weights = powers(gamma, longest)[first : first + counts.size]
        part = _weighted_sum(rewards, (steps > counts.T).T, weights)
        total = part if total is None else total + part
    if isinstance(total, np.ndarray):
        total = torch.from_numpy(total.astype(_real_carrier(rewards), order="C"))
    return total, steps, terminated


def _weighted_sum(rewards: torch.Tensor, used: Array, weights: Array) -> Array | torch.Tensor:
    """Unused rewards are replaced and not scaled, since a final row's may be NaN."""
    if is_host(rewards.device):
        values = as_array(rewards)
        values = widen_bfloat16(values) if rewards.dtype is torch.bfloat16 else values
        values[~used] = 0
        found: Array = (values if values.ndim == 2 else np.moveaxis(values, 1, -1)) @ weights
        return found[:, None]
    scale = to_device(weights.astype(_real_carrier(rewards)), rewards.device)
    kept = assign(rewards.to(scale.dtype), ~used, None)
    return (kept * scale.view(-1, *[1] * (rewards.ndim - 2))).sum(1, keepdim=True)


def _real_carrier(like: torch.Tensor) -> type[Any]:
    return np.float64 if like.dtype is torch.float64 else np.float32


def _largest(values: Array) -> int:
    return int(values.item(values.argmax()))  # in a third of the time of max
