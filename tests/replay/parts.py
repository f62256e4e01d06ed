"""The real parts that those of the model stand for."""

import dataclasses

import torch

from alfbuf import replay
from tests.replay import model_parts as model


@dataclasses.dataclass
class Neighbours(replay.Transform):
    distance: int

    def reach(self, episodes):
        return self.distance, self.distance

    def output_spec(self, spec, episodes):
        return spec | {"neighbours": spec["action"].replace(shape=(2,))}

    def bind(self, read, rows, rng):
        def read_neighbours(path, offsets):
            if path != "neighbours":
                return read(path, offsets)
            sides = [rows.clip(offsets) + side * self.distance for side in (-1, 1)]
            return torch.stack([read("action", side) for side in sides], 2)

        return read_neighbours


def with_negative(batch):
    return batch | {"negative": -batch["action"]} if "action" in batch else batch


def real_part(part):
    if isinstance(part, model.Hindsight):
        mix = {model.goal_sampler if name == "sampler" else name: 1 for name in part.strategies}
        ends = model.goal_ends if part.relabels_terminated else "keep"
        return replay.Hindsight(model.goal_reward, mix, part.fraction, ends)
    if isinstance(part, model.Online):
        return replay.Online(real_part(part.base))
    if isinstance(part, model.Map):
        return replay.Map(with_negative)
    if isinstance(part, model.Recent):
        return replay.Recent(part.steps, part.ratio, real_part(part.base))
    name = type(part).__name__
    return (Neighbours if name == "Neighbours" else getattr(replay, name))(**vars(part))
