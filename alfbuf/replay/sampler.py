"""One process's way of drawing batches from a ring."""

from typing import Any

import numpy as np
import torch

from alfbuf.buffers.inputs import as_count, as_length
from alfbuf.buffers.ring import Ring
from alfbuf.buffers.storage import GENERATION, STOPPED
from alfbuf.errors import InvalidValueError, NotEnoughDataError, WaitTimeoutError
from alfbuf.kernels.protocol import Array
from alfbuf.kernels.tensors import is_host
from alfbuf.replay.anchors import BOUNDARIES, UNBOUNDED, Anchors, Window
from alfbuf.replay.batch_info import BatchInfo, Origin
from alfbuf.replay.limiter import SamplesPerInsert
from alfbuf.replay.reader import Plan, needs_episodes, read_transformed, window_rows, zero_padding
from alfbuf.replay.selectors.selector import Draw, Selector
from alfbuf.replay.shortcut import Shortcut
from alfbuf.replay.transforms.transform import Rows

Batch = tuple[list[torch.Tensor], BatchInfo]

_KEPT_WINDOWS = 4  # each may hold a byte for every row


class Request:
    """The checked arguments of a `get_batch`, but for its size.

    Attributes:
        groups: the ranges of envs to draw from, one batch each.
        is_grouped: whether the batch has an axis for them.
        is_timed: whether it has a time axis.
    """

    def __init__(
        self, ring: Ring, plan: Plan, batch_length: Any, boundary: Any, burn_in: Any, groups: Any
    ) -> None:
        self.is_timed, self.is_grouped = batch_length is not None, groups is not None
        length = as_length("batch_length", batch_length) if self.is_timed else 1
        burn_in = as_count("burn_in", burn_in, 0, 2**30)
        if boundary not in BOUNDARIES:
            raise InvalidValueError(f"boundary must be one of {BOUNDARIES}, got {boundary!r}")
        if boundary != "cross" and plan.episodes is None:
            raise needs_episodes(f"boundary={boundary!r}")
        if burn_in and not self.is_timed:
            raise InvalidValueError("burn_in needs a batch_length")
        if boundary != "pad" and burn_in + length > ring.max_length:
            raise NotEnoughDataError(
                f"a window of {burn_in + length} rows can never fit max_length={ring.max_length}"
            )
        count = as_count("groups", groups) if self.is_grouped else 1
        size, rest = divmod(ring.envs, count)
        if rest:
            raise InvalidValueError(f"groups={count} does not divide {ring.envs} envs evenly")
        self.groups = [slice(first, first + size) for first in range(0, ring.envs, size)]
        self.window = Window(length, burn_in, boundary, plan.before, plan.after)


