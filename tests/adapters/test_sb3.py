import importlib
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from alfbuf import errors, nest
from alfbuf.data.sb3 import SB3ReplayBuffer

BOX = spaces.Box(-9, 9, (2,))
DICT = spaces.Dict(box=BOX, image=spaces.Box(0, 255, (1, 2, 2), np.uint8), n=spaces.Discrete(5))


class Noise(gymnasium.Env):
    """Random observations and rewards. Episodes end both ways."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        return self.observation_space.sample(), self.np_random.normal(), terminated, truncated, {}


class Choice(gymnasium.Env):
    """One step: the best action is the observation."""

    def __init__(self, is_discrete):
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_space = spaces.Discrete(2) if is_discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign]), {}

    def step(self, action):
        value = 2 * action - 1 if self.action_space.shape == () else action[0]
        return np.float32([0]), float(value * self.sign), True, False, {}


def fill_both(own_class, observation_space, action_space, normalized=False, steps=30, **options):
    """Gives the same steps, as SB3's algorithms would, to its own buffer and to ours."""
    observation_space.seed(0), action_space.seed(0)
    envs = DummyVecEnv([lambda: Noise(observation_space, action_space)] * 2)
    envs.seed(0)
    keys = ["box"] if observation_space is DICT else None
    normalizer = VecNormalize(envs, clip_reward=0.4, norm_obs_keys=keys) if normalized else None
    arguments = (41, observation_space, action_space, "cpu", 2)
    pair = own_class(*arguments, **options), SB3ReplayBuffer(*arguments, **options)
    obs = envs.reset()
    for _ in range(steps):
        actions = np.array([action_space.sample() for _ in range(2)])
        following, rewards, dones, infos = envs.step(actions)
        each = [
            info.get("terminal_observation", nest.map_structure(lambda x, i=i: x[i], following))
            for i, info in enumerate(infos)
        ]
        next_obs = nest.map_structure(lambda *leaves: np.array(leaves), *each)
        for buffer in reversed(pair):
            buffer.add(obs, next_obs, actions, rewards, dones, infos)
        obs = following
    if normalizer:
        normalizer.reset()
        for _ in range(20):
            normalizer.step(actions)
    return *pair, normalizer


def transitions(samples):
    """The distinct rows. SB3 uses only the product of the discount and ``1 - dones``."""
    discounts = 1 if samples.discounts is None else samples.discounts
    leaves = nest.flatten([*samples[:5], (1 - samples.dones) * discounts])
    return np.unique(torch.hstack([leaf.flatten(1).double() for leaf in leaves]), axis=0)


def assert_same_samples(own, ours, env=None):
    np.random.seed(0)
    expected = own.sample(1500, env)
    found = ours.sample(1500, env)
    assert type(found) is type(expected)
    outlines = [
        nest.map_structure(lambda x: x if x is None else f"{x.shape} {x.dtype}", samples)
        for samples in (found, expected)
    ]
    assert outlines[0] == outlines[1]
    np.testing.assert_allclose(transitions(found), transitions(expected), atol=1e-6)
    assert (ours.size(), ours.pos, ours.full) == (own.size(), own.pos, own.full)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "options"),
    [
        (BOX, spaces.Discrete(3), {}),
        (BOX, spaces.Discrete(3), {"steps": 7}),
        (BOX, spaces.Discrete(3), {"handle_timeout_termination": False}),
        (BOX, spaces.Box(-1, 1, (2, 2), np.float64), {"normalized": True}),
        (spaces.Discrete(9), BOX, {}),
        (spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(2), {}),
        (DICT, BOX, {}),
        (DICT, spaces.Discrete(3), {"normalized": True}),
    ],
)
def test_samples_are_those_of_sb3s_own_buffer(observation_space, action_space, options):
    own_class = buffers.DictReplayBuffer if observation_space is DICT else buffers.ReplayBuffer
    assert_same_samples(*fill_both(own_class, observation_space, action_space, **options))


@pytest.mark.parametrize("normalized", [False, True])
def test_n_step_samples_are_those_of_sb3s_own_buffer(normalized):
    own, ours, env = fill_both(
        buffers.NStepReplayBuffer, BOX, BOX, normalized, n_steps=3, gamma=0.5
    )
    ours.buffer.end_episodes()  # the newest steps are held back until then; SB3 shortens them
    assert_same_samples(own, ours, env)


def test_returns_never_cross_a_reset_and_learning_can_start_at_once():
    def add(*values):
        for value in values:
            buffer.add(np.array([value]), np.array([value + 1]), np.array([0]), [1], [False], [{}])

    buffer = SB3ReplayBuffer(16, spaces.Discrete(99), spaces.Discrete(2), "cpu", n_steps=3, gamma=1)
    add(0)
    assert buffer.sample(1).next_observations.item() == 1
    add(10, 11, 20, 21, 22)
    samples = buffer.sample(200)
    rows = torch.hstack([samples.observations, samples.next_observations, samples.rewards])
    assert rows.unique(dim=0).tolist() == [[0, 1, 1], [10, 12, 2], [11, 12, 1], [20, 23, 3]]
    buffer.reset()
    assert buffer.size() == 0
    with pytest.raises(errors.NotEnoughDataError):
        buffer.sample(1)


