"""Three small agents: DQN, SAC and PPO."""

from alfbuf.experiments.agents.agent import Agent
from alfbuf.experiments.agents.dqn import DQN
from alfbuf.experiments.agents.ppo import PPO
from alfbuf.experiments.agents.sac import SAC

__all__ = ["DQN", "PPO", "SAC", "Agent"]
