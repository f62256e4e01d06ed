"""`ShardedReplay`: one buffer in the memory of many machines."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import numpy as np
import torch
from tqdm import TMonitor

from alfbuf.collect.waiting import deadline_of
from alfbuf.distributed import cluster
from alfbuf.distributed.attributes import AttributeWatcher
from alfbuf.distributed.buffer_arguments import BufferArguments
from alfbuf.distributed.checkpoints import MANIFEST, Checkpoints, Manifest
from alfbuf.distributed.connections import (
    LONG_WAIT_SECONDS,
    MAX_PENDING_CALLS,
    ShardConnection,
    ShardConnections,
    divide_envs,
)
from alfbuf.distributed.messages import PriorityUpdates, SampleRequest, Samples
from alfbuf.distributed.outbox import Outbox
from alfbuf.distributed.rate_limiter import ShardedRateLimiter
from alfbuf.distributed.rounds import CallsByShard, RoundSampler
from alfbuf.engine.byte_fields import present
from alfbuf.envs.seeds import derive_seed, given_or_random_seed
from alfbuf.errors import (
    AlfbufError,
    BlockingError,
    NotEnoughDataError,
    OutOfRangeError,
    StateError,
    UnsupportedError,
    WaitTimeoutError,
    WorkerError,
)
from alfbuf.formats.description import reading
from alfbuf.nest.structure import Nest
from alfbuf.replay import Episodes, Prioritized, SamplesPerInsert, Transform, Uniform
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.layouts import Env
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.replay.writes import PRIORITY_SPEC
from alfbuf.store import inputs
from alfbuf.store.inputs import as_count
from alfbuf.store.selection import as_fields, select
from alfbuf.store.tensors import as_tensor
from alfbuf.system.memory import Array
from alfbuf.typing import Integers, Numbers, PathLike

# How often a call that is waiting looks again whether it can go on.
POLL_SECONDS = 0.02

_logger = logging.getLogger("alfbuf")


class Intake(NamedTuple):
    """The parts of a `ShardedReplay` that `RemoteActors` need, to write to its shards directly.

    Attributes:
        lock: the replay's lock, which guards `shards`, `limiter` and `outbox`.
        outbox: the learner's own outbox, which knows the largest priority so far.
        require_open: raises if the replay has been closed.
    """

    lock: threading.Condition
    shards: ShardConnections
    limiter: ShardedRateLimiter
    outbox: Outbox
    buffer_arguments: BufferArguments
    write_steps: int
    require_open: Callable[[], None]


class ShardedReplay:
    """A `ReplayBuffer` whose envs are divided among Ray actors, which are spread over the nodes.

    Call ``ray.init`` first. The object belongs to this process, and is thread-safe. When a shard
    does not answer, a warning is logged, batches come from the other shards, and writes to its envs
    wait for it. If it has died, it is restarted from its last checkpoint.

    Args:
        data_spec: the spec of one step, with no batch axis.
        num_environments: the number of envs in all shards together.
        max_length: the number of rows that each env keeps.
        num_shards: the number of shards. Each holds some consecutive envs.
        episodes: the layout of the episodes, as for `ReplayBuffer`.
        selector: `Uniform`, which is the default, or `Prioritized`.
        transforms: as for `ReplayBuffer`. `Normalize` needs fixed statistics.
        limiter: as for `ReplayBuffer`. It counts the rows and samples of all shards together.
        seed: fixes the draws. None follows ``torch.manual_seed``.
        checkpoint_dir: the folder for `save`, which every node must see at this path. If it holds
            a checkpoint, the shards start from that. It is this object's alone until `close`.
        write_steps: the number of calls of `add_batch` that are sent together.
        prefetch: the number of batches that are drawn together, while those before them are used.
            So a batch can be ``2 * prefetch`` batches old. With 0, a batch sees every earlier
            write and update.
        patience: the seconds to wait for a shard before going on without it.
        max_bytes: as for `ReplayBuffer`, for all shards together. Each env gets an equal share.
        skip_missing_shards: if true, nothing waits for a shard that does not answer. The steps of
            its envs are dropped, and `save` keeps its last file.

    Raises:
        UnsupportedError: for another selector, for `Normalize` with running statistics, or for a
            transform that holds a shared buffer, lock or tensor.
        StateError: if Ray is not running, or another `ShardedReplay` is using `checkpoint_dir`.
        FormatError: if the checkpoint is damaged, or has other numbers of envs or shards.
        WorkerError: if a shard fails to start.
    """

    def __init__(
        self,
        data_spec: Nest,
        num_environments: int,
        max_length: int = 1024,
        *,
        num_shards: int,
        episodes: Episodes | str | Env | None = None,
        selector: Uniform | Prioritized | None = None,
        transforms: Sequence[Transform] = (),
        limiter: SamplesPerInsert | None = None,
        seed: int | None = None,
        checkpoint_dir: PathLike | None = None,
        write_steps: int = 32,
        prefetch: int = 8,
        patience: float = 5.0,
        max_bytes: int | None = None,
        skip_missing_shards: bool = False,
    ) -> None:
        # This buffer of one row is never written. It checks the parts before any process is
        # started, and then holds their assigned settings and plans their outputs.
        template = ReplayBuffer(
            data_spec,
            num_environments=1,
            max_length=1,
            episodes=episodes,
            selector=selector,
            transforms=transforms,
            limiter=limiter,
            seed=seed,
        )
        self.selector = _as_shardable_selector(template.selector)
        _require_shardable_transforms(template.transforms)
        self.data_spec = template.data_spec
        self.output_spec = template.output_spec
        self.episodes = template.episodes
        self.transforms = template.transforms
        self._pipeline = template.internals.pipeline
        self._settings = template.internals.settings
        self._attribute_watcher = AttributeWatcher(self.transforms)

        num_envs = as_count("num_environments", num_environments)
        self.num_environments = num_envs
        self.max_length = inputs.as_length("max_length", max_length)
        num_shards = as_count("num_shards", num_shards, maximum=num_envs)
        self._write_steps = as_count("write_steps", write_steps)
        prefetch = as_count("prefetch", prefetch, 0)
        patience = inputs.as_number("patience", patience, 0.001)
        seed = given_or_random_seed(seed)
        self._skips_missing_shards = skip_missing_shards
        self._buffer_arguments = self._make_buffer_arguments(max_bytes)

        # The lock guards all state below. Its condition is notified when a wait may be over.
        self._lock = threading.Condition()
        self._is_closed = False
        self._outbox = Outbox(self._buffer_arguments, range(num_envs), self._write_steps)
        self._writes_since_send = 0
        self._unsent_updates: list[PriorityUpdates] = []
        # These are the missing shards whose rows are waiting in the outbox.
        self._shards_with_unsent_rows: set[ShardConnection] = set()

        self._checkpoints: Checkpoints | None = None
        saved = Manifest(num_envs, saves=[])
        with contextlib.ExitStack() as on_failure:
            if checkpoint_dir is not None:
                self._checkpoints = Checkpoints(Path(checkpoint_dir), num_envs, num_shards)
                on_failure.callback(self._checkpoints.close)
                saved = self._checkpoints.manifest
                with reading(Path(checkpoint_dir, MANIFEST)):
                    self._restore_settings_and_priority(saved)
            self._shards = ShardConnections(
                self._buffer_arguments,
                envs_by_shard=divide_envs(range(num_envs), num_shards),
                seeds=[derive_seed(seed, 1 + shard) for shard in range(num_shards)],
                checkpoints=self._checkpoints,
                patience=patience,
            )
            on_failure.pop_all()
        self._limiter = ShardedRateLimiter(limiter, saved.added, saved.drawn)
        # The checkpoint is mixed in, so that a resumed run does not repeat its first draws.
        rng = np.random.default_rng([seed, saved.added, *saved.saves])
        self._round_sampler = RoundSampler(self._shards, prefetch, rng)
        if self._checkpoints:
            self._checkpoints.remove_leftovers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Returns the number of rows in the shards that answer."""
        with self._lock:
            self._synchronize()
            return sum(shard.num_rows for shard in self._shards.up)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a ShardedReplay stays in its process, which keeps the limiter's counts and restarts "
            "the shards. Write from elsewhere with RemoteActors, and keep it with save()"
        )

    @property
    def missing_shards(self) -> list[int]:
        """The numbers of the shards that do not answer, and that batches are now drawn without."""
        with self._lock:
            self._shards.read_replies()
            return [shard.index for shard in self._shards.all if not shard.is_up]

    @property
    def intake(self) -> Intake:
        """The internals that `RemoteActors` use to write to the shards. You do not need them."""
        return Intake(
            lock=self._lock,
            shards=self._shards,
            limiter=self._limiter,
            outbox=self._outbox,
            buffer_arguments=self._buffer_arguments,
            write_steps=self._write_steps,
            require_open=self._require_open,
        )

    def add_batch(
        self,
        batch: Nest,
        env_ids: Integers | None = None,
        *,
        final_observation: Nest = None,
        priorities: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one step to each of some envs. The steps are checked and copied now, and sent later.

        Args:
            batch: a nest with leaves ``[len(env_ids), ...]``.
            env_ids: distinct ids; by default all.
            final_observation: for the layout ``"same_step"``, as in `ReplayBuffer`.
            priorities: ``[len(env_ids)]``; by default the largest priority seen so far.
            timeout: the most seconds to wait for the limiter, and for a missing shard of these
                envs. A missing shard is never waited for longer than ten minutes.

        Raises:
            WaitTimeoutError: if the wait is over before the steps could be added.
            BlockingError: if the limiter holds the write back, `timeout` is None, and there is no
                other thread that could draw a batch.
        """
        deadline = deadline_of(timeout)
        with self._lock:
            self._require_open()
            self._make_room_in_outbox(env_ids, deadline)
            is_limited = self._limiter.is_enabled
            while is_limited and not self._limiter.admits_write(len(self._as_env_ids(env_ids))):
                _refuse_endless_wait(deadline, "the limiter holds the write back", "draw a batch")
                self._wait(deadline, f"the limiter held the write back for {timeout} s")
                self._make_room_in_outbox(env_ids, deadline)
            self._writes_since_send += 1
            rows_before = self._outbox.rows_added if is_limited else 0
            self._outbox.buffer.add_batch(
                batch, env_ids, final_observation=final_observation, priorities=priorities
            )
            if is_limited:
                self._limiter.added += self._outbox.rows_added - rows_before
                self._lock.notify_all()

    def end_episodes(self, env_ids: Integers | None = None) -> None:
        """Closes episodes that will not go on, so that each env's next row starts a new one.

        Args:
            env_ids: distinct ids; by default all.

        Raises:
            WaitTimeoutError: if rows of these envs are waiting for a shard that stays missing for
                ten minutes.
        """
        with self._lock:
            ids = self._as_env_ids(env_ids)
            self._send_all_rows_of(self._shards_holding(ids))
            self._send(ended_env_ids=ids)
            self._outbox.end_episodes(ids)

    def get_batch(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: None = None,
        fields: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> tuple[Nest, BatchInfo]:
        """Draws anchors from the shards that answer, and reads a step or a window at each.

        Args:
            batch_size: the number of samples, B.
            batch_length: None gives leaves ``[B, ...]``, and T gives ``[B, burn_in + T, ...]``.
            boundary: what a window does at the edge of an episode, as in `ReplayBuffer`.
            burn_in: the number of rows to put before the anchor, which the mask leaves out.
            groups: must be None, since groups cannot be sharded.
            fields: the paths of the only outputs to make; by default all.
            timeout: the most seconds to wait for data and for the limiter. With None, the call
                waits only if there is a limiter or a shard is missing, and then for as long as it
                takes. The wait for a shard's reply is bounded by `patience` instead.

        Returns:
            The batch, on the CPU, and its `BatchInfo`. The probabilities and importance weights
            are those that one buffer with the rows of all shards that answer would give.

        Raises:
            NotEnoughDataError: if there is no valid anchor, and the call does not wait.
            WaitTimeoutError: if no batch could be drawn in `timeout` seconds.
            BlockingError: if the call would wait for ever, because no other thread can add rows.
            WorkerError: if a transform raised in a shard.
        """
        if groups is not None:
            raise UnsupportedError(
                "groups cannot be sharded: a member whose shard is missing would have no batch. "
                "Give each member a ShardedReplay of its own"
            )
        request = self._make_request(batch_size, batch_length, boundary, burn_in, fields)
        deadline = deadline_of(timeout)
        with self._lock:
            self._require_open()
            samples = self._try_to_sample(request)
            while samples is None:
                if timeout is None and not (self._limiter.is_enabled or self.missing_shards):
                    raise NotEnoughDataError(f"no valid anchor among {len(self)} stored rows")
                if not self.missing_shards:
                    _refuse_endless_wait(deadline, "the batch needs more rows", "add them")
                self._wait(deadline, f"no batch in {timeout} s: too little data, or the limiter")
                samples = self._try_to_sample(request)
            info = self._batch_info(samples)
            batch = self._pack_batch(samples.leaves, request.fields)
        return self._pipeline.finish(batch), info

    def can_sample(
        self,
        batch_size: int = 1,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
    ) -> bool:
        """Returns whether a shard has a valid anchor, and the limiter would admit the batch.

        `batch_size`, `batch_length`, `boundary` and `burn_in` are as in `get_batch`. The call asks
        every shard, so it is too slow for each step of a loop.
        """
        try:
            request = self._make_request(batch_size, batch_length, boundary, burn_in, fields=None)
        except NotEnoughDataError:  # The window is longer than the ring.
            return False
        with self._lock:
            if not self._limiter.would_admit_draw(request.size):
                return False
            return bool(self._round_sampler.current_masses(request, self._send).any())

    def update_priority(self, env_ids: Integers, positions: Integers, priorities: Numbers) -> None:
        """Sets the priorities of some rows. They are checked now, and sent later.

        An update is skipped if its row has been overwritten, if its shard is missing, or if its
        shard has been restarted since the row was drawn.

        Args:
            env_ids: the rows' env ids, as in a batch's info.
            positions: the rows' positions. They broadcast against `env_ids`.
            priorities: a new priority for each row, in the shape of those two.

        Raises:
            OutOfRangeError: if an env id does not exist, or a position has never been stored.
        """
        ids, row_positions = inputs.as_row_indices(
            inputs.as_env_ids(env_ids, self.num_environments), positions
        )
        values = inputs.as_values("priorities", priorities, PRIORITY_SPEC, ids.shape, None)
        largest = self.selector.check_priorities(values)
        with self._lock:
            self._require_open()
            self._require_ever_stored(ids, row_positions)
            if len(self._unsent_updates) >= self._write_steps:
                self._send()
            self._outbox.raise_largest_priority(largest)
            # `flatten` copies, so the caller may reuse its arrays.
            updates = PriorityUpdates(ids.flatten(), row_positions.flatten(), values.flatten())
            self._unsent_updates.append(updates)

    def flush(self) -> None:
        """Waits until the shards have every write and update. The next batch sees them all.

        Raises:
            WaitTimeoutError: if rows are waiting for a shard that stays missing for ten minutes.
        """
        with self._lock:
            self._round_sampler.drop_prefetched()
            self._send_all_rows_of(self._shards.all)
            self._synchronize()

    def save(self) -> None:
        """Has all shards write a checkpoint to `checkpoint_dir`, and waits until they have.

        If the save is cut short, the checkpoint before it stays valid. With `skip_missing_shards`,
        a missing shard causes no wait and no error, and keeps its last file.

        Raises:
            StateError: if there is no `checkpoint_dir`, or a node does not share that folder.
            WaitTimeoutError: if a shard stays missing for ten minutes.
            WorkerError: if a shard goes missing during the save.
        """
        checkpoints = self._checkpoints
        if checkpoints is None:
            raise StateError("save() needs ShardedReplay(..., checkpoint_dir=)")
        with self._lock:
            if not self._skips_missing_shards:
                self._wait_for_all_shards()
            self._send()
            try:
                saved_shards = self._save_shards(checkpoints)
                checkpoints.commit(
                    saved_shards,
                    added=self._limiter.added,
                    drawn=self._limiter.drawn,
                    largest_priority=self._outbox.largest_priority,
                    settings=self._settings.stored(),
                )
            except AlfbufError:  # Nothing is removed after Ctrl-C, as the shards are still writing.
                checkpoints.remove_leftovers()
                raise
            checkpoints.remove_leftovers()

    def close(self) -> None:
        """Ends the shards, without saving. Calls that are waiting raise `StateError`."""
        with self._lock:
            self._is_closed = True
            self._shards.close()
            if self._checkpoints:
                self._checkpoints.close()
            self._lock.notify_all()

    def _make_buffer_arguments(self, max_bytes: int | None) -> BufferArguments:
        max_bytes_per_env = None
        if max_bytes is not None:
            num_envs = self.num_environments
            max_bytes_per_env = as_count("max_bytes", max_bytes, minimum=num_envs) // num_envs
        return BufferArguments(
            data_spec=self.data_spec,
            max_length=self.max_length,
            max_bytes_per_env=max_bytes_per_env,
            episodes=self.episodes,
            selector=self.selector,
            transforms=self.transforms,
        )

    def _restore_settings_and_priority(self, saved: Manifest) -> None:
        if saved.settings:
            self._settings.restore(saved.settings)
        if isinstance(self.selector, Prioritized):
            largest = self.selector.check_priorities(np.array([saved.largest_priority]))
            self._outbox.raise_largest_priority(largest)

    def _as_env_ids(self, env_ids: Integers | None) -> Array:
        return inputs.as_distinct_env_ids(env_ids, self.num_environments)

    def _make_request(
        self,
        batch_size: int,
        batch_length: int | None,
        boundary: str,
        burn_in: int,
        fields: Sequence[str] | None,
    ) -> SampleRequest:
        """Checks the arguments of `get_batch`, and adds the parts' settings and attributes."""
        window = self._pipeline.plan(
            self.num_environments, self.max_length, batch_length, boundary, burn_in, None, fields
        ).window
        # The learner applies beta itself, so annealing it need not drop what was drawn ahead.
        settings = [
            {name: getattr(part, name) for name in part.ADJUSTABLE if name != "beta"}
            for part in (self.selector, *self.transforms)
        ]
        return SampleRequest(
            size=as_count("batch_size", batch_size),
            batch_length=None if batch_length is None else window.length,
            boundary=boundary,
            burn_in=window.burn_in,
            fields=as_fields(fields),
            settings=settings,
            attributes=self._attribute_watcher.changed(),
        )

    def _batch_info(self, samples: Samples) -> BatchInfo:
        probabilities = samples.probabilities
        weights = (probabilities.min() / probabilities) ** self.selector.correction
        return BatchInfo(
            env_ids=torch.from_numpy(samples.env_ids),
            positions=torch.from_numpy(samples.positions),
            probabilities=torch.from_numpy(probabilities.astype(np.float32)),
            importance_weights=torch.from_numpy(weights.astype(np.float32)),
            mask=torch.from_numpy(samples.mask),
            is_first=torch.from_numpy(samples.is_first),
            is_last=torch.from_numpy(samples.is_last),
        )

    def _pack_batch(self, leaves: list[Array], fields: tuple[str, ...] | None) -> Nest:
        """Turns the shards' arrays into the nest of a batch. No `Map` has been applied to it."""
        output = select(self._pipeline.output, fields)
        return output.pack(
            present(spec, as_tensor(leaf, spec.dtype))
            for spec, leaf in zip(output.specs, leaves, strict=True)
        )

    # The caller of each method below must hold the lock.

    def _try_to_sample(self, request: SampleRequest) -> Samples | None:
        """Returns one batch's samples, or None if the limiter refuses or there is no anchor."""
        if not self._limiter.admits_draw(request.size):
            return None
        samples = self._round_sampler.next_batch(request, self._send)
        self._lock.notify_all()  # Either outcome may let a waiting writer go on.
        if samples is None:
            self._limiter.let_one_write_pass()
        else:
            self._limiter.note_draw(request.size)
        return samples

    def _require_ever_stored(self, env_ids: Array, positions: Array) -> None:
        """Raises unless each position is one that its env has had, even if it is gone now."""
        if (positions >= self._shards.next_positions[env_ids]).any():
            self._synchronize()  # The row may be newer than its shard's last reply.
        is_wrong = (positions < 0) | (positions >= self._shards.next_positions[env_ids])
        if is_wrong.any():
            raise OutOfRangeError(
                f"position {positions[is_wrong][0]} of env {env_ids[is_wrong][0]} "
                "has never been stored"
            )

    def _send(
        self, requests: list[SampleRequest] | None = None, ended_env_ids: Array | None = None
    ) -> CallsByShard:
        """Sends each shard the rows and priority updates that have gathered for it, in one call.

        A missing shard's updates are dropped. Its rows stay in the outbox, or with
        `skip_missing_shards` are dropped too. It waits only if a shard has too many pending calls.

        Args:
            requests: a request for each shard, to send along.
            ended_env_ids: envs whose episodes the shards should end, after adding the rows.

        Returns:
            The calls that were made. A shard for which there was nothing to send has none.
        """
        self._require_open()
        self._shards.read_replies(max_pending=MAX_PENDING_CALLS - 1)
        updates = _concatenate(self._unsent_updates)
        calls = {}
        for shard in self._shards.all:
            if not (shard.is_up or self._skips_missing_shards):
                if self._outbox.has_rows(shard.envs):
                    self._shards_with_unsent_rows.add(shard)
                continue
            self._shards_with_unsent_rows.discard(shard)
            chunk = self._outbox.take(shard.envs)
            if not shard.is_up:
                continue
            arguments = (
                chunk,
                _env_ids_in(shard, ended_env_ids),
                _updates_in(shard, updates),
                requests[shard.index] if requests else None,
            )
            if any(argument is not None for argument in arguments):
                calls[shard.index] = shard.call("exchange", *arguments)
        self._writes_since_send = 0
        self._unsent_updates = []
        return calls

    def _send_all_rows_of(self, shards: list[ShardConnection], deadline: float = math.inf) -> None:
        """Calls `_send` until no rows are left for `shards`, and so waits for missing ones."""
        deadline = min(deadline, time.monotonic() + LONG_WAIT_SECONDS)
        while True:
            self._send()
            waited_for = [shard for shard in shards if shard in self._shards_with_unsent_rows]
            if not waited_for:
                return
            self._wait(deadline, _still_missing_message(waited_for[0]))

    def _make_room_in_outbox(self, env_ids: Integers | None, deadline: float) -> None:
        """Sends earlier writes if need be, since the outbox holds only `write_steps` of them."""
        if self._writes_since_send >= self._write_steps:
            self._send()
        if self._shards_with_unsent_rows:
            shards = self._shards_holding(self._as_env_ids(env_ids))
            if self._shards_with_unsent_rows.intersection(shards):
                self._send_all_rows_of(shards, deadline)

    def _synchronize(self) -> None:
        """Sends what has gathered, and waits for a fresh reply from every shard that is up."""
        self._send()
        self._shards.read_replies(max_pending=MAX_PENDING_CALLS - 1)
        for shard in self._shards.up:
            shard.ping()
        self._shards.read_replies(max_pending=0)

    def _wait_for_all_shards(self) -> None:
        deadline = time.monotonic() + LONG_WAIT_SECONDS
        self._synchronize()
        while True:
            missing = self.missing_shards
            if not missing:
                return
            self._wait(deadline, _still_missing_message(self._shards.all[missing[0]]))

    def _save_shards(self, checkpoints: Checkpoints) -> list[int]:
        """Has the shards write their next files, and returns the numbers of those that did."""
        saved = self._shards.save(checkpoints)
        unsaved = [shard.index for shard in self._shards.all if shard.index not in saved]
        if unsaved and not self._skips_missing_shards:
            raise WorkerError(
                f"shards {unsaved} failed during the save, so the last checkpoint stays: "
                "call save() again"
            )
        if unsaved:
            _logger.warning("saving without shards %s, which keep their last checkpoint", unsaved)
        return saved

    def _shards_holding(self, env_ids: Array) -> list[ShardConnection]:
        return [shard for shard in self._shards.all if shard.holds(env_ids).any()]

    def _wait(self, deadline: float, timeout_message: str) -> None:
        """Releases the lock for a moment, or raises `WaitTimeoutError` if `deadline` has passed."""
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            raise WaitTimeoutError(timeout_message)
        self._lock.wait(min(seconds_left, POLL_SECONDS))
        self._require_open()

    def _require_open(self) -> None:
        if self._is_closed:
            raise StateError("the ShardedReplay is closed")


def _as_shardable_selector(selector: object) -> Uniform | Prioritized:
    if not isinstance(selector, Uniform | Prioritized):
        raise UnsupportedError(
            f"{selector!r} cannot be sharded: a shard is chosen by one mass, so its share of a "
            "batch would be wrong for a mixture. Use Uniform or Prioritized"
        )
    return selector


def _require_shardable_transforms(transforms: Sequence[Transform]) -> None:
    for transform in transforms:
        if isinstance(transform, Normalize) and transform.statistics is None:
            raise UnsupportedError(
                "Normalize cannot be sharded: each shard would scale differently. "
                "Give it fixed statistics="
            )
    cluster.require_nothing_shared("a transform", transforms)


def _concatenate(updates: list[PriorityUpdates]) -> PriorityUpdates | None:
    if not updates:
        return None
    return PriorityUpdates(
        env_ids=np.concatenate([each.env_ids for each in updates]),
        positions=np.concatenate([each.positions for each in updates]),
        priorities=np.concatenate([each.priorities for each in updates]),
    )


def _updates_in(shard: ShardConnection, updates: PriorityUpdates | None) -> PriorityUpdates | None:
    """Returns the updates for the shard's envs, or None if there are none."""
    if updates is None:
        return None
    is_in_shard = shard.holds(updates.env_ids)
    return updates.where(is_in_shard) if is_in_shard.any() else None


def _env_ids_in(shard: ShardConnection, env_ids: Array | None) -> Array | None:
    """Returns the `env_ids` that belong to the shard, or None if none do."""
    if env_ids is None:
        return None
    is_in_shard = shard.holds(env_ids)
    return env_ids[is_in_shard] if is_in_shard.any() else None


def _still_missing_message(shard: ShardConnection) -> str:
    return (
        f"{shard} still does not answer. Try again, or pass skip_missing_shards=True to drop its "
        "steps and to save without it"
    )


def _refuse_endless_wait(deadline: float, cause: str, remedy: str) -> None:
    """Raises if a wait has no deadline, and the user has no other thread that could end it.

    Only another thread of this process can end a wait for the limiter. `cause` and `remedy` go
    into the message, and say why the call waits and what another thread would have to do.
    """
    if deadline < math.inf:
        return
    for thread in threading.enumerate():
        belongs_to_library = cluster.is_rays_thread(thread) or isinstance(thread, TMonitor)
        if thread is not threading.current_thread() and not belongs_to_library:
            return
    raise BlockingError(
        f"{cause}, and there is no other thread to {remedy}: pass a timeout, or ask can_sample() "
        "first. With RemoteActors, use their get_batch"
    )
