"""`Store`: the arrays of a schema in real memory, and the lock that guards them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from alfbuf.errors import OutOfRangeError, UnsupportedError
from alfbuf.ipc import Event, RLock
from alfbuf.store import budget, drops, forked_copies, generator, journal, tensors
from alfbuf.store.byte_ring import ByteRing
from alfbuf.store.device_link import DeviceLink
from alfbuf.store.index import CLOSED, ENDING, NEXT, OLDEST, PHASE, RESTART, EpisodeIndex
from alfbuf.store.inputs import as_env_ids
from alfbuf.store.layout import Allocation, block_sizes, lay_out
from alfbuf.store.runtime import (
    LEASES_WITHHELD,
    LONGEST_COPY_SECONDS,
    QUEUE_CLOSED,
    STOPS,
    RuntimeState,
    runtime_bytes,
)
from alfbuf.store.schema import (
    CAPACITY_KEY,
    CAPACITY_WORDS,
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
from alfbuf.system import choice
from alfbuf.system.memory import Array, Memory, PrivateMemory, SharedMemory, require_memory

# The indices in `Store.capacity`.
ROWS = 0  # the slots of each env
ROOM = 1  # the bytes that each env has for its byte fields
MAY_WRAP = 2  # whether a growing ring may reuse slots

# How many long copies are refused a lease, so that busy writers leave a moment with no open write.
# It is a count and not a flag, so it runs out by itself if the process that set it dies.
_LEASES_TO_WITHHOLD = 64


class Follower(Protocol):
    """An object, such as an engine, that keeps pointers into a store's rings."""

    def bind_store(self) -> None:
        """Takes new pointers, because the rings have changed their sizes."""


