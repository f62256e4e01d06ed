"""Timeouts for a wait that is made of several shorter ones."""

import math
import time
from collections.abc import Iterator

from alfbuf.store.inputs import as_timeout


def deadline_of(timeout: float | None) -> float:
    """Returns the `time.monotonic` at which `timeout` runs out. For None that is infinity."""
    seconds = as_timeout(timeout)
    return math.inf if seconds is None else time.monotonic() + seconds


def short_timeouts(timeout: float | None, longest: float) -> Iterator[float]:
    """Yields a timeout of at most `longest` seconds for each try, until `timeout` has run out.

    There is always a first try, even if `timeout` is 0.
    """
    deadline = deadline_of(timeout)
    left = max(deadline - time.monotonic(), 0)
    while True:
        yield min(left, longest)
        left = deadline - time.monotonic()
        if left <= 0:
            return
