"""`Episodes`, the part that says where episodes end and where their final observations are kept."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from alfbuf.byte_specs import ByteSpec
from alfbuf.errors import DTypeError, FieldError, FormatError, InvalidValueError
from alfbuf.replay.part import Part, State, built_in
from alfbuf.specs import TensorSpec
from alfbuf.store.index import NEXT, OLDEST, EpisodeIndex
from alfbuf.store.record import Record, is_within
from alfbuf.store.schema import Endings, Entry, Kind, integers
from alfbuf.system.memory import Array

# A buffer stores its layout as an index into this tuple, so the order must stay.
LAYOUTS = ("next_step", "same_step", "transitions", "no_final")

_NO_LEAF = -1  # what `Endings` has in place of a leaf's index, for a flag that is not stored
_TAGS_PER_CHUNK = 2**18  # how many rows the check of a saved index compares at a time


@built_in
@dataclasses.dataclass(frozen=True)
class Episodes(Part):
    """How the rows of a `ReplayBuffer` make up episodes.

    A row holds an observation, the action taken there, and the reward and flags that followed.
    A *final row* holds only the observation after an ending. It belongs to the episode it ends.

    Args:
        layout: ``"next_step"`` if the caller's row after an ending is a final row;
            ``"same_step"`` if the caller passes `final_observation` and the buffer adds that row;
            ``"transitions"`` if each row has its own next observation;
            ``"no_final"`` if the observation after an ending is lost.
        observation: the path of the observation.
        reward: the path of the reward.
        terminated: the path of the bool that says that no more reward can follow. A step with both
            flags set counts as terminated.
        truncated: the path of the bool that says that the episode was stopped from outside, or
            None if there is no such field.
        next_observation: in ``"transitions"``, the path of the stored next observation. In the
            other layouts, the key under which `NStep` adds it to a batch.

    Raises:
        InvalidValueError: if the layout is unknown, or two arguments name the same field.
        FieldError: if an argument that should be a path is not one.
    """

    layout: str
    _: dataclasses.KW_ONLY
    observation: str = "observation"
    reward: str = "reward"
    terminated: str = "terminated"
    truncated: str | None = "truncated"
    next_observation: str = "next_observation"

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise InvalidValueError(f"the layout must be one of {LAYOUTS}, got {self.layout!r}")
        _layout, *paths = dataclasses.astuple(self)
        if not all(isinstance(path, str | int | None) for path in paths):
            raise FieldError(f"a path must be a string, got {self}")
        if len(set(paths)) < len(paths):
            raise InvalidValueError(f"each role needs a field of its own, got {self}")

    @property
    def has_final_rows(self) -> bool:
        """Whether the observation after an ending has a row of its own."""
        return self.layout in ("next_step", "same_step")

    @property
    def stores_next(self) -> bool:
        """Whether each row holds its own next observation. Otherwise the row after it does."""
        return self.layout == "transitions"

    def next_path(self, path: str) -> str | None:
        """Returns the path in the next observation that matches a path in the observation.

        Args:
            path: a path such as ``"observation.joints"``.

        Returns:
            The matching path, such as ``"next_observation.joints"``, or None if `path` is not in
            the observation.
        """
        if not is_within(path, self.observation):
            return None
        return self.next_observation + path.removeprefix(self.observation)

    def field(self, record: Record, role: str) -> Record:
        """Returns the field of `record` that has a `role` such as ``"reward"``, or raises."""
        try:
            return record.part(getattr(self, role))
        except FieldError as error:
            raise FieldError(f"{error}. Episodes(..., {role}=) can name another") from None

    def endings(self, record: Record) -> Endings:
        """Checks the flags in `record`, and returns what an engine needs to find episodes' ends."""
        adds_final_rows = self.layout == "same_step"
        if adds_final_rows:
            self.field(record, "observation")  # It raises if there is none to put in a final row.
        terminated = self._leaf_of_flag(record, "terminated")
        truncated = _NO_LEAF if self.truncated is None else self._leaf_of_flag(record, "truncated")
        takes_final_observation = self.has_final_rows and _has_leaves(record, self.observation)
        observation = self.observation if takes_final_observation else None
        return Endings(terminated, truncated, self.has_final_rows, observation, adds_final_rows)

    def entries(self) -> dict[str, Entry]:
        return {
            "episode_layout": Entry(integers(), Kind.CONSTANT, LAYOUTS.index(self.layout)),
            "episode_tags": Entry(TensorSpec((), torch.int32), Kind.BY_POSITION),
            "episode_starts": Entry(integers(), Kind.BY_EPISODE),
        }

    def check_state(self, state: State) -> None:
        # The state of a folder comes without the index, because its rows' checksums cover that.
        if "episode_tags" not in state:
            return
        cursors = state["cursors"]
        tags = state["episode_tags"]
        index = EpisodeIndex(cursors, tags, state["episode_starts"], self.has_final_rows)
        for env_ids, positions in _rows_at_tag_changes(cursors, tags):
            episode = index.episode_bounds(env_ids, positions)
            is_sound = (episode.begin >= 0) & (episode.begin <= positions)
            is_sound &= (positions < episode.stop) & (episode.stop <= cursors[NEXT, env_ids])
            if not is_sound.all():
                raise FormatError(
                    f"the episode index makes no sense at position {positions[~is_sound][0]} "
                    f"of env {env_ids[~is_sound][0]}"
                )

    def _leaf_of_flag(self, record: Record, role: str) -> int:
        """Returns the index of a flag among the record's leaves, and raises unless it is a bool."""
        flag = self.field(record, role)
        spec = flag.spec
        is_plain_tensor = isinstance(spec, TensorSpec) and not isinstance(spec, ByteSpec)
        if not (is_plain_tensor and spec.shape == () and spec.dtype == torch.bool):
            raise DTypeError(
                f"field {getattr(self, role)!r} must be one bool, got {spec}. Declare it "
                "as TensorSpec((), 'bool'), which takes 0 and 1 in any dtype"
            )
        return record.indices[flag.paths[0]]


