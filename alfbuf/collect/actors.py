"""Processes that run envs and a policy, and write their steps to a shared buffer."""

import contextlib
import copy
import logging
import random
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self, TypeAlias

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import CloudpickleWrapper
from torch import nn

from alfbuf import nest
from alfbuf.buffers.inputs import as_count
from alfbuf.collect.weights import SharedWeights
from alfbuf.envs.processes import as_context
from alfbuf.envs.worker import set_up_process
from alfbuf.errors import InvalidValueError, StateError, WaitTimeoutError, WorkerError
from alfbuf.ipc import SharedMemory
from alfbuf.kernels.protocol import Array
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.replay_buffer import ReplayBuffer

EnvFactory: TypeAlias = Callable[[], gymnasium.Env[Any, Any]]

_OWN_FIELDS = {"observation", "action", "reward", "terminated", "truncated", "version"}
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 5.0
_REPORT_CHARACTERS = 8000  # fits in a pipe, so that a failing actor never waits to send it

_logger = logging.getLogger("alfbuf")


class Totals(NamedTuple):
    """Env steps written, episodes ended, and the sum of those episodes' returns."""

    steps: int = 0
    episodes: int = 0
    return_sum: float = 0.0


def seed_process(seed: int) -> None:
    """Seeds the global generators, from which policies and envs may draw."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0] >> np.uint64(2))


def policy_copy(policy: nn.Module) -> nn.Module:
    return copy.deepcopy(policy).cpu().eval()


def as_tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.copy())  # a policy may change its input in place


def as_array(value: Any) -> Array:
    """A copy, since an action may be a view of the weights."""
    return np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)


def _single(env: Any) -> gymnasium.Env[Any, Any]:
    if not isinstance(env, gymnasium.Env):
        raise InvalidValueError(f"env_fn must make one gymnasium.Env, got {env!r}")
    return env


def _checked_choice(result: Any) -> tuple[Nest, dict[str, Nest]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise InvalidValueError(f"a policy returns (action, a dict of extras), got {result!r}")
    action, extras = result[0], result[1] or {}
    if taken := _OWN_FIELDS.intersection(extras):
        raise InvalidValueError(
            f"the actor writes {sorted(taken)}, so extras cannot have that name"
        )
    return action, extras


class Actor:
    """One actor's envs and policy, in the current process."""

    def __init__(
        self, env_fn: EnvFactory, policy: nn.Module, env_ids: Sequence[int], seed: int
    ) -> None:
        self.policy, self.totals = policy, Totals()
        # Gymnasium's own autoreset loses the final observation of an env that reuses one array.
        self._envs = SyncVectorEnv(
            [lambda: _single(env_fn())] * len(env_ids), autoreset_mode=AutoresetMode.DISABLED
        )
        self._observation: Nest = self._envs.reset(seed=seed)[0]
        self._env_ids = np.array(env_ids, np.int64)
        self._is_first = np.ones(len(env_ids), bool)
        self._returns = np.zeros(len(env_ids))

    def step(self, version: int | None) -> dict[str, Any]:
        """Steps each env once. Returns the arguments for ``add_batch``, layout "same_step"."""
        observation = self._observation
        with torch.no_grad():
            inputs = observation, self._is_first, self._env_ids
            action, extras = _checked_choice(self.policy(*nest.map_structure(as_tensor, inputs)))
        action = nest.map_structure(as_array, action)
        # An env may clip its action in place.
        outcome = self._envs.step(nest.map_structure(np.copy, action))
        reached, reward, terminated, truncated, _ = outcome
        ended = terminated | truncated
        self._count(reward, ended)
        self._observation, final = reached, None
        if ended.any():
            self._observation, final = self._envs.reset(options={"reset_mask": ended})[0], reached
        batch = dict(extras, observation=observation, action=action, reward=reward)
        batch.update(terminated=terminated, truncated=truncated)
        if version is not None:
            batch["version"] = np.full(len(reward), version)
        return {"batch": batch, "env_ids": self._env_ids, "final_observation": final}

    def close(self) -> None:
        self._envs.close()

    def _count(self, reward: Array, ended: Array) -> None:
        self._returns += reward
        steps, episodes, return_sum = self.totals
        return_sum += float(self._returns[ended].sum())
        self.totals = Totals(steps + len(ended), episodes + int(ended.sum()), return_sum)
        self._returns[ended] = 0
        self._is_first = ended


