"""Cores and signals, of which each system offers a different part."""

import functools
import os
import signal
import socket
import time

from alfbuf.errors import UnsupportedError

# The signals that ask a process to end. SIGBREAK is Windows' Ctrl-Break.
STOP_SIGNALS: list[signal.Signals] = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]

# With this flag, sending to a dead peer raises an error instead of the signal SIGPIPE. Where the
# flag is missing, that holds only while SIGPIPE is ignored, which is Python's default.
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)

# Calling this lets another thread run on the core.
yield_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def require_pinning() -> None:
    """Raises an `UnsupportedError` if `pin_to` cannot work on this system."""
    if not hasattr(os, "sched_setaffinity"):
        raise UnsupportedError("cpu_affinity needs Linux: this system cannot pin a process")


def pin_to(cpu: int) -> None:
    """Makes this process run only on the core `cpu`."""
    os.sched_setaffinity(0, {cpu})