def needs_episodes_error(what: str) -> InvalidValueError:
    """Returns the error for using `what` on a buffer that was made without ``episodes=``."""
    return InvalidValueError(f"{what} needs to know where episodes end: pass episodes=")


def _has_leaves(record: Record, field: str) -> bool:
    try:
        return bool(record.part(field).paths)
    except FieldError:
        return False


def _rows_at_tag_changes(cursors: Array, tags: Array) -> Iterator[tuple[Array, Array]]:
    """Yields the env ids and positions of the stored rows that begin or end a run of equal tags.

    The rows inside such a run are in the same episode as its first and last, so checking those two
    checks them all.
    """
    envs, max_length = tags.shape
    oldest = cursors[OLDEST]
    end = cursors[NEXT]

    def stored_rows(env_ids: Array, slots: Array) -> tuple[Array, Array]:
        """Returns the rows in those of the slots that hold one. A position serves as its slot."""
        positions = oldest[env_ids] + (slots - oldest[env_ids]) % max_length
        is_stored = positions < end[env_ids]
        return env_ids[is_stored], positions[is_stored]

    # A run also ends at an env's oldest and newest rows, and where its ring wraps around.
    edges = [oldest, end - 1, np.zeros(envs, np.int64), np.full(envs, max_length - 1, np.int64)]
    all_envs = np.arange(envs, dtype=np.int64)
    yield stored_rows(np.tile(all_envs, len(edges)), np.concatenate(edges))

    used_slots = min(max_length, int(end.max()))
    chunk_length = max(_TAGS_PER_CHUNK // envs, 1)
    for first_slot in range(0, used_slots - 1, chunk_length):
        chunk = tags[:, first_slot : first_slot + chunk_length + 1]
        differs_from_next = chunk[:, 1:] != chunk[:, :-1]
        env_ids, slots = np.divmod(np.flatnonzero(differs_from_next), differs_from_next.shape[1])
        both_sides = first_slot + np.concatenate([slots, slots + 1])
        yield stored_rows(np.tile(env_ids, 2), both_sides)
