"""What a selector must do."""

import abc
from typing import Any

import numpy as np

from alfbuf.errors import UnsupportedError
from alfbuf.kernels.protocol import Array
from alfbuf.replay.anchors import Anchors
from alfbuf.replay.part import Part, State

# Picks ``[3, size]``, and the chance of each: an array, or one number for all.
Draw = tuple[Array, Any]


class Selector(Part, abc.ABC):
    """Draws from the valid anchors of a group of envs. Its methods run under the buffer's lock."""

    @property
    def correction(self) -> float:
        """The exponent of the importance weights."""
        return 0.0

    @property
    def bars_by_priority(self) -> bool:
        """Whether a priority can keep an anchor from being drawn, so that an update ends a wait."""
        return False

    @abc.abstractmethod
    def mass(self, anchors: Anchors, group: slice) -> float:
        """The sum of the anchors' weights; 0 if nothing can be drawn."""

    @abc.abstractmethod
    def draw(
        self, anchors: Anchors, group: slice, size: int, rng: np.random.Generator
    ) -> Draw | None:
        """`size` anchors, with replacement. None if nothing can be drawn."""

    @abc.abstractmethod
    def chances(self, anchors: Anchors, group: slice, picks: Array) -> Any:
        """The chance that one draw gives each of `picks`, which are valid anchors."""

    def check_priorities(self, priorities: Array) -> float:
        """Raises if some of `priorities` cannot be used; else gives the largest."""
        raise UnsupportedError("priorities need selector=Prioritized()")

    def note_largest(self, state: State, largest: float) -> None:
        """Takes note of the largest priority of a write or an update."""

    def set_priorities(self, state: State, rows: Array, priorities: Array) -> None:
        """Takes note of priorities that passed `check_priorities`, for stored rows."""
