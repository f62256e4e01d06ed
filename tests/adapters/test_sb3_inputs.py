"""Whatever SB3's own buffer takes, ours takes too, and gives the same samples."""

import copy
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import buffers

from alfbuf import errors, nest
from alfbuf.data.sb3 import SB3ReplayBuffer
from tests.adapters.test_sb3 import BOX, assert_same_samples

LEAVES = st.sampled_from(
    [
        BOX,
        spaces.Box(-9, 9, (1,), np.float64),
        spaces.Box(-9, 9, (2, 3), np.float16),
        spaces.Box(0, 255, (1, 2, 2), np.uint8),
        spaces.Box(0, 1, (2,), bool),
        spaces.Discrete(5),
        spaces.MultiDiscrete([3, 4]),
        spaces.MultiBinary(3),
    ]
)
KEYS = st.sampled_from(["a", "a.b", "arm/angle", "reward"])
OBSERVATIONS = LEAVES | st.dictionaries(KEYS, LEAVES, min_size=1, max_size=3).map(spaces.Dict)
DTYPES = ["bool", "uint8", "int64", "float16", "float32", "float64", ">f4", "object"]
SHAPES = [
    lambda x: x,
    lambda x: x,
    lambda x: x[0],
    lambda x: x[:1],
    lambda x: x[None],
    lambda x: x[..., None],
    lambda x: x[..., :1],
    lambda x: x.ravel(),
    lambda x: x.ravel()[:1].reshape(()),
]
CONTAINERS = [
    lambda x: x,
    lambda x: x,
    lambda x: x[()],
    lambda x: x.tolist(),
    lambda x: np.array(x, order="F"),
    lambda x: torch.tensor(x.tolist()),
]


def disguised(rng, values):
    """`values` in some other dtype, shape and container, which SB3 may or may not take."""
    shape, container = (options[rng.integers(len(options))] for options in (SHAPES, CONTAINERS))
    return container(np.asarray(shape(values.astype(rng.choice(DTYPES)))))


def random_observation(rng, shape, envs):
    if isinstance(shape, dict):
        return {key: random_observation(rng, part, envs) for key, part in shape.items()}
    return rng.integers(12, size=(envs, *shape)) / 2


def takes(buffer, arguments):
    try:
        copy.deepcopy(buffer).add(*copy.deepcopy(arguments))
    except (ValueError, TypeError, AttributeError, RuntimeError):
        return False
    return True


def random_arguments(rng, own, obs, dones):
    """Plain arguments for `add`, each then swapped for a disguise, if SB3's buffer takes that."""
    envs = own.n_envs
    arguments = [
        obs,
        random_observation(rng, own.obs_shape, envs),
        random_observation(rng, (own.action_dim,), envs),
        random_observation(rng, (), envs) - 2,
        rng.choice(dones, envs),
        [
            {"TimeLimit.truncated": rng.random() < 0.5} if rng.random() < 0.3 else {}
            for _ in range(envs)
        ],
    ]
    others = [tuple(arguments[5]), arguments[5][:1], {"lives": np.ones(envs)}, {}, None]
    for index, value in enumerate(arguments):
        if index == 5:
            value = others[rng.integers(len(others))]
        elif index > 0 or not hasattr(own, "n_steps"):
            value = nest.map_structure(lambda leaf: disguised(rng, leaf), value)
            value = value | {"unknown": "text"} if isinstance(value, dict) else value
        if takes(own, [*arguments[:index], value, *arguments[index + 1 :]]):
            arguments[index] = value
    return arguments


def play(own, ours, seed, dones):
    rng = np.random.default_rng(seed)
    obs = None
    for _ in range(rng.integers(1, 9)):
        if rng.random() < 0.1:
            own.reset(), ours.reset()
        # Ours ends an n-step return at a jump in the observations, so these have none.
        if obs is None or not hasattr(own, "n_steps"):
            obs = random_observation(rng, own.obs_shape, own.n_envs)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            arguments = random_arguments(rng, own, obs, dones)
            ours.add(*arguments)
            own.add(*arguments)
        if hasattr(own, "n_steps"):
            obs = own.next_observations[own.pos - 1].copy()


@settings(max_examples=100)
@given(OBSERVATIONS, LEAVES, st.integers(1, 12), st.integers(1, 3), st.booleans(), st.integers(0))
def test_one_step(observation_space, action_space, size, envs, timeouts, seed):
    is_dict = isinstance(observation_space, spaces.Dict)
    arguments = (size, observation_space, action_space, "cpu", envs, False, timeouts)
    own = (buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer)(*arguments)
    ours = SB3ReplayBuffer(*arguments)
    play(own, ours, seed, [0, 0, 0, 0, 1, 1, 0.5, 2])
    assert_same_samples(own, ours)


@settings(max_examples=60)
@given(
    LEAVES, st.integers(1, 12), st.integers(1, 3), st.booleans(), st.integers(2, 5), st.integers(0)
)
def test_n_steps(observation_space, size, envs, timeouts, n_steps, seed):
    arguments = (size, observation_space, BOX, "cpu", envs, False, timeouts)
    options = {"n_steps": n_steps, "gamma": [0.25, 0.5, 1][seed % 3]}
    own = buffers.NStepReplayBuffer(*arguments, **options)
    ours = SB3ReplayBuffer(*arguments, **options)
    play(own, ours, seed, [0, 0, 0, 1])
    ours.buffer.end_episodes()  # the newest steps are held back until then; SB3 shortens them
    assert_same_samples(own, ours)


def test_cleanrls_loop_passes_gymnasiums_dict_of_infos():
    envs = gymnasium.make_vec(
        "CartPole-v1", 2, "sync", wrappers=[gymnasium.wrappers.RecordEpisodeStatistics]
    )
    arguments = (200, envs.single_observation_space, envs.single_action_space, "cpu", 2)
    kinds = (buffers.ReplayBuffer, SB3ReplayBuffer)
    pair = [kind(*arguments, handle_timeout_termination=False) for kind in kinds]
    obs, _ = envs.reset(seed=0)
    actions = np.array([0, 1])
    seen = set()
    for _ in range(25):
        next_obs, rewards, terminations, _, infos = envs.step(actions)
        for buffer in pair:
            buffer.add(obs, next_obs, actions, rewards, terminations, infos)
        obs = next_obs
        seen = seen | infos.keys()
    assert "episode" in seen
    assert_same_samples(*pair)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"obs": np.zeros((2, 3, 2))}, r"obs: expected shape \(2, 2, 3\)"),
        ({"reward": [1, 2, 3]}, r"reward: expected shape \(2,\)"),
        ({"done": [0.5, 0]}, "done must be 0 or 1"),
    ],
)
def test_a_refused_step_changes_nothing(change, match):
    space = spaces.Box(0, 9, (2, 3))
    ours = SB3ReplayBuffer(8, space, BOX, "cpu", 2, n_steps=2, gamma=1)
    step = {"action": np.zeros((2, 2)), "reward": 1, "done": False, "infos": [{}]}
    ours.add(obs=0, next_obs=1, **step)
    with pytest.raises(errors.InvalidValueError, match=match):
        ours.add(**{"obs": 5, "next_obs": 6} | step | change)
    ours.add(obs=1, next_obs=2, **step)
    assert (ours.size(), ours.sample(20).rewards.unique().tolist()) == (2, [2])
