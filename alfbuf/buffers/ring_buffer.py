"""RingBuffer: one ring of steps for each env.

The class has every method that users call, and the hooks that make it a torch module. The rows are
in a `Store`, an `Engine` writes and reads them, and the modules beside this one do the longer jobs.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from alfbuf.buffers import compaction, edits, field_changes, moving, state_dicts, writes
from alfbuf.buffers.dequeuing import Dequeue
from alfbuf.buffers.eager import eager
from alfbuf.buffers.internals import Internals
from alfbuf.buffers.outputs import as_output, deliver
from alfbuf.buffers.state_dicts import PLACEHOLDER, StateDict
from alfbuf.buffers.statistics import statistics_of
from alfbuf.buffers.summary import summary_of
from alfbuf.buffers.writes import Write, with_env_axis
from alfbuf.engine import engine_for
from alfbuf.engine.interface import DONE, FULL, MUST_FIT, NO_OVERWRITE, REFUSED, TIME_AXIS
from alfbuf.engine.plan import EngineOptions
from alfbuf.engine.reading import read_rows
from alfbuf.errors import FieldError, InvalidValueError, StructureError
from alfbuf.formats import durability, folder, in_place, migrations, model_state
from alfbuf.formats import file as file_format
from alfbuf.formats.description import encode_spec
from alfbuf.formats.read_only import ReadOnlyPath
from alfbuf.formats.state_dict import upgraded_entries
from alfbuf.ipc import RLock
from alfbuf.nest.structure import Nest
from alfbuf.store import metadata, pickling, stalls
from alfbuf.store.index import OLDEST
from alfbuf.store.inputs import as_count, as_device, as_distinct_env_ids, as_env_ids, as_row_indices
from alfbuf.store.record import Record
from alfbuf.store.schema import DATA, STATE, Schema
from alfbuf.store.selection import Fields, Selection, select
from alfbuf.store.store import Store
from alfbuf.store.tensors import refuse_capture
from alfbuf.system.memory import Array
from alfbuf.typing import Device, Integers, PathLike

pickling.register()
migrations.register_old_pickles()


class _Default(int):
    """A default value, which ``is`` tells from the same number given by the caller."""


DEFAULT_LENGTH: int = _Default(1024)

# `load` passes this as the seed. Nothing is then drawn from torch's generator, and a folder's own
# generator stays as it is.
SAVED_SEED: int = _Default(0)


@eager
class RingBuffer(torch.nn.Module):
    """A module that holds the newest `max_length` steps of each env.

    A step's *position* counts its env's steps from 0, and never goes back. The step is stored in
    the slot ``position % max_length``. Inputs may be tensors on any device, arrays, numbers or
    lists. Outputs are new tensors. Every method is thread-safe.

    A write is checked whole before anything changes. It raises a `StructureError`, a `ShapeError`
    or a `DTypeError` if its fields do not fit the spec. Any method raises an `OutOfRangeError` for
    an env id that the buffer does not have.

    The leaves' tensors are among the buffer's own ``buffers()``, and ``get_buffer`` gives one by
    its key. They are not among those of a model that holds the buffer, because torch and its users
    broadcast, average and cast whatever is there.

    Args:
        data_spec: a nest of `TensorSpec` for one step. Each leaf is stored as
            ``[num_environments, max_length, *shape]``.
        num_environments: the number of envs, each of which has a ring.
        max_length: how many steps each ring holds, at most 2**30. With None, the rings grow and
            overwrite nothing.
        device: where the steps are stored.
        allow_multiprocess: whether to store them in shared memory. Only a shared buffer can wait.
        name: the name that `repr` shows.
        seed: the seed of the buffer's own generator. By default it is drawn from torch's. A folder
            that is opened with the seed that it has, or with none, goes on with its draws.
        output_device: where outputs go. By default that is `device`.
        path: a folder to store the steps in, or one that holds them already. It makes the buffer
            shared.
        persistent: whether the contents are a part of `state_dict`.
        max_bytes: the room for compressed, ragged and text fields, divided evenly among the envs.
            When an env's room is full, its oldest steps go. By default the room grows as needed.

    Raises:
        InvalidValueError: if an argument has a value that cannot be used.
        NoSpaceError: if there is too little memory or disk space.
        FormatError: if the folder at `path` is damaged, or holds another buffer.
        UnsupportedError: if `device` cannot hold such a buffer, as a GPU cannot hold a shared one.
    """

    # The class that a saved file names. A user's subclass is saved as the class that it extends.
    _SAVED_CLASS: ClassVar[str] = "RingBuffer"

    # The attributes that a subclass makes again in `_attach`, which no copy or pickle holds.
    _REBUILT: ClassVar[tuple[str, ...]] = ()

    internals: Internals

    def __init__(
        self,
        data_spec: Nest,
        num_environments: int,
        max_length: int | None = DEFAULT_LENGTH,
        device: Device = "cpu",
        allow_multiprocess: bool = False,
        name: str = "RingBuffer",
        *,
        seed: int | None = None,
        output_device: Device | None = None,
        path: PathLike | None = None,
        persistent: bool = True,
        max_bytes: int | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self._persistent = persistent
        # `extend` may lose a write's first steps only if the user chose the length.
        self._extend_mode = TIME_AXIS | MUST_FIT if max_length is DEFAULT_LENGTH else TIME_AXIS
        device = as_device("device", device)
        if output_device is not None:
            output_device = as_device("output_device", output_device)
        self._note_output_device(output_device)
        schema = self._schema(Record(data_spec), num_environments, max_length, max_bytes)
        first_seed = _checked_seed(seed)
        self._attach(self._open_store(schema, device, allow_multiprocess, first_seed, path))
        is_writable_folder = path is not None and not isinstance(path, ReadOnlyPath)
        if is_writable_folder and seed is not None and seed is not SAVED_SEED:
            self.internals.store.change_seed(first_seed)  # The folder may have had another.

    # What the buffer is

    @property
    def data_spec(self) -> Nest:
        """The nested spec of one stored step."""
        return self.internals.store.record.spec

    @property
    def metadata(self) -> dict[str, Any]:
        """A dict of facts about the data, such as its frame rate, as JSON values.

        A change is stored at once. Every process that shares the buffer sees it, and every format
        keeps it.
        """
        return metadata.read(self.internals.store)

    @metadata.setter
    def metadata(self, value: Mapping[str, object]) -> None:
        metadata.replace(self.internals.store, value)

    @property
    def device(self) -> torch.device:
        """The device on which the steps are stored."""
        return self.internals.store.device

    @property
    def output_device(self) -> torch.device:
        """The device that outputs go to.

        If the steps have to stay on the host, as shared ones do, `to` changes only this device.
        """
        return self._output or self.internals.store.device

    @property
    def is_shared(self) -> bool:
        """Whether other processes that get this buffer see the same steps."""
        return self.internals.store.is_shared

    @property
    def num_environments(self) -> int:
        """The number of envs, each of which has a ring."""
        return self.internals.store.envs

    @property
    def max_length(self) -> int | None:
        """How many steps each ring can hold, or None if the rings grow."""
        return self.internals.store.schema.given_sizes.max_length

    @property
    def total_size(self) -> int:
        """How many steps are stored in all envs together, which `len` gives too."""
        store = self.internals.store
        if self.internals.engine.is_surely_full():
            return store.envs * store.max_length
        with store.cursor_lock:
            return int(store.sizes().sum())

    @property
    def nbytes(self) -> int:
        """The size of the storage in bytes, with the episode index and the priorities."""
        self._catch_up_with_growth()
        return self.internals.store.nbytes + self.internals.engine.own_bytes

    @property
    def max_bytes(self) -> int:
        """The room that compressed, ragged and text fields have now, as a part of `nbytes`."""
        self._catch_up_with_growth()
        return self.internals.store.schema.max_bytes

    @property
    def bytes_in_use(self) -> int:
        """How much of `max_bytes` the stored steps take."""
        store = self.internals.store
        with store.lock:
            return store.bytes.in_use() if store.bytes else 0

    @property
    def compression_ratio(self) -> float:
        """How many times smaller the compressed fields are than their values, or 1 with none."""
        store = self.internals.store
        with store.lock:
            return store.bytes.ratio() if store.bytes else 1.0

    def __len__(self) -> int:
        return self.total_size

    def extra_repr(self) -> str:
        return summary_of(self.name, self.internals)

    # Adding and removing steps

    def enqueue(
        self,
        batch: Nest,
        env_ids: Integers | None = None,
        blocking: bool = False,
        timeout: float | None = None,
    ) -> bool:
        """Adds one step to each of some envs.

        Args:
            batch: the steps, with leaves ``[len(env_ids), ...]``.
            env_ids: distinct env ids. By default all envs get a step.
            blocking: whether to wait for room. Otherwise a full env overwrites its oldest step.
            timeout: the most seconds that a blocking call waits.

        Returns:
            Whether the steps were added. That is False only for a blocking call, after its timeout
            or while the buffer is stopped.

        Raises:
            BlockingError: if the call is blocking, and the buffer is not shared.
        """
        return self._write(batch, with_env_axis(env_ids), 0, blocking, timeout)

    def extend(
        self,
        batch: Nest,
        env_ids: Integers | None = None,
        blocking: bool = False,
        timeout: float | None = None,
    ) -> bool:
        """Adds several steps to each of some envs.

        If there are more steps than a `max_length` that you chose, only the last ones are kept.

        Args:
            batch: the steps, with leaves ``[len(env_ids), time, ...]``.
            env_ids: distinct env ids. By default all envs get steps.
            blocking: whether to wait for room. Otherwise a full env overwrites its oldest steps.
            timeout: the most seconds that a blocking call waits.

        Returns:
            Whether the steps were added, as for `enqueue`.

        Raises:
            InvalidValueError: if there are more steps than `max_length`, and either that is the
                default or the call is blocking.
            BlockingError: if the call is blocking, and the buffer is not shared.
        """
        return self._write(batch, with_env_axis(env_ids), self._extend_mode, blocking, timeout)

    def dequeue(
        self,
        env_ids: Integers | None = None,
        n: int = 1,
        blocking: bool = False,
        timeout: float | None = None,
        *,
        fields: Fields = None,
    ) -> Nest:
        """Removes and returns the oldest steps of each of some envs.

        Args:
            env_ids: distinct env ids. By default it takes from all envs.
            n: how many steps to take from each.
            blocking: whether to wait until every env has that many.
            timeout: the most seconds that a blocking call waits.
            fields: the paths of the only fields to return. Whole steps are removed all the same.

        Returns:
            The steps, with leaves ``[len(env_ids), n, ...]``. A blocking call returns None after
            its timeout, or while the buffer is stopped.

        Raises:
            NotEnoughDataError: if an env has fewer steps, and the call is not blocking.
            BlockingError: if the call is blocking, and the buffer is not shared.
        """
        writes.check_waiting(blocking, timeout)
        store = self.internals.store
        store.runtime.require_writable()
        chosen = select(store.record, fields)
        ids = as_distinct_env_ids(env_ids, store.envs)
        read = functools.partial(self._read, chosen.leaves, ids)
        call = Dequeue(self.internals.engine, ids, as_count("n", n), read)
        leaves = call.when_ready(timeout) if blocking else call.at_once()
        if leaves is None:
            return None
        return self._deliver(chosen, leaves)

    def remove_up_to(self, n: int, env_ids: Integers | None = None) -> None:
        """Removes the oldest steps of each of some envs.

        Args:
            n: how many steps to remove from each. An env that has fewer loses all that it has.
            env_ids: distinct env ids. By default it removes from all envs.
        """
        store = self.internals.store
        ids = as_distinct_env_ids(env_ids, store.envs)
        n = as_count("n", n, 0)
        store.runtime.require_writable()
        with store.cursor_lock:
            store.set_cursor(OLDEST, ids, store.oldest[ids] + np.minimum(store.sizes(ids), n))

    def clear(self, env_ids: Integers | None = None) -> None:
        """Removes every step of the envs `env_ids`, or by default of all envs.

        Positions and episodes go on from where they were.
        """
        store = self.internals.store
        with store.cursor_lock:
            self.remove_up_to(store.schema.longest, env_ids)
            durability.forget_references(store)

    # Asking what is stored

    def has_space(self, env_ids: Integers | None = None) -> bool:
        """Whether each of the envs `env_ids`, by default all, can take a step and overwrite none.

        The size of a compressed, ragged or text value is not known before it comes. So an env also
        counts as full once a blocking write has found too little room for its bytes.
        """
        store = self.internals.store
        ids = self._checked_env_ids(env_ids)
        with store.cursor_lock:
            if store.bytes and stalls.are_stalled(store, ids).any():
                return False
            return bool((store.sizes(ids) < store.schema.longest).all())

    def has_data(self, env_ids: Integers | None = None, n: int = 1) -> bool:
        """Whether each of the envs `env_ids`, by default all, holds at least `n` steps."""
        store = self.internals.store
        ids = self._checked_env_ids(env_ids)
        n = as_count("n", n, 0)
        with store.cursor_lock:
            return bool((store.sizes(ids) >= n).all())

    def circular(self, pos: Integers) -> Integers:
        """Returns the slot of each position in `pos`, which is ``pos % max_length``.

        A list gives a tensor. Anything else gives a value of its own type and shape.
        """
        self._catch_up_with_growth()
        positions = torch.tensor(pos) if isinstance(pos, Sequence) else pos
        return positions % self.internals.store.max_length

    def get_earliest_position(self, env_ids: Integers | None = None) -> torch.Tensor:
        """Returns the position of the oldest stored step of each env, in the shape of `env_ids`.

        By default it does so for all envs, as ``[num_environments]``.
        """
        store = self.internals.store
        ids = self._checked_env_ids(env_ids)
        with store.cursor_lock:
            return as_output(np.array(store.oldest[ids]), self.output_device)

    def get_current_position(self) -> torch.Tensor:
        """Returns the position that each env's next step will get, as ``[num_environments]``."""
        store = self.internals.store
        with store.cursor_lock:
            return as_output(store.next.copy(), self.output_device)

    def get_field(self, path: str | None, env_ids: Integers, positions: Integers) -> Nest:
        """Reads one field of stored steps.

        Args:
            path: names a leaf or a sub-nest, as ``"observation.image"`` does. None names all.
            env_ids: the env of each step.
            positions: the position of each step. These broadcast with `env_ids`.

        Returns:
            The field, whose leaves have the broadcast shape before their own.

        Raises:
            FieldError: if there is no such field.
            OutOfRangeError: if a position is not stored, or its episode is dropped.
        """
        store = self.internals.store
        field = store.record.part(path)
        env_ids, positions = as_row_indices(env_ids, positions)
        leaf_indices = [store.record.indices[leaf_path] for leaf_path in field.paths]
        with store.cursor_lock:
            store.find_stored(env_ids, positions, may_be_gone=False)
            store.refuse_dropped(env_ids, positions)
            leaves = self._read(leaf_indices, env_ids, positions)
        return self._deliver(field, leaves)

    def statistics(self, fields: Fields = None, quantiles: Sequence[float] = (0.01, 0.99)) -> Nest:
        """Works out the mean, spread, range and quantiles of the steps as they are stored.

        Final rows and dropped episodes are left out. Each leaf is read once, a few rows at a time,
        and writers can go on meanwhile.

        Args:
            fields: the paths of the only fields to read. By default it reads all that hold real
                numbers.
            quantiles: fractions from 0 to 1. The results are exact for up to n steps, where n is
                2**20 or as many as 64 MiB hold of the leaf, whichever is less. Beyond that they
                come from n steps that are spread over all. The share of values below each is then
                off by less than ``2 / sqrt(n)``, with a chance of 99.9%.

        Returns:
            A nest with a `FieldStatistics` on the host for each leaf.

        Raises:
            NotEnoughDataError: if there is no step.
            DTypeError: if `fields` names one that is text, ragged or complex.
        """
        return statistics_of(self.internals.engine, fields, quantiles)

    # Changing what is stored

    def set_field(
        self, path: str | None, env_ids: Integers, positions: Integers, values: Nest
    ) -> None:
        """Overwrites one field of stored steps.

        Steps that have been overwritten or dropped meanwhile are skipped. If a step is named twice,
        it gets the last of its values.

        Args:
            path: names a leaf or a sub-nest, as in `get_field`.
            env_ids: the env of each step.
            positions: the position of each step. These broadcast with `env_ids`.
            values: the new values, whose leaves have the broadcast shape before their own. They do
                not broadcast themselves, so each step needs a value.

        Raises:
            FieldError: if there is no such field.
            InvalidValueError: if the field is one of the flags that end episodes.
            OutOfRangeError: if a position has never been stored.
        """
        self._set_fields(env_ids, positions, [(path, values)])

    def set_fields(
        self, env_ids: Integers, positions: Integers, values: Mapping[str | None, Nest]
    ) -> None:
        """Overwrites several fields at once, so that no reader sees only some of the changes.

        `values` maps each field's path to its new values. `env_ids`, `positions`, the shapes and
        the errors are as in `set_field`.
        """
        if not isinstance(values, Mapping):
            raise InvalidValueError(
                f"values: expected a dict of values by path, got {values!r:.80}"
            )
        self._set_fields(env_ids, positions, list(values.items()))

    def add_field(self, path: str, spec: Nest, fill: Nest = 0) -> None:
        """Adds a field to the stored steps, which later writes must then bring too.

        No other field is copied. Call it while no other thread or process uses the buffer.

        Args:
            path: the new field's name, such as ``"label"`` or ``"observation.depth"``.
            spec: a `TensorSpec` of any kind, or a nest of them.
            fill: the value that the stored steps get. It is a number, one whole value, or for a
                nest a dict of those. For text and ragged fields, 0 stands for an empty value.

        Raises:
            FieldError: if there is such a field already.
            UnsupportedError: if `path` leads through a container that is not a dict.
            StateError: if it is called inside `frozen`.
        """
        data_spec = field_changes.with_field(self.data_spec, path, spec)
        self._change_fields(data_spec, field_changes.fills_of(path, spec, fill))

    def remove_field(self, path: str) -> None:
        """Removes the leaf or sub-nest at `path` from the spec, and from the stored steps.

        Its memory is free at once, or after `compact` if other fields share its room for bytes.
        Call it while no other thread or process uses the buffer.

        Raises:
            FieldError: if there is no such field, or the episodes or a transform need it.
            StateError: if it is called inside `frozen`.
        """
        data_spec = field_changes.without_field(self.data_spec, path)
        try:
            self._change_fields(data_spec, {})
        except (FieldError, StructureError) as error:
            raise type(error)(f"the buffer needs the field {path!r}: without it, {error}") from None

    def compact(self) -> None:
        """Erases dropped episodes and replaced values, and gives their room back.

        Positions stay as they are. Others wait meanwhile, and a kill does no harm.
        """
        compaction.compact(self.internals.store)

    # Working with other threads and processes

    def stop(self) -> None:
        """Ends every wait, in every process, and makes later waits end at once."""
        self.internals.store.stopped.set()

    def revive(self) -> None:
        """Undoes `stop`, so that calls can wait again."""
        self.internals.store.stopped.clear()

    def frozen(self) -> RLock:
        """Returns the buffer's lock, for a ``with`` block in which others wait.

        Inside the block, a `state_dict` refers to the storage where it can, and makes no copy. So
        save it before the block ends.
        """
        return self.internals.store.lock_when_no_write_is_open()

    # Saving

    def save(self, file: PathLike) -> None:
        """Writes the spec, the parts and the stored steps to `file`, which `alfbuf.load` reads.

        Others wait while the steps are written. An old file is replaced only by a whole new one.
        """
        store = self.internals.store
        file_format.write(Path(file), store, self._describe(store.schema))

    def flush(self) -> None:
        """Returns once every write so far is on the disk.

        It does nothing for a buffer that was made without `path`.
        """
        folder.flush(self.internals.store)

    # What subclasses extend

    def _schema(
        self, record: Record, envs: int, max_length: int | None, max_bytes: int | None
    ) -> Schema:
        """Says which arrays a buffer of this class has, for these fields and sizes."""
        return Schema(record, envs, max_length, max_bytes=max_bytes)

    def _describe(self, schema: Schema) -> dict[str, object]:
        """Returns what a file or a folder has to say, so that `load` can make this buffer again."""
        max_length, max_bytes = schema.given_sizes
        description: dict[str, object] = {
            "class": self._SAVED_CLASS,
            "name": str(self.name),
            "data_spec": encode_spec(schema.record.spec),
            "num_environments": schema.envs,
            "max_length": max_length,
        }
        if schema.byte_leaves:
            description["max_bytes"] = max_bytes
        return description

    def _make_internals(self, store: Store) -> Internals:
        return Internals(store, engine_for(store, EngineOptions()))

    def _attach(self, store: Store) -> None:
        """Makes `store` the buffer's storage, at first and after each move or change of fields."""
        store.reseed_for_rank()
        self.internals = self._make_internals(store)
        old_keys = [key for key in self._buffers if key.startswith(DATA)]
        for key in old_keys:
            del self._buffers[key]
        for key in store.registered_tensors():
            # `get_buffer` wants the key there, and a model's `buffers` skips a None.
            self._buffers[key] = None

    def _send_outputs_to(self, device: torch.device | None) -> None:
        """Changes the output device. None stands for the device of the storage."""
        self._note_output_device(device)

    def _convert(self, write: Write) -> Write:
        """Checks and converts the inputs of a write that the engine has refused, or raises."""
        return writes.convert_steps(self.internals.store, write)

    def _write(
        self,
        batch: Nest,
        env_ids: Integers | None,
        mode: int,
        blocking: bool,
        timeout: float | None,
    ) -> bool:
        """Does the work of `enqueue` and `extend`. `mode` is as for `Engine.append`."""
        engine = self.internals.engine
        if blocking:
            write = Write(batch, env_ids, mode | NO_OVERWRITE)
            attempt = writes.make_attempt(engine, write, self._convert)
            is_written = writes.wait_until_done(engine, attempt, timeout, waits_for=FULL)
            if not is_written:
                self._convert(write)  # After a stop nobody has checked it, and it may be bad.
            return is_written
        writes.check_waiting(blocking, timeout)
        status = engine.append(batch, env_ids, mode, None, None, None)
        if status != DONE:
            write = Write(batch, env_ids, mode)
            attempt = writes.make_attempt(engine, write, self._convert, status == REFUSED)
            engine.retry(attempt, None)
        return True

    def _set_fields(
        self, env_ids: Integers, positions: Integers, values: edits.NamedValues
    ) -> None:
        edits.set_fields(self.internals.store, env_ids, positions, values)

    def _change_fields(self, data_spec: Nest, fills: Mapping[str, Nest]) -> None:
        """Gives the buffer the fields of `data_spec`. `fills` has the value of each new leaf."""
        old = self.internals.store
        schema = self._schema(Record(data_spec), old.envs, *old.schema.given_sizes)
        field_changes.change_fields(old, schema, self._describe(schema), fills, self._attach)

    def _load(self, tensors: dict[str, torch.Tensor]) -> None:
        """Replaces the contents by the buffer's own entries of a state_dict."""
        # A user's hook may change the rows on purpose. They were then checked before it ran.
        checks_rows = not state_dicts.has_user_hooks(self._load_state_dict_pre_hooks)
        state_dicts.load_tensors(self.internals, tensors, checks_rows)

    # Small steps that several methods share

    def _open_store(
        self,
        schema: Schema,
        device: torch.device,
        is_shared: bool,
        seed: int,
        path: PathLike | None,
    ) -> Store:
        """Makes the first store: in memory, in a folder, or over files that it only reads."""
        if path == "":
            raise InvalidValueError("path is empty: name a folder, or pass None")
        if path is None:
            return Store.new(schema, device, is_shared, seed)
        if isinstance(path, ReadOnlyPath):
            return path.open(schema, self._describe(schema), is_shared)
        return folder.open_store(Path(path), schema, device, self._describe(schema), seed)

    def _note_output_device(self, device: torch.device | None) -> None:
        self._output = device
        self._pins = device is not None and device.type == "cuda"

    def _catch_up_with_growth(self) -> None:
        """Maps the store again if another process has made it grow, which taking its lock does."""
        store = self.internals.store
        if store.can_grow:
            with store.lock:
                pass

    def _checked_env_ids(self, env_ids: Integers | None) -> Array:
        """Checks env ids of any shape, which may repeat. None stands for all."""
        if env_ids is None:
            return np.arange(self.num_environments, dtype=np.int64)
        return as_env_ids(env_ids, self.num_environments)

    def _read(self, leaves: list[int], env_ids: Array, positions: Array) -> list[torch.Tensor]:
        """Reads stored rows of some leaves, which are given by their indices. Hold the lock.

        `env_ids` has the first axes of `positions`.
        """
        refuse_capture()
        return read_rows(self.internals.engine, leaves, env_ids, positions, self._pins)

    def _deliver(self, fields: Record | Selection, leaves: list[torch.Tensor]) -> Nest:
        return deliver(self.internals.store, fields, leaves, self._output)

    # The hooks of torch.nn.Module, and of pickle and deepcopy

    def __getattr__(self, name: str) -> torch.Tensor | torch.nn.Module:
        # torch's get_model_state_dict looks up each key of a state_dict as an attribute.
        _, key = model_state.split_rank(name)
        if key.startswith(STATE):
            return PLACEHOLDER
        if key.startswith(DATA) and key in self.internals.store.schema.data_keys:
            return self.internals.store.registered_tensors().get(key, PLACEHOLDER)
        return super().__getattr__(name)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        store = self.internals.store
        start = f"{prefix}." if prefix else ""
        if recurse:  # A model that holds the buffer does not call this. It reads `_buffers`.
            for key, tensor in store.registered_tensors().items():
                yield start + key, tensor
        elif self._persistent:
            # Under a wrapper such as DistributedDataParallel, torch's set_model_state_dict passes
            # on only the keys that it finds by this call.
            for key in model_state.saved_keys(store.schema):
                yield start + key, PLACEHOLDER

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """torch calls this for `to`, `cuda`, `share_memory` and the like. No leaf is ever cast."""
        store = self.internals.store
        request = moving.request_of(fn)
        is_shared = request.shares or store.is_shared
        if is_shared or store.schema.stays_on_host or store.runtime.is_read_only:
            # The rows stay on the host, and only the outputs go to the new device.
            output = request.device or self.output_device
            moving.move_store(store, moving.HOST, is_shared, self._attach)
            if output != self.output_device:
                self._send_outputs_to(None if output == moving.HOST else output)
        else:
            moving.move_store(store, request.device or store.device, is_shared, self._attach)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._persistent:
            tensors = model_state.saved_tensors(self.internals.store)
            for key, tensor in in_place.as_state_tensors(
                tensors, self._take_loaded_in_place
            ).items():
                destination[prefix + key] = tensor

    def _take_loaded_in_place(self, state_dict: dict[str, torch.Tensor]) -> None:
        """Loads a state_dict that `torch.distributed.checkpoint` has just filled in place."""
        entries = model_state.entries_to_load(state_dict, "")
        self._check_rows_before_hooks(state_dict, "")
        tensors, _ = upgraded_entries(self.internals.store, entries)
        self._load(tensors)

    def _load_from_state_dict(
        self, state_dict: StateDict, prefix: str, *arguments: Any, **options: Any
    ) -> None:
        state_dicts.remove_placeholders(state_dict)
        if self._persistent:
            self._check_rows_before_hooks(state_dict, prefix)
        # The load runs as the last pre-hook, so it sees what the user's hooks make of the keys.
        hook = state_dicts.loading_hook(self, self.internals.store, self._load, self._persistent)
        load_as_a_module = functools.partial(
            super()._load_from_state_dict, state_dict, prefix, *arguments, **options
        )
        state_dicts.run_with_last_hook(self._load_state_dict_pre_hooks, hook, load_as_a_module)

    def _check_rows_before_hooks(self, state_dict: StateDict, prefix: str) -> None:
        if state_dicts.has_user_hooks(self._load_state_dict_pre_hooks):
            model_state.check_before_hooks(self.internals.store, state_dict, prefix)

    def __getstate__(self) -> dict[str, Any]:
        """In the place of the internals, it has only the store, from which they are made again."""
        attributes = super().__getstate__()  # type: ignore[no-untyped-call]
        state = {name: value for name, value in attributes.items() if name not in self._REBUILT}
        state["internals"] = self.internals.store
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        migrations.upgrade_pickle(vars(self), self._schema)
        store = vars(self).pop("internals")
        self._attach(store)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        store = self.internals.store
        memo[id(store)] = moving.independent_copy(store)
        other = object.__new__(type(self))
        memo[id(self)] = other
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other


def _checked_seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return as_count("seed", seed, 0, 2**64 - 1)
