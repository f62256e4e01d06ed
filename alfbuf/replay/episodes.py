"""Where episodes end, and where the observation after an ending is kept."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from alfbuf.byte_specs import ByteSpec
from alfbuf.errors import DTypeError, FieldError, FormatError, InvalidValueError
from alfbuf.replay.part import Part, State
from alfbuf.specs import TensorSpec
from alfbuf.store.index import NEXT, OLDEST, EpisodeIndex
from alfbuf.store.record import Record, is_within
from alfbuf.store.schema import Endings, Entry, Kind, integers
from alfbuf.system.memory import Array

_ROWS_AT_ONCE = 2**18
LAYOUTS = ("next_step", "same_step", "transitions", "no_final")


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
        observation: the path of that field.
        reward: likewise.
        terminated: the path of a bool. Of both flags, this one wins.
        truncated: the path of a bool, or None if there is no such field.
        next_observation: the path of that field in ``"transitions"``; in the other layouts, the
            key under which `NStep` adds it.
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
        _, *paths = dataclasses.astuple(self)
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
        """Whether a row holds its next observation. If not, that is in the row after it."""
        return self.layout == "transitions"

    def next_path(self, path: str) -> str | None:
        """The path in the next observation that matches `path`, if that is in the observation."""
        if not is_within(path, self.observation):
            return None
        return self.next_observation + path.removeprefix(self.observation)

    def entries(self) -> dict[str, Entry]:
        return {
            "episode_layout": Entry(integers(), Kind.CONSTANT, LAYOUTS.index(self.layout)),
            "episode_tags": Entry(TensorSpec((), torch.int32), Kind.BY_POSITION),
            "episode_starts": Entry(integers(), Kind.BY_EPISODE),
        }

    def check_state(self, state: State) -> None:
        if "episode_tags" not in state:  # a folder's, which its rows' checksums cover
            return
        cursors = state["cursors"]
        tags = state["episode_tags"]
        index = EpisodeIndex(cursors, tags, state["episode_starts"], self.has_final_rows)
        end = cursors[NEXT]
        for env_ids, positions in _edges_of_runs(cursors, tags):
            episode = index.extent(env_ids, positions)
            sound = (episode.begin >= 0) & (episode.begin <= positions)
            sound &= (positions < episode.stop) & (episode.stop <= end[env_ids])
            if not sound.all():
                raise FormatError(
                    f"the episode index makes no sense at position {positions[~sound][0]} "
                    f"of env {env_ids[~sound][0]}"
                )

    def endings(self, record: Record) -> Endings:
        """What the writer needs to know, once the fields are known to be there."""
        if self.layout == "same_step":
            self.field(record, "observation")
        indices = []
        for name in ("terminated", "truncated"):
            if name == "truncated" and self.truncated is None:
                indices.append(-1)
                continue
            flag = self.field(record, name)
            if (
                isinstance(flag.spec, ByteSpec)
                or not isinstance(flag.spec, TensorSpec)
                or ((flag.spec.shape, flag.spec.dtype) != ((), torch.bool))
            ):
                raise DTypeError(
                    f"field {getattr(self, name)!r} must be one bool, got {flag.spec}. Declare it "
                    "as TensorSpec((), 'bool'), which takes 0 and 1 in any dtype"
                )
            indices.append(record.indices[flag.paths[0]])
        observation = None
        with contextlib.suppress(FieldError):
            if self.has_final_rows and record.part(self.observation).paths:
                observation = self.observation
        return Endings(
            indices[0], indices[1], self.has_final_rows, observation, self.layout == "same_step"
        )

    def field(self, record: Record, name: str) -> Record:
        """The part of `record` that plays the role `name`."""
        try:
            return record.part(getattr(self, name))
        except FieldError as error:
            raise FieldError(f"{error}. Episodes(..., {name}=) can name another") from None


def needs_episodes(what: str) -> InvalidValueError:
    return InvalidValueError(f"{what} needs to know where episodes end: pass episodes=")


def _edges_of_runs(cursors: Array, tags: Array) -> Iterator[tuple[Array, Array]]:
    """The env ids and positions of the stored rows that begin or end a run of equal tags.

    A row between two such is in the same episode as they are, so it needs no check of its own.
    """
    envs, length = tags.shape
    oldest = cursors[OLDEST]
    end = cursors[NEXT]

    def stored(env_ids: Array, slots: Array) -> tuple[Array, Array]:
        positions = oldest[env_ids] + (slots - oldest[env_ids]) % length
        is_stored = positions < end[env_ids]
        return env_ids[is_stored], positions[is_stored]

    outermost = np.concatenate([oldest, end - 1, np.repeat([0, length - 1], envs)])
    yield stored(np.tile(np.arange(envs, dtype=np.int64), 4), outermost)
    stride = max(_ROWS_AT_ONCE // envs, 1)
    for low in range(0, min(length, int(end.max())) - 1, stride):
        some = tags[:, low : low + stride + 1]
        differs = some[:, 1:] != some[:, :-1]
        env_ids, slots = np.divmod(np.flatnonzero(differs), differs.shape[1])
        yield stored(np.tile(env_ids, 2), low + np.concatenate([slots, slots + 1]))
