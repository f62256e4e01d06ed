"""Experiments described in gin. Importing this makes alfbuf's public classes configurable."""

from alfbuf.experiments import registry
from alfbuf.experiments.agents import DQN, PPO, SAC, Agent
from alfbuf.experiments.bindings import WithBindings
from alfbuf.experiments.config import load_config
from alfbuf.experiments.environments import make_env
from alfbuf.experiments.experience import LocalExperience
from alfbuf.experiments.learners import OffPolicy, OnPolicy
from alfbuf.experiments.networks import MLP, ConvNet
from alfbuf.experiments.trained import TrainedPolicy, load_policy
from alfbuf.experiments.training import score, train

__all__ = [
    "DQN",
    "MLP",
    "PPO",
    "SAC",
    "Agent",
    "ConvNet",
    "LocalExperience",
    "OffPolicy",
    "OnPolicy",
    "TrainedPolicy",
    "WithBindings",
    "load_config",
    "load_policy",
    "make_env",
    "score",
    "train",
]

registry.register_all()
