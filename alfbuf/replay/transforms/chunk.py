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
    with_axis,
    with_fields,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_integers
from alfbuf.store.record import Record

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
        record = Record(spec)
        size = len(self.offsets)
        spec = with_axis(record, record.part(self.field).paths, size)
        if not has_field(spec, IS_PAD):
            spec = with_fields(self, spec, {IS_PAD: {}})
        mask = TensorSpec((size,), torch.bool)
        return nest.transform_nest(spec, IS_PAD, lambda masks: _with(masks, self.field, mask))

    def lower(self, source: Source, stage: Stage) -> Source:
        offsets = tuple(self.offsets)
        takes_last = not stage.episodes.has_final_rows
        own = set(stage.record.part(self.field).paths)

        def chunked(path: str) -> Node:
            if path == f"{IS_PAD}.{self.field}":
                return Chunked(None, offsets, takes_last)
            return Chunked(source(path), offsets, takes_last) if path in own else source(path)

        return chunked

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        if isinstance(later, PlannedTransform) and not isinstance(later, Chunk | NStep):
            raise refuse_order(self, later, "it works on single steps")


def _with(masks: Nest, path: str, mask: TensorSpec) -> Nest:
    """Nested dicts, with `mask` at `path`.

    A mask cannot be a dict too. So those of ``action`` and ``action.joint`` lie side by side.
    """
    if not isinstance(masks, dict) or isinstance(masks.get(path), TensorSpec):
        raise FieldError(f"Chunk adds to {IS_PAD!r}, which the record has already")
    key, _, rest = path.partition(".")
    inner = masks.get(key, {})
    if not isinstance(inner, dict):
        return masks | {path: mask}
    if rest:
        return masks | {key: _with(inner, rest, mask)}
    return masks | {key: mask} | {f"{key}.{name}": item for name, item in inner.items()}
