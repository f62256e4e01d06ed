"""The learner's end of each shard: calls in flight, and going on when one does not answer."""

import collections
import itertools
import logging
import time
from concurrent.futures import Future
from typing import Any

import numpy as np

from alfbuf.distributed import cluster
from alfbuf.distributed.checkpoints import Checkpoints
from alfbuf.distributed.cluster import AwayError, DeadError
from alfbuf.distributed.shard import Shard
from alfbuf.errors import AlfbufError, WorkerError

BACKLOG = 4  # calls that a shard may have unanswered
LONG_SECONDS = 600.0  # for a shard to load or to save
MAX_FALSE_STARTS = 3

logger = logging.getLogger("alfbuf")


def divide(envs: range, parts: int) -> list[range]:
    """Runs of `envs` whose lengths differ by at most 1."""
    edges = [envs.start + -(-len(envs) * part // parts) for part in range(parts + 1)]
    return [range(*pair) for pair in itertools.pairwise(edges)]


class Link:
    """The connection to one shard. While that is away, it is only asked whether it is back.

    Attributes:
        life: how often it has been started again.
        false_starts: how often in a row it has been started again without answering.
        size: its stored rows, as last heard.
        calls: those whose replies have not been read yet, oldest first.
    """

    remote: cluster.Remote

    def __init__(self, index: int, envs: range) -> None:
        self.index = index
        self.envs = envs
        self.is_up = False
        self.node = ""
        self.life = 0
        self.false_starts = 0
        self.size = 0
        self.calls: collections.deque[Future[Any]] = collections.deque()

    def __str__(self) -> str:
        return f"shard {self.index} (envs {self.envs[0]} to {self.envs[-1]})"

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        self.calls.append(self.remote.call(method, *arguments))
        return self.calls[-1]


class Links:
    """Starts the shards, spread over the nodes, and starts again those that die.

    Attributes:
        all: a `Link` for each.
        ends: each env's next position, as last heard.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        shares: list[range],
        seeds: list[int],
        checkpoints: Checkpoints | None,
        patience: float,
    ) -> None:
        self.all = [Link(*pair) for pair in enumerate(shares)]
        self.ends = np.zeros(shares[-1].stop, np.int64)
        self.patience = patience
        self._arguments = arguments
        self._seeds = seeds
        self._checkpoints = checkpoints
        try:
            for link in self.all:
                self._start(link)
            for link in self.all:
                try:
                    cluster.result(link.calls[0], LONG_SECONDS)
                except AwayError as error:
                    raise WorkerError(f"{link} {error} while starting") from None
                link.is_up = True
        except BaseException:
            self.close()
            raise

    @property
    def up(self) -> list[Link]:
        return [link for link in self.all if link.is_up]

    def settle(self, keep: int = BACKLOG, seconds: float | None = None) -> None:
        """Reads the replies that have come, and waits until at most `keep` are due from each."""
        deadline = time.monotonic() + (seconds or self.patience)
        for link in self.all:
            while link.calls and (link.calls[0].done() or (link.is_up and len(link.calls) > keep)):
                if not self._read(link, deadline):
                    break

    def reply(self, link: Link, call: Future[Any], deadline: float) -> Any:
        """The reply to one call, or None if the shard is away or did not give it."""
        while call in link.calls and self._read(link, deadline):
            pass
        return call.result() if link.is_up and call.done() and not call.exception() else None

    def answers(self, link: Link) -> bool:
        """Whether the shard answers a call now. If it does not, it is away from then on."""
        if not link.is_up:
            return False
        return self.reply(link, link.call("exchange"), time.monotonic() + self.patience) is not None

    def save(self, checkpoints: Checkpoints) -> list[int]:
        """Has the shards that are up write their next files. Returns those that did."""
        calls = {link: link.call("save", checkpoints.next_file(link.index)) for link in self.up}
        deadline = time.monotonic() + LONG_SECONDS
        done = []
        errors = []
        for link, call in calls.items():
            try:
                if self.reply(link, call, deadline):
                    done.append(link.index)
            except AlfbufError as error:
                # Every reply is read first. An unread error would be raised by some later call.
                errors.append(error)
        if errors:
            raise errors[0]
        return done

    def close(self) -> None:
        for link in self.all:
            if link.node:
                link.remote.kill()
            link.is_up = False
            link.node = ""
            link.calls.clear()

    def _read(self, link: Link, deadline: float) -> bool:
        """Waits for the reply to the oldest call. Returns whether one came."""
        call = link.calls.popleft()
        try:
            reply = cluster.result(call, deadline - time.monotonic())
        except AwayError as error:
            self._go_without(link, error)
            return False
        except BaseException:
            if not link.is_up:  # it failed to start: keep the error, so that later calls raise it
                link.calls.append(call)
            raise
        if not link.is_up:
            logger.warning("%s is back, with %d rows", link, reply.size)
        link.is_up, link.false_starts, link.size = True, 0, reply.size
        self.ends[link.envs.start : link.envs.stop] = reply.ends
        return True

    def _go_without(self, link: Link, error: AwayError) -> None:
        was_up, link.is_up = link.is_up, False
        link.calls.clear()
        if isinstance(error, DeadError) and link.false_starts < MAX_FALSE_STARTS:
            link.remote.kill()  # Ray also reports a node as dead that is only cut off
            link.life, link.false_starts = link.life + 1, link.false_starts + 1
            how = "from its last checkpoint" if self._start(link) else "empty"
            logger.warning("%s %s; going on without it while it restarts %s", link, error, how)
            return
        link.call("exchange")
        if isinstance(error, DeadError):
            raise WorkerError(f"after {MAX_FALSE_STARTS} restarts in a row, {link} {error}")
        if was_up:
            logger.warning("%s %s; going on without it", link, error)

    def _start(self, link: Link) -> bool:
        """Starts the shard on the node with the fewest. Returns whether it has a checkpoint."""
        taken = collections.Counter(other.node for other in self.all if other is not link)
        node = min(cluster.nodes(), key=taken.__getitem__)
        file = self._checkpoints.last_file(link.index) if self._checkpoints else None
        seed = self._seeds[link.index]
        link.remote = cluster.Remote(node, Shard, self._arguments, link.envs, seed, link.life, file)
        link.node = node
        link.call("exchange")
        return file is not None
