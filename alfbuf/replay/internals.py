"""The interface between a replay buffer and alfbuf's other packages."""

import dataclasses

from alfbuf.buffers.internals import Internals
from alfbuf.replay.part import State
from alfbuf.replay.pipeline import Pipeline
from alfbuf.replay.sampler import Sampler
from alfbuf.replay.settings import SharedSettings
from alfbuf.replay.wiring import Parts


@dataclasses.dataclass(frozen=True, slots=True)
class ReplayInternals(Internals):
    """`Internals`, and what a replay buffer has made of its parts.

    Attributes:
        parts: the episodes, selector, transforms and limiter.
        settings: keeps the parts' assigned settings the same in every process. Call its `refresh`
            before you read one.
        pipeline: turns the transforms into plans, and knows the spec of a batch.
        sampler: draws batches by the selector, for the buffer's output device.
    """

    parts: Parts
    settings: SharedSettings
    pipeline: Pipeline
    sampler: Sampler

    def check_state(self, state: State) -> None:
        for part in self.parts.each():
            part.check_state(state)
        self.settings.check(state["settings"])
