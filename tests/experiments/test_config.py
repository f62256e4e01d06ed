import inspect
import json
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import gin
import pytest

import alfbuf
from alfbuf import collect, data, envs, experiments, replay
from alfbuf.experiments import load_config
from tests.experiments.runs import assert_refused, brief, metrics, params

OWN_MODULE = """
import gin, gymnasium, numpy, torch
from alfbuf.experiments import DQN

@gin.configurable
class Pays(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, amount=0):
        self.amount = amount

    def reset(self, *, seed=None, options=None):
        return numpy.zeros(1, "float32"), {}

    def step(self, action):
        return numpy.ones(1, "float32"), self.amount, True, False, {}

@gin.configurable
def linear(input_spec, outputs):
    return torch.nn.Linear(input_spec.numel, outputs)

@gin.configurable
class Telling(DQN):
    def update(self, batch, weights):
        metrics, priorities = super().update(batch, weights)
        return {"stored_reward": batch["reward"].mean()}, priorities
"""


def test_every_public_class_is_configurable():
    for package in (alfbuf, replay, data, envs, collect):
        public = [getattr(package, name) for name in package.__all__]
        for each in filter(inspect.isclass, public):
            assert issubclass(gin.get_configurable(each.__name__), each)
    gin.parse_config("""
        ReplayBuffer.max_length = 7
        ReplayBuffer.selector = @Prioritized()
        Prioritized.alpha = 1
        Prioritized.eps = 0
    """)
    buffer = gin.get_configurable("ReplayBuffer")(alfbuf.TensorSpec(()), 1)
    buffer.add_batch([0.0], priorities=[1.0])
    buffer.add_batch([1.0], priorities=[3.0])
    assert (type(buffer), buffer.max_length) == (alfbuf.ReplayBuffer, 7)
    assert buffer.get_batch(100)[1].probabilities.max() == 0.75


def test_own_env_network_and_agent_plug_in_and_spawned_actors_get_the_bindings(alfbuf):
    folder = Path("mes expériences")
    folder.mkdir()
    (folder / "own_parts.py").write_text(OWN_MODULE)
    (folder / "own.gin").write_text(
        "include 'dqn_cartpole.gin'\nimport own_parts\nmake_env.env = @Pays\nPays.amount = 7\n"
        "OffPolicy.agent = @Telling\nDQN.network = @linear\n"
        "LocalExperience.context = 'spawn'\nLocalExperience.num_actors = 1\n"
    )
    assert alfbuf("train", folder / "own.gin", *brief()).status == 0
    last = metrics("runs/own")[-1]
    assert last["train_return"] == last["stored_reward"] == 7

    # A new process must find the module from the run folder alone.
    command = [sys.executable, "-m", "alfbuf", "eval", "runs/own"]
    assert json.loads(subprocess.check_output(command))["eval_return"] == 7


