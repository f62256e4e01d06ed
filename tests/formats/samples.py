"""Small buffers of each class, with known contents."""

import contextlib

import numpy as np
import pytest
import torch

from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.replay import Prioritized

NUMBER = TensorSpec((), torch.int64)
FLAG = TensorSpec((), torch.bool)
# Two of the names are also attributes of a module, and one has the keys' separator.
SPEC = {"type": NUMBER, "device": {"a|b": TensorSpec((2,))}, "terminated": FLAG, "truncated": FLAG}

every_class = pytest.mark.parametrize(
    "kind", [RingBuffer, DataBuffer, Queue, ReplayBuffer], ids=lambda kind: kind.__name__
)


def make(kind, numbers=(), capacity=4, spec=SPEC, **options):
    """A buffer of one env that holds `numbers`."""
    if kind is ReplayBuffer:
        options = {"episodes": "transitions", "selector": Prioritized(1, eps=0)} | options
    if kind is Queue:
        options.pop("allow_multiprocess", None)
    sizes = (capacity,) if kind in (DataBuffer, Queue) else (1, capacity)
    buffer = kind(spec, *sizes, **options)
    write(buffer, *numbers)
    return buffer


def write(buffer, *numbers):
    for number in numbers:
        if isinstance(buffer, Queue) and buffer.full():
            buffer.get()
        step = {"type": [number], "device": {"a|b": [[number / 2, -number]]}}
        buffer.enqueue(step | {"terminated": [number % 3 == 2], "truncated": [False]})


def contents(buffer):
    """The numbers that it holds, once every field agrees with them."""
    with buffer.frozen():
        positions = np.arange(
            int(buffer.get_earliest_position()), int(buffer.get_current_position())
        )
        steps = buffer.get_field(None, 0, positions)
    numbers = steps["type"].tolist()
    assert steps["device"]["a|b"].tolist() == [[number / 2, -number] for number in numbers]
    assert steps["terminated"].tolist() == [number % 3 == 2 for number in numbers]
    return numbers


def state_of(module):
    return {key: tensor.tolist() for key, tensor in module.state_dict().items()}


@contextlib.contextmanager
def unchanged(buffer):
    before = state_of(buffer)
    yield
    assert state_of(buffer) == before


class Agent(torch.nn.Module):
    def __init__(self, buffer):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)
        self.memory = torch.nn.ModuleDict({"replay": buffer})

    @property
    def buffer(self):
        return self.memory["replay"]

    def forward(self, inputs):
        return self.net(inputs).sum()
