"""One pass over a buffer's anchors, which ranks can share and a checkpoint can hold.

A pass numbers the anchors, and permutes the numbers. An anchor's place in that order is its *turn*.
In each step, the ranks together take the next turns, and deal them out one by one. So the count of
turns taken is all that says how far an epoch has come, whatever the ranks and batches were.
"""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.numbering import NumberedAnchors
from alfbuf.engine import interface as words
from alfbuf.engine import randomness
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.batch_maker import BatchMaker, RawBatch, anchor_infos_at
from alfbuf.engine.reading import read_rows
from alfbuf.errors import FormatError, InvalidValueError, StateError
from alfbuf.formats.description import check_version, reading
from alfbuf.store.inputs import as_count
from alfbuf.store.runtime import CONTENTS
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

Batch = TypeVar("Batch")
HandOver: TypeAlias = Callable[[BatchMaker, RawBatch], Batch]

_VERSION = 1  # of the state
_KEYS = 2**62
_PROBED_ROWS = 8
_FOUND_AT_ONCE = 4096
_NONE_FOUND: tuple[int, Array] = 0, np.empty((0, words.ANCHOR_INFO_WORDS), np.int64)


@dataclasses.dataclass
class Order:
    """The arguments of `batches` that say which anchors each batch gets. It checks them."""

    batch_size: int
    shuffle: bool
    seed: int | None
    epoch: int
    rank: int
    world_size: int
    stride: int
    drop_last: bool

    def __post_init__(self) -> None:
        self.batch_size = as_count("batch_size", self.batch_size)
        self.shuffle = bool(self.shuffle)
        self.epoch = as_count("epoch", self.epoch, 0)
        self.world_size = as_count("world_size", self.world_size, maximum=2**30)
        self.rank = as_count("rank", self.rank, 0)
        self.stride = as_count("stride", self.stride, maximum=2**30)
        if self.rank >= self.world_size:
            raise InvalidValueError(
                f"rank must be below world_size={self.world_size}, got {self.rank}"
            )
        if self.seed is not None:
            self.seed = as_count("seed", self.seed, 0, 2**64 - 1)
        elif self.world_size > 1:  # Each rank's generator would give another order.
            self.seed = 0


class Progress(NamedTuple):
    """How far a pass has come: the turns that all ranks have taken, in so many steps."""

    turns: int = 0
    steps: int = 0