def test_spawned_vector_env_workers_get_the_bindings():
    load_config(bindings=["make_env.env = 'Pendulum-v1'", "make_env.options = {'g': 7}"])
    with envs.SharedVectorEnv([experiments.WithBindings("make_env")], context="spawn") as vector:
        assert vector.get_attr("g") == (7,)


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(start, newline):
    folder = Path("l'été 2 # à")
    folder.mkdir()
    files = {
        "a.gin": "include 'b.gin'\n# é\nMLP.hidden = [\n  3,\n  4]\ntrain.seed = \\\n  %SEED",
        "b.gin": "SEED = 5\nmake_env.env = 'é'\ninclude 'dqn_cartpole.gin'\n",
        "dqn_cartpole.gin": "include 'dqn_cartpole.gin'\ntrain.max_steps = 1e3\n",
    }
    for name, text in files.items():
        (folder / name).write_text(start + text, encoding="utf-8", newline=newline)
    load_config(folder / "a.gin")
    assert gin.get_bindings("MLP") == {"hidden": [3, 4]}
    assert gin.get_bindings("train")["seed"] == 5
    assert repr(gin.get_bindings("train")["max_steps"]) == "1000"
    assert gin.get_bindings("make_env") == {"env": "CartPole-v1"}


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("train.sed=1", ["'sed'", "'seed'"]),
        ("trian.seed=1", ["'trian'", "'train'"]),
        ("OffPolicy.selector=@Prioritised()", ["'Prioritised'", "'Prioritized'"]),
        ("make_env.env='Cartpole-v1'", ["'Cartpole-v1'", "'CartPole-v1'"]),
        ("make_env.env=CartPole-v1", ["not a Python literal", "quotes"]),
        ("make_env.options={'colour': 1}", ["colour"]),
        ("make_env.env='Pendulum-v1'", ["DQN needs Discrete"]),
        ("MLP.hidden=[1, 2", ["bracket"]),
        ("MLP.hidden=[64.0]", ["hidden", "integer"]),
        ("MLP.hidden=[-1]", ["hidden", "at least 1"]),
        ("DQN.target_rate=5", ["DQN.target_rate"]),
        ("train.tensorboard=true", ["True or False"]),
        ("MLP.hidden=64", ["MLP.hidden", "a list"]),
        ("DQN.learning_rate='fast'", ["DQN.learning_rate", "a number"]),
        ("DQN.learning_rate=-1", ["learning_rate"]),
        ("OffPolicy.agent='DQN'", ["@reference"]),
        ("OffPolicy.agent=@DQN()", ["without ()"]),
        ("DQN.network=@MLP()", ["DQN.network takes @MLP without ()"]),
        ("MLP.activation=@Tanh()", ["MLP.activation takes @Tanh without ()"]),
        ("Map.fn=@Tanh", ["Map.fn takes @Tanh(), with the brackets"]),
        ("OffPolicy.selector=@Prioritized", ["OffPolicy.selector takes @Prioritized()"]),
        ("OffPolicy.limiter=@SamplesPerInsert", ["OffPolicy.limiter takes @SamplesPerInsert()"]),
        ("OffPolicy.transforms=[@NStep]", ["OffPolicy.transforms takes @NStep()"]),
        ("OffPolicy.transforms=[]", ["NStep"]),
        ("OffPolicy.transforms=[@FrameStack(), @NStep()]", ["FrameStack", "'size'"]),
        ("OffPolicy.capacity=80", ["capacity", "88"]),
        ("OffPolicy.agent=@PPO", ["update(batch, weights)"]),
        ("OffPolicy.batch_size=0", ["batch_size"]),
        ("train.seed=-1", ["seed"]),
        ("train.seed=%SEED", ["SEED", "not set"]),
        ("seed=1", ["nothing uses", "seed"]),
        ("import no_such_module", ["no_such_module"]),
        ("include 'sac_pendlum.gin'", ["'sac_pendulum'"]),
    ],
)
def test_a_mistake_gives_one_line(alfbuf, binding, words):
    assert_refused(alfbuf("train", *params(binding)), *words)


@gin.configurable
def takes_a_callable(function: Callable[..., object]):
    return function


@pytest.mark.parametrize("reference", ["@Tanh", "@Tanh()"])
def test_a_users_own_parameter_may_take_a_module_or_its_class(reference):
    load_config(bindings=[f"takes_a_callable.function = {reference}"])
    assert inspect.isclass(takes_a_callable()) == (reference == "@Tanh")


def test_a_mistake_in_a_file_gives_its_line(alfbuf):
    Path("mine.gin").write_text("include 'dqn_cartpole.gin'\n\nNStep.gama = 0.9\n")
    assert_refused(alfbuf("train", "mine.gin"), "mine.gin, line 3", "'gamma'")
    assert_refused(alfbuf("train", "mien.gin"), "'mine.gin'")
    Path("mine.gin").write_text("train.seed = 1", encoding="utf-16")
    assert_refused(alfbuf("train", "mine.gin"), "UTF-8")
    Path("mine.gin").write_text("")
    assert_refused(alfbuf("train", "mine.gin"), "make_env.env")
    Path("mine.gin").write_text("include 'mine.gin'")
    assert_refused(alfbuf("train", "mine.gin"), "includes itself")
    assert not Path("runs").exists()


def test_a_binding_without_effect_is_pointed_out(alfbuf):
    result = alfbuf("train", *brief("ReplayBuffer.max_length=5"))
    assert "nothing has used ReplayBuffer.max_length\n" in result.err


def test_the_shipped_reward_function_can_reach_a_spawned_actor():
    load_config("her_bitflip")
    reward_fn = gin.get_bindings("Hindsight")["reward_fn"]
    assert pickle.loads(pickle.dumps(reward_fn)) is reward_fn
