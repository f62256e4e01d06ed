"""The device engine against the brute-force model."""

import dataclasses
import tempfile
from pathlib import Path
from random import Random

import pytest
import torch

from alfbuf import BatchInfo, nest
from alfbuf.errors import NotEnoughDataError
from tests.gpu.places import KINDS, use_place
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
        assert not self.buffer.core_store.on_host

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


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [*LAYOUTS, None])
@stories(0.15)
def test_every_sample_is_right_and_every_valid_anchor_is_drawn(kind, layout, seed):
    random = Random(f"driver {layout} {seed}")
    selector, transforms = some_selector(random), some_transforms(random, layout) if layout else []
    selector = selector.base if isinstance(selector, Online) else selector
    needs_host = any(isinstance(t, Neighbours) or "sampler" in repr(t) for t in transforms)
    sizes = random.choice([1, 2, 3, 4, 10]), random.choice([1, 2, 5, 8, 9, 18])
    with use_place(kind) as place, tempfile.TemporaryDirectory() as folder:
        options = {"device": place.device, "sync": needs_host or random.random() < 0.4}
        pair = DrivenPair(
            *sizes, layout, selector, transforms, random.choice([0.1, 0.4]), **options
        )
        play(random, pair, OPERATIONS | CHECKPOINTS | {"resume": 1}, Path(folder))
