"""Actors that run beside the shard that they fill."""

import collections
import concurrent.futures
import contextlib
import time
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from alfbuf.collect import hangs
from alfbuf.collect.acting import Actor, EnvFactory, Totals, add_totals, policy_copy
from alfbuf.distributed import cluster
from alfbuf.distributed.cluster import AwayError
from alfbuf.distributed.links import LONG_SECONDS, Link, divide, logger
from alfbuf.distributed.outbox import Outbox
from alfbuf.distributed.sharded_replay import POLL_SECONDS, ShardedReplay
from alfbuf.envs.seeds import derive_seed, given_or_drawn, seed_of_this_rank, seed_process
from alfbuf.envs.worker import GRACE_SECONDS
from alfbuf.errors import AlfbufError, InvalidValueError, StateError, WaitTimeoutError, WorkerError
from alfbuf.feeding.waiting import deadline_of
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.store.inputs import as_count
from alfbuf.store.tensors import as_array, as_tensor

# An actor may have two chunks on order, so that it need not wait for the learner between them.
_ORDERS = 2
# An actor sends its chunk early once that has taken this share of `hang_timeout`. So a slow
# actor answers after each step, and a whole chunk need not fit in the timeout.
_CHUNK_SHARE = 0.25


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
        env_seconds: the time that those chunks took in the policies and envs.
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
        for name, value, is_right, wanted in [
            ("env_fn", env_fn, callable(env_fn), "a function that makes an env"),
            ("policy", policy, isinstance(policy, nn.Module), "an nn.Module"),
            ("replay", replay, isinstance(replay, ShardedReplay), "a ShardedReplay"),
        ]:
            if not is_right:
                raise InvalidValueError(f"{name}: expected {wanted}, got {type(value).__name__}")
        if not (replay.episodes and replay.episodes.layout == "same_step"):
            raise InvalidValueError('RemoteActors need a replay with episodes="same_step"')
        self._intake = replay.intake
        links = self._intake.links.all
        fewest = min(len(link.envs) for link in links)
        count = as_count("actors_per_shard", actors_per_shard, maximum=fewest)
        seed = given_or_drawn(seed)
        self._seed = seed_of_this_rank(as_count("seed", seed, 0))
        self._version = as_count("version", version, 0)
        self._max_restarts = as_count("max_restarts", max_restarts, 0)
        self._policy = policy
        self._replay = replay
        self.totals = Totals()
        self.env_seconds = 0.0
        self._hang_timeout = hangs.as_hang_timeout(hang_timeout)
        self._recipe = _Recipe(
            env_fn=env_fn,
            policy=policy_copy(policy),
            buffer_arguments=self._intake.buffer_arguments,
            steps=self._intake.write_steps,
            seconds=self._hang_timeout * _CHUNK_SHARE,
        )
        cluster.require_nothing_shared("env_fn", env_fn)
        cluster.require_nothing_shared("policy", self._recipe.policy)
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
            if calls := [post.orders[0].call for post in self._posts if post.orders]:
                concurrent.futures.wait(calls, POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
            else:
                time.sleep(POLL_SECONDS)

    def check(self) -> None:
        """Counts the chunks that were made, orders more, and restarts dead and hung actors.

        Raises:
            WorkerError: an actor failed more than `max_restarts` times in a row. All are closed.
        """
        intake = self._intake
        posts = self._posts
        with intake.lock:
            intake.require_open()
            if not posts:
                raise StateError("the actors are closed")
            intake.links.settle()
            for post in posts:
                self._tend(post)
            # An order that is overdue may never come, and must not hold the others back.
            since = time.monotonic() - intake.links.patience
            promised = sum(each.rows for post in posts for each in post.orders if each.at > since)
            for _ in range(_ORDERS * len(posts)):
                post = posts[0]
                rows = len(posts[0].envs) * intake.write_steps
                if post.is_ready and post.link.is_up and len(post.orders) < _ORDERS:
                    if not intake.pace.admits_write(rows, promised):
                        break  # without rotating, so that this actor gets the next order
                    largest = intake.outbox.largest_priority
                    post.order(rows, "collect", self._version, self._weights, largest)
                    promised += rows
                posts.rotate(-1)

    def close(self) -> None:
        """Ends the actors and closes their open episodes. The replay stays usable."""
        posts, self._posts = self._posts, collections.deque()
        last = []
        with contextlib.suppress(StateError):  # Ray was shut down, and the actors with it
            last = [post.order(0, "close") for post in posts if post.is_ready and post.link.is_up]
        concurrent.futures.wait(last, GRACE_SECONDS)
        with self._intake.lock:
            for post in posts:
                with contextlib.suppress(AwayError, AlfbufError):
                    self._count(post)
                post.dismiss()
            if posts:
                with contextlib.suppress(AlfbufError):  # a replay that is closed, or has failed
                    self._replay.end_episodes()

    def _tend(self, post: "_Post") -> None:
        """Reads an actor's replies, and starts it if it has failed or is not running yet."""
        try:
            self._count(post)
        except (AwayError, AlfbufError) as error:
            cause: str | None = str(error) if isinstance(error, AwayError) else f"raised:\n{error}"
        else:
            cause = self._find_hang(post)
        if cause:
            failure = f"the actor of envs {post.envs[0]} to {post.envs[-1]} {cause}"
            post.dismiss()
            post.failures += 1
            if post.failures > self._max_restarts:
                self.close()
                raise WorkerError(f"after {self._max_restarts} restarts, {failure}")
            logger.warning("restarting: %s", failure)
            self._replay.end_episodes(post.envs)
        link = post.link
        if post.life != link.life:
            post.dismiss()
        if post.remote is None and link.is_up:
            seed = derive_seed(self._seed, post.envs.start, post.starts)
            post.life, post.starts = link.life, post.starts + 1
            post.remote = cluster.Remote(
                link.node, _Collector, self._recipe, post.envs, seed, link.remote
            )
            post.order(0, "greet")

    def _find_hang(self, post: "_Post") -> str | None:
        """A description of the actor's hang, or None if it has not hung."""
        if not (post.orders and post.link.is_up):
            post.silence.reset()
            return None
        allowed = self._hang_timeout + (0 if post.is_ready else hangs.START_SECONDS)
        if not post.silence.exceeds(allowed + self._recipe.seconds):
            return None
        # The actor may only be waiting for a shard that nobody has found to be away yet.
        if self._intake.links.answers(post.link) and not post.orders[0].call.done():
            return hangs.describe_hang(allowed, has_started=post.is_ready)
        return None

    def _count(self, post: "_Post") -> None:
        while post.orders and post.orders[0].call.done():
            made = cluster.result(post.orders.popleft().call, 0)
            post.is_ready = True
            post.silence.reset()
            if made:
                rows, totals, seconds = made
                self.env_seconds += seconds
                self._intake.pace.added += rows
                self.totals = add_totals(self.totals, totals)
                post.failures = 0

    def _put_weights(self) -> Any:
        state = self._policy.state_dict().items()
        return cluster.put({name: as_array(each) for name, each in state if torch.is_tensor(each)})


class _Recipe(NamedTuple):
    """What every actor is made from. A chunk ends after `steps`, or else after `seconds`."""

    env_fn: EnvFactory
    policy: nn.Module
    buffer_arguments: dict[str, Any]
    steps: int
    seconds: float


class _Order(NamedTuple):
    """A call to an actor, the rows that it is expected to add, and when it was made."""

    call: Future[Any]
    rows: int
    at: float


class _Post:
    """The learner's end of one actor.

    Attributes:
        is_ready: whether the actor has made its envs.
        life: the `Link.life` of its shard when it was started. It cannot write to a later one.
        failures: how often it has failed since its last chunk.
        orders: the calls whose replies have not been read yet, oldest first.
    """

    def __init__(self, link: Link, envs: range) -> None:
        self.link = link
        self.envs = envs
        self.remote: cluster.Remote | None = None
        self.is_ready = False
        self.life = 0
        self.starts = 0
        self.failures = 0
        self.orders: collections.deque[_Order] = collections.deque()
        self.silence = hangs.Silence()

    def order(self, rows: int, method: str, *arguments: Any) -> Future[Any]:
        assert self.remote
        if not self.orders:
            self.silence.reset()
        self.orders.append(_Order(self.remote.call(method, *arguments), rows, time.monotonic()))
        return self.orders[-1].call

    def dismiss(self) -> None:
        if self.remote:
            self.remote.kill()
        self.remote = None
        self.is_ready = False
        self.orders.clear()


class _Collector:
    """An `Actor` in its own process."""

    def __init__(self, recipe: _Recipe, envs: range, seed: int, shard: cluster.Remote) -> None:
        seed_process(seed)
        self._actor = Actor(recipe.env_fn, recipe.policy, envs, seed)
        self._outbox = Outbox(recipe.buffer_arguments, envs, recipe.steps)
        self._recipe = recipe
        self._envs = envs
        self._shard = shard
        self._version = -1
        self._is_tagged = "version" in recipe.buffer_arguments["data_spec"]

    def greet(self) -> None:
        """Answers once the envs are made."""

    def collect(
        self, version: int, weights: Any, largest: float
    ) -> tuple[int, Totals, float] | None:
        """Makes a chunk and writes it. Returns its rows, totals and seconds, or None if lost."""
        actor = self._actor
        outbox = self._outbox
        deadline = time.monotonic() + self._recipe.seconds
        if version != self._version:
            own = actor.policy.state_dict()
            for name, array in cluster.get(weights).items():
                own[name].copy_(as_tensor(array.copy(), own[name].dtype))
            self._version = version
        actor.totals, outbox.largest_priority, before = Totals(), largest, outbox.added
        actor.seconds = 0.0
        for _ in range(self._recipe.steps):
            write = actor.step(version if self._is_tagged else None)
            outbox.buffer.add_batch(write["batch"], final_observation=write["final_observation"])
            if time.monotonic() > deadline:
                break
        with contextlib.suppress(AwayError):  # the learner notices a missing shard by itself
            cluster.result(self._shard.call("exchange", outbox.take(self._envs)), LONG_SECONDS)
            return outbox.added - before, actor.totals, actor.seconds
        return None

    def close(self) -> None:
        self._actor.close()
