"""What runs in a worker process: it makes its members, then answers requests in order.

A request is a pickled ``(command, *arguments)``. A reply is ``(True, value)``, or
``(False, (member, traceback))``, or empty for an empty list.
"""

import contextlib
import math
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from alfbuf.envs.arrays import SharedArrays
from alfbuf.envs.channel import Channel
from alfbuf.envs.members import Batch, Description, Infos, Single, as_member
from alfbuf.ipc.memory import SharedMemory

IDLE = -1
GRACE_SECONDS = 5.0


class Host:
    """The members of one worker. Its public methods are the commands.

    `busy_with` is shared: it tells the parent which member was running at a hang or a crash.
    """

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
        for member in self._visit():
            member.reset(infos, *arguments)
        return infos

    def step(self, indices: Sequence[int]) -> Infos:
        infos: Infos = []
        members, busy_with = self._members, self._busy_with
        for index in indices:
            busy_with[0] = index
            members[index].step(infos)
        return infos

    def each(self, method: str, *arguments: Any) -> list[Any]:
        """The results of a method of the members, one for each env."""
        return [one for member in self._visit() for one in getattr(member, method)(*arguments)]

    def _visit(self) -> Iterator[Single | Batch]:
        for index, member in self._members.items():
            self._busy_with[0] = index
            yield member


def serve(end: socket.socket, env_fns: Any, status: SharedMemory, spin: float) -> None:
    """A worker's main function. It returns when the parent hangs up."""
    set_up_process(patience=1.0)  # an idle worker sees the hang-up, and is then closing its envs
    busy_with = status.array.data.cast("q")
    host = Host(env_fns.fn, busy_with)
    channel, poller = Channel(end), select.poll()
    channel.set_timeout(math.inf)
    poller.register(channel, select.POLLIN)
    with host.closing, contextlib.suppress(ConnectionError):
        while True:
            # The next step tends to come sooner than a sleeping core would wake for it.
            give_up = time.monotonic() + spin
            while not poller.poll(0) and time.monotonic() < give_up:
                os.sched_yield()
            request = channel.receive()
            try:
                command, *arguments = pickle.loads(request)
                value = getattr(host, command)(*arguments)
                dumps = pickle.dumps if command == "step" else cloudpickle.dumps
                reply = dumps((True, value)) if value else b""
            except Exception:
                reply = pickle.dumps((False, (busy_with[0], traceback.format_exc())))
            busy_with[0] = IDLE
            channel.send(reply)


def set_up_process(patience: float = 0.0) -> None:
    """Makes this child leave Ctrl-C to its parent, unwind on SIGTERM, and end with the parent.

    It gets that SIGTERM `patience` seconds after the parent's end.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=_end_with_parent, args=(os.getppid(), patience), daemon=True).start()
    torch.set_num_threads(1)  # after a fork, torch's thread pool would hang
    # Forked workers would all draw the same numbers.
    np.random.seed()
    torch.default_generator.seed()


def _end_with_parent(parent_id: int, patience: float) -> None:
    """Neither sign is enough alone: the parent's forked children keep its pipes open, and under
    forkserver `parent_id` is the server's."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(1.0)
    time.sleep(patience)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
