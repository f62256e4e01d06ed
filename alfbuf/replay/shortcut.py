"""The usual transforms, frame stacks and then `NStep`, in a few calls to the kernels."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch

from alfbuf import kernels
from alfbuf.buffers.record import is_within
from alfbuf.buffers.ring import Ring
from alfbuf.kernels.protocol import FIRST, PLACE, ROW, Array
from alfbuf.kernels.tensors import Blanks
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.reader import Plan
from alfbuf.replay.transforms.frame_stack import FrameStack
from alfbuf.replay.transforms.returns import NStep, powers

_LONGEST = 64  # the plain twin holds this many rewards for each row at once
_HERE, _NEXT, _BOTH = 0, 1, ...  # indices of the places that `look_ahead` gives


class _Gather(NamedTuple):
    """Columns that are read at the same rows: those of `place`, or the stacks `back` from them."""

    place: Any
    back: Array | None
    columns: tuple[Array, ...]
    outputs: slice


class Shortcut:
    """Gives what `read_transformed` would, with each leaf's source worked out once."""

    @classmethod
    def find(cls, ring: Ring, plan: Plan) -> Self | None:
        """None unless the transforms are the usual ones, on the host, with a float32 reward."""
        episodes = plan.episodes
        if not (ring.on_host and episodes and plan.transforms):
            return None
        *others, last = plan.transforms
        stacks = [other for other in others if isinstance(other, FrameStack)]
        sizes = {
            path: [stack.size for stack in stacks if is_within(path, stack.field)]
            for path in ring.record.paths
        }
        if (
            all(transform._is_built_in() for transform in plan.transforms)
            and isinstance(last, NStep)
            and last.n <= _LONGEST
            and len(stacks) == len(others)
            and (episodes.has_final_rows or not stacks)
            and all(len(nested) <= 1 for nested in sizes.values())
            and not sizes[episodes.reward]
        ):
            reward = ring.record.specs[ring.record.indices[episodes.reward]]
            if reward.dtype is torch.float32 and not reward.shape:
                return cls(ring, plan, episodes, last, sizes)
        return None

    def __init__(
        self, ring: Ring, plan: Plan, episodes: Episodes, last: NStep, sizes: dict[str, list[int]]
    ) -> None:
        columns = dict(zip(ring.record.paths, ring.columns, strict=True))
        self._ring, self._n_step, self._final_rows = ring, last, episodes.has_final_rows
        self._rewards = columns.pop(episodes.reward)
        alike: dict[tuple[Any, ...], list[str]] = {}
        for path in columns:
            if episodes.has_final_rows:
                place = _BOTH if is_within(path, episodes.observation) else _HERE
            else:
                place = _NEXT if is_within(path, episodes.next_observation) else _HERE
            alike.setdefault((place, *sizes[path]), []).append(path)
        self._gathers, order = [], [episodes.reward, "discount"]
        for (place, *size), paths in alike.items():
            first = len(order)
            for path in paths:
                order += [path, episodes.next_path(path) or ""] if place is _BOTH else [path]
            back = np.arange(1 - size[0], 1)[None] if size else None
            sources = tuple(columns[path] for path in paths)
            self._gathers.append(_Gather(place, back, sources, slice(first, len(order))))
        self._blanks = Blanks([plan.output.specs[plan.output.indices[path]] for path in order])
        self._order = [order.index(path) for path in plan.output.paths]

    def read(
        self, env_ids: Array, positions: Array, bounds: Array, pinned: bool
    ) -> list[torch.Tensor]:
        """The leaves of the plan's output, ``[*positions.shape, *shape]``."""
        ring, outer = self._ring, positions.shape
        arrays, tensors = self._blanks.make(outer, pinned)
        places = np.empty((PLACE, 2, *outer), np.int64)
        weights = powers(self._n_step.gamma, self._n_step.n + 1)
        kernels.look_ahead(
            *(ring.start, self._rewards, self._final_rows, weights),
            *(env_ids, positions, bounds, places, arrays[0], arrays[1]),
        )
        own_rows = places[ROW]
        for place, back, columns, outputs in self._gathers:
            rows = own_rows
            if back is not None:
                rows = np.empty((2, *outer, back.size), np.int64)
                kernels.nearby_rows(own_rows, places[FIRST:], back, ring.max_length, rows)
            kernels.gather(rows[place], columns, arrays[outputs])
        return [tensors[at] for at in self._order]
