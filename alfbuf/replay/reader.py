"""From anchors to a batch: laying out windows, and reading them through the transforms."""

from collections.abc import Sequence

import numpy as np
import torch

from alfbuf import kernels
from alfbuf.buffers.inputs import as_integers
from alfbuf.buffers.record import Record
from alfbuf.buffers.ring import Ring
from alfbuf.errors import DTypeError, FieldError, InvalidValueError, ShapeError
from alfbuf.kernels.protocol import BEGIN, STOP, Array
from alfbuf.kernels.tensors import assign, dense_copy
from alfbuf.replay.anchors import UNBOUNDED, Window
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.transform import HERE, Read, Rows, Transform


class Plan:
    """What a list of transforms makes of a record, checked once.

    Attributes:
        output: the record that a batch is made of.
        before: how far they reach behind a row, together.
        after: and ahead.
    """

    def __init__(
        self, record: Record, episodes: Episodes | None, transforms: Sequence[Transform]
    ) -> None:
        spec, before, after = record.spec, 0.0, 0.0
        for index, transform in enumerate(transforms):
            if not isinstance(transform, Transform):
                raise InvalidValueError(f"expected a Transform, got {transform!r}")
            if episodes is None:
                raise needs_episodes(type(transform).__name__)
            transform.check_order(transforms[:index], episodes)
            spec = transform.output_spec(spec, episodes)
            behind, ahead = transform.reach(episodes)
            if not (behind >= 0 and ahead >= 0):
                raise InvalidValueError(f"{transform!r} has a negative reach: {behind, ahead}")
            before, after = before + behind, after + ahead
        self.episodes, self.transforms, self.output = episodes, transforms, Record(spec)
        self.before, self.after = int(min(before, UNBOUNDED)), int(min(after, UNBOUNDED))
        self.keeps_flags = all(transform.keeps_flags for transform in transforms)


def needs_episodes(what: str) -> InvalidValueError:
    return InvalidValueError(f"{what} needs to know where episodes end: pass episodes=")


def window_rows(
    ring: Ring, episodes: Episodes | None, window: Window, picks: Array
) -> tuple[Array, Array, Array | None]:
    """Env ids and positions ``[..., B, burn_in + T]``, and which are not padding, if some may be.

    Padding stands at its anchor's position.
    """
    anchors = picks[1][..., None]
    positions = anchors + np.arange(-window.burn_in, window.length)
    env_ids = picks[0][..., None].repeat(positions.shape[-1], axis=-1)
    if window.boundary != "pad" or episodes is None:
        return env_ids, positions, None
    bounds = episodes.bounds(ring.state, picks[0], picks[1])[..., None]
    is_real = (bounds[BEGIN] <= positions) & (positions < bounds[STOP])
    return env_ids, np.where(is_real, positions, anchors), is_real


def zero_padding(leaves: list[torch.Tensor], is_real: Array | None) -> list[torch.Tensor]:
    if is_real is None:
        return leaves
    is_padding = ~is_real
    return [assign(leaf, is_padding, None) for leaf in leaves]


def read_transformed(
    ring: Ring,
    plan: Plan,
    rows: Rows,
    own_rows: Array,
    rng: np.random.Generator,
    pinned: bool,
) -> list[torch.Tensor]:
    """The leaves of `plan.output` for `rows`, which are stored at `own_rows`, in that shape."""
    read = _stored(ring, rows, own_rows.ravel(), pinned)
    for transform in plan.transforms:
        read = transform.bind(read, rows, rng)
        if not transform._is_built_in():
            read = _unshared(read)
    leaves, outer = [], (own_rows.size, 1)
    for path, spec in zip(plan.output.paths, plan.output.specs, strict=True):
        leaf = read(path, HERE)
        if leaf.shape != outer + spec.shape or leaf.dtype is not spec.dtype:
            raise ShapeError(
                f"field {path!r}: output_spec promises {spec.dtype} of shape {outer + spec.shape}, "
                f"and the transforms gave {leaf.dtype} of shape {tuple(leaf.shape)}"
            )
        leaves.append(
            leaf.squeeze(1) if own_rows.ndim == 1 else leaf.reshape(own_rows.shape + spec.shape)
        )
    return leaves


def _stored(ring: Ring, rows: Rows, own_rows: Array, pinned: bool) -> Read:
    indices, here = ring.record.indices, own_rows[:, None]

    def read(path: str, offsets: Array) -> torch.Tensor:
        if path not in indices:
            raise FieldError(f"read needs the path of a leaf, got {path!r}; there are {[*indices]}")
        if offsets is HERE:
            return ring.read_leaf(indices[path], here, pinned)
        offsets = as_integers("offsets", offsets)
        if offsets.ndim != 2 or len(offsets) not in (1, len(own_rows)):
            raise ShapeError(f"offsets are [{len(own_rows)}, k] or [1, k], got {offsets.shape}")
        nearby = np.empty((len(own_rows), offsets.shape[1]), np.int64)
        kernels.nearby_rows(own_rows, rows._edges, offsets, ring.max_length, nearby)
        return ring.read_leaf(indices[path], nearby, pinned)

    return read


def _unshared(read: Read) -> Read:
    """Later steps write in place, which an expanded tensor, or one that is kept, would not bear."""

    def read_copy(path: str, offsets: Array) -> torch.Tensor:
        if not isinstance(values := read(path, offsets), torch.Tensor):
            raise DTypeError(f"field {path!r}: a transform gave {type(values)}, not a tensor")
        return dense_copy(values)

    return read_copy
