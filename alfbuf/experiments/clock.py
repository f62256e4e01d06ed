"""Measuring where a run's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# The keys of "time" in a run's summary.
ACTIVITIES = ("envs", "buffer", "learner", "waiting", "evaluation", "checkpoints")


class Clock:
    """Adds up the time that the learner's process spends on each activity.

    Attributes:
        seconds: the total so far for each of `ACTIVITIES`.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._activity: str | None = None
        self._since = 0.0

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Counts the block's time for `activity`, apart from any timed block inside it."""
        outer = self._activity
        self._switch_to(activity)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, activity: str | None) -> None:
        now = time.perf_counter()
        if self._activity:
            self.seconds[self._activity] += now - self._since
        self._activity = activity
        self._since = now
