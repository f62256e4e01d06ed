"""What runs in a worker process: it makes its members, then answers requests in order.

A request is a pickled ``(command, *arguments)``. A reply is ``(True, value)``, or
``(False, (member, traceback))``, or empty for an empty list.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from alfbuf.envs import sending
from alfbuf.envs.arrays import SharedArrays
from alfbuf.envs.channel import CHANNEL_BYTES, Channel
from alfbuf.envs.infos import PickledInfos
from alfbuf.envs.members import Batch, Description, Options, Single, as_member
from alfbuf.envs.seeds import derive_seed, seed_process
from alfbuf.system.memory import Array, SharedMemory
from alfbuf.system.processes import pin_to
from alfbuf.system.semaphore import Semaphore

IDLE = -1
GRACE_SECONDS = 5.0
# How long a process polls for a message before it sleeps. Waking a core costs more than a cheap
# step, and the kernel may wake two workers on the same one.
SPIN_SECONDS = 500e-6
_MAX_SPIN_SECONDS = 5e-3


class Link(NamedTuple):
    """What a worker shares with its parent.

    Attributes:
        end: the worker's socket.
        memory: the channel's bytes, and then those of `busy_with`.
        bell: the semaphore that the parent sleeps on. Every worker posts it after each reply.
    """

    end: socket.socket
    memory: SharedMemory
    bell: SharedMemory

    def busy_with(self) -> memoryview:
        """One int: the member that is running, or `IDLE`. It names the env of a hang or a crash."""
        return self.memory.array[CHANNEL_BYTES : CHANNEL_BYTES + 8].data.cast("q")


class Host:
    """The members of one worker. Its public methods are the commands."""

    def __init__(self, env_fns: dict[int, Callable[[], Any]], busy_with: memoryview) -> None:
        self._env_fns = env_fns
        self._busy_with = busy_with
        self._members: dict[int, Single | Batch] = {}
        self.closing = contextlib.ExitStack()

    def make(self, mode: AutoresetMode, cpu: int | None) -> list[Description]:
        if cpu is not None:
            pin_to(cpu)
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

    def reset(self, seeds: list[int | None], mask: Array, options: Options) -> PickledInfos:
        infos: PickledInfos = []
        for member in self._visit():
            member.reset(infos, seeds, mask, options)
        return infos

    def step(self, indices: Sequence[int]) -> PickledInfos:
        infos: PickledInfos = []
        members = self._members
        busy_with = self._busy_with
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


class WorkerHost(Host):
    """A host that has its process to itself, and so may seed the global generators."""

    def reset(self, seeds: list[int | None], mask: Array, options: Options) -> PickledInfos:
        own = [env_id for member in self._members.values() for env_id in member.env_ids]
        given = [seed for env_id in own if mask[env_id] and (seed := seeds[env_id]) is not None]
        # After a reset of only some envs, the others would draw the same numbers again.
        if len(given) == len(own):
            seed_process(derive_seed(*given))
        return super().reset(seeds, mask, options)


def serve(
    link: Link, env_fns: sending.Parcel[dict[int, Callable[[], Any]]], may_spin: bool
) -> None:
    """A worker's main function. It returns when the parent hangs up."""
    set_up_process(patience=1.0)  # a worker that was hung up on may still be closing its envs
    busy_with = link.busy_with()
    host = WorkerHost(env_fns.content, busy_with)
    channel = Channel(link.end, link.memory, is_parent=False)
    bell = Semaphore(link.bell.array)
    spin = 0.0
    with host.closing, contextlib.suppress(ConnectionError):
        while True:
            while not channel.unread.wait(spin, sleep=1.0):
                spin = 0.0
            request = channel.receive()
            began = time.monotonic()
            try:
                command, *arguments = pickle.loads(request)
                value = getattr(host, command)(*arguments)
                dumps = pickle.dumps if command == "step" else sending.dumps
                reply = dumps((True, value)) if value else b""
            except Exception:
                reply = pickle.dumps((False, (busy_with[0], traceback.format_exc())))
            busy_with[0] = IDLE
            is_sent = channel.announce(reply)
            bell.post()
            if not is_sent:
                channel.finish(reply)
            if may_spin:
                # The longer a step takes, the further behind the slowest worker can be.
                spin = min(SPIN_SECONDS + time.monotonic() - began, _MAX_SPIN_SECONDS)


def set_up_process(patience: float = 0.0) -> None:
    """Makes this child leave Ctrl-C to its parent, unwind on SIGTERM, and end with the parent.

    `patience` seconds after the parent has ended, the child sends itself SIGTERM.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=_end_with_parent, args=(os.getppid(), patience), daemon=True).start()
    torch.set_num_threads(1)  # after a fork, torch's thread pool would hang
    # Forked workers would all draw the same numbers.
    np.random.seed()
    torch.default_generator.seed()


def _end_with_parent(parent_id: int, patience: float) -> None:
    """Waits for the parent's end, and then ends this process.

    It watches both the parent's pipe and this process's parent id. The parent's other children
    can keep the pipe open, and under forkserver `parent_id` is that of the server.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(1.0)
    time.sleep(patience)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
