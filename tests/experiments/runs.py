"""Short runs, and what they leave."""

import csv
from pathlib import Path

import numpy as np
import torch

from alfbuf.data import from_hdf5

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


def converted(observation_size, action_size, **settings):
    """Three episodes in D4RL's format. Row i observes i, gets 1000 + i, and then observes i + 1."""
    import h5py  # here, since a machine that runs only the GPU's tests may lack it

    rows = np.arange(30, dtype=np.float32)
    observations = rows[:, None].repeat(observation_size, 1)
    with h5py.File("d4rl.hdf5", "w") as file:
        file["observations"] = observations
        file["next_observations"] = observations + 1
        file["actions"] = np.zeros((30, action_size), np.float32)
        file["rewards"] = 1000 + rows
        file["terminals"] = rows == 29
        file["timeouts"] = (rows == 9) | (rows == 19)
    return from_hdf5("d4rl.hdf5", progress=False, **settings)


def shrunk(name):
    """Flags with which a shipped config learns and evaluates within its first 100 steps."""
    bindings = ["train.eval_every=100", "train.eval_episodes=1", "train.target_success=None"]
    if name == "ppo_halfcheetah":
        bindings += ["OnPolicy.num_envs=2", "OnPolicy.horizon=25", "PPO.epochs=2"]
        bindings += ["make_env.options={'max_episode_steps': 20}"]
    elif name != "ppo_cartpole":
        bindings += ["OffPolicy.capacity=1000", "OffPolicy.batch_size=4", "OffPolicy.num_envs=2"]
        bindings += [
            f"SamplesPerInsert.{each}" for each in ("min_size=50", "tolerance=16", "ratio=1")
        ]
    if name == "sac_demonstrations":
        converted(17, 6).save("demonstrations.safetensors")
    if name == "dqn_pong":
        bindings += ["make_env.options={'frameskip': 1, 'max_episode_steps': 80}"]
        bindings += ["OffPolicy.num_envs=1", "OffPolicy.max_bytes=320000"]
    elif name in ("sac_halfcheetah", "sac_demonstrations", "her_fetch_reach"):
        bindings += ["make_env.options={'max_episode_steps': 20}", "OffPolicy.num_envs=1"]
    return brief(*bindings)
