"""What a run ends in: its best checkpoint, its training log, `load_policy` and `alfbuf eval`."""

import json
import shutil
from pathlib import Path

import gin
import gymnasium
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from alfbuf.errors import FormatError, InvalidValueError, ShapeError
from alfbuf.experiments import Agent, load_config, load_policy, make_env, score
from alfbuf.experiments.training import SCORE_SEEDS_FROM
from tests.experiments.runs import FIXTURE, assert_refused, checkpoint, metrics, params, shrunk
from tests.experiments.test_training import RunsCode

NORMALIZED = "OffPolicy.transforms=[@Normalize(), @NStep()]"
SHORT_EPISODES = "make_env.options={'max_episode_steps': 20}"


def train(alfbuf, name, *bindings):
    flags = [*shrunk(name), *params("train.single_process=True", "train.max_steps=100", *bindings)]
    result = alfbuf("train", name, "--root_dir=run", *flags)
    assert result.status == 0, result.err


def play(env, policy, seed):
    observation, _ = env.reset(seed=seed)
    total = 0.0
    is_first = True
    has_ended = False
    while not has_ended:
        action = policy(observation, is_first)
        assert env.action_space.contains(action)
        observation, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
        is_first = False
        has_ended = terminated or truncated
    return total


@pytest.mark.parametrize(
    ("name", "bindings"),
    [
        ("dqn_pixels", ()),
        ("her_bitflip", ("BitFlip.bits=2",)),
        ("sac_pendulum", (NORMALIZED, SHORT_EPISODES)),
        ("ppo_halfcheetah", ("make_env.env='Pendulum-v1'", "PPO.learning_rate=0.3")),
    ],
)
def test_a_loaded_policy_earns_the_runs_score_from_raw_observations(alfbuf, name, bindings):
    train(alfbuf, name, *bindings)
    wanted = score("run", 12)["eval_return"]
    env = make_env()
    policy = load_policy("run")
    returns = [play(env, policy, SCORE_SEEDS_FROM + episode) for episode in range(12)]
    assert np.mean(returns) == pytest.approx(wanted, rel=1e-5)


def test_it_takes_batches_and_tensors_and_names_a_wrong_shape():
    policy = load_policy(FIXTURE)
    observations = np.random.default_rng(0).normal(0, 9, (40, 4))
    actions = policy(observations)
    assert set(actions) == {0, 1}
    assert actions.tolist() == [policy(each) for each in observations]
    assert actions.tolist() == policy(torch.tensor(observations), is_first=True).tolist()
    with pytest.raises(ShapeError, match="observation"):
        policy(np.zeros(3))
    with pytest.raises(ShapeError, match="is_first"):
        policy(observations, [True, False])
    with pytest.raises(ShapeError, match="is_first"):
        policy(observations, [True, [False]])


def test_a_policy_with_memory_asks_where_episodes_begin(alfbuf):
    train(alfbuf, "dqn_pixels")
    policy = load_policy("run")
    frame = np.zeros((7, 7), np.uint8)
    policy(frame, is_first=True)
    with pytest.raises(InvalidValueError, match="pass is_first"):
        policy(frame)
    with pytest.raises(InvalidValueError, match="frames of 1 envs, and got 3"):
        policy(np.stack([frame] * 3), is_first=False)
    assert policy(np.stack([frame] * 3), is_first=True).shape == (3,)


def test_it_leaves_the_callers_bindings_and_generator_alone():
    load_config("sac_pendulum")
    gin.finalize()
    bindings = gin.config_str()
    state = torch.get_rng_state()
    load_policy(FIXTURE)
    assert gin.config_str() == bindings
    assert gin.config_is_locked()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("key", "is_read"),
    [("experience.buffer.data|observation", False), ("agent.q.network.layers.0.weight", True)],
)
def test_it_checks_the_weights_and_does_not_read_the_buffer(key, is_read):
    file = shutil.copytree(FIXTURE, "run") / Path("checkpoint.pt")
    stored = bytes(checkpoint("run")[key].untyped_storage())
    assert file.read_bytes().count(stored) == 1
    file.write_bytes(file.read_bytes().replace(stored, bytes(len(stored))))
    if is_read:
        with pytest.raises(FormatError, match="checksum"):
            load_policy("run")
    else:
        assert score("run", 2) == score(FIXTURE, 2)
        assert load_policy("run")(np.ones(4)) == load_policy(FIXTURE)(np.ones(4))


def test_a_best_checkpoint_that_is_missing_or_holds_code_is_refused(alfbuf):
    shutil.copytree(FIXTURE, "run")
    assert_refused(alfbuf("eval", "run", "--best"), "run has no best.pt")
    torch.save(RunsCode(), "run/best.pt")
    with pytest.raises(FormatError, match=r"best\.pt"):
        load_policy("run", best=True)
    assert_refused(alfbuf("train", "run/config.gin", "--root_dir=run"), "best.pt")
    assert not Path("ran").exists()


