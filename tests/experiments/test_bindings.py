"""What a config binds is what trains, what is kept in the run folder, and what is scored."""

import json
import logging
import math
import pickle
from pathlib import Path

import cloudpickle
import gin
import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward
from torch import nn

from alfbuf import configs
from alfbuf.envs import SharedVectorEnv
from alfbuf.errors import ConfigError, StateError
from alfbuf.experiments import WithBindings, load_config, make_env, score, train
from alfbuf.experiments.toy_envs import BitFlip
from tests.experiments.runs import assert_refused, brief, checkpoint, metrics, params

gin.external_configurable(gymnasium.wrappers.NormalizeReward, "Normalized", "tests")


@gin.configurable
class Wage(gymnasium.Env):
    """Pays `amount`, up to `cap`, at each of an episode's six steps."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, amount=7, cap=100):
        self.pay = min(amount, cap)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, "float32"), {}

    def step(self, action):
        self.steps += 1
        return np.ones(1, "float32"), self.pay, self.steps == 6, False, {}


@gin.configurable
class Hurried(gymnasium.Wrapper):
    """Takes two steps to reset and two for each action, and passes on only a reward's sign."""

    def reset(self, **options):
        self.env.reset(**options)
        return self.step(0)[0], {}

    def step(self, action):
        self.env.step(action)
        observation, _, *rest = self.env.step(action)
        return observation, np.sign(self.env.pay), *rest


@pytest.mark.parametrize(
    "bindings",
    [
        ["make_env.options = {'amount': 300, 'cap': 1e999}"],
        ["CAP = 1e999", "make_env.options = {'amount': 300, 'cap': %CAP}"],
    ],
)
def test_an_infinite_option_is_kept_for_eval_and_compared_on_resuming(alfbuf, bindings):
    flags = ["--root_dir=run", *brief("make_env.env = @Wage", "train.single_process=True")]
    assert json.loads(alfbuf("train", *flags, *params(*bindings)).out)["eval_return"] == 1800
    assert json.loads(alfbuf("eval", "run").out)["eval_return"] == 1800
    assert "1e999" in Path("run/operative_config.gin").read_text()
    assert alfbuf("train", "run/config.gin", "--root_dir=run").status == 0
    assert_refused(alfbuf("train", *flags), "different experiment")


@pytest.mark.parametrize(
    "value",
    [
        {math.inf: [(-math.inf,)]},
        {"a": np.float64(0.1), "b": np.int64(3), "c": np.float32("inf")},
        {"text": "é word\r\n" * 40, "bytes": b"\xff" * 200, "inf": "inf"},
    ],
)
def test_workers_get_any_value_that_a_file_can_hold(value):
    gin.bind_parameter("make_env.options", value)
    sent = pickle.dumps(WithBindings("make_env"))
    gin.clear_config()
    pickle.loads(sent)
    assert gin.get_bindings("make_env") == {"options": value}


@pytest.mark.parametrize("value", [math.nan, np.ones(2), lambda: 0])
def test_workers_also_get_a_value_that_no_file_can_hold(value):
    gin.bind_parameter("make_env.options", {"cap": value})
    sent = cloudpickle.dumps(WithBindings("make_env"))
    gin.clear_config()
    pickle.loads(sent)
    got = gin.get_bindings("make_env")["options"]["cap"]
    np.testing.assert_equal(*((got(), value()) if callable(value) else (got, value)))


def test_a_spawned_worker_makes_the_env_that_python_bound():
    load_config(bindings=["make_env.env = 'CartPole-v1'", "TimeLimit.max_episode_steps = 1"])
    limit = gin.config.parse_value("@TimeLimit")
    gin.bind_parameter("make_env.wrappers", [limit, lambda env: ClipReward(env, 0, 0.25)])
    with SharedVectorEnv([WithBindings("make_env")], context="spawn") as envs:
        envs.reset()
        _, reward, _, truncated, _ = envs.step([0])
    assert (reward.item(), truncated.item()) == (0.25, True)


def bind_from_python(name=None, value=None, steps=16):
    short = [f"train.max_steps = {steps}", "train.eval_episodes = 1", "train.tensorboard = False"]
    load_config("dqn_cartpole", bindings=[*short, "train.single_process = True"])
    if name:
        gin.bind_parameter(name, value)


def test_a_run_with_a_value_from_python_trains_and_is_never_taken_for_another(caplog):
    bind_from_python("MLP.activation", nn.Tanh)
    with caplog.at_level(logging.WARNING):
        assert train("run")["env_steps"] == 16
    assert "cannot hold the value of MLP.activation" in caplog.text
    with pytest.raises(ConfigError, match=r"lacks the value of MLP\.activation"):
        score("run")
    bind_from_python(steps=32)
    with pytest.raises(StateError, match="is a value bound from Python there, and not set here"):
        train("run")
    bind_from_python("MLP.activation", nn.Tanh, steps=32)
    assert train("run")["env_steps"] == 32


def test_a_value_from_python_that_the_run_does_not_use_changes_nothing():
    bind_from_python("ConvNet.hidden", np.ones(2))
    assert train("run")["eval_return"] == score("run")["eval_return"]


