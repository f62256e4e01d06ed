"""Timeouts for a wait that is made of several shorter ones."""

import math
import time
from collections.abc import Iterator
from typing import Any

from alfbuf.store.inputs import as_timeout


def deadline_of(timeout: Any) -> float:
    """When `timeout` runs out, by `time.monotonic`."""
    seconds = as_timeout(timeout)
    return math.inf if seconds is None else time.monotonic() + seconds


def slices(timeout: Any, longest: float) -> Iterator[float]:
    """A timeout of at most `longest` for each try, until `timeout` is up. There is always one."""
    deadline = deadline_of(timeout)
    yield min(max(deadline - time.monotonic(), 0), longest)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest)
