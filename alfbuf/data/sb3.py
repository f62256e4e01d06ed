"""The public name of the replay buffer for Stable-Baselines3. Importing it needs that library."""

from alfbuf.adapters.sb3 import SB3ReplayBuffer

__all__ = ["SB3ReplayBuffer"]
