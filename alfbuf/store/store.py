"""A schema's arrays over real memory, with their lock."""

import contextlib
import functools
import os
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.errors import OutOfRangeError, StateError, UnsupportedError
from alfbuf.specs import TensorSpec
from alfbuf.store import budget, tensors
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.device_link import DeviceLink
from alfbuf.store.index import (
    CLOSED,
    DROPPED,
    ENDING,
    EPISODE,
    NEXT,
    OLDEST,
    OPENED_AT,
    PHASE,
    RESTART,
    EpisodeIndex,
)
from alfbuf.store.inputs import as_env_ids
from alfbuf.store.live import HAS_DROPS, IS_INHERITED, LOADS, TICKETS_WITHHELD, Live, live_bytes
from alfbuf.store.schema import (
    CHECKSUMS_KEY,
    CURSORS_KEY,
    JOURNAL_KEYS,
    STATE,
    UNTOUCHED_KEY,
    Entry,
    Kind,
    Place,
    Schema,
    integers,
)
from alfbuf.system import choice, lock, ranks
from alfbuf.system.memory import Array, SharedMemory, private_memory, require_memory

# The words of the array "generator": a checksum of the rows, which is set only in a state_dict; the
# rank that the key belongs to; a count of calls; and the key.
ROWS_CHECKSUM, RANK, CALLS, KEY = 0, 1, 2, slice(4, 6)

# Why a copy's generator moves away from that of its original, so that no two reasons give one key.
FORKED_COPY, SENT_COPY, OTHER_RANK, LOADER_WORKER = range(4)

LONGEST_COPY = 0.5  # seconds; a writer that takes longer is stuck, and is not waited for
_WITHHELD_TICKETS = 64  # so that busy writers leave a gap. It is a count, so a death does no harm.


class Home(NamedTuple):
    """The memory of a shared store.

    Attributes:
        block: holds `Schema.block_entries`, at `places`.
        live: holds what `Live` needs, from `live_offset` on. It may be `block` again.
    """

    block: SharedMemory
    places: dict[str, Place]
    live: SharedMemory
    live_offset: int


