"""One run of Stable-Baselines3, which a config's own rules evaluate and stop.

``python -m benchmarks.learning_peer CONFIG [BINDING...]`` prints its result as JSON.
"""

import json
import sys
import time
from typing import Any

import gin
import torch
from stable_baselines3 import DQN, SAC

from alfbuf.experiments import load_config, make_env
from alfbuf.experiments.environments import Evaluator
from alfbuf.experiments.training import SCORE_EPISODES, SCORE_SEEDS_FROM

# The settings for CartPole-v1 in RL Baselines3 Zoo 2.9.
ZOO_STEPS = 50_000
ZOO_SETTINGS: dict[str, Any] = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "gamma": 0.99,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}


def sac_settings() -> dict[str, Any]:
    """The config's own networks, batch, updates a step and rates."""
    bound = gin.query_parameter
    return {
        "learning_rate": bound("SAC.learning_rate"),
        "tau": bound("SAC.target_rate"),
        "gamma": bound("NStep.gamma"),
        "batch_size": bound("OffPolicy.batch_size"),
        "buffer_size": bound("OffPolicy.capacity"),
        "learning_starts": bound("SamplesPerInsert.min_size"),
        "gradient_steps": bound("SamplesPerInsert.ratio") // bound("OffPolicy.batch_size"),
        "policy_kwargs": {"net_arch": bound("MLP.hidden")},
    }


def run(config: str, bindings: list[str]) -> dict[str, Any]:
    load_config(config, bindings=bindings)
    rules, evaluator, curve = gin.get_bindings("train"), Evaluator(), []
    if config == "dqn_cartpole":
        kind, settings, steps = DQN, ZOO_SETTINGS, ZOO_STEPS
    else:
        kind, settings, steps = SAC, sac_settings(), rules["max_steps"]
    model = kind("MlpPolicy", make_env(), seed=rules["seed"], device="cpu", **settings)

    def greedy(observation: torch.Tensor, *_: Any) -> Any:
        return model.policy._predict(observation, deterministic=True), {}

    def goes_on(*_: Any) -> bool:
        if model.num_timesteps % rules["eval_every"]:
            return True
        mean = evaluator.mean_return(greedy, range(rules["eval_episodes"]))
        curve.append([model.num_timesteps, round(time.monotonic() - began, 2), round(mean, 2)])
        return mean < rules.get("target_return", float("inf"))

    began = time.monotonic()
    model.learn(steps, goes_on)
    seconds = round(time.monotonic() - began, 2)
    seeds = range(SCORE_SEEDS_FROM, SCORE_SEEDS_FROM + SCORE_EPISODES)
    return {
        "eval_return": evaluator.mean_return(greedy, seeds),
        "env_steps": model.num_timesteps,
        "seconds": seconds,
        "updates": model._n_updates,
        "curve": curve,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(run(sys.argv[1], sys.argv[2:])))
