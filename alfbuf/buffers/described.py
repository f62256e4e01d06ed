"""What every buffer can say of itself."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.module import StoreModule
from alfbuf.engine.interface import Engine
from alfbuf.formats import folder
from alfbuf.nest.structure import Nest
from alfbuf.store import metadata


@eager
class Described(StoreModule):
    name: str
    core_engine: Engine

    @property
    def data_spec(self) -> Nest:
        """The nested spec of one stored step."""
        return self.core_store.record.spec

    @property
    def metadata(self) -> dict[str, Any]:
        """Facts about the data, such as a frame rate, as JSON values. Changes are stored at once.

        Every process that shares the buffer sees them, and every format keeps them.
        """
        return metadata.read(self.core_store)

    @metadata.setter
    def metadata(self, value: Mapping[str, Any]) -> None:
        metadata.replace(self.core_store, value)

    @property
    def device(self) -> torch.device:
        """Where the steps are stored."""
        return self.core_store.device

    @property
    def output_device(self) -> torch.device:
        """Where outputs go. It follows `to` if the steps have to stay on the host."""
        return self._output or self.core_store.device

    @property
    def is_shared(self) -> bool:
        """Whether other processes that get this buffer see the same steps."""
        return self.core_store.is_shared

    @property
    def num_environments(self) -> int:
        """The number of rings."""
        return self.core_store.envs

    @property
    def max_length(self) -> int | None:
        """How many steps each ring can hold, or None if the rings grow."""
        return self.core_store.schema.given_sizes[0]

    @property
    def total_size(self) -> int:
        """How many steps are stored, in all envs together. The same as `len`."""
        if self.core_engine.is_surely_full():
            return self.num_environments * self.core_store.max_length
        with self.core_store.cursor_lock:
            return int(self.core_store.sizes().sum())

    @property
    def nbytes(self) -> int:
        """The size of the storage, with the episode index and the priorities."""
        self._follow_growth()
        return self.core_store.nbytes + self.core_engine.own_bytes

    @property
    def max_bytes(self) -> int:
        """The room that compressed, ragged and text fields have now. It is a part of `nbytes`."""
        self._follow_growth()
        return self.core_store.schema.max_bytes

    @property
    def bytes_in_use(self) -> int:
        """How much of `max_bytes` the stored steps take."""
        with self.core_store.lock:
            return self.core_store.bytes.in_use() if self.core_store.bytes else 0

    @property
    def compression_ratio(self) -> float:
        """How many times smaller the stored values of compressed fields are; 1 without any."""
        with self.core_store.lock:
            return self.core_store.bytes.ratio() if self.core_store.bytes else 1.0

    def _follow_growth(self) -> None:
        with self.core_store.lock if self.core_store.can_grow else contextlib.nullcontext():
            pass

    def __len__(self) -> int:
        return self.total_size

    def extra_repr(self) -> str:
        room = f"{self.max_length:,}" if self.max_length else "any number of"
        # On the host it takes no lock, so that a buffer can be shown while its holder is stuck.
        with contextlib.nullcontext() if self.core_store.on_host else self.core_store.lock:
            stored = int(self.core_store.sizes().sum())
        nbytes = self.core_store.nbytes + self.core_engine.own_bytes
        home = "shared" if self.is_shared else f"on {self.device}"
        return (
            f"{self.name!r}: {stored:,} of {self.num_environments:,} x {room} steps, "
            f"{nbytes:,} bytes {'on disk' if folder.is_on_disk(self.core_store) else home}\n"
            f"data_spec={self.data_spec}"
        )
