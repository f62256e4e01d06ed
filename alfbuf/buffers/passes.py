"""One pass over a buffer's anchors, which ranks can share and a checkpoint can hold.

A pass numbers the valid anchors from 0, and shuffles the numbers by a keyed permutation that takes
no memory. An anchor's place in the shuffled order is its *index*. In each step, the ranks together
take the next indices, and deal them out one by one:

    index   0  1  2  3  4  5 | 6  7  8  9  10  11
    rank    0  1  0  1  0  1 | 0  1  0  1  0   1      (two ranks, batches of three)

So the count of indices taken is all that says how far an epoch has come, whatever the number of
ranks and the batch size were.
"""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.internals import Internals
from alfbuf.buffers.numbering import NumberedAnchors
from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.batch_maker import BatchMaker, RawBatch, anchor_infos_at
from alfbuf.engine.interface import (
    ANCHOR_INFO_WORDS,
    DONE,
    ENV,
    IS_LEARNED,
    POSITION,
    PROBABILITY,
    ROW_FLAGS,
    SEED,
    WEIGHT,
)
from alfbuf.engine.reading import read_rows
from alfbuf.errors import FormatError, InvalidValueError, StateError
from alfbuf.formats.description import check_version, reading
from alfbuf.store.inputs import as_count
from alfbuf.store.runtime import REPLACEMENTS
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

Batch = TypeVar("Batch")

# Turns what a batch maker has read into the batch that a caller gets.
HandOver: TypeAlias = Callable[[BatchMaker, RawBatch], Batch]

_STATE_VERSION = 1
_KEY_LIMIT = 2**62  # A key plus an index must fit an int64.
_FINGERPRINT_ROWS = 8
_LOOKAHEAD = 4096  # It is quicker to locate this many anchors at once than a batch at a time.


class PassSource(Protocol):
    """A buffer or a reader."""

    @property
    def internals(self) -> Internals: ...


@dataclasses.dataclass
class Order:
    """The arguments of `batches` that say which anchors each batch gets. It checks them."""

    batch_size: int
    shuffle: bool
    seed: int | None
    epoch: int
    rank: int | None
    world_size: int
    stride: int
    drop_last: bool

    def __post_init__(self) -> None:
        self.batch_size = as_count("batch_size", self.batch_size)
        self.shuffle = bool(self.shuffle)
        self.epoch = as_count("epoch", self.epoch, 0)
        self.world_size = as_count("world_size", self.world_size, maximum=2**30)
        self.stride = as_count("stride", self.stride, maximum=2**30)
        if self.rank is not None:
            self.rank = as_count("rank", self.rank, 0)
            if self.rank >= self.world_size:
                raise InvalidValueError(
                    f"rank must be below world_size={self.world_size}, got {self.rank}"
                )
        elif self.world_size > 1:
            raise InvalidValueError(
                f"world_size={self.world_size} needs rank=, or all ranks would read the same part"
            )
        if self.seed is not None:
            self.seed = as_count("seed", self.seed, 0, 2**64 - 1)
        elif self.world_size > 1:  # Each rank's generator would give another order.
            self.seed = 0


class Progress(NamedTuple):
    """How far a pass has come.

    Attributes:
        taken: how many indices all ranks together have taken.
        steps: how many batches each rank has had.
    """

    taken: int = 0
    steps: int = 0


class _Lookahead(NamedTuple):
    """The anchors of one rank's next indices, from `first_index` on."""

    first_index: int
    anchor_infos: Array


_NO_LOOKAHEAD = _Lookahead(0, np.empty((0, ANCHOR_INFO_WORDS), np.int64))


