"""The mean, spread, range and quantiles of stored fields, from a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from alfbuf.buffers.numbering import NumberedAnchors
from alfbuf.byte_specs import is_object
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.interface import Engine
from alfbuf.engine.plan import AnchorRule
from alfbuf.engine.reading import read_rows
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError
from alfbuf.nest.structure import Nest
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_fraction, widen_bfloat16
from alfbuf.store.record import Record
from alfbuf.store.selection import Fields, Selection, select
from alfbuf.store.tensors import as_array, refuse_capture
from alfbuf.system.memory import Array

_NUMBERS_AT_ONCE = 2**17  # so that they stay in the cache as float64
_SAMPLE_BYTES = 2**26
_MOST_SAMPLED_ROWS = 2**20


class FieldStatistics(NamedTuple):
    """What `statistics` gives for a leaf. The last five are float64, in the leaf's shape.

    NaN and infinite values are left out. A number that has no other values gets NaN.

    Attributes:
        count: the steps that were read, as an int64 with no axes.
        mean: over those steps.
        std: the standard deviation, with no correction, as in NumPy.
        min: the least value.
        max: the largest value.
        quantiles: with one more axis in front, for those that were asked for.
    """

    count: torch.Tensor  # type: ignore[assignment]
    mean: torch.Tensor
    std: torch.Tensor
    min: torch.Tensor
    max: torch.Tensor
    quantiles: torch.Tensor


torch.serialization.add_safe_globals(
    [FieldStatistics]
)  # so that a model's checkpoint can hold them


def statistics_of(
    engine: Engine, fields: Fields, quantiles: Sequence[float], rows: Array | None = None
) -> Nest:
    """As `RingBuffer.statistics`. If given, `rows` are the only ones, as `ValidAnchors.runs`'s."""
    refuse_capture()
    store = engine.store
    chosen = _real_fields(store.record, fields)
    if isinstance(quantiles, str) or not np.iterable(quantiles):
        raise InvalidValueError(f"quantiles: expected a list of fractions, got {quantiles!r:.80}")
    fractions = np.array([as_fraction("a quantile", each) for each in quantiles])
    with store.lock_when_no_write_is_open():
        has_final_rows = bool(store.schema.endings and store.index.final_rows)
        valid = ValidAnchors(engine, AnchorRule(must_be_step=has_final_rows))
        steps = NumberedAnchors(valid.runs(rows))

    found = []
    # One leaf after another, so that each has all the room for its sample.
    for leaf, spec in zip(chosen.leaves, chosen.specs, strict=True):
        moments = _Moments(spec.numel)
        sample = _Sample(steps.count, spec)
        for values in _chunks(engine, valid, steps, leaf):
            moments.add(values)
            if len(fractions):
                sample.add(values)
        if not moments.rows:
            raise NotEnoughDataError("statistics needs a stored step, and there is none")
        cuts = sample.quantiles(fractions).reshape(len(fractions), *spec.shape)
        del sample
        figures = [each.reshape(spec.shape) for each in moments.figures()]
        arrays = [np.array(moments.rows, np.int64), *figures, cuts]
        found.append(FieldStatistics(*map(torch.from_numpy, arrays)))
    return chosen.pack(found)


def _real_fields(record: Record, fields: Fields) -> Selection:
    """Those that a caller names, or else all that hold real numbers."""
    chosen = select(record, fields)
    others = [
        path
        for path, spec in zip(chosen.paths, chosen.specs, strict=True)
        if is_object(spec) or spec.dtype.is_complex
    ]
    if others and (fields is not None or others == chosen.paths):
        raise DTypeError(f"statistics takes real numbers, and {others} are text, ragged or complex")
    if not others:
        return chosen
    return select(record, [path for path in chosen.paths if path not in others])


