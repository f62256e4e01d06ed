"""Refuses the pairs of built-in transforms that cannot work on the same field."""

from collections.abc import Iterable

from alfbuf.errors import InvalidValueError
from alfbuf.replay.transforms.chunk import Chunk
from alfbuf.replay.transforms.frame_stack import FrameStack
from alfbuf.replay.transforms.hindsight import Hindsight
from alfbuf.replay.transforms.returns import NStep
from alfbuf.replay.transforms.transform import Stage, Transform, wrong_order_error
from alfbuf.store.record import Record


def check_overlap(earlier: Transform, later: Transform, stage: Stage) -> None:
    """Raises if `earlier` gave a new axis to a leaf that `later` needs as it was.

    `stage` is the input of `later`.
    """
    record = stage.record
    episodes = stage.episodes
    if isinstance(earlier, FrameStack) and isinstance(later, Hindsight):
        if _share_a_leaf(record, earlier.field, later.fields_used(episodes)):
            raise wrong_order_error(earlier, later, "or reward_fn would get stacks")
    elif isinstance(earlier, Chunk) and isinstance(later, Chunk):
        if _share_a_leaf(record, earlier.field, [later.field]):
            raise InvalidValueError(f"{earlier.field!r} and {later.field!r} overlap: chunk one")
    elif isinstance(earlier, Chunk) and isinstance(later, NStep):
        used = [
            episodes.observation,
            episodes.next_observation,
            episodes.reward,
            episodes.terminated,
        ]
        if episodes.truncated is not None:
            used.append(episodes.truncated)
        if _share_a_leaf(record, earlier.field, used):
            raise InvalidValueError(
                f"NStep needs {earlier.field!r} as it is, so it cannot be chunked. For a history "
                "of observations that reaches the next one, use FrameStack"
            )


def _share_a_leaf(record: Record, field: str, others: Iterable[str]) -> bool:
    """Returns whether some leaf of `field` is also a leaf of one of the `others`."""
    paths = set(record.paths_in(field))
    return any(paths.intersection(record.paths_in(other)) for other in others)