class Actors:
    """Processes that each run some envs and a CPU copy of a policy, and fill a shared buffer.

    The buffer's envs are divided evenly among the actors. They start at once and run until
    `close`, or the death of this process. Only the buffer's limiter slows them.

    Args:
        env_fn: makes one gymnasium env.
        policy: ``policy(observation, is_first, env_ids) -> (action, extras)``, on batches.
            `extras` is a dict of further fields of the buffer, or ``{}``.
        buffer: shared, with ``episodes="same_step"``. If it has an integer field ``version``,
            each step gets the version of the weights that chose its action.
        num_actors: the number of processes.
        seed: fixes each actor's envs and random draws. None follows ``torch.manual_seed``.
        version: the number of the first weights.
        max_restarts: how often each actor is started again after a death.
        context: multiprocessing's start method. None is the platform's.

    Attributes:
        failures: a description of each death so far, with its traceback or exit code.
    """

    def __init__(
        self,
        env_fn: EnvFactory,
        policy: nn.Module,
        buffer: ReplayBuffer,
        num_actors: int = 1,
        *,
        seed: int | None = None,
        version: int = 0,
        max_restarts: int = 3,
        context: str | None = None,
    ) -> None:
        _check_arguments(buffer, num_actors, seed)
        self.failures: list[str] = []
        self._policy, self._buffer = policy, buffer
        self._max_restarts = as_count("max_restarts", max_restarts, 0)
        self._weights = SharedWeights(policy, version)
        self._recipe = CloudpickleWrapper((env_fn, policy_copy(policy)))  # type: ignore[arg-type]
        self._seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._context: Any = as_context(context)
        shares = np.array_split(np.arange(buffer.num_environments), num_actors)
        self._env_ids = [share.tolist() for share in shares]
        self._board = _Board(num_actors)
        self._deaths = [0] * num_actors
        self._running: dict[int, tuple[BaseProcess, Connection]] = {}
        try:
            for index in range(num_actors):
                self._start(index)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def totals(self) -> Totals:
        """``steps``, ``episodes`` and ``return_sum``, over all actors since the start."""
        steps, episodes, return_sum = self._board.totals().sum(0).tolist()
        return Totals(int(steps), int(episodes), return_sum)

    @property
    def pids(self) -> list[int | None]:
        """Each actor's process id."""
        return [process.pid for process, _ in self._running.values()]

    def publish(self) -> int:
        """Calls `check`, then sends the policy's current weights. Returns their version.

        Each actor takes them before it next chooses an action.
        """
        self.check()
        return self._weights.publish(self._policy)

    def get_batch(
        self, *arguments: Any, timeout: float | None = None, **options: Any
    ) -> tuple[Nest, BatchInfo]:
        """The buffer's ``get_batch``. It waits for data, and calls `check` while it does."""
        deadline = time.monotonic() + (np.inf if timeout is None else timeout)
        while True:
            self.check()
            left = max(deadline - time.monotonic(), 0)
            try:
                return self._buffer.get_batch(
                    *arguments, timeout=min(left, _POLL_SECONDS), **options
                )
            except TimeoutError:
                if time.monotonic() >= deadline:
                    raise WaitTimeoutError(f"the actors gave no batch in {timeout} s") from None

    def check(self) -> None:
        """Logs each actor that has died, closes its open episodes, and starts it again.

        Raises:
            WorkerError: an actor died more than `max_restarts` times. All are then closed.
        """
        if not self._running:
            raise StateError("the actors are closed")
        for index, (process, reports) in self._running.items():
            if process.exitcode is None:
                continue
            failure = f"actor {index} (envs {self._env_ids[index]}) {_cause(process, reports)}"
            self.failures.append(failure)
            self._deaths[index] += 1
            if self._deaths[index] > self._max_restarts:
                self.close()
                raise WorkerError(f"after {self._max_restarts} restarts, {failure}")
            _logger.warning("restarting: %s", failure)
            self._buffer.end_episodes(self._env_ids[index])
            self._start(index)
            reports.close()

    def close(self) -> None:
        """Ends the actors and closes their open episodes. The buffer stays usable."""
        running, self._running = self._running, {}
        self._board.closing()[0] = 1
        deadline = time.monotonic() + _GRACE_SECONDS
        for index, (process, reports) in running.items():
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
            reports.close()
            self._buffer.end_episodes(self._env_ids[index])

    def _start(self, index: int) -> None:
        reports, reporter = self._context.Pipe(duplex=False)
        seed = derive_seed(self._seed, index, self._deaths[index])
        shared = (self._buffer, self._weights, self._board, reporter)
        process = self._context.Process(
            target=_run,
            args=(self._recipe, index, self._env_ids[index], seed, *shared),
            name=f"alfbuf-actor-{index}",
            daemon=True,
        )
        with reporter:
            process.start()
        self._running[index] = process, reports


