"""Actors that run beside the shard that they fill."""

import collections
import concurrent.futures
import contextlib
import time
from concurrent.futures import Future
from typing import Any, Self

import torch
from torch import nn

from alfbuf.buffers.inputs import as_count
from alfbuf.collect.acting import Actor, EnvFactory, Totals, add_totals, policy_copy
from alfbuf.collect.seeds import derive_seed, given_or_drawn, seed_process
from alfbuf.data.waiting import deadline_of
from alfbuf.distributed import cluster
from alfbuf.distributed.cluster import AwayError
from alfbuf.distributed.links import LONG_SECONDS, Link, divide, logger
from alfbuf.distributed.outbox import Outbox
from alfbuf.distributed.sharded_replay import POLL_SECONDS, ShardedReplay
from alfbuf.envs.worker import GRACE_SECONDS
from alfbuf.errors import AlfbufError, InvalidValueError, StateError, WaitTimeoutError, WorkerError
from alfbuf.kernels.tensors import as_array, as_tensor
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo

_ORDERS = 2  # an actor's chunks at a time: it makes one while the learner hears of the other


class RemoteActors:
    """As `Actors`, for a `ShardedReplay`: Ray actors on each shard's node, which write to it.

    The learner orders each chunk of ``write_steps`` steps, when the limiter admits it, so actors
    run at most two chunks past its last call of `get_batch` or `check`. Steps never pass through
    the learner. Weights go through Ray's object store, and so once to each node.

    Args:
        replay: with ``episodes="same_step"``.
        actors_per_shard: they divide the shard's envs, and follow it when it is started again.
        max_restarts: how often in a row an actor is started again without having made a chunk.

    The other arguments are those of `Actors`.

    Attributes:
        totals: ``steps``, ``episodes`` and ``return_sum``, of the chunks that reached a shard.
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
    ) -> None:
        for name, value, is_right, wanted in [
            ("env_fn", env_fn, callable(env_fn), "a function that makes an env"),
            ("policy", policy, isinstance(policy, nn.Module), "an nn.Module"),
            ("replay", replay, isinstance(replay, ShardedReplay), "a ShardedReplay"),
        ]:
            if not is_right:
                raise InvalidValueError(f"{name}: expected {wanted}, got {type(value).__name__}")
        if not (replay.episodes and replay.episodes.layout == "same_step"):
            raise InvalidValueError('RemoteActors need a replay with episodes="same_step"')
        links = replay._links.all
        fewest = min(len(link.envs) for link in links)
        count = as_count("actors_per_shard", actors_per_shard, maximum=fewest)
        seed = given_or_drawn(seed)
        self._seed, self._version = as_count("seed", seed, 0), as_count("version", version, 0)
        self._max_restarts = as_count("max_restarts", max_restarts, 0)
        self._policy, self._replay, self.totals = policy, replay, Totals()
        self._recipe = env_fn, policy_copy(policy), replay._arguments, replay._write_steps
        self._weights = self._put_weights()
        self._posts = collections.deque(
            _Post(link, envs) for link in links for envs in divide(link.envs, count)
        )
        self.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(self) -> int:
        """Sends the policy's current weights with all later orders. Returns their version."""
        self._weights, self._version = self._put_weights(), self._version + 1
        return self._version

    def get_batch(
        self, *arguments: Any, timeout: float | None = None, **options: Any
    ) -> tuple[Nest, BatchInfo]:
        """The replay's ``get_batch``. It waits for data, and calls `check` while it does."""
        deadline = deadline_of(timeout)
        while True:
            self.check()
            with contextlib.suppress(WaitTimeoutError):
                return self._replay.get_batch(*arguments, timeout=0, **options)
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"the actors gave no batch in {timeout} s")
            # The extra one never ends, so that this also sleeps while there are no orders.
            calls = [Future(), *(post.orders[0][0] for post in self._posts if post.orders)]
            concurrent.futures.wait(calls, POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)

    def check(self) -> None:
        """Counts the chunks that were made, orders more, and logs and restarts failed actors.

        Raises:
            WorkerError: an actor failed more than `max_restarts` times in a row. All are closed.
        """
        replay, posts = self._replay, self._posts
        with replay._lock:
            replay._require_open()
            if not posts:
                raise StateError("the actors are closed")
            replay._links.settle()
            for post in posts:
                self._tend(post)
            # An order that is overdue may never come, and must not hold the others back.
            since = time.monotonic() - replay._links.patience
            promised = sum(rows for post in posts for _, rows, at in post.orders if at > since)
            for _ in range(_ORDERS * len(posts)):
                post, rows = posts[0], len(posts[0].envs) * replay._write_steps
                if post.is_ready and post.link.is_up and len(post.orders) < _ORDERS:
                    if not replay._pace.admits_write(rows, promised):
                        break  # and this one is the first to be asked next time
                    largest = replay._outbox.largest_priority
                    post.order(rows, "collect", self._version, self._weights, largest)
                    promised += rows
                posts.rotate(-1)

    def close(self) -> None:
        """Ends the actors and closes their open episodes. The replay stays usable."""
        posts, self._posts = self._posts, collections.deque()
        last = [post.order(0, "close") for post in posts if post.is_ready and post.link.is_up]
        concurrent.futures.wait(last, GRACE_SECONDS)
        with self._replay._lock:
            for post in posts:
                with contextlib.suppress(AwayError, AlfbufError):
                    self._count(post)
                post.dismiss()
            if posts:
                with contextlib.suppress(AlfbufError):  # a replay that is closed, or has failed
                    self._replay.end_episodes()

    def _tend(self, post: "_Post") -> None:
        try:
            self._count(post)
        except (AwayError, AlfbufError) as error:
            cause = str(error) if isinstance(error, AwayError) else f"raised:\n{error}"
            failure = f"the actor of envs {post.envs[0]} to {post.envs[-1]} {cause}"
            post.dismiss()
            post.failures += 1
            if post.failures > self._max_restarts:
                self.close()
                raise WorkerError(f"after {self._max_restarts} restarts, {failure}") from None
            logger.warning("restarting: %s", failure)
            self._replay.end_episodes(post.envs)
        link = post.link
        if post.life != link.life:
            post.dismiss()
        if post.remote is None and link.is_up:
            seed = derive_seed(self._seed, post.envs.start, post.starts)
            post.life, post.starts = link.life, post.starts + 1
            arguments = *self._recipe, post.envs, seed, link.remote
            post.remote = cluster.Remote(link.node, _Collector, *arguments)
            post.order(0, "greet")

    def _count(self, post: "_Post") -> None:
        while post.orders and post.orders[0][0].done():
            made = cluster.result(post.orders.popleft()[0], 0)
            post.is_ready = True
            if made:
                rows, totals = made
                self._replay._pace.added += rows
                self.totals = add_totals(self.totals, totals)
                post.failures = 0

    def _put_weights(self) -> Any:
        state = self._policy.state_dict().items()
        return cluster.put({name: as_array(each) for name, each in state if torch.is_tensor(each)})


