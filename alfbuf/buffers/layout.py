"""What a buffer stores, and where each array lies in its one block of memory."""

import enum
from typing import NamedTuple

import torch

from alfbuf.buffers.inputs import as_count, as_length
from alfbuf.buffers.record import Record
from alfbuf.errors import StructureError
from alfbuf.kernels.protocol import CURSORS, HEADER_BYTES, monitor_bytes
from alfbuf.specs import TensorSpec

FORMAT_VERSION = 1
DATA, STATE = "data|", "state|"
_ALIGNMENT = 64


class Kind(enum.Enum):
    """How an array is indexed and saved."""

    WHOLE = enum.auto()
    CONSTANT = enum.auto()  # saved, and a load must bring the same value
    BY_POSITION = enum.auto()  # [envs, max_length, ...], a ring like the data
    BY_EPISODE = enum.auto()  # likewise, with the episode's number in place of a position
    CACHE = enum.auto()  # shared between processes, never saved


class Slot(NamedTuple):
    """An array that the buffer keeps beside the data, for itself or for a part.

    Attributes:
        spec: of the whole array; of one item if it is a ring.
        fill: for a ring that writers may give values for, the slot that holds the default.
    """

    spec: TensorSpec
    kind: Kind = Kind.WHOLE
    initial: float = 0
    fill: str | None = None


class Flags(NamedTuple):
    """The fields that end an episode, as in `protocol.Tagging`."""

    terminated: int
    truncated: int
    final_rows: bool
    unchecked_flags: bool


class Place(NamedTuple):
    offset: int
    spec: TensorSpec
    kind: Kind

    @property
    def is_ring(self) -> bool:
        return self.kind in (Kind.BY_POSITION, Kind.BY_EPISODE)

    @property
    def nbytes(self) -> int:
        return self.spec.numel * self.spec.dtype.itemsize


def integers(*shape: int) -> TensorSpec:
    return TensorSpec(shape, torch.int64)


class Layout:
    """The plan of a ring's block: the monitor with the cursors, the slots, then the data.

    Attributes:
        places: every array, by its key in a state_dict.
        data_keys: the keys of the record's leaves.
        state_bytes: the size of the block without the data.
    """

    def __init__(
        self,
        record: Record,
        envs: int,
        max_length: int,
        slots: dict[str, Slot] | None = None,
        flags: Flags | None = None,
    ) -> None:
        if not record.paths:
            raise StructureError("data_spec has no fields")
        self.record, self.flags = record, flags
        self.envs = as_count("num_environments", envs)
        self.max_length = as_length("max_length", max_length)
        self.slots = {
            "version": Slot(integers(), Kind.CONSTANT, FORMAT_VERSION),
            "generator": Slot(integers(6)),  # Philox's counter and key
            "signals": Slot(integers(3), Kind.CACHE),
            "horizon": Slot(integers(self.envs), Kind.CACHE),  # the furthest end before a load
            **(slots or {}),
        }
        self.data_keys = [
            DATA + path.replace("%", "%25").replace("|", "%7C").replace(".", "|")
            for path in record.paths
        ]
        cursors = Place(HEADER_BYTES, integers(CURSORS, self.envs), Kind.WHOLE)
        self.places = {STATE + "cursors": cursors}
        self.total_bytes = self.monitor_bytes = monitor_bytes(CURSORS * self.envs)
        for name, slot in self.slots.items():
            self._place(STATE + name, slot.spec, slot.kind)
        self.state_bytes = self.total_bytes
        for key, spec in zip(self.data_keys, record.specs, strict=True):
            self._place(key, spec, Kind.BY_POSITION)

    @property
    def saved(self) -> dict[str, Place]:
        return {key: place for key, place in self.places.items() if place.kind is not Kind.CACHE}

    def _place(self, key: str, spec: TensorSpec, kind: Kind) -> None:
        place = Place(self.total_bytes + -self.total_bytes % _ALIGNMENT, spec, kind)
        outer = (self.envs, self.max_length) if place.is_ring else ()
        self.places[key] = place = place._replace(spec=TensorSpec(outer + spec.shape, spec.dtype))
        self.total_bytes = place.offset + place.nbytes
