"""What every engine offers, and how a call that could not be made at once is tried again."""

import abc
import contextlib
import contextvars
import math
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from alfbuf.engine.outputs import allocators_for
from alfbuf.engine.plan import Plan, Statistics, Weighting
from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.errors import BlockingError
from alfbuf.store.runtime import QUEUE_CLOSED, STOPS
from alfbuf.store.store import Store
from alfbuf.store.tensors import upload, widest_float
from alfbuf.system import lock
from alfbuf.system.memory import Array

if TYPE_CHECKING:
    from alfbuf.engine.native.host import HostEngine
    from alfbuf.engine.rewards import NewRewards

# What a call returns; with any but DONE, it has stored nothing. REFUSED: Python has to convert the
# inputs, or to say what is wrong. BUSY: the lock, or a copy by someone else, is in the way. FULL
# and EMPTY: there is no room, or nothing to read. HELD_BACK: by the limiter. ENDED: by a close
# or a stop.
DONE, REFUSED, BUSY, FULL, EMPTY, HELD_BACK, ENDED = range(7)

# The bits of a call's mode. LIMITED: the limiter may hold it back, unless the buffer is stopped.
# COUNTED: the limiter counts the anchors.
LIMITED = 1
COUNTED = 2
# For `append`: the leaves have a time axis; no row may be overwritten; the inputs have been through
# Python's checks; the rows are one whole episode.
TIME_AXIS = 4
NO_OVERWRITE = 8
CONVERTED = 16
WHOLE_EPISODE = 32
# For `read`: picks that are no longer valid are drawn anew, and not REFUSED.
REDRAW = 64
# For `append`: a write of more than `max_length` steps is REFUSED, and does not keep its last ones.
MUST_FIT = 128
# For `read` on the host: the first pick's SEED, and not the generator, keys the random numbers.
KEYED = 256

# A *pick* is an anchor as int64 words. PROBABILITY and WEIGHT, the importance weight, hold the bits of
# float64s. SEED keys the sample's own random numbers.
ENV, POSITION, PROBABILITY, WEIGHT, SEED, ANCHOR_INFO_WORDS = range(6)

# A *span* is one row of a batch: its ENV and POSITION; the offsets from it of the first and last
# stored rows of its episode; the stored steps from it on; its marks; the offset of the step that
# gives its goal; and its env's count of edits. Padding stands at its anchor's position.
TO_FIRST, TO_LAST, STEPS_LEFT, ROW_FLAGS, TO_GOAL, EDITS, ROW_INFO_WORDS = range(2, 9)

# The marks. ENDS_TERMINATED and IS_CLOSED describe the episode. Above them is the goal's strategy.
IS_REAL, IS_LEARNED, IS_FIRST, IS_LAST, ENDS_TERMINATED, IS_CLOSED, IS_RELABELLED = (
    1 << bit for bit in range(7)
)
STRATEGY_SHIFT = 8

# The *extents* of a write say, for each env, how many of its steps to write; and afterwards, the
# position that the first one got.
LENGTHS, FIRSTS = range(2)

LOCK_WAIT_SECONDS = 0.1  # the seconds that one call waits for the lock before it is BUSY
# Even a call that may not wait for data waits this long for the lock, which is held briefly.
_GRACE = 0.5


_is_given_up = contextvars.ContextVar[Callable[[], bool]]("is_given_up", default=bool)


@contextlib.contextmanager
def interruptible(is_given_up: Callable[[], bool]) -> Iterator[None]:
    """Within it, this thread's waits end as at a timeout, soon after `is_given_up` turns true."""
    token = _is_given_up.set(is_given_up)
    try:
        yield
    finally:
        _is_given_up.reset(token)


def extents_of(lengths: Any) -> Array:
    """int64 ``[2, envs]``, for a write of that many steps to each env."""
    return np.stack(np.broadcast_arrays(lengths, 0)).astype(np.int64)


def set_importance_weights(anchor_infos: Array, beta: float) -> None:
    """N cancels out, and the largest weight of a group is that of its least likely anchor."""
    reals = anchor_infos.view(np.float64)
    probabilities = reals[..., PROBABILITY]
    with np.errstate(invalid="ignore"):  # a given anchor may have no chance
        reals[..., WEIGHT] = (probabilities.min(axis=-1, keepdims=True) / probabilities) ** beta


