"""A second way to read a replay buffer's rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from alfbuf.buffers.eager import eager
from alfbuf.buffers.statistics import statistics_of
from alfbuf.errors import UnsupportedError
from alfbuf.nest.records import from_config
from alfbuf.nest.structure import Nest
from alfbuf.replay import wiring
from alfbuf.replay.internals import ReplayInternals
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.readable import Readable
from alfbuf.replay.sampler import Sampler
from alfbuf.replay.scope import Scope
from alfbuf.replay.selectors.online import Online
from alfbuf.replay.selectors.selector import Selector
from alfbuf.replay.transforms.transform import Transform
from alfbuf.store.selection import Fields

if TYPE_CHECKING:
    from alfbuf.replay.replay_buffer import ReplayBuffer


@eager
class Reader(Readable):
    """What `ReplayBuffer.reader` gives. It holds no rows, and follows the buffer's changes.

    Its env ids and positions are the buffer's, and so are its generator and its priorities. The
    buffer's limiter neither holds it back nor counts its draws.

    Attributes:
        buffer: the buffer whose rows it reads.
    """

    def __init__(
        self,
        buffer: "ReplayBuffer",
        episodes: Any,
        selector: Selector | None,
        transforms: Sequence[Transform] | None,
    ) -> None:
        self.buffer = buffer
        listed = buffer.transforms if transforms is None else from_config(transforms)
        self._parts = wiring.checked_parts(buffer.episodes, from_config(selector), listed, None)
        self._scope = None
        if episodes is not None:
            with buffer.internals.store.lock_when_no_write_is_open():
                self._scope = Scope(buffer.internals.store, episodes)
        # The buffer's sampler, which it makes anew when it moves, and the reader's beside it.
        self._samplers: tuple[Sampler, Sampler] | None = None
        self._sampler()

    @property
    def selector(self) -> Selector:
        """The reader's own."""
        return self._parts.selector

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """Its own, or else the buffer's."""
        self.buffer.internals.settings.refresh()
        return self._parts.transforms

    @property
    def output_device(self) -> torch.device:
        """Where its batches go, which is where the buffer's do."""
        return self.buffer.output_device

    @property
    def internals(self) -> ReplayInternals:
        """Those of its buffer."""
        return self.buffer.internals

    def statistics(self, fields: Fields = None, quantiles: Sequence[float] = (0.01, 0.99)) -> Nest:
        """As `RingBuffer.statistics`, of the stored steps of its episodes."""
        with self.internals.store.lock_when_no_write_is_open():
            rows = self._scope.rows(self.internals.store) if self._scope else None
        return statistics_of(self.buffer.internals.engine, fields, quantiles, rows)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_samplers": None}

    def _sampler(self) -> Sampler:
        buffer = self.buffer
        buffer.internals.settings.refresh()
        if self._samplers is None or self._samplers[0] is not buffer.internals.sampler:
            pipeline = Pipeline(
                buffer.internals.store.record, buffer.episodes, self._parts.transforms
            )
            _require_state(buffer, self._parts)
            own = Sampler(
                buffer.internals.engine,
                pipeline,
                self._parts.selector,
                buffer.output_device,
                self._scope,
                is_limited=False,
            )
            self._samplers = buffer.internals.sampler, own
        return self._samplers[1]


def _require_state(buffer: "ReplayBuffer", parts: wiring.Parts) -> None:
    """Raises unless the buffer keeps all the state that a reader's parts need."""
    store = buffer.internals.store
    if isinstance(parts.selector, Online):
        raise UnsupportedError(
            "a reader cannot draw with Online, since only the buffer keeps track of which rows "
            "were given. Give the buffer Online, and draw uniformly through the reader"
        )
    theirs = wiring.checked_parts(buffer.episodes, buffer.selector, buffer.transforms, None)
    kept = wiring.state_of(theirs, store.record, store.envs)
    for name, entry in wiring.state_of(parts, store.record, store.envs).items():
        if kept.get(name) != entry:
            part = parts.selector if name in parts.selector.entries() else None
            raise _lacks_state(part)
    needed = wiring.running_statistics(parts, store.record)
    if needed not in (None, wiring.running_statistics(theirs, store.record)):
        raise _lacks_state(None)


def _lacks_state(selector: Selector | None) -> UnsupportedError:
    if selector is None:
        return UnsupportedError(
            "a reader's Normalize can share the buffer's running statistics only if the buffer has "
            "one with the same fields, mode and min_std. Or pass it statistics=reader.statistics()"
        )
    return UnsupportedError(
        f"a reader keeps no state, so its {type(selector).__name__} needs the priorities or slots "
        "of the buffer's selector, which lacks them. Give the buffer such a selector, or use "
        "alfbuf.load(path, read_only=True, selector=), whose state is its own"
    )
