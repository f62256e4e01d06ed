"""Drawing with a user's selector: it picks under the lock, and the engine reads at its picks."""

from typing import Any

import numpy as np

from alfbuf.engine import interface as words
from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.interface import Engine, Program, set_importance_weights
from alfbuf.engine.plan import Plan
from alfbuf.errors import InvalidValueError
from alfbuf.replay.selectors.selector import Anchors, Selector
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_number, as_values
from alfbuf.system.memory import Array

_PARTS_OF_A_DRAW = {"env ids": "int64", "positions": "int64", "probabilities": "float64"}


class OwnDraws:
    def __init__(self, engine: Engine, selector: Selector) -> None:
        self._engine, self._selector = engine, selector

    def masses(self, plan: Plan) -> Array:
        """Under the lock: the selector's mass for each group."""
        return np.array([*map(self._mass, self._groups(plan))])

    def sample(self, program: Program, picks: Array, spans: Array, outputs: Any, mode: int) -> int:
        """As `Engine.sample`. A pick that is overrun later is replaced by a uniform one."""
        engine, store = self._engine, self._engine.store

        def locked() -> int:
            groups, count = self._groups(program.plan), picks.size // words.PICK_WORDS
            status = engine.admit_draw(count, all(map(self._mass, groups)), mode)
            if status:
                return status
            rng = randomness.numpy_generator(randomness.next_key(engine))
            drawn = [self._draw(group, picks.shape[-2], rng) for group in groups]
            ids, positions, chances = (
                np.reshape(x, picks.shape[:-1]) for x in zip(*drawn, strict=True)
            )
            picks[..., words.ENV], picks[..., words.POSITION] = ids, positions
            if engine.read(program, picks, spans, outputs, mode & words.COUNTED):
                raise InvalidValueError(f"{self._selector!r} drew what is not a valid anchor")
            picks.view(np.float64)[..., words.CHANCE] = chances
            set_importance_weights(picks, as_number("correction", self._selector.correction))
            return words.DONE

        return store.lock.call(locked, words.PATIENCE, words.BUSY)

    def _groups(self, plan: Plan) -> list[Anchors]:
        store = self._engine.store
        valid = ValidAnchors(self._engine, plan.rule)
        counts = valid.counts()
        size = store.envs // plan.groups
        groups = [range(first, first + size) for first in range(0, store.envs, size)]
        return [Anchors(store, valid, counts, envs) for envs in groups]

    def _mass(self, group: Anchors) -> float:
        return as_number("a selector's mass", self._selector.mass(group)) if group.count else 0

    def _draw(self, group: Anchors, size: int, rng: np.random.Generator) -> list[Array]:
        drawn = self._selector.draw(group, size, rng)
        if not (isinstance(drawn, tuple | list) and len(drawn) == len(_PARTS_OF_A_DRAW)):
            raise InvalidValueError(f"draw must give {[*_PARTS_OF_A_DRAW]}, got {drawn!r:.80}")
        ids, positions, chances = (
            as_values(f"the selector's {name}", values, TensorSpec((), dtype), (size,), None)
            for (name, dtype), values in zip(_PARTS_OF_A_DRAW.items(), drawn, strict=True)
        )
        if not ((group.envs.start <= ids) & (ids < group.envs.stop)).all():
            raise InvalidValueError(f"{self._selector!r} drew an env that is not in {group.envs}")
        if not ((chances > 0) & (chances <= 1)).all():
            raise InvalidValueError(f"{self._selector!r} gave a probability outside (0, 1]")
        return [ids, positions, chances]
