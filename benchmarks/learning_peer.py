"""One run of Stable-Baselines3, which a config's own rules evaluate and stop.

``python -m benchmarks.learning_peer CONFIG [BINDING...]`` prints its result as JSON.
"""

import json
import sys
import time
from typing import Any

import gin
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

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


def make_dqn(seed: int) -> BaseAlgorithm:
    return DQN("MlpPolicy", make_env(), seed=seed, device="cpu", **ZOO_SETTINGS)


def make_sac(seed: int) -> BaseAlgorithm:
    """With the config's own networks, batch, updates a step and rates."""
    bound = gin.query_parameter
    return SAC(
        "MlpPolicy",
        make_env(),
        learning_rate=bound("SAC.learning_rate"),
        tau=bound("SAC.target_rate"),
        gamma=bound("NStep.gamma"),
        batch_size=bound("OffPolicy.batch_size"),
        buffer_size=bound("OffPolicy.capacity"),
        learning_starts=bound("SamplesPerInsert.min_size"),
        gradient_steps=bound("SamplesPerInsert.ratio") // bound("OffPolicy.batch_size"),
        policy_kwargs={"net_arch": bound("MLP.hidden")},
        seed=seed,
        device="cpu",
    )


def make_ppo(seed: int) -> BaseAlgorithm:
    """With every setting that the config has. Those that only Stable-Baselines3 has stay."""
    bound = gin.query_parameter
    envs = VecNormalize(
        DummyVecEnv([make_env] * bound("OnPolicy.num_envs")),
        norm_obs=bound("PPO.scale_observations"),
        norm_reward=bound("PPO.scale_rewards"),
        gamma=bound("PPO.gamma"),
    )
    return PPO(
        "MlpPolicy",
        envs,
        n_steps=bound("OnPolicy.horizon"),
        learning_rate=bound("PPO.learning_rate"),
        gamma=bound("PPO.gamma"),
        gae_lambda=bound("PPO.gae_lambda"),
        n_epochs=bound("PPO.epochs"),
        batch_size=bound("PPO.batch_size"),
        clip_range=bound("PPO.clip"),
        max_grad_norm=bound("PPO.max_gradient_norm"),
        policy_kwargs={
            "net_arch": bound("MLP.hidden"),
            "activation_fn": bound("MLP.activation").configurable.wrapped,
            "log_std_init": bound("PPO.log_std"),
            "ortho_init": bound("PPO.orthogonal_init"),
        },
        seed=seed,
        device="cpu",
    )


MAKERS = {"dqn_cartpole": make_dqn, "sac_halfcheetah": make_sac, "ppo_halfcheetah": make_ppo}


def run(config: str, bindings: list[str]) -> dict[str, Any]:
    load_config(config, bindings=bindings)
    rules = gin.get_bindings("train")
    steps = ZOO_STEPS if config == "dqn_cartpole" else rules["max_steps"]
    model = MAKERS[config](rules["seed"])
    scaler = model.get_vec_normalize_env()
    evaluator = Evaluator()
    curve = []

    def greedy(observation: torch.Tensor, *_: Any) -> Any:
        if scaler:
            observation = torch.from_numpy(scaler.normalize_obs(observation.numpy()))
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
