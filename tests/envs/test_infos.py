"""Infos whose values differ in type or shape from one env to the next."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from alfbuf import ReplayBuffer, TensorSpec, errors
from alfbuf.collect import Actors, RolloutSampler
from alfbuf.envs import SharedVectorEnv, step_spec
from tests.envs.toys import Counter, Duel, assert_same


class Telling(Counter):
    """Ends at every step, and always tells `value`."""

    def __init__(self, value):
        super().__init__(length=1)
        self.info.update(value=value, inner={"value": value})


class Ones(torch.nn.Module):
    def forward(self, observation, is_first, env_ids):
        return torch.ones_like(env_ids), {}


def telling(*values):
    return [functools.partial(Telling, value) for value in values]


@pytest.mark.parametrize("order", [1, -1], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([3, 2.75], np.float64),
        ([False, 7], np.int64),
        ([True, np.False_], bool),
        ([np.True_, 0.5], np.float64),
        ([np.int8(1), 300], np.int64),
        ([np.float32(0.5), 0.1], np.float64),
        ([1.0, 2j], object),
        ([2**53 + 1, 0.5], object),
        ([1, 2**70], object),
        ([np.uint64(2**64 - 1), -1], object),
        ([0.5, None], object),
        ([1, "2"], object),
        ([1, {"a": 2}], object),
        ([np.array([1, 2]), np.array([0.5, 1.5])], np.float64),
        ([np.array([1, 2]), np.array([3])], object),
        ([np.array([1, 2]), 3], object),
        ([np.array(["a"]), np.array(["abc"])], object),
    ],
    ids=str,
)
def test_every_env_keeps_its_own_value(values, dtype, order):
    values = values[::order]
    with SharedVectorEnv(telling(*values), 0, autoreset_mode=AutoresetMode.SAME_STEP) as envs:
        first = envs.reset()[1]
        stepped = envs.step([0, 0])[4]
    for info in (first, stepped, stepped["inner"], stepped["final_info"]):
        assert info["value"].dtype == dtype
        assert info["_value"].tolist() == [True, True]
        for got, wanted in zip(info["value"], values, strict=True):
            assert np.asarray(got).tolist() == np.asarray(wanted).tolist()


def test_numbers_alone_are_widened_too_and_by_recv():
    class Plain(Telling):
        def __init__(self, value):
            super().__init__(value)
            del self.info["inner"]

    with SharedVectorEnv([lambda: Plain(3), lambda: Plain(2.75)], 1) as envs:
        assert envs.reset()[1]["value"].tolist() == [3, 2.75]
        envs.send([0, 0])
        assert envs.recv()[4]["value"].tolist() == [3, 2.75]


def test_the_agents_of_a_game_keep_their_own_values():
    class Scored(Duel):
        def reset(self, seed=None, options=None):
            return super().reset()[0], {"short": {"score": 3}, "long": {"score": 2.75}}

    with SharedVectorEnv([Scored], 0) as envs:
        assert_same(envs.reset()[1]["score"], np.array([3, 2.75]))


def test_a_rollout_keeps_an_info_exactly_or_refuses_it():
    def collect(spec):
        env_fns = telling(3, 2.75)
        with RolloutSampler(env_fns, Ones(), 1, num_workers=0, info_spec={"value": spec}) as own:
            return own.collect().steps["info"]["value"].tolist()

    assert collect(TensorSpec(())) == [[3], [2.75]]
    with pytest.raises(errors.DTypeError, match=r"info\.value"):
        collect(TensorSpec((), torch.int64))
    with pytest.raises(errors.StructureError, match=r"info\.value"):
        collect({"part": TensorSpec(())})


def test_an_actor_takes_envs_whose_infos_differ_in_shape():
    sizes = iter([2, 3])
    buffer = ReplayBuffer(step_spec(Counter()), 2, episodes="same_step", allow_multiprocess=True)
    with Actors(lambda: Telling(np.zeros(next(sizes))), Ones(), buffer, max_restarts=0) as actors:
        assert actors.get_batch(4, timeout=60)[0]["reward"].tolist() == [1] * 4


def test_frozen_lakes_probabilities_survive_another_envs_reset():
    with SharedVectorEnv([lambda: gymnasium.make("FrozenLake-v1")] * 3, 0) as envs:
        envs.reset(seed=0)
        probabilities = np.array([envs.step([1, 1, 1])[4]["prob"] for _ in range(40)])
    assert np.unique(probabilities.round(3)).tolist() == [0.333, 1]
