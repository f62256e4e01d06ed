"""The rules that the built-in transforms follow for the next observation.

Whatever a transform does to the observation must also hold for the next observation, or a learner
would compare values that do not match. What that takes depends on the layout.

In "transitions", each row stores its next observation, so a transform has to change both fields.

- The two must have the same spec, which `require_matching_next` checks.
- A user names only the observation, and the transform changes the next one along with it. So
  `FrameStack` and `Normalize` refuse a path for which `is_in_next_observation` holds.

In the other layouts, the next observation is the observation of the following row. `NStep` reads
it there, after the other transforms, so those need do nothing. But a record may still store a field
under the name of the next observation, which `stored_next_paths` finds. The buffer cannot know that
this field really holds the following row's observation, so each transform decides for itself.

- `FrameStack` and `Hindsight` would leave it stale, so they raise `needs_transitions_error`.
- `NStep` would add a field of the same name, so it refuses the record.
- `Normalize` needs no other row, so it scales that field by the observation's statistics.
"""

from collections.abc import Iterable

from alfbuf.errors import InvalidValueError
from alfbuf.replay.episodes import Episodes
from alfbuf.store.record import Record


def next_paths(record: Record, episodes: Episodes) -> dict[str, str]:
    """Maps the path of each leaf of the observation to its path in the next observation.

    The record need not have the next observation.
    """
    return {
        path: episodes.next_observation + path.removeprefix(episodes.observation)
        for path in record.paths_in(episodes.observation)
    }


def stored_next_paths(record: Record, episodes: Episodes, paths: Iterable[str]) -> dict[str, str]:
    """Maps some leaves to their paths in the next observation, if the record has those.

    Leaves that are not in the observation, or whose next value is not stored, are left out.
    """
    next_path_of = next_paths(record, episodes)
    return {
        path: next_path_of[path]
        for path in paths
        if path in next_path_of and next_path_of[path] in record.indices
    }


def is_in_observation(record: Record, episodes: Episodes, field: str) -> bool:
    """Returns whether every leaf of `field` is a leaf of the observation."""
    return set(record.paths_in(field)) <= set(record.paths_in(episodes.observation))


def is_in_next_observation(record: Record, episodes: Episodes, path: str) -> bool:
    """Returns whether the record has a next observation, of which `path` is a leaf."""
    return path in record.paths_in(episodes.next_observation)


def require_matching_next(record: Record, episodes: Episodes, field: str) -> None:
    """In "transitions", raises unless the next observation has `field` too, with the same spec.

    It does nothing in the other layouts, or if `field` is not in the observation.
    """
    next_field = episodes.next_path(field)
    if (
        episodes.stores_next
        and next_field is not None
        and is_in_observation(record, episodes, field)
    ):
        episodes.field(record, "next_observation")  # It raises if there is none at all.
        record.require_alike(field, next_field)


def needs_transitions_error(problem: str) -> InvalidValueError:
    """Returns the error for a stored next observation that only "transitions" could keep right."""
    return InvalidValueError(
        f"{problem}: pass episodes='transitions', or leave the next observation to NStep"
    )
