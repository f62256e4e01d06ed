"""Finishing a change before Ctrl-C, or another signal, can raise in the middle of it."""

import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType


def run_uninterrupted(work: Callable[[], None]) -> None:
    """Calls `work`, and only then runs the handlers of any signals that came meanwhile.

    `work` must not wait for another thread or process, because Ctrl-C could not end that wait.
    """
    if threading.current_thread() is not threading.main_thread():  # Only that one runs handlers.
        work()
        return
    # Each signal with a Python handler wraps the work in one more `_postpone`.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            work = functools.partial(_postpone, number, work)
    work()


def _postpone(number: int, work: Callable[[], None]) -> None:
    """Calls `work` with the signal `number` held back, and then runs its handler if it came."""
    handler = signal.getsignal(number)
    assert callable(handler)
    arrivals: list[FrameType | None] = []
    try:
        signal.signal(number, lambda _, frame: arrivals.append(frame))
        work()
    finally:
        signal.signal(number, handler)
        if arrivals:
            handler(number, arrivals[0])
