"""RingBuffer: one ring of steps for each env."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from alfbuf.buffers import archive, copies, folder
from alfbuf.buffers.description import encode_spec
from alfbuf.buffers.eager import eager
from alfbuf.buffers.inputs import (
    as_count,
    as_device,
    as_distinct_env_ids,
    as_env_ids,
    as_handles,
    as_timeout,
)
from alfbuf.buffers.layout import Layout
from alfbuf.buffers.module import RingModule
from alfbuf.buffers.record import Record
from alfbuf.buffers.ring import with_env_axis
from alfbuf.buffers.storage import SHUT, STOPPED
from alfbuf.errors import InvalidValueError, NotEnoughDataError
from alfbuf.kernels.plain_writer import scatter
from alfbuf.kernels.protocol import KEEP, START, TIMED, WRITTEN, Array
from alfbuf.kernels.tensors import to_device
from alfbuf.nest.structure import Nest

Device = torch.device | str
PathLike = str | os.PathLike[str]


@eager
class RingBuffer(RingModule):
    """The newest `max_length` steps of each env, as a module.

    A step's *position* counts its env's steps from 0 and never goes back; its slot is
    ``position % max_length``. Inputs are tensors on any device, arrays, numbers or lists. A write
    is checked whole before anything changes. Outputs are new tensors. Every method is thread-safe.

    Args:
        data_spec: a nest of `TensorSpec` for one step. Each leaf becomes a registered buffer
            ``[num_environments, max_length, *shape]``.
        num_environments: the number of rings.
        max_length: the steps in each, at most 2**30.
        device: where the steps are stored.
        allow_multiprocess: store them in shared memory. Only a shared buffer can wait.
        name: shown in `repr`.
        seed: of the buffer's own generator. By default it is drawn from torch's.
        output_device: where outputs go; by default `device`.
        path: a folder to store the steps in, or that holds them already. Implies sharing.
        persistent: whether the contents are a part of `state_dict`.
    """

    _KIND: ClassVar[str] = "RingBuffer"

    def __init__(
        self,
        data_spec: Nest,
        num_environments: int,
        max_length: int = 1024,
        device: Device = "cpu",
        allow_multiprocess: bool = False,
        name: str = "RingBuffer",
        *,
        seed: int | None = None,
        output_device: Device | None = None,
        path: PathLike | None = None,
        persistent: bool = True,
    ) -> None:
        super().__init__()
        self.name, self._persistent = name, persistent
        home = as_device("device", device)
        self._output = None if output_device is None else as_device("output_device", output_device)
        self._pins = self._output is not None and self._output.type == "cuda"
        layout = self._plan(Layout(Record(data_spec), num_environments, max_length))
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = as_count("seed", seed, 0, 2**64 - 1)
        if path == "":
            raise InvalidValueError("path is empty: name a folder, or pass None")
        if path is None:
            self._attach(copies.new_ring(layout, home, allow_multiprocess, seed))
        else:
            self._attach(folder.open_ring(Path(path), layout, home, self._describe(layout), seed))

    @property
    def data_spec(self) -> Nest:
        """The nested spec of one stored step."""
        return self._ring.record.spec

    @property
    def device(self) -> torch.device:
        """Where the steps are stored."""
        return self._ring.device

    @property
    def is_shared(self) -> bool:
        """Whether other processes that get this buffer see the same steps."""
        return self._ring.shared is not None

    @property
    def num_environments(self) -> int:
        """The number of rings."""
        return self._ring.envs

    @property
    def max_length(self) -> int:
        """How many steps each ring can hold."""
        return self._ring.max_length

    @property
    def total_size(self) -> int:
        """How many steps are stored, in all envs together. The same as `len`."""
        with self._ring.monitor:
            return int(self._ring.sizes().sum())

    @property
    def nbytes(self) -> int:
        """The size of the storage, with the episode index and the priorities."""
        return self._ring.layout.total_bytes

    def __len__(self) -> int:
        return self.total_size

    def extra_repr(self) -> str:
        envs, max_length = self.num_environments, self.max_length
        home = {folder.MappedFile: "on disk", type(None): f"on {self.device}"}
        return (
            f"{self.name!r}: {int(self._ring.sizes().sum()):,} of {envs:,} x {max_length:,} steps, "
            f"{self.nbytes:,} bytes {home.get(type(self._ring.shared), 'shared')}\n"
            f"data_spec={self.data_spec}"
        )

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
        _check_waiting(blocking, timeout)
        return self._write(batch, with_env_axis(env_ids), 0, blocking, timeout)

    def extend(
        self, batch: Nest, env_ids: Any = None, blocking: bool = False, timeout: float | None = None
    ) -> bool:
        """As `enqueue`, with leaves ``[len(env_ids), time, ...]``.

        Of more than `max_length` steps the last are kept; a blocking call refuses them.
        """
        _check_waiting(blocking, timeout)
        return self._write(batch, with_env_axis(env_ids), TIMED, blocking, timeout)

    def dequeue(
        self, env_ids: Any = None, n: int = 1, blocking: bool = False, timeout: float | None = None
    ) -> Nest:
        """Removes and returns the oldest `n` steps of each env, as ``[len(env_ids), n, ...]``.

        Returns:
            None if a blocking call got nothing, after its timeout or `stop`.

        Raises:
            NotEnoughDataError: if an env has fewer steps and the call is not blocking.
        """
        _check_waiting(blocking, timeout)
        ring = self._ring
        ids, n = as_distinct_env_ids(env_ids, ring.envs), as_count("n", n)

        def attempt() -> Any:
            if blocking and ring.signals[STOPPED]:
                return False
            if (ring.sizes(ids) < n).any():
                return False if ring.signals[SHUT] else None
            start = ring.start[ids]
            leaves = self._read(ring.rows_at(ids[:, None], start[:, None] + np.arange(n)))
            ring.set_cursor(START, ids, start + n)
            return leaves

        if blocking:
            ring.require_shared()
            self._require_room(n)
            leaves = ring.wait(attempt, as_timeout(timeout))
            return ring.record.pack(leaves) if leaves else None
        with ring.monitor:
            if leaves := attempt():
                return ring.record.pack(leaves)
            env = ids[ring.sizes(ids).argmin()]
            raise NotEnoughDataError(f"{n} steps are needed, and env {env} has {ring.sizes(env)}")

    def has_space(self, env_ids: Any = None) -> bool:
        """Whether each of the envs can take a step without overwriting one."""
        with self._ring.monitor:
            return bool((self._ring.sizes(self._some_envs(env_ids)) < self.max_length).all())

    def has_data(self, env_ids: Any = None, n: int = 1) -> bool:
        """Whether each of the envs holds at least `n` steps."""
        with self._ring.monitor:
            return bool((self._ring.sizes(self._some_envs(env_ids)) >= as_count("n", n, 0)).all())

    def remove_up_to(self, n: int, env_ids: Any = None) -> None:
        """Removes the oldest `n` steps of each of the envs, or all that it has."""
        ring = self._ring
        ids, n = as_distinct_env_ids(env_ids, ring.envs), as_count("n", n, 0)
        with ring.monitor:
            ring.set_cursor(START, ids, ring.start[ids] + np.minimum(ring.sizes(ids), n))

    def clear(self, env_ids: Any = None) -> None:
        """Removes every step of the envs. Positions, and episodes, go on from where they were."""
        self.remove_up_to(self.max_length, env_ids)

    def stop(self) -> None:
        """Ends every wait, in every process, and makes later ones end at once."""
        self._ring.signal(STOPPED, 1)

    def revive(self) -> None:
        """Undoes `stop`."""
        self._ring.signal(STOPPED, 0)

    def circular(self, pos: Any) -> Any:
        """The slot of a position."""
        return (torch.tensor(pos) if isinstance(pos, list | tuple) else pos) % self.max_length

    def get_earliest_position(self, env_ids: Any = None) -> torch.Tensor:
        """The position of the oldest stored step of each of the envs."""
        with self._ring.monitor:
            return self._as_output(np.array(self._ring.start[self._some_envs(env_ids)]))

    def get_current_position(self) -> torch.Tensor:
        """The position that each env's next step will get, ``[num_environments]``."""
        with self._ring.monitor:
            return self._as_output(self._ring.end.copy())

    def get_field(self, path: str | None, env_ids: Any, positions: Any) -> Nest:
        """The leaf or sub-nest at `path` of stored steps. Ids and positions broadcast.

        Raises:
            OutOfRangeError: if a position is not stored.
        """
        ring = self._ring
        part, handles = ring.record.part(path), as_handles(env_ids, positions)
        indices = [ring.record.indices[leaf] for leaf in part.paths]
        with ring.monitor:
            rows, _ = ring.resolve(*handles, skip_gone=False)
            leaves = [ring.read_leaf(index, rows, self._pins) for index in indices]
        return part.pack(self._deliver(leaves))

    def set_field(self, path: str | None, env_ids: Any, positions: Any, values: Nest) -> None:
        """Overwrites the leaf or sub-nest at `path` of stored steps.

        Ids and positions broadcast, and `values` has that shape before its own. Positions that
        are gone are skipped. Of duplicates, the last wins.
        """
        ring = self._ring
        part, handles = ring.record.part(path), as_handles(env_ids, positions)
        leaves = part.convert(values, handles[0].shape, ring.device)
        shapes = [(handles[0].size, *spec.shape) for spec in part.specs]
        leaves = [leaf.reshape(shape) for leaf, shape in zip(leaves, shapes, strict=True)]
        columns = [ring.columns[ring.record.indices[leaf]] for leaf in part.paths]
        with ring.monitor:
            rows, kept = ring.resolve(*handles, skip_gone=True)
            given = np.arange(rows.size) if kept is None else np.flatnonzero(kept)
            distinct, from_last = np.unique(rows.ravel()[::-1], return_index=True)
            scatter(distinct, columns, leaves, given[::-1][from_last])

    def frozen(self) -> AbstractContextManager[Any]:
        """For a ``with`` block in which other threads and processes wait.

        Inside it `state_dict` copies nothing, so save the result before the block ends.
        """
        monitor: AbstractContextManager[Any] = self._ring.monitor
        return monitor

    def save(self, file: PathLike) -> None:
        """Writes the spec, the parts and the stored steps to one file, for `alfbuf.load`.

        Others wait while the steps are written. The file is replaced only by a whole new one.
        """
        archive.write(Path(file), self._ring, self._describe(self._ring.layout))

    def flush(self) -> None:
        """Returns when every write so far is on the disk. Without `path` it does nothing."""
        if isinstance(self._ring.shared, folder.MappedFile):
            self._ring.shared.flush()  # the bulk, without holding anyone up
            with self._ring.monitor:
                self._ring.shared.flush()

    def _plan(self, layout: Layout) -> Layout:
        """`layout`, with whatever a subclass stores beside the data."""
        return layout

    def _describe(self, layout: Layout) -> dict[str, Any]:
        return {
            "class": self._KIND,
            "name": str(self.name),
            "data_spec": encode_spec(layout.record.spec),
            "num_environments": layout.envs,
            "max_length": layout.max_length,
        }

    def _check_write(self, batch: Nest, env_ids: Any, mode: int) -> tuple[list[Any], Array]:
        return self._ring.check(batch, env_ids, mode)

    def _write(
        self, batch: Nest, env_ids: Any, mode: int, blocking: bool, timeout: float | None
    ) -> bool:
        ring = self._ring
        if not blocking:
            if ring.offer(batch, env_ids, mode) != WRITTEN:
                ring.append(*self._check_write(batch, env_ids, mode))
            return True
        ring.require_shared()
        leaves, ids = self._check_write(batch, env_ids, mode)
        self._require_room(leaves[0].shape[1])

        def attempt() -> bool | None:
            if ring.signals[STOPPED] or ring.signals[SHUT]:
                return False
            return ring.append(leaves, ids, KEEP) == WRITTEN or None

        return bool(ring.wait(attempt, as_timeout(timeout)))

    def _require_room(self, steps: int) -> None:
        if steps > self.max_length:
            raise InvalidValueError(
                f"{steps} steps at once would wait for ever: there is room for {self.max_length}"
            )

    def _some_envs(self, env_ids: Any) -> Any:
        return slice(None) if env_ids is None else as_env_ids(env_ids, self.num_environments)

    def _read(self, rows: Array) -> list[torch.Tensor]:
        return self._deliver(self._ring.read(rows, self._pins))

    def _deliver(self, leaves: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._output is None:
            return leaves
        return [
            leaf.to(self._output, non_blocking=True)
            if self._pins and leaf.is_pinned()
            else to_device(leaf, self._output)
            for leaf in leaves
        ]

    def _as_output(self, array: Array) -> torch.Tensor:
        return to_device(array, self._output or self.device)


def _check_waiting(blocking: bool, timeout: float | None) -> None:
    if timeout is not None and not blocking:
        raise InvalidValueError("a timeout needs blocking=True: without it, the call never waits")
