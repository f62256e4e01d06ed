"""`FrameStack`, which gives stacks of the last few frames although each is stored only once."""

import dataclasses
import functools
from typing import ClassVar

from alfbuf.engine.plan import Frames, Node
from alfbuf.errors import InvalidValueError
from alfbuf.limits import MAX_FRAMES
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.part import built_in
from alfbuf.replay.transforms.next_observation import (
    is_in_next_observation,
    needs_transitions_error,
    next_paths,
    require_matching_next,
    stored_next_paths,
)
from alfbuf.replay.transforms.transform import PlannedTransform, Source, Stage, as_path, with_axis
from alfbuf.store.inputs import as_count
from alfbuf.store.record import Record


@built_in
@dataclasses.dataclass
class FrameStack(PlannedTransform):
    """Gives a field a new first axis that holds its last few values, oldest first.

    Near the start of an episode, its first frame is repeated to fill the stack. A field of the
    observation is stacked in the next observation too.

    Args:
        field: the path of the field. Each of its leaves gets the shape ``[size, *shape]``.
        size: how many values to stack, including the row's own.

    Raises:
        InvalidValueError: if `size` is out of range. A buffer also refuses to stack a flag, or to
            stack the next observation on its own.
    """

    field: str
    size: int

    keeps_flags = True
    _CHECKS: ClassVar = {"field": as_path, "size": functools.partial(as_count, maximum=MAX_FRAMES)}

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        return self.size - 1, 0

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        paths = record.part(self.field).paths
        for path in paths:
            self._require_stackable(record, episodes, path)
        stored_next = stored_next_paths(record, episodes, paths)
        if stored_next:
            require_matching_next(record, episodes, self.field)
        return with_axis(record, [*paths, *stored_next.values()], self.size)

    def to_nodes(self, source: Source, stage: Stage) -> Source:
        paths = set(stage.record.part(self.field).paths)
        stored_next = stored_next_paths(stage.record, stage.episodes, paths)
        observation_path_of = {next_path: path for path, next_path in stored_next.items()}

        def node(path: str) -> Node:
            if path in paths:
                return Frames(source(path), range(1 - self.size, 1))
            if path in observation_path_of:
                # The next stack has the last `size - 1` observations, and then the stored next one.
                observation = source(observation_path_of[path])
                return Frames(observation, range(2 - self.size, 1), newest=source(path))
            return source(path)

        return node

    def _require_stackable(self, record: Record, episodes: Episodes, path: str) -> None:
        if path in (episodes.terminated, episodes.truncated):
            raise InvalidValueError(f"FrameStack cannot stack the flag {path!r}")
        next_path_of = next_paths(record, episodes)
        next_path = next_path_of.get(path, path)
        if not episodes.stores_next and is_in_next_observation(record, episodes, next_path):
            raise needs_transitions_error(
                f"FrameStack cannot stack the stored {next_path!r} in this layout"
            )
        if is_in_next_observation(record, episodes, path):
            raise InvalidValueError(
                f"FrameStack stacks {path!r} along with the observation: name that instead"
            )
        field_encloses_observation = path in next_path_of and not episodes.next_path(self.field)
        if episodes.stores_next and field_encloses_observation:
            raise InvalidValueError(
                f"FrameStack({self.field!r}) would leave the next observation unstacked: "
                f"list one for {episodes.observation!r}, and one for each other field"
            )
