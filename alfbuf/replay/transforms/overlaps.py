"""Pairs of transforms that cannot work on the same field."""

from alfbuf.errors import InvalidValueError
from alfbuf.replay.transforms.chunk import Chunk
from alfbuf.replay.transforms.frame_stack import FrameStack
from alfbuf.replay.transforms.hindsight import Hindsight
from alfbuf.replay.transforms.returns import NStep
from alfbuf.replay.transforms.transform import Stage, Transform, refuse_order


def check_overlap(earlier: Transform, later: Transform, stage: Stage) -> None:
    """Raises if `earlier` gave a new axis to a leaf that `later`, at `stage`, needs as it was."""
    if not isinstance(earlier, Chunk | FrameStack):
        return
    episodes = stage.episodes
    changed = set(stage.record.paths_in(earlier.field))

    def overlaps(*fields: str | None) -> bool:
        named = [field for field in fields if field is not None]
        return any(changed.intersection(stage.record.paths_in(field)) for field in named)

    if isinstance(earlier, FrameStack):
        if isinstance(later, Hindsight) and overlaps(*later.fields_used(episodes)):
            raise refuse_order(earlier, later, "or reward_fn would get stacks")
    elif isinstance(later, Chunk) and overlaps(later.field):
        raise InvalidValueError(f"{earlier.field!r} and {later.field!r} overlap: chunk one")
    elif isinstance(later, NStep) and overlaps(
        episodes.observation,
        episodes.next_observation,
        episodes.reward,
        episodes.terminated,
        episodes.truncated,
    ):
        raise InvalidValueError(
            f"NStep needs {earlier.field!r} as it is, so it cannot be chunked. For a history "
            "of observations that reaches the next one, use FrameStack"
        )
