"""Drawing with a user's selector: it picks under the lock, and the engine reads at its picks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.engine import interface as words
from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.interface import Engine, PreparedPlan, set_importance_weights
from alfbuf.engine.plan import Plan
from alfbuf.errors import InvalidValueError
from alfbuf.replay.selectors.selector import Anchors, AnchorsInEnvs, Selector
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_number, as_values
from alfbuf.system.memory import Array

_PARTS_OF_A_DRAW = {"env ids": "int64", "positions": "int64", "probabilities": "float64"}


class OwnDraws:
    def __init__(self, engine: Engine, selector: Selector) -> None:
        self._engine = engine
        self._selector = selector

    def masses(self, plan: Plan) -> Array:
        """Under the lock: the selector's mass for each group."""
        return np.array([*map(self._mass, self.groups(plan))])

    def sample(
        self, prepared: PreparedPlan, anchor_infos: Array, row_infos: Array, outputs: Any, mode: int
    ) -> int:
        """As `Engine.sample`. A pick that is overrun later is replaced by a uniform one."""

        def locked() -> int:
            status, probabilities = self._pick(prepared, anchor_infos, mode)
            if probabilities is None:
                return status
            if self._engine.read(prepared, anchor_infos, row_infos, outputs, mode & words.COUNTED):
                raise InvalidValueError(f"{self._selector!r} drew what is not a valid anchor")
            self._set_probabilities(anchor_infos, probabilities)
            return words.DONE

        return self._engine.store.lock.call(locked, words.LOCK_WAIT_SECONDS, words.BUSY)

    def groups(self, plan: Plan) -> Sequence[Anchors]:
        """Under the lock: the valid anchors of each group of envs."""
        store = self._engine.store
        valid = ValidAnchors(self._engine, plan.rule)
        counts = valid.counts()
        return [AnchorsInEnvs(store, valid, counts, envs) for envs in self._envs_of_groups(plan)]

    def _envs_of_groups(self, plan: Plan) -> list[range]:
        envs = self._engine.store.envs
        size = envs // plan.groups
        return [range(first, first + size) for first in range(0, envs, size)]

    def _pick(
        self, prepared: PreparedPlan, anchor_infos: Array, mode: int
    ) -> tuple[int, Array | None]:
        """Under the lock: puts anchors in `anchor_infos`. Gives a status, and their chances if DONE."""
        groups = self.groups(prepared.plan)
        count = anchor_infos.size // words.ANCHOR_INFO_WORDS
        if status := self._engine.admit_draw(count, all(map(self._mass, groups)), mode):
            return status, None
        by_group = anchor_infos.reshape(len(groups), -1, words.ANCHOR_INFO_WORDS)
        for group, own in zip(groups, by_group, strict=True):
            env_ids, positions, probabilities = self._draw(group, len(own))
            own[:, words.ENV] = env_ids
            own[:, words.POSITION] = positions
            own.view(np.float64)[:, words.PROBABILITY] = probabilities
        return words.DONE, anchor_infos.view(np.float64)[..., words.PROBABILITY].copy()

    def _set_probabilities(self, anchor_infos: Array, probabilities: Array) -> None:
        """After the engine's read, which gives the picks those of a uniform draw."""
        anchor_infos.view(np.float64)[..., words.PROBABILITY] = probabilities
        if correction := as_number("correction", self._selector.correction):
            set_importance_weights(anchor_infos, correction)

    def _mass(self, group: Anchors) -> float:
        return as_number("a selector's mass", self._selector.mass(group)) if group.count else 0

    def _draw(self, group: Anchors, size: int) -> list[Array]:
        rng = randomness.numpy_generator(randomness.next_key(self._engine))
        drawn = self._selector.draw(group, size, rng)
        if not (isinstance(drawn, tuple | list) and len(drawn) == len(_PARTS_OF_A_DRAW)):
            raise InvalidValueError(f"draw must give {[*_PARTS_OF_A_DRAW]}, got {drawn!r:.80}")
        ids, positions, probabilities = (
            as_values(f"the selector's {name}", values, TensorSpec((), dtype), (size,), None)
            for (name, dtype), values in zip(_PARTS_OF_A_DRAW.items(), drawn, strict=True)
        )
        if not ((group.envs.start <= ids) & (ids < group.envs.stop)).all():
            raise InvalidValueError(f"{self._selector!r} drew an env that is not in {group.envs}")
        if not ((probabilities > 0) & (probabilities <= 1)).all():
            raise InvalidValueError(f"{self._selector!r} gave a probability outside (0, 1]")
        return [ids, positions, probabilities]
