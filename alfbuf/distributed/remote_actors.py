"""Actors on a Ray cluster, each of which runs on the node of the shard that it fills."""

import collections
import concurrent.futures
import contextlib
import logging
import time
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from alfbuf.collect import hangs
from alfbuf.collect.acting import (
    Actor,
    EnvFactory,
    Totals,
    add_totals,
    policy_copy,
    require_env_fn_and_policy,
)
from alfbuf.collect.waiting import deadline_of
from alfbuf.distributed import cluster
from alfbuf.distributed.buffer_arguments import BufferArguments
from alfbuf.distributed.cluster import NoAnswerError
from alfbuf.distributed.connections import LONG_WAIT_SECONDS, ShardConnection, divide_envs
from alfbuf.distributed.outbox import Outbox
from alfbuf.distributed.sharded_replay import POLL_SECONDS, ShardedReplay
from alfbuf.envs.child_process import GRACE_SECONDS
from alfbuf.envs.seeds import derive_seed, given_or_random_seed, seed_of_this_rank, seed_process
from alfbuf.errors import AlfbufError, InvalidValueError, StateError, WaitTimeoutError, WorkerError
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import as_array, as_tensor

# An actor may be asked for two chunks at once, so that it need not wait for the learner in between.
_MAX_PENDING_CHUNKS = 2
# An actor sends its chunk early once the chunk has taken this fraction of `hang_timeout`. So a slow
# actor answers after each step, and a whole chunk need not fit in the timeout.
_CHUNK_FRACTION_OF_TIMEOUT = 0.25

_logger = logging.getLogger("alfbuf")


