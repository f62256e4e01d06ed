"""What a transform must do, and what it is told."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from alfbuf.buffers.record import Record
from alfbuf.buffers.ring import Ring
from alfbuf.errors import FieldError, InvalidValueError, StructureError
from alfbuf.kernels.protocol import BEGIN, IS_CLOSED, IS_TERMINATED, STEPS_STOP, STOP, Array
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import Part

Read: TypeAlias = Callable[[str, Array], torch.Tensor]

HERE = np.zeros((1, 1), np.int64)
HERE.flags.writeable = False


class Rows:
    """The N rows of one batch: its anchors, or all the rows of its windows, one after another.

    Its attributes are NumPy arrays ``[N]``, and must not be changed.

    Attributes:
        env_ids: of the rows.
        positions: of the rows.
        first: the offset, at most 0, of the first stored row of each row's episode.
        last: the offset of its last stored row, which may be a final row.
        steps: the stored steps from each row on, itself included; 0 on a final row.
        episodes: the buffer's `Episodes`.
        width: the rows in each window; 1 for single steps.
        burn_in: the index of the anchor in each window.
    """

    def __init__(
        self,
        ring: Ring,
        episodes: Episodes,
        env_ids: Array,
        positions: Array,
        bounds: Array,
        width: int,
        burn_in: int,
        keeps_flags: bool,
    ) -> None:
        self.episodes, self.width, self.burn_in = episodes, width, burn_in
        self.env_ids, self.positions = env_ids, positions
        offsets = bounds[: STEPS_STOP + 1] - positions
        self.first, self.last, self.steps = offsets[BEGIN], offsets[STOP], offsets[STEPS_STOP]
        np.maximum(self.first, ring.start[env_ids] - positions, out=self.first)
        self.last -= 1
        self._edges = offsets[: STOP + 1]
        self._ring, self._bounds, self._keeps_flags = ring, bounds, keeps_flags

    def clip(self, offsets: Array) -> Array:
        """`offsets` as ``[N, k]``, stopped at the edges of each row's episode, as reads are."""
        clipped: Array = np.maximum(offsets, self.first[:, None])
        np.minimum(clipped, self.last[:, None], out=clipped)
        return clipped

    def read_next(self, read: Read, path: str, offsets: Array) -> torch.Tensor:
        """A leaf of the observation that followed the steps at `offsets`, in any layout."""
        if self.episodes.has_final_rows:
            return read(path, offsets + 1)
        return read(self.episodes.next_path(path) or path, offsets)

    # The rest serves the built-in transforms, and is no part of the contract.

    @property
    def _record(self) -> Record:
        return self._ring.record

    @property
    def _ends_terminated(self) -> Array | None:
        """Whether each episode's last step terminated. None if a transform may say otherwise."""
        return self._bounds[IS_TERMINATED] != 0 if self._keeps_flags else None

    @property
    def _lacks_final_observation(self) -> Array:
        lacks: Array = (self._bounds[IS_CLOSED] != 0) & (self.steps > self.last)
        return lacks & self.episodes.has_final_rows


class Transform(Part, abc.ABC):
    """Changes what is read at an anchor. Subclass it to write your own.

    Attributes:
        keeps_flags: set it to True if the transform never changes `terminated`. Later ones then
            need not read that field.
    """

    keeps_flags: bool = False

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        """The most rows behind and ahead of a row that it reads; `math.inf` for a whole episode.

        An anchor is valid only if that much is stored, or its episode's edge is. The reaches of
        a buffer's transforms add up.
        """
        return 0, 0

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        """The spec of a row after this transform, given the one before it."""
        return spec

    def check_order(self, before: Sequence["Transform"], episodes: Episodes) -> None:
        """Raises if this transform would be wrong after those listed `before` it."""
        for earlier in before:
            earlier._check_followed_by(self, episodes)

    @abc.abstractmethod
    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        """Wraps the reader of the transforms before it, for one batch, under the buffer's lock.

        ``read(path, offsets)`` takes the path of a leaf and int64 offsets ``[N, k]`` or
        ``[1, k]`` from the rows. It gives a new tensor ``[N, k, *shape]``. Offsets stop at the
        edges of each row's episode.
        """

    def _check_followed_by(self, later: "Transform", episodes: Episodes) -> None:
        """Raises if `later` would be wrong after this transform."""


def refuse_order(earlier: Transform, later: Transform, reason: str) -> InvalidValueError:
    first, second = type(later).__name__, type(earlier).__name__
    return InvalidValueError(f"list {first} before {second} in transforms: {reason}")


def with_fields(transform: Transform, spec: Nest, fields: dict[str, Any]) -> Nest:
    name = type(transform).__name__
    if not isinstance(spec, dict):
        raise StructureError(f"{name} adds {[*fields]}, so data_spec must be a dict")
    if taken := sorted(fields.keys() & spec.keys()):
        raise FieldError(f"{name} adds {taken}, which the record has already")
    return spec | fields


def check_next_observation(record: Record, episodes: Episodes, field: str) -> None:
    """Raises unless the next observation is stored with a twin of `field`, if it has to be."""
    twin = episodes.next_path(field)
    if episodes.has_final_rows or twin is None:
        return
    episodes.field(record, "next_observation")
    record.require_alike(field, twin)
