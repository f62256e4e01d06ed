"""What runs in a worker process: it makes its envs, and then answers requests in order.

A request is a pickled ``(command, *arguments)``, where the command names a method of `Worker`.
The reply is the pickled list that the method returned, or a pickled `Failure`. If the method
returned nothing or an empty list, as most steps do, the reply is empty.
"""

import contextlib
import pickle
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from gymnasium.vector import AutoresetMode

from alfbuf.envs import sending
from alfbuf.envs.arrays import SharedArrays
from alfbuf.envs.channel import CHANNEL_BYTES, Channel
from alfbuf.envs.child_process import set_up_child_process
from alfbuf.envs.infos import PickledInfos
from alfbuf.envs.runners import EnvDescription, EnvRunner, ResetOptions, Seeds, make_runner
from alfbuf.envs.seeds import derive_seed, seed_process
from alfbuf.system.memory import Array, SharedMemory
from alfbuf.system.processes import pin_to
from alfbuf.system.semaphore import Semaphore

# One worker's functions that make envs, by their index in the user's `env_fns`.
FactoriesByIndex: TypeAlias = dict[int, Callable[[], object]]

# The value of `current_runner` while a worker is not inside any env.
IDLE = -1
# A worker's shared memory holds its channel, and then the int64 `current_runner`.
WORKER_MEMORY_BYTES = CHANNEL_BYTES + 8
# How long a process polls for a message before it sleeps. Waking a core costs more than a cheap
# step, and the kernel may wake two workers on the same core.
SPIN_SECONDS = 500e-6
_MAX_SPIN_SECONDS = 5e-3


class Failure(NamedTuple):
    """The reply to a request that raised: the index of the runner, or `IDLE`, and the traceback."""

    runner: int
    traceback: str


class WorkerResources(NamedTuple):
    """What a worker gets from its parent in order to talk to it.

    Attributes:
        own_socket: the worker's socket of the channel.
        memory: `WORKER_MEMORY_BYTES` bytes, which only this worker shares with the parent.
        any_reply: the memory of the semaphore that the parent sleeps on. Every worker posts that
            semaphore after each reply.
    """

    own_socket: socket.socket
    memory: SharedMemory
    any_reply: SharedMemory

    def current_runner(self) -> memoryview:
        """Returns a view of one shared int64: the index of the runner at work, or `IDLE`.

        The parent reads it to say which env hung or crashed.
        """
        return self.memory.array[CHANNEL_BYTES:WORKER_MEMORY_BYTES].data.cast("q")


class Worker:
    """Holds one worker's runners. Requests name its methods as their commands."""

    def __init__(self, env_fns: FactoriesByIndex, current_runner: memoryview) -> None:
        self._env_fns = env_fns
        self._current_runner = current_runner
        self._runners: dict[int, EnvRunner] = {}
        self._on_close = contextlib.ExitStack()

    def make_envs(self, mode: AutoresetMode, cpu: int | None) -> list[EnvDescription]:
        """Pins this process to `cpu`, if there is one, and makes a runner from each function."""
        if cpu is not None:
            pin_to(cpu)
        for index, env_fn in self._env_fns.items():
            self._current_runner[0] = index
            env = env_fn()
            if hasattr(env, "close"):
                self._on_close.callback(env.close)
            self._runners[index] = make_runner(env, mode)
        return [runner.description for runner in self._runners.values()]

    def attach(self, shared: SharedArrays, first_env_ids: list[int]) -> None:
        """Gives the runners the shared arrays. `first_env_ids` covers the whole pool's runners."""
        for index, runner in self._runners.items():
            runner.attach(shared.arrays, first_env_ids[index])

    def reset(self, seeds: Seeds, mask: Array, options: ResetOptions) -> PickledInfos:
        """Resets this worker's envs where `mask` is true, and returns their nonempty infos."""
        infos: PickledInfos = []
        for runner in self._visit_runners():
            runner.reset(infos, seeds, mask, options)
        return infos

    def step(self, runner_indices: Sequence[int]) -> PickledInfos:
        """Steps the envs of these runners, and returns their nonempty infos."""
        infos: PickledInfos = []
        runners = self._runners
        current_runner = self._current_runner
        for index in runner_indices:
            current_runner[0] = index
            runners[index].step(infos)
        return infos

    def call_runners(self, method: str, *arguments: object) -> list[object]:
        """Calls a method of every runner, and joins the lists that they return."""
        results = []
        for runner in self._visit_runners():
            results += getattr(runner, method)(*arguments)
        return results

    def close(self) -> None:
        """Closes every env that has been made, even if some of them raise."""
        self._on_close.close()

    def _visit_runners(self) -> Iterator[EnvRunner]:
        """Yields each runner, after noting that it is the current one."""
        for index, runner in self._runners.items():
            self._current_runner[0] = index
            yield runner


class _SubprocessWorker(Worker):
    """A worker that has its process to itself, and so may seed the global generators."""

    def reset(self, seeds: Seeds, mask: Array, options: ResetOptions) -> PickledInfos:
        env_ids = [env_id for runner in self._runners.values() for env_id in runner.env_ids]
        seeds_of_reset_envs = [seeds[env_id] for env_id in env_ids if mask[env_id]]
        given_seeds = [seed for seed in seeds_of_reset_envs if seed is not None]
        # If only some envs are seeded, seeding the process would make the others repeat draws.
        if len(given_seeds) == len(env_ids):
            seed_process(derive_seed(*given_seeds))
        return super().reset(seeds, mask, options)


def serve(
    resources: WorkerResources, env_fns: sending.ProcessArgument[FactoriesByIndex], may_spin: bool
) -> None:
    """Answers the parent's requests until it hangs up. This is a worker process's main function.

    With `may_spin`, the worker polls for the next request for a short time before it sleeps.
    """
    # The delay lets a worker that the parent has hung up on finish closing its envs.
    set_up_child_process(sigterm_delay=1.0)
    current_runner = resources.current_runner()
    worker = _SubprocessWorker(env_fns.value, current_runner)
    channel = Channel(resources.own_socket, resources.memory, is_parent=False)
    any_reply = Semaphore(resources.any_reply.array)
    spin_seconds = 0.0
    with contextlib.closing(worker), contextlib.suppress(ConnectionError):
        while True:
            while not channel.unread.wait(spin_seconds, sleep=1.0):
                spin_seconds = 0.0
            request = channel.receive()
            began = time.monotonic()
            try:
                command, *arguments = pickle.loads(request)
                results = getattr(worker, command)(*arguments)
                # A step's infos are bytes already, so the plain pickler will do, and it is faster.
                dumps = pickle.dumps if command == "step" else sending.dumps
                reply = dumps(results) if results else b""
            except Exception:
                reply = pickle.dumps(Failure(current_runner[0], traceback.format_exc()))
            current_runner[0] = IDLE

            is_sent = channel.start_send(reply)
            any_reply.post()  # It comes first, since a long reply blocks until the parent reads.
            if not is_sent:
                channel.finish_send(reply)
            if may_spin:
                # The longer a step takes, the further behind the slowest worker can be.
                spin_seconds = min(SPIN_SECONDS + time.monotonic() - began, _MAX_SPIN_SECONDS)