class Store:
    """All the arrays of one buffer. A row lies at ``[env, position % max_length]``.

    `Store.new` makes an empty store. The constructor only attaches to memory, so if that is new,
    call `initialize` next.

    Hold `lock` around any use of the arrays, because taking it also brings them up to date:

    - If the rings can grow, it renews the arrays, `schema` and `max_length`.
    - If the rows are tensors, the device engine keeps the index beside them. The arrays on the host
      are then only a copy, and taking the lock fetches it from the device.

    Args:
        schema: says which arrays there are.
        device: where the rows are.
        allocation: the host memory of the arrays.
        on_device: flat columns to take over, by their keys. The others are allocated.

    Attributes:
        arrays: every array on the host, by its key. bfloat16 is carried as int16.
        entries: the schema's entry for each of `arrays`.
        state: the cursors, the generator and the parts' arrays, by their keys without `STATE`.
        on_host: whether the rows are NumPy arrays, and not tensors.
        columns: for each leaf, its array or tensor ``[envs, max_length, *shape]``.
        flat_columns: for each leaf, its tensor ``[envs * max_length + SPARE_ROWS, *shape]``, viewed
            as a signed dtype if torch needs that. The list is empty if `on_host`.
        on_device: the flat columns by their keys, in their own dtypes.
        bytes: the ring of bytes, or None if every field has a fixed size.
        checksums: uint64 ``[envs, max_length]`` in a folder, and None elsewhere.
        row_bytes: the size of all the leaves of one row, as they are read.
        cursors: int64 ``[CURSORS, envs]``, which index.py describes.
        oldest: for each env, the first position that is stored.
        next: for each env, the position that its next row gets.
        capacity: the present sizes of rings that grow, at the indices `ROWS`, `ROOM`, `MAY_WRAP`.
        is_clean: one int64 that says whether this is a folder that got no row since its last flush.
        runtime: the state that only running processes need.
        followers: the objects to tell when the rings' sizes have changed.
        device_link: the way to the index on the device, or None if `on_host`.
        cursor_lock: the same mutex as `lock`, but it fetches only the cursors and the generator.
        stopped: an event that is set from `stop` until `revive`.
        closed: an event that is set once a queue is closed.
    """

    # These functions take the store as their first argument, so they serve as its methods.
    seed = generator.seed
    change_seed = generator.change_seed
    reseed = generator.reseed
    reseed_for_rank = generator.reseed_for_rank
    drop_episodes = drops.drop_episodes
    drop_emptied_episodes = drops.drop_emptied_episodes
    are_dropped = drops.are_dropped
    refuse_dropped = drops.refuse_dropped
    refresh_has_drops = drops.refresh_has_drops

    # Setting up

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
        self.row_bytes = self.record.row_bytes
        entries = schema.block_entries(has_checksums=True)
        self.entries = {key: entry for key, entry in entries.items() if key in allocation.places}
        self.on_device = {} if self.on_host else self._device_columns(on_device or {})
        self.flat_columns = [tensors.as_signed(column) for column in self.on_device.values()]
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self.runtime = RuntimeState(schema, allocation.runtime_memory)

        self._bound_sizes: tuple[int, int] | None = None  # `max_length` and `room`, in `_bind`
        self.arrays: dict[str, Array] = {}
        self.state: dict[str, Array] = {}
        self._bind(schema, self.entries)
        self.cursors = self.arrays[CURSORS_KEY]
        self.oldest = self.cursors[OLDEST]
        self.next = self.cursors[NEXT]
        self.capacity = self.arrays.get(CAPACITY_KEY, np.zeros(CAPACITY_WORDS, np.int64))
        self.is_clean = np.zeros((), np.int64)
        if IS_CLEAN_KEY in allocation.places:
            self.is_clean = allocation.array(schema, IS_CLEAN_KEY, Entry(integers()))
        if CHANGES_KEY in allocation.places:
            self.runtime.changes = allocation.array(schema, CHANGES_KEY, Entry(integers()))
        self._journal = journal.Journal(*(self.arrays[key] for key in JOURNAL_KEYS))

        # The lock's hooks must not hold the store, or a cycle would keep its memory alive.
        memory = self.runtime.lock_memory
        repair = functools.partial(
            journal.repair, self.runtime.store_ids, self.cursors, self._journal
        )
        self.device_link = None if self.on_host else DeviceLink(memory, repair, device)
        if self.device_link:
            self.lock = self.device_link.whole_lock
            self.cursor_lock = self.device_link.cursor_lock
        else:
            follow = functools.partial(_follow_growth, weakref.ref(self)) if self.can_grow else None
            self.lock = RLock.over(memory, repair, follow)
            self.cursor_lock = self.lock
        signals = self.runtime.arrays["signals"]
        self.stopped = Event.over(self.cursor_lock, signals[STOPS:])
        self.closed = Event.over(self.cursor_lock, signals[QUEUE_CLOSED:])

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
        """Allocates and initializes an empty store.

        Args:
            is_copy: whether it is about to be filled from another store. A copy may never get more
                rows, so the memory that it would need to fill up is neither required nor counted.
        """
        takes_host_memory = tensors.is_host(device)
        require_host(schema, device, shared)
        if takes_host_memory and not is_copy:
            budget.require_room(schema)
        wants_torch_engine = choice.KERNELS == "plain" and not (shared or schema.stays_on_host)
        entries = schema.block_entries(has_data=takes_host_memory and not wants_torch_engine)
        store = cls(schema, device, new_allocation(schema, entries, shared))
        store.initialize(seed)
        if takes_host_memory and not (shared or is_copy):
            budget.hold_room(schema, store.cursors)
        return store

    def initialize(self, seed: int) -> None:
        """Gives new, zeroed memory the values of an empty buffer."""
        for key, entry in self.schema.entries.items():
            if entry.initial and not entry.is_ring:
                self.arrays[key][...] = entry.initial
        self.capacity[ROWS] = self.max_length
        self.capacity[ROOM] = self.schema.room
        self.seed(seed)
        self.activate()

    def activate(self) -> None:
        """Makes the store ready for use, if its runtime state is new and its arrays are valid."""
        self.initialize_runtime()
        self.lock.set_mid_change(False)
        if not self.is_shared and self.device.type == "cpu":  # A forked child cannot use a GPU.
            forked_copies.track(self)

    def initialize_runtime(self) -> None:
        """Makes a new lock and free leases. Nobody else may be using the store.

        The first holder of the new lock finishes any commit that was cut off.
        """
        self.runtime.initialize()
        self.lock.set_mid_change(True)

    def invalidate(self) -> None:
        """Makes every later use of the lock raise, in every process.

        Call it under the lock, once another store has taken over the rows.
        """
        self.runtime.store_ids[0] ^= 1
        budget.release_room(self.cursors)

    def _device_columns(self, existing: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns each leaf's flat column: the one in `existing`, or else a new one of zeros."""
        rows = self.envs * self.schema.max_length + tensors.SPARE_ROWS
        columns = {}
        for key in self.schema.data_keys:
            if key in existing:
                columns[key] = existing[key]
            else:
                spec = self.schema.entries[key].spec
                columns[key] = tensors.zeros_on(self.device, (rows, *spec.shape), spec.dtype)
        return columns

    # Keeping up with rings that grow

    @property
    def can_grow(self) -> bool:
        """Whether the store's rows or its room for bytes can grow."""
        return CAPACITY_KEY in self.entries

    def follow_growth(self) -> None:
        """Maps the rings again, if any process has changed their sizes.

        Taking the lock calls this. Any other caller must hold the lock.
        """
        sizes = self.capacity[ROWS].item(), self.capacity[ROOM].item()
        if sizes == self._bound_sizes:
            return
        self._bound_sizes = None  # If Ctrl-C comes part-way, the next call starts again.
        allocation = self.allocation
        schema = self.schema.sized(*sizes)
        growing = {key: entry for key, entry in self.entries.items() if schema.can_grow(entry)}
        for number, size in block_sizes(schema, growing, allocation.places).items():
            allocation.blocks[number].catch_up(size)
        allocation.runtime.catch_up(allocation.runtime_offset + runtime_bytes(schema))
        self.runtime.bind_caches(schema, allocation.runtime_memory)
        self._bind(schema, growing)

    def _bind(self, schema: Schema, entries: Mapping[str, Entry]) -> None:
        """Makes the arrays of `entries` with the sizes of `schema`, and all that points at them."""
        self.schema = schema
        self.max_length = schema.max_length
        for key, entry in entries.items():
            self.arrays[key] = self.allocation.array(schema, key, entry)
            if key.startswith(STATE):
                self.state[key.removeprefix(STATE)] = self.arrays[key]
        self.columns: list[Any] = [
            self.arrays[key] if self.on_host else tensors.as_signed(self.tensor_view(key))
            for key in schema.data_keys
        ]
        self.checksums = self.arrays.get(CHECKSUMS_KEY)
        self.bytes = ByteRing(schema, self.arrays) if schema.byte_leaves else None
        self._leaf_tensors: dict[str, torch.Tensor] = {}
        for follower in self.followers:
            follower.bind_store()
        self._bound_sizes = schema.max_length, schema.room

    # Reading

    @property
    def nbytes(self) -> int:
        """The size of all the arrays, on the host and on the device, and of the runtime state."""
        entries = self.schema.entries | self.entries
        array_bytes = sum(self.schema.nbytes(entry) for entry in entries.values())
        return array_bytes + runtime_bytes(self.schema)

    @property
    def identity(self) -> int:
        """The store id: a random number that is the same in every process that shares the store."""
        return int(self.runtime.store_ids[0])

    @property
    def index(self) -> EpisodeIndex:
        """The episode index. Only a store whose schema has `endings` has one."""
        assert self.schema.endings
        tags = self.state["episode_tags"]
        starts = self.state["episode_starts"]
        return EpisodeIndex(self.cursors, tags, starts, self.schema.endings.final_rows)

    def sizes(self, env_ids: Array | int | slice = slice(None)) -> Array:
        """Returns how many rows each of these envs stores."""
        sizes: Array = self.next[env_ids] - self.oldest[env_ids]
        return sizes

    def find_stored(self, env_ids: Array, positions: Array, may_be_gone: bool) -> Array:
        """Returns a mask of the rows that are stored. The two arrays must have the same shape.

        Args:
            may_be_gone: whether to accept a position that its env once stored, but no longer does.

        Raises:
            OutOfRangeError: for an env id that does not exist, or a position that is not accepted.
        """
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

    def initial_rows(self) -> dict[str, Array]:
        """Returns the value that each new row gets in each of a selector's own rings, by name."""
        rows = {}
        for name, array in self.state.items():
            entry = self.schema.entries[STATE + name]
            if entry.kind is Kind.BY_POSITION and name not in ("episode_tags", "priorities"):
                rows[name] = np.full(entry.spec.shape, entry.initial, array.dtype)
        return rows

    def lock_when_no_write_is_open(self) -> RLock:
        """Returns the lock, set to be taken at a moment when no rows are missing.

        Rows are missing while a writer that copies outside the lock has evicted them, and has not
        yet committed their replacements. After `LONGEST_COPY_SECONDS`, any moment will do.
        """

        def has_no_open_write() -> bool:
            if self.runtime.is_overwriting(self.schema):
                self.runtime.signals[LEASES_WITHHELD] = _LEASES_TO_WITHHOLD
                return False
            return True

        return self.lock.when(has_no_open_write, LONGEST_COPY_SECONDS)

    def copying_all_rows(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to copy all rows. `ReadOnlyStore` verifies them in it."""
        return contextlib.nullcontext()

    # Changing the cursors. The caller of each of these must hold the lock.

    def commit(self, indices: Array, values: Array) -> None:
        """Sets the cursors at some flat indices. If the caller dies, all are set or none is."""
        journal.commit(self.lock, self.cursors, self._journal, indices, values)
        self.publish()

    def set_cursor(self, which: int, env_ids: Array, values: Array | int) -> None:
        """Commits `values` to one kind of cursor, such as `OLDEST`, of some distinct envs."""
        self.commit(which * self.envs + env_ids, np.full(len(env_ids), values, np.int64))

    def publish(self) -> None:
        """Sends the host's changes to the index to the device, if the store has one."""
        if self.device_link:
            self.device_link.push()

    def restart_episodes(self, env_ids: Array | None = None) -> None:
        """Makes the next row of each env begin a new episode. None stands for all envs.

        An open episode stays open until that row comes.
        """
        if env_ids is None:
            env_ids = np.arange(self.envs, dtype=np.int64)
        if not env_ids.size:
            return
        self.expect_final_rows(env_ids)
        phases = self.cursors[PHASE, env_ids]
        self.set_cursor(PHASE, env_ids, np.where(phases == CLOSED, CLOSED, phases | RESTART))

    def expect_final_rows(self, env_ids: Array) -> None:
        """Notes which of these envs still wait for a final row. Call it before cutting them off.

        The caller may yet add that row, and it must not pass for the first step of a new episode.
        """
        if self.schema.endings and self.schema.endings.takes_final_rows:
            is_ending = (self.cursors[PHASE, env_ids] & ENDING) != 0
            self.runtime.writers.may_get_final_row[env_ids] |= is_ending

    def mark_dirty(self) -> None:
        """Notes on a folder's disk that rows may now be overwritten. Call it before a write.

        While a folder is clean, recovery knows that a broken row is real damage, and not the trace
        of a power cut.
        """
        if self.is_clean:
            self.is_clean[...] = False
            self.allocation.block_of(IS_CLEAN_KEY).sync()

    # The arrays as tensors

    def tensor_view(self, key: str) -> torch.Tensor:
        """Returns a new tensor that shares the memory of the array or the column `key`.

        For an array on the host, the tensor's storage covers that array alone.
        """
        entry = self.schema.entries[key]
        with torch.inference_mode(False):
            if key in self.on_device:
                rows = self.on_device[key][: -tensors.SPARE_ROWS]
                return rows.view(self.schema.shape(entry)).detach()
            if not entry.spec.numel:  # At its address, torch.save would find the next array.
                return torch.empty(self.schema.shape(entry), dtype=entry.spec.dtype, device="cpu")
            return tensors.as_tensor(self.arrays[key], entry.spec.dtype)

    def registered_tensors(self) -> dict[str, torch.Tensor]:
        """Returns the tensors that a buffer has as a module: each leaf's column, by its key.

        Each is ``[envs, max_length, *shape]``, and stays the same object until the rings grow.
        """
        with self.lock if self.schema.grows else contextlib.nullcontext():
            if not self._leaf_tensors:
                self._leaf_tensors = self._make_leaf_tensors()
            return self._leaf_tensors

    def _make_leaf_tensors(self) -> dict[str, torch.Tensor]:
        """In a shared store, the tensors lie in storages that torch knows to be shared."""
        if not self.is_shared:
            return {key: self.tensor_view(key) for key in self.schema.data_keys}
        storages: dict[Memory, torch.UntypedStorage] = {}
        leaves = {}
        with torch.inference_mode(False):
            for key in self.schema.data_keys:
                block = self.allocation.block_of(key)
                assert isinstance(block, SharedMemory)
                if block not in storages:
                    storages[block] = block.storage()
                offset = self.allocation.places[key].offset
                dtype = self.schema.entries[key].spec.dtype
                leaves[key] = _tensor_in(storages[block], offset, self.arrays[key], dtype)
        return leaves


def require_host(schema: Schema, device: torch.device, is_shared: bool) -> None:
    """Raises an `UnsupportedError` if such a store needs host memory, and `device` is another."""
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
    """Allocates a block of `size` zero bytes."""
    return SharedMemory(size, can_grow) if is_shared else PrivateMemory(size)


def new_allocation(schema: Schema, entries: Mapping[str, Entry], is_shared: bool) -> Allocation:
    """Allocates zeroed host memory for the arrays of `entries`, and for the runtime state."""
    places = lay_out(schema, entries)
    sizes = block_sizes(schema, entries, places)
    runtime_size = runtime_bytes(schema)
    require_memory(sum(sizes.values()) + runtime_size)
    runtime_offset = 0
    if not schema.grows:  # The runtime state then goes at the end of block 0, to save a mapping.
        runtime_offset = sizes[0]
        sizes[0] += runtime_size
    blocks = {
        number: new_memory(size, is_shared, can_grow=number > 0) for number, size in sizes.items()
    }
    runtime = new_memory(runtime_size, is_shared, can_grow=True) if schema.grows else blocks[0]
    return Allocation(blocks, places, runtime, runtime_offset)


def _tensor_in(
    storage: torch.UntypedStorage, offset: int, array: Array, dtype: torch.dtype
) -> torch.Tensor:
    """Returns a tensor over `array`, which lies `offset` bytes into `storage`."""
    first_item = offset // array.itemsize if array.size else 0
    strides = [stride // array.itemsize for stride in array.strides]
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, first_item, array.shape, strides)


def _follow_growth(get_store: Callable[[], Store | None], is_outermost: bool) -> None:
    """Serves as the `refresh` hook of a growing store's lock. `get_store` is a weak reference."""
    store = get_store()
    if store is not None:
        store.follow_growth()
