"""Drawing across shards. A *round* is one call to each shard, and brings several batches.

Each sample's shard is drawn by mass, and the shard then draws the anchor. So the samples are
independent, and their probability is the product of those two.
"""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from alfbuf.distributed.links import Links
from alfbuf.distributed.shard import Answer, Ask
from alfbuf.errors import WorkerError
from alfbuf.system.memory import Array

# Sends each shard that is up its `Ask`, and gives the calls by shard.
Send = Callable[[list[Ask]], dict[int, Future[Any]]]


class _Round(NamedTuple):
    shares: Array  # each shard's fraction of the whole mass
    owners: Array  # the shard of each sample
    calls: dict[int, Future[Any]]


class Rounds:
    """Hands out the batches of one round while the shards work on the next.

    Args:
        prefetch: the batches in a round. With 0, one is drawn when it is asked for.
    """

    def __init__(self, links: Links, prefetch: int, rng: np.random.Generator) -> None:
        self._links = links
        self._prefetch = prefetch
        self._rng = rng
        self._ready: collections.deque[list[Array]] = collections.deque()
        self._ask: Ask | None = None
        self._round: _Round | None = None

    def forget(self) -> None:
        """Drops what was drawn ahead."""
        self._ready.clear()
        self._round = None

    def masses(self, ask: Ask, send: Send) -> Array:
        """Each shard's mass as it is now; 0 for those that are away."""
        answers = self._answers(send([ask._replace(size=0)] * len(self._links.all)))
        return np.array([answer.mass for answer in answers], float)

    def batch(self, ask: Ask, send: Send) -> list[Array] | None:
        """The columns of one batch, as in `Answer`. None if there is nothing to draw."""
        if ask != self._ask:
            self.forget()
            self._ask = ask
        for _ in range(3):  # when a shard fails, a round may bring less than one batch
            if self._ready:
                break
            current, self._round = self._round, None
            current = current or self._begin(ask, self.masses(ask, send), send)
            if current is None:
                break
            answers = self._answers(current.calls)
            if self._prefetch:
                self._round = self._begin(ask, np.array([each.mass for each in answers]), send)
            self._ready.extend(merge(current.shares, current.owners, answers, ask.size))
        return self._ready.popleft() if self._ready else None

    def _begin(self, ask: Ask, masses: Array, send: Send) -> _Round | None:
        if not masses.any():
            return None
        shares = masses / masses.sum()
        owners = self._rng.choice(len(shares), ask.size * max(self._prefetch, 1), p=shares)
        sizes = np.bincount(owners, minlength=len(shares)).tolist()
        return _Round(shares, owners, send([ask._replace(size=size) for size in sizes]))

    def _answers(self, calls: dict[int, Future[Any]]) -> list[Answer]:
        links = self._links
        deadline = time.monotonic() + self._links.patience
        answers = [Answer(0.0, [])] * len(links.all)
        for index, call in calls.items():
            if reply := links.reply(links.all[index], call, deadline):
                answers[index] = reply.answer
                if reply.answer.error:
                    raise WorkerError(f"{links.all[index]} raised:\n{reply.answer.error}")
        return answers


def merge(shares: Array, owners: Array, answers: list[Answer], size: int) -> list[list[Array]]:
    """Batches of `size` from the shards that had anchors, with probabilities among those."""
    has_anchors = np.array([answer.mass > 0 for answer in answers])
    owners = owners[has_anchors[owners]]
    if len(owners) < size:
        return []
    drawn = [answer.columns for answer in answers if answer.columns]
    slots = np.split(owners.argsort(kind="stable"), np.cumsum([len(each[0]) for each in drawn]))
    merged = [np.empty((len(owners), *column.shape[1:]), column.dtype) for column in drawn[0]]
    for columns, places in zip(drawn, slots, strict=False):
        for whole, column in zip(merged, columns, strict=True):
            whole[places] = column
    merged[0] = merged[0] * shares[owners] / shares[has_anchors].sum()
    starts = range(0, len(owners) - size + 1, size)
    return [[whole[start : start + size] for whole in merged] for start in starts]
