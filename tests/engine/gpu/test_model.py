"""The device engine against the brute-force model, with inputs and outputs on the device."""

import dataclasses
import tempfile
from pathlib import Path
from random import Random

import pytest
import torch

from alfbuf import BatchInfo, nest
from alfbuf.errors import NotEnoughDataError
from tests.engine.gpu.places import KINDS, use_place
from tests.engine.gpu.simulated import accelerator
from tests.replay.checks import Pair
from tests.replay.model_parts import Neighbours, Online
from tests.replay.test_combinations import (
    CHECKPOINTS,
    LAYOUTS,
    OPERATIONS,
    play,
    some_selector,
    some_transforms,
    stories,
)


class DrivenPair(Pair):
    """Tensors go to the device and come back, and a fault that was deferred is raised at once."""

    def call(self, method, *args, **kwargs):
        assert not self.buffer.internals.store.on_host

        def to(device, value):
            if isinstance(value, BatchInfo):
                return BatchInfo(**nest.map_structure(lambda x: x.cpu(), dataclasses.asdict(value)))
            return value.to(device) if isinstance(value, torch.Tensor) else value

        if method != "load_state_dict":
            args, kwargs = nest.map_structure(lambda x: to(self.buffer.device, x), (args, kwargs))
        result = getattr(self.buffer, method)(*args, **kwargs)
        try:
            self.buffer.check()
        except NotEnoughDataError:
            assert not result[1].mask.flatten(1 if kwargs["groups"] else 0).any(-1).all()
            raise
        result = [*result] if method == "batches" else result
        return nest.map_structure(lambda value: to("cpu", value), result)


def play_on(device, random, layout, **options):
    selector = some_selector(random)
    transforms = some_transforms(random, layout) if layout else []
    needs_host = any(isinstance(t, Neighbours) or "sampler" in repr(t) for t in transforms)
    needs_host |= isinstance(selector, Online)
    sizes = random.choice([1, 2, 3, 4, 10]), random.choice([1, 2, 5, 8, 9, 18])
    options |= {"device": device, "sync": needs_host or random.random() < 0.4}
    pair = DrivenPair(*sizes, layout, selector, transforms, random.choice([0.1, 0.4]), **options)
    with tempfile.TemporaryDirectory() as folder:
        play(random, pair, OPERATIONS | CHECKPOINTS | {"resume": 1}, Path(folder))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [*LAYOUTS, None])
@stories(0.15)
def test_every_sample_is_right_and_every_valid_anchor_is_drawn(kind, layout, seed):
    with use_place(kind) as place:
        play_on(place.device, Random(f"driver {layout} {seed}"), layout)


@pytest.mark.parametrize("layout", [*LAYOUTS, None])
@stories(0.04)
def test_on_a_device_without_float64(layout, seed):
    with accelerator(float64=False) as gpu:
        play_on(gpu.device, Random(f"narrow {layout} {seed}"), layout, goal_dtype=torch.float32)