class Store:
    """One ring of rows for each env. A row lies at ``[env, position % max_length]``.

    Without a `home` it takes private memory. If its memory is new, call `initialize` next. Hold
    `lock` round any use of the arrays. If the data are tensors, the device engine keeps the index
    beside them, and the arrays are a copy that taking the lock brings up to date.

    Attributes:
        arrays: every array on the host, by its key; bfloat16 is carried as int16.
        state: the cursors, the generator and the parts' arrays, by name.
        on_host: whether the data are arrays, and not tensors.
        columns: for each leaf, ``[envs, max_length, *shape]``.
        flat_columns: if those are tensors, each as ``[envs * max_length + SPARE_ROWS, *shape]``.
        link: if they are tensors, the way to the index beside them.
        cursor_lock: `lock`, for a holder who needs only the cursors, the generator and the data.
        row_bytes: of all the leaves of one row, as they are read.
        oldest: for each env, the first position that is stored.
        next: for each env, the position that its next row gets.
        bytes: the column of bytes, if any field has no fixed size.
        checksums: uint64 ``[envs, max_length]`` in a folder, else None.
        untouched: one int64: whether this is a folder that got no row since its last flush.
    """

    def __init__(self, schema: Schema, device: torch.device, home: Home | None = None) -> None:
        self.schema, self.device, self.home = schema, device, home
        self.record, self.envs, self.max_length = schema.record, schema.envs, schema.max_length
        asks_for_torch = choice.KERNELS == "plain" and not (home or schema.byte_leaves)
        self.on_host = tensors.is_host(device) and not asks_for_torch
        if schema.byte_leaves and not self.on_host:
            raise UnsupportedError(
                f"field {self.record.paths[schema.byte_leaves[0]]!r} has no fixed size, so it is "
                f"stored in host memory, not on {device}. Pass output_device= to get batches there"
            )
        entries = schema.block_entries(self.on_host, bool(home and CHECKSUMS_KEY in home.places))
        if home:
            block, places = home.block.array, home.places
            live = home.live.array[home.live_offset :]
        else:
            places, size = schema.lay_out(entries)
            require_memory(size + live_bytes(schema))
            block = private_memory(size + live_bytes(schema))
            live = block[size:]
        self.arrays = {key: schema.view(block, entries[key], places[key]) for key in entries}
        self.state = {
            k.removeprefix(STATE): v for k, v in self.arrays.items() if k.startswith(STATE)
        }
        self._on_device = {key: self._allocate(key) for key in schema.entries if key not in entries}
        self.flat_columns = [tensors.as_signed(column) for column in self._on_device.values()]
        self.columns: list[Any] = [
            self.arrays[key] if self.on_host else tensors.as_signed(self.alias(key))
            for key in schema.data_keys
        ]
        self.row_bytes = sum(spec.numel * spec.dtype.itemsize for spec in self.record.specs)
        sizes = map(schema.nbytes, (schema.entries | entries).values())
        self.nbytes = sum(sizes) + live_bytes(schema)
        self.cursors, self.checksums = self.arrays[CURSORS_KEY], self.arrays.get(CHECKSUMS_KEY)
        self.untouched = np.zeros((), np.int64)
        if home and UNTOUCHED_KEY in home.places:
            self.untouched = schema.view(block, Entry(integers()), home.places[UNTOUCHED_KEY])
        self.oldest, self.next = self.cursors[OLDEST], self.cursors[NEXT]
        self.bytes = ByteRing(schema, self.arrays) if schema.byte_leaves else None
        self.live = Live(schema, live)
        self._journal = [self.arrays[key] for key in JOURNAL_KEYS]
        repair = functools.partial(_repair, self.live.lock_memory, self.cursors, *self._journal)
        memory = self.live.lock_memory
        self.link = None if self.on_host else DeviceLink(memory, repair, device)
        self.lock = self.link.whole_lock if self.link else lock.make_lock(memory, repair)
        self.cursor_lock = self.link.cursor_lock if self.link else self.lock

    @classmethod
    def new(
        cls,
        schema: Schema,
        device: torch.device,
        shared: bool,
        seed: int = 0,
        *,
        is_copy: bool = False,
    ) -> "Store":
        """An empty store. A copy may never get more rows, so no room is held for those."""
        home = None
        takes_host_memory = tensors.is_host(device)
        if takes_host_memory and not is_copy:
            budget.require_room(schema)
        if shared:
            require_host(device)
            places, size = schema.lay_out(schema.block_entries())
            block = SharedMemory(size + live_bytes(schema))
            home = Home(block, places, block, size)
        store = cls(schema, device, home)
        store.initialize(seed)
        if takes_host_memory and not (shared or is_copy):
            budget.hold_room(schema, store.cursors)
        return store

    @property
    def identity(self) -> int:
        """The same in every process that shares this store."""
        return self.live.lock_memory[lock.SEAL_AT :][:8].view(np.int64).item()

    @property
    def index(self) -> EpisodeIndex:
        assert self.schema.endings
        tags, starts = self.state["episode_tags"], self.state["episode_starts"]
        return EpisodeIndex(self.cursors, tags, starts, self.schema.endings.final_rows)

    def initial_rows(self) -> dict[str, Array]:
        """What a write puts in the rings that a selector keeps for itself, by their names."""
        rows = {}
        for name, array in self.state.items():
            entry = self.schema.entries[STATE + name]
            if entry.kind is Kind.BY_POSITION and name not in ("episode_tags", "priorities"):
                rows[name] = np.full(entry.spec.shape, entry.initial, array.dtype)
        return rows

    def initialize(self, seed: int) -> None:
        for key, entry in self.schema.entries.items():
            if entry.initial and not entry.is_ring:
                self.arrays[key][...] = entry.initial
        self.seed(seed)
        self.initialize_live()
        self.lock.set_unsettled(False)
        if not self.home and self.device.type == "cpu":  # A forked child cannot use a GPU.
            _private.add(self)

    def initialize_live(self) -> None:
        """For the only user. The new lock's first holder finishes a commit that was cut off."""
        self.live.initialize()
        (self.link or self.lock).reset()
        self.lock.set_unsettled(True)

    def seed(self, seed: int | list[int]) -> None:
        """Under the lock, unless nobody else has the store yet."""
        words = self.state["generator"].view(np.uint64)
        words[:] = 0
        words[KEY] = _key_of(seed)
        self.follow_rank()

    def change_seed(self, seed: int) -> None:
        """As `seed`, but the count of calls goes on. So the seed that it has changes nothing.

        It needs no lock: a draw that sees half of the new key is as random as any.
        """
        words = self.state["generator"].view(np.uint64)
        key = _key_of(seed)
        if (rank := int(words[RANK])) != 0:
            key = _key_of([*key.tolist(), 0, OTHER_RANK, rank])
        words[KEY] = key

    def reseed(self, reason: int, number: int) -> None:
        """Moves a copy's generator away from that of its original, and of other such copies."""
        words = self.state["generator"].view(np.uint64)
        with self.cursor_lock if self.link and self.link.engine else contextlib.nullcontext():
            words[KEY] = _key_of([*words[KEY].tolist(), int(words[CALLS]), reason, number])
            words[CALLS] = 0
            self.publish()

    def follow_rank(self) -> None:
        """Gives this rank draws of its own, unless the generator is this rank's already."""
        rank = ranks.rank_in_job()
        words = self.state["generator"].view(np.uint64)
        if rank is not None and rank != words[RANK]:
            self.reseed(OTHER_RANK, rank)
            words[RANK] = rank

    def retire(self) -> None:
        """Under the lock, once the rows have moved: makes every later use of the lock raise."""
        self.live.lock_memory[lock.SEAL_AT] ^= 1
        budget.release_room(self.cursors)

    def still(self) -> lock.WhenReady:
        """The lock, at a moment when no rows are missing because a write is half done."""

        def is_whole() -> bool:
            if is_overwriting := self.live.is_overwriting(self.max_length):
                self.live.signals[TICKETS_WITHHELD] = _WITHHELD_TICKETS
            return not is_overwriting

        return lock.WhenReady(self.lock, is_whole, LONGEST_COPY)

    def sizes(self, env_ids: Any = slice(None)) -> Array:
        return self.next[env_ids] - self.oldest[env_ids]  # type: ignore[no-any-return]

    def touch(self) -> None:
        """Under the lock, before a write: a folder notes on the disk that rows may be overwritten.

        Until then, recovery knows that a broken row is damaged, and no trace of a power cut.
        """
        if self.untouched and self.home:
            self.untouched[...] = False
            self.home.block.sync()

    def commit(self, words: Array, values: Array) -> None:
        """Sets cursors, by their flat indices. If the caller dies, all are set or none."""
        length, staged_words, staged_values = self._journal
        self.lock.notify()
        staged_words[: words.size], staged_values[: words.size] = words.ravel(), values.ravel()
        self.lock.set_unsettled(True)
        length[0] = words.size
        _apply_journal(self.cursors, *self._journal)
        self.lock.set_unsettled(False)
        self.publish()

    def publish(self) -> None:
        """Under the lock, after the host has changed the index: tells the device, if it has one."""
        if self.link:
            self.link.push()

    def set_cursor(self, which: int, ids: Array, values: Any) -> None:
        """Sets one cursor of distinct envs, as one step."""
        self.commit(which * self.envs + ids, np.full(len(ids), values, np.int64))

    def restart_episodes(self, env_ids: Array | None = None) -> None:
        """Makes each env's next row begin a new episode, and changes nothing until it comes."""
        env_ids = np.arange(self.envs, dtype=np.int64) if env_ids is None else env_ids
        if not env_ids.size:
            return
        self.doubt_final_rows(env_ids)
        phases = self.cursors[PHASE, env_ids]
        self.set_cursor(PHASE, env_ids, np.where(phases == CLOSED, CLOSED, phases | RESTART))

    def doubt_final_rows(self, env_ids: Array) -> None:
        """Before the envs' episodes are cut off: notes those whose final row may still come."""
        if self.schema.endings and self.schema.endings.takes_final_rows:
            self.live.writers.doubts[env_ids] |= self.cursors[PHASE, env_ids] & ENDING != 0

    def look_for_drops(self) -> None:
        """After the index was filled by other means than writes."""
        has_drops = self.schema.endings and self.index.starts.max() >= DROPPED
        self.live.signals[HAS_DROPS] = bool(has_drops)

    def drop_episodes(self, env_ids: Array, positions: Array) -> None:
        """Under the lock, for stored rows."""
        self._announce_drops(env_ids)
        numbers = self.index.extent(env_ids, positions).number
        self.index.starts[env_ids, numbers % self.max_length] |= DROPPED
        self.publish()

    def drop_emptied_episodes(self, env_ids: Array, positions: Array) -> None:
        """Under the lock: drops the open episodes of empty envs, so their later rows go too."""
        began = self.cursors[OPENED_AT, env_ids]
        is_open = (self.sizes(env_ids) == 0) & (self.cursors[PHASE, env_ids] != CLOSED)
        is_named = is_open & (began <= positions) & (positions < self.next[env_ids])
        if is_named.any():
            self._announce_drops(env_ids[is_named])
            slots = self.cursors[EPISODE, env_ids[is_named]] % self.max_length
            self.index.starts[env_ids[is_named], slots] = began[is_named] | DROPPED
            self.publish()

    def _announce_drops(self, env_ids: Array) -> None:
        """Every cache and reader is told before a drop's bit is set."""
        self.lock.notify()
        self.live.signals[HAS_DROPS] = True
        self.live.signals[LOADS] += 1
        self.live.note_edits(env_ids)

    def refuse_dropped(self, env_ids: Array, positions: Array) -> None:
        if (is_dropped := self.are_dropped(env_ids, positions)).any():
            env, position = (
                each[is_dropped][0] for each in np.broadcast_arrays(env_ids, positions)
            )
            raise OutOfRangeError(f"position {position} of env {env} is in a dropped episode")

    def are_dropped(self, env_ids: Array, positions: Array) -> Array:
        """Which of some stored rows are in dropped episodes."""
        if not self.live.signals[HAS_DROPS]:
            return np.zeros(np.broadcast_shapes(env_ids.shape, positions.shape), bool)
        with self.lock:  # The caller may hold only `cursor_lock`.
            return self.index.extent(env_ids, positions).is_dropped

    def find_stored(self, env_ids: Array, positions: Array, may_be_gone: bool) -> Array:
        """A mask of the positions that are stored. Raises for others, unless they may be gone."""
        as_env_ids(env_ids, self.envs)
        is_stored: Array = (self.oldest[env_ids] <= positions) & (positions < self.next[env_ids])
        is_wrong = ~is_stored
        if may_be_gone:
            reached = np.maximum(self.next, self.live.horizon)
            is_wrong = (positions < 0) | (positions >= reached[env_ids])
        if is_wrong.any():
            env, position = env_ids[is_wrong][0], positions[is_wrong][0]
            raise OutOfRangeError(
                f"position {position} of env {env} is not stored: that env holds "
                f"positions from {self.oldest[env]} up to, but not including, {self.next[env]}"
            )
        return is_stored

    def alias(self, key: str) -> torch.Tensor:
        """A new tensor over an array's memory, with a storage that is its own."""
        entry = self.schema.entries[key]
        with torch.inference_mode(False):
            if key in self._on_device:
                rows = self._on_device[key][: -tensors.SPARE_ROWS]
                return rows.view(self.schema.shape(entry)).detach()
            if not entry.spec.numel:  # torch.save would find the next array at its address
                return torch.empty(self.schema.shape(entry), dtype=entry.spec.dtype, device="cpu")
            return tensors.as_tensor(self.arrays[key], entry.spec.dtype)

    def registered_tensors(self) -> dict[str, torch.Tensor]:
        """Each leaf's storage, ``[envs, max_length, *shape]``, by its key."""
        if not self.home:
            return {key: self.alias(key) for key in self.schema.data_keys}
        leaves = zip(self.schema.data_keys, self.schema.stored.specs, strict=True)
        with torch.inference_mode(False):
            return {key: _share(self.home.block, self.arrays[key], spec) for key, spec in leaves}

    def _allocate(self, key: str) -> torch.Tensor:
        spec = self.schema.entries[key].spec
        rows = self.envs * self.max_length + tensors.SPARE_ROWS
        return tensors.zeros_on(self.device, (rows, *spec.shape), spec.dtype)


