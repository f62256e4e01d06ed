"""`Sampler`, which draws and reads the batches of one buffer or reader in one process."""

from collections.abc import Callable

import numpy as np
import torch

from alfbuf.buffers.outputs import deliver
from alfbuf.engine import batch_maker_for
from alfbuf.engine.anchors import ValidAnchors
from alfbuf.engine.batch_maker import BatchMaker, RawBatch
from alfbuf.engine.interface import (
    ANCHOR_INFO_WORDS,
    BUSY,
    BUSY_BUT_COUNTED,
    COUNTED,
    DONE,
    EMPTY,
    HELD_BACK,
    LIMITED,
    PROBABILITY,
    REDRAW,
    REFUSED,
    Engine,
)
from alfbuf.engine.plan import DrawRule, Plan
from alfbuf.engine.transfers import FrameTransfers, find_frame_outputs
from alfbuf.errors import InvalidValueError, NotEnoughDataError, OutOfRangeError, WaitTimeoutError
from alfbuf.nest.structure import Nest
from alfbuf.replay import anchor_errors
from alfbuf.replay.batch_info import BatchInfo, info_of, info_on_device
from alfbuf.replay.listing import NamedEpisodes
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.scope import Scope
from alfbuf.replay.selectors.online import Online
from alfbuf.replay.selectors.python_draws import PythonDraws
from alfbuf.replay.selectors.scoped import ScopedDraws
from alfbuf.replay.selectors.selector import Selector
from alfbuf.store.selection import Fields, as_fields
from alfbuf.store.tensors import is_host, refuse_capture, widest_float
from alfbuf.system.memory import Array

_MAX_CACHED_MAKERS = 256
_NO_ANCHOR_INFOS = np.empty((0, ANCHOR_INFO_WORDS), np.int64)


