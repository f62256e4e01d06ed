"""What runs in a worker process: it makes its members, then answers requests in order.

A request is a pickled ``(command, *arguments)``. A reply is ``(True, value)``, or
``(False, (member, traceback))``.
"""

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from alfbuf.envs.arrays import SharedArrays
from alfbuf.envs.members import Batch, Description, Infos, Single, as_member
from alfbuf.ipc import SharedMemory

IDLE = -1
GRACE_SECONDS = 5.0


class Host:
    """The members of one worker. Its public methods are the commands."""

    def __init__(self, env_fns: dict[int, Callable[[], Any]], busy_with: memoryview) -> None:
        self._env_fns, self._busy_with = env_fns, busy_with
        self._members: dict[int, Single | Batch] = {}
        self.closing = contextlib.ExitStack()

    def make(self, mode: AutoresetMode, cpu: int | None) -> list[Description]:
        if cpu is not None:
            os.sched_setaffinity(0, {cpu})
        for index, env_fn in self._env_fns.items():
            self._busy_with[0] = index
            env = env_fn()
            if hasattr(env, "close"):
                self.closing.callback(env.close)
            self._members[index] = as_member(env, mode)
        return [member.description for member in self._members.values()]

    def attach(self, shared: SharedArrays, firsts: list[int]) -> None:
        for index, member in self._members.items():
            member.attach(shared.arrays, firsts[index])

    def reset(self, *arguments: Any) -> Infos:
        infos: Infos = []
        for member in self._visit(list(self._members)):
            member.reset(infos, *arguments)
        return infos

    def step(self, indices: Sequence[int]) -> Infos:
        infos: Infos = []
        for member in self._visit(indices):
            member.step(infos)
        return infos

    def each(self, method: str, *arguments: Any) -> list[Any]:
        """The results of a method of the members, one for each env."""
        members = self._visit(list(self._members))
        return [result for member in members for result in getattr(member, method)(*arguments)]

    def _visit(self, indices: Sequence[int]) -> Iterator[Single | Batch]:
        for index in indices:
            self._busy_with[0] = index  # for the parent's error, should this hang or crash
            yield self._members[index]


def serve(connection: Connection, env_fns: Any, status: SharedMemory, spin: float) -> None:
    """A worker's main function. It returns when the parent shuts the connection."""
    _set_up_process()
    busy_with = status.array.data.cast("q")
    host = Host(env_fns.fn, busy_with)
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    with host.closing, contextlib.suppress(EOFError, ConnectionError):
        while True:
            # The next step tends to come sooner than a sleeping core would wake for it.
            give_up = time.monotonic() + spin
            while not poller.poll(0) and time.monotonic() < give_up:
                os.sched_yield()
            request = connection.recv_bytes()
            try:
                command, *arguments = pickle.loads(request)
                dumps = pickle.dumps if command == "step" else cloudpickle.dumps
                reply = dumps((True, getattr(host, command)(*arguments)))
            except Exception:
                reply = pickle.dumps((False, (busy_with[0], traceback.format_exc())))
            busy_with[0] = IDLE
            connection.send_bytes(reply)


def _set_up_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    torch.set_num_threads(1)  # after a fork, torch's thread pool would hang
    # Forked workers would all draw the same numbers.
    np.random.seed()
    torch.default_generator.seed()


def _end_with_parent(parent_id: int) -> None:
    """Neither sign is enough alone: the parent's forked children keep its pipes open, and under
    forkserver `parent_id` is the server's."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(1.0)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
