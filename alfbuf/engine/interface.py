"""The calls that every engine offers, and the numbers that they take and return.

A call never waits long. If it cannot do its work at once, it returns a *status* that says why, and
`Engine.retry` sleeps and tries again. A call's *mode* is a set of bits that adjusts what it does.

A sample is made in two steps, which `Engine.sample` joins. `Engine.draw` chooses anchors, and
describes each with an *anchor info*. `Engine.read` finds the rows of each anchor's window,
describes each with a *row info*, and copies their values to the outputs.

The C in native/ mirrors the statuses, the modes and both infos. Do not change one side alone.
"""

import abc
import contextlib
import contextvars
import math
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from alfbuf.engine.outputs import allocators_for
from alfbuf.engine.plan import Plan, Statistics, Weighting
from alfbuf.engine.rate_limiter import RateLimiter
from alfbuf.errors import BlockingError
from alfbuf.nest.structure import Nest
from alfbuf.store.runtime import QUEUE_CLOSED, STOPS
from alfbuf.store.store import Store
from alfbuf.store.tensors import upload, widest_float
from alfbuf.system import lock
from alfbuf.system.memory import Array
from alfbuf.typing import Integers, Numbers

if TYPE_CHECKING:
    from alfbuf.engine.native.host import HostEngine
    from alfbuf.engine.rewards import NewRewards

# The statuses. A call that returns any but DONE has stored nothing.
DONE = 0  # The call did its work.
REFUSED = 1  # The engine cannot take these inputs. Python converts them, or says what is wrong.
BUSY = 2  # Somebody else holds the lock, or is copying rows that the call needs.
FULL = 3  # There is no room for the write.
EMPTY = 4  # There is nothing to draw or to take.
HELD_BACK = 5  # The rate limiter makes the call wait.
ENDED = 6  # The queue is closed, or the buffer is stopped.
BUSY_BUT_COUNTED = 7  # As BUSY, but the rate limiter has counted the batch already.

# This stands in `PreparedPlan.handles` for the leaf of a text or ragged output.
NEEDS_NO_DECODING = -1

# The bits of a mode.
LIMITED = 1  # The rate limiter may hold the call back, unless the buffer is stopped.
COUNTED = 2  # The rate limiter counts the anchors of this call as drawn.
TIME_AXIS = 4  # For `append`: the leaves have a time axis.
NO_OVERWRITE = 8  # For `append`: a write that would evict a row is FULL.
CONVERTED = 16  # For `append` and `update`: Python has checked and converted the inputs.
WHOLE_EPISODE = 32  # For `append`: the rows are one whole episode.
REDRAW = 64  # For `read`: an anchor that is not valid is drawn anew. Otherwise it is REFUSED.
MUST_FIT = 128  # For `append`: more steps than a ring holds are REFUSED. Otherwise the last stay.
KEYED = 256  # For `read` on the host: the first anchor's SEED replaces the store's generator.

# An anchor info is an array of int64 words. These are their indices.
ENV = 0  # The anchor's env id.
POSITION = 1  # The anchor's position.
PROBABILITY = 2  # The probability that one draw gives this anchor, as the bits of a float64.
WEIGHT = 3  # The importance weight, as the bits of a float64.
SEED = 4  # The seed of the sample's own random numbers, such as those that choose its goal.
ANCHOR_INFO_WORDS = 5  # The length of the array.

# A row info is also an array of int64 words, and begins with the row's own ENV and POSITION. A row
# of padding has the position of its anchor. Each offset is counted from POSITION.
TO_FIRST = 2  # The offset of the first stored row of the row's episode, which is at most 0.
TO_LAST = 3  # The offset of the last stored row of that episode.
STEPS_LEFT = 4  # The episode's stored steps from this row on. It is 0 on a final row.
ROW_FLAGS = 5  # The bits that are listed below.
TO_GOAL = 6  # The offset of the step that gives a relabelled row its new goal.
EDITS = 7  # The env's count of edits when the row was found. A later edit makes a read stale.
ROW_INFO_WORDS = 8  # The length of the array.

# The bits of ROW_FLAGS.
IS_REAL = 1  # The row is not padding.
IS_LEARNED = 2  # The batch's mask is true here: the row is a step, and no padding or burn-in.
IS_FIRST = 4  # The row is the first of its episode.
IS_LAST = 8  # The row is the last of a closed episode.
ENDS_TERMINATED = 16  # The last step of the row's episode is stored, and terminated.
IS_CLOSED = 32  # The row's episode will get no more rows.
IS_RELABELLED = 64  # The row gets a new goal.
STRATEGY_SHIFT = 8  # The bits from this one up hold the goal's index in `Relabelling.strategies`.

# The `extents` of a write are int64 [2, envs]. These are the indices of the two rows.
LENGTHS = 0  # The caller says here how many steps to write to each env.
FIRSTS = 1  # The engine says here which position the first of those steps got.

