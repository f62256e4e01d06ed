"""The ways to get batches, which a replay buffer and its readers have in common."""

import functools
from typing import Any

from alfbuf.buffers.eager import eager
from alfbuf.buffers.passes import HandOver, Order, Pass
from alfbuf.engine.batch_maker import BatchMaker, reshaped
from alfbuf.errors import NotEnoughDataError, UnsupportedError
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.sampler import Sampler
from alfbuf.store.inputs import as_count, as_row_indices, as_timeout
from alfbuf.store.selection import Fields, as_fields
from alfbuf.store.tensors import refuse_backward_pass


@eager
class Readable:
    @property
    def output_spec(self) -> Nest:
        """The nested spec of one row of a batch, after the transforms."""
        sampler = self._sampler()
        return sampler.pipeline.finished_spec(sampler.output)

    def get_batch(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
        fields: Fields = None,
        timeout: float | None = None,
    ) -> tuple[Nest, BatchInfo]:
        """Draws anchors, with replacement, and reads a step or a window at each.

        Args:
            batch_size: B.
            batch_length: None gives leaves ``[B, ...]``, and T gives ``[B, burn_in + T, ...]``.
            boundary: windows run over episode ends (``"cross"``), lie inside one episode
                (``"within"``), or have zeros outside their anchor's episode (``"pad"``).
            burn_in: rows to put before the anchor, which `BatchInfo.mask` leaves out.
            groups: P splits the envs into equal runs, and gives ``[P, B, ...]``, a batch from each.
            fields: the paths of the only outputs to make. A `Map` then gets only those.
            timeout: wait this many seconds for data and the limiter, then raise `TimeoutError`.
                With a limiter, None waits for as long as it takes.

        Raises:
            NotEnoughDataError: if there is no valid anchor, and the call does not wait.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = as_count("batch_size", batch_size)
        refuse_backward_pass("get_batch")
        sampler = self._sampler()
        kind = sampler.kind(batch_length, boundary, burn_in, groups, fields)
        timeout = None if timeout is None else as_timeout(timeout)
        leaves, info = sampler.sample(kind, batch_size, timeout)
        return sampler.finish(kind, leaves), info

    def read(
        self,
        env_ids: Any,
        positions: Any,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        fields: Fields = None,
    ) -> tuple[Nest, BatchInfo]:
        """`get_batch` at these anchors. Ids and positions broadcast, to the batch's first axes.

        The selector and the limiter have no part in it: the info is that of a uniform draw.

        Raises:
            OutOfRangeError: if one is not a valid anchor.
        """
        kind, hand_over = self._bind(batch_length, boundary, burn_in, fields)
        handles = as_row_indices(env_ids, positions)
        raw_batch = self._sampler().read(kind, *(each.ravel() for each in handles))
        return hand_over(kind, reshaped(raw_batch, handles[0].shape))

    def batches(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        seed: int | None = None,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        stride: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        episodes: Any = None,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: None = None,
        fields: Fields = None,
    ) -> Pass[tuple[Nest, BatchInfo]]:
        """One pass: `read` at each anchor that is valid now, once. The last batch may be short.

        Args:
            batch_size: for each rank.
            seed: with `epoch`, it fixes the order and the transforms' random choices. By default
                the buffer's generator gives each pass another, but for several ranks it is 0.
            epoch: each has another order.
            rank: which part of each step this process gets, from 0.
            world_size: the number of ranks. They get no anchor in common, and batches of the same
                sizes. So a last batch may end in one repeat, whose mask is false.
            stride: take only every so many anchors, from each episode's first on. For windows
                that cross episodes, it counts on across them too.
            shuffle: False goes env by env, oldest first.
            drop_last: leave a short last batch out.
            episodes: the only ones to read: an `EpisodeList`, such as
                ``list_episodes().select(mask)``, or ``(env_ids, positions)`` of any of their rows.
                No window leaves them.
        """
        if groups is not None:
            raise UnsupportedError(
                "a pass has no groups, since they would run out of anchors at different times: "
                "make one for each, with episodes="
            )
        order = Order(batch_size, shuffle, seed, epoch, rank, world_size, stride, drop_last)
        bind = functools.partial(self._bind, batch_length, boundary, burn_in, as_fields(fields))
        return Pass(self, bind, order, self._sampler().rows(episodes))

    def can_sample(
        self,
        batch_size: int = 1,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
    ) -> bool:
        """Whether `get_batch` with these arguments would give a batch now, without waiting."""
        sampler = self._sampler()
        try:
            kind = sampler.kind(batch_length, boundary, burn_in, groups)
        except NotEnoughDataError:  # a window that is longer than the ring
            return False
        return sampler.can_sample(kind, as_count("batch_size", batch_size))

    def _sampler(self) -> Sampler:
        """The one for the buffer's storage and settings as they are now."""
        raise NotImplementedError

    def _bind(
        self, length: Any, boundary: Any, burn_in: Any, fields: Fields
    ) -> tuple[BatchMaker, HandOver[tuple[Nest, BatchInfo]]]:
        sampler = self._sampler()
        kind = sampler.kind(length, boundary, burn_in, None, fields, is_drawn=False)
        return kind, sampler.hand_over