@pytest.mark.parametrize("value", [math.inf, np.float64(0.5), nn.Tanh])
def test_a_released_folder_resumes_with_a_binding_that_it_did_not_record(value):
    bind_from_python()
    train("run")
    bind_from_python("SAC.temperature", value)
    with pytest.raises(StateError, match=r"SAC\.temperature is not set there"):
        train("run")
    Path("run/run.json").write_text('{"format": 1, "import_folders": []}')  # as 0.1 wrote it
    bind_from_python("SAC.temperature", 0.25)
    with pytest.raises(StateError, match=r"SAC\.temperature is not set there"):
        train("run")
    for steps in (16, 32):  # the first writes config.gin, and no checkpoint
        bind_from_python("SAC.temperature", value, steps)
        assert train("run")["env_steps"] == score("run", 1)["env_steps"] == steps


@pytest.mark.parametrize("name", ["dqn_cartpole", "ppo_cartpole"])
@pytest.mark.parametrize(
    ("wrappers", "wanted"), [("[@Normalized]", 42), ("[@Hurried, @Normalized]", 28)]
)
def test_returns_are_the_envs_own_whatever_wrappers_do_to_rewards(alfbuf, name, wrappers, wanted):
    flags = brief("make_env.env = @Wage", f"make_env.wrappers = {wrappers}")
    summary = json.loads(alfbuf("train", name, "--root_dir=run", *flags).out)
    assert summary["eval_return"] == json.loads(alfbuf("eval", "run").out)["eval_return"] == wanted
    assert {(row["eval_return"], row["train_return"]) for row in metrics("run")} == {(wanted,) * 2}


def test_the_agent_still_learns_from_the_wrappers_rewards(alfbuf):
    alfbuf("train", "--root_dir=run", *brief("make_env.env=@Wage", "make_env.wrappers=[@Hurried]"))
    assert checkpoint("run")["experience.buffer.data|reward"].max() == 1


def test_a_wrapped_env_keeps_its_class_and_can_be_pickled():
    env = make_env(BitFlip, wrappers=[gymnasium.wrappers.NormalizeReward])
    assert type(env) is gymnasium.wrappers.NormalizeReward
    env.reset(seed=0)
    twin = pickle.loads(pickle.dumps(env))
    np.testing.assert_equal(twin.step(3), env.step(3))


@gin.configurable
class Generous(BitFlip):
    def compute_reward(self, achieved, desired, info):
        return np.full(len(achieved), 1e3)


def test_hindsight_trains_on_the_reward_of_the_experiments_own_env(alfbuf):
    flags = brief("Hindsight.reward_fn = @GoalEnvReward()", "train.max_steps=1800")
    spawned = params("LocalExperience.context='spawn'")
    assert alfbuf("train", "her_bitflip", "--root_dir=a", *flags, *spawned).status == 0
    assert alfbuf("eval", "a").status == 0
    assert alfbuf("train", "a/config.gin", "--root_dir=a").status == 0
    for folder, name in (("b", "make_env.env=@Generous"), ("c", "GoalEnvReward.env=@Generous()")):
        alfbuf("train", "her_bitflip", f"--root_dir={folder}", *flags, *params(name))
        assert metrics(folder)[-1]["loss"] > 100 * metrics("a")[-1]["loss"]


@pytest.mark.parametrize(
    ("bindings", "words"),
    [
        (["Hindsight.reward_fn = @GoalEnvReward"], ["takes @GoalEnvReward()"]),
        (["Hindsight.terminated_fn = @GoalEnvReward"], ["takes @GoalEnvReward()"]),
        (["Hindsight.reward_fn = @GoalEnvReward()", "make_env.env=@Catch"], ["compute_reward"]),
    ],
)
def test_a_goal_reward_that_cannot_work_gives_one_line(alfbuf, bindings, words):
    assert_refused(alfbuf("train", "her_bitflip", *params(*bindings)), *words)


def test_the_hang_timeout_reaches_the_actors(alfbuf):
    result = alfbuf("train", *brief("LocalExperience.hang_timeout = 0"))
    assert "hang_timeout" in result.err.splitlines()[-1]
    assert alfbuf("train", *brief("LocalExperience.hang_timeout = None")).status == 0


@pytest.mark.parametrize("start", ["# ", "Hindsight.terminated_fn = None  # "])
def test_a_run_that_had_no_terminated_fn_may_be_given_one_but_not_lose_it(alfbuf, start):
    text = (Path(configs.__file__).parent / "her_bitflip.gin").read_text()
    Path("mine.gin").write_text(text.replace("Hindsight.terminated_fn", start))
    flags = ["--root_dir=run", *brief("train.single_process=True", "train.eval_every=32")]
    assert alfbuf("train", "mine.gin", *flags, *params("train.max_steps=32")).status == 0
    resumed = alfbuf("train", "her_bitflip", *flags, *params("train.max_steps=64"))
    assert json.loads(resumed.out)["env_steps"] == 64
    assert alfbuf("eval", "run", "--episodes=1").status == 0
    assert_refused(alfbuf("train", "mine.gin", *flags), "Hindsight.terminated_fn")