# One call waits this long for the lock, and is then BUSY.
LOCK_WAIT_SECONDS = 0.1
# `Engine.retry` repeats a BUSY call this long even with no timeout left, as locks are held briefly.
_LEAST_BUSY_SECONDS = 0.5
# It looks this often whether a copy outside the lock has ended.
_COPY_POLL_SECONDS = 0.001

_is_given_up = contextvars.ContextVar[Callable[[], bool]]("is_given_up", default=lambda: False)


@contextlib.contextmanager
def interruptible(is_given_up: Callable[[], bool]) -> Iterator[None]:
    """Makes this thread's `Engine.retry` end, as at a timeout, soon after `is_given_up` is true."""
    token = _is_given_up.set(is_given_up)
    try:
        yield
    finally:
        _is_given_up.reset(token)


def extents_of(lengths: npt.ArrayLike) -> Array:
    """Returns the `extents` for an `Engine.append` that writes ``lengths[i]`` steps to env i."""
    extents = np.zeros((2, *np.shape(lengths)), np.int64)
    extents[LENGTHS] = lengths
    return extents


def set_importance_weights(anchor_infos: Array, beta: float) -> None:
    """Sets each anchor's WEIGHT from the PROBABILITY of all the anchors in its group.

    The usual weight is ``(N * probability) ** -beta``, divided by the largest in the group. N
    cancels out, and the largest weight is that of the least likely anchor.
    """
    floats = anchor_infos.view(np.float64)
    probabilities = floats[..., PROBABILITY]
    with np.errstate(invalid="ignore"):  # An anchor that a caller gave may have probability 0.
        floats[..., WEIGHT] = (probabilities.min(axis=-1, keepdims=True) / probabilities) ** beta


class PreparedPlan(NamedTuple):
    """A plan in the form in which one engine runs it. The C reads `code` by its index.

    Attributes:
        plan: The plan, which the engine may have rewritten for `handles` and `rewards`.
        filled: The indices of the outputs that `Engine.read` fills. A `Reading` computes the rest.
        masses: float64 ``[groups]``. A group's *mass* is the sum of the weights of its valid
            anchors. Each call that draws writes the masses that it found here.
        code: Whatever else the engine needs. Only the engine that made it looks inside.
        handles: The indices of the outputs that first hold the handles of a byte field. Each maps
            to the stored leaf whose values replace them, or to NEEDS_NO_DECODING.
        rewards: The output that a user's `reward_fn` completes, if there is one.
    """

    plan: Plan
    filled: list[int]
    masses: Array
    code: object
    handles: Mapping[int, int] = types.MappingProxyType({})
    rewards: "NewRewards | None" = None


