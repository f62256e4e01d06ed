"""Draws in proportion to priority.

The stored priorities are the truth. A sum tree for each env caches weight times validity, for the
window that was last asked for, and all processes share it. It is marked unsound while it changes,
so whoever finds it so, after a kill or Ctrl-C, builds it anew.
"""

import dataclasses
import math
import struct

import numpy as np
import torch

from alfbuf import kernels
from alfbuf.buffers.inputs import as_number
from alfbuf.buffers.layout import Kind, Slot, integers
from alfbuf.errors import FormatError, InvalidValueError
from alfbuf.kernels.protocol import CENSUS, FANOUT, Array, tree_levels
from alfbuf.replay.anchors import KEY, Anchors
from alfbuf.replay.part import State
from alfbuf.replay.selectors.selector import Draw, Selector
from alfbuf.specs import TensorSpec

_WEIGHTING = struct.Struct("2d")
_LOG_OF_LARGEST_WEIGHT = math.log(1e280)  # so that their sum is finite
_IS_SOUND, _VERSION = range(2)


@dataclasses.dataclass
class Prioritized(Selector):
    """Anchors in proportion to ``(priority + eps) ** alpha``.

    A new step gets the writer's priority, or else the largest seen so far, at first 1. Importance
    weights are ``(N * probability) ** -beta``, over the batch's largest.

    Args:
        alpha: 0 draws uniformly.
        beta: can be assigned at any time. It belongs to this process, and is in no state_dict.
        eps: with 0, a step of priority 0 is never drawn.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    _ADJUSTABLE = ("alpha", "beta", "eps")
    _CHECKS = dict.fromkeys(_ADJUSTABLE, as_number)

    @property
    def correction(self) -> float:
        return self.beta

    @property
    def bars_by_priority(self) -> bool:
        return not self.eps

    def slots(self, envs: int, max_length: int) -> dict[str, Slot]:
        real = TensorSpec((), torch.float64)
        return {
            "priorities": Slot(real, Kind.BY_POSITION, fill="largest_priority"),
            "largest_priority": Slot(real, initial=1),
            "tree": Slot(real.replace(shape=(envs, tree_levels(max_length)[-1])), Kind.CACHE),
            "tree_valid": Slot(TensorSpec((envs * max_length,), torch.bool), Kind.CACHE),
            "tree_census": Slot(integers(CENSUS, envs), Kind.CACHE),
            "tree_key": Slot(TensorSpec((_WEIGHTING.size + KEY.size,), torch.uint8), Kind.CACHE),
            "tree_status": Slot(integers(2), Kind.CACHE),
        }

    def check_state(self, state: State) -> None:
        try:
            self.check_priorities(state["priorities"])
            self.check_priorities(state["largest_priority"])
        except InvalidValueError as error:
            raise FormatError(f"the saved {error}") from None

    def mass(self, anchors: Anchors, group: slice) -> float:
        return float(self._tree(anchors)[group, -FANOUT].sum())

    def draw(
        self, anchors: Anchors, group: slice, size: int, rng: np.random.Generator
    ) -> Draw | None:
        picks, chances = np.empty((3, size), np.int64), np.empty(size)
        trees, low = self._tree(anchors)[group], anchors.low[group]
        fractions = rng.random(size)
        if kernels.tree_find(
            trees, low, group.start, anchors.max_length, fractions, picks, chances
        ):
            return picks, chances
        return None

    def chances(self, anchors: Anchors, group: slice, picks: Array) -> Array:
        weights: Array = self._tree(anchors)[picks[0], picks[1] % anchors.max_length]
        return weights / self.mass(anchors, group)

    def check_priorities(self, priorities: Array) -> float:
        if not priorities.size:
            return 0.0
        # argmin and argmax, which also find a NaN, take a third of the time of min and max.
        lowest, largest = priorities.item(priorities.argmin()), priorities.item(priorities.argmax())
        if not 0 <= lowest <= largest < math.inf:
            wrong = largest if lowest >= 0 else lowest
            raise InvalidValueError(f"priorities must be finite and at least 0, got {wrong}")
        if largest > 1 and self.alpha * math.log(largest + self.eps) > _LOG_OF_LARGEST_WEIGHT:
            raise InvalidValueError(f"priorities ** alpha must be under 1e280, got {largest}")
        return float(largest)

    def note_largest(self, state: State, largest: float) -> None:
        if largest > state["largest_priority"].item():
            state["largest_priority"][...] = largest

    def set_priorities(self, state: State, rows: Array, priorities: Array) -> None:
        status, tree = state["tree_status"].data, state["tree"]
        is_ours = state["tree_key"].tobytes().startswith(_WEIGHTING.pack(self.alpha, self.eps))
        was_sound, status[_IS_SOUND] = status[_IS_SOUND], False
        state["priorities"][rows] = priorities
        if was_sound and is_ours:
            # A row that the tree has not seen yet is set again when it catches up.
            weights = self._weights(priorities, state["tree_valid"][rows])
            kernels.tree_set(tree, len(state["priorities"]) // len(tree), rows, weights)
            status[_IS_SOUND] = True

    def _weights(self, priorities: Array, valid: Array) -> Array:
        weights: Array = priorities + self.eps
        if self.alpha:
            np.power(weights, self.alpha, out=weights)
        else:
            np.sign(weights, out=weights)  # 0 ** 0 would be 1
        weights *= valid
        return weights

    def _tree(self, anchors: Anchors) -> Array:
        """The trees, brought up to date for `anchors`."""
        state = anchors.state
        status, tree = state["tree_status"].data, state["tree"]
        key = _WEIGHTING.pack(self.alpha, self.eps) + anchors.key
        is_usable = status[_IS_SOUND] and state["tree_key"].tobytes() == key
        if is_usable and status[_VERSION] == anchors.version:
            return tree
        status[_IS_SOUND] = False
        census, valid = state["tree_census"], state["tree_valid"]
        if not is_usable:
            self.check_priorities(state["largest_priority"])  # alpha may have been raised
            tree[:], census[:], valid[:] = 0, 0, False
            state["tree_key"][:] = np.frombuffer(key, np.uint8)
        for rows in anchors.catch_up(census, valid):
            weights = self._weights(state["priorities"][rows], valid[rows])
            kernels.tree_set(tree, anchors.max_length, rows, weights)
        status[_VERSION], status[_IS_SOUND] = anchors.version, True
        return tree
