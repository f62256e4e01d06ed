"""Short runs, and what they leave."""

import csv
from pathlib import Path

import torch

FIXTURE = Path(__file__).parent / "fixtures" / "run_v1"


def params(*bindings):
    return [f"--gin_param={binding}" for binding in bindings]


def brief(*bindings):
    """Flags for a second's run of any config."""
    return params(
        *("train.max_steps=1200", "train.eval_every=600", "train.eval_episodes=2"),
        *("train.tensorboard=False", "train.target_return=None", *bindings),
    )


def metrics(folder):
    with open(Path(folder, "metrics.csv")) as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def checkpoint(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def assert_refused(result, *words):
    assert result.status != 0
    assert result.out == ""
    assert len(result.err.splitlines()) == 1, result.err
    assert all(word in result.err for word in words), result.err


def shrunk(name):
    """Flags with which a shipped config learns and evaluates within its first 100 steps."""
    bindings = ["train.eval_every=100", "train.eval_episodes=1", "train.target_success=None"]
    if name != "ppo_cartpole":
        bindings += ["OffPolicy.capacity=1000", "OffPolicy.batch_size=4", "OffPolicy.num_envs=2"]
        bindings += [
            f"SamplesPerInsert.{each}" for each in ("min_size=50", "tolerance=16", "ratio=1")
        ]
    if name == "dqn_pong":
        bindings += ["make_env.options={'frameskip': 1, 'max_episode_steps': 80}"]
        bindings += ["OffPolicy.num_envs=1"]
    elif name in ("sac_halfcheetah", "her_fetch_reach"):
        bindings += ["make_env.options={'max_episode_steps': 20}", "OffPolicy.num_envs=1"]
    return brief(*bindings)