class _SavedState(NamedTuple):
    """What `Pass.state_dict` gave, once it has been checked.

    Attributes:
        key: of the permutation.
        anchor_count: how many anchors the pass has.
        stops: for each env, the position before which its anchors lie.
        checksum: of the anchors' env ids and positions.
        fingerprints: for some fields, a checksum of their values in a few rows.
    """

    epoch: int
    key: int
    shuffle: bool
    progress: Progress
    anchor_count: int
    stops: Array
    checksum: int
    fingerprints: dict[str, int]

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "_SavedState":
        def count(name: str) -> int:
            return as_count(name, state[name], 0)

        if isinstance(state, Mapping) and "version" not in state:
            raise FormatError(
                f"expected the state_dict of a pass, got a mapping with the keys {[*state]!r:.200}"
            )
        with reading("the state of a pass"):
            check_version(state["version"], _STATE_VERSION, "the state of a pass")
            saved = cls(
                epoch=count("epoch"),
                key=count("key"),
                shuffle=bool(state["shuffle"]),
                progress=Progress(count("turns"), count("steps")),
                anchor_count=count("anchors"),
                stops=np.array([as_count("a stop", stop, 0) for stop in state["stops"]], np.int64),
                checksum=count("checksum"),
                fingerprints=dict(state["probes"]),
            )
        if saved.progress.taken > saved.anchor_count:
            raise FormatError(
                f"the state of a pass has taken {saved.progress.taken:,} of "
                f"{saved.anchor_count:,} anchors"
            )
        return saved


