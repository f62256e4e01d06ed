"""A field at several steps of its episode: action chunks, and histories."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from alfbuf import nest
from alfbuf.engine.plan import Chunked, Node
from alfbuf.errors import FieldError, InvalidValueError
from alfbuf.limits import MAX_FRAMES
from alfbuf.nest.fields import has_field
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.returns import NStep
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    Transform,
    refuse_order,
    with_fields,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_integers
from alfbuf.store.record import Record, is_within

IS_PAD = "is_pad"
FURTHEST_OFFSET = 2**30


def _as_offsets(name: str, value: Any) -> tuple[int, ...]:
    count = len(value[: MAX_FRAMES + 1]) if isinstance(value, range) else None
    offsets = as_integers(name, value if count is None else value[:count])
    if offsets.ndim != 1 or not 0 < len(offsets) <= MAX_FRAMES:
        raise InvalidValueError(
            f"{name}: expected from 1 to {MAX_FRAMES:,} integers, such as range(16), "
            f"got {value!r:.80}"
        )
    if max(-int(offsets.min()), offsets.max()) > FURTHEST_OFFSET:
        raise InvalidValueError(f"{name} must lie within 2**30 of 0, got {value!r:.80}")
    return tuple(offsets.tolist())


def _as_path(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise FieldError(f"{name}: expected a path such as 'action', got {value!r:.80}")
    return value


@dataclasses.dataclass
class Chunk(PlannedTransform):
    """Gives `field` a new first axis that holds its values at `offsets` from a row.

    Offsets stop at the first and last steps of the row's episode, and so never reach a final row.
    ``batch["is_pad"]`` has a bool ``[len(offsets)]`` at the field's path, true where they stopped.
    """

    field: str
    offsets: Sequence[int]

    keeps_flags = True
    _CHECKS: ClassVar = {"field": _as_path, "offsets": _as_offsets}

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        # A window can begin on a final row, whose chunk comes from the step before it.
        return max(-min(self.offsets), int(episodes.has_final_rows)), max(*self.offsets, 0)

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        Record(spec).part(self.field)
        size = len(self.offsets)

        def chunked(leaf: TensorSpec) -> TensorSpec:
            return leaf.replace(shape=(size, *leaf.shape))

        spec = nest.transform_nest(spec, self.field, lambda part: nest.map_structure(chunked, part))
        if not has_field(spec, IS_PAD):
            spec = with_fields(self, spec, {IS_PAD: {}})
        mask = TensorSpec((size,), torch.bool)
        return nest.transform_nest(spec, IS_PAD, lambda masks: _with(masks, self.field, mask))

    def lower(self, source: Source, stage: Stage) -> Source:
        offsets, takes_last = tuple(self.offsets), not stage.episodes.has_final_rows

        def chunked(path: str) -> Node:
            if path == f"{IS_PAD}.{self.field}":
                return Chunked(None, offsets, takes_last)
            is_own = is_within(path, self.field)
            return Chunked(source(path), offsets, takes_last) if is_own else source(path)

        return chunked

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        if isinstance(later, Chunk):
            if self._overlaps(later.field):
                raise InvalidValueError(f"{self.field!r} and {later.field!r} overlap: chunk one")
        elif isinstance(later, NStep):
            _, *roles = dataclasses.astuple(episodes)
            if any(map(self._overlaps, roles)):
                raise InvalidValueError(
                    f"NStep needs {self.field!r} as it is, so it cannot be chunked. For a history "
                    "of observations that reaches the next one, use FrameStack"
                )
        elif isinstance(later, PlannedTransform):
            raise refuse_order(self, later, "it works on single steps")

    def _overlaps(self, path: str | None) -> bool:
        return path is not None and (is_within(path, self.field) or is_within(self.field, path))


def _with(masks: Nest, path: str, mask: TensorSpec) -> Nest:
    """Nested dicts, with `mask` at `path`."""
    key, _, rest = path.partition(".")
    if not isinstance(masks, dict) or (key in masks and not rest):
        raise FieldError(f"Chunk adds to {IS_PAD!r}, which the record has already")
    return masks | {key: _with(masks.get(key, {}), rest, mask) if rest else mask}
