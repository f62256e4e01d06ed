"""`Map`, which passes each finished batch through a user's function."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from alfbuf.errors import InvalidValueError
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import built_in
from alfbuf.replay.transforms.transform import Read, Rows, Transform, wrong_order_error
from alfbuf.system.forks import call_with_one_thread_if_forked


def _as_function(name: str, value: object) -> Callable[..., object]:
    if not callable(value):
        raise InvalidValueError(f"{name} must be callable, got {value!r:.80}")
    return value


@built_in
@dataclasses.dataclass
class Map(Transform):
    """Passes each finished batch through a function, on the output device.

    List it after all other transforms. Unlike those, it works in a buffer without `episodes`.

    Args:
        fn: ``fn(batch)`` returns the new batch, and may change its argument in place. It runs
            outside the buffer's lock. If it is a module, it moves and is saved with the buffer.

    Raises:
        InvalidValueError: if `fn` is not callable.
    """

    fn: Callable[[Nest], Nest]

    needs_host = False
    _CHECKS: ClassVar = {"fn": _as_function}

    def apply(self, batch: Nest) -> Nest:
        """Returns what `fn` makes of `batch`, and raises if that is None."""
        result = call_with_one_thread_if_forked(self.fn, batch)
        if result is None:
            raise InvalidValueError("Map's function gave None: it must return the batch")
        return result

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        return (
            read  # It changes nothing while rows are read. The pipeline calls `apply` afterwards.
        )

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        raise wrong_order_error(self, later, "it takes a finished batch")