class Sampler:
    """Joins a ring, a plan, a selector and a limiter. It keeps nothing that cannot be rebuilt."""

    def __init__(
        self,
        ring: Ring,
        plan: Plan,
        selector: Selector,
        limiter: SamplesPerInsert | None,
        output: torch.device | None,
    ) -> None:
        self._ring, self._plan, self._selector, self._limiter = ring, plan, selector, limiter
        output = output or ring.device
        self._pins = output.type == "cuda"
        self._info_device = None if is_host(output) else output
        self._shortcut = Shortcut.find(ring, plan)
        self._requests: dict[Any, Request] = {}
        self._anchors: dict[Window, Anchors] = {}

    def request(self, batch_length: Any, boundary: Any, burn_in: Any, groups: Any) -> Request:
        # With their types, since 1.0 and True are equal to 1.
        key = (
            batch_length,
            boundary,
            burn_in,
            groups,
            type(batch_length),
            type(burn_in),
            type(groups),
        )
        try:
            return self._requests[key]
        except (KeyError, TypeError):
            pass
        request = Request(self._ring, self._plan, *key[:4])
        if {int, type(None)}.issuperset(key[4:]) and len(self._requests) < 256:
            self._requests[key] = request
        return request

    def anchors(self, window: Window) -> Anchors:
        """The valid anchors as they are now. Call it, and use them, under the lock."""
        anchors = self._anchors.get(window)
        if anchors is None or anchors.generation != self._ring.signals[GENERATION]:
            if len(self._anchors) >= _KEPT_WINDOWS:
                del self._anchors[next(iter(self._anchors))]
            anchors = self._anchors[window] = Anchors(self._ring, self._plan.episodes, window)
        anchors.refresh()
        return anchors

    def can_sample(self, size: int, request: Request) -> bool:
        with self._ring.monitor:
            return self._is_admitted(size, request) and self._has_anchors(request)

    def sample(self, size: int, request: Request, timeout: float | None, waits: bool) -> Batch:
        ring = self._ring
        if not waits:
            with ring.monitor:
                if batch := self._draw(size, request):
                    return batch
                raise self._shortage(request)

        def attempt() -> Batch | None:
            is_admitted = self._is_admitted(size, request)
            if is_admitted and self._has_anchors(request):
                batch = self._draw(size, request)
                if self._limiter:
                    ring.monitor.notify()
                    self._limiter.note_draw(ring.state, size * len(request.groups))
                return batch
            cannot_wait = ring.signals[STOPPED] or not (ring.shared or timeout == 0)
            if cannot_wait and not self._has_anchors(request):
                raise self._shortage(request)
            return None

        if batch := ring.wait(attempt, timeout):
            return batch
        held = ", or the limiter held it back" if self._limiter else ""
        raise WaitTimeoutError(f"no batch in {timeout} s: there was too little data{held}")

    def gather_all(self) -> Batch:
        ring, episodes = self._ring, self._plan.episodes
        with ring.monitor:
            sizes, all_envs = ring.sizes(), np.arange(ring.envs)
            offsets = np.arange(sizes.max())
            is_real = offsets < sizes[:, None]
            positions = ring.start[:, None] + np.where(is_real, offsets, 0)
            env_ids = all_envs[:, None].repeat(len(offsets), axis=1)
            leaves = ring.read(ring.rows_at(env_ids, positions), self._pins)
            bounds = episodes.bounds(ring.state, env_ids, positions) if episodes else None
            picks = np.stack([all_envs, ring.start])
        origin = Origin(picks, 1, 0, positions, bounds, is_real, 0, self._info_device)
        return zero_padding(leaves, is_real), BatchInfo._of(origin)

    def read(self, request: Request, draw: Draw, rng: np.random.Generator) -> Batch:
        """The batch at anchors that were drawn under the same hold of the lock."""
        ring, plan, window = self._ring, self._plan, request.window
        picks, episodes = draw[0], plan.episodes
        is_real: Array | None = None
        if request.is_timed:
            env_ids, positions, is_real = window_rows(ring, episodes, window, picks)
            own_rows = ring.rows_at(env_ids, positions)
        else:
            env_ids, positions, own_rows = picks[0], picks[1], picks[2]
        bounds = episodes.bounds(ring.state, env_ids, positions) if episodes else None
        if self._shortcut and bounds is not None:
            leaves = self._shortcut.read(env_ids, positions, bounds, self._pins)
        elif episodes and bounds is not None and plan.transforms:
            flat = env_ids.ravel(), positions.ravel(), bounds.reshape(len(bounds), -1)
            width = window.burn_in + window.length
            rows = Rows(ring, episodes, *flat, width, window.burn_in, plan.keeps_flags)
            leaves = read_transformed(ring, plan, rows, own_rows, rng, self._pins)
        else:
            leaves = ring.read(own_rows, self._pins)
        beta = self._selector.correction
        origin = (*draw, beta, positions, bounds, is_real, window.burn_in, self._info_device)
        return leaves if is_real is None else zero_padding(leaves, is_real), BatchInfo._of(origin)

    def _draw(self, size: int, request: Request) -> Batch | None:
        anchors, rng = self.anchors(request.window), self._ring.generator()
        if request.is_grouped:
            draws = [self._selector.draw(anchors, group, size, rng) for group in request.groups]
            draw = _stack([draw for draw in draws if draw], size) if all(draws) else None
        else:
            draw = self._selector.draw(anchors, request.groups[0], size, rng)
        if draw is None:
            return None
        batch = self.read(request, draw, rng)
        self._ring.advance()
        return batch

    def _is_admitted(self, size: int, request: Request) -> bool:
        if self._limiter is None or self._ring.signals[STOPPED]:
            return True
        return self._limiter.admits_draw(self._ring.state, size * len(request.groups))

    def _has_anchors(self, request: Request) -> bool:
        anchors = self.anchors(request.window)
        if all(self._selector.mass(anchors, group) for group in request.groups):
            return True
        if self._limiter and self._limiter.note_starving(self._ring.state):
            self._ring.monitor.notify()
        return False

    def _shortage(self, request: Request) -> NotEnoughDataError:
        anchors = self.anchors(request.window)
        masses = [self._selector.mass(anchors, group) for group in request.groups]
        group = request.groups[masses.index(0)]
        where = f" in envs {group.start} to {group.stop - 1}" if request.is_grouped else ""
        if anchors.count(group):
            return NotEnoughDataError(f"every valid anchor{where} has a priority of 0")
        length, burn_in, boundary, before, after = request.window
        needs = (
            f"a {boundary!r} window of {burn_in + length} rows" if request.is_timed else "a step"
        )
        for reach, side, edge in [(before, "behind", "start"), (after, "ahead", "close")]:
            if reach:
                rows = "" if reach == UNBOUNDED else f"{reach} rows {side} or "
                needs += f", and {rows}its episode's {edge}"
        return NotEnoughDataError(
            f"no valid anchor{where} among {self._ring.sizes(group).sum()} stored rows: "
            f"a sample needs {needs}"
        )


def _stack(draws: list[Draw], size: int) -> Draw:
    picks, chances = np.empty((3, len(draws), size), np.int64), np.empty((len(draws), size))
    for index, draw in enumerate(draws):
        picks[:, index], chances[index] = draw
    return picks, chances
