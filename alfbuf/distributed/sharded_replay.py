"""ShardedReplay: one buffer in the memory of many machines."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from tqdm import TMonitor

from alfbuf.buffers.ring_buffer import PathLike
from alfbuf.distributed import cluster
from alfbuf.distributed.attributes import AttributeWatcher
from alfbuf.distributed.checkpoints import MANIFEST, Checkpoints, Manifest
from alfbuf.distributed.links import BACKLOG, LONG_SECONDS, Link, Links, divide, logger
from alfbuf.distributed.outbox import Outbox
from alfbuf.distributed.pace import Pace
from alfbuf.distributed.rounds import Rounds
from alfbuf.distributed.shard import Ask
from alfbuf.engine.byte_fields import present
from alfbuf.envs.seeds import derive_seed, given_or_drawn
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
from alfbuf.feeding.waiting import deadline_of
from alfbuf.formats.description import reading
from alfbuf.nest.structure import Nest
from alfbuf.replay import Episodes, Prioritized, SamplesPerInsert, Transform, Uniform
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.layouts import Env
from alfbuf.replay.replay_buffer import ReplayBuffer
from alfbuf.replay.transforms.normalize import Normalize
from alfbuf.replay.writes import PRIORITY
from alfbuf.store import inputs
from alfbuf.store.inputs import as_count
from alfbuf.store.selection import as_fields, select
from alfbuf.store.tensors import as_tensor
from alfbuf.system.memory import Array

POLL_SECONDS = 0.02


class Intake(NamedTuple):
    """The parts of a `ShardedReplay` that `RemoteActors` need, to write to its shards directly.

    Attributes:
        lock: guards `links`, `pace` and `outbox`.
        buffer_arguments: for each shard's `ReplayBuffer`, without the number of envs.
    """

    lock: threading.Condition
    links: Links
    pace: Pace
    outbox: Outbox
    buffer_arguments: dict[str, Any]
    write_steps: int
    require_open: Callable[[], None]


class ShardedReplay:
    """A `ReplayBuffer` whose envs are divided among Ray actors, which are spread over the nodes.

    Call ``ray.init`` first. The object belongs to this process, and is thread-safe. When a shard
    does not answer, a warning is logged, batches come from the others, and writes to its envs
    wait for it. If it has died, it is started again from its last checkpoint.

    Args:
        num_shards: each holds a run of envs.
        selector: `Uniform` or `Prioritized`.
        checkpoint_dir: the folder for `save`, which every node must see at this path. If it holds
            a checkpoint, the shards start from that. It is this object's alone until `close`.
        write_steps: the calls of `add_batch` that are sent together.
        prefetch: the batches that are drawn together, while those before them are used. So a batch
            can be ``2 * prefetch`` batches old. With 0 it sees every earlier write and update.
        patience: the seconds to wait for a shard before going on without it.
        skip_missing_shards: if true, nothing waits for a shard that does not answer: its envs'
            steps are dropped, and `save` keeps its last file.

    The other arguments are `ReplayBuffer`'s.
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
        # This checks the parts, before any process is started.
        parts: Any = {"episodes": episodes, "selector": selector, "transforms": transforms}
        model = ReplayBuffer(data_spec, 1, 1, **parts, limiter=limiter, seed=seed)
        if not isinstance(model.selector, Uniform | Prioritized):
            raise UnsupportedError(
                f"{selector!r} cannot be sharded: a shard is chosen by one mass, so its share of a "
                "batch would be wrong for a mixture. Use Uniform or Prioritized"
            )
        if any(isinstance(it, Normalize) and it.statistics is None for it in model.transforms):
            raise UnsupportedError(
                "Normalize cannot be sharded: each shard would scale differently. "
                "Give it fixed statistics="
            )
        cluster.require_nothing_shared("a transform", transforms)
        self.data_spec = model.data_spec
        self.output_spec = model.output_spec
        self.episodes = model.episodes
        self.selector = model.selector
        self.transforms = model.transforms
        self._attributes = AttributeWatcher(self.transforms)
        self._skips_missing = skip_missing_shards
        self.num_environments = envs = as_count("num_environments", num_environments)
        self.max_length = inputs.as_length("max_length", max_length)
        num_shards = as_count("num_shards", num_shards, maximum=envs)
        self._write_steps = as_count("write_steps", write_steps)
        prefetch = as_count("prefetch", prefetch, 0)
        patience = inputs.as_number("patience", patience, 0.001)
        seed = given_or_drawn(seed)

        self._arguments = {name: getattr(self, name) for name in (*parts, "max_length")}
        room = max_bytes if max_bytes is None else as_count("max_bytes", max_bytes, envs) // envs
        self._arguments |= {"data_spec": self.data_spec, "max_bytes": room}
        self._outbox = Outbox(self._arguments, range(envs), self._write_steps)
        self._pipeline = model.internals.pipeline
        self._settings = model.internals.settings
        self._updates: list[tuple[Array, Array, Array]] = []
        self._unsent: set[Link] = set()  # the missing shards whose rows wait in the outbox
        self._writes = 0
        self._is_closed = False
        self._lock = threading.Condition()
        seeds = [derive_seed(seed, 1 + shard) for shard in range(num_shards)]
        shares = divide(range(envs), num_shards)

        self._checkpoints: Checkpoints | None = None
        saved = Manifest(envs, [])
        with contextlib.ExitStack() as on_failure:
            if checkpoint_dir is not None:
                self._checkpoints = Checkpoints(Path(checkpoint_dir), envs, num_shards)
                on_failure.callback(self._checkpoints.close)
                saved = self._checkpoints.manifest
                if saved.settings:
                    with reading(Path(checkpoint_dir, MANIFEST)):
                        self._settings.restore(saved.settings)
                if isinstance(self.selector, Prioritized):
                    with reading(Path(checkpoint_dir, MANIFEST)):
                        largest = np.array([saved.largest_priority])
                        self._outbox.largest_priority = self.selector.check_priorities(largest)
            self._links = Links(self._arguments, shares, seeds, self._checkpoints, patience)
            on_failure.pop_all()
        self._pace = Pace(limiter, saved.added, saved.drawn)
        rng = np.random.default_rng([seed, saved.added, *saved.saves])
        self._rounds = Rounds(self._links, prefetch, rng)
        if self._checkpoints:
            self._checkpoints.remove_leftovers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The rows in the shards that answer."""
        with self._lock:
            self._sync()
            return sum(link.size for link in self._links.up)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a ShardedReplay stays in its process, which keeps the limiter's counts and restarts "
            "the shards. Write from elsewhere with RemoteActors, and keep it with save()"
        )

    @property
    def missing_shards(self) -> list[int]:
        """The shards that batches are now drawn without."""
        with self._lock:
            self._links.settle()
            return [link.index for link in self._links.all if not link.is_up]

    @property
    def intake(self) -> Intake:
        """For `RemoteActors`."""
        return Intake(
            lock=self._lock,
            links=self._links,
            pace=self._pace,
            outbox=self._outbox,
            buffer_arguments=self._arguments,
            write_steps=self._write_steps,
            require_open=self._require_open,
        )

    def add_batch(
        self,
        batch: Nest,
        env_ids: Any = None,
        *,
        final_observation: Any = None,
        priorities: Any = None,
        timeout: float | None = None,
    ) -> None:
        """As in `ReplayBuffer`. The write is checked and copied now, and sent later.

        `timeout` bounds the wait for the limiter, and for a missing shard of these envs.
        """
        deadline = deadline_of(timeout)
        with self._lock:
            self._require_open()
            self._make_room(env_ids, deadline)
            while self._pace.limiter and not self._pace.admits_write(len(self._ids(env_ids))):
                _refuse_endless_wait(deadline, "the limiter holds the write back", "draw a batch")
                self._wait(deadline, f"the limiter held the write back for {timeout} s")
                self._make_room(env_ids, deadline)
            self._writes += 1
            before = self._outbox.added if self._pace.limiter else 0
            self._outbox.buffer.add_batch(
                batch, env_ids, final_observation=final_observation, priorities=priorities
            )
            if self._pace.limiter:
                self._pace.added += self._outbox.added - before
                self._lock.notify_all()

    def end_episodes(self, env_ids: Any = None) -> None:
        """As in `ReplayBuffer`."""
        with self._lock:
            ids = self._ids(env_ids)
            self._send_fully(self._links_of(ids))
            self._send(ended=ids)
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
        """As in `ReplayBuffer`, with probabilities and weights over all the shards that answer.

        `timeout` bounds the wait for data and the limiter, and `patience` that for a reply.
        With None, it also waits for missing shards if the others have no anchor.
        """
        ask = self._ask(batch_size, batch_length, boundary, burn_in, groups, fields)
        deadline = deadline_of(timeout)
        with self._lock:
            self._require_open()
            while (drawn := self._try_batch(ask)) is None:
                if timeout is None and not (self._pace.limiter or self.missing_shards):
                    raise NotEnoughDataError(f"no valid anchor among {len(self)} stored rows")
                if not self.missing_shards:
                    _refuse_endless_wait(deadline, "the batch needs more rows", "add them")
                self._wait(deadline, f"no batch in {timeout} s: too little data, or the limiter")
        return self._pipeline.finish(drawn[0]), drawn[1]

    def can_sample(
        self,
        batch_size: int = 1,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
    ) -> bool:
        """As in `ReplayBuffer`. It asks every shard, so it is too slow for each step of a loop."""
        try:
            ask = self._ask(batch_size, batch_length, boundary, burn_in, None)
        except NotEnoughDataError:  # a window that is longer than the ring
            return False
        with self._lock:
            is_due = self._pace.would_admit_draw(ask.size)
            return is_due and bool(self._rounds.masses(ask, self._send).any())

    def update_priority(self, env_ids: Any, positions: Any, priorities: Any) -> None:
        """As in `ReplayBuffer`, and sent later. It skips rows drawn before their shard died."""
        ids, places = inputs.as_row_indices(
            inputs.as_env_ids(env_ids, self.num_environments), positions
        )
        values = inputs.as_values("priorities", priorities, PRIORITY, ids.shape, None)
        largest = self.selector.check_priorities(values)
        with self._lock:
            self._require_open()
            if (places >= self._links.ends[ids]).any():
                self._sync()
            if (wrong := (places < 0) | (places >= self._links.ends[ids])).any():
                raise OutOfRangeError(
                    f"position {places[wrong][0]} of env {ids[wrong][0]} has never been stored"
                )
            if len(self._updates) >= self._write_steps:
                self._send()
            self._outbox.largest_priority = largest
            self._updates.append((ids.flatten(), places.flatten(), values.flatten()))

    def flush(self) -> None:
        """Returns when the shards have every write and update. The next batch sees them all."""
        with self._lock:
            self._rounds.forget()
            self._send_fully(self._links.all)
            self._sync()

    def save(self) -> None:
        """Has all shards write to `checkpoint_dir` at once, and waits for any that is missing."""
        if (checkpoints := self._checkpoints) is None:
            raise StateError("save() needs ShardedReplay(..., checkpoint_dir=)")
        with self._lock:
            if not self._skips_missing:
                self._wait_for_all_shards()
            self._send()
            pace = self._pace
            largest = self._outbox.largest_priority
            try:
                shards = self._save_shards(checkpoints)
                settings = self._settings.stored()
                checkpoints.commit(shards, pace.added, pace.drawn, largest, settings)
            except AlfbufError:  # not after Ctrl-C, when the shards are still writing
                checkpoints.remove_leftovers()
                raise
            checkpoints.remove_leftovers()

    def close(self) -> None:
        """Ends the shards, without saving. Calls that are waiting raise."""
        with self._lock:
            self._is_closed = True
            self._links.close()
            if self._checkpoints:
                self._checkpoints.close()
            self._lock.notify_all()

    def _ask(
        self, size: Any, length: Any, boundary: Any, burn_in: Any, groups: Any, fields: Any = None
    ) -> Ask:
        if groups is not None:
            raise UnsupportedError(
                "groups cannot be sharded: a member whose shard is missing would have no batch. "
                "Give each member a ShardedReplay of its own"
            )
        sizes = self.num_environments, self.max_length
        window = self._pipeline.plan(*sizes, length, boundary, burn_in, None, fields).window
        length = None if length is None else window.length
        # beta is applied here, so annealing it need not drop what was drawn ahead.
        settings = [
            {name: getattr(part, name) for name in part.ADJUSTABLE if name != "beta"}
            for part in (self.selector, *self.transforms)
        ]
        size = as_count("batch_size", size)
        attributes = self._attributes.changed()
        return Ask(size, length, boundary, window.burn_in, settings, as_fields(fields), attributes)

    def _try_batch(self, ask: Ask) -> tuple[Nest, BatchInfo] | None:
        if not self._pace.admits_draw(ask.size):
            return None
        columns = self._rounds.batch(ask, self._send)
        self._lock.notify_all()
        if columns is None:
            self._pace.note_starving()
            return None
        self._pace.note_draw(ask.size)
        chances, env_ids, positions, mask, is_first, is_last, *leaves = columns
        weights = (chances.min() / chances) ** self.selector.correction
        info = BatchInfo(
            env_ids=torch.from_numpy(env_ids),
            positions=torch.from_numpy(positions),
            probabilities=torch.from_numpy(chances.astype(np.float32)),
            importance_weights=torch.from_numpy(weights.astype(np.float32)),
            mask=torch.from_numpy(mask),
            is_first=torch.from_numpy(is_first),
            is_last=torch.from_numpy(is_last),
        )
        chosen = select(self._pipeline.output, ask.fields)
        tensors = map(as_tensor, leaves, (spec.dtype for spec in chosen.specs))
        return chosen.pack(map(present, chosen.specs, tensors)), info

    def _send(
        self, asks: list[Ask] | None = None, ended: Array | None = None
    ) -> dict[int, Future[Any]]:
        """Sends the writes and updates that have gathered.

        The updates of a missing shard are dropped. Its rows stay in the outbox, unless it is to be
        skipped.
        """
        self._require_open()
        self._links.settle(BACKLOG - 1)
        updates = [np.concatenate(column) for column in zip(*self._updates, strict=True)]
        calls = {}
        for link in self._links.all:
            if not (link.is_up or self._skips_missing):
                if self._outbox.has_rows(link.envs):
                    self._unsent.add(link)
                continue
            self._unsent.discard(link)
            chunk = self._outbox.take(link.envs)
            own = _within(link.envs, [] if ended is None else [ended])
            own_ended = own[0] if own else None
            own_updates = _within(link.envs, updates)
            ask = asks[link.index] if asks else None
            if link.is_up and (chunk or own or own_updates or ask):
                calls[link.index] = link.call("exchange", chunk, own_ended, own_updates, ask)
        self._writes, self._updates = 0, []
        return calls

    def _send_fully(self, links: list[Link], deadline: float = math.inf) -> None:
        """As `_send`, but it waits for those of `links` that are missing and have rows to get."""
        deadline = min(deadline, time.monotonic() + LONG_SECONDS)
        self._send()
        while late := [link for link in links if link in self._unsent]:
            self._wait(deadline, _still_missing(late[0]))
            self._send()

    def _make_room(self, env_ids: Any, deadline: float) -> None:
        """The outbox holds only `write_steps` writes of an env, so the earlier ones must leave."""
        if self._writes >= self._write_steps:
            self._send()
        if self._unsent:
            links = self._links_of(self._ids(env_ids))
            if self._unsent.intersection(links):
                self._send_fully(links, deadline)

    def _wait_for_all_shards(self) -> None:
        deadline = time.monotonic() + LONG_SECONDS
        self._sync()
        while missing := self.missing_shards:
            self._wait(deadline, _still_missing(self._links.all[missing[0]]))

    def _save_shards(self, checkpoints: Checkpoints) -> list[int]:
        """Returns the shards that have written their next file."""
        done = self._links.save(checkpoints)
        if left := [link.index for link in self._links.all if link.index not in done]:
            if not self._skips_missing:
                raise WorkerError(
                    f"shards {left} failed during the save, so the last checkpoint stays: "
                    "call save() again"
                )
            logger.warning("saving without shards %s, which keep their last checkpoint", left)
        return done

    def _links_of(self, env_ids: Array) -> list[Link]:
        return [link for link in self._links.all if _within(link.envs, [env_ids])]

    def _sync(self) -> None:
        self._send()
        self._links.settle(BACKLOG - 1)
        for link in self._links.up:
            link.call("exchange")
        self._links.settle(0)

    def _ids(self, env_ids: Any) -> Array:
        return inputs.as_distinct_env_ids(env_ids, self.num_environments)

    def _wait(self, deadline: float, message: str) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise WaitTimeoutError(message)
        self._lock.wait(min(left, POLL_SECONDS))
        self._require_open()

    def _require_open(self) -> None:
        if self._is_closed:
            raise StateError("the ShardedReplay is closed")


def _still_missing(link: Link) -> str:
    return (
        f"{link} still does not answer. Try again, or pass skip_missing_shards=True to drop its "
        "steps and to save without it"
    )


def _refuse_endless_wait(deadline: float, cause: str, remedy: str) -> None:
    """Only another thread of this process can end a wait for the limiter."""
    if deadline < math.inf:
        return
    for thread in threading.enumerate():
        is_a_librarys = cluster.is_rays_thread(thread) or isinstance(thread, TMonitor)
        if thread is not threading.current_thread() and not is_a_librarys:
            return
    raise BlockingError(
        f"{cause}, and there is no other thread to {remedy}: pass a timeout, or ask can_sample() "
        "first. With RemoteActors, use their get_batch"
    )


def _within(envs: range, columns: list[Array]) -> list[Array] | None:
    """`columns` cut down to the entries of `envs`, or None. The first column holds env ids."""
    if not columns or not (own := (columns[0] >= envs.start) & (columns[0] < envs.stop)).any():
        return None
    return [column[own] for column in columns]