class PreparedPlan(NamedTuple):
    """A plan as one engine has prepared it.

    Attributes:
        filled: the indices of the outputs that `read` fills. A `Reading` works out the others.
        masses: for each group, the sum of its anchors' weights, as the last call found it.
        code: whatever else the engine needs.
        handles: the outputs that are first read as handles of bytes, each with its stored leaf.
        rewards: the output that a user's `reward_fn` completes, from the plan's last outputs.
    """

    plan: Plan
    filled: list[int]
    masses: Array
    code: Any
    handles: Mapping[int, int] = types.MappingProxyType({})
    rewards: "NewRewards | None" = None


class Engine(abc.ABC):
    """Binds a store's arrays once. Each call takes the lock as it needs it, and never waits long.

    `allocator`, given the indices of some leaves, gives what makes outputs of `gather` for them.
    `value_allocator` does that for `read_values`.
    Picks are ``[*groups, B, ANCHOR_INFO_WORDS]``, and row_infos ``[*groups, B, *time, ROW_INFO_WORDS]``.
    """

    def __init__(
        self, store: Store, weighting: Weighting | None, rate_limiter: RateLimiter | None
    ) -> None:
        self.store = store
        self.weighting = weighting
        self.rate_limiter = rate_limiter
        self.allocator = allocators_for(store.schema.stored.specs)
        self.value_allocator = allocators_for(store.record.specs)

    @property
    @abc.abstractmethod
    def driver(self) -> "HostEngine":
        """The C over the store's index on the host, which taking the lock brings up to date."""

    @property
    def own_bytes(self) -> int:
        """The memory that it takes beside the store's."""
        return 0

    def check(self) -> None:
        """Raises for the faults of calls that did not wait for a device."""
        return

    def is_surely_full(self) -> bool:
        """True only if every ring is full, and saying so saves waiting for a device."""
        return False

    @abc.abstractmethod
    def prepare(self, plan: Plan) -> PreparedPlan: ...

    @abc.abstractmethod
    def mean_and_std(self, statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        """New tensors ``[size]`` beside the rows, of all steps so far. Before any, 0 and 1."""

    @abc.abstractmethod
    def append(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any, extents: Any, /
    ) -> int:
        """Makes a whole write as one commit.

        Args:
            record: as the caller gave it; if CONVERTED, a list of leaves ``[envs, time, ...]``.
            env_ids: distinct ids, None for all envs, or an int for leaves with no env axis.
            final: observations for final rows after the flagged steps, or after a WHOLE_EPISODE;
                if CONVERTED, None or a list of leaves ``[envs, ...]``.
            priorities: one for each step, or None for the largest so far.
            extents: if CONVERTED, None or what `extents_of` gives.
        """

    @abc.abstractmethod
    def draw(self, prepared: PreparedPlan, anchor_infos: Array, mode: int, /) -> int:
        """Fills `anchor_infos`, and touches only the index. With no picks, it only finds the masses."""

    @abc.abstractmethod
    def read(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Any,
        mode: int,
        /,
    ) -> int:
        """Fills `row_infos` and `outputs` at the ENV and POSITION of `anchor_infos`."""

    @abc.abstractmethod
    def sample(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Any,
        mode: int,
        /,
    ) -> int:
        """Draws and reads. Samples that a writer overran meanwhile are drawn again."""

    @abc.abstractmethod
    def update(self, env_ids: Any, positions: Any, priorities: Any, mode: int, /) -> int:
        """Sets the priorities of the positions that are still stored."""

    @abc.abstractmethod
    def take(self, count: int, outputs: Sequence[Array], /) -> int:
        """Moves the oldest rows of a queue to `outputs`, one for each leaf."""

    @abc.abstractmethod
    def gather(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any, /
    ) -> bool:
        """Copies the rows at `positions`, ``[N, k]``, of the envs ``[N]``, from host memory.

        With `edits`, as spans hold them, it needs no lock, and says whether the copies are intact.
        Fields of no fixed size come as their handles. A negative position reads as zeros.
        """

    def read_values(
        self,
        leaves: list[int],
        handles: list[Array],
        outputs: list[Array],
        env_ids: Array,
        positions: Array,
        edits: Array | None,
    ) -> bool:
        """Fills `outputs` with the values of the `handles` that were read for some leaves.

        The last three arguments and the result are as in `gather`. Each position has as many of an
        array's handles, and none of those belongs to an earlier row. An output that holds objects
        gets the stored bytes. A position that is not stored reads as empty.
        """
        raise NotImplementedError

    def scale_by(self, statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        """As `mean_and_std`, for statistics that may be fixed."""
        if not statistics.fixed:
            return self.mean_and_std(statistics)
        device = self.store.device
        mean, std = upload(np.array(statistics.fixed), widest_float(device), device)
        return mean, std

    def is_limited(self, mode: int) -> bool:
        return bool(mode & LIMITED) and not self.store.runtime.signals[STOPS] & 1

    def prepare_write(self, env_ids: Array, mode: int) -> None:
        """Under the lock: raises if this process may not write to the envs, or else lets it."""
        self.store.runtime.require_writable()
        if self.store.schema.endings and not mode & WHOLE_EPISODE:
            self.store.runtime.writers.refuse_turns(env_ids)
        self.store.mark_dirty()

    def admit_write(self, env_ids: Array, lengths: Array, steps: int, mode: int) -> int:
        """Under the lock: DONE if the envs may get `lengths` rows for `steps` steps each."""
        store = self.store
        rate_limiter = self.rate_limiter if self.is_limited(mode) else None
        if not store.runtime.cancel_claims(LOCK_WAIT_SECONDS):
            return BUSY
        self.prepare_write(env_ids, mode)
        if mode & NO_OVERWRITE and store.runtime.signals[QUEUE_CLOSED]:
            return ENDED
        if mode & NO_OVERWRITE and (store.sizes(env_ids) + lengths > store.max_length).any():
            return FULL
        if rate_limiter and not rate_limiter.admits_write(
            int(store.next.sum()), len(env_ids) * steps
        ):
            return HELD_BACK
        return DONE

    def admit_draw(self, count: int, has_anchors: bool, mode: int) -> int:
        """Under the lock: DONE if `count` anchors may be drawn now, or else why not."""
        if not has_anchors and self.store.runtime.is_overwriting(self.store.schema):
            return BUSY
        rate_limiter = self.rate_limiter if self.is_limited(mode) else None
        is_admitted = not rate_limiter or rate_limiter.admits_draw(
            int(self.store.next.sum()), count
        )
        if has_anchors:
            return DONE if is_admitted else HELD_BACK
        if rate_limiter and is_admitted and rate_limiter.let_one_write_pass():
            self.store.lock.notify()
        return EMPTY

    def retry(
        self,
        attempt: Callable[[bool], int],
        timeout: float | None,
        waits_for: tuple[int, ...] = (),
    ) -> tuple[int, bool]:
        """Calls ``attempt(is_stopped)`` until its status is neither BUSY nor in `waits_for`.

        Gives up after `timeout` seconds, or on a stop, however brief. Returns the last status, and
        whether there was a stop.
        """
        guard = self.store.lock
        runtime = self.store.runtime
        began = time.monotonic()
        deadline = math.inf if timeout is None else began + timeout
        stop = runtime.signals[STOPS] | 1
        while True:
            seen = guard.version
            is_stopped = runtime.signals[STOPS] >= stop
            status = attempt(is_stopped)
            if status == DONE or _is_given_up.get()():
                return status, is_stopped
            if status == BUSY:
                left = max(deadline, began + _GRACE) - time.monotonic()
                if left <= 0:
                    return status, is_stopped
                if guard.held():  # so those in the way cannot commit
                    runtime.cancel_claims(left)
                elif guard.call(
                    lambda: True, min(left, LOCK_WAIT_SECONDS), False
                ):  # which also repairs
                    guard.wait(seen, 0.001 if runtime.copiers() else 0)
                continue
            left = deadline - time.monotonic()
            if status not in waits_for or is_stopped or left <= 0:
                return status, is_stopped
            self.require_shared()
            if guard.held():
                raise BlockingError(
                    "cannot wait inside frozen(): nobody else can change the buffer"
                )
            guard.wait(seen, left)

    def require_shared(self) -> None:
        if not self.store.is_shared:
            raise BlockingError(
                "only a shared buffer can wait: pass allow_multiprocess=True, for threads too"
            )

    def describe_obstacle(self) -> str:
        """Who made a call BUSY."""
        if holder := lock.holder_of(self.store.lock.memory):
            return f"the buffer's lock is held by {lock.describe_thread(holder)}"
        if copiers := self.store.runtime.copiers():
            return f"it waited for a copy by {lock.describe_thread(copiers[0])}"
        return "others kept the buffer busy"
