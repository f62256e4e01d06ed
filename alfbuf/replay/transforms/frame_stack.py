"""Stacks of the last few frames, from frames that are stored once."""

import dataclasses
from typing import ClassVar

import numpy as np
import torch

from alfbuf import nest
from alfbuf.buffers.inputs import as_length
from alfbuf.buffers.record import Record, is_within
from alfbuf.errors import InvalidValueError
from alfbuf.kernels.protocol import Array
from alfbuf.kernels.tensors import as_array, is_host
from alfbuf.nest.structure import Nest
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.transforms.transform import HERE, Read, Rows, Transform, check_next_observation
from alfbuf.specs import TensorSpec


@dataclasses.dataclass
class FrameStack(Transform):
    """Gives `field` a new first axis that holds its last `size` values, oldest first.

    An episode's first frame repeats before it. A field of the observation is stacked in the next
    observation too.
    """

    field: str
    size: int

    keeps_flags = True
    _CHECKS: ClassVar = {"size": as_length}

    def reach(self, episodes: Episodes) -> tuple[float, float]:
        return self.size - 1, 0

    def output_spec(self, spec: Nest, episodes: Episodes) -> Nest:
        record = Record(spec)
        twin = None if episodes.has_final_rows else episodes.next_path(self.field)
        for path in record.part(self.field).paths:
            if path in (episodes.terminated, episodes.truncated):
                raise InvalidValueError(f"FrameStack cannot stack the flag {path!r}")
            successor = episodes.next_path(path) or path
            is_stored = (
                is_within(successor, episodes.next_observation) and successor in record.paths
            )
            if episodes.has_final_rows and is_stored:
                raise InvalidValueError(
                    f"FrameStack cannot stack the stored {successor!r} in this layout: "
                    "pass episodes='transitions', or leave the next observation to NStep"
                )
            if is_within(path, episodes.next_observation):
                raise InvalidValueError(
                    f"FrameStack stacks {path!r} along with the observation: name that instead"
                )
            if not (episodes.has_final_rows or twin) and is_within(path, episodes.observation):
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

    def bind(self, read: Read, rows: Rows, rng: np.random.Generator) -> Read:
        twin = None if rows.episodes.has_final_rows else rows.episodes.next_path(self.field)
        back = np.arange(1 - self.size, 1)

        def stack(path: str, offsets: Array) -> torch.Tensor:
            frames = read(path, (offsets[:, :, None] + back).reshape(len(offsets), -1))
            return frames.view(len(frames), offsets.shape[1], self.size, *frames.shape[2:])

        def read_stacked(path: str, offsets: Array) -> torch.Tensor:
            if is_within(path, self.field):
                return stack(path, offsets if offsets is HERE else rows.clip(offsets))
            if twin is None or not is_within(path, twin):
                return read(path, offsets)
            frames = stack(self.field + path.removeprefix(twin), rows.clip(offsets) + 1)
            if is_host(frames.device):
                as_array(frames)[:, :, -1] = as_array(read(path, offsets))
            else:
                frames[:, :, -1] = read(path, offsets)
            return frames

        return read_stacked