@gin.configurable
class Paying(gymnasium.Env):
    """Episodes of one step, which earns the action times `rate`."""

    action_space = gymnasium.spaces.Box(0, 9, ())

    def __init__(self, rate=1, size=1):
        self.rate = rate
        self.observation_space = gymnasium.spaces.Box(0, 1, (size,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.low, self.rate * float(action), True, False, {}


@gin.configurable
class Scripted(Agent):
    """Its action after so many updates is that entry of `ACTIONS`."""

    ACTIONS = (0, 1, 5, 2, 3, 4, 7, 6)

    def __init__(self, observation_spec, action_spec):
        super().__init__()
        self.layer = nn.Linear(observation_spec.numel, 1)
        self.register_buffer("updates", torch.tensor(0))

    def policy(self, greedy):
        return self

    def forward(self, observation, is_first, env_ids):
        return torch.full((len(observation),), float(self.ACTIONS[self.updates])), {}

    def update(self, rollout):
        self.updates += 1
        return {"number": self.updates}


def scripted(alfbuf, updates, *bindings):
    """Each update takes 10 env steps."""
    parts = "make_env.env=@Paying", "OnPolicy.agent=@Scripted", "train.eval_every=10"
    sizes = "OnPolicy.num_envs=1", "OnPolicy.horizon=10", f"train.max_steps={10 * updates}"
    train(alfbuf, "ppo_cartpole", *parts, *sizes, *bindings)


def best_and_last():
    return [load_policy("run", best=best)([0]) for best in (True, False)]


def test_the_best_is_kept_through_resuming_and_through_a_kill(alfbuf):
    scripted(alfbuf, 3)
    assert best_and_last() == [5, 2]
    scored = json.loads(alfbuf("eval", "run", "--best").out)
    assert (scored["eval_return"], scored["env_steps"]) == (5, 20)
    shutil.copy("run/checkpoint.pt", "earlier.pt")
    scripted(alfbuf, 5)
    assert best_and_last() == [5, 4]
    scripted(alfbuf, 7)
    assert best_and_last() == [7, 6]
    shutil.copy("earlier.pt", "run/checkpoint.pt")  # as if a kill had come before the later saves
    scripted(alfbuf, 5)
    assert best_and_last() == [7, 4]


def test_a_run_that_starts_over_does_not_keep_the_best_of_the_lost_attempt(alfbuf):
    scripted(alfbuf, 3)
    for name in ("checkpoint.pt", "summary.json"):  # as if a kill had come before the first save
        Path("run", name).unlink()
    assert load_policy("run", best=True)([0]) == 5
    scripted(alfbuf, 1)
    assert [row["eval_return"] for row in metrics("run")] == [1]
    assert best_and_last() == [1, 1]


def test_the_best_has_no_buffer(alfbuf):
    train(alfbuf, "sac_pendulum", NORMALIZED, SHORT_EPISODES)
    best = torch.load("run/best.pt", weights_only=True)
    assert {*best} == {key for key in checkpoint("run") if not key.startswith("experience")}
    assert score("run", 2, best=True) == score("run", 2)


def test_eval_takes_bindings_and_changes_no_file(alfbuf):
    scripted(alfbuf, 2)
    files = {file: file.read_bytes() for file in Path("run").iterdir()}
    result = alfbuf("eval", "run", *params("Paying.rate=3", "train.seed=4"))
    assert json.loads(result.out)["eval_return"] == 15
    assert result.err == "alfbuf: nothing has used train.seed\n"
    assert_refused(
        alfbuf("eval", "run", *params("Paying.size=2")), "no longer fits", "layer.weight"
    )
    assert_refused(alfbuf("eval", "run", *params("Paying.rat=3")), "'rate'")
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == files


def logged():
    return [json.loads(line) for line in Path("run/training.jsonl").read_text().splitlines()]


def test_training_metrics_are_logged_between_evaluations_and_once_each(alfbuf):
    bindings = "train.eval_every=1000", "train.log_every=20", "train.tensorboard=True"
    scripted(alfbuf, 4, *bindings)
    with open("run/training.jsonl", "a") as file:  # what a kill leaves after the checkpoint
        file.write('{"env_steps": 60, "number": 99}\n{"env_st')
    scripted(alfbuf, 6, *bindings)
    rows = [(row["env_steps"], row["number"], row["train_return"]) for row in logged()]
    assert rows == [(20, 1.5, 0.5), (40, 3.5, 3.5), (60, 5.5, 3.5)]
    assert [(row["env_steps"], row["number"]) for row in metrics("run")] == [(40, 2.5), (60, 5.5)]
    events = EventAccumulator("run/tensorboard").Reload().Scalars("training/number")
    assert [(event.step, event.value) for event in events] == [row[:2] for row in rows]


@pytest.mark.parametrize("name", ["eval_return", "eval_success", "seconds", "env_steps"])
def test_an_agents_metric_cannot_pass_for_one_that_the_run_measures(
    alfbuf, monkeypatch, caplog, name
):
    monkeypatch.setattr(Scripted, "update", lambda agent, rollout: {name: 777, "own": 1})
    scripted(alfbuf, 2, "train.log_every=10")
    rows = logged() + metrics("run")
    assert len(rows) == 4
    assert all(row["own"] == 1 and row.get(name) != 777 for row in rows)
    assert caplog.text.count(f"metric {name!r} is not logged") == 1


def test_eval_refuses_to_drop_the_scaling_that_was_trained_with(alfbuf):
    train(alfbuf, "sac_pendulum", NORMALIZED, SHORT_EPISODES)
    assert_refused(alfbuf("eval", "run", *params("OffPolicy.transforms=[@NStep()]")), "unscaled")


def test_a_policy_refuses_the_whole_result_of_reset_or_step(alfbuf):
    train(alfbuf, "dqn_cartpole")
    policy = load_policy("run")
    env = gymnasium.make("CartPole-v1")
    for result in (env.reset(seed=0), env.step(0)):
        with pytest.raises(InvalidValueError, match=r"observation, info = env\.reset"):
            policy(result)
    with pytest.raises(ShapeError, match="observation"):
        policy([[0, 0, 0, 0], [0]])
