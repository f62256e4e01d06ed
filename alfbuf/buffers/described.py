"""What every buffer can say of itself."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.module import StoreModule
from alfbuf.formats import folder
from alfbuf.nest.structure import Nest
from alfbuf.store import metadata


@eager
class Described(StoreModule):
    name: str

    @property
    def data_spec(self) -> Nest:
        """The nested spec of one stored step."""
        return self.internals.store.record.spec

    @property
    def metadata(self) -> dict[str, Any]:
        """Facts about the data, such as a frame rate, as JSON values. Changes are stored at once.

        Every process that shares the buffer sees them, and every format keeps them.
        """
        return metadata.read(self.internals.store)

    @metadata.setter
    def metadata(self, value: Mapping[str, Any]) -> None:
        metadata.replace(self.internals.store, value)

    @property
    def device(self) -> torch.device:
        """Where the steps are stored."""
        return self.internals.store.device

    @property
    def output_device(self) -> torch.device:
        """Where outputs go. It follows `to` if the steps have to stay on the host."""
        return self._output or self.internals.store.device

    @property
    def is_shared(self) -> bool:
        """Whether other processes that get this buffer see the same steps."""
        return self.internals.store.is_shared

    @property
    def num_environments(self) -> int:
        """The number of rings."""
        return self.internals.store.envs

    @property
    def max_length(self) -> int | None:
        """How many steps each ring can hold, or None if the rings grow."""
        return self.internals.store.schema.given_sizes[0]

    @property
    def total_size(self) -> int:
        """How many steps are stored, in all envs together. The same as `len`."""
        if self.internals.engine.is_surely_full():
            return self.num_environments * self.internals.store.max_length
        with self.internals.store.cursor_lock:
            return int(self.internals.store.sizes().sum())

    @property
    def nbytes(self) -> int:
        """The size of the storage, with the episode index and the priorities."""
        self._follow_growth()
        return self.internals.store.nbytes + self.internals.engine.own_bytes

    @property
    def max_bytes(self) -> int:
        """The room that compressed, ragged and text fields have now. It is a part of `nbytes`."""
        self._follow_growth()
        return self.internals.store.schema.max_bytes

    @property
    def bytes_in_use(self) -> int:
        """How much of `max_bytes` the stored steps take."""
        with self.internals.store.lock:
            return self.internals.store.bytes.in_use() if self.internals.store.bytes else 0

    @property
    def compression_ratio(self) -> float:
        """How many times smaller the stored values of compressed fields are; 1 without any."""
        with self.internals.store.lock:
            return self.internals.store.bytes.ratio() if self.internals.store.bytes else 1.0

    def _follow_growth(self) -> None:
        with (
            self.internals.store.lock if self.internals.store.can_grow else contextlib.nullcontext()
        ):
            pass

    def __len__(self) -> int:
        return self.total_size

    def extra_repr(self) -> str:
        room = f"{self.max_length:,}" if self.max_length else "any number of"
        # On the host it takes no lock, so that a buffer can be shown while its holder is stuck.
        with (
            contextlib.nullcontext() if self.internals.store.on_host else self.internals.store.lock
        ):
            stored = int(self.internals.store.sizes().sum())
        nbytes = self.internals.store.nbytes + self.internals.engine.own_bytes
        home = "shared" if self.is_shared else f"on {self.device}"
        if self.internals.store.runtime.is_read_only:
            home = "read-only, in place"
        return (
            f"{self.name!r}: {stored:,} of {self.num_environments:,} x {room} steps, "
            f"{nbytes:,} bytes {'on disk' if folder.is_on_disk(self.internals.store) else home}\n"
            f"data_spec={self.data_spec}"
        )