def _chunks(
    engine: Engine, valid: ValidAnchors, steps: NumberedAnchors, leaf: int
) -> Iterator[Array]:
    """A leaf's values as ``[rows, numbers]``, without the steps that have gone meanwhile."""
    spec = engine.store.record.specs[leaf]
    rows_at_once = max(_NUMBERS_AT_ONCE // max(spec.numel, 1), 4)
    for first in range(0, steps.count, rows_at_once):
        numbers = np.arange(first, min(first + rows_at_once, steps.count), dtype=np.int64)
        env_ids, positions = steps.at(engine, numbers)
        with engine.store.lock:
            is_there = valid.holds(env_ids, positions)
            if not is_there.any():
                continue
            (rows,) = read_rows(engine, [leaf], env_ids[is_there], positions[is_there])
        values = as_array(rows).reshape(len(rows), spec.numel)
        yield widen_bfloat16(values) if spec.dtype is torch.bfloat16 else values


class _Moments:
    """For each number of a leaf: the count, mean, sum of squared deviations and range so far."""

    def __init__(self, size: int) -> None:
        self.rows = 0
        self._counts, self._means, self._squares = np.zeros((3, size))
        self._lows = np.full(size, np.nan)
        self._highs = np.full(size, np.nan)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, rows: Array) -> None:
        """Counts ``[rows, numbers]``, by the rule of Chan, Golub and LeVeque."""
        self.rows += len(rows)
        # NumPy reduces quickly only if the longer axis is the inner one.
        order = "F" if len(rows) > rows.shape[1] else "C"
        width = max(4 * _NUMBERS_AT_ONCE // len(rows), 1)
        for first in range(0, rows.shape[1], width):
            some = slice(first, first + width)
            self._add_numbers(rows[:, some].astype(np.float64, order), some)  # type: ignore[call-overload]

    def _add_numbers(self, values: Array, some: slice) -> None:
        more: Array | int = len(values)
        is_left_out: Array | bool = False
        sums = values.sum(0)
        if has_gaps := not np.isfinite(sums).all():
            is_left_out = ~np.isfinite(values)
            values[is_left_out] = np.nan
            more = len(values) - np.sum(is_left_out, 0)
            sums = np.nansum(values, 0)
        np.fmin(self._lows[some], np.fmin.reduce(values), out=self._lows[some])
        np.fmax(self._highs[some], np.fmax.reduce(values), out=self._highs[some])

        means = sums / np.maximum(more, 1)
        values -= means
        if has_gaps:
            values[is_left_out] = 0
        shifts = means - self._means[some]
        shares = more / np.maximum(self._counts[some] + more, 1)
        self._squares[some] += np.einsum("rn,rn->n", values, values)
        self._squares[some] += shifts * shares * self._counts[some] * shifts
        self._means[some] += shifts * shares
        self._counts[some] += more

    @np.errstate(invalid="ignore")
    def figures(self) -> list[Array]:
        """The mean, the standard deviation, the least and the largest."""
        means = np.where(self._counts > 0, self._means, np.nan)
        return [means, np.sqrt(self._squares / self._counts), self._lows, self._highs]


class _Sample:
    """All of `total` rows if they fit, or else one at random from each of so many equal parts."""

    def __init__(self, total: int, spec: TensorSpec) -> None:
        row_bytes = spec.numel * (4 if spec.dtype is torch.bfloat16 else spec.dtype.itemsize)
        size = min(total, _MOST_SAMPLED_ROWS, max(_SAMPLE_BYTES // max(row_bytes, 1), 1))
        self._anchor_infos = np.arange(size, dtype=np.int64)
        if size < total:
            offsets = np.random.default_rng(0).integers(total, size=size)  # so that ranks agree
            self._anchor_infos = (self._anchor_infos * total + offsets) // size
        self._values: Array = np.empty((spec.numel, 0))
        self._rows_seen = 0
        self._rows_kept = 0

    def add(self, rows: Array) -> None:
        if not self._rows_seen:
            self._values = np.empty((rows.shape[1], len(self._anchor_infos)), rows.dtype)
        stop = int(self._anchor_infos.searchsorted(self._rows_seen + len(rows)))
        picked = rows[self._anchor_infos[self._rows_kept : stop] - self._rows_seen]
        if picked.dtype.kind == "f":
            picked[np.isinf(picked)] = np.nan  # which sorts last
        self._values[:, self._rows_kept : stop] = picked.T
        self._rows_seen += len(rows)
        self._rows_kept = stop

    def quantiles(self, fractions: Array) -> Array:
        """``[len(fractions), numbers]``, interpolated as NumPy's are by default."""
        found = np.full((len(fractions), len(self._values)), np.nan)
        width = max(_NUMBERS_AT_ONCE // max(self._rows_kept, 1), 1)
        for first in range(0, len(self._values) if self._rows_kept else 0, width):
            values = np.sort(self._values[first : first + width, : self._rows_kept])
            lasts = np.maximum(np.count_nonzero(values == values, axis=1) - 1, 0)
            places = fractions[:, None] * lasts
            numbers = np.arange(len(values), dtype=np.int64)
            below, above = (
                values[numbers, index.astype(np.int64)].astype(np.float64)
                for index in (np.floor(places), np.ceil(places))
            )
            found[:, first : first + width] = below + (above - below) * (places % 1)
        return found
