import collections
import math

import numpy as np
import torch

from alfbuf import ReplayBuffer, TensorSpec

NUMBER = TensorSpec((), torch.int64)
FLAG = TensorSpec((), torch.bool)
STEP = {"observation": NUMBER, "reward": TensorSpec(()), "terminated": FLAG, "truncated": FLAG}


def assert_frequencies(draws, weights):
    """Each count, and chi-squared over all of them, is within five standard deviations."""
    counts = collections.Counter(draws)
    total = sum(weights.values())
    assert counts.keys() == weights.keys()
    squares = []
    for key, weight in weights.items():
        expected = len(draws) * weight / total
        squares.append((counts[key] - expected) ** 2 / expected)
        assert squares[-1] <= 25, f"{key} came {counts[key]} times, and not about {expected:.0f}"
    assert sum(squares) <= len(squares) + 5 * math.sqrt(2 * len(squares))


def episode(observations, rewards=None, ending="terminated"):
    """Steps ``[time]`` of `STEP`. The last has the flag `ending`, which may be None."""
    count = len(observations)
    steps = {"observation": np.array(observations), "reward": rewards or [0] * count}
    is_last = np.arange(count) == count - 1
    return steps | {flag: is_last & (flag == ending) for flag in ("terminated", "truncated")}


def numbers(*counts, max_length=16, **parts):
    """A buffer in which env e holds ``100 * e + t`` for its `counts[e]` steps t."""
    buffer = ReplayBuffer(NUMBER, len(counts), max_length, **{"seed": 0} | parts)
    for env, count in enumerate(counts):
        buffer.extend(100 * env + np.arange(count)[None], [env])
    return buffer


def distinct(*columns):
    """The set of rows of some tensors ``[B, ...]``, as tuples; of one tensor, its values."""

    def frozen(value):
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    values = [frozen(column.tolist()) for column in columns]
    return set(values[0] if len(values) == 1 else zip(*values, strict=True))
