"""ReplayBuffer: a ring buffer that knows its episodes, and draws batches.

The class has every method that users call. An add goes straight to `Engine.append`. Batches come
from batch_calls.py, and the work on episodes is in episode_reads.py and episode_edits.py.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.edits import NamedValues
from alfbuf.buffers.outputs import as_output
from alfbuf.buffers.passes import Order, Pass
from alfbuf.buffers.ring_buffer import DEFAULT_LENGTH, RingBuffer
from alfbuf.buffers.writes import Write, make_attempt
from alfbuf.engine.anchors import infos_of_all_rows
from alfbuf.engine.interface import (
    BUSY,
    CONVERTED,
    DONE,
    FIRSTS,
    HELD_BACK,
    LIMITED,
    MUST_FIT,
    REFUSED,
    TIME_AXIS,
    WHOLE_EPISODE,
    extents_of,
)
from alfbuf.errors import WaitTimeoutError
from alfbuf.formats import folder
from alfbuf.nest.records import from_config
from alfbuf.nest.structure import Nest
from alfbuf.replay import batch_calls, copying, episode_edits, episode_reads, wiring, writes
from alfbuf.replay.batch_calls import Batch, ReadOptions
from alfbuf.replay.batch_info import info_of
from alfbuf.replay.episodes import Episodes, needs_episodes_error
from alfbuf.replay.internals import ReplayInternals
from alfbuf.replay.layouts import Env, checked_spec
from alfbuf.replay.limiter import SamplesPerInsert
from alfbuf.replay.listing import EpisodeList, NamedEpisodes
from alfbuf.replay.part import describe
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.reader import Reader
from alfbuf.replay.sampler import Sampler
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.settings import SharedSettings
from alfbuf.replay.transforms.map import Map
from alfbuf.replay.transforms.transform import Transform
from alfbuf.store.inputs import as_count, as_row_indices, as_timeout
from alfbuf.store.record import Record
from alfbuf.store.schema import Schema
from alfbuf.store.selection import Fields, select
from alfbuf.store.store import Store
from alfbuf.store.tensors import assign
from alfbuf.typing import Device, Integers, Numbers, PathLike


@eager
class ReplayBuffer(RingBuffer):
    """A `RingBuffer` to draw batches from.

    Each sample of a batch starts at an *anchor*, which is an env id and a position. A method that
    takes episodes takes an `EpisodeList`, or for each episode its env id and the position of any of
    its rows. Those that deal in episodes raise an `InvalidValueError` in a buffer that has none.

    `data_spec`, `num_environments`, `max_length`, `device`, `allow_multiprocess`, `name`, `seed`,
    `output_device`, `path`, `persistent` and `max_bytes` are as in `RingBuffer`, as are the errors.

    Args:
        episodes: the gymnasium env or vector env whose steps will be added, from which the layout
            is chosen. It may also be the name of a layout, or an `Episodes`. Without it, the buffer
            knows nothing of episodes.
        selector: how anchors are drawn. The default is `Uniform`.
        transforms: what is read at an anchor. Each one works on the result of those before it.
        limiter: a `SamplesPerInsert`, which holds adds and draws to a ratio.
        sync: whether a buffer on a GPU reads back the status of each call. With False, a bad write
            or update is skipped, a draw with no valid anchor is masked, and `check` raises later.
    """

    _SAVED_CLASS = "ReplayBuffer"

    internals: ReplayInternals

    def __init__(
        self,
        data_spec: Nest,
        num_environments: int,
        max_length: int | None = DEFAULT_LENGTH,
        *,
        episodes: Episodes | str | Env | None = None,
        selector: Selector | None = None,
        transforms: Sequence[Transform] = (),
        limiter: SamplesPerInsert | None = None,
        device: Device = "cpu",
        allow_multiprocess: bool = False,
        name: str = "ReplayBuffer",
        seed: int | None = None,
        output_device: Device | None = None,
        path: PathLike | None = None,
        persistent: bool = True,
        max_bytes: int | None = None,
        sync: bool = True,
    ) -> None:
        # The base class makes the store and the engine from these, so they come first.
        self._sync = sync
        self._parts = wiring.checked_parts(
            from_config(episodes),
            from_config(selector),
            from_config(transforms),
            from_config(limiter),
        )
        super().__init__(
            checked_spec(data_spec, self._parts.episodes),
            num_environments,
            max_length,
            device,
            allow_multiprocess,
            name,
            seed=seed,
            output_device=output_device,
            path=path,
            persistent=persistent,
            max_bytes=max_bytes,
        )
        # A transform that is a module moves with the buffer, and is saved with it.
        for index, transform in enumerate(self._parts.transforms):
            module = transform.fn if isinstance(transform, Map) else transform
            if isinstance(module, torch.nn.Module):
                self.add_module(f"transform{index}", module)

    # The parts

    @property
    def episodes(self) -> Episodes | None:
        """The layout and the paths of its fields, or None if the buffer has no episodes."""
        return self._parts.episodes

    @property
    def selector(self) -> Selector:
        """The selector, whose settings can be assigned, as in ``buffer.selector.beta = 1.0``."""
        self.internals.settings.refresh()
        return self._parts.selector

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The transforms, in the order in which they are applied."""
        self.internals.settings.refresh()
        return self._parts.transforms

    @property
    def limiter(self) -> SamplesPerInsert | None:
        """The limiter, or None if the buffer has none."""
        return self._parts.limiter

    @property
    def output_spec(self) -> Nest:
        """The nested spec of one row of a batch, after the transforms."""
        return batch_calls.output_spec(self._sampler())

    def extra_repr(self) -> str:
        parts = [repr(part) for part in self._parts.each()]
        return "\n".join([super().extra_repr(), *parts])

    # Adding

    def add_batch(
        self,
        batch: Nest,
        env_ids: Integers | None = None,
        *,
        final_observation: Nest = None,
        priorities: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one step to each of some envs. A full env overwrites its oldest step.

        Args:
            batch: the steps, with leaves ``[len(env_ids), ...]``.
            env_ids: distinct env ids. By default all envs get a step.
            final_observation: in the layout ``"same_step"``, a batch of observations or gymnasium's
                ``infos["final_obs"]``. It is needed, and read, only for the envs whose step ends an
                episode.
            priorities: one for each step, ``[len(env_ids)]``. By default a step gets the largest
                priority seen so far.
            timeout: the most seconds to wait for the limiter or the lock. By default there is no
                limit.

        Raises:
            InvalidValueError: if the steps do not fit the spec, an id is wrong, or a final
                observation is missing. Nothing is then added.
            StateError: if another writer has written into an episode that this one left open.
            WaitTimeoutError: if the timeout has passed.
        """
        if type(env_ids) is int:  # To the engine, a bare int means that leaves have no env axis.
            env_ids = [env_ids]
        if timeout is not None:
            timeout = as_timeout(timeout)
        status = self.internals.engine.append(
            batch, env_ids, LIMITED, final_observation, priorities, None
        )
        if status:  # It is not DONE.
            write = Write(batch, env_ids, LIMITED, final_observation, priorities)
            self._add_slowly(write, timeout, is_refused=status == REFUSED)

    def add(
        self,
        step: Nest,
        env_id: int = 0,
        *,
        final_observation: Nest = None,
        priorities: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one `step`, whose leaves have no batch axis, to the env `env_id`.

        `final_observation` is one observation, and `priorities` is one number. Those, `timeout` and
        the errors are otherwise as in `add_batch`.
        """
        if type(env_id) is not int:
            env_id = as_count("env_id", env_id, 0)
        if timeout is not None:
            timeout = as_timeout(timeout)
        engine = self.internals.engine
        status = engine.append(step, env_id, LIMITED, final_observation, priorities, None)
        if status != DONE:
            write = Write(step, env_id, LIMITED, final_observation, priorities)
            self._add_slowly(write, timeout, is_refused=status == REFUSED)

    def add_episode(
        self,
        steps: Nest,
        env_id: int = 0,
        *,
        final_observation: Nest = None,
        priorities: Numbers | None = None,
        timeout: float | None = None,
    ) -> int:
        """Adds one whole episode to an env, and closes it.

        If the env has an open episode, that is cut first.

        Args:
            steps: the episode, with leaves ``[time, ...]``. Only the last step may have a flag set,
                and the episode counts as whole even if it has none.
            env_id: the env to add it to.
            final_observation: the observation after the last step. The layout ``"same_step"`` needs
                it. In ``"next_step"``, a final row of `steps` may hold it instead.
            priorities: one for each step, ``[time]``. By default they are the largest seen so far.
            timeout: the most seconds to wait, as in `add_batch`.

        Returns:
            The position of the episode's first row.

        Raises:
            InvalidValueError: if the steps do not fit the spec, an earlier step has a flag set, or
                the episode does not fit its env whole. Nothing is then added.
            WaitTimeoutError: if the timeout has passed.
        """
        env_id = as_count("env_id", env_id, 0)
        self._require_episodes("add_episode")
        mode = LIMITED | TIME_AXIS | WHOLE_EPISODE
        write = self._convert(Write(steps, env_id, mode, final_observation, priorities))
        _, length, *_ = write.record[0].shape
        extents = extents_of([length])  # The engine notes the first row's position in it.
        self._add_slowly(write._replace(extents=extents), timeout, is_refused=False)
        return int(extents[FIRSTS, 0])

    def copy_from(self, other: "ReplayBuffer") -> None:
        """Adds the episodes of the buffer `other`, with their priorities.

        The two must have the same fields. Their layouts and numbers of envs may differ. Users of
        both wait until it is done. An env's own oldest rows are overwritten to make room, but only
        under a `max_length` that you chose.

        Raises:
            InvalidValueError: if the fields differ, or an env cannot hold all the rows that go to
                it. Nothing is then added.
        """
        wiring.require_type("other", other, ReplayBuffer, "a ReplayBuffer")
        has_default_length = bool(self._extend_mode & MUST_FIT)
        copying.copy_episodes(other, self, must_fit=True, keeps_own_rows=has_default_length)

    # Batches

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
    ) -> Batch:
        """Draws anchors, with replacement, and reads a step or a window at each.

        Args:
            batch_size: B, the number of anchors.
            batch_length: T, the rows of each window. With None, each sample is a single step.
            boundary: what a window does at the edge of an episode. With ``"cross"`` it runs on into
                the next one, with ``"within"`` only windows inside one episode are drawn, and with
                ``"pad"`` it has zeros outside its anchor's episode.
            burn_in: how many rows to put before the anchor. `BatchInfo.mask` is false on them.
            groups: P, to split the envs into P equal runs, and draw a batch from each.
            fields: the paths of the only outputs to make. A `Map` then gets only those.
            timeout: the most seconds to wait for data and for the limiter. By default it waits for
                as long as it takes if there is a limiter, and not at all if there is none. Only a
                shared buffer waits.

        Returns:
            The batch and its `BatchInfo`. The batch's leaves are ``[B, ...]`` for single steps, and
            ``[B, burn_in + T, ...]`` for windows. With groups, they have an axis of P in front.

        Raises:
            NotEnoughDataError: if there is no valid anchor, and the call does not wait.
            WaitTimeoutError: if the timeout has passed.
        """
        internals = self.internals
        internals.settings.refresh()
        return batch_calls.get_batch(
            internals.sampler, batch_size, batch_length, boundary, burn_in, groups, fields, timeout
        )

    def can_sample(
        self,
        batch_size: int = 1,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
    ) -> bool:
        """Whether `get_batch` would give a batch now, without waiting.

        `batch_size`, `batch_length`, `boundary`, `burn_in` and `groups` are as in `get_batch`.
        """
        options = ReadOptions(batch_length, boundary, burn_in, fields=None)
        return batch_calls.can_sample(self._sampler(), batch_size, options, groups)

    def read(
        self,
        env_ids: Integers,
        positions: Integers,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        fields: Fields = None,
    ) -> Batch:
        """Reads a step or a window at each of the anchors that you give.

        `batch_length`, `boundary`, `burn_in` and `fields` are as in `get_batch`. The selector and
        the limiter have no part in it, so the info is that of a uniform draw.

        Args:
            env_ids: the env of each anchor.
            positions: the position of each anchor. These broadcast with `env_ids`.

        Returns:
            The batch and its `BatchInfo`, with the broadcast shape in the place of B.

        Raises:
            OutOfRangeError: if one of the rows is not a valid anchor.
        """
        options = ReadOptions(batch_length, boundary, burn_in, fields)
        return batch_calls.read(self._sampler(), env_ids, positions, options)

    def batches(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        seed: int | None = None,
        epoch: int = 0,
        rank: int | None = None,
        world_size: int = 1,
        stride: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        episodes: NamedEpisodes | None = None,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: None = None,
        fields: Fields = None,
    ) -> Pass[Batch]:
        """Begins one pass, which reads each anchor that is valid now exactly once.

        `batch_length`, `boundary`, `burn_in` and `fields` are as in `get_batch`.

        Args:
            batch_size: the anchors in each rank's batch. The last batch may be shorter.
            seed: with `epoch`, it fixes the order and the transforms' random choices. By default
                the buffer's generator gives each pass another order. With several ranks, the
                default is 0.
            epoch: the number of this pass. Each number gives another order.
            rank: which of the ranks this process is, counted from 0. Several ranks need it.
            world_size: the number of ranks. They get no anchor in common, and batches of the same
                sizes. So a last batch may end in one repeat, whose mask is false.
            stride: takes only every so many anchors, from each episode's first on. For windows
                that cross episodes, the count goes on across them too.
            shuffle: whether to shuffle. Otherwise the pass goes env by env, oldest first.
            drop_last: whether to leave a short last batch out.
            episodes: the only episodes to read, as an `EpisodeList` such as
                ``list_episodes().select(mask)``, or as ``(env_ids, positions)`` of any of their
                rows. No window leaves them.
            groups: must be None, since a pass has no groups.

        Returns:
            A `Pass`, which yields each batch with its `BatchInfo`.
        """
        order = Order(batch_size, shuffle, seed, epoch, rank, world_size, stride, drop_last)
        options = ReadOptions(batch_length, boundary, burn_in, fields)
        return batch_calls.batches(self, self._sampler, order, options, episodes, groups)

    def gather_all(self, *, fields: Fields = None) -> Batch:
        """Reads every row as it is stored, with no transform, oldest first.

        Args:
            fields: the paths of the only fields to read.

        Returns:
            The rows as ``[num_environments, T, ...]``, and their `BatchInfo`. An env with fewer
            than T rows ends in zeros, where the mask is false. Dropped rows are masked zeros too.
        """
        store = self.internals.store
        chosen = select(store.record, fields)
        env_ids = np.arange(store.envs, dtype=np.int64)
        with store.lock_when_no_write_is_open():
            anchor_infos, row_infos, positions, is_real = infos_of_all_rows(self.internals.engine)
            leaves = self._read(chosen.leaves, env_ids, np.where(is_real, positions, -1))
        leaves = [assign(leaf, ~is_real, None) for leaf in leaves]
        info = info_of(anchor_infos, row_infos, self.internals.sampler.info_device)
        return self._deliver(chosen, leaves), info

    def reader(
        self,
        episodes: NamedEpisodes | None = None,
        *,
        selector: Selector | None = None,
        transforms: Sequence[Transform] | None = None,
    ) -> Reader:
        """Makes a second way to read the same rows, with no copy.

        Args:
            episodes: the only episodes to read, named as for `batches`. No window leaves them. By
                default it reads all, and those that come later too.
            selector: how the reader draws. The default is `Uniform`, whatever the buffer's selector
                is. One that takes priorities draws by the buffer's priorities.
            transforms: what the reader applies in the place of the buffer's transforms.

        Raises:
            UnsupportedError: if one of those parts needs state that the buffer does not keep.
        """
        return Reader(self, episodes, selector, transforms)

    def update_priority(self, env_ids: Integers, positions: Integers, priorities: Numbers) -> None:
        """Sets the priorities of stored steps.

        Steps that have been overwritten meanwhile are skipped. If a step is named twice, it gets
        the last of its priorities.

        Args:
            env_ids: the env of each step, such as a batch's ``info.env_ids``.
            positions: the position of each step. These broadcast with `env_ids`.
            priorities: the new priorities, in the broadcast shape. A last axis of 1 is ignored.

        Raises:
            InvalidValueError: if a priority is negative or not finite, or the selector takes none.
            OutOfRangeError: if a position has never been stored.
        """
        internals = self.internals
        engine = internals.engine
        internals.settings.refresh()
        if engine.update(env_ids, positions, priorities, 0) == DONE:
            return
        env_ids, positions, priorities = writes.convert_update(
            self._parts.selector, env_ids, positions, priorities
        )
        status, _ = engine.retry(
            lambda _: engine.update(env_ids, positions, priorities, CONVERTED), None
        )
        if status != DONE:
            writes.refuse_update(internals.store, env_ids, positions)

    def check(self) -> None:
        """Waits for the GPU, and raises the error of any call that ``sync=False`` let pass."""
        self.internals.engine.check()

    # Episodes

    def list_episodes(self, env_ids: Integers | None = None) -> EpisodeList:
        """Lists the episodes of the envs `env_ids`, by default all, that have a stored step."""
        self._require_episodes("list_episodes")
        return episode_reads.list_episodes(self.internals, env_ids, self._read)

    def get_episode(
        self,
        env_id: int | EpisodeList,
        position: int | None = None,
        *,
        fields: Fields = None,
        transformed: bool = True,
    ) -> Batch:
        """Reads the stored rows of one episode, with its final row if it has one.

        Args:
            env_id: a list of one episode, such as ``list_episodes().select(3)`` for the fourth. If
                `position` is given, it is an env id instead.
            position: the position of any row of the episode. It is not an index into the list.
            fields: the paths of the only outputs to make.
            transformed: whether to apply the transforms. Otherwise the rows come as stored.

        Returns:
            The rows as ``[T, ...]``, and their `BatchInfo`. The mask is false on a final row, and
            on rows that lack what the transforms need.

        Raises:
            OutOfRangeError: if no row of the episode is stored, or it is dropped.
        """
        self._require_episodes("get_episode")
        return episode_reads.get_episode(self.internals, env_id, position, fields, transformed)

    def get_episodes(
        self, batch_size: int, *, groups: int | None = None, fields: Fields = None
    ) -> Batch:
        """Draws whole episodes, each as likely as any other, with replacement.

        It draws only episodes that are closed, not cut, and stored from their start. The selector
        and the limiter have no part in it. `groups` and `fields` are as in `get_batch`.

        Returns:
            `batch_size` episodes as ``[batch_size, longest, ...]``, and their `BatchInfo`. The
            shorter ones end in zeros, where the mask is false.

        Raises:
            NotEnoughDataError: if there is no such episode.
        """
        self._require_episodes("get_episodes")
        return episode_reads.get_episodes(self.internals, batch_size, groups, fields)

    def drop_episodes(
        self, env_ids: EpisodeList | Integers, positions: Integers | None = None
    ) -> None:
        """Makes sure that some episodes are never drawn, read, listed or exported again.

        The rows that an open one gets later are dropped too. All rows keep their slots until they
        are overwritten. Episodes that are gone already are skipped.

        Args:
            env_ids: an `EpisodeList`, such as ``list_episodes().select(3)`` for the fourth episode.
                If `positions` are given, these are env ids instead.
            positions: the position of any row of each episode. These broadcast with the ids. They
                are not indices into the list: ``(0, 3)`` is the episode that holds row 3 of env 0.

        Raises:
            OutOfRangeError: if a position has never been stored.
        """
        self._require_episodes("drop_episodes")
        episode_edits.drop_episodes(self.internals, env_ids, positions)

    def end_episodes(self, env_ids: Integers | None = None, *, cut: bool | None = None) -> None:
        """Closes episodes that will not go on, so that each env's next row starts a new one.

        A terminated row stays an anchor. A row whose next observation never came does not.

        Args:
            env_ids: distinct env ids. By default it closes the open episodes of all envs.
            cut: whether the episodes stop before their end, so that `EpisodeReturn` and
                `get_episodes` do not draw them. By default they do. The exception is a writer's own
                episode in a layout with ``truncated=None``, where this call stands for that flag.
                An episode that terminated is never cut, and one that a restore interrupted always
                is.
        """
        episode_edits.end_episodes(self.internals, env_ids, cut)

    def continue_episodes(self, env_ids: Integers | None = None) -> None:
        """Says that the envs `env_ids`, by default all, go on from their last stored rows.

        Call it after a load or in a new process, if the envs were restored too. Otherwise each
        env's next row cuts its open episode, and begins a new one.
        """
        episode_edits.continue_episodes(self.internals, env_ids)

    def get_episode_begin_position(self, pos: Integers, env_ids: Integers) -> torch.Tensor:
        """Returns the position at which each stored row's episode began, even if that is gone.

        The rows' positions `pos` and their `env_ids` broadcast, to the shape of the result.

        Raises:
            OutOfRangeError: if a row is not stored.
        """
        self._require_episodes("this method")
        env_ids, pos = as_row_indices(env_ids, pos)
        bounds = episode_reads.bounds_of(self.internals.store, env_ids, pos)
        return as_output(np.array(bounds.begin), self.output_device)

    def steps_to_episode_end(self, pos: Integers, env_ids: Integers) -> torch.Tensor:
        """Returns how many rows follow each stored row in its episode, as far as that has come.

        The rows' positions `pos` and their `env_ids` broadcast, to the shape of the result.

        Raises:
            OutOfRangeError: if a row is not stored.
        """
        self._require_episodes("this method")
        env_ids, pos = as_row_indices(env_ids, pos)
        bounds = episode_reads.bounds_of(self.internals.store, env_ids, pos)
        return as_output(np.array(bounds.stop - 1 - pos), self.output_device)

    # What it adds to RingBuffer's steps

    def _schema(
        self, record: Record, envs: int, max_length: int | None, max_bytes: int | None
    ) -> Schema:
        return wiring.schema_of(record, envs, max_length, max_bytes, self._parts, self._sync)

    def _describe(self, schema: Schema) -> dict[str, object]:
        parts = {name: describe(part) for name, part in self._parts._asdict().items()}
        return super()._describe(schema) | parts

    def _make_internals(self, store: Store) -> ReplayInternals:
        parts = self._parts
        settings = SharedSettings(store, parts.selector, parts.transforms)
        if folder.is_on_disk(store):
            settings.agree_with_others(parts.limiter)
        pipeline = Pipeline(store.record, parts.episodes, parts.transforms)
        engine = wiring.engine_of(store, parts, self._sync)
        sampler = Sampler(engine, pipeline, parts.selector, self._output or store.device)
        return ReplayInternals(store, engine, parts, settings, pipeline, sampler)

    def _send_outputs_to(self, device: torch.device | None) -> None:
        super()._send_outputs_to(device)
        old = self.internals
        sampler = Sampler(old.engine, old.pipeline, old.parts.selector, self.output_device)
        self.internals = dataclasses.replace(old, sampler=sampler)

    def _convert(self, write: Write) -> Write:
        parts = self._parts
        return writes.convert(self.internals.store, parts.episodes, parts.selector, write)

    def _set_fields(self, env_ids: Integers, positions: Integers, values: NamedValues) -> None:
        super()._set_fields(env_ids, positions, values)
        record = self.internals.store.record
        changed_paths = [leaf_path for path, _ in values for leaf_path in record.part(path).paths]
        episode_edits.reset_statistics(self.internals, changed_paths)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.internals.settings.refresh()

    # Small steps that several methods share

    def _sampler(self) -> Sampler:
        """Returns the sampler, once the parts have the settings that any process has assigned."""
        self.internals.settings.refresh()
        return self.internals.sampler

    def _require_episodes(self, what: str) -> None:
        if self._parts.episodes is None:
            raise needs_episodes_error(what)

    def _add_slowly(self, write: Write, timeout: float | None, is_refused: bool) -> None:
        """Makes a write that has to be converted first, or has to wait for the limiter or lock."""
        engine = self.internals.engine
        attempt = make_attempt(engine, write, self._convert, is_refused)
        status, _ = engine.retry(attempt, as_timeout(timeout), (HELD_BACK,))
        if status == BUSY:
            raise WaitTimeoutError(f"no write in {timeout} s: {engine.describe_obstacle()}")
        if status != DONE:
            raise WaitTimeoutError(f"the limiter held the write back for {timeout} s")


def buffer_of(source: ReplayBuffer | Reader) -> ReplayBuffer:
    """Returns the buffer whose rows `source` reads."""
    return source.buffer if isinstance(source, Reader) else source
