"""Stacks of the last few frames, from frames that are stored once."""

import dataclasses
import functools
from typing import ClassVar

from alfbuf.engine.plan import Frames, Node
from alfbuf.errors import InvalidValueError
from alfbuf.limits import MAX_FRAMES
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.transform import (
    PlannedTransform,
    Source,
    Stage,
    check_next_observation,
    next_paths,
    with_axis,
)
from alfbuf.store.inputs import as_count
from alfbuf.store.record import Record


@dataclasses.dataclass
class FrameStack(PlannedTransform):
    """Gives `field` a new first axis that holds its last `size` values, oldest first.

    An episode's first frame repeats before it. A field of the observation is stacked in the next
    observation too.
    """

    field: str
    size: int

    keeps_flags = True
    _CHECKS: ClassVar = {"size": functools.partial(as_count, maximum=MAX_FRAMES)}

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        return self.size - 1, 0

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        own = record.part(self.field).paths
        twins = next_paths(record, episodes)
        following = record.paths_in(episodes.next_observation)
        for path in own:
            if path in (episodes.terminated, episodes.truncated):
                raise InvalidValueError(f"FrameStack cannot stack the flag {path!r}")
            successor = twins.get(path, path)
            if not episodes.stores_next and successor in following:
                raise InvalidValueError(
                    f"FrameStack cannot stack the stored {successor!r} in this layout: "
                    "pass episodes='transitions', or leave the next observation to NStep"
                )
            if path in following:
                raise InvalidValueError(
                    f"FrameStack stacks {path!r} along with the observation: name that instead"
                )
            if episodes.stores_next and path in twins and not episodes.next_path(self.field):
                raise InvalidValueError(
                    f"FrameStack({self.field!r}) would leave the next observation unstacked: "
                    f"list one for {episodes.observation!r}, and one for each other field"
                )
        if stored_twins := self._stored_twins(record, episodes):
            check_next_observation(record, episodes, self.field)
        return with_axis(record, [*own, *stored_twins], self.size)

    def lower(self, source: Source, stage: Stage) -> Source:
        own = set(stage.record.part(self.field).paths)
        stored_twins = self._stored_twins(stage.record, stage.episodes)

        def stacked(path: str) -> Node:
            if path in own:
                return Frames(source(path), range(1 - self.size, 1))
            if path in stored_twins:
                earlier = source(stored_twins[path])
                return Frames(earlier, range(2 - self.size, 1), newest=source(path))
            return source(path)

        return stacked

    def _stored_twins(self, record: Record, episodes: Episodes) -> dict[str, str]:
        """The leaves of a stored next observation to stack, each with that of the observation."""
        twins = next_paths(record, episodes)
        own = record.part(self.field).paths
        return {twins[path]: path for path in own if twins.get(path) in record.indices}
