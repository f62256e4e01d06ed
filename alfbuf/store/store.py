"""A schema's arrays over real memory, with their lock."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from alfbuf.errors import OutOfRangeError, StateError, UnsupportedError
from alfbuf.ipc import Event, RLock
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
from alfbuf.store.layout import Allocation, block_sizes, lay_out
from alfbuf.store.runtime import (
    HAS_DROPS,
    IS_INHERITED,
    LEASES_WITHHELD,
    LOADS,
    QUEUE_CLOSED,
    STOPS,
    RuntimeState,
    runtime_bytes,
)
from alfbuf.store.schema import (
    CAPACITY_KEY,
    CHANGES_KEY,
    CHECKSUMS_KEY,
    CURSORS_KEY,
    IS_CLEAN_KEY,
    JOURNAL_KEYS,
    STATE,
    Entry,
    Kind,
    Schema,
    integers,
)
from alfbuf.system import choice, forks, lock, ranks
from alfbuf.system.memory import Array, Memory, PrivateMemory, SharedMemory, require_memory

# The words of the array "generator": a checksum of the rows, which is set only in a state_dict; the
# rank that the key belongs to; a count of calls; and the key.
ROWS_CHECKSUM = 0
RANK = 1
CALLS = 2
KEY = slice(4, 6)

# The words of the array "capacity": each env's rows and its room for bytes, and whether rows may
# reuse slots.
ROWS, ROOM, MAY_WRAP = range(3)

# Why a copy's generator moves away from that of its original, so that no two reasons give one key.
FORKED_COPY, SENT_COPY, OTHER_RANK, LOADER_WORKER = range(4)

LONGEST_COPY = 0.5  # seconds; a writer that takes longer is stuck, and is not waited for
_WITHHELD_LEASES = 64  # so that busy writers leave a gap. It is a count, so a death does no harm.


class Follower(Protocol):
    """What keeps pointers into a store's rings."""

    def bind_store(self) -> None: ...