class _Board:
    """A flag that tells the actors to close, then one row of `Totals` for each."""

    def __init__(self, num_actors: int) -> None:
        self._memory = SharedMemory(8 + 8 * len(Totals._fields) * num_actors)

    def closing(self) -> Array:
        return self._memory.array[:1]

    def totals(self) -> Array:
        return self._memory.array[8:].view(np.float64).reshape(-1, len(Totals._fields))


def _check_arguments(buffer: ReplayBuffer, num_actors: int, seed: int | None) -> None:
    if not (isinstance(buffer, ReplayBuffer) and buffer.is_shared):
        raise InvalidValueError("Actors need a ReplayBuffer with allow_multiprocess=True")
    if buffer.episodes is None or buffer.episodes.layout != "same_step":
        raise InvalidValueError('Actors need a buffer with episodes="same_step"')
    if as_count("num_actors", num_actors) > buffer.num_environments:
        limit = f"the buffer's {buffer.num_environments} envs"
        raise InvalidValueError(f"num_actors must be from 1 to {limit}, got {num_actors}")
    if seed is not None:
        as_count("seed", seed, 0, 2**64)


def _cause(process: BaseProcess, reports: Connection) -> str:
    with contextlib.suppress(EOFError):
        if reports.poll():
            return f"raised:\n{reports.recv_bytes().decode(errors='replace')}"
    return f"exited with code {process.exitcode}"


def _run(
    recipe: Any,
    index: int,
    env_ids: list[int],
    seed: int,
    buffer: ReplayBuffer,
    weights: SharedWeights,
    board: _Board,
    reporter: Connection,
) -> None:
    set_up_process()
    seed_process(seed)
    env_fn, policy = recipe.fn
    closing, totals = board.closing(), board.totals()[index]
    earlier, is_tagged = totals.copy(), "version" in buffer.data_spec
    try:
        with contextlib.closing(Actor(env_fn, policy, env_ids, seed)) as actor:
            version, write = None, None
            while not closing[0]:
                if write is None:
                    version = weights.pull(policy, version)
                    write = actor.step(version if is_tagged else None)
                with contextlib.suppress(TimeoutError):
                    buffer.add_batch(**write, timeout=_POLL_SECONDS)
                    totals[:], write = earlier + actor.totals, None
    except Exception:
        report = traceback.format_exc().rstrip()[-_REPORT_CHARACTERS:]
        reporter.send_bytes(report.encode(errors="replace"))
