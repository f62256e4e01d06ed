"""What the suites need from Linux: resident memory, and children that work on request."""

import contextlib
import ctypes
import gc
import multiprocessing
import re
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

FORK = multiprocessing.get_context("fork")
SPAWN = multiprocessing.get_context("spawn")


def _status(field: str) -> int:
    text = Path("/proc/self/status").read_text(encoding="utf-8")
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", text)[0])


def resident() -> int:
    """This process's bytes in memory, once what it has freed is given back. Resets `peak`."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")
    return _status("VmRSS")


def peak() -> int:
    """The most bytes in memory since `resident` was called."""
    return _status("VmHWM")


@contextlib.contextmanager
def child(work: Callable[[Any], Any]) -> Iterator[Connection]:
    """A forked process that answers each message with ``work(message)``, on one torch thread."""
    ours, theirs = FORK.Pipe()

    def serve() -> None:
        torch.set_num_threads(1)
        while True:
            theirs.send(work(theirs.recv()))

    process = FORK.Process(target=serve, daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _serve_calls(
    pipe: Connection, build: Callable[..., Callable[[], Any]], *arguments: Any
) -> None:
    torch.set_num_threads(1)
    call = build(*arguments)
    while pipe.recv():
        pipe.send(call())


@contextlib.contextmanager
def fresh(build: Callable[..., Callable[[], Any]], *arguments: Any) -> Iterator[Callable[[], Any]]:
    """Makes the call ``build(*arguments)`` in a new interpreter, and runs it there on request."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=_serve_calls, args=(theirs, build, *arguments), daemon=True)
    process.start()
    theirs.close()

    def ask() -> Any:
        ours.send(True)
        return ours.recv()

    try:
        yield ask
    finally:
        process.kill()
        process.join()
