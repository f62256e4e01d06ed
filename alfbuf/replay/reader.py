"""A second way to read a replay buffer's rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.passes import Order, Pass
from alfbuf.buffers.statistics import statistics_of
from alfbuf.errors import UnsupportedError
from alfbuf.nest.records import from_config
from alfbuf.nest.structure import Nest
from alfbuf.replay import batch_calls, wiring
from alfbuf.replay.batch_calls import Batch, ReadOptions
from alfbuf.replay.internals import ReplayInternals
from alfbuf.replay.listing import NamedEpisodes
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.sampler import Sampler
from alfbuf.replay.scope import Scope
from alfbuf.replay.selectors.online import Online
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.transforms.transform import Transform
from alfbuf.store.selection import Fields
from alfbuf.typing import Integers

if TYPE_CHECKING:
    from alfbuf.replay.replay_buffer import ReplayBuffer


class _CachedSampler(NamedTuple):
    """A reader's sampler, with the internals of its buffer that it was made for."""

    sampler: Sampler
    internals: ReplayInternals


@eager
class Reader:
    """A second way to read a buffer's rows, which `ReplayBuffer.reader` makes.

    It holds no rows, and follows the buffer's changes. Its env ids and positions are the buffer's,
    and so are its generator and its priorities. The buffer's limiter neither holds it back nor
    counts its draws. `episodes`, `selector` and `transforms` are as in `ReplayBuffer.reader`.

    Attributes:
        buffer: the buffer whose rows it reads.
    """

    def __init__(
        self,
        buffer: "ReplayBuffer",
        episodes: NamedEpisodes | None,
        selector: Selector | None,
        transforms: Sequence[Transform] | None,
    ) -> None:
        self.buffer = buffer
        transforms = buffer.transforms if transforms is None else from_config(transforms)
        self._parts = wiring.checked_parts(buffer.episodes, from_config(selector), transforms, None)
        self._scope = None
        if episodes is not None:
            store = buffer.internals.store
            with store.lock_when_no_write_is_open():
                self._scope = Scope(store, episodes)
        self._cached: _CachedSampler | None = None
        self._sampler()  # This raises now if the parts do not suit the buffer.

    @property
    def selector(self) -> Selector:
        """The reader's own selector."""
        return self._parts.selector

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The reader's own transforms, or the buffer's if it was given none."""
        self.internals.settings.refresh()
        return self._parts.transforms

    @property
    def output_device(self) -> torch.device:
        """The device that batches go to, which is the buffer's output device."""
        return self.buffer.output_device

    @property
    def output_spec(self) -> Nest:
        """The nested spec of one row of a batch, after the reader's transforms."""
        return batch_calls.output_spec(self._sampler())

    @property
    def internals(self) -> ReplayInternals:
        """The buffer's internals, for alfbuf's other packages."""
        return self.buffer.internals

    def get_batch(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
        fields: Fields = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws a batch from the reader's episodes, by its selector and through its transforms.

        `batch_size`, `batch_length`, `boundary`, `burn_in`, `groups`, `fields` and `timeout` are as
        in `ReplayBuffer.get_batch`, and so are the result and the errors.
        """
        return batch_calls.get_batch(
            self._sampler(), batch_size, batch_length, boundary, burn_in, groups, fields, timeout
        )

    def can_sample(
        self,
        batch_size: int = 1,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: int | None = None,
    ) -> bool:
        """Whether the reader's `get_batch` would give a batch now, without waiting.

        `batch_size`, `batch_length`, `boundary`, `burn_in` and `groups` are as in `get_batch`.
        """
        options = ReadOptions(batch_length, boundary, burn_in, fields=None)
        return batch_calls.can_sample(self._sampler(), batch_size, options, groups)

    def read(
        self,
        env_ids: Integers,
        positions: Integers,
        batch_length: int | None = None,
        *,
        boundary: str = "cross",
        burn_in: int = 0,
        fields: Fields = None,
    ) -> Batch:
        """Reads at the anchors that you give, through the reader's transforms.

        `env_ids`, `positions`, `batch_length`, `boundary`, `burn_in` and `fields` are as in
        `ReplayBuffer.read`, and so is the result.

        Raises:
            OutOfRangeError: if a row is not a valid anchor, or its sample does not lie in the
                reader's episodes.
        """
        options = ReadOptions(batch_length, boundary, burn_in, fields)
        return batch_calls.read(self._sampler(), env_ids, positions, options)

    def batches(
        self,
        batch_size: int,
        batch_length: int | None = None,
        *,
        seed: int | None = None,
        epoch: int = 0,
        rank: int | None = None,
        world_size: int = 1,
        stride: int = 1,
        shuffle: bool = True,
        drop_last: bool = False,
        episodes: NamedEpisodes | None = None,
        boundary: str = "cross",
        burn_in: int = 0,
        groups: None = None,
        fields: Fields = None,
    ) -> Pass[Batch]:
        """Begins one pass over the reader's episodes, or over those that `episodes` names too.

        `batch_size`, `batch_length`, `seed`, `epoch`, `rank`, `world_size`, `stride`, `shuffle`,
        `drop_last`, `boundary`, `burn_in`, `groups` and `fields` are as in `ReplayBuffer.batches`.
        """
        order = Order(batch_size, shuffle, seed, epoch, rank, world_size, stride, drop_last)
        options = ReadOptions(batch_length, boundary, burn_in, fields)
        return batch_calls.batches(self, self._sampler, order, options, episodes, groups)

    def statistics(self, fields: Fields = None, quantiles: Sequence[float] = (0.01, 0.99)) -> Nest:
        """Works out the statistics of the stored steps of the reader's episodes.

        `fields`, `quantiles`, the result and the errors are as in `RingBuffer.statistics`.
        """
        store = self.internals.store
        with store.lock_when_no_write_is_open():
            rows = self._scope.rows(store) if self._scope else None
        return statistics_of(self.internals.engine, fields, quantiles, rows)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cached": None}

    def _sampler(self) -> Sampler:
        """Returns the reader's sampler, which it makes again whenever the buffer has moved."""
        internals = self.buffer.internals
        internals.settings.refresh()
        if self._cached is None or self._cached.internals is not internals:
            parts = self._parts
            pipeline = Pipeline(internals.store.record, parts.episodes, parts.transforms)
            _require_state(internals, parts)
            sampler = Sampler(
                internals.engine,
                pipeline,
                parts.selector,
                self.output_device,
                self._scope,
                is_limited=False,
            )
            self._cached = _CachedSampler(sampler, internals)
        return self._cached.sampler


def _require_state(internals: ReplayInternals, parts: wiring.Parts) -> None:
    """Raises unless a buffer keeps all the state that the parts of its reader need."""
    if isinstance(parts.selector, Online):
        raise UnsupportedError(
            "a reader cannot draw with Online, since only the buffer keeps track of which rows "
            "were given. Give the buffer Online, and draw uniformly through the reader"
        )
    record = internals.store.record
    envs = internals.store.envs
    buffer_parts = internals.parts._replace(limiter=None)
    kept = wiring.state_of(buffer_parts, record, envs)
    for name, entry in wiring.state_of(parts, record, envs).items():
        if kept.get(name) == entry:
            continue
        if name in parts.selector.entries():
            raise _lacks_selector_state(parts.selector)
        raise _lacks_statistics()
    needed = wiring.running_statistics(parts, record)
    if needed not in (None, wiring.running_statistics(buffer_parts, record)):
        raise _lacks_statistics()


def _lacks_statistics() -> UnsupportedError:
    return UnsupportedError(
        "a reader's Normalize can share the buffer's running statistics only if the buffer has "
        "one with the same fields, mode and min_std. Or pass it statistics=reader.statistics()"
    )


def _lacks_selector_state(selector: Selector) -> UnsupportedError:
    return UnsupportedError(
        f"a reader keeps no state, so its {type(selector).__name__} needs the priorities or slots "
        "of the buffer's selector, which lacks them. Give the buffer such a selector, or use "
        "alfbuf.load(path, read_only=True, selector=), whose state is its own"
    )
