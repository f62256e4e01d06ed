"""ReplayBuffer: a ring wired to its four parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.inputs import as_count, as_distinct_env_ids, as_handles, as_timeout, as_values
from alfbuf.buffers.layout import Layout
from alfbuf.buffers.ring import Ring, with_env_axis
from alfbuf.buffers.ring_buffer import Device, PathLike, RingBuffer
from alfbuf.errors import InvalidValueError, NotEnoughDataError
from alfbuf.kernels.protocol import BEGIN, CLOSED, PHASE, RESTART, STOP, WRITTEN, Array
from alfbuf.nest.structure import Nest
from alfbuf.replay import adding
from alfbuf.replay.batch_info import BatchInfo
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.limiter import SamplesPerInsert
from alfbuf.replay.part import Part, State, describe
from alfbuf.replay.reader import Plan, needs_episodes
from alfbuf.replay.sampler import Sampler
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.selectors.uniform import Uniform
from alfbuf.replay.transforms.transform import Transform


@eager
class ReplayBuffer(RingBuffer):
    """A `RingBuffer` to sample from. A sample starts at an *anchor*: an env and a position.

    Args:
        episodes: an `Episodes`, or the name of its layout. Without it, rows are just rows.
        selector: how anchors are drawn; by default `Uniform`.
        transforms: what is read at an anchor, innermost first.
        limiter: a `SamplesPerInsert`.

    The other arguments are `RingBuffer`'s.
    """

    _KIND = "ReplayBuffer"

    def __init__(
        self,
        data_spec: Nest,
        num_environments: int,
        max_length: int = 1024,
        *,
        episodes: Episodes | str | None = None,
        selector: Selector | None = None,
        transforms: Sequence[Transform] = (),
        limiter: SamplesPerInsert | None = None,
        device: Device = "cpu",
        allow_multiprocess: bool = False,
        name: str = "ReplayBuffer",
        seed: int | None = None,
        output_device: Device | None = None,
        path: PathLike | None = None,
        persistent: bool = True,
    ) -> None:
        self._episodes = Episodes(episodes) if isinstance(episodes, str) else episodes
        self._selector, self._limiter = Uniform() if selector is None else selector, limiter
        _require_kind("episodes", self._episodes, Episodes | None, "a layout or Episodes(...)")
        _require_kind("selector", self._selector, Selector, "a selector, such as Prioritized()")
        _require_kind("transforms", transforms, list | tuple, "a list")
        _require_kind("limiter", limiter, SamplesPerInsert | None, "SamplesPerInsert(...)")
        self._transforms = tuple(transforms)
        super().__init__(
            *(data_spec, num_environments, max_length, device, allow_multiprocess, name),
            seed=seed,
            output_device=output_device,
            path=path,
            persistent=persistent,
        )

    @property
    def episodes(self) -> Episodes | None:
        """The layout and its field paths."""
        return self._episodes

    @property
    def selector(self) -> Selector:
        """The selector. Anneal a `Prioritized` one with ``buffer.selector.beta = ...``."""
        return self._selector

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The transforms, innermost first."""
        return self._transforms

    @property
    def limiter(self) -> SamplesPerInsert | None:
        """The limiter."""
        return self._limiter

    @property
    def output_spec(self) -> Nest:
        """The nested spec of one row of a batch, after the transforms."""
        return self._reading.output.spec

    def add_batch(
        self,
        batch: Nest,
        env_ids: Any = None,
        *,
        final_observation: Any = None,
        priorities: Any = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one step to each of some envs, overwriting their oldest.

        Args:
            batch: leaves ``[len(env_ids), ...]``.
            env_ids: distinct ids; by default all.
            final_observation: for ``"same_step"``: a batch of observations, or gymnasium's
                ``infos["final_obs"]``. Read only where a flag is set, and required there.
            priorities: ``[len(env_ids)]``; by default the largest seen so far.
            timeout: the most seconds to wait for the limiter, before a `TimeoutError`.
        """
        if env_ids is not None:
            env_ids = with_env_axis(env_ids)
        offer = self._offers[final_observation is not None]
        if priorities is not None or not offer or offer(batch, env_ids, 0) != WRITTEN:
            self._adder.add(batch, env_ids, final_observation, priorities, timeout)

    def add(
        self,
        step: Nest,
        env_id: int = 0,
        *,
        final_observation: Any = None,
        priorities: Any = None,
        timeout: float | None = None,
    ) -> None:
        """As `add_batch`, for one env and with no batch axis."""
        if type(env_id) is not int:
            env_id = as_count("env_id", env_id, 0)
        offer = self._offers[final_observation is not None]
        if priorities is not None or not offer or offer(step, env_id, 0) != WRITTEN:
            self._adder.add(step, env_id, final_observation, priorities, timeout)

    def add_episode(
        self,
        steps: Nest,
        env_id: int = 0,
        *,
        final_observation: Any = None,
        priorities: Any = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one whole episode, with leaves ``[time, ...]``, and closes it.

        The env's open episode, if any, is closed first. Only the last step may have a flag set.
        `final_observation` is the one after it. ``"same_step"`` needs it, and in ``"next_step"``
        a final row may hold it.
        """
        env_id = as_count("env_id", env_id, 0)
        self._require_episodes("add_episode")
        self._adder.add_episode(steps, env_id, final_observation, priorities, timeout)

    def end_episodes(self, env_ids: Any = None) -> None:
        """Closes episodes that will not go on, so that each env's next row starts a new one.

        A terminated row stays an anchor. A row whose next observation never came does not.
        """
        ids = as_distinct_env_ids(env_ids, self.num_environments)
        with self._ring.monitor:
            self._ring.set_cursor(PHASE, ids, CLOSED)

    def continue_episodes(self) -> None:
        """After a load: says that the envs were restored too, so their episodes go on."""
        ring = self._ring
        with ring.monitor:
            ring.set_cursor(PHASE, np.arange(ring.envs), ring.cursors[PHASE] & ~RESTART)

    def get_batch(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
        timeout: float | None = None,
    ) -> tuple[Nest, BatchInfo]:
        """Draws anchors, with replacement, and reads a step or a window at each.

        Args:
            batch_size: B.
            batch_length: None gives leaves ``[B, ...]``, and T gives ``[B, burn_in + T, ...]``.
            boundary: windows run over episode ends (``"cross"``), lie inside one episode
                (``"within"``), or have zeros outside their anchor's episode (``"pad"``).
            burn_in: rows to put before the anchor, which `BatchInfo.mask` leaves out.
            groups: P splits the envs into equal runs, and gives ``[P, B, ...]``, a batch from each.
            timeout: wait this many seconds for data and the limiter, then raise `TimeoutError`.
                With a limiter, None waits for as long as it takes.

        Raises:
            NotEnoughDataError: if there is no valid anchor, and the call does not wait.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = as_count("batch_size", batch_size)
        sampler = self._sampler
        request = sampler.request(batch_length, boundary, burn_in, groups)
        if timeout is None:
            leaves, info = sampler.sample(batch_size, request, None, self._limiter is not None)
        else:
            leaves, info = sampler.sample(batch_size, request, as_timeout(timeout), True)
        return self._reading.output.pack(self._deliver(leaves)), info

    def can_sample(
        self,
        batch_size: int = 1,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
    ) -> bool:
        """Whether `get_batch` with these arguments would give a batch now, without waiting."""
        try:
            request = self._sampler.request(batch_length, boundary, burn_in, groups)
        except NotEnoughDataError:  # a window that is longer than the ring
            return False
        return self._sampler.can_sample(as_count("batch_size", batch_size), request)

    def update_priority(self, env_ids: Any, positions: Any, priorities: Any) -> None:
        """Sets the priorities of steps. Ids and positions broadcast, to the shape of `priorities`.

        Positions that are gone are skipped. Of duplicates, the last wins.
        """
        ring, handles = self._ring, as_handles(env_ids, positions)
        values = as_values("priorities", priorities, adding.PRIORITY, handles[0].shape, None)
        largest = self._selector.check_priorities(values)
        with ring.monitor:
            rows, kept = ring.resolve(*handles, skip_gone=True)
            if kept is not None:
                values = values[kept]
                largest = self._selector.check_priorities(values)
            if self._selector.bars_by_priority:
                ring.monitor.notify()
            self._selector.note_largest(ring.state, largest)
            self._selector.set_priorities(ring.state, rows.ravel(), values.ravel())

    def gather_all(self) -> tuple[Nest, BatchInfo]:
        """Every row as it is stored, oldest first, as ``[num_environments, T, ...]``.

        Envs with fewer than T rows end in zeros, where the mask is false.
        """
        leaves, info = self._sampler.gather_all()
        return self._ring.record.pack(self._deliver(leaves)), info

    def get_episode_begin_position(self, pos: Any, env_ids: Any) -> torch.Tensor:
        """Where the episodes of stored rows began, even if that row is gone."""
        return self._as_output(np.array(self._bounds(pos, env_ids)[0][BEGIN]))

    def steps_to_episode_end(self, pos: Any, env_ids: Any) -> torch.Tensor:
        """How far stored rows are from the last row of their episode, or its newest so far."""
        bounds, positions = self._bounds(pos, env_ids)
        return self._as_output(np.array(bounds[STOP] - 1 - positions))

    def set_field(self, path: str | None, env_ids: Any, positions: Any, values: Nest) -> None:
        """As in `RingBuffer`. The flags that end episodes cannot be changed."""
        if episodes := self._episodes:
            flags = {episodes.terminated, episodes.truncated}
            if touched := flags.intersection(self._ring.record.part(path).paths):
                raise InvalidValueError(f"cannot set {touched.pop()!r}: it says where episodes end")
        super().set_field(path, env_ids, positions, values)

    def extra_repr(self) -> str:
        return "\n".join([super().extra_repr(), *map(repr, self._parts())])

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_sampler"], state["_adder"], state["_offers"]
        return state

    def _parts(self) -> list[Part]:
        parts = [self._episodes, self._selector, *self._transforms, self._limiter]
        return [part for part in parts if part is not None]

    def _plan(self, layout: Layout) -> Layout:
        record, envs, max_length = layout.record, layout.envs, layout.max_length
        flags = self._episodes.flags(record) if self._episodes else None
        self._reading = Plan(record, self._episodes, self._transforms)
        slots = {k: v for part in self._parts() for k, v in part.slots(envs, max_length).items()}
        return Layout(record, envs, max_length, slots, flags)

    def _attach(self, ring: Ring) -> None:
        super()._attach(ring)
        self._sampler = Sampler(ring, self._reading, self._selector, self._limiter, self._output)
        self._adder = adding.Adder(ring, self._episodes, self._selector, self._limiter)
        self._offers = self._adder.offers

    def _describe(self, layout: Layout) -> dict[str, Any]:
        names = ("episodes", "selector", "transforms", "limiter")
        parts = {name: describe(getattr(self, f"_{name}")) for name in names}
        return super()._describe(layout) | parts

    def _check_state(self, state: State) -> None:
        for part in self._parts():
            part.check_state(state)

    def _check_write(self, batch: Nest, env_ids: Any, mode: int) -> tuple[list[Any], Array]:
        return self._adder.check_without_final_rows(batch, env_ids, mode)

    def _require_episodes(self, what: str) -> Episodes:
        if self._episodes is None:
            raise needs_episodes(what)
        return self._episodes

    def _bounds(self, positions: Any, env_ids: Any) -> tuple[Array, Array]:
        episodes, ring = self._require_episodes("this method"), self._ring
        handles = as_handles(env_ids, positions)
        with ring.monitor:
            ring.resolve(*handles, skip_gone=False)
            return episodes.bounds(ring.state, *handles), handles[1]


def _require_kind(name: str, value: Any, kind: Any, hint: str) -> None:
    if not isinstance(value, kind):
        raise InvalidValueError(f"{name}: expected {hint}, got {value!r}")