class _Post:
    """The learner's end of one actor.

    Attributes:
        life: that of the shard which the actor writes to.
        orders: its unanswered calls, each with the rows that it is to add and its time.
    """

    def __init__(self, link: Link, envs: range) -> None:
        self.link, self.envs = link, envs
        self.remote: cluster.Remote | None = None
        self.is_ready, self.life, self.starts, self.failures = False, 0, 0, 0
        self.orders: collections.deque[tuple[Future[Any], int, float]] = collections.deque()

    def order(self, rows: int, method: str, *arguments: Any) -> Future[Any]:
        assert self.remote
        self.orders.append((self.remote.call(method, *arguments), rows, time.monotonic()))
        return self.orders[-1][0]

    def dismiss(self) -> None:
        if self.remote:
            self.remote.kill()
        self.remote, self.is_ready = None, False
        self.orders.clear()


class _Collector:
    """An `Actor` in its own process."""

    def __init__(
        self,
        env_fn: EnvFactory,
        policy: nn.Module,
        arguments: dict[str, Any],
        steps: int,
        envs: range,
        seed: int,
        shard: cluster.Remote,
    ) -> None:
        seed_process(seed)
        self._actor = Actor(env_fn, policy, envs, seed)
        self._outbox = Outbox(arguments, envs, steps)
        self._envs, self._steps, self._shard = envs, steps, shard
        self._version, self._is_tagged = -1, "version" in arguments["data_spec"]

    def greet(self) -> None:
        """Answers once the envs are made."""

    def collect(self, version: int, weights: Any, largest: float) -> tuple[int, Totals] | None:
        """Makes a chunk and writes it. Returns its rows and totals, or None if it was lost."""
        actor, outbox = self._actor, self._outbox
        if version != self._version:
            own = actor.policy.state_dict()
            for name, array in cluster.get(weights).items():
                own[name].copy_(as_tensor(array.copy(), own[name].dtype))
            self._version = version
        actor.totals, outbox.largest_priority, before = Totals(), largest, outbox.added
        for _ in range(self._steps):
            write = actor.step(version if self._is_tagged else None)
            outbox.buffer.add_batch(write["batch"], final_observation=write["final_observation"])
        with contextlib.suppress(AwayError):  # the learner finds that out for itself
            cluster.result(self._shard.call("exchange", outbox.take(self._envs)), LONG_SECONDS)
            return outbox.added - before, actor.totals
        return None

    def close(self) -> None:
        self._actor.close()