@eager
class Pass(Generic[Batch]):
    """What `batches` gives: an iterator over one rank's batches of one epoch.

    It has the anchors that are valid when it is made, and leaves out rows that come later. An
    anchor that is overwritten or dropped before its turn is left out too. With several ranks or
    workers, a repeat with a false mask then takes its place, so that they stay in step. It raises a
    `StateError` if it is iterated again after its end, or once the buffer has loaded a state_dict.
    """

    def __init__(
        self,
        source: Any,
        bind: Callable[[], tuple[BatchMaker, HandOver[Batch]]],
        order: Order,
        rows: Array | None = None,
        has_mask: bool = True,
    ) -> None:
        # `source` is a buffer or a reader. `bind` gives the kind of batch for the storage that it
        # has at the time, and what makes a caller's batch of an outcome. `rows` is as for
        # `ValidAnchors.runs`.
        self.source = source
        self.progress = Progress()
        self.has_ended = False
        self._bind = bind
        self._order = order
        self._rows = rows
        self._has_mask = has_mask
        self._found = _NONE_FOUND
        self._is_uncounted: torch.Tensor | None = None
        self._take_up_store()
        with self._kind.engine.store.lock_when_no_write_is_open():
            self._stops = self._valid.intervals()[1]
            self._anchors = self._number_anchors(self._stops)
            if order.seed is None:
                self._key = randomness.next_key(self._kind.engine) % _KEYS
            else:
                entropy = np.random.SeedSequence(order.seed, spawn_key=[order.epoch])
                self._key = int(entropy.generate_state(1, np.uint64)[0]) % _KEYS

    @property
    def epoch(self) -> int:
        """That which it was made with, or that of the state which it has loaded."""
        return self._order.epoch

    def __len__(self) -> int:
        """The batches of the whole pass, with those already given. It is the same in all ranks."""
        left = self._anchors.count - self.progress.turns
        steps, rest = divmod(left, self._order.batch_size * self._order.world_size)
        return self.progress.steps + steps + bool(rest and not self._order.drop_last)

    def __iter__(self) -> Self:
        if self.has_ended:  # A second epoch over it would have no batch.
            raise has_been_read()
        return self

    def __next__(self) -> Batch:
        before = self.progress
        if (found := self.batch_after(before)) is None:
            self.has_ended = True
            raise StopIteration
        batch, after = found
        self.advance(before, after)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """How far the epoch has come, as plain values. Ranks that are in step have the same one."""
        if self._is_uncounted is not None and self._is_uncounted.item():
            raise StateError(
                "a DataLoader's workers have read this pass, and a DataLoader does not say which "
                "batches it has handed over: use dataset.loader(num_workers=...) in its place"
            )
        self._catch_up()
        with self._kind.engine.store.lock:
            probes = self._probe(self._anchors)
        return {
            "version": _VERSION,
            "epoch": self._order.epoch,
            "key": self._key,
            "shuffle": self._order.shuffle,
            **self.progress._asdict(),
            "anchors": self._anchors.count,
            "stops": self._stops.tolist(),
            "checksum": self._anchors.checksum(),
            "probes": probes,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on where any rank's `state_dict` was taken, in that pass's order.

        The number of ranks and the batch size may differ from that pass's. Rows that were added
        since that pass began are left out.

        Raises:
            StateError: if the anchors or the data are not those of that pass, or if this pass was
                made with an `epoch` other than 0 and the state's.
            FormatError: if it is no state of a pass.
        """
        with reading("the state of a pass"):
            check_version(state["version"], _VERSION, "the state of a pass")
            numbers = ("epoch", "key", "turns", "steps", "anchors", "checksum")
            epoch, key, turns, steps, count, checksum = (as_count(n, state[n], 0) for n in numbers)
            stops = np.array([as_count("a stop", stop, 0) for stop in state["stops"]], np.int64)
            probes = dict(state["probes"])
            shuffle = bool(state["shuffle"])
        if turns > count:
            raise FormatError(f"the state of a pass has taken {turns:,} of {count:,} anchors")
        if self._order.epoch not in (0, epoch):
            raise StateError(
                f"the state is of epoch {epoch}, and this pass of epoch {self._order.epoch}: "
                "load it only into the first pass after you resume"
            )
        self._take_up_store()
        with self._kind.engine.store.lock_when_no_write_is_open():
            if len(stops) != len(self._stops):
                raise _other_data(f"that had {len(stops):,} envs, and this {len(self._stops):,}")
            anchors = self._number_anchors(stops)
            if anchors.checksum() != checksum:
                raise _other_data(f"its {count:,} anchors are not the {anchors.count:,} here")
            found = self._probe(anchors)
        compared = probes.keys() & found.keys()
        # Some fields may have been edited since, as labels are.
        if 2 * sum(probes[path] != found[path] for path in compared) > len(compared):
            raise _other_data("its rows held other values")
        self._order = dataclasses.replace(self._order, epoch=epoch, shuffle=shuffle)
        self._key = key
        self._stops = stops
        self._anchors = anchors
        self._found = _NONE_FOUND
        self.progress = Progress(turns, steps)
        self.has_ended = False
        if self._is_uncounted is not None:
            self._is_uncounted.fill_(False)

    # The next four are for those who read ahead: `prefetch` and `BatchDataset`.

    def batch_after(
        self, progress: Progress, may_refill: bool = True
    ) -> tuple[Batch, Progress] | None:
        """The batch that follows `progress`, and the progress after it. None at the end.

        Args:
            may_refill: False if others make the later batches, whose turns this must not take.
        """
        if (after := self.step_after(progress)) is None:
            return None
        self._catch_up()
        order = self._order
        first = progress.turns + order.rank
        size = len(range(progress.turns, after.turns, order.world_size))  # the same in all ranks
        wanted = self._own_anchor_infos(first, size)
        is_last_a_repeat = first + (size - 1) * order.world_size >= self._anchors.count
        repeats = [size - 1] if is_last_a_repeat else []

        while True:
            status, _, anchor_infos, row_infos = raw_batch = self._kind.keyed_at(wanted)
            self._refuse_other_contents()
            if status == words.DONE:
                break
            if may_refill and order.world_size == 1:
                wanted, after = self._refill(wanted, after)
                if len(wanted) < (order.batch_size if order.drop_last else 1):
                    return None
            else:
                wanted, gaps = self._repeat_in_gaps(wanted)
                repeats += gaps

        if self._rows is not None or order.stride > 1:
            anchor_infos.view(np.float64)[:, words.PROBABILITY] = 1 / self._anchors.count
        if repeats:
            anchor_infos.view(np.float64)[repeats, words.WEIGHT] = 0
            row_infos[repeats, ..., words.ROW_FLAGS] &= ~words.IS_LEARNED
        return self._hand_over(self._kind, raw_batch), after

    def step_after(self, progress: Progress) -> Progress | None:
        """The progress after one more step, with nothing read. None at the end."""
        wanted = self._order.batch_size * self._order.world_size
        taken = min(wanted, self._anchors.count - progress.turns)
        if taken < (wanted if self._order.drop_last else 1):
            return None
        return Progress(progress.turns + taken, progress.steps + 1)

    def advance(self, before: Progress, after: Progress) -> None:
        """Counts a batch that is handed over."""
        if self.progress is not before:
            raise StateError(
                "the pass was advanced or loaded while this batch was made. Take its batches in "
                "one place, and load its state before prefetch or a loader starts"
            )
        self.progress = after

    def flag_for_workers(self) -> torch.Tensor:
        """A shared bool, which a worker sets if nobody counts the batches that it makes."""
        if self._is_uncounted is None:
            self._is_uncounted = torch.zeros((), dtype=torch.bool, device="cpu")
        return self._is_uncounted.share_memory_()  # type: ignore[no-any-return, no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("_kind", "_hand_over", "_valid", "_signals", "_contents")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_up_store()

    def _take_up_store(self) -> None:
        """Reads from the storage that the buffer has now."""
        self._kind, self._hand_over = self._bind()
        self._valid = ValidAnchors(self._kind.engine, self._kind.plan.rule)
        self._signals = self._kind.engine.store.runtime.signals
        self._contents = self._signals[CONTENTS]

    def _catch_up(self) -> None:
        """Follows a buffer that was moved or shared, which keeps its rows and their positions."""
        if self._kind.engine.store is not self.source.internals.store:
            self._refuse_other_contents()
            self._take_up_store()

    def _refuse_other_contents(self) -> None:
        if self._signals[CONTENTS] != self._contents:
            raise StateError(
                "the buffer has loaded other rows since this pass was made: call batches again"
            )

    def _number_anchors(self, stops: Array) -> NumberedAnchors:
        """Under the lock: those that lie before each env's position in `stops`."""
        plan = self._kind.plan
        stride = self._order.stride
        crosses = plan.window.boundary == "cross" and plan.rule.behind + plan.rule.ahead > 0
        has_episodes = self._kind.engine.store.schema.endings is not None
        by_episode = stride > 1 and has_episodes and not crosses
        return NumberedAnchors(self._valid.runs(self._rows, stops, by_episode), stride)

    def _own_anchor_infos(self, first: int, size: int) -> Array:
        """Those of `size` of this rank's turns. It is quicker to find many at once."""
        ranks = self._order.world_size
        first_found, anchor_infos = self._found
        index, misses = divmod(first - first_found, ranks)
        if misses or not 0 <= index <= len(anchor_infos) - size:
            stop = min(first + max(size, _FOUND_AT_ONCE) * ranks, self._anchors.count + ranks)
            anchor_infos = self._anchor_infos_of(np.arange(first, stop, ranks, dtype=np.int64))
            self._found = first, anchor_infos
            index = 0
        return anchor_infos[index : index + size]

    def _anchor_infos_of(self, turns: Array) -> Array:
        """For rising turns. If the last lies beyond the end, it repeats an early one."""
        engine = self._kind.engine
        numbers = turns.copy()
        numbers[-1:] %= self._anchors.count
        if self._order.shuffle:
            engine.driver.shuffle_numbers(self._key, self._anchors.count, numbers)
        anchor_infos = anchor_infos_at(*self._anchors.at(engine, numbers))
        anchor_infos[:, words.SEED] = self._key + turns
        return anchor_infos

    def _are_valid(self, anchor_infos: Array) -> Array:
        return self._valid.holds(anchor_infos[:, words.ENV], anchor_infos[:, words.POSITION])

    def _refill(self, anchor_infos: Array, after: Progress) -> tuple[Array, Progress]:
        """A batch's picks without those that are gone, and with later turns while any is left."""
        with self._kind.engine.store.lock:
            while not (is_valid := self._are_valid(anchor_infos)).all():
                stop = min(after.turns + int((~is_valid).sum()), self._anchors.count)
                more = self._anchor_infos_of(np.arange(after.turns, stop, dtype=np.int64))
                anchor_infos = np.concatenate([anchor_infos[is_valid], more])
                after = after._replace(turns=stop)
        return anchor_infos, after

    def _repeat_in_gaps(self, anchor_infos: Array) -> tuple[Array, list[int]]:
        """A batch's picks with a valid one for each that is gone, and the indices of those."""
        with self._kind.engine.store.lock_when_no_write_is_open():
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
        return np.where(is_valid[:, None], anchor_infos, valid[-1]), np.flatnonzero(
            ~is_valid
        ).tolist()

    def _probe(self, anchors: NumberedAnchors) -> dict[str, int]:
        """Under the lock: for each field that varies in a few rows, their checksum. Not flags."""
        engine = self._kind.engine
        numbers = np.linspace(0, anchors.count - 1, min(anchors.count, _PROBED_ROWS))
        env_ids, positions = anchors.at(engine, numbers.astype(np.int64))
        if not self._valid.holds(env_ids, positions).all():
            return {}
        paths = engine.store.record.paths
        leaves = read_rows(engine, [*range(len(paths))], env_ids, positions)
        endings = engine.store.schema.endings
        flags = (endings.terminated, endings.truncated) if endings else ()
        probes = {}
        for index, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
            rows = [row if type(row) is bytes else row.tobytes() for row in as_array(leaf)]
            if len({*rows}) > 1 and index not in flags:
                probes[path] = zlib.crc32(b"".join(rows))
        return probes


def has_been_read() -> StateError:
    return StateError(
        "this pass has ended: make a new one for each epoch, with batches(..., epoch=)"
    )


def _other_data(difference: str) -> StateError:
    return StateError(
        f"the state is of a pass over other data: {difference}. Resume with the same rows, "
        "episodes, transforms, window and stride, or begin a new epoch"
    )
