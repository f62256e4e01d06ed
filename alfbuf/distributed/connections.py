"""The learner's connections to the shards: calls in flight, and shards that do not answer.

A shard is *up* until it fails to answer in time. From then on it is *missing*, and gets only one
empty call at a time, until it answers again. A shard that has died is restarted.
"""

import collections
import itertools
import logging
import math
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from alfbuf.distributed import cluster
from alfbuf.distributed.buffer_arguments import BufferArguments
from alfbuf.distributed.checkpoints import Checkpoints
from alfbuf.distributed.cluster import NoAnswerError, ProcessDiedError
from alfbuf.distributed.messages import ShardReply
from alfbuf.distributed.shard import Shard
from alfbuf.errors import AlfbufError, WorkerError
from alfbuf.system.memory import Array

# The most calls that may be waiting at one shard.
MAX_PENDING_CALLS = 4
# The limit of the waits that `patience` is too short for: while a shard loads or saves, and while
# a write or a save waits for a missing shard.
LONG_WAIT_SECONDS = 600.0
# A shard that dies again after so many restarts, without having answered, is given up.
_MAX_RESTARTS_IN_A_ROW = 3

_logger = logging.getLogger("alfbuf")


def divide_envs(envs: range, num_parts: int) -> list[range]:
    """Divides `envs` into consecutive ranges whose lengths differ by at most 1."""
    edges = [envs.start + math.ceil(len(envs) * part / num_parts) for part in range(num_parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


class ShardConnection:
    """What the learner keeps about one shard.

    Attributes:
        index: the shard's number.
        envs: the ids of its envs.
        remote: its Ray actor.
        node: the id of the node that it runs on. It is empty before the start and after `close`.
        is_up: false while the shard is starting or missing.
        num_restarts: how often it has been restarted.
        restarts_in_a_row: how often it has been restarted since it last answered.
        num_rows: the number of its stored rows, as of its last reply.
        pending_calls: the calls whose replies have not been read yet, oldest first.
    """

    remote: cluster.Remote

    def __init__(self, index: int, envs: range) -> None:
        self.index = index
        self.envs = envs
        self.node = ""
        self.is_up = False
        self.num_restarts = 0
        self.restarts_in_a_row = 0
        self.num_rows = 0
        self.pending_calls: collections.deque[Future[ShardReply]] = collections.deque()

    def __str__(self) -> str:
        return f"shard {self.index} (envs {self.envs[0]} to {self.envs[-1]})"

    def holds(self, env_ids: Array) -> Array:
        """Returns for each of `env_ids` whether it is one of this shard's envs."""
        return (env_ids >= self.envs.start) & (env_ids < self.envs.stop)

    def call(self, method: str, *arguments: object) -> Future[ShardReply]:
        """Starts a call of a method of the `Shard`, and returns at once."""
        call = self.remote.call(method, *arguments)
        self.pending_calls.append(call)
        return call

    def ping(self) -> Future[ShardReply]:
        """Starts a call that only asks for the shard's state."""
        return self.call("exchange")


class ShardConnections:
    """Starts the shards, spread over the nodes, reads their replies, and restarts those that die.

    The constructor returns once all shards are up. After that, the caller must hold the
    `ShardedReplay`'s lock.

    Args:
        arguments: what the shards make their buffers from.
        envs_by_shard: the ids of each shard's envs.
        seeds: a seed for each shard.
        checkpoints: where the shards start and restart from, or None.
        patience: the seconds to wait for a reply, before a shard counts as missing.

    Attributes:
        all: the connection to each shard.
        next_positions: for each env, the position of its next row, as of its shard's last reply.
    """

    def __init__(
        self,
        arguments: BufferArguments,
        envs_by_shard: list[range],
        seeds: list[int],
        checkpoints: Checkpoints | None,
        patience: float,
    ) -> None:
        self.all = [ShardConnection(index, envs) for index, envs in enumerate(envs_by_shard)]
        self.next_positions = np.zeros(envs_by_shard[-1].stop, np.int64)
        self.patience = patience
        self._arguments = arguments
        self._seeds = seeds
        self._checkpoints = checkpoints
        try:
            for shard in self.all:
                self._start(shard)
            for shard in self.all:
                try:
                    cluster.result(shard.pending_calls[0], LONG_WAIT_SECONDS)
                except NoAnswerError as error:
                    raise WorkerError(f"{shard} {error} while starting") from None
                shard.is_up = True
        except BaseException:
            self.close()
            raise

    @property
    def up(self) -> list[ShardConnection]:
        """The shards that are not missing."""
        return [shard for shard in self.all if shard.is_up]

    def read_replies(self, max_pending: int = MAX_PENDING_CALLS) -> None:
        """Reads the replies that have come, and waits until no shard owes more than `max_pending`.

        It waits for at most `patience`, and never for a shard that is missing.
        """
        deadline = time.monotonic() + self.patience
        for shard in self.all:
            while shard.pending_calls:
                must_wait = shard.is_up and len(shard.pending_calls) > max_pending
                if not (must_wait or shard.pending_calls[0].done()):
                    break
                if not self._read_oldest_reply(shard, deadline):
                    break

    def wait_for_reply(
        self, shard: ShardConnection, call: Future[ShardReply], deadline: float
    ) -> ShardReply | None:
        """Reads the shard's replies up to that of `call`, and returns that one.

        It returns None if the shard is missing, or did not give that reply by `deadline`.
        """
        while call in shard.pending_calls:
            if not self._read_oldest_reply(shard, deadline):
                break
        if shard.is_up and call.done() and not call.exception():
            return call.result()
        return None

    def answers_ping(self, shard: ShardConnection) -> bool:
        """Whether the shard answers a call now. If it does not, it is missing from then on."""
        if not shard.is_up:
            return False
        call = shard.ping()
        return self.wait_for_reply(shard, call, time.monotonic() + self.patience) is not None

    def save(self, checkpoints: Checkpoints) -> list[int]:
        """Has the shards that are up write their next files, and returns those that did."""
        calls = {shard: shard.call("save", checkpoints.next_file(shard.index)) for shard in self.up}
        deadline = time.monotonic() + LONG_WAIT_SECONDS
        saved = []
        errors = []
        for shard, call in calls.items():
            try:
                if self.wait_for_reply(shard, call, deadline) is not None:
                    saved.append(shard.index)
            except AlfbufError as error:
                # Every reply is read first. An unread error would be raised by some later call.
                errors.append(error)
        if errors:
            raise errors[0]
        return saved

    def close(self) -> None:
        """Kills every shard."""
        for shard in self.all:
            if shard.node:
                shard.remote.kill()
            shard.is_up = False
            shard.node = ""
            shard.pending_calls.clear()

    def _read_oldest_reply(self, shard: ShardConnection, deadline: float) -> bool:
        """Waits for the reply to the shard's oldest call, and returns whether it came.

        If it does not come, the shard is missing from then on. If the call raised, so does this.
        """
        call = shard.pending_calls.popleft()
        try:
            reply = cluster.result(call, deadline - time.monotonic())
        except NoAnswerError as error:
            self._mark_missing(shard, error)
            return False
        except BaseException:
            if not shard.is_up:  # It failed to start. The call stays, so later reads raise too.
                shard.pending_calls.append(call)
            raise
        if not shard.is_up:
            _logger.warning("%s is back, with %d rows", shard, reply.num_rows)
        shard.is_up = True
        shard.restarts_in_a_row = 0
        shard.num_rows = reply.num_rows
        self.next_positions[shard.envs.start : shard.envs.stop] = reply.next_positions
        return True

    def _mark_missing(self, shard: ShardConnection, error: NoAnswerError) -> None:
        """Gives up on the shard's pending calls. Restarts it if it died, and else pings it."""
        was_up = shard.is_up
        shard.is_up = False
        shard.pending_calls.clear()
        has_died = isinstance(error, ProcessDiedError)
        if has_died and shard.restarts_in_a_row < _MAX_RESTARTS_IN_A_ROW:
            self._restart(shard, error)
            return
        shard.ping()  # Its reply will show that the shard is back, or raise the error below again.
        if has_died:
            raise WorkerError(f"after {_MAX_RESTARTS_IN_A_ROW} restarts in a row, {shard} {error}")
        if was_up:
            _logger.warning("%s %s; going on without it", shard, error)

    def _restart(self, shard: ShardConnection, error: NoAnswerError) -> None:
        shard.remote.kill()  # It may be alive: Ray also reports a node as dead that is cut off.
        shard.num_restarts += 1
        shard.restarts_in_a_row += 1
        self._start(shard)
        how = "from its last checkpoint" if self._last_checkpoint(shard) else "empty"
        _logger.warning("%s %s; going on without it while it restarts %s", shard, error, how)

    def _start(self, shard: ShardConnection) -> None:
        """Starts the shard on the node that has the fewest shards, and pings it."""
        shards_on_node = collections.Counter(other.node for other in self.all if other is not shard)
        node = min(cluster.nodes(), key=lambda node: shards_on_node[node])
        shard.remote = cluster.Remote(
            node,
            Shard,
            self._arguments,
            shard.envs,
            self._seeds[shard.index],
            shard.num_restarts,
            self._last_checkpoint(shard),
        )
        shard.node = node
        shard.ping()

    def _last_checkpoint(self, shard: ShardConnection) -> Path | None:
        return self._checkpoints.last_file(shard.index) if self._checkpoints else None