class Engine(abc.ABC):
    """Carries out the writes and samples of one store.

    A call takes the store's lock itself, unless its docstring asks the caller to hold it. For a
    batch of B samples, `anchor_infos` is int64 ``[*groups, B, ANCHOR_INFO_WORDS]``, and `row_infos`
    is int64 ``[*groups, B, *time, ROW_INFO_WORDS]``. `groups` and `time` are one axis or none.

    Attributes:
        store: The store.
        weighting: How priorities become weights, or None if the store has no priorities.
        rate_limiter: The rate limiter, or None.
        allocator: Takes the indices of some leaves, and returns the `OutputAllocator` that makes
            their outputs for `gather`.
        value_allocator: Does that for `read_values`.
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
    def native_engine(self) -> "HostEngine":
        """The C engine over the store's index on the host, which answers the rarer questions.

        For a host engine, it is that engine itself. For a store on a device, hold the store's lock
        while you use it, because taking that lock brings the host's copy of the index up to date.
        """

    @property
    def own_bytes(self) -> int:
        """The bytes of memory that the engine takes beside those of the store."""
        return 0

    def check(self) -> None:
        """Raises if an earlier call that did not wait for the device turned out to be faulty."""
        return

    def is_surely_full(self) -> bool:
        """Says whether a device engine knows, without waiting, that every ring is full.

        False means nothing: the caller then has to look at the store's cursors.
        """
        return False

    @abc.abstractmethod
    def prepare(self, plan: Plan) -> PreparedPlan:
        """Does the work that all the batches of `plan` have in common."""

    @abc.abstractmethod
    def mean_and_std(self, statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the running statistics of all the steps so far.

        They are new tensors ``[statistics.size]`` on the store's device. Before the first step,
        the mean is 0 and the standard deviation is 1.
        """

    @abc.abstractmethod
    def append(
        self,
        record: Nest,
        env_ids: Integers | None,
        mode: int,
        final: Nest,
        priorities: Numbers | None,
        extents: Array | None,
        /,
    ) -> int:
        """Adds rows to some envs, all or nothing, and returns a status.

        Args:
            record: The steps, as the user gave them. With CONVERTED, it is a list of leaves
                ``[envs, time, ...]``.
            env_ids: Distinct env ids, or None for all envs. An int names one env, and the leaves
                then have no env axis. With CONVERTED, it is an array.
            mode: The bits of the mode.
            final: None, or the observations for the final rows that follow the flagged steps or
                a WHOLE_EPISODE. With CONVERTED, they are a list of leaves ``[envs, ...]``.
            priorities: One priority for each step, or None for the largest so far.
            extents: None, or what `extents_of` returned. It needs CONVERTED.
        """

    @abc.abstractmethod
    def draw(self, prepared: PreparedPlan, anchor_infos: Array, mode: int, /) -> int:
        """Fills `anchor_infos` with newly drawn anchors, and returns a status. It reads no values.

        With an empty `anchor_infos`, it only updates ``prepared.masses``.
        """

    @abc.abstractmethod
    def read(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Sequence[Array],
        mode: int,
        /,
    ) -> int:
        """Reads the samples at the ENV and POSITION of `anchor_infos`, and returns a status.

        It fills `row_infos`, and `outputs`, which has one array for each of ``prepared.filled``.
        """

    @abc.abstractmethod
    def sample(
        self,
        prepared: PreparedPlan,
        anchor_infos: Array,
        row_infos: Array,
        outputs: Sequence[Array],
        mode: int,
        /,
    ) -> int:
        """Does `draw` and then `read`. Samples that a writer overran meanwhile are drawn again."""

    @abc.abstractmethod
    def update(
        self, env_ids: Integers, positions: Integers, priorities: Numbers, mode: int, /
    ) -> int:
        """Sets the priorities of those rows that are still stored, and returns a status."""

    @abc.abstractmethod
    def take(self, count: int, outputs: Sequence[Array], /) -> int:
        """Moves a queue's oldest `count` rows to `outputs`, one for each leaf. Returns a status."""

    @abc.abstractmethod
    def gather(
        self,
        leaves: Sequence[int],
        env_ids: Array,
        positions: Array,
        outputs: Sequence[Array],
        edits: Array | None,
        /,
    ) -> bool:
        """Copies stored rows from host memory. A byte field gives its handles.

        Args:
            leaves: The indices of the leaves to copy.
            env_ids: The env ids, ``[N]``.
            positions: The positions, ``[N, k]``. A negative one reads as zeros.
            outputs: One array ``[N, k, ...]`` for each leaf.
            edits: The EDITS of the rows' infos, ``[N]``. With None, the caller must hold the lock.

        Returns:
            False if a writer evicted or edited one of the rows, so that the copies may be torn.
        """

    @abc.abstractmethod
    def read_values(
        self,
        leaves: list[int],
        handles: list[Array],
        outputs: list[Array],
        env_ids: Array,
        positions: Array,
        edits: Array | None,
    ) -> bool:
        """Fetches and decodes the values of byte fields, given their handles.

        Args:
            leaves: The indices of the byte fields' leaves.
            handles: For each leaf, the handles that were read. They are divided evenly among
                `positions`, and none of them belongs to a row before its position.
            outputs: For each leaf, the array to fill. An array of objects gets the stored bytes,
                which are not decoded.
            env_ids: The env ids, ``[N]``.
            positions: The positions in those envs. One that is not stored reads as empty.
            edits: The EDITS of the rows' infos, ``[N]``. With None, the caller must hold the lock.

        Returns:
            False if a writer evicted or edited one of the rows, so that the values may be torn.
        """

    def statistics_to_scale_by(self, statistics: Statistics) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the mean and the std to scale by: the fixed ones, or else the running ones."""
        if not statistics.fixed:
            return self.mean_and_std(statistics)
        device = self.store.device
        mean, std = upload(np.array(statistics.fixed), widest_float(device), device)
        return mean, std

    def is_limited(self, mode: int) -> bool:
        """Says whether a rate limiter, if there is one, may hold back a call with this mode."""
        is_stopped = self.store.runtime.signals[STOPS] % 2 == 1
        return bool(mode & LIMITED) and not is_stopped

    def prepare_write(self, env_ids: Array, mode: int) -> None:
        """Raises if this process may not write to the envs, or else marks the store as dirty.

        The caller must hold the lock.
        """
        self.store.runtime.require_writable()
        if self.store.schema.endings and not mode & WHOLE_EPISODE:
            self.store.runtime.writers.refuse_interleaved_writes(env_ids)
        self.store.mark_dirty()

    def admit_write(self, env_ids: Array, lengths: Array, steps: int, mode: int) -> int:
        """Returns DONE if a write may be made now, or else the status that says why not.

        The caller must hold the lock, and must make the write if it is admitted.

        Args:
            env_ids: The envs to write to, ``[envs]``.
            lengths: The number of rows that each of them gets, ``[envs]``.
            steps: The length of the write's time axis, which the rate limiter counts for each env.
            mode: The write's mode.
        """
        store = self.store
        rate_limiter = self.rate_limiter if self.is_limited(mode) else None
        if not store.runtime.cancel_claims(LOCK_WAIT_SECONDS):
            return BUSY
        self.prepare_write(env_ids, mode)
        if mode & NO_OVERWRITE:
            if store.runtime.signals[QUEUE_CLOSED]:
                return ENDED
            if (store.sizes(env_ids) + lengths > store.max_length).any():
                return FULL
        if rate_limiter:
            rows_so_far = int(store.next.sum())
            if not rate_limiter.admits_write(rows_so_far, len(env_ids) * steps):
                return HELD_BACK
        return DONE

    def admit_draw(self, count: int, has_anchors: bool, mode: int) -> int:
        """Returns DONE if `count` anchors may be drawn now, or else the status that says why not.

        The caller must hold the lock. `has_anchors` says whether every group has a valid anchor.
        """
        store = self.store
        if not has_anchors and store.runtime.is_overwriting(store.schema):
            return BUSY
        rate_limiter = self.rate_limiter
        if not (rate_limiter and self.is_limited(mode)):
            return DONE if has_anchors else EMPTY
        is_admitted = rate_limiter.admits_draw(int(store.next.sum()), count)
        if has_anchors:
            return DONE if is_admitted else HELD_BACK
        # The writers may be waiting for this draw, which in turn needs more rows from them.
        if is_admitted and rate_limiter.let_one_write_pass():
            store.lock.notify()
        return EMPTY

    def retry(
        self,
        attempt: Callable[[bool], int],
        timeout: float | None,
        waits_for: tuple[int, ...] = (),
    ) -> tuple[int, bool]:
        """Repeats a call until it gets a status that is not worth waiting on.

        Between attempts, it sleeps until somebody changes the buffer.

        Args:
            attempt: Makes the call, and returns its status. Its argument says whether the buffer
                has been stopped since `retry` began, however briefly.
            timeout: The seconds after which to give up, or None for no limit.
            waits_for: The statuses to wait on, beside BUSY. A stop ends the wait on these.

        Returns:
            The last status, and whether the buffer had been stopped before that attempt.

        Raises:
            BlockingError: It would have to wait, but nobody else can change the buffer.
        """
        store_lock = self.store.lock
        runtime = self.store.runtime
        began = time.monotonic()
        deadline = math.inf if timeout is None else began + timeout
        # STOPS is odd while the buffer is stopped, so this is its value at this or the next stop.
        stop_count = runtime.signals[STOPS] | 1
        while True:
            seen_version = store_lock.version
            is_stopped = runtime.signals[STOPS] >= stop_count
            status = attempt(is_stopped)
            if status == DONE or _is_given_up.get()():
                return status, is_stopped

            if status == BUSY:
                seconds_left = max(deadline, began + _LEAST_BUSY_SECONDS) - time.monotonic()
                if seconds_left <= 0:
                    return status, is_stopped
                self._wait_while_busy(seen_version, seconds_left)
                continue

            seconds_left = deadline - time.monotonic()
            if status not in waits_for or is_stopped or seconds_left <= 0:
                return status, is_stopped
            self.require_shared()
            if store_lock.held():
                raise BlockingError(
                    "cannot wait inside frozen(): nobody else can change the buffer"
                )
            store_lock.wait(seen_version, seconds_left)

    def _wait_while_busy(self, seen_version: int, seconds_left: float) -> None:
        """Waits a little for whoever made a call BUSY."""
        store_lock = self.store.lock
        runtime = self.store.runtime
        if store_lock.held():
            # The writers that are in the way cannot commit while this thread has the lock.
            runtime.cancel_claims(seconds_left)
            return
        # Taking the lock also repairs what a dead holder left behind.
        got_lock = store_lock.call(lambda: True, min(seconds_left, LOCK_WAIT_SECONDS), False)
        if got_lock:
            store_lock.wait(seen_version, _COPY_POLL_SECONDS if runtime.copying_threads() else 0)

    def require_shared(self) -> None:
        """Raises `BlockingError` for a private buffer, in which no call may wait."""
        if not self.store.is_shared:
            raise BlockingError(
                "only a shared buffer can wait: pass allow_multiprocess=True, for threads too"
            )

    def describe_obstacle(self) -> str:
        """Says who made a call BUSY, for an error message."""
        if holder := lock.holder_of(self.store.lock.memory):
            return f"the buffer's lock is held by {lock.describe_thread(holder)}"
        if copying_threads := self.store.runtime.copying_threads():
            return f"it waited for a copy by {lock.describe_thread(copying_threads[0])}"
        return "others kept the buffer busy"
