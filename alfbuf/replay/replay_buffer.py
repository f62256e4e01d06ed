"""ReplayBuffer: a ring buffer wired to its four parts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.ring_buffer import DEFAULT_LENGTH, Device, PathLike
from alfbuf.buffers.writes import Write, attempts
from alfbuf.engine.anchors import infos_of_all_rows
from alfbuf.engine.interface import (
    BUSY,
    CONVERTED,
    FIRSTS,
    HELD_BACK,
    LIMITED,
    MUST_FIT,
    REFUSED,
    TIME_AXIS,
    WHOLE_EPISODE,
    extents_of,
)
from alfbuf.errors import WaitTimeoutError
from alfbuf.formats import folder
from alfbuf.nest.records import from_config
from alfbuf.nest.structure import Nest
from alfbuf.replay import copying, wiring, writes
from alfbuf.replay.batch_info import BatchInfo, info_of
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.episodic import EpisodicBuffer
from alfbuf.replay.internals import ReplayInternals
from alfbuf.replay.layouts import Env, checked_spec
from alfbuf.replay.limiter import SamplesPerInsert
from alfbuf.replay.part import describe
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.reader import Reader
from alfbuf.replay.sampler import Sampler
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.settings import SharedSettings
from alfbuf.replay.transforms.map import Map
from alfbuf.replay.transforms.transform import Transform
from alfbuf.store.inputs import as_count, as_timeout
from alfbuf.store.record import Record
from alfbuf.store.schema import Schema
from alfbuf.store.selection import Fields, select
from alfbuf.store.store import Store
from alfbuf.store.tensors import assign


@eager
class ReplayBuffer(EpisodicBuffer):
    """A `RingBuffer` to sample from. A sample starts at an *anchor*: an env and a position.

    Args:
        episodes: the gymnasium env or vector env whose steps are added, which picks the layout; or
            the name of a layout, or an `Episodes`. Without it, rows are just rows.
        selector: how anchors are drawn; by default `Uniform`.
        transforms: what is read at an anchor, innermost first.
        limiter: a `SamplesPerInsert`.
        sync: False has a buffer on a GPU read nothing back. A bad write or update is then skipped,
            a draw with no anchor is masked, and `check` raises.

    The other arguments are `RingBuffer`'s.
    """

    _KIND = "ReplayBuffer"

    def __init__(
        self,
        data_spec: Nest,
        num_environments: int,
        max_length: int | None = DEFAULT_LENGTH,
        *,
        episodes: Episodes | str | Env | None = None,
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
        max_bytes: int | None = None,
        sync: bool = True,
    ) -> None:
        self._sync = sync
        episodes = from_config(episodes)
        selector = from_config(selector)
        transforms = from_config(transforms)
        limiter = from_config(limiter)
        self._parts = wiring.checked_parts(episodes, selector, transforms, limiter)
        self._episodes, self._selector, self._transforms, self._limiter = self._parts
        super().__init__(
            checked_spec(data_spec, self._episodes),
            num_environments,
            max_length,
            device,
            allow_multiprocess,
            name,
            seed=seed,
            output_device=output_device,
            path=path,
            persistent=persistent,
            max_bytes=max_bytes,
        )
        for index, transform in enumerate(self._transforms):
            owner = transform.fn if isinstance(transform, Map) else transform
            if isinstance(owner, torch.nn.Module):
                self.add_module(f"transform{index}", owner)

    @property
    def episodes(self) -> Episodes | None:
        """The layout and its field paths."""
        return self._episodes

    @property
    def selector(self) -> Selector:
        """The selector. Anneal a `Prioritized` one with ``buffer.selector.beta = ...``."""
        self.internals.settings.refresh()
        return self._selector

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The transforms, innermost first."""
        self.internals.settings.refresh()
        return self._transforms

    @property
    def limiter(self) -> SamplesPerInsert | None:
        """The limiter."""
        return self._limiter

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
        if type(env_ids) is int:
            env_ids = [env_ids]
        status = self.internals.engine.append(
            batch, env_ids, LIMITED, final_observation, priorities, None
        )
        if status:
            write = Write(batch, env_ids, LIMITED, final_observation, priorities)
            self._add(write, timeout, is_refused=status == REFUSED)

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
        status = self.internals.engine.append(
            step, env_id, LIMITED, final_observation, priorities, None
        )
        if status:
            write = Write(step, env_id, LIMITED, final_observation, priorities)
            self._add(write, timeout, is_refused=status == REFUSED)

    def add_episode(
        self,
        steps: Nest,
        env_id: int = 0,
        *,
        final_observation: Any = None,
        priorities: Any = None,
        timeout: float | None = None,
    ) -> int:
        """Adds one whole episode, with leaves ``[time, ...]``, closes it, and gives its position.

        The env's open episode, if any, is cut first. Only the last step may have a flag set, and
        the episode is whole even if it has none. `final_observation` is the one after that step.
        ``"same_step"`` needs it, and in ``"next_step"`` a final row may hold it. An episode that
        does not fit its env whole is refused.
        """
        env_id = as_count("env_id", env_id, 0)
        self._require_episodes("add_episode")
        mode = LIMITED | TIME_AXIS | WHOLE_EPISODE
        write = self._convert(Write(steps, env_id, mode, final_observation, priorities))
        extents = extents_of([write.record[0].shape[1]])
        self._add(write._replace(extents=extents), timeout)
        return int(extents[FIRSTS, 0])

    def copy_from(self, other: "ReplayBuffer") -> None:
        """Adds the episodes of a buffer with the same fields, with their priorities.

        The layouts and the numbers of envs may differ. Users of both wait until it is done. If
        an env cannot hold all the rows that go to it, it raises and adds none. The env's own oldest
        rows make room, but only under a `max_length` that you chose.
        """
        wiring.require_kind("other", other, ReplayBuffer, "a ReplayBuffer")
        keeps_own_rows = bool(self._extend_mode & MUST_FIT)
        copying.copy_episodes(other, self, must_fit=True, keeps_own_rows=keeps_own_rows)

    def reader(
        self,
        episodes: Any = None,
        *,
        selector: Selector | None = None,
        transforms: Sequence[Transform] | None = None,
    ) -> Reader:
        """A second way to read the same rows, with no copy.

        Args:
            episodes: the only ones to read, named as for `batches`; by default all, with those
                that come later. No window leaves them.
            selector: by default `Uniform`, whatever the buffer's is. One that takes priorities
                draws by the buffer's.
            transforms: in the place of the buffer's.

        Raises:
            UnsupportedError: if a part needs state that the buffer does not keep.
        """
        return Reader(self, episodes, selector, transforms)

    def update_priority(self, env_ids: Any, positions: Any, priorities: Any) -> None:
        """Sets the priorities of steps. Ids and positions broadcast, to the shape of `priorities`.

        Positions that are gone are skipped. Of duplicates, the last wins.
        """
        self.internals.settings.refresh()
        if self.internals.engine.update(env_ids, positions, priorities, 0):
            update = writes.convert_update(self._selector, env_ids, positions, priorities)
            if self.internals.engine.retry(
                lambda _: self.internals.engine.update(*update, CONVERTED), None
            )[0]:
                writes.refuse_update(self.internals.store, *update[:2])

    def check(self) -> None:
        """Waits for the GPU, and raises if a call that read nothing back was bad."""
        self.internals.engine.check()

    def gather_all(self, *, fields: Fields = None) -> tuple[Nest, BatchInfo]:
        """Every row as it is stored, oldest first, as ``[num_environments, T, ...]``.

        Envs with fewer than T rows end in zeros, where the mask is false. So do dropped rows.
        """
        chosen = select(self.internals.store.record, fields)
        with self.internals.store.lock_when_no_write_is_open():
            anchor_infos, row_infos, positions, is_real = infos_of_all_rows(self.internals.engine)
            env_ids = np.arange(self.internals.store.envs, dtype=np.int64)
            leaves = self._read(env_ids, np.where(is_real, positions, -1), chosen.leaves)
        leaves = [assign(leaf, ~is_real, None) for leaf in leaves]
        return self._deliver(chosen, leaves), info_of(
            anchor_infos, row_infos, self.internals.sampler.info_device
        )

    def extra_repr(self) -> str:
        return "\n".join([super().extra_repr(), *map(repr, self._parts.each())])

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.internals.settings.refresh()

    def _schema(
        self, record: Record, envs: int, max_length: int | None, max_bytes: int | None
    ) -> Schema:
        return wiring.schema_of(record, envs, max_length, max_bytes, self._parts, self._sync)

    def _make_internals(self, store: Store) -> ReplayInternals:
        settings = SharedSettings(store, self._selector, self._transforms)
        if folder.is_on_disk(store):
            settings.agree_with_others(self._limiter)
        pipeline = Pipeline(store.record, self._episodes, self._transforms)
        engine = wiring.engine_of(store, self._parts, self._sync)
        sampler = Sampler(engine, pipeline, self._selector, self._output or store.device)
        return ReplayInternals(store, engine, self._parts, settings, pipeline, sampler)

    def _send_outputs_to(self, device: torch.device | None) -> None:
        super()._send_outputs_to(device)
        old = self.internals
        sampler = Sampler(old.engine, old.pipeline, self._selector, self.output_device)
        self.internals = dataclasses.replace(old, sampler=sampler)

    def _describe(self, schema: Schema) -> dict[str, Any]:
        parts = {name: describe(part) for name, part in self._parts._asdict().items()}
        return super()._describe(schema) | parts

    def _convert(self, write: Write) -> Write:
        return writes.convert(self.internals.store, self._episodes, self._selector, write)

    def _add(self, write: Write, timeout: Any, is_refused: bool = False) -> None:
        attempt = attempts(self.internals.engine, write, self._convert, is_refused)
        status, _ = self.internals.engine.retry(attempt, as_timeout(timeout), (HELD_BACK,))
        if status == BUSY:
            raise WaitTimeoutError(
                f"no write in {timeout} s: {self.internals.engine.describe_obstacle()}"
            )
        if status:
            raise WaitTimeoutError(f"the limiter held the write back for {timeout} s")


def buffer_of(source: ReplayBuffer | Reader) -> ReplayBuffer:
    """The buffer whose rows `source` reads."""
    return source.buffer if isinstance(source, Reader) else source