def model_of(algorithm, env, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    options = {"replay_buffer_class": SB3ReplayBuffer, "learning_starts": 20} | options
    small = {"buffer_size": 200, "batch_size": 32, "policy_kwargs": {"net_arch": [16]}}
    return algorithm(policy, env, learning_rate=0.02, seed=0, device="cpu", **small, **options)


def test_dqn_learns():
    model = model_of(DQN, Choice(True), train_freq=1).learn(100)
    values = model.q_net(torch.tensor([[-1.0], [1.0]]))
    np.testing.assert_allclose(values.detach(), [[1, -1], [-1, 1]], atol=0.3)


def test_sac_learns():
    model = model_of(SAC, Choice(False), ent_coef=0.01).learn(100)
    actions, _ = model.predict(np.float32([[-1], [1]]), deterministic=True)
    np.testing.assert_allclose(actions, [[-1], [1]], atol=0.2)


@pytest.mark.parametrize(
    ("algorithm", "make", "options"),
    [
        (DQN, lambda: BitFlippingEnv(4), {}),
        (SAC, lambda: BitFlippingEnv(4, continuous=True), {"n_steps": 3, "gamma": 0.99}),
        (TD3, lambda: gymnasium.make("Pendulum-v1"), {}),
    ],
)
def test_save_load_and_go_on(algorithm, make, options, tmp_path):
    envs = VecNormalize(DummyVecEnv([make] * 2), norm_obs=algorithm is TD3)
    model = model_of(algorithm, envs, replay_buffer_kwargs=options).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    other = algorithm.load(tmp_path / "model", envs, device="cpu")
    other.load_replay_buffer(tmp_path / "buffer")
    assert type(other.replay_buffer) is SB3ReplayBuffer
    samples = [each.replay_buffer.sample(64, envs) for each in (model, other)]
    torch.testing.assert_close(*samples, rtol=0, atol=0)
    other.learn(16, reset_num_timesteps=False)
    assert other.replay_buffer.size() == 28
    other.replay_buffer.device = torch.device("meta")  # as a load on another device does
    assert all(leaf.is_meta for leaf in nest.flatten(other.replay_buffer.sample(2)[:5]))


def test_a_seed_gives_the_same_network_as_with_sb3s_own_buffer():
    pair = [model_of(DQN, Choice(True), replay_buffer_class=c) for c in (None, SB3ReplayBuffer)]
    torch.testing.assert_close(*(model.policy.state_dict() for model in pair))


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("options", [{"n_steps": 3}, {"replay_buffer_kwargs": {"n_steps": 3}}])
def test_the_models_n_steps_and_gamma_are_used(options, tmp_path):
    env = gymnasium.make("CartPole-v1")
    model_of(DQN, env, gamma=0.5, **options).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", env, device="cpu").learn(16)
    samples = model.replay_buffer.sample(200)
    goes_on = samples.dones == 0
    assert set(samples.discounts[goes_on].tolist()) == {0.5**3}
    assert set(samples.rewards[goes_on].tolist()) == {1 + 0.5 + 0.25}


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"n_steps": 3, "gamma": 0.99}, "gamma is 0.5 for the model and 0.99"),
        ({"n_steps": 1}, "n_steps is 3 for the model and 1"),
    ],
)
def test_settings_that_contradict_the_models_are_refused(own, message):
    with pytest.raises(errors.InvalidValueError, match=message):
        model_of(DQN, Choice(True), gamma=0.5, n_steps=3, replay_buffer_kwargs=own)


def test_without_a_model_n_steps_needs_gamma():
    with pytest.raises(errors.InvalidValueError, match="needs gamma="):
        SB3ReplayBuffer(16, BOX, BOX, "cpu", n_steps=3)


@pytest.mark.parametrize("shape", [(4, 5, 3), (1, 4, 5, 3), (12, 5)])
def test_an_image_with_other_axes_is_refused_as_by_sb3(shape):
    images = spaces.Box(0, 255, (3, 4, 5), np.uint8)
    image = np.zeros(shape, np.uint8)
    for kind in (buffers.ReplayBuffer, SB3ReplayBuffer):
        buffer = kind(8, images, spaces.Discrete(2), "cpu")
        with pytest.raises(ValueError, match="shape"):
            buffer.add(image, image, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
        assert buffer.size() == 0


def test_optimize_memory_usage_is_refused():
    with pytest.raises(errors.UnsupportedError, match="optimize_memory_usage"):
        model_of(DQN, Choice(True), optimize_memory_usage=True)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "alfbuf.data.sb3")
    monkeypatch.delitem(sys.modules, "alfbuf.adapters.sb3")
    monkeypatch.setitem(sys.modules, "stable_baselines3.common", None)
    with pytest.raises(errors.MissingExtraError, match=r'pip install "\.\[sb3\]"'):
        importlib.import_module("alfbuf.data.sb3")
