"""Draws with a user's selector. It chooses anchors under the lock, and the engine reads there."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.interface import (
    ANCHOR_INFO_WORDS,
    BUSY,
    COUNTED,
    DONE,
    ENV,
    LOCK_WAIT_SECONDS,
    POSITION,
    PROBABILITY,
    Engine,
    PreparedPlan,
    set_importance_weights,
)
from alfbuf.engine.plan import Plan
from alfbuf.errors import InvalidValueError
from alfbuf.replay.selectors.selector import Anchors, AnchorsInEnvs, Selector
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_number, as_values
from alfbuf.system.memory import Array

# What `Selector.draw` returns, by the names that errors use.
_SPECS_OF_A_DRAW = {
    "env ids": TensorSpec((), "int64"),
    "positions": TensorSpec((), "int64"),
    "probabilities": TensorSpec((), "float64"),
}


class DrawnAnchors(NamedTuple):
    """The anchors that were drawn from one group of envs. Each array is ``[size]``."""

    env_ids: Array
    positions: Array
    probabilities: Array


class PythonDraws:
    """Stands in for `Engine.sample` when a selector's `draw` has to choose the anchors.

    The caller must hold the store's lock for every method but `sample`.
    """

    def __init__(self, engine: Engine, selector: Selector) -> None:
        self._engine = engine
        self._selector = selector

    def sample(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Sequence[Array],
        mode: int,
    ) -> int:
        """Draws and reads under the lock. The arguments and the status are `Engine.sample`'s.

        Outputs that pass through a user's code are read later, without the lock. If a writer
        overruns a sample then, the engine replaces its anchor by one that it draws uniformly.
        """

        def draw_and_read() -> int:
            status, probabilities = self._draw_into(prepared, anchor_infos, mode)
            if probabilities is None:
                return status
            if self._engine.read(prepared, anchor_infos, row_infos, outputs, mode & COUNTED):
                raise InvalidValueError(f"{self._selector!r} drew what is not a valid anchor")
            self._set_probabilities(anchor_infos, probabilities)
            return DONE

        return self._engine.store.lock.call(draw_and_read, LOCK_WAIT_SECONDS, BUSY)

    def masses(self, plan: Plan) -> Array:
        """Returns the sum of the valid anchors' weights for each group of envs."""
        return np.array([self._mass(anchors) for anchors in self.anchors_by_group(plan)])

    def anchors_by_group(self, plan: Plan) -> Sequence[Anchors]:
        """Returns the valid anchors of each group of envs."""
        store = self._engine.store
        valid = ValidAnchors(self._engine, plan.rule)
        counts = valid.counts()
        return [AnchorsInEnvs(store, valid, counts, envs) for envs in self._envs_by_group(plan)]

    def _envs_by_group(self, plan: Plan) -> list[range]:
        envs = self._engine.store.envs
        size = envs // plan.groups
        return [range(first, first + size) for first in range(0, envs, size)]

    def _draw_into(
        self, prepared: PreparedPlan, anchor_infos: Array, mode: int
    ) -> tuple[int, Array | None]:
        """Draws anchors for all groups, and writes them into `anchor_infos`.

        Returns DONE and a copy of their probabilities. If nothing can be drawn now, it returns the
        status that says why, and None.
        """
        groups = self.anchors_by_group(prepared.plan)
        count = anchor_infos.size // ANCHOR_INFO_WORDS
        has_anchors = all(self._mass(anchors) for anchors in groups)
        status = self._engine.admit_draw(count, has_anchors, mode)
        if status != DONE:
            return status, None
        infos_by_group = anchor_infos.reshape(len(groups), -1, ANCHOR_INFO_WORDS)
        for anchors, infos in zip(groups, infos_by_group, strict=True):
            drawn = self._draw(anchors, len(infos))
            infos[:, ENV] = drawn.env_ids
            infos[:, POSITION] = drawn.positions
            infos.view(np.float64)[:, PROBABILITY] = drawn.probabilities
        return DONE, anchor_infos.view(np.float64)[..., PROBABILITY].copy()

    def _set_probabilities(self, anchor_infos: Array, probabilities: Array) -> None:
        """Puts the selector's probabilities and importance weights into `anchor_infos`.

        This must follow the engine's read, which writes those of a uniform draw.
        """
        anchor_infos.view(np.float64)[..., PROBABILITY] = probabilities
        correction = as_number("correction", self._selector.correction)
        if correction:
            set_importance_weights(anchor_infos, correction)

    def _mass(self, anchors: Anchors) -> float:
        if not anchors.count:
            return 0
        return as_number("a selector's mass", self._selector.mass(anchors))

    def _draw(self, anchors: Anchors, size: int) -> DrawnAnchors:
        """Calls the selector's `draw` for one group, and checks what it returns."""
        rng = randomness.numpy_generator(randomness.next_key(self._engine))
        result = self._selector.draw(anchors, size, rng)
        if not (isinstance(result, tuple | list) and len(result) == len(_SPECS_OF_A_DRAW)):
            raise InvalidValueError(f"draw must give {[*_SPECS_OF_A_DRAW]}, got {result!r:.80}")
        env_ids, positions, probabilities = (
            as_values(f"the selector's {name}", values, spec, (size,), None)
            for (name, spec), values in zip(_SPECS_OF_A_DRAW.items(), result, strict=True)
        )
        if not ((anchors.envs.start <= env_ids) & (env_ids < anchors.envs.stop)).all():
            raise InvalidValueError(f"{self._selector!r} drew an env that is not in {anchors.envs}")
        if not ((probabilities > 0) & (probabilities <= 1)).all():
            raise InvalidValueError(f"{self._selector!r} gave a probability outside (0, 1]")
        return DrawnAnchors(env_ids, positions, probabilities)
