"""The public name of the replay buffer for Stable-Baselines3. Importing it needs that library."""

from alfbuf.adapters import sb3
from alfbuf.adapters.sb3 import SB3ReplayBuffer

__all__ = ["SB3ReplayBuffer"]

# Pickles of release 0.1.0 look for these two classes here, under these names.
_Row = sb3.FieldConverter
_NormalizedRewards = sb3._NormalizedRewards  # noqa: SLF001