class Sampler:
    """Makes batches from an engine, a list of transforms and a selector.

    `get_batch` takes three steps, all of which are on its hot path. It looks up the `BatchMaker`
    for its arguments, has `sample` draw anchors and read the leaves there, and has `finish` turn
    the leaves into the caller's batch. A sampler holds only caches, so it can be made anew at any
    time.

    Args:
        output: the device that batches are delivered to.
        scope: the only episodes to read. None reads all.
        is_limited: whether the engine's limiter, if it has one, counts draws and holds them back.

    Attributes:
        info_device: the device for the tensors of a `BatchInfo`, or None for the host.
    """

    def __init__(
        self,
        engine: Engine,
        pipeline: Pipeline,
        selector: Selector,
        output: torch.device,
        scope: Scope | None = None,
        is_limited: bool = True,
    ) -> None:
        self.pipeline = pipeline
        self.output = output
        self.info_device = None if is_host(output) else output
        self._engine = engine
        self._selector = selector
        self._scope = scope
        self._makers: dict[tuple[object, ...], BatchMaker] = {}

        self._rate_limiter = engine.rate_limiter if is_limited else None
        self._mode = LIMITED | COUNTED if self._rate_limiter else 0
        # The engine would replace an anchor that a writer overran by one from any episode. So with
        # a scope it refuses the batch instead, and `_wait_for_batch` draws all of it again.
        self._overrun_mode = 0 if scope else REDRAW

        self._python_draws = _python_draws_for(engine, selector, scope)
        self._draw_and_read: Callable[..., int] = engine.sample
        if self._python_draws:
            self._draw_and_read = self._python_draws.sample
        self._draws_on_host = bool(
            self._python_draws or self._rate_limiter or isinstance(selector, Online)
        )

        self._pins_outputs = output.type == "cuda"
        self._uses_gpu = self._pins_outputs or not engine.store.on_host
        self._move_to = None if output == engine.store.device else output

    def batch_maker(
        self,
        length: int | None,
        boundary: str,
        burn_in: int,
        groups: int | None,
        fields: Fields = None,
        is_drawn: bool = True,
    ) -> BatchMaker:
        """Returns the batch maker for these arguments of `get_batch`, and raises if they are bad.

        The arguments are checked only the first time, since the maker is cached. Pass
        ``is_drawn=False`` to read at anchors that the caller names, with no part for the selector.
        """
        if fields is not None:
            fields = as_fields(fields)
        # The key holds the types too, since 1.0 and True equal 1, but must be refused.
        types = type(length), type(burn_in), type(groups)
        key = length, boundary, burn_in, groups, fields, is_drawn, types
        try:
            return self._makers[key]
        except (KeyError, TypeError):  # The TypeError is for an argument that cannot be hashed.
            pass

        store = self._engine.store
        plan = self.pipeline.plan(
            store.envs, store.schema.longest, length, boundary, burn_in, groups, fields
        )
        if is_drawn and not self._python_draws:
            plan = plan._replace(draw_rule=self._selector.draw_rule() or DrawRule())
        maker = self.batch_maker_for_plan(
            plan, is_grouped=groups is not None, has_time_axis=length is not None
        )
        # A tensor can stand for a number, but it makes no key, since its value may change.
        is_cacheable = all(issubclass(each, int | np.integer | None) for each in types)
        if is_cacheable and len(self._makers) < _MAX_CACHED_MAKERS:
            self._makers[key] = maker
        return maker

    def batch_maker_for_plan(self, plan: Plan, is_grouped: bool, has_time_axis: bool) -> BatchMaker:
        """Returns a new batch maker for `plan`, which is not cached.

        Args:
            is_grouped: whether batches have a first axis for the plan's groups.
            has_time_axis: whether batches have an axis for the rows of a window.
        """
        options = {
            "is_grouped": is_grouped,
            "has_time_axis": has_time_axis,
            "pinned": self._pins_outputs,
        }
        goes_from_host_to_device = self._engine.store.on_host and self.info_device
        if goes_from_host_to_device:
            frames = find_frame_outputs(self._engine, plan)
            if frames:
                return FrameTransfers(self._engine, plan, frames, self.output, **options)
        return batch_maker_for(self._engine, plan, **options)

    def sample(
        self, maker: BatchMaker, size: int, timeout: float | None
    ) -> tuple[list[torch.Tensor], BatchInfo]:
        """Draws `size` anchors for each group, and returns the leaves read there, with their info.

        `timeout` and the errors are those of `get_batch`. Pass the leaves on to `finish`.
        """
        if self._uses_gpu:
            if not self._draws_on_host:
                drawn = maker.draw(size)
                if drawn:
                    leaves, device_info = drawn
                    return leaves, info_on_device(device_info, self.output)
            refuse_capture()
        status, leaves, anchor_infos, row_infos = maker.make(
            size, self._mode, self._draw_and_read, self._overrun_mode
        )
        if status:
            is_counted = status == BUSY_BUT_COUNTED
            raw_batch = self._wait_for_batch(maker, size, timeout, is_counted)
            _, leaves, anchor_infos, row_infos = raw_batch
        return leaves, info_of(anchor_infos, row_infos, self.info_device)

    def finish(
        self, maker: BatchMaker, leaves: list[torch.Tensor], pipeline: Pipeline | None = None
    ) -> Nest:
        """Packs the leaves into a nest on the output device, and passes that through each `Map`.

        Give `pipeline` if the maker's plan came from another pipeline than this sampler's.
        """
        batch = deliver(self._engine.store, maker.plan.record, leaves, self._move_to)
        return (pipeline or self.pipeline).finish(batch)

    def hand_over(
        self, maker: BatchMaker, raw_batch: RawBatch, pipeline: Pipeline | None = None
    ) -> tuple[Nest, BatchInfo]:
        """Turns a raw batch into the batch and the info that a user gets, through `finish`."""
        _, leaves, anchor_infos, row_infos = raw_batch
        batch = self.finish(maker, leaves, pipeline)
        return batch, info_of(anchor_infos, row_infos, self.info_device)

    def row_runs(self, episodes: NamedEpisodes | None = None) -> Array | None:
        """Returns the rows that this sampler may read, in the form that `Scope.rows` gives.

        With `episodes`, it returns only those in these episodes. None stands for all rows.
        """
        if episodes is None and self._scope is None:
            return None
        store = self._engine.store
        with store.lock_when_no_write_is_open():
            scope = self._scope if episodes is None else Scope(store, episodes, self._scope)
            assert scope
            return scope.rows(store)

    def read(self, maker: BatchMaker, env_ids: Array, positions: Array) -> RawBatch:
        """Reads the batch at a caller's anchors, whose env ids and positions are ``[N]``.

        Raises:
            OutOfRangeError: if one of them is not a valid anchor, or lies outside the scope.
        """
        refuse_capture()
        while True:
            raw_batch = maker.at(env_ids, positions)
            status, _, anchor_infos, _ = raw_batch
            if status == DONE:
                break
            # If this does not raise, a writer has made the anchors valid since, so read again.
            self._require_valid(maker, env_ids, positions)
        if self._scope and len(env_ids):
            anchors_in_scope = self._require_in_scope(maker, env_ids, positions)
            anchor_infos.view(np.float64)[:, PROBABILITY] = 1 / anchors_in_scope
        return raw_batch

    def masses(self, maker: BatchMaker) -> Array:
        """Returns the sum of the valid anchors' weights for each group, or 0 if it has none."""
        store = self._engine.store
        if self._python_draws:
            with store.lock:
                return self._python_draws.masses(maker.plan)
        with store.cursor_lock:
            # A draw of no anchors only works out the masses.
            if self._engine.draw(maker.prepared, _NO_ANCHOR_INFOS, 0) == REFUSED:
                raise self._refusal_error(maker, 0)
            return maker.prepared.masses.copy()

    def can_sample(self, maker: BatchMaker, size: int) -> bool:
        """Returns whether `sample` would give a batch of `size` now, without waiting."""
        store = self._engine.store
        with store.cursor_lock:
            if self._rate_limiter and self._engine.is_limited(self._mode):
                added = int(store.next.sum())
                if not self._rate_limiter.would_admit_draw(added, size * maker.plan.groups):
                    return False
            return bool(self.masses(maker).all())

    def _require_valid(self, maker: BatchMaker, env_ids: Array, positions: Array) -> None:
        """Raises, with the reason, unless all these rows are valid anchors."""
        store = self._engine.store
        with store.lock:
            store.find_stored(env_ids, positions, may_be_gone=False)
            store.refuse_dropped(env_ids, positions)
            is_valid = ValidAnchors(self._engine, maker.plan.rule).holds(env_ids, positions)
            if not is_valid.all():
                env = env_ids[~is_valid][0]
                position = positions[~is_valid][0]
                raise anchor_errors.invalid_anchor(maker, self.pipeline, env, position)

    def _require_in_scope(self, maker: BatchMaker, env_ids: Array, positions: Array) -> int:
        """Raises unless the anchors are in the scope. Returns how many valid ones the scope has."""
        assert isinstance(self._python_draws, ScopedDraws)
        with self._engine.store.lock:
            (anchors,) = self._python_draws.anchors_by_group(maker.plan)
            is_outside = ~anchors.holds(env_ids, positions)
        if is_outside.any():
            raise OutOfRangeError(
                f"a sample at position {positions[is_outside][0]} of env "
                f"{env_ids[is_outside][0]} does not lie in the reader's episodes"
            )
        return anchors.count

    def _wait_for_batch(
        self, maker: BatchMaker, size: int, timeout: float | None, is_counted: bool
    ) -> RawBatch:
        """Tries again after a first try failed, for as long as the call may wait, or raises.

        `is_counted` says whether the limiter has already admitted and counted this batch.
        """
        engine = self._engine
        raw_batch: RawBatch | None = None

        def attempt(is_stopped: bool) -> int:
            nonlocal raw_batch, is_counted
            mode = self._mode & ~LIMITED if is_stopped else self._mode
            if is_counted:
                mode = 0
            raw_batch = maker.make(size, mode, self._draw_and_read, self._overrun_mode)
            status, *_ = raw_batch
            if status == BUSY_BUT_COUNTED:
                is_counted = True
                return BUSY
            if status == EMPTY and is_counted:
                # The rows have gone. The limiter must hear of that, since it may hold writers back.
                is_counted = False
                return BUSY
            was_overrun = self._scope and status == REFUSED
            return BUSY if was_overrun else status

        # Only a shared buffer waits for data, since nobody else can add to a private one. A call
        # with timeout=0 never sleeps. It counts as waiting, so that it raises a WaitTimeoutError.
        wants_to_wait = timeout is not None or self._rate_limiter is not None
        waits_for_data = wants_to_wait and (engine.store.is_shared or timeout == 0)
        waits_for = (EMPTY, HELD_BACK) if waits_for_data else (HELD_BACK,)
        status, is_stopped = engine.retry(attempt, timeout, waits_for)
        if status == DONE:
            assert raw_batch is not None
            return raw_batch
        if status == REFUSED:
            raise self._refusal_error(maker, size)
        if status == EMPTY and (is_stopped or not waits_for_data):
            raise self._no_data_error(maker)
        if status == BUSY:
            reason = engine.describe_obstacle()
        elif self._rate_limiter:
            reason = "there was too little data, or the limiter held it back"
        else:
            reason = "there was too little data"
        raise WaitTimeoutError(f"no batch in {timeout} s: {reason}")

    def _refusal_error(self, maker: BatchMaker, size: int) -> InvalidValueError:
        """Finds out why the engine refused to draw `size` anchors for each group.

        It raises if the batch is too large for the limiter, or if a priority is too large.
        Otherwise the weights are out of range, and it returns the error that says so.
        """
        store = self._engine.store
        if self._rate_limiter and size:
            self._rate_limiter.require_enough_tolerance(anchors=size * maker.plan.groups)
        with store.lock:
            self._selector.check_priorities(store.state["largest_priority"])
        problem = "every (priority + eps) ** alpha is too near 0 to draw by"
        if widest_float(store.device) is not torch.float64:
            problem += ", or one is too large for this device's float32"
        return InvalidValueError(f"{problem}: lower alpha, or raise eps")

    def _no_data_error(self, maker: BatchMaker) -> NotEnoughDataError:
        """Returns the error that says why some group has nothing to draw."""
        group = int(self.masses(maker).argmin())
        draws = self._python_draws or PythonDraws(self._engine, self._selector)
        with self._engine.store.lock:
            anchors = draws.anchors_by_group(maker.plan)[group]
        if anchors.count:
            return anchor_errors.all_weights_are_zero(maker, self._selector, anchors.envs)
        has_scope = self._scope is not None
        return anchor_errors.no_valid_anchor(maker, self.pipeline, anchors.envs, has_scope)


def _python_draws_for(
    engine: Engine, selector: Selector, scope: Scope | None
) -> PythonDraws | None:
    """Returns the object that draws anchors in Python, or None if the engine can draw them.

    The engine's sum trees cover all episodes, and hold the weights of the buffer's own selector.
    So the engine cannot draw for a reader that has a scope, or another `Prioritized`.
    """
    if scope:
        return ScopedDraws(engine, selector, scope)
    weighting = selector.weighting()
    if weighting:
        is_engines = engine.weighting and weighting.alpha.owner is engine.weighting.alpha.owner
        if not is_engines:
            return ScopedDraws(engine, selector, None)
    return None if selector.draw_rule() else PythonDraws(engine, selector)
