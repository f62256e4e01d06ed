"""The writes that need more than the ring: with final rows, priorities or a limiter."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.inputs import as_timeout, as_values
from alfbuf.buffers.ring import Ring
from alfbuf.buffers.storage import STOPPED
from alfbuf.errors import InvalidValueError, WaitTimeoutError
from alfbuf.kernels.protocol import CLOSED, PHASE, TIMED, Array
from alfbuf.nest.structure import Nest
from alfbuf.replay import endings
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.limiter import SamplesPerInsert
from alfbuf.replay.selectors.selector import Selector
from alfbuf.specs import TensorSpec

PRIORITY = TensorSpec((), torch.float64)


class Adder:
    """Checks a write whole, waits for the limiter, and then makes it in one hold of the lock.

    Attributes:
        offers: without and with a final observation, the ring's `offer` if a write that brings no
            priorities may try that first, and else None.
    """

    def __init__(
        self,
        ring: Ring,
        episodes: Episodes | None,
        selector: Selector,
        limiter: SamplesPerInsert | None,
    ) -> None:
        self._ring, self._episodes, self._selector = ring, episodes, selector
        self._limiter, self._layout = limiter, episodes.layout if episodes else None
        offer = None if limiter else ring.offer
        self.offers = offer, offer if self._layout == "same_step" else None

    def check_without_final_rows(
        self, batch: Nest, env_ids: Any, mode: int
    ) -> tuple[list[Any], Array]:
        leaves, ids = self._ring.check(batch, env_ids, mode)
        if self._layout == "same_step" and (ends := endings.flagged(self._ring, leaves)).any():
            raise endings.missing_final_observation(ids[ends.any(axis=1)])
        return leaves, ids

    def add(self, batch: Nest, env_ids: Any, final: Any, priorities: Any, timeout: Any) -> None:
        """One step for each env. An int for `env_ids` means that there is no env axis."""
        ring, has_env_axis = self._ring, type(env_ids) is not int
        self._refuse_final_observation(final, "same_step")
        leaves, ids = ring.check(batch, env_ids, 0)
        largest = self._attach_priorities(leaves, priorities, (len(ids),) if has_env_axis else ())
        lengths = None
        if self._layout == "same_step" and (ends := endings.flagged(ring, leaves)[:, 0]).any():
            leaves, lengths = self._with_final_rows(leaves, final, ids, ends, has_env_axis)
        self._commit(lambda: ring.append(leaves, ids, 0, lengths), len(ids), largest, timeout)

    def add_episode(
        self, steps: Nest, env_id: int, final: Any, priorities: Any, timeout: Any
    ) -> None:
        ring = self._ring
        assert self._episodes
        self._refuse_final_observation(final, "same_step", "next_step")
        leaves, ids = ring.check(steps, env_id, TIMED)
        ends = endings.flagged(ring, leaves)[0]
        if not len(ends):
            raise InvalidValueError("an episode needs at least one step")
        endings.require_one_episode(self._episodes, ends, final is not None)
        largest = self._attach_priorities(leaves, priorities, (len(ends),))
        if final is None and self._layout == "next_step" and endings.ends_truncated(ring, leaves):
            raise InvalidValueError(
                "the episode's last row is truncated, so the observation after it is needed: "
                "add a final row, or pass final_observation"
            )
        if final is not None or self._layout == "same_step":
            leaves, _ = self._with_final_rows(leaves, final, ids, np.ones(1, bool), False)

        def write() -> None:
            ring.restart_episodes(ids)
            ring.append(leaves, ids)
            ring.set_cursor(PHASE, ids, CLOSED)

        self._commit(write, len(ends), largest, timeout)

    def _refuse_final_observation(self, final: Any, *unless: str) -> None:
        if final is not None and self._layout not in unless:
            raise InvalidValueError(
                f"final_observation is for episodes='same_step', and not for {self._layout!r}"
            )

    def _with_final_rows(
        self, leaves: list[Any], final: Any, ids: Array, ends: Array, has_env_axis: bool
    ) -> tuple[list[Array], Array]:
        assert self._episodes
        finals = endings.final_leaves(self._ring, self._episodes, final, ids, ends, has_env_axis)
        return endings.with_final_rows(self._ring, self._episodes, leaves, finals, ends)

    def _attach_priorities(
        self, leaves: list[Any], priorities: Any, shape: tuple[int, ...]
    ) -> float | None:
        """Puts `priorities`, if there are any, after `leaves`, and gives the largest."""
        if priorities is None:
            return None
        values = as_values("priorities", priorities, PRIORITY, shape, None).copy()
        leaves.append(values.reshape(leaves[0].shape[:2]))
        return self._selector.check_priorities(values)

    def _commit(
        self, write: Callable[[], Any], rows: int, largest: float | None, timeout: Any
    ) -> None:
        ring, limiter = self._ring, self._limiter

        def attempt() -> bool | None:
            if limiter and not ring.signals[STOPPED] and not limiter.admits_write(ring.state, rows):
                return None
            if largest is not None:
                self._selector.note_largest(ring.state, largest)
            write()
            return True

        if not ring.wait(attempt, as_timeout(timeout)):
            raise WaitTimeoutError(f"the limiter held the write back for {timeout} s")