class Store:
    """One ring of rows for each env. A row lies at ``[env, position % max_length]``.

    If its memory is new, call `initialize` next. Hold `lock` round any use of the arrays: if the
    rings can grow, taking it renews them, with `schema` and `max_length`. If the data are tensors,
    the device engine keeps the index beside them, and the arrays are a copy that taking the lock
    brings up to date.

    Args:
        on_device: the flat columns that are there already, by their keys.

    Attributes:
        entries: those of `arrays`.
        on_device: the same as `flat_columns`, by their keys and in their own dtypes.
        followers: are told when the rings' sizes have changed.
        arrays: every array on the host, by its key; bfloat16 is carried as int16.
        state: the cursors, the generator and the parts' arrays, by name.
        on_host: whether the data are arrays, and not tensors.
        columns: for each leaf, ``[envs, max_length, *shape]``.
        flat_columns: if those are tensors, each as ``[envs * max_length + SPARE_ROWS, *shape]``.
        link: if they are tensors, the way to the index beside them.
        cursor_lock: `lock`, for a holder who needs only the cursors, the generator and the data.
        stopped: set from `stop` until `revive`.
        closed: set once a queue is closed.
        row_bytes: of all the leaves of one row, as they are read.
        oldest: for each env, the first position that is stored.
        next: for each env, the position that its next row gets.
        bytes: the column of bytes, if any field has no fixed size.
        checksums: uint64 ``[envs, max_length]`` in a folder, else None.
        untouched: one int64: whether this is a folder that got no row since its last flush.
    """

    def __init__(
        self,
        schema: Schema,
        device: torch.device,
        allocation: Allocation,
        on_device: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self.schema = schema
        self.device = device
        self.allocation = allocation
        self.record = schema.record
        self.envs = schema.envs
        self.is_shared = allocation.runtime.is_shared
        self.on_host = schema.data_keys[0] in allocation.places
        self.row_bytes = sum(spec.numel * spec.dtype.itemsize for spec in self.record.specs)
        entries = schema.block_entries(has_checksums=True)
        self.entries = {key: entry for key, entry in entries.items() if key in allocation.places}
        self.on_device = {
            key: on_device[key] if on_device and key in on_device else self._allocate(key)
            for key in schema.data_keys
            if not self.on_host
        }
        self.flat_columns = [tensors.as_signed(column) for column in self.on_device.values()]
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._bound_sizes: tuple[int, int] | None = None
        self.arrays: dict[str, Array] = {}
        self.state: dict[str, Array] = {}
        self.runtime = RuntimeState(schema, allocation.runtime.array[allocation.runtime_offset :])
        self._bind(schema, self.entries)
        self.cursors = self.arrays[CURSORS_KEY]
        self.oldest = self.cursors[OLDEST]
        self.next = self.cursors[NEXT]
        self.capacity = self.arrays.get(CAPACITY_KEY, np.zeros(3, np.int64))
        self.is_clean = np.zeros((), np.int64)
        if IS_CLEAN_KEY in allocation.places:
            self.is_clean = allocation.array(schema, IS_CLEAN_KEY, Entry(integers()))
        if CHANGES_KEY in allocation.places:
            self.runtime.changes = allocation.array(schema, CHANGES_KEY, Entry(integers()))
        self._journal = [self.arrays[key] for key in JOURNAL_KEYS]
        memory = self.runtime.lock_memory
        repair = functools.partial(_repair, memory, self.cursors, *self._journal)
        follow = functools.partial(_follow_growth, weakref.ref(self)) if self.can_grow else None
        self.link = None if self.on_host else DeviceLink(memory, repair, device)
        self.lock = self.link.whole_lock if self.link else RLock.over(memory, repair, follow)
        self.cursor_lock = self.link.cursor_lock if self.link else self.lock
        self.stopped = Event.over(self.cursor_lock, self.runtime.arrays["signals"][STOPS:])
        self.closed = Event.over(self.cursor_lock, self.runtime.arrays["signals"][QUEUE_CLOSED:])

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
        takes_host_memory = tensors.is_host(device)
        require_host(schema, device, shared)
        if takes_host_memory and not is_copy:
            budget.require_room(schema)
        asks_for_torch = choice.KERNELS == "plain" and not (shared or schema.stays_on_host)
        entries = schema.block_entries(has_data=takes_host_memory and not asks_for_torch)
        store = cls(schema, device, new_allocation(schema, entries, shared))
        store.initialize(seed)
        if takes_host_memory and not (shared or is_copy):
            budget.hold_room(schema, store.cursors)
        return store

    @property
    def can_grow(self) -> bool:
        return CAPACITY_KEY in self.entries

    def follow_growth(self) -> None:
        """Under the lock, which calls it: takes up the sizes that anybody has given the rings."""
        sizes = self.capacity[ROWS].item(), self.capacity[ROOM].item()
        if sizes == self._bound_sizes:
            return
        self._bound_sizes = None  # in case Ctrl-C comes part-way
        allocation = self.allocation
        schema = self.schema.sized(*sizes)
        growing = {key: entry for key, entry in self.entries.items() if schema.can_grow(entry)}
        for number, size in block_sizes(schema, growing, allocation.places).items():
            allocation.blocks[number].catch_up(size)
        allocation.runtime.catch_up(allocation.runtime_offset + runtime_bytes(schema))
        self.runtime.bind_caches(schema, allocation.runtime.array[allocation.runtime_offset :])
        self._bind(schema, growing)

    def _bind(self, schema: Schema, entries: Mapping[str, Entry]) -> None:
        """Makes the arrays for these entries, and all that depends on the rings' sizes."""
        self.schema = schema
        self.max_length = schema.max_length
        for key, entry in entries.items():
            self.arrays[key] = self.allocation.array(schema, key, entry)
            if key.startswith(STATE):
                self.state[key.removeprefix(STATE)] = self.arrays[key]
        self.columns: list[Any] = [
            self.arrays[key] if self.on_host else tensors.as_signed(self.alias(key))
            for key in schema.data_keys
        ]
        self.checksums = self.arrays.get(CHECKSUMS_KEY)
        self.bytes = ByteRing(schema, self.arrays) if schema.byte_leaves else None
        self._leaf_tensors: dict[str, torch.Tensor] = {}
        for follower in self.followers:
            follower.bind_store()
        self._bound_sizes = schema.max_length, schema.room

    @property
    def nbytes(self) -> int:
        sizes = map(self.schema.nbytes, (self.schema.entries | self.entries).values())
        return sum(sizes) + runtime_bytes(self.schema)

    @property
    def identity(self) -> int:
        """The same in every process that shares this store."""
        return self.runtime.lock_memory[lock.STORE_ID_AT :][:8].view(np.int64).item()

    @property
    def index(self) -> EpisodeIndex:
        assert self.schema.endings
        tags = self.state["episode_tags"]
        starts = self.state["episode_starts"]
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
        self.capacity[[ROWS, ROOM]] = self.max_length, self.schema.room
        self.seed(seed)
        self.begin_alone()

    def begin_alone(self) -> None:
        """For new live memory, beside arrays that are whole."""
        self.initialize_runtime()
        self.lock.set_mid_change(False)
        if not self.is_shared and self.device.type == "cpu":  # A forked child cannot use a GPU.
            _private.add(self)
            if self.link:
                forks.give_up_lost_threads()

    def initialize_runtime(self) -> None:
        """For the only user. The new lock's first holder finishes a commit that was cut off."""
        self.runtime.initialize()
        self.lock.set_mid_change(True)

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
        self.runtime.lock_memory[lock.STORE_ID_AT] ^= 1
        budget.release_room(self.cursors)

    def lock_when_no_write_is_open(self) -> RLock:
        """The lock, at a moment when no rows are missing because a write is half done."""

        def is_whole() -> bool:
            if is_overwriting := self.runtime.is_overwriting(self.schema):
                self.runtime.signals[LEASES_WITHHELD] = _WITHHELD_LEASES
            return not is_overwriting

        return self.lock.when(is_whole, LONGEST_COPY)

    def copying_out(self) -> contextlib.AbstractContextManager[None]:
        """For a block that copies all rows. A store that reads them in place checks them here."""
        return contextlib.nullcontext()

    def sizes(self, env_ids: Any = slice(None)) -> Array:
        return self.next[env_ids] - self.oldest[env_ids]  # type: ignore[no-any-return]

    def mark_dirty(self) -> None:
        """Under the lock, before a write: a folder notes on the disk that rows may be overwritten.

        Until then, recovery knows that a broken row is damaged, and no trace of a power cut.
        """
        if self.is_clean:
            self.is_clean[...] = False
            self.allocation.block_of(IS_CLEAN_KEY).sync()

    def commit(self, words: Array, values: Array) -> None:
        """Sets cursors, by their flat indices. If the caller dies, all are set or none."""
        length, staged_words, staged_values = self._journal
        self.lock.notify()
        staged_words[: words.size], staged_values[: words.size] = words.ravel(), values.ravel()
        self.lock.set_mid_change(True)
        length[0] = words.size
        _apply_journal(self.cursors, *self._journal)
        self.lock.set_mid_change(False)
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
        self.expect_final_rows(env_ids)
        phases = self.cursors[PHASE, env_ids]
        self.set_cursor(PHASE, env_ids, np.where(phases == CLOSED, CLOSED, phases | RESTART))

    def expect_final_rows(self, env_ids: Array) -> None:
        """Before the envs' episodes are cut off: notes those whose final row may still come."""
        if self.schema.endings and self.schema.endings.takes_final_rows:
            self.runtime.writers.may_get_final_row[env_ids] |= (
                self.cursors[PHASE, env_ids] & ENDING != 0
            )

    def look_for_drops(self) -> None:
        """After the index was filled by other means than writes."""
        has_drops = self.schema.endings and self.index.starts.max() >= DROPPED
        self.runtime.signals[HAS_DROPS] = bool(has_drops)

    def drop_episodes(self, env_ids: Array, positions: Array) -> None:
        """Under the lock, for stored rows."""
        self._announce_drops(env_ids)
        episodes = self.index.extent(env_ids, positions)
        self.runtime.log_drops(env_ids, episodes.begin, episodes.stop)
        self.index.starts[env_ids, episodes.number % self.max_length] |= DROPPED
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
        self.runtime.signals[HAS_DROPS] = True
        if self.link:  # which then sends the whole index to the device
            self.runtime.signals[LOADS] += 1
        self.runtime.note_edits(env_ids)

    def refuse_dropped(self, env_ids: Array, positions: Array) -> None:
        if (is_dropped := self.are_dropped(env_ids, positions)).any():
            env, position = (
                each[is_dropped][0] for each in np.broadcast_arrays(env_ids, positions)
            )
            raise OutOfRangeError(f"position {position} of env {env} is in a dropped episode")

    def are_dropped(self, env_ids: Array, positions: Array) -> Array:
        """Which of some stored rows are in dropped episodes."""
        if not self.runtime.signals[HAS_DROPS]:
            return np.zeros(np.broadcast_shapes(env_ids.shape, positions.shape), bool)
        with self.lock:  # The caller may hold only `cursor_lock`.
            return self.index.extent(env_ids, positions).is_dropped

    def find_stored(self, env_ids: Array, positions: Array, may_be_gone: bool) -> Array:
        """A mask of the positions that are stored. Raises for others, unless they may be gone."""
        as_env_ids(env_ids, self.envs)
        is_stored: Array = (self.oldest[env_ids] <= positions) & (positions < self.next[env_ids])
        is_wrong = ~is_stored
        if may_be_gone:
            reached = np.maximum(self.next, self.runtime.furthest_positions)
            is_wrong = (positions < 0) | (positions >= reached[env_ids])
        if is_wrong.any():
            env = env_ids[is_wrong][0]
            position = positions[is_wrong][0]
            raise OutOfRangeError(
                f"position {position} of env {env} is not stored: that env holds "
                f"positions from {self.oldest[env]} up to, but not including, {self.next[env]}"
            )
        return is_stored

    def alias(self, key: str) -> torch.Tensor:
        """A new tensor over an array's memory, with a storage that is its own."""
        entry = self.schema.entries[key]
        with torch.inference_mode(False):
            if key in self.on_device:
                rows = self.on_device[key][: -tensors.SPARE_ROWS]
                return rows.view(self.schema.shape(entry)).detach()
            if not entry.spec.numel:  # torch.save would find the next array at its address
                return torch.empty(self.schema.shape(entry), dtype=entry.spec.dtype, device="cpu")
            return tensors.as_tensor(self.arrays[key], entry.spec.dtype)

    def registered_tensors(self) -> dict[str, torch.Tensor]:
        """Each leaf's storage, ``[envs, max_length, *shape]``, by its key."""
        with self.lock if self.schema.grows else contextlib.nullcontext():
            self._leaf_tensors = self._leaf_tensors or self._make_leaf_tensors()
            return self._leaf_tensors

    def _make_leaf_tensors(self) -> dict[str, torch.Tensor]:
        if not self.is_shared:
            return {key: self.alias(key) for key in self.schema.data_keys}
        blocks: dict[str, Any] = {
            key: self.allocation.block_of(key) for key in self.schema.data_keys
        }
        storages = {block: block.storage() for block in set(blocks.values())}
        with torch.inference_mode(False):
            return {
                key: _share(
                    storages[block], self.allocation.places[key].offset, self.arrays[key], spec
                )
                for (key, block), spec in zip(blocks.items(), self.schema.stored.specs, strict=True)
            }

    def _allocate(self, key: str) -> torch.Tensor:
        spec = self.schema.entries[key].spec
        rows = self.envs * self.schema.max_length + tensors.SPARE_ROWS
        return tensors.zeros_on(self.device, (rows, *spec.shape), spec.dtype)


def _key_of(entropy: int | list[int]) -> Array:
    return np.random.SeedSequence(entropy).generate_state(2, np.uint64)


def require_host(schema: Schema, device: torch.device, is_shared: bool) -> None:
    """Raises if the device cannot hold such a store."""
    if tensors.is_host(device):
        return
    if is_shared:
        reason = "a buffer that is shared or on disk lives in host memory"
    elif schema.byte_leaves:
        path = schema.record.paths[schema.byte_leaves[0]]
        reason = f"field {path!r} has no fixed size, so it is stored in host memory"
    elif schema.grows:
        reason = "a buffer with no max_length or capacity grows in host memory"
    else:
        return
    raise UnsupportedError(f"{reason}, not on {device}. Pass output_device= to get batches there")


def new_memory(size: int, is_shared: bool, can_grow: bool) -> Memory:
    return SharedMemory(size, can_grow) if is_shared else PrivateMemory(size)


def new_allocation(schema: Schema, entries: Mapping[str, Entry], is_shared: bool) -> Allocation:
    places = lay_out(schema, entries)
    sizes = block_sizes(schema, entries, places)
    require_memory(sum(sizes.values()) + runtime_bytes(schema))
    runtime_offset = 0
    if not schema.grows:  # which saves a mapping
        runtime_offset = sizes[0]
        sizes[0] += runtime_bytes(schema)
    blocks = {number: new_memory(size, is_shared, number > 0) for number, size in sizes.items()}
    runtime = new_memory(runtime_bytes(schema), is_shared, True) if schema.grows else blocks[0]
    return Allocation(blocks, places, runtime, runtime_offset)


def _share(
    storage: torch.UntypedStorage, offset: int, array: Array, spec: TensorSpec
) -> torch.Tensor:
    """A tensor over `array`, which lies at `offset` in a storage that torch knows to be shared."""
    strides = [stride // array.itemsize for stride in array.strides]
    empty = torch.empty(0, dtype=spec.dtype, device="cpu")
    return empty.set_(storage, offset // array.itemsize if array.size else 0, array.shape, strides)


def _follow_growth(store: Callable[[], Store | None], is_outermost: bool) -> None:
    if living := store():
        living.follow_growth()


def _apply_journal(cursors: Array, length: Array, words: Array, values: Array) -> None:
    words = words[: max(length[0], 0)]
    values = values[: max(length[0], 0)]
    in_range = (words >= 0) & (words < cursors.size)
    cursors.reshape(-1)[words[in_range]] = values[in_range]
    length[0] = 0


def _repair(lock_memory: Array, cursors: Array, *journal: Array) -> None:
    _apply_journal(cursors, *journal)
    store_id, copy = lock_memory[lock.STORE_ID_AT :][:16].view(np.int64)
    if store_id != copy:
        raise StateError(
            "the buffer was moved or shared, or got other fields, while this call, iterator or "
            "process was using it, and the call changed nothing. Make it again, or call to(), "
            "share_memory(), add_field() and BatchDataset before other threads and processes start"
        )


_private: weakref.WeakSet[Store] = weakref.WeakSet()
_forks = 0


_held_for_fork: list[RLock] = []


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
        held.__exit__()


def _detach_from_parent() -> None:
    """A forked child's copy gets a free lock, and draws that are not its siblings'."""
    _held_for_fork.clear()
    for store in _private:
        if store.link:
            forks.give_up_lost_threads()
        store_ids = store.runtime.lock_memory[lock.STORE_ID_AT :].copy()
        store.initialize_runtime()
        store.runtime.lock_memory[lock.STORE_ID_AT :] = store_ids  # a retired store stays retired
        store.reseed(FORKED_COPY, _forks)
        store.runtime.signals[IS_INHERITED] = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_go_on_after_fork, after_in_child=_detach_from_parent
    )
