"""Cores and signals, of which each system offers a different part."""

import functools
import os
import signal
import socket
import time

from alfbuf.errors import UnsupportedError

# Those that ask a process to end. SIGBREAK is Windows' Ctrl-Break.
STOP_SIGNALS: list[signal.Signals] = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]

# Without this flag, a send to a dead peer is harmless only while SIGPIPE is ignored, the default.
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)

yield_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_pinning() -> None:
    if not hasattr(os, "sched_setaffinity"):
        raise UnsupportedError("cpu_affinity needs Linux: this system cannot pin a process")


def pin_to(cpu: int) -> None:
    os.sched_setaffinity(0, {cpu})
