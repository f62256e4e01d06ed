"""The methods of `ReplayBuffer` that deal in episodes."""

from typing import Any

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.edits import NamedValues
from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.engine import interface as words
from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.batch_maker import BatchMaker, RawBatch, reshaped
from alfbuf.engine.plan import UNBOUNDED, AnchorRule
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, OutOfRangeError
from alfbuf.nest.structure import Nest
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.episodes import Episodes, needs_episodes
from alfbuf.replay.internals import ReplayInternals
from alfbuf.replay.listing import (
    HOW_TO_SELECT,
    EpisodeList,
    Stored,
    are_interrupted,
    cut_episodes_in,
    named_rows,
    returns_of,
    rows_naming,
    stored_episodes,
)
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.readable import Readable
from alfbuf.replay.sampler import Sampler
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.replay.transforms.transform import Transform
from alfbuf.store.index import CLOSED, PHASE, RESTART, EpisodeBounds
from alfbuf.store.inputs import as_count, as_distinct_env_ids, as_row_indices
from alfbuf.store.selection import Fields
from alfbuf.store.tensors import refuse_backward_pass, refuse_capture
from alfbuf.system.memory import Array


@eager
class EpisodicBuffer(Readable, RingBuffer):
    """Episodes are named by an `EpisodeList`, or each by an env id and any position in it."""

    _episodes: Episodes | None
    _transforms: tuple[Transform, ...]
    internals: ReplayInternals

    def list_episodes(self, env_ids: Any = None) -> EpisodeList:
        """The episodes of some envs, by default all, that have a stored step."""
        episodes = self._require_episodes("list_episodes")
        ids = as_distinct_env_ids(env_ids, self.num_environments)
        with self.internals.store.lock_when_no_write_is_open():
            found = stored_episodes(self.internals.store, ids)
            is_cut = found.extent.is_cut | are_interrupted(self.internals.store, found)
            returns = returns_of(
                self.internals.store.record,
                episodes.reward,
                found,
                lambda leaf, ids, positions: self._read(ids, positions, [leaf])[0],
            )
        columns = found.env_ids, found.firsts, found.lengths, returns
        flags = found.extent.is_terminated, found.is_whole, found.extent.is_closed
        listed = EpisodeList(*map(self._as_output, columns + flags))
        listed.is_cut = self._as_output(is_cut)
        return listed

    def get_episode(
        self,
        env_id: int | EpisodeList,
        position: int | None = None,
        *,
        fields: Fields = None,
        transformed: bool = True,
    ) -> tuple[Nest, BatchInfo]:
        """The stored rows of one episode, ``[T, ...]``, with its final row if it has one.

        The mask is false on that row, and on rows that lack what the transforms need.

        Args:
            env_id: a list of one episode, such as ``list_episodes().select(3)`` for the fourth.
                Or an env id, if `position` is given.
            position: that of any row of the episode. It is no index into the list.
            transformed: False gives the rows as they are stored.

        Raises:
            OutOfRangeError: if none of it is stored, or it is dropped.
        """
        self._require_episodes("get_episode")
        store = self.internals.store
        if position is not None and not isinstance(env_id, EpisodeList):
            env_id = as_count("env_id", env_id, 0)
            position = as_count("position", position, 0)
        ids, positions = named_rows("get_episode", env_id, position)
        if len(ids) != 1:
            raise InvalidValueError(
                f"get_episode takes one episode, and the list has {len(ids):,}. {HOW_TO_SELECT}"
            )
        pipeline = (
            self.internals.pipeline if transformed else Pipeline(store.record, self._episodes, ())
        )
        with store.lock_when_no_write_is_open():
            rows, is_there = rows_naming(store, ids, positions)
            if not is_there.all():
                raise OutOfRangeError(
                    f"the episode at position {positions[0]} of env {ids[0]} is gone"
                )
            store.refuse_dropped(ids, rows)
            kind, raw_batch = self._read_episodes(
                pipeline, Stored.holding(store, ids, rows), fields
            )
        return self.internals.sampler.hand_over(kind, reshaped(raw_batch, ()), pipeline)

    def get_episodes(
        self, batch_size: int, *, groups: int | None = None, fields: Fields = None
    ) -> tuple[Nest, BatchInfo]:
        """Whole closed episodes, each equally likely, as ``[batch_size, longest, ...]``.

        Shorter ones end in zeros, where the mask is false. Cut episodes are not drawn. The
        selector and limiter have no part.

        Raises:
            NotEnoughDataError: if there is no such episode.
        """
        self._require_episodes("get_episodes")
        refuse_backward_pass("get_episodes")
        store = self.internals.store
        size = as_count("batch_size", batch_size)
        first_steps = self.internals.sampler.kind(None, "cross", 0, groups, fields, is_drawn=False)
        first_steps.require_memory(size)
        count = first_steps.plan.groups
        # The first step of each episode that is closed, not cut, and stored from its start.
        rule = AnchorRule(
            before=UNBOUNDED,
            after=UNBOUNDED,
            must_be_step=store.index.final_rows,
            must_be_first=True,
            bars_cut=True,
        )
        with store.lock_when_no_write_is_open():
            firsts = ValidAnchors(self.internals.engine, rule)
            counts = firsts.counts().reshape(count, -1).sum(1, keepdims=True)
            if not counts.all():
                group = int(counts.argmin())
                where = "" if groups is None else f" in group {group}"
                envs = slice(group * store.envs // count, (group + 1) * store.envs // count)
                raise NotEnoughDataError(
                    f"no episode{where} is both closed and stored whole"
                    + cut_episodes_in(store, envs)
                )
            rng = randomness.numpy_generator(randomness.next_key(self.internals.engine))
            drawn = counts.cumsum(0) - counts + rng.integers(counts, size=(count, size))
            found = Stored.holding(store, *firsts.at(drawn.ravel()))
            kind, raw_batch = self._read_episodes(self.internals.pipeline, found, fields)
        raw_batch[2].view(np.float64)[:, words.PROBABILITY] = 1 / counts.repeat(size)
        shape = (size,) if groups is None else drawn.shape
        return self.internals.sampler.hand_over(kind, reshaped(raw_batch, shape))

    def drop_episodes(self, env_ids: Any, positions: Any = None) -> None:
        """Makes sure that these episodes are never drawn, read, listed or exported again.

        Rows that an open one gets later are dropped too. All keep their slots until they are
        overwritten. Episodes that are gone are skipped.

        Args:
            env_ids: an `EpisodeList`, such as ``list_episodes().select(3)`` for the fourth
                episode. Or env ids, if `positions` are given.
            positions: of any row of each episode, which broadcast with the ids. They are no
                indices into the list: ``(0, 3)`` is the episode that holds row 3 of env 0.
        """
        self._require_episodes("drop_episodes")
        self.internals.store.runtime.refuse_if_inherited()
        ids, positions = named_rows("drop_episodes", env_ids, positions)
        with self.internals.store.lock_when_no_write_is_open():
            rows, is_there = rows_naming(self.internals.store, ids, positions)
            if is_there.any():
                self.internals.store.drop_episodes(ids[is_there], rows[is_there])
            self.internals.store.drop_emptied_episodes(ids, positions)
            if is_there.any():
                self._count_anew(self.internals.store.record.paths)

    def end_episodes(self, env_ids: Any = None, *, cut: bool | None = None) -> None:
        """Closes episodes that will not go on, so that each env's next row starts a new one.

        A terminated row stays an anchor. A row whose next observation never came does not.

        Args:
            cut: whether they stop before their end, so that `EpisodeReturn` and `get_episodes` do
                not draw them. By default they do, unless the layout has ``truncated=None`` and
                they are this writer's own: the call then stands for that flag. One that
                terminated is never cut, and one that a restore interrupted always is.
        """
        store = self.internals.store
        ids = as_distinct_env_ids(env_ids, store.envs)
        if not isinstance(cut, bool | np.bool_ | None):
            raise DTypeError(f"cut must be True, False or None, got {cut!r:.80}")
        store.runtime.require_writable()
        with store.cursor_lock:
            if (cut_ids := self._envs_to_cut(ids, cut)).size:
                with store.lock:
                    store.index.mark_cut(cut_ids)
            store.set_cursor(PHASE, ids, CLOSED)
            store.runtime.writers.release(ids)
            store.publish()

    def continue_episodes(self, env_ids: Any = None) -> None:
        """Says that the envs go on from their last rows, after a load or in a new process."""
        store = self.internals.store
        ids = as_distinct_env_ids(env_ids, store.envs)
        with store.lock:
            if self._episodes:
                store.index.unmark_cut(ids)
            store.runtime.writers.release(ids)
            store.set_cursor(PHASE, ids, store.cursors[PHASE, ids] & ~RESTART)

    def get_episode_begin_position(self, pos: Any, env_ids: Any) -> torch.Tensor:
        """Where the episodes of stored rows began, even if that row is gone."""
        return self._as_output(np.array(self._extent(pos, env_ids)[0].begin))

    def steps_to_episode_end(self, pos: Any, env_ids: Any) -> torch.Tensor:
        """How far stored rows are from the last row of their episode, or its newest so far."""
        episode, positions = self._extent(pos, env_ids)
        return self._as_output(np.array(episode.stop - 1 - positions))

    def _envs_to_cut(self, env_ids: Array, cut: bool | None) -> Array:
        """Under the lock: those of the envs in which `end_episodes` interrupts an episode."""
        if self._episodes is None:
            return env_ids[:0]
        phases = self.internals.store.cursors[PHASE, env_ids]
        is_interrupted = phases & RESTART != 0
        if cut is None:
            is_interrupted |= self.internals.store.runtime.writers.are_others(env_ids)
            cut = self._episodes.truncated is not None
        chosen: Array = env_ids[(phases != CLOSED) & (is_interrupted | cut)]
        return chosen

    def _set_fields(self, env_ids: Any, positions: Any, values: NamedValues) -> None:
        super()._set_fields(env_ids, positions, values)
        record = self.internals.store.record
        self._count_anew([leaf for path, _ in values for leaf in record.part(path).paths])

    def _count_anew(self, changed: list[str]) -> None:
        """A buffer that grows is a dataset, whose statistics follow its corrections."""
        store = self.internals.store
        for transform in self._transforms if store.schema.grows else ():
            if isinstance(transform, Normalize) and self._episodes:
                moments = transform.moments(store.record, self._episodes)
                if moments.is_running and moments.places.keys() & changed:
                    with store.lock:
                        moments.forget(store.state)

    def _read_episodes(
        self, pipeline: Pipeline, found: Stored, fields: Fields
    ) -> tuple[BatchMaker, RawBatch]:
        """Under the lock: each as a padded window from its first stored row, valid or not."""
        refuse_capture()
        self.internals.settings.refresh()
        store = self.internals.store
        longest = int((found.extent.stop - found.firsts).max())
        plan = pipeline.plan(store.envs, store.schema.longest, longest, "pad", fields=fields)
        kind = self.internals.sampler.batches(
            plan._replace(rule=AnchorRule()), is_grouped=False, is_timed=True
        )
        status, leaves, anchor_infos, row_infos = kind.at(found.env_ids, found.firsts)
        anchor_infos.view(np.float64)[:, words.PROBABILITY] = 1
        rule_of_steps = pipeline.plan(store.envs, store.schema.longest).rule
        low, high = ValidAnchors(self.internals.engine, rule_of_steps).intervals()
        env_ids = row_infos[..., words.ENV]
        positions = row_infos[..., words.POSITION]
        lacks_reach = (positions < low[env_ids]) | (positions >= high[env_ids])
        if rule_of_steps.bars_cut:
            lacks_reach |= found.extent.is_cut[:, None]
        row_infos[..., words.ROW_FLAGS] &= ~(lacks_reach * words.IS_LEARNED)
        return kind, (status, leaves, anchor_infos, row_infos)

    def _sampler(self) -> Sampler:
        self.internals.settings.refresh()
        return self.internals.sampler

    def _require_episodes(self, what: str) -> Episodes:
        if self._episodes is None:
            raise needs_episodes(what)
        return self._episodes

    def _extent(self, positions: Any, env_ids: Any) -> tuple[EpisodeBounds, Array]:
        self._require_episodes("this method")
        handles = as_row_indices(env_ids, positions)
        with self.internals.store.lock:
            self.internals.store.find_stored(*handles, may_be_gone=False)
            return self.internals.store.index.extent(*handles), handles[1]
