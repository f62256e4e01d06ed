"""A function of the whole batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.transform import Read, Rows, Transform, refuse_order
from alfbuf.system.forks import call_without_lost_threads


def _as_function(name: str, value: Any) -> Any:
    if not callable(value):
        raise InvalidValueError(f"{name} must be callable, got {value!r:.80}")
    return value


@dataclasses.dataclass
class Map(Transform):
    """Passes each batch through ``fn(batch) -> batch``, on the output device. List it last.

    `fn` runs outside the lock, and may change the batch in place. If it is a module, it moves and
    is saved with the buffer. It needs no `episodes`.
    """

    fn: Callable[[Nest], Nest]

    needs_host = False
    _CHECKS: ClassVar = {"fn": _as_function}

    def apply(self, batch: Nest) -> Nest:
        result = call_without_lost_threads(self.fn, batch)
        if result is None:
            raise InvalidValueError("Map's function gave None: it must return the batch")
        return result

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        return read

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        raise refuse_order(self, later, "it takes a finished batch")
