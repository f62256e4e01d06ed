"""Starting a process in which NumPy's and torch's global generators are not locked.

A lock that another thread holds during a fork stays held in the child, where that thread does not
exist. An actor or an env's worker would then hang as soon as it seeds the generator.

NumPy's generator can be replaced in the child. torch's can be neither replaced nor held for the
fork. So the fork waits for a gap between draws, and the child then probes the lock. If the lock is
held all the same, the child exits, and the parent forks again.
"""

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from numpy.random import mtrand

from alfbuf.errors import StateError

_FREE_LOCK_SECONDS = 1e-3  # A call that takes longer has probably waited for a draw.
_GAP_WAIT_SECONDS = 1.0  # how long a fork waits for a gap between draws
_FIRST_PROBE_SECONDS = 0.05  # how long the first child waits for the lock
_LONGEST_PROBE_SECONDS = 0.5  # Each later child waits twice as long, up to this.
_RETRY_SECONDS = 60.0  # how long the parent goes on forking
_POLL_SECONDS = 0.1  # between the parent's checks that the child is alive

# Whether this thread is in `_fork`. The wait for a gap applies to no other fork.
_is_starting = contextvars.ContextVar("is_starting", default=False)


def start_process(
    context: Any, target: Callable[..., None], args: tuple[object, ...], *, name: str, daemon: bool
) -> BaseProcess:
    """Starts ``target(*args)`` in a process of the multiprocessing `context`, and returns that.

    `target` must seed torch's generator, because the probe may have drawn from it.

    Raises:
        StateError: if other threads kept torch's generator locked during every fork.
    """
    new_process: Callable[..., BaseProcess] = context.Process
    if context.get_start_method() != "fork" or threading.active_count() == 1:
        process = new_process(target=target, args=args, name=name, daemon=daemon)
        process.start()
        return process
    deadline = time.monotonic() + _RETRY_SECONDS
    probe_seconds = _FIRST_PROBE_SECONDS
    while time.monotonic() < deadline:
        from_child, to_parent = context.Pipe(duplex=False)
        probe_args = (to_parent, probe_seconds, target, args)
        process = new_process(target=_run_unless_locked, args=probe_args, name=name, daemon=daemon)
        with from_child, to_parent:
            if _fork(process, from_child):
                return process
        process.join()
        process.close()
        probe_seconds = min(2 * probe_seconds, _LONGEST_PROBE_SECONDS)
    raise StateError(
        f"cannot fork {name}: other threads kept torch's global generator locked. Give them a "
        'torch.Generator of their own, or pass context="spawn"'
    )


def _fork(process: BaseProcess, from_child: Connection) -> bool:
    """Starts the child, and returns False if it reports that it found the lock held.

    If the child dies before it reports, this returns True, and leaves it to the caller to notice.
    """
    token = _is_starting.set(True)
    try:
        process.start()
        while not from_child.poll(_POLL_SECONDS):
            if not process.is_alive() and not from_child.poll():
                return True
        return bool(from_child.recv())
    except BaseException:
        if process.pid is not None:  # Nobody else knows of it yet.
            process.kill()
        raise
    finally:
        _is_starting.reset(token)


def _run_unless_locked(
    to_parent: Connection, seconds: float, target: Callable[..., None], args: tuple[object, ...]
) -> None:
    """Runs in the child: probes torch's generator, reports, and then calls `target` or exits."""
    _is_starting.set(False)
    # A draw waits for the lock without the GIL, so this thread can give up on it.
    probe = threading.Thread(target=lambda: torch.rand((), device="cpu"), daemon=True)
    probe.start()
    probe.join(seconds)
    is_free = not probe.is_alive()
    with to_parent, contextlib.suppress(BrokenPipeError):
        to_parent.send(is_free)
    if not is_free:
        os._exit(0)
    target(*args)


def _await_gap_between_draws() -> None:
    """Runs just before a fork, and waits until no thread is drawing from torch's generator.

    `get_state` keeps the GIL while it waits for the lock, so no thread can start another draw.
    """
    if not _is_starting.get():
        return
    deadline = time.monotonic() + _GAP_WAIT_SECONDS
    while time.monotonic() < deadline:
        began = time.monotonic()
        torch.default_generator.get_state()
        if time.monotonic() - began < _FREE_LOCK_SECONDS:
            return


def _free_numpys_generator() -> None:
    """Runs in a forked child, and replaces NumPy's global generator if that is locked."""
    bit_generator = mtrand.get_bit_generator()
    if bit_generator.lock.acquire(blocking=False):
        bit_generator.lock.release()
    else:
        mtrand.set_bit_generator(type(bit_generator)())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_await_gap_between_draws, after_in_child=_free_numpys_generator)