@eager
class Pass(Generic[Batch]):
    """An iterator over one rank's batches of one epoch, which a buffer's `batches` makes.

    It has the anchors that are valid when it is made, and leaves out rows that come later. An
    anchor that is overwritten or dropped before its batch is made is left out too. With several
    ranks or workers, a repeat with a false mask then takes its place, so that they stay in step.

    It raises a `StateError` if it is iterated again after its end, or once the buffer has loaded a
    state_dict. You do not make one yourself, so only `batches` passes these arguments.

    Args:
        source: the buffer or reader.
        bind: gives the batch maker for the storage that the source has at the time, and the
            function that turns its results into a caller's batch.
        order: which anchors each batch gets.
        rows: the only runs of rows to read, or None for all.
        has_mask: whether the batches have a mask, with which repeats can be marked.
    """

    def __init__(
        self,
        source: PassSource,
        bind: Callable[[], tuple[BatchMaker, HandOver[Batch]]],
        order: Order,
        rows: Array | None = None,
        has_mask: bool = True,
    ) -> None:
        self.source = source
        self.progress = Progress()
        self.has_ended = False
        self._bind = bind
        self._order = order
        self._rows = rows
        self._has_mask = has_mask
        self._lookahead = _NO_LOOKAHEAD
        self._is_uncounted: torch.Tensor | None = None
        self._bind_to_store()
        with self._store.lock_when_no_write_is_open():
            _, self._stops = self._valid.intervals()
            self._anchors = self._number_anchors(self._stops)
            self._key = self._new_key()

    @property
    def epoch(self) -> int:
        """The epoch that the pass was made with, or that of the state which it has loaded."""
        return self._order.epoch

    def __len__(self) -> int:
        """Counts the batches of the whole pass, with those already given. All ranks agree on it."""
        left = self._anchors.count - self.progress.taken
        steps, rest = divmod(left, self._order.batch_size * self._order.world_size)
        if rest and not self._order.drop_last:
            steps += 1
        return self.progress.steps + steps

    def __iter__(self) -> Self:
        if self.has_ended:  # A second epoch over it would have no batch.
            raise has_been_read()
        return self

    def __next__(self) -> Batch:
        before = self.progress
        batch_and_progress = self.batch_after(before)
        if batch_and_progress is None:
            self.has_ended = True
            raise StopIteration
        batch, after = batch_and_progress
        self.advance(before, after)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Returns how far the epoch has come, as plain values.

        Ranks that are in step have the same state, so one of them can save it for all.

        Raises:
            StateError: if the workers of a plain `DataLoader` have read this pass.
        """
        if self._is_uncounted is not None and self._is_uncounted.item():
            raise StateError(
                "a DataLoader's workers have read this pass, and a DataLoader does not say which "
                "batches it has handed over: use dataset.loader(num_workers=...) in its place"
            )
        self._follow_move()
        with self._store.lock:
            fingerprints = self._fingerprints(self._anchors)
        return {
            "version": _STATE_VERSION,
            "epoch": self._order.epoch,
            "key": self._key,
            "shuffle": self._order.shuffle,
            "turns": self.progress.taken,
            "steps": self.progress.steps,
            "anchors": self._anchors.count,
            "stops": self._stops.tolist(),
            "checksum": self._anchors.checksum(),
            "probes": fingerprints,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on where `state` was taken by any rank's `state_dict`, in that pass's order.

        The number of ranks and the batch size may differ from that pass's. Rows that were added
        since that pass began are left out.

        Raises:
            StateError: if the anchors or the data are not those of that pass, or if this pass was
                made with an `epoch` other than 0 and the state's.
            FormatError: if it is not the state of a pass.
        """
        saved = _SavedState.of(state)
        if self._order.epoch not in (0, saved.epoch):
            raise StateError(
                f"the state is of epoch {saved.epoch}, and this pass of epoch {self._order.epoch}: "
                "load it only into the first pass after you resume"
            )
        self._bind_to_store()
        self._anchors = self._anchors_of(saved)
        self._order = dataclasses.replace(self._order, epoch=saved.epoch, shuffle=saved.shuffle)
        self._key = saved.key
        self._stops = saved.stops
        self._lookahead = _NO_LOOKAHEAD
        self.progress = saved.progress
        self.has_ended = False
        if self._is_uncounted is not None:
            self._is_uncounted.fill_(False)

    # The next four methods are for those who read ahead: `prefetch` and `BatchDataset`.

    def batch_after(
        self, progress: Progress, may_refill: bool = True
    ) -> tuple[Batch, Progress] | None:
        """Reads the batch that follows `progress`, and does not count it.

        Args:
            may_refill: whether later anchors may take the place of those that are gone. They may
                not if others make the later batches.

        Returns:
            The batch and the progress after it, or None at the end of the pass.
        """
        after = self.step_after(progress)
        if after is None:
            return None
        self._follow_move()
        order = self._order
        first_index = progress.taken + (order.rank or 0)
        size = len(range(progress.taken, after.taken, order.world_size))  # All ranks agree on it.
        wanted = self._own_anchors(first_index, size)
        last_index = first_index + (size - 1) * order.world_size
        repeats = [size - 1] if last_index >= self._anchors.count else []

        while True:
            raw_batch = self._maker.keyed_at(wanted)
            status, _, anchor_infos, row_infos = raw_batch
            self._refuse_other_contents()
            if status == DONE:
                break
            # Some of the anchors have been overwritten or dropped.
            if may_refill and order.world_size == 1:
                wanted, after = self._refill(wanted, after)
                if len(wanted) < (order.batch_size if order.drop_last else 1):
                    return None
            else:
                wanted, gaps = self._repeat_in_gaps(wanted)
                repeats += gaps

        if self._rows is not None or order.stride > 1:
            anchor_infos.view(np.float64)[:, PROBABILITY] = 1 / self._anchors.count
        if repeats:
            anchor_infos.view(np.float64)[repeats, WEIGHT] = 0
            row_infos[repeats, ..., ROW_FLAGS] &= ~IS_LEARNED
        return self._hand_over(self._maker, raw_batch), after

    def step_after(self, progress: Progress) -> Progress | None:
        """Returns what `progress` is after one more step, or None at the end. It reads nothing."""
        wanted = self._order.batch_size * self._order.world_size
        taken = min(wanted, self._anchors.count - progress.taken)
        if taken < (wanted if self._order.drop_last else 1):
            return None
        return Progress(progress.taken + taken, progress.steps + 1)

    def advance(self, before: Progress, after: Progress) -> None:
        """Counts a batch that is handed over, which took the pass from `before` to `after`."""
        if self.progress is not before:
            raise StateError(
                "the pass was advanced or loaded while this batch was made. Take its batches in "
                "one place, and load its state before prefetch or a loader starts"
            )
        self.progress = after

    def flag_for_workers(self) -> torch.Tensor:
        """Returns a shared bool, which a worker sets if nobody counts the batches that it makes."""
        if self._is_uncounted is None:
            self._is_uncounted = torch.zeros((), dtype=torch.bool, device="cpu")
        return self._is_uncounted.share_memory_()  # type: ignore[no-any-return, no-untyped-call]

    def __getstate__(self) -> dict[str, object]:
        rebuilt = ("_maker", "_hand_over", "_store", "_valid", "_contents_version")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._bind_to_store()

    def _bind_to_store(self) -> None:
        """Makes the pass read from the storage that its buffer has now."""
        self._maker, self._hand_over = self._bind()
        self._store: Store = self._maker.engine.store
        self._valid = ValidAnchors(self._maker.engine, self._maker.plan.rule)
        self._contents_version = self._store.runtime.signals[REPLACEMENTS]

    def _follow_move(self) -> None:
        """Follows a buffer that was moved or shared, which keeps its rows and their positions."""
        if self._store is not self.source.internals.store:
            self._refuse_other_contents()
            self._bind_to_store()

    def _refuse_other_contents(self) -> None:
        if self._store.runtime.signals[REPLACEMENTS] != self._contents_version:
            raise StateError(
                "the buffer has loaded other rows since this pass was made: call batches again"
            )

    def _new_key(self) -> int:
        """Returns the permutation's key, from the seed and the epoch or else from the generator."""
        if self._order.seed is None:
            return randomness.next_key(self._maker.engine) % _KEY_LIMIT
        entropy = np.random.SeedSequence(self._order.seed, spawn_key=[self._order.epoch])
        (key,) = entropy.generate_state(1, np.uint64)
        return int(key) % _KEY_LIMIT

    def _number_anchors(self, stops: Array) -> NumberedAnchors:
        """Numbers the valid anchors before each env's position in `stops`. Hold the lock."""
        plan = self._maker.plan
        stride = self._order.stride
        crosses = (
            plan.window.boundary == "cross" and plan.rule.window_behind + plan.rule.window_ahead > 0
        )
        has_episodes = self._store.schema.endings is not None
        restarts_in_each_episode = stride > 1 and has_episodes and not crosses
        runs = self._valid.runs(self._rows, stops, restarts_in_each_episode)
        return NumberedAnchors(runs, stride)

    def _anchors_of(self, saved: _SavedState) -> NumberedAnchors:
        """Numbers the anchors of a saved pass. Raises if the buffer does not have the same ones."""
        with self._store.lock_when_no_write_is_open():
            if len(saved.stops) != len(self._stops):
                raise _other_data(
                    f"that had {len(saved.stops):,} envs, and this {len(self._stops):,}"
                )
            anchors = self._number_anchors(saved.stops)
            if anchors.checksum() != saved.checksum:
                raise _other_data(
                    f"its {saved.anchor_count:,} anchors are not the {anchors.count:,} here"
                )
            fingerprints = self._fingerprints(anchors)
        # Some fields may have been edited since, as labels are. So only most of them must agree.
        compared = saved.fingerprints.keys() & fingerprints.keys()
        differing = [path for path in compared if saved.fingerprints[path] != fingerprints[path]]
        if len(differing) > len(compared) / 2:
            raise _other_data("its rows held other values")
        return anchors

    def _own_anchors(self, first_index: int, size: int) -> Array:
        """Returns the anchor infos of `size` of this rank's indices, from `first_index` on."""
        ranks = self._order.world_size
        lookahead = self._lookahead
        start, remainder = divmod(first_index - lookahead.first_index, ranks)
        if remainder or not 0 <= start <= len(lookahead.anchor_infos) - size:
            stop = min(first_index + max(size, _LOOKAHEAD) * ranks, self._anchors.count + ranks)
            indices = np.arange(first_index, stop, ranks, dtype=np.int64)
            lookahead = _Lookahead(first_index, self._anchors_at(indices))
            self._lookahead = lookahead
            start = 0
        return lookahead.anchor_infos[start : start + size]

    def _anchors_at(self, indices: Array) -> Array:
        """Returns the anchor infos of rising indices. A last one past the end wraps round."""
        engine = self._maker.engine
        numbers = indices.copy()
        numbers[-1:] %= self._anchors.count
        if self._order.shuffle:
            engine.native_engine.shuffle_numbers(self._key, self._anchors.count, numbers)
        anchor_infos = anchor_infos_at(*self._anchors.at(engine, numbers))
        anchor_infos[:, SEED] = self._key + indices
        return anchor_infos

    def _are_valid(self, anchor_infos: Array) -> Array:
        return self._valid.holds(anchor_infos[:, ENV], anchor_infos[:, POSITION])

    def _refill(self, anchor_infos: Array, after: Progress) -> tuple[Array, Progress]:
        """Replaces a batch's anchors that are gone by the pass's next ones, while any is left.

        Returns:
            The batch's anchor infos, and the progress after it.
        """
        with self._store.lock:
            is_valid = self._are_valid(anchor_infos)
            while not is_valid.all():
                missing = int((~is_valid).sum())
                stop = min(after.taken + missing, self._anchors.count)
                more = self._anchors_at(np.arange(after.taken, stop, dtype=np.int64))
                anchor_infos = np.concatenate([anchor_infos[is_valid], more])
                after = after._replace(taken=stop)
                is_valid = self._are_valid(anchor_infos)
        return anchor_infos, after

    def _repeat_in_gaps(self, anchor_infos: Array) -> tuple[Array, list[int]]:
        """Replaces a batch's anchors that are gone by repeats of one that is valid.

        Returns:
            The batch's anchor infos, and the places in it of those repeats.
        """
        with self._store.lock_when_no_write_is_open():
            is_valid = self._are_valid(anchor_infos)
            valid = anchor_infos[is_valid]
            if not len(valid):
                env_ids, firsts, _ = self._valid.runs(self._rows)
                valid = anchor_infos_at(env_ids[-1:], firsts[-1:])
        if not (self._has_mask and len(valid)):
            raise StateError(
                "rows of the pass were overwritten or dropped, and no masked repeat can take "
                "their place, so its ranks or workers cannot stay in step"
            )
        gaps = np.flatnonzero(~is_valid).tolist()
        return np.where(is_valid[:, None], anchor_infos, valid[-1]), gaps

    def _fingerprints(self, anchors: NumberedAnchors) -> dict[str, int]:
        """Returns a checksum of each field's values at a few of the anchors. Hold the lock.

        Flags, and fields that are the same in all those rows, are left out. They would agree in
        other datasets too.
        """
        engine = self._maker.engine
        numbers = np.linspace(0, anchors.count - 1, min(anchors.count, _FINGERPRINT_ROWS))
        env_ids, positions = anchors.at(engine, numbers.astype(np.int64))
        if not self._valid.holds(env_ids, positions).all():
            return {}
        paths = self._store.record.paths
        leaves = read_rows(engine, list(range(len(paths))), env_ids, positions)
        endings = self._store.schema.endings
        flags = (endings.terminated, endings.truncated) if endings else ()
        fingerprints = {}
        for index, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
            rows = [row if type(row) is bytes else row.tobytes() for row in as_array(leaf)]
            if len(set(rows)) > 1 and index not in flags:
                fingerprints[path] = zlib.crc32(b"".join(rows))
        return fingerprints


def has_been_read() -> StateError:
    """Makes the error for a second iteration over a pass that has ended."""
    return StateError(
        "this pass has ended: make a new one for each epoch, with batches(..., epoch=)"
    )


def _other_data(difference: str) -> StateError:
    return StateError(
        f"the state is of a pass over other data: {difference}. Resume with the same rows, "
        "episodes, transforms, window and stride, or begin a new epoch"
    )
