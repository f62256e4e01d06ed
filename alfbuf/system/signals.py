"""Finishing a change before Ctrl-C, or another signal, can raise in the middle of it."""

import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType


def run_uninterrupted(work: Callable[[], None]) -> None:
    """Calls `work`, which must not wait for others, and then answers the signals that came."""
    if threading.current_thread() is not threading.main_thread():  # where no handler runs
        work()
        return
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            work = functools.partial(_postpone, number, work)
    work()


def _postpone(number: int, work: Callable[[], None]) -> None:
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