class RemoteActors:
    """Ray actors that run envs and a CPU copy of a policy, and fill a `ShardedReplay`.

    They do on a cluster what `Actors` do on one machine. Each runs on the node of one shard, and
    writes to that shard directly, so steps never pass through the learner. Weights go through Ray's
    object store, and so once to each node.

    The learner asks for each chunk of ``write_steps`` steps, when the limiter admits it. It does so
    in `get_batch` and `check`, so an actor runs at most two chunks past the last call of those.

    Args:
        env_fn: a function that makes one gymnasium env.
        policy: an ``nn.Module``, which is called as
            ``policy(observation, is_first, env_ids) -> (action, extras)``, as for `Actors`.
        replay: the buffer to fill, with ``episodes="same_step"``. If it has an integer field
            ``version``, each step gets the version of the weights that chose its action.
        actors_per_shard: the number of actors that divide each shard's envs among them. When a
            shard is restarted, its actors are restarted on its new node.
        seed: fixes each actor's envs and random draws. None follows ``torch.manual_seed``. Each
            rank of torch.distributed derives its own.
        version: the number of the first weights.
        max_restarts: how often in a row an actor is restarted without having made a chunk.
        hang_timeout: an actor is killed and restarted when one step of its envs, with the policy
            and any resets, takes more seconds than this. That may be noticed up to a quarter of
            it late. Starting may take 10 minutes more. With None, no actor is killed.

    Attributes:
        totals: the ``steps``, ``episodes`` and ``return_sum`` of the chunks that reached a shard.
        env_seconds: the time that those chunks took in the policies and envs.

    Raises:
        InvalidValueError: if an argument has the wrong type or is out of range, or if `replay` has
            another layout.
        UnsupportedError: if `env_fn` or `policy` holds a shared buffer, lock or tensor, which
            cannot reach another machine.
    """

    def __init__(
        self,
        env_fn: EnvFactory,
        policy: nn.Module,
        replay: ShardedReplay,
        actors_per_shard: int = 1,
        *,
        seed: int | None = None,
        version: int = 0,
        max_restarts: int = 3,
        hang_timeout: float | None = hangs.HANG_SECONDS,
    ) -> None:
        _check_arguments(env_fn, policy, replay)
        self._policy = policy
        self._replay = replay
        self._intake = replay.intake
        shards = self._intake.shards.all
        fewest_envs = min(len(shard.envs) for shard in shards)
        actors_per_shard = as_count("actors_per_shard", actors_per_shard, maximum=fewest_envs)
        self._seed = seed_of_this_rank(as_count("seed", given_or_random_seed(seed), 0))
        self._version = as_count("version", version, 0)
        self._max_restarts = as_count("max_restarts", max_restarts, 0)
        self._hang_timeout = hangs.as_hang_timeout(hang_timeout)
        self.totals = Totals()
        self.env_seconds = 0.0

        self._config = _ActorConfig(
            env_fn=env_fn,
            policy=policy_copy(policy),
            buffer_arguments=self._intake.buffer_arguments,
            chunk_steps=self._intake.write_steps,
            chunk_seconds=self._hang_timeout * _CHUNK_FRACTION_OF_TIMEOUT,
        )
        cluster.require_nothing_shared("env_fn", env_fn)
        cluster.require_nothing_shared("policy", self._config.policy)
        self._weights = self._store_weights()
        # The actors take turns at being asked for a chunk, and the first one here is next.
        self._actors = collections.deque(
            _ActorConnection(shard, envs)
            for shard in shards
            for envs in divide_envs(shard.envs, actors_per_shard)
        )
        self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(self) -> int:
        """Has the actors use the policy's current weights, for all chunks asked for from now on.

        Returns:
            The version of these weights, which is one more than the last.
        """
        self._weights = self._store_weights()
        self._version += 1
        return self._version

    def get_batch(
        self, *arguments: Any, timeout: float | None = None, **options: Any
    ) -> tuple[Nest, BatchInfo]:
        """Draws a batch from the replay. It waits for data, and calls `check` while it does.

        Args:
            *arguments: passed to `ShardedReplay.get_batch`.
            timeout: the most seconds to wait. With None, it waits as long as it takes.
            **options: passed to `ShardedReplay.get_batch`.

        Returns:
            The batch and its info, as the replay gives them.

        Raises:
            WaitTimeoutError: if no batch could be drawn in `timeout` seconds.
            WorkerError: as in `check`.
        """
        deadline = deadline_of(timeout)
        while True:
            self.check()
            with contextlib.suppress(WaitTimeoutError):
                return self._replay.get_batch(*arguments, timeout=0, **options)
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"the actors gave no batch in {timeout} s")
            self._wait_briefly_for_any_actor()

    def check(self) -> None:
        """Counts the chunks that were made, restarts dead and hung actors, and asks for more.

        Raises:
            WorkerError: if an actor failed more than `max_restarts` times in a row. All actors are
                then closed.
            StateError: if the actors or the replay are closed.
        """
        with self._intake.lock:
            self._intake.require_open()
            if not self._actors:
                raise StateError("the actors are closed")
            self._intake.shards.read_replies()
            for actor in self._actors:
                self._supervise(actor)
            self._request_chunks()

    def close(self) -> None:
        """Ends the actors and closes their open episodes. The replay stays usable."""
        actors = self._actors
        self._actors = collections.deque()
        close_calls = []
        with contextlib.suppress(StateError):  # Ray was shut down, and the actors with it.
            close_calls = [actor.call("close") for actor in actors if actor.can_work]
        concurrent.futures.wait(close_calls, GRACE_SECONDS)
        with self._intake.lock:
            for actor in actors:
                with contextlib.suppress(NoAnswerError, AlfbufError):
                    self._read_replies(actor)
                actor.kill()
            if actors:
                with contextlib.suppress(AlfbufError):  # The replay is closed, or has failed.
                    self._replay.end_episodes()

    def _wait_briefly_for_any_actor(self) -> None:
        oldest_calls = [actor.pending[0].future for actor in self._actors if actor.pending]
        if oldest_calls:
            concurrent.futures.wait(oldest_calls, POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
        else:
            time.sleep(POLL_SECONDS)

    def _store_weights(self) -> cluster.StoredValue:
        """Puts the policy's current weights into Ray's object store, as arrays by name."""
        state = self._policy.state_dict()
        arrays = {name: as_array(value) for name, value in state.items() if torch.is_tensor(value)}
        return cluster.put(arrays)

    # The caller of each method below must hold the replay's lock.

    def _request_chunks(self) -> None:
        """Asks the actors in turn for more chunks, until all are busy or the limiter refuses."""
        intake = self._intake
        actors = self._actors
        # A chunk that is overdue may never come, and must not hold the other actors back.
        overdue_before = time.monotonic() - intake.shards.patience
        expected_rows = sum(
            call.expected_rows
            for actor in actors
            for call in actor.pending
            if call.started_at > overdue_before
        )
        for _ in range(_MAX_PENDING_CHUNKS * len(actors)):
            actor = actors[0]
            if actor.can_work and len(actor.pending) < _MAX_PENDING_CHUNKS:
                rows = len(actor.envs) * intake.write_steps
                if not intake.limiter.admits_write(rows, expected_rows):
                    return  # This actor stays first, and so gets the next request.
                priority = intake.outbox.largest_priority
                actor.call("make_chunk", self._version, self._weights, priority, expected_rows=rows)
                expected_rows += rows
            actors.rotate(-1)

    def _supervise(self, actor: "_ActorConnection") -> None:
        """Reads an actor's replies, and starts it if it has failed or is not running yet."""
        try:
            self._read_replies(actor)
        except NoAnswerError as error:
            cause: str | None = str(error)
        except AlfbufError as error:
            cause = f"raised:\n{error}"
        else:
            cause = self._describe_hang(actor)
        if cause:
            self._handle_failure(actor, cause)
        if actor.shard_restarts != actor.shard.num_restarts:
            actor.kill()  # It knows only the shard's old process.
        if actor.remote is None and actor.shard.is_up:
            actor.start(self._config, derive_seed(self._seed, actor.envs.start, actor.num_starts))

    def _read_replies(self, actor: "_ActorConnection") -> None:
        """Reads the replies that have come from an actor, and counts its chunks. It never waits."""
        while actor.pending and actor.pending[0].future.done():
            report = cluster.result(actor.pending.popleft().future, 0)
            actor.is_ready = True
            actor.stall_timer.reset()
            if report is not None:
                self.totals = add_totals(self.totals, report.totals)
                self.env_seconds += report.env_seconds
                self._intake.limiter.added += report.rows
                actor.failures_in_a_row = 0

    def _describe_hang(self, actor: "_ActorConnection") -> str | None:
        """Returns a description of the actor's hang, or None if it has not hung."""
        if not (actor.pending and actor.shard.is_up):
            actor.stall_timer.reset()
            return None
        limit = hangs.hang_limit(self._hang_timeout, has_started=actor.is_ready)
        # A chunk's last step may begin up to `chunk_seconds` after the chunk did.
        if not actor.stall_timer.exceeds(limit + self._config.chunk_seconds):
            return None
        # The actor may only be waiting for a shard that nobody has found to be missing yet.
        if self._intake.shards.answers_ping(actor.shard) and not actor.pending[0].future.done():
            return hangs.describe_hang(limit, has_started=actor.is_ready)
        return None

    def _handle_failure(self, actor: "_ActorConnection", cause: str) -> None:
        """Kills a failed actor and closes its episodes, or raises if it has no restarts left."""
        failure = f"the actor of envs {actor.envs[0]} to {actor.envs[-1]} {cause}"
        actor.kill()
        actor.failures_in_a_row += 1
        if actor.failures_in_a_row > self._max_restarts:
            self.close()
            raise WorkerError(f"after {self._max_restarts} restarts, {failure}")
        _logger.warning("restarting: %s", failure)
        self._replay.end_episodes(actor.envs)


def _check_arguments(env_fn: object, policy: object, replay: object) -> None:
    require_env_fn_and_policy(env_fn, policy)
    if not isinstance(replay, ShardedReplay):
        raise InvalidValueError(f"replay: expected a ShardedReplay, got {type(replay).__name__}")
    if not (replay.episodes and replay.episodes.layout == "same_step"):
        raise InvalidValueError('RemoteActors need a replay with episodes="same_step"')


class _ActorConfig(NamedTuple):
    """What every actor is made from. A chunk ends after `chunk_steps`, or else `chunk_seconds`."""

    env_fn: EnvFactory
    policy: nn.Module
    buffer_arguments: BufferArguments
    chunk_steps: int
    chunk_seconds: float


class _ChunkReport(NamedTuple):
    """What an actor tells the learner about a chunk that has reached its shard."""

    rows: int
    totals: Totals
    env_seconds: float


class _PendingCall(NamedTuple):
    """A call to an actor, the rows that it is expected to add, and when it was made."""

    future: Future[_ChunkReport | None]
    expected_rows: int
    started_at: float


class _ActorConnection:
    """What the learner keeps about one actor, across that actor's restarts.

    Attributes:
        shard: the shard that the actor writes to.
        envs: the ids of the actor's envs.
        remote: its Ray actor, or None while it is not running.
        is_ready: whether it has made its envs.
        shard_restarts: the shard's `num_restarts` when the actor was started.
        num_starts: how often it has been started.
        failures_in_a_row: how often it has failed since its last chunk.
        pending: the calls whose replies have not been read yet, oldest first.
        stall_timer: measures how long it has owed a reply.
    """

    def __init__(self, shard: ShardConnection, envs: range) -> None:
        self.shard = shard
        self.envs = envs
        self.remote: cluster.Remote | None = None
        self.is_ready = False
        self.shard_restarts = 0
        self.num_starts = 0
        self.failures_in_a_row = 0
        self.pending: collections.deque[_PendingCall] = collections.deque()
        self.stall_timer = hangs.StallTimer()

    @property
    def can_work(self) -> bool:
        return self.is_ready and self.shard.is_up

    def start(self, config: _ActorConfig, seed: int) -> None:
        """Starts the actor on its shard's node. It is ready once it has answered the ping."""
        shard = self.shard
        self.shard_restarts = shard.num_restarts
        self.num_starts += 1
        self.remote = cluster.Remote(shard.node, _ChunkMaker, config, self.envs, seed, shard.remote)
        self.call("ping")

    def call(
        self, method: str, *arguments: object, expected_rows: int = 0
    ) -> Future[_ChunkReport | None]:
        """Starts a call of a method of the `_ChunkMaker`, and returns at once."""
        assert self.remote is not None
        if not self.pending:
            self.stall_timer.reset()
        future = self.remote.call(method, *arguments)
        self.pending.append(_PendingCall(future, expected_rows, time.monotonic()))
        return future

    def kill(self) -> None:
        """Ends the actor's process, if it has one, and forgets its pending calls."""
        if self.remote is not None:
            self.remote.kill()
        self.remote = None
        self.is_ready = False
        self.pending.clear()


class _ChunkMaker:
    """Lives in an actor's process. It steps an `Actor`, and sends the steps to the shard."""

    def __init__(self, config: _ActorConfig, envs: range, seed: int, shard: cluster.Remote) -> None:
        seed_process(seed)
        self._actor = Actor(config.env_fn, config.policy, envs, seed)
        self._outbox = Outbox(config.buffer_arguments, envs, config.chunk_steps)
        self._config = config
        self._envs = envs
        self._shard = shard
        self._loaded_version: int | None = None
        self._stores_version = "version" in config.buffer_arguments.data_spec

    def ping(self) -> None:
        """Does nothing. Its reply tells the learner that the envs have been made."""

    def make_chunk(
        self, version: int, weights: cluster.StoredValue, largest_priority: float
    ) -> _ChunkReport | None:
        """Steps the envs with these weights, and writes the steps to the shard.

        The steps get at least `largest_priority`. It returns None if the shard did not answer.
        """
        actor = self._actor
        outbox = self._outbox
        deadline = time.monotonic() + self._config.chunk_seconds
        if version != self._loaded_version:
            self._load_weights(weights)
            self._loaded_version = version
        outbox.raise_largest_priority(largest_priority)
        rows_before = outbox.rows_added
        actor.totals = Totals()
        actor.seconds = 0.0
        for _ in range(self._config.chunk_steps):
            step = actor.step(version if self._stores_version else None)
            outbox.buffer.add_batch(step["batch"], final_observation=step["final_observation"])
            if time.monotonic() > deadline:
                break
        try:
            cluster.result(self._shard.call("exchange", outbox.take(self._envs)), LONG_WAIT_SECONDS)
        except NoAnswerError:  # The learner notices a missing shard by itself.
            return None
        return _ChunkReport(outbox.rows_added - rows_before, actor.totals, actor.seconds)

    def close(self) -> None:
        self._actor.close()

    def _load_weights(self, weights: cluster.StoredValue) -> None:
        state = self._actor.policy.state_dict()
        for name, array in cluster.get(weights).items():
            # The array is copied, since those in Ray's object store are read-only.
            state[name].copy_(as_tensor(array.copy(), state[name].dtype))