def _key_of(entropy: int | list[int]) -> Array:
    return np.random.SeedSequence(entropy).generate_state(2, np.uint64)


def require_host(device: torch.device) -> None:
    if not tensors.is_host(device):
        raise UnsupportedError(
            f"a buffer that is shared or on disk lives in host memory, not on {device}. Pass "
            "output_device= to get batches there"
        )


def _share(memory: SharedMemory, array: Array, spec: TensorSpec) -> torch.Tensor:
    """A tensor over `array`, which lies in `memory`, that torch knows to be shared."""
    offset = (array.ctypes.data - memory.array.ctypes.data) // array.itemsize if array.size else 0
    strides = [stride // array.itemsize for stride in array.strides]
    empty = torch.empty(0, dtype=spec.dtype, device="cpu")
    return empty.set_(memory.storage, offset, array.shape, strides)


def _apply_journal(cursors: Array, length: Array, words: Array, values: Array) -> None:
    words, values = words[: max(length[0], 0)], values[: max(length[0], 0)]
    in_range = (words >= 0) & (words < cursors.size)
    cursors.reshape(-1)[words[in_range]] = values[in_range]
    length[0] = 0


def _repair(lock_memory: Array, cursors: Array, *journal: Array) -> None:
    _apply_journal(cursors, *journal)
    seal, copy = lock_memory[lock.SEAL_AT :][:16].view(np.int64)
    if seal != copy:
        raise StateError(
            "the buffer was moved or shared while this call or iterator was using it, and the call "
            "changed nothing. Make it again, or call to(), share_memory() and BatchDataset before "
            "other threads start"
        )


_private: weakref.WeakSet[Store] = weakref.WeakSet()
_forks = 0


_held_for_fork: list[lock.Lock] = []


def _prepare_fork() -> None:
    """torch's operations let other threads run, so a write in them would be copied half done."""
    global _forks
    _forks += 1
    for store in [*_private]:
        if store.link and store.link.launch_lock.__enter__(LONGEST_COPY):
            _held_for_fork.append(store.link.launch_lock)


def _go_on_after_fork() -> None:
    for held in [each for each in _held_for_fork if each.held()]:
        _held_for_fork.remove(held)
        held.unlock(None, None, None)


def _detach_from_parent() -> None:
    """A forked child's copy gets a free lock, and draws that are not its siblings'."""
    _held_for_fork.clear()
    for store in _private:
        if store.link:  # A fork leaves torch's threads behind, and it would wait for them for ever.
            torch.set_num_threads(1)
        seals = store.live.lock_memory[lock.SEAL_AT :].copy()
        store.initialize_live()
        store.live.lock_memory[lock.SEAL_AT :] = seals  # a retired store stays retired
        store.reseed(FORKED_COPY, _forks)
        store.live.signals[IS_INHERITED] = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_go_on_after_fork, after_in_child=_detach_from_parent
    )
