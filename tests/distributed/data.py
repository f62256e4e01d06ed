"""Steps that name their own env and time, and the checks that both kinds of test share."""

import collections

import gymnasium
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from alfbuf import TensorSpec, errors
from alfbuf.distributed import ShardedReplay
from alfbuf.replay import SamplesPerInsert

SPEC = {
    "observation": TensorSpec((), torch.int64),
    "reward": TensorSpec(()),
    "terminated": TensorSpec((), torch.bool),
    "truncated": TensorSpec((), torch.bool),
}
FINAL = 500  # added to an observation to make the one after an ending


def step(env_ids, time, terminated=False, truncated=False):
    ids = np.asarray(env_ids)
    return {
        "observation": 1000 * ids + time,
        "reward": np.full(len(ids), time / 4),
        "terminated": np.broadcast_to(terminated, ids.shape),
        "truncated": np.broadcast_to(truncated, ids.shape),
    }


def fill(buffer, times, env_ids=None):
    ids = np.arange(buffer.num_environments) if env_ids is None else env_ids
    for time in times:
        buffer.add_batch(step(ids, time), ids)


def fill_unevenly(buffer, lengths, with_priorities):
    """Layout "same_step", with an ending every 5 steps."""
    for time in range(max(lengths)):
        ids = np.flatnonzero(np.array(lengths) > time)
        batch = step(ids, time, terminated=(time + ids) % 5 == 4)
        priorities = 1.0 + (3 * ids + time) % 7 if with_priorities else None
        final = batch["observation"] + FINAL
        buffer.add_batch(batch, ids, final_observation=final, priorities=priorities)


def observations(buffer, size=2000):
    return set(buffer.get_batch(size)[0]["observation"].tolist())


def by_anchor(batch, info):
    """For each anchor in a batch: its probability, its weight, and all else that came with it."""
    rest = [*(batch[key] for key in sorted(batch)), info.mask, info.is_first, info.is_last]
    columns = [info.env_ids, info.positions, info.probabilities, info.importance_weights, *rest]
    return {row[:2]: row[2:] for row in zip(*(column.tolist() for column in columns), strict=True)}


def assert_same_anchors(sharded, single, size, *arguments, **options):
    """`size` must be enough for every anchor to come up. Returns their probabilities."""
    found = by_anchor(*sharded.get_batch(size, *arguments, **options))
    wanted = by_anchor(*single.get_batch(size, *arguments, **options))
    assert found.keys() == wanted.keys()
    for anchor, values in wanted.items():
        np.testing.assert_allclose(found[anchor][:2], values[:2], rtol=1e-5)
        assert found[anchor][2:] == values[2:]
    return {anchor: values[0] for anchor, values in wanted.items()}


def assert_frequencies(sharded, probabilities, batches=100, size=200):
    counts = collections.Counter()
    for _ in range(batches):
        info = sharded.get_batch(size)[1]
        counts.update(zip(info.env_ids.tolist(), info.positions.tolist(), strict=True))
    assert counts.keys() == probabilities.keys()
    expected = np.array([*probabilities.values()])
    expected *= batches * size / expected.sum()
    assert stats.chisquare([counts[anchor] for anchor in probabilities], expected).pvalue > 1e-4


def assert_no_endless_wait():
    with ShardedReplay(SPEC, 1, limiter=SamplesPerInsert(1, 2, 4), num_shards=1) as replay:
        with pytest.raises(errors.BlockingError, match=r"needs more rows.*timeout"):
            replay.get_batch(2)
        fill(replay, range(6))
        replay.get_batch(2)
        with pytest.raises(errors.BlockingError, match=r"holds the write back.*timeout"):
            fill(replay, range(6, 100))
        assert len(replay) == 8


class Counting(gymnasium.Env):
    """Shows its time, and ends after 5 steps. The action 13 is an error."""

    observation_space = gymnasium.spaces.Discrete(6)
    action_space = gymnasium.spaces.Discrete(100)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.time, {}

    def step(self, action):
        if action == 13:
            raise ValueError("boom")
        self.time += 1
        return self.time, 1.0, self.time == 5, False, {}


class Constant(nn.Module):
    """Acts with its one weight."""

    def __init__(self, value):
        super().__init__()
        self.register_buffer("value", torch.tensor(value))

    def forward(self, observation, is_first, env_ids):
        return self.value.expand(len(env_ids)).clone(), {"env": env_ids}


COUNTING_SPEC = SPEC | dict.fromkeys(["action", "env", "version"], TensorSpec((), torch.int64))
