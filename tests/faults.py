"""What the tests of faults share: children that may crash, and every way to pass in values."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from alfbuf import DataBuffer, Queue, ReplayBuffer, RingBuffer, TensorSpec
from alfbuf.replay import Prioritized, SamplesPerInsert
from tests.buffers.processes.children import Child, until

PATIENCE = 20  # seconds; only a failing test waits this long
REAL = TensorSpec(())
FLAG = TensorSpec((), torch.bool)
STEP = {"observation": REAL, "reward": REAL, "terminated": FLAG, "truncated": FLAG}


def each(name, cases):
    """Parametrizes a test by the values of a dict, with its keys as the ids."""
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


def outcome(child):
    try:
        return child.result(PATIENCE)
    except EOFError:
        raise AssertionError("the child crashed") from None


def isolated(function, *args):
    """``function(*args)`` in a child, so that a crash or a hang fails one test and no more."""
    with Child(function, *args) as child:
        return outcome(child)


def thread_states(pid):
    stats = Path(f"/proc/{pid}/task").glob("*/stat")
    return {stat.read_text().rpartition(")")[2].split()[0] for stat in stats}


def suspend(child):
    os.kill(child.pid, signal.SIGSTOP)
    until(lambda: thread_states(child.pid) == {"T"})


def contents(buffer):
    return {key: tensor.tolist() for key, tensor in buffer.state_dict().items()}


def steps(observations, terminated=False):
    """Steps of `STEP` with these observations, of which the last may terminate."""
    count = len(observations)
    return {
        "observation": observations,
        "reward": np.ones(count, np.float32),
        "terminated": (np.arange(count) == count - 1) & terminated,
        "truncated": np.zeros(count, bool),
    }


# Each gives a buffer, a call that takes two reals, and a call that reads them back.


def _enqueue():
    ring = RingBuffer(REAL, 2, 4)
    return ring, ring.enqueue, lambda: ring.dequeue()[:, 0]


def _extend():
    ring = RingBuffer({"a": [REAL]}, 1, 4, allow_multiprocess=True)
    return (
        ring,
        lambda values: ring.extend({"a": [[values]]}, blocking=True),
        lambda: ring.dequeue(n=2)["a"][0][0],
    )


def _add(**parts):
    buffer = ReplayBuffer(TensorSpec((2,)), 1, 4, **parts)
    return buffer, buffer.add, lambda: buffer.get_field("", 0, 0)


def _add_batch():
    buffer = ReplayBuffer(REAL, 2, 4)
    return buffer, buffer.add_batch, lambda: buffer.get_field("", [0, 1], 0)


def _add_episode():
    buffer = ReplayBuffer(STEP, 1, 4, episodes="next_step")
    return (
        buffer,
        lambda values: buffer.add_episode(steps(values)),
        lambda: buffer.get_field("observation", 0, [0, 1]),
    )


def _final_observation():
    buffer = ReplayBuffer(STEP, 2, 4, episodes="same_step")
    ending = steps([7.0, 7.0]) | {"truncated": [True, True]}
    return (
        buffer,
        lambda values: buffer.add_batch(ending, final_observation=values),
        lambda: buffer.get_field("observation", [0, 1], 1),
    )


def _set_field():
    ring = RingBuffer(REAL, 2, 4)
    ring.enqueue([7.0, 7.0])
    return (
        ring,
        lambda values: ring.set_field("", [0, 1], 0, values),
        lambda: ring.get_field("", [0, 1], 0),
    )


def _items():
    items = DataBuffer(REAL, 4)
    return items, items.add_batch, items.get_all


def _put():
    items = Queue(TensorSpec((2,)), 4)
    return items, items.put, items.get


def _put_batch():
    items = Queue(REAL, 4)
    return items, items.put_batch, lambda: items.get_batch(2)


def _priorities(is_update):
    buffer = ReplayBuffer(REAL, 3, 4, selector=Prioritized(alpha=1, eps=1), seed=0)
    buffer.add(0.0, 2, priorities=0)  # a weight of 1, to measure the others by
    if is_update:
        buffer.add_batch([0.0, 0.0], [0, 1], priorities=[7, 7])

    def write(values):
        if is_update:
            buffer.update_priority([0, 1], [0, 0], values)
        else:
            buffer.add_batch([0.0, 0.0], [0, 1], priorities=values)

    def read():
        _, info = buffer.get_batch(1000)
        chances = torch.stack([info.probabilities[info.env_ids == env][0] for env in range(3)])
        return (chances[:2] / chances[2] - 1).round()

    return buffer, write, read


WRITES = {
    "enqueue": _enqueue,
    "extend": _extend,
    "add": _add,
    "add with a limiter": lambda: _add(limiter=SamplesPerInsert(1, 5, 5)),
    "add_batch": _add_batch,
    "add_episode": _add_episode,
    "final_observation": _final_observation,
    "set_field": _set_field,
    "DataBuffer": _items,
    "put": _put,
    "put_batch": _put_batch,
    "priorities": lambda: _priorities(is_update=False),
    "update_priority": lambda: _priorities(is_update=True),
}
