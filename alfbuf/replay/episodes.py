"""Where episodes end, and where the observation after an ending is kept."""

import dataclasses

import numpy as np
import torch

from alfbuf import kernels
from alfbuf.buffers.layout import Flags, Kind, Slot, integers
from alfbuf.buffers.record import Record, is_within
from alfbuf.buffers.ring import spans
from alfbuf.errors import DTypeError, FieldError, FormatError, InvalidValueError
from alfbuf.kernels.protocol import BEGIN, BOUNDS, END, START, STOP, Array
from alfbuf.replay.part import Part, State
from alfbuf.specs import TensorSpec

LAYOUTS = ("next_step", "same_step", "transitions")


@dataclasses.dataclass(frozen=True)
class Episodes(Part):
    """How the rows of a `ReplayBuffer` make up episodes.

    A row holds an observation, the action taken there, and the reward and flags that followed.
    A *final row* holds only the observation after an ending. It belongs to the episode it ends.

    Args:
        layout: ``"next_step"`` if the caller's row after an ending is a final row;
            ``"same_step"`` if the caller passes `final_observation` and the buffer adds that row;
            ``"transitions"`` if each row has its own next observation.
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
        if len(set(paths)) < len(paths):
            raise InvalidValueError(f"each role needs a field of its own, got {self}")

    @property
    def has_final_rows(self) -> bool:
        """Whether the observation after an ending has a row of its own."""
        return self.layout != "transitions"

    def next_path(self, path: str) -> str | None:
        """The path in the next observation that matches `path`, if that is in the observation."""
        if not is_within(path, self.observation):
            return None
        return self.next_observation + path.removeprefix(self.observation)

    def slots(self, envs: int, max_length: int) -> dict[str, Slot]:
        return {
            "episode_layout": Slot(integers(), Kind.CONSTANT, LAYOUTS.index(self.layout)),
            "episode_tags": Slot(TensorSpec((), torch.int32), Kind.BY_POSITION),
            "episode_starts": Slot(integers(), Kind.BY_EPISODE),
        }

    def check_state(self, state: State) -> None:
        start, end = state["cursors"][[START, END]]
        max_length = len(state["episode_tags"]) // len(start)
        for env_ids, positions, _ in spans(start, end, 0, max_length):
            bounds = self.bounds(state, env_ids, positions)
            sound = (bounds[BEGIN] >= 0) & (bounds[BEGIN] <= positions)
            sound &= (positions < bounds[STOP]) & (bounds[STOP] <= end[env_ids])
            if not sound.all():
                raise FormatError(
                    f"the episode index makes no sense at position {positions[~sound][0]} "
                    f"of env {env_ids[~sound][0]}"
                )

    def flags(self, record: Record) -> Flags:
        """What the writer needs to know, once the fields are known to be there."""
        if self.layout == "same_step":
            self.field(record, "observation")
        indices = []
        for name in ("terminated", "truncated"):
            if name == "truncated" and self.truncated is None:
                indices.append(-1)
                continue
            flag = self.field(record, name)
            if not isinstance(flag.spec, TensorSpec) or (
                (flag.spec.shape, flag.spec.dtype) != ((), torch.bool)
            ):
                raise DTypeError(f"field {getattr(self, name)!r} must be one bool, got {flag.spec}")
            indices.append(record.indices[flag.paths[0]])
        return Flags(indices[0], indices[1], self.has_final_rows, self.layout != "same_step")

    def field(self, record: Record, name: str) -> Record:
        """The part of `record` that plays the role `name`."""
        try:
            return record.part(getattr(self, name))
        except FieldError as error:
            raise FieldError(f"{error}. Episodes(..., {name}=) can name another") from None

    def bounds(self, state: State, env_ids: Array, positions: Array) -> Array:
        """``[BOUNDS, *positions.shape]`` for stored rows: see `protocol.BEGIN`."""
        out = np.empty((BOUNDS, *positions.shape), np.int64)
        index = state["cursors"], state["episode_tags"], state["episode_starts"]
        kernels.episode_bounds(*index, self.layout != "transitions", env_ids, positions, out)
        return out
