"""From a list of transforms and the arguments of `get_batch` to a plan."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.byte_specs import RaggedSpec, TextSpec, uncompressed
from alfbuf.engine.byte_fields import present
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.engine.plan import UNBOUNDED, AnchorRule, Check, Column, Node, Plan, Window, spec_of
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, ShapeError
from alfbuf.nest.structure import Nest, children, is_nested, with_children
from alfbuf.ragged import Ragged
from alfbuf.replay.episodes import Episodes, needs_episodes
from alfbuf.replay.transforms import own
from alfbuf.replay.transforms.map import Map
from alfbuf.replay.transforms.overlaps import check_overlap
from alfbuf.replay.transforms.returns import EpisodeReturn, NStep
from alfbuf.replay.transforms.transform import PlannedTransform, Source, Stage, Transform, source_of
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count, as_length
from alfbuf.store.objects import is_text
from alfbuf.store.record import Record
from alfbuf.store.selection import select
from alfbuf.store.tensors import move_all

BOUNDARIES = ("cross", "within", "pad")


class Pipeline:
    """What a list of transforms makes of a record, checked once.

    Attributes:
        output: the record that a batch is made of, before `finish`.
        before: how far the transforms reach behind a row, together.
        after: and ahead.
        needs_ending: the first transform, if any, that would be wrong in a cut episode.
        final_rows: as in `Window`.
        needs_host: the first transform, if any, that has to know a batch's rows on the host.
    """

    def __init__(
        self, record: Record, episodes: Episodes | None, transforms: Sequence[Transform]
    ) -> None:
        source = source_of({path: Column(leaf) for path, leaf in record.indices.items()})
        record = Record(record.pack(map(uncompressed, record.specs)))
        stored = record.specs
        self._episodes = episodes
        self._relabelling = None
        self._last: list[Map] = []
        self._terminated: Node | None = None
        self._checks: list[Check] = []
        self.needs_host = next(
            (each for each in transforms if getattr(each, "needs_host", 0)), None
        )
        self._sums_whole_episodes = any(isinstance(each, EpisodeReturn) for each in transforms)
        self.needs_ending: Transform | None = None
        before = 0.0
        after = 0.0
        keeps_flags = True
        for index, transform in enumerate(transforms):
            if not isinstance(transform, Transform):
                raise InvalidValueError(f"expected a Transform, got {transform!r}")
            if isinstance(transform, Map):
                self._last.append(transform)
                continue
            if episodes is None:
                raise needs_episodes(type(transform).__name__)
            transform.check_order(transforms[:index], episodes)
            stage = Stage(record, episodes, keeps_flags)
            for earlier in transforms[:index]:
                check_overlap(earlier, transform, stage)
            record = Record(transform.output_spec(record.spec, episodes))
            if isinstance(transform, PlannedTransform) and transform.is_as_planned():
                source = transform.lower(source, stage)
                self._relabelling = transform.relabelling() or self._relabelling
            else:
                record, source, checks = own.lower(transform, source, stage, record)
                self._checks += checks
            source = source_of({path: source(path) for path in record.paths})
            _check_promise(transform, record, source, stored)
            behind, ahead = transform.reach(episodes)
            if not (behind >= 0 and ahead >= 0):
                raise InvalidValueError(f"{transform!r} has a negative reach: {behind, ahead}")
            before = before + behind
            after = after + ahead
            if ahead == math.inf and not transform.takes_cut_episodes and self.needs_ending is None:
                self.needs_ending = transform
            keeps_flags = keeps_flags and transform.keeps_flags
            # The flag that NStep gives is that of a later row, so it ends no episode at this one.
            may_end = not (transform.keeps_flags or isinstance(transform, NStep))
            if may_end and own.has_flag(record, episodes):
                self._terminated = source(episodes.terminated)
        self.final_rows = episodes is not None and (
            episodes.has_final_rows
            or (not episodes.stores_next and any(each.reads_next for each in transforms))
        )
        self.output = record
        self._nodes = [*map(source, record.paths)]
        self.before = int(min(before, UNBOUNDED))
        self.after = int(min(after, UNBOUNDED))

    def finish(self, batch: Nest) -> Nest:
        """Applies the transforms that take a whole batch."""
        for transform in self._last:
            batch = transform.apply(batch)
        return batch

    def finished_spec(self, device: torch.device, fields: Any = None) -> Nest:
        """The spec of a row after `finish`, which is shown two rows of zeros to find it."""
        chosen = select(self.output, fields)
        if not self._last:
            return chosen.pack(chosen.specs)
        arrays, leaves = OutputAllocator(chosen.specs).make((2,), False)
        for array in arrays:
            array[...] = b"" if array.dtype.hasobject else 0
        zeros = [present(*pair, device) for pair in zip(chosen.specs, leaves, strict=True)]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return _spec_of_a_row(self.finish(chosen.pack(move_all(zeros, device))))

    def plan(
        self,
        envs: int,
        max_length: int,
        length: Any = None,
        boundary: Any = "cross",
        burn_in: Any = 0,
        groups: Any = None,
        fields: Any = None,
    ) -> Plan:
        """Checks the arguments of `get_batch`. The plan draws uniformly."""
        rows = 1 if length is None else as_length("batch_length", length)
        window = Window(rows, as_count("burn_in", burn_in, 0, 2**30), boundary, self.final_rows)
        if boundary not in BOUNDARIES:
            raise InvalidValueError(f"boundary must be one of {BOUNDARIES}, got {boundary!r}")
        if boundary != "cross" and self._episodes is None:
            raise needs_episodes(f"boundary={boundary!r}")
        if window.burn_in and length is None:
            raise InvalidValueError("burn_in needs a batch_length")
        if boundary != "pad" and window.burn_in + rows > max_length:
            raise NotEnoughDataError(
                f"a window of {window.burn_in + rows} rows can never fit max_length={max_length}"
            )
        count = 1 if groups is None else as_count("groups", groups)
        if envs % count:
            raise InvalidValueError(f"groups={count} does not divide {envs} envs evenly")
        rule = AnchorRule.of(
            window, self.before, self.after, bars_cut=self.needs_ending is not None
        )
        chosen = select(self.output, fields)
        nodes = [self._nodes[leaf] for leaf in chosen.leaves]
        return Plan(
            chosen,
            nodes,
            window,
            rule,
            relabelling=self._relabelling,
            groups=count,
            terminated=self._terminated,
            checks=tuple(self._checks),
            needs_host=self.needs_host is not None,
            sums_whole_episodes=self._sums_whole_episodes,
        )


def _check_promise(
    transform: Transform, promised: Record, source: Source, stored: list[TensorSpec]
) -> None:
    """Outputs are allocated by `output_spec` and filled by the nodes, so the two must agree."""
    for path, spec in zip(promised.paths, promised.specs, strict=True):
        made = spec_of(source(path), stored)
        if made is not None and (made.shape, made.dtype) != (spec.shape, spec.dtype):
            raise ShapeError(
                f"field {path!r}: the output_spec of {type(transform).__name__} promises {spec}, "
                f"and it gives {made}"
            )


def _spec_of_a_row(batch: Nest) -> Nest:
    if isinstance(batch, Ragged):
        spec = RaggedSpec(batch.values.shape[1:], batch.values.dtype)
        return spec.replace(shape=batch.lengths.shape[1:])
    if is_text(batch):
        return TextSpec().replace(shape=np.shape(batch)[1:])
    if is_nested(batch):
        return with_children(batch, {k: _spec_of_a_row(v) for k, v in children(batch).items()})
    if not isinstance(batch, torch.Tensor | np.ndarray):
        raise DTypeError(f"Map's function gave {batch!r:.80} in a batch, and not a tensor")
    return TensorSpec(batch.shape[1:], batch.dtype)
