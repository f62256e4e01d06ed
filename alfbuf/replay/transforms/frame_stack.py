"""Stacks of the last few frames, from frames that are stored once."""

import dataclasses
import functools
from typing import ClassVar

from alfbuf import nest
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
)
from alfbuf.specs import TensorSpec
from alfbuf.store.inputs import as_count
from alfbuf.store.record import Record, is_within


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
        twin = episodes.next_path(self.field) if episodes.stores_next else None
        for path in record.part(self.field).paths:
            if path in (episodes.terminated, episodes.truncated):
                raise InvalidValueError(f"FrameStack cannot stack the flag {path!r}")
            successor = episodes.next_path(path) or path
            is_stored = (
                is_within(successor, episodes.next_observation) and successor in record.paths
            )
            if not episodes.stores_next and is_stored:
                raise InvalidValueError(
                    f"FrameStack cannot stack the stored {successor!r} in this layout: "
                    "pass episodes='transitions', or leave the next observation to NStep"
                )
            if is_within(path, episodes.next_observation):
                raise InvalidValueError(
                    f"FrameStack stacks {path!r} along with the observation: name that instead"
                )
            if episodes.stores_next and not twin and is_within(path, episodes.observation):
                raise InvalidValueError(
                    f"FrameStack({self.field!r}) would leave the next observation unstacked: "
                    f"list one for {episodes.observation!r}, and one for each other field"
                )

        def stacked(leaf: TensorSpec) -> TensorSpec:
            return leaf.replace(shape=(self.size, *leaf.shape))

        fields = [self.field]
        if twin and any(is_within(path, twin) for path in record.paths):
            check_next_observation(record, episodes, self.field)
            fields.append(twin)
        for field in fields:
            spec = nest.transform_nest(spec, field, lambda part: nest.map_structure(stacked, part))
        return spec

    def lower(self, source: Source, stage: Stage) -> Source:
        twin = stage.episodes.next_path(self.field) if stage.episodes.stores_next else None
        own = set(stage.record.part(self.field).paths)

        def stacked(path: str) -> Node:
            if path in own:
                return Frames(source(path), range(1 - self.size, 1))
            if twin is None or not is_within(path, twin):
                return source(path)
            if self.field + path.removeprefix(twin) not in own:
                return source(path)
            earlier = source(self.field + path.removeprefix(twin))
            return Frames(earlier, range(2 - self.size, 1), newest=source(path))

        return stacked
