"""RingBuffer: one ring of steps for each env."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from alfbuf.buffers import compaction, edits, field_changes, writes
from alfbuf.buffers.described import Described
from alfbuf.buffers.eager import eager
from alfbuf.buffers.internals import Internals
from alfbuf.buffers.statistics import statistics_of
from alfbuf.buffers.writes import Write, with_env_axis
from alfbuf.engine import engine_for
from alfbuf.engine.byte_fields import present
from alfbuf.engine.interface import (
    BUSY,
    DONE,
    EMPTY,
    ENDED,
    FULL,
    LOCK_WAIT_SECONDS,
    MUST_FIT,
    NO_OVERWRITE,
    REFUSED,
    TIME_AXIS,
)
from alfbuf.engine.plan import EngineOptions
from alfbuf.engine.reading import read_rows
from alfbuf.errors import FieldError, InvalidValueError, NotEnoughDataError, StructureError
from alfbuf.formats import durability, folder
from alfbuf.formats import file as archive
from alfbuf.formats.description import encode_spec
from alfbuf.formats.read_only import ReadOnlyPath
from alfbuf.ipc import RLock
from alfbuf.nest.structure import Nest
from alfbuf.store import inputs, stalls
from alfbuf.store.index import OLDEST
from alfbuf.store.inputs import as_count, as_distinct_env_ids, as_row_indices, as_timeout
from alfbuf.store.record import Record
from alfbuf.store.runtime import QUEUE_CLOSED
from alfbuf.store.schema import Schema
from alfbuf.store.selection import Fields, Selection, select
from alfbuf.store.store import Store
from alfbuf.store.tensors import move_all, refuse_capture, to_device, upload, widest_float
from alfbuf.system.memory import Array

Device = torch.device | str
PathLike = str | os.PathLike[str]


class _NotChosen(int):
    """Tells a default from the same number given by the caller."""


DEFAULT_LENGTH: int = _NotChosen(1024)

# For `load`: it draws nothing from torch's generator, and leaves a folder's own as it is.
SAVED_SEED: int = _NotChosen(0)


@eager
class RingBuffer(Described):
    """The newest `max_length` steps of each env, as a module.

    A step's *position* counts its env's steps from 0 and never goes back; its slot is
    ``position % max_length``. Inputs are tensors on any device, arrays, numbers or lists. A write
    is checked whole before anything changes. Outputs are new tensors. Every method is thread-safe.

    Args:
        data_spec: a nest of `TensorSpec` for one step. Each leaf is stored as
            ``[num_environments, max_length, *shape]``.
        num_environments: the number of rings.
        max_length: the steps in each, at most 2**30. With None they grow, and overwrite nothing.
        device: where the steps are stored.
        allow_multiprocess: store them in shared memory. Only a shared buffer can wait.
        name: shown in `repr`.
        seed: of the buffer's own generator. By default it is drawn from torch's. A folder that
            is opened with the seed that it has, or with none, goes on with its draws.
        output_device: where outputs go; by default `device`.
        path: a folder to store the steps in, or that holds them already. Implies sharing.
        persistent: whether the contents are a part of `state_dict`.
        max_bytes: the room for compressed, ragged and text fields, divided evenly among the envs.
            When an env's is full, its oldest steps go. By default it grows as it is needed.
    """

    _KIND: ClassVar[str] = "RingBuffer"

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
        self._extend_mode = TIME_AXIS | (MUST_FIT if max_length is DEFAULT_LENGTH else 0)
        home = inputs.as_device("device", device)
        self._output = None
        if output_device is not None:
            self._output = inputs.as_device("output_device", output_device)
        self._pins = self._output is not None and self._output.type == "cuda"
        schema = self._schema(Record(data_spec), num_environments, max_length, max_bytes)
        is_seeded = seed is not None and seed is not SAVED_SEED
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = as_count("seed", seed, 0, 2**64 - 1)
        if path == "":
            raise InvalidValueError("path is empty: name a folder, or pass None")
        if path is None:
            self._attach(Store.new(schema, home, allow_multiprocess, seed))
        elif isinstance(path, ReadOnlyPath):
            self._attach(path.open(schema, self._describe(schema), allow_multiprocess))
        else:
            self._attach(folder.open_store(Path(path), schema, home, self._describe(schema), seed))
            if is_seeded:
                self.internals.store.change_seed(seed)

    def enqueue(
        self, batch: Nest, env_ids: Any = None, blocking: bool = False, timeout: float | None = None
    ) -> bool:
        """Adds one step to each of some envs.

        Args:
            batch: leaves ``[len(env_ids), ...]``.
            env_ids: distinct ids; by default all.
            blocking: wait for room, and do not overwrite the oldest step.
            timeout: the most seconds to wait.

        Returns:
            False if a blocking call wrote nothing, after its timeout or `stop`.
        """
        return self._write(batch, with_env_axis(env_ids), 0, blocking, timeout)

    def extend(
        self, batch: Nest, env_ids: Any = None, blocking: bool = False, timeout: float | None = None
    ) -> bool:
        """As `enqueue`, with leaves ``[len(env_ids), time, ...]``.

        Of more steps than a `max_length` that you chose, the last are kept. More than the default
        `max_length` are refused, and a blocking call refuses more than any.
        """
        return self._write(batch, with_env_axis(env_ids), self._extend_mode, blocking, timeout)

    def dequeue(
        self,
        env_ids: Any = None,
        n: int = 1,
        blocking: bool = False,
        timeout: float | None = None,
        *,
        fields: Fields = None,
    ) -> Nest:
        """Removes and returns the oldest `n` steps of each env, as ``[len(env_ids), n, ...]``.

        Returns:
            None if a blocking call got nothing, after its timeout or `stop`.

        Raises:
            NotEnoughDataError: if an env has fewer steps and the call is not blocking.
        """
        writes.check_waiting(blocking, timeout)
        self.internals.store.runtime.require_writable()
        store = self.internals.store
        chosen = select(self.internals.store.record, fields)
        leaves: list[torch.Tensor] = []
        ids = as_distinct_env_ids(env_ids, store.envs)
        n = as_count("n", n)

        def remove() -> int:
            if (is_short := store.sizes(ids) < n).any():
                if store.runtime.signals[QUEUE_CLOSED]:
                    return ENDED
                if blocking and store.bytes and stalls.are_stalled(store, ids[is_short]).any():
                    raise writes.too_few_bytes(store, n)
                return EMPTY
            oldest = store.oldest[ids]
            positions = oldest[:, None] + np.arange(n, dtype=np.int64)
            store.refuse_dropped(ids[:, None], positions)
            leaves[:] = self._read(ids, positions, chosen.leaves)
            store.set_cursor(OLDEST, ids, oldest + n)
            return DONE

        if blocking:
            writes.require_room(store, n)
            is_done = self._block(
                lambda _: store.lock.call(remove, LOCK_WAIT_SECONDS, BUSY), timeout, EMPTY
            )
            return self._deliver(chosen, leaves) if is_done else None
        with store.cursor_lock:
            if remove() == DONE:
                return self._deliver(chosen, leaves)
            env = ids[store.sizes(ids).argmin()]
            raise NotEnoughDataError(f"{n} steps are needed, and env {env} has {store.sizes(env)}")

    def has_space(self, env_ids: Any = None) -> bool:
        """Whether each of the envs can take a step without overwriting one.

        With fields of no fixed size, an env also has none once a blocking write has found it so.
        """
        store = self.internals.store
        ids = self._some_envs(env_ids)
        with store.cursor_lock:
            if store.bytes and stalls.are_stalled(store, ids).any():
                return False
            return bool((store.sizes(ids) < store.schema.longest).all())

    def has_data(self, env_ids: Any = None, n: int = 1) -> bool:
        """Whether each of the envs holds at least `n` steps."""
        with self.internals.store.cursor_lock:
            return bool(
                (self.internals.store.sizes(self._some_envs(env_ids)) >= as_count("n", n, 0)).all()
            )

    def remove_up_to(self, n: int, env_ids: Any = None) -> None:
        """Removes the oldest `n` steps of each of the envs, or all that it has."""
        store = self.internals.store
        ids = as_distinct_env_ids(env_ids, store.envs)
        n = as_count("n", n, 0)
        store.runtime.require_writable()
        with store.cursor_lock:
            store.set_cursor(OLDEST, ids, store.oldest[ids] + np.minimum(store.sizes(ids), n))

    def clear(self, env_ids: Any = None) -> None:
        """Removes every step of the envs. Positions, and episodes, go on from where they were."""
        with self.internals.store.cursor_lock:
            self.remove_up_to(self.internals.store.schema.longest, env_ids)
            durability.forget_references(self.internals.store)

    def stop(self) -> None:
        """Ends every wait, in every process, and makes later ones end at once."""
        self.internals.store.stopped.set()

    def revive(self) -> None:
        """Undoes `stop`."""
        self.internals.store.stopped.clear()

    def circular(self, pos: Any) -> Any:
        """The slot of a position."""
        self._follow_growth()
        positions = torch.tensor(pos) if isinstance(pos, list | tuple) else pos
        return positions % self.internals.store.max_length

    def get_earliest_position(self, env_ids: Any = None) -> torch.Tensor:
        """The position of the oldest stored step of each of the envs."""
        with self.internals.store.cursor_lock:
            return self._as_output(np.array(self.internals.store.oldest[self._some_envs(env_ids)]))

    def get_current_position(self) -> torch.Tensor:
        """The position that each env's next step will get, ``[num_environments]``."""
        with self.internals.store.cursor_lock:
            return self._as_output(self.internals.store.next.copy())

    def get_field(self, path: str | None, env_ids: Any, positions: Any) -> Nest:
        """The leaf or sub-nest at `path` of stored steps. Ids and positions broadcast.

        Raises:
            OutOfRangeError: if a position is not stored, or its episode is dropped.
        """
        store = self.internals.store
        part = store.record.part(path)
        handles = as_row_indices(env_ids, positions)
        with store.cursor_lock:
            store.find_stored(*handles, may_be_gone=False)
            store.refuse_dropped(*handles)
            leaves = self._read(*handles, [store.record.indices[leaf] for leaf in part.paths])
        return self._deliver(part, leaves)

    def statistics(self, fields: Fields = None, quantiles: Sequence[float] = (0.01, 0.99)) -> Nest:
        """A `FieldStatistics` on the host for each leaf, of the steps as they are stored.

        Final rows and dropped episodes are left out. Each leaf is read once, a few rows at a time,
        and writers can go on meanwhile.

        Args:
            fields: the paths of the only fields to read; by default all that hold real numbers.
            quantiles: from 0 to 1. They are exact for up to n steps, where n is 2**20 or as many
                as 64 MiB hold of the leaf, whichever is less. Beyond that they come from n steps
                that are spread over all. The share of values below each is then off by less than
                ``2 / sqrt(n)``, with a chance of 99.9%.

        Raises:
            NotEnoughDataError: if there is no step.
            DTypeError: if `fields` names one that is text, ragged or complex.
        """
        return statistics_of(self.internals.engine, fields, quantiles)

    def set_field(self, path: str | None, env_ids: Any, positions: Any, values: Nest) -> None:
        """Overwrites the leaf or sub-nest at `path` of stored steps.

        Ids and positions broadcast, and `values` has that shape before its own. Positions that
        are gone or dropped are skipped. Of duplicates, the last wins. The flags that end episodes
        cannot be changed.
        """
        self._set_fields(env_ids, positions, [(path, values)])

    def set_fields(self, env_ids: Any, positions: Any, values: Mapping[str | None, Nest]) -> None:
        """As `set_field` for each path in `values`, in one step: no reader sees only some."""
        if not isinstance(values, Mapping):
            raise InvalidValueError(
                f"values: expected a dict of values by path, got {values!r:.80}"
            )
        self._set_fields(env_ids, positions, [*values.items()])

    def add_field(self, path: str, spec: Nest, fill: Any = 0) -> None:
        """Adds a field, which has the value `fill` in the stored steps. Later writes must bring it.

        No other field is copied. Call it while no other thread or process uses the buffer.

        Args:
            path: as ``"label"`` or ``"observation.depth"``. It must lead through dicts.
            spec: a `TensorSpec` of any kind, or a nest of them.
            fill: a number, one value, or for a nest a dict of those. For text and ragged fields,
                0 stands for an empty one.
        """
        data_spec = field_changes.with_field(self.data_spec, path, spec)
        self._change_fields(data_spec, field_changes.fills_of(path, spec, fill))

    def remove_field(self, path: str) -> None:
        """Removes a leaf or a sub-nest, as `add_field` adds one.

        Its memory is free at once, or after `compact` if other fields share its bytes.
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

    def frozen(self) -> RLock:
        """The buffer's lock, for a ``with`` block in which other threads and processes wait.

        Inside it a `state_dict` refers to the storage where it can, so save it before the block
        ends.
        """
        return self.internals.store.lock_when_no_write_is_open()

    def save(self, file: PathLike) -> None:
        """Writes the spec, the parts and the stored steps to one file, for `alfbuf.load`.

        Others wait while the steps are written. The file is replaced only by a whole new one.
        """
        archive.write(Path(file), self.internals.store, self._describe(self.internals.store.schema))

    def flush(self) -> None:
        """Returns when every write so far is on the disk. Without `path` it does nothing."""
        folder.flush(self.internals.store)

    def _schema(
        self, record: Record, envs: int, max_length: int | None, max_bytes: int | None
    ) -> Schema:
        return Schema(record, envs, max_length, max_bytes=max_bytes)

    def _make_internals(self, store: Store) -> Internals:
        return Internals(store, engine_for(store, EngineOptions()))

    def _set_fields(self, env_ids: Any, positions: Any, values: edits.NamedValues) -> None:
        edits.set_fields(self.internals.store, env_ids, positions, values)

    def _change_fields(self, data_spec: Nest, fills: Mapping[str, Any]) -> None:
        old = self.internals.store
        schema = self._schema(Record(data_spec), old.envs, *old.schema.given_sizes)
        field_changes.change_fields(old, schema, self._describe(schema), fills, self._attach)

    def _describe(self, schema: Schema) -> dict[str, Any]:
        max_length, max_bytes = schema.given_sizes
        return {
            "class": self._KIND,
            "name": str(self.name),
            "data_spec": encode_spec(schema.record.spec),
            "num_environments": schema.envs,
            "max_length": max_length,
        } | ({"max_bytes": max_bytes} if schema.byte_leaves else {})

    def _convert(self, write: Write) -> Write:
        return writes.convert_steps(self.internals.store, write)

    def _write(
        self, batch: Nest, env_ids: Any, mode: int, blocking: bool, timeout: float | None
    ) -> bool:
        engine = self.internals.engine
        if blocking:
            write = Write(batch, env_ids, mode | NO_OVERWRITE)
            is_written = self._block(writes.attempts(engine, write, self._convert), timeout, FULL)
            if not is_written:
                self._convert(write)  # after a stop nobody has looked at it, and it may be bad
            return is_written
        writes.check_waiting(blocking, timeout)
        status = engine.append(batch, env_ids, mode, None, None, None)
        if status:
            write = Write(batch, env_ids, mode)
            attempt = writes.attempts(engine, write, self._convert, is_refused=status == REFUSED)
            engine.retry(attempt, None)
        return True

    def _block(self, attempt: Callable[[bool], int], timeout: Any, waits_for: int) -> bool:
        """Whether `attempt` succeeded before the timeout. After a stop it is not even made."""
        self.internals.store.runtime.refuse_if_read_only()
        self.internals.engine.require_shared()
        status, _ = self.internals.engine.retry(
            lambda is_stopped: ENDED if is_stopped else attempt(False),
            as_timeout(timeout),
            (waits_for,),
        )
        return status == DONE

    def _some_envs(self, env_ids: Any) -> Any:
        return slice(None) if env_ids is None else inputs.as_env_ids(env_ids, self.num_environments)

    def _read(self, env_ids: Array, positions: Array, leaves: list[int]) -> list[torch.Tensor]:
        """Under the lock: stored rows. `env_ids` has the first axes of `positions`."""
        refuse_capture()
        return read_rows(self.internals.engine, leaves, env_ids, positions, self._pins)

    def _deliver(self, fields: Record | Selection, leaves: list[torch.Tensor]) -> Nest:
        return deliver(self.internals.store, fields, leaves, self._output)

    def _as_output(self, array: Array) -> torch.Tensor:
        if array.dtype == np.float64:
            return upload(array, widest_float(self.output_device), self.output_device)
        return to_device(array, self.output_device)


def deliver(
    store: Store,
    fields: Record | Selection,
    leaves: list[torch.Tensor],
    output: torch.device | None,
) -> Nest:
    """The leaves that were read, as a caller gets them. With no `output`, they stay in place."""
    if store.schema.byte_leaves:
        leaves = [present(*pair, output) for pair in zip(fields.specs, leaves, strict=True)]
    return fields.pack(leaves if output is None else move_all(leaves, output))
