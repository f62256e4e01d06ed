"""`Pipeline`, which turns a list of transforms and the arguments of `get_batch` into a plan."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from alfbuf.byte_specs import RaggedSpec, TextSpec, uncompressed
from alfbuf.engine.byte_fields import present
from alfbuf.engine.outputs import OutputAllocator
from alfbuf.engine.plan import (
    UNBOUNDED,
    AnchorRule,
    Check,
    Column,
    Node,
    Plan,
    Relabelling,
    Window,
    spec_of,
)
from alfbuf.errors import DTypeError, InvalidValueError, NotEnoughDataError, ShapeError
from alfbuf.nest.structure import Nest, children, is_nested, with_children
from alfbuf.ragged import Ragged
from alfbuf.replay.episodes import Episodes, needs_episodes_error
from alfbuf.replay.transforms.map import Map
from alfbuf.replay.transforms.overlaps import check_overlap
from alfbuf.replay.transforms.returns import EpisodeReturn, NStep
from alfbuf.replay.transforms.transform import PlannedTransform, Source, Stage, Transform, source_of
from alfbuf.replay.transforms.user_nodes import UserNodes, has_terminated_flag
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count, as_length
from alfbuf.store.objects import is_text
from alfbuf.store.record import Record
from alfbuf.store.selection import Fields, select
from alfbuf.store.tensors import move_all

BOUNDARIES = ("cross", "within", "pad")

_MAX_BURN_IN = 2**30


class Pipeline:
    """A list of transforms, checked once against a buffer's fields and turned into plan nodes.

    It starts with one `Column` node for each stored leaf. Each transform in turn wraps those nodes
    in its own. A `Map` is the exception: it is kept aside, and `finish` calls it on a whole batch.

    Attributes:
        output: the fields of one row of a batch, before any `Map`.
        reach_behind: how many rows behind a row the transforms read, all together. `UNBOUNDED`
            stands for the start of its episode.
        reach_ahead: how many rows ahead of a row they read, or `UNBOUNDED`.
        transform_barring_cuts: the first transform, if any, that would be wrong in a cut episode.
        transform_on_host: the first transform, if any, that has to know a batch's rows on the host.
    """

    def __init__(
        self, record: Record, episodes: Episodes | None, transforms: Sequence[Transform]
    ) -> None:
        self.output = Record(record.pack(map(uncompressed, record.specs)))
        self.transform_barring_cuts: Transform | None = None
        self.transform_on_host: Transform | None = None
        self._episodes = episodes
        self._stored_specs = self.output.specs
        # The node for each leaf of `output`, by its path.
        self._nodes: dict[str, Node] = {path: Column(leaf) for path, leaf in record.indices.items()}
        self._maps: list[Map] = []
        self._relabelling: Relabelling | None = None
        self._terminated: Node | None = None  # It is set if a transform may end episodes early.
        self._checks: list[Check] = []
        self._keeps_flags = True
        self._total_behind = 0.0
        self._total_ahead = 0.0

        for index, transform in enumerate(transforms):
            self._add(transform, transforms[:index])

        self.reach_behind = int(min(self._total_behind, UNBOUNDED))
        self.reach_ahead = int(min(self._total_ahead, UNBOUNDED))
        self._final_rows = _treats_last_rows_as_final(episodes, transforms)
        self._sums_whole_episodes = any(isinstance(each, EpisodeReturn) for each in transforms)

    def plan(
        self,
        envs: int,
        max_length: int,
        length: int | None = None,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
        fields: Fields = None,
    ) -> Plan:
        """Checks the arguments of `get_batch`, and returns a plan for them that draws uniformly.

        `envs` and `max_length` are the buffer's number of envs and the most rows that one can hold.
        """
        window = self._checked_window(max_length, length, boundary, burn_in)
        group_count = 1 if groups is None else as_count("groups", groups)
        if envs % group_count:
            raise InvalidValueError(f"groups={group_count} does not divide {envs} envs evenly")
        bars_cut = self.transform_barring_cuts is not None
        rule = AnchorRule.of(window, self.reach_behind, self.reach_ahead, bars_cut=bars_cut)
        chosen = select(self.output, fields)
        return Plan(
            chosen,
            [self._nodes[path] for path in chosen.paths],
            window,
            rule,
            relabelling=self._relabelling,
            groups=group_count,
            terminated=self._terminated,
            checks=tuple(self._checks),
            needs_host=self.transform_on_host is not None,
            sums_whole_episodes=self._sums_whole_episodes,
        )

    def finish(self, batch: Nest) -> Nest:
        """Passes a batch through the function of each `Map`, and returns the result."""
        for transform in self._maps:
            batch = transform.apply(batch)
        return batch

    def finished_spec(self, device: torch.device, fields: Fields = None) -> Nest:
        """Returns the spec of one row of a batch after `finish`.

        A `Map` declares no spec, so its function is tried on two rows of zeros on `device`.
        """
        chosen = select(self.output, fields)
        if not self._maps:
            return chosen.pack(chosen.specs)
        arrays, leaves = OutputAllocator(chosen.specs).make((2,), False)
        for array in arrays:
            array[...] = b"" if array.dtype.hasobject else 0
        zeros = [
            present(spec, leaf, device) for spec, leaf in zip(chosen.specs, leaves, strict=True)
        ]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            batch = self.finish(chosen.pack(move_all(zeros, device)))
        return _spec_of_a_row(batch)

    def _add(self, transform: Transform, before: Sequence[Transform]) -> None:
        """Checks `transform` against those listed `before` it, and applies it to their output."""
        if not isinstance(transform, Transform):
            raise InvalidValueError(f"expected a Transform, got {transform!r}")
        if self.transform_on_host is None and transform.needs_host:
            self.transform_on_host = transform
        if isinstance(transform, Map):
            self._maps.append(transform)
            return
        episodes = self._episodes
        if episodes is None:
            raise needs_episodes_error(type(transform).__name__)

        transform.check_order(before, episodes)
        stage = Stage(self.output, episodes, self._keeps_flags)
        for earlier in before:
            check_overlap(earlier, transform, stage)
        self._add_nodes(transform, stage)
        self._add_reach(transform, episodes)

        if not transform.keeps_flags:
            self._keeps_flags = False
        # The flag that NStep gives is that of a later row, so it ends no episode at this one.
        may_end_episodes = not (transform.keeps_flags or isinstance(transform, NStep))
        if may_end_episodes and has_terminated_flag(self.output, episodes):
            self._terminated = source_of(self._nodes)(episodes.terminated)

    def _add_nodes(self, transform: Transform, stage: Stage) -> None:
        """Replaces `output` and its nodes by those after `transform`."""
        inputs = source_of(self._nodes)
        record = Record(transform.output_spec(stage.record.spec, stage.episodes))
        outputs: Source
        if isinstance(transform, PlannedTransform) and transform.runs_in_engine():
            outputs = transform.to_nodes(inputs, stage)
            self._relabelling = transform.relabelling() or self._relabelling
        else:
            user_nodes = UserNodes(transform, inputs, stage, record)
            record = user_nodes.record
            outputs = user_nodes.node
            self._checks += user_nodes.checks()
        self.output = record
        self._nodes = {path: outputs(path) for path in record.paths}
        self._check_output_spec(transform)

    def _check_output_spec(self, transform: Transform) -> None:
        """Raises unless the nodes give what the transform's `output_spec` says.

        Outputs are allocated by the spec and filled by the nodes, so the two must agree.
        """
        for path, declared in zip(self.output.paths, self.output.specs, strict=True):
            actual = spec_of(self._nodes[path], self._stored_specs)
            if actual is None:  # Python code makes this leaf, so it is checked in each batch.
                continue
            if actual.shape != declared.shape or actual.dtype != declared.dtype:
                raise ShapeError(
                    f"field {path!r}: the output_spec of {type(transform).__name__} promises "
                    f"{declared}, and it gives {actual}"
                )

    def _add_reach(self, transform: Transform, episodes: Episodes) -> None:
        behind, ahead = transform.reach(episodes)
        if not (behind >= 0 and ahead >= 0):
            raise InvalidValueError(f"{transform!r} has a negative reach: {behind, ahead}")
        self._total_behind += behind
        self._total_ahead += ahead
        bars_cuts = ahead == math.inf and not transform.takes_cut_episodes
        if bars_cuts and self.transform_barring_cuts is None:
            self.transform_barring_cuts = transform

    def _checked_window(
        self, max_length: int, length: int | None, boundary: str, burn_in: int
    ) -> Window:
        rows = 1 if length is None else as_length("batch_length", length)
        burn_in = as_count("burn_in", burn_in, minimum=0, maximum=_MAX_BURN_IN)
        if boundary not in BOUNDARIES:
            raise InvalidValueError(f"boundary must be one of {BOUNDARIES}, got {boundary!r}")
        if boundary != "cross" and self._episodes is None:
            raise needs_episodes_error(f"boundary={boundary!r}")
        if burn_in and length is None:
            raise InvalidValueError("burn_in needs a batch_length")
        if boundary != "pad" and burn_in + rows > max_length:
            raise NotEnoughDataError(
                f"a window of {burn_in + rows} rows can never fit max_length={max_length}"
            )
        return Window(rows, burn_in, boundary, self._final_rows)


def _treats_last_rows_as_final(episodes: Episodes | None, transforms: Sequence[Transform]) -> bool:
    """Returns whether an episode that closed without terminating ends in a row that is no step.

    That is always so in a layout with final rows. In "no_final" it is so if some transform needs
    the next observation, because the episode's last row has none.
    """
    if episodes is None or episodes.stores_next:
        return False
    return episodes.has_final_rows or any(transform.reads_next for transform in transforms)


def _spec_of_a_row(batch: Nest) -> Nest:
    """Returns the nested spec of a batch that a `Map` gave, without the batch's first axis."""
    if isinstance(batch, Ragged):
        spec = RaggedSpec(batch.values.shape[1:], batch.values.dtype)
        return spec.replace(shape=batch.lengths.shape[1:])
    if is_text(batch):
        return TextSpec().replace(shape=np.shape(batch)[1:])
    if is_nested(batch):
        specs = {key: _spec_of_a_row(child) for key, child in children(batch).items()}
        return with_children(batch, specs)
    if not isinstance(batch, torch.Tensor | np.ndarray):
        raise DTypeError(f"Map's function gave {batch!r:.80} in a batch, and not a tensor")
    return TensorSpec(batch.shape[1:], batch.dtype)
