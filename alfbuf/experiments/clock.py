"""Where a run's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PARTS = ("envs", "buffer", "learner", "waiting", "evaluation", "checkpoints")


class Clock:
    """Books each moment of the learner's process to the innermost part that is being timed."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self._part: str | None = None
        self._since = 0.0

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        outer = self._switch(part)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, part: str | None) -> str | None:
        now = time.perf_counter()
        before = self._part
        if before:
            self.seconds[before] += now - self._since
        self._part = part
        self._since = now
        return before
