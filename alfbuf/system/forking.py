"""Starting a process whose global generators, NumPy's and torch's, are not locked.

A lock that another thread holds during a fork stays held in the child, where that thread does not
exist. An actor or an env's worker would then hang as soon as it seeds the generator. NumPy's can be
replaced in the child. torch's can be neither replaced nor held for the fork. So the fork waits for
a gap between draws, and a child that finds the lock held all the same ends, and is forked again.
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

# All are seconds.
_FREE_LOCK = 1e-3  # a call that takes longer has probably waited for a draw
_GAP_PATIENCE = 1.0  # how long a fork waits for a gap
_FIRST_PROBE, _LONGEST_PROBE = 0.05, 0.5  # how long a child waits for the lock
_PATIENCE = 60.0

_is_starting = contextvars.ContextVar("is_starting", default=False)


def start_process(
    context: Any, target: Callable[..., None], args: tuple[Any, ...], *, name: str, daemon: bool
) -> BaseProcess:
    """Starts ``context.Process``. `target` must seed torch's generator, which may have moved on."""
    new_process: Callable[..., BaseProcess] = context.Process
    if context.get_start_method() != "fork" or threading.active_count() == 1:
        process = new_process(target=target, args=args, name=name, daemon=daemon)
        process.start()
        return process
    deadline = time.monotonic() + _PATIENCE
    probe_seconds = _FIRST_PROBE
    while time.monotonic() < deadline:
        verdicts, reporter = context.Pipe(duplex=False)
        guarded = (reporter, probe_seconds, target, args)
        process = new_process(target=_run_unless_locked, args=guarded, name=name, daemon=daemon)
        with verdicts, reporter:
            if _fork(process, verdicts):
                return process
        process.join()
        process.close()
        probe_seconds = min(2 * probe_seconds, _LONGEST_PROBE)
    raise StateError(
        f"cannot fork {name}: other threads kept torch's global generator locked. Give them a "
        'torch.Generator of their own, or pass context="spawn"'
    )


def _fork(process: BaseProcess, verdicts: Connection) -> bool:
    """False if the child found the lock held. One that died is the caller's to find."""
    token = _is_starting.set(True)
    try:
        process.start()
        while not verdicts.poll(0.1):
            if not process.is_alive() and not verdicts.poll():
                return True
        return bool(verdicts.recv())
    except BaseException:
        if process.pid is not None:  # Nobody else knows of it yet.
            process.kill()
        raise
    finally:
        _is_starting.reset(token)


def _run_unless_locked(
    reporter: Connection, seconds: float, target: Callable[..., None], args: tuple[Any, ...]
) -> None:
    _is_starting.set(False)
    # A draw waits for the lock without the GIL, so this thread can give up on it.
    probe = threading.Thread(target=lambda: torch.rand((), device="cpu"), daemon=True)
    probe.start()
    probe.join(seconds)
    is_free = not probe.is_alive()
    with reporter, contextlib.suppress(BrokenPipeError):
        reporter.send(is_free)
    if not is_free:
        os._exit(0)
    target(*args)


def _await_gap_between_draws() -> None:
    """`get_state` waits for the lock with the GIL, without which no thread starts another draw."""
    deadline = time.monotonic() + _GAP_PATIENCE
    while _is_starting.get() and (began := time.monotonic()) < deadline:
        torch.default_generator.get_state()
        if time.monotonic() - began < _FREE_LOCK:
            return


def _free_numpys_generator() -> None:
    bits = mtrand.get_bit_generator()
    if bits.lock.acquire(blocking=False):
        bits.lock.release()
    else:
        mtrand.set_bit_generator(type(bits)())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_await_gap_between_draws, after_in_child=_free_numpys_generator)
