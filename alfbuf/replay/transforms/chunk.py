"""`Chunk`, which gives a field at several steps of its episode, for action chunks and histories."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import torch

from alfbuf import nest
from alfbuf.engine.plan import Chunked, Node
from alfbuf.errors import FieldError, InvalidValueError
from alfbuf.limits import MAX_FRAMES
from alfbuf.nest.fields import has_field
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import built_in
from alfbuf.replay.transforms.returns import NStep
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    Transform,
    as_path,
    with_axis,
    with_fields,
    wrong_order_error,
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_integers
from alfbuf.store.record import Record

_IS_PAD = "is_pad"
_MAX_OFFSET = 2**30


def _as_offsets(name: str, value: object) -> tuple[int, ...]:
    # A huge range must not be made into an array only to be refused.
    shortened = value[: MAX_FRAMES + 1] if isinstance(value, range) else value
    offsets = as_integers(name, shortened)
    if offsets.ndim != 1 or not 0 < len(offsets) <= MAX_FRAMES:
        raise InvalidValueError(
            f"{name}: expected from 1 to {MAX_FRAMES:,} integers, such as range(16), "
            f"got {value!r:.80}"
        )
    if offsets.min() < -_MAX_OFFSET or offsets.max() > _MAX_OFFSET:
        raise InvalidValueError(f"{name} must lie within 2**30 of 0, got {value!r:.80}")
    return tuple(offsets.tolist())


@built_in
@dataclasses.dataclass
class Chunk(PlannedTransform):
    """Gives a field a new first axis that holds its values at some offsets from a row.

    Offsets stop at the first and last steps of the row's episode, so they never reach a final row.
    ``batch["is_pad"]`` has bools ``[len(offsets)]`` at the field's path, true where they stopped.

    Args:
        field: the path of the field. Each of its leaves gets the shape ``[len(offsets), *shape]``.
        offsets: the steps to read, counted from the row. ``range(8)`` gives its own value and the
            next seven, and a negative offset gives an earlier one.

    Raises:
        FieldError: if `field` is not a path.
        InvalidValueError: if there are no offsets, too many, or one that is beyond 2**30.
    """

    field: str
    offsets: Sequence[int]

    keeps_flags = True
    _CHECKS: ClassVar = {"field": as_path, "offsets": _as_offsets}

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        # A window can begin on a final row, whose chunk comes from the step before it.
        least_behind = 1 if episodes.has_final_rows else 0
        behind = max(-min(self.offsets), least_behind)
        ahead = max(max(self.offsets), 0)
        return behind, ahead

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        size = len(self.offsets)
        spec = with_axis(record, record.part(self.field).paths, size)
        if not has_field(spec, _IS_PAD):
            spec = with_fields(self, spec, {_IS_PAD: {}})
        mask = TensorSpec((size,), torch.bool)
        return nest.transform_nest(spec, _IS_PAD, lambda masks: _with_mask(masks, self.field, mask))

    def to_nodes(self, source: Source, stage: Stage) -> Source:
        offsets = tuple(self.offsets)
        takes_last = not stage.episodes.has_final_rows
        paths = set(stage.record.part(self.field).paths)

        def node(path: str) -> Node:
            if path == f"{_IS_PAD}.{self.field}":
                return Chunked(None, offsets, takes_last)  # With no source, it gives the mask.
            if path in paths:
                return Chunked(source(path), offsets, takes_last)
            return source(path)

        return node

    def check_followed_by(self, later: Transform, episodes: Episodes) -> None:
        if isinstance(later, PlannedTransform) and not isinstance(later, Chunk | NStep):
            raise wrong_order_error(self, later, "it works on single steps")


def _with_mask(masks: Nest, path: str, mask: TensorSpec) -> Nest:
    """Returns the nested dicts `masks`, which are the spec of "is_pad", with `mask` at `path`.

    A flat spec can have both the leaves ``action`` and ``action.joint``. The first one's mask
    cannot also be the dict that holds the second's, so these two lie side by side, under flat keys.
    """
    if not isinstance(masks, dict) or isinstance(masks.get(path), TensorSpec):
        raise FieldError(f"Chunk adds to {_IS_PAD!r}, which the record has already")
    key, _, rest = path.partition(".")
    inner = masks.get(key, {})
    if not isinstance(inner, dict):  # `key` has a mask of its own already.
        return masks | {path: mask}
    if rest:
        return masks | {key: _with_mask(inner, rest, mask)}
    flattened = {f"{key}.{name}": item for name, item in inner.items()}
    return masks | {key: mask} | flattened
