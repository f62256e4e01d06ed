"""What env workers and actors have in common as child processes: how they start and end."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing.context import BaseContext

import numpy as np
import torch

from alfbuf.errors import InvalidValueError

# How long a child gets to end by itself, before it is ended by force.
GRACE_SECONDS = 5.0
_PARENT_POLL_SECONDS = 1.0
# A shell's exit code for a process that a signal ended is this plus the signal's number.
_SIGNAL_EXIT_CODE = 128


def as_context(context: str | BaseContext | None) -> BaseContext:
    """Returns the multiprocessing context for a start method. None means the default method."""
    if isinstance(context, BaseContext):
        return context
    methods = multiprocessing.get_all_start_methods()
    if context is None:
        # Asking multiprocessing for its default context would fix the global start method.
        context = multiprocessing.get_start_method(allow_none=True) or methods[0]
    elif context not in methods:
        raise InvalidValueError(f"context must be one of {methods}, got {context!r}")
    return multiprocessing.get_context(context)


def set_up_child_process(sigterm_delay: float = 0.0) -> None:
    """Makes this child leave Ctrl-C to its parent, unwind on SIGTERM, and end with the parent.

    It also limits torch to one thread, and reseeds the global generators of NumPy and torch.

    Args:
        sigterm_delay: the child sends itself SIGTERM so many seconds after the parent has ended.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNAL_EXIT_CODE + number))
    threading.Thread(
        target=_end_with_parent, args=(os.getppid(), sigterm_delay), daemon=True
    ).start()
    torch.set_num_threads(1)  # After a fork, torch's thread pool would hang.
    # Forked children would otherwise all draw the same numbers.
    np.random.seed()
    torch.default_generator.seed()


def _end_with_parent(parent_pid: int, sigterm_delay: float) -> None:
    """Waits for the parent's end, and then ends this process.

    It watches both the parent's pipe and this process's parent id, since neither is enough. The
    parent's other children can keep the pipe open, and under forkserver `parent_pid` is the
    server's.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and os.getppid() == parent_pid:
        parent.join(_PARENT_POLL_SECONDS)
    time.sleep(sigterm_delay)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
