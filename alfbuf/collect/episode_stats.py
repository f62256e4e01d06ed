"""The lengths and returns of episodes."""

import dataclasses

import numpy as np
import torch
import torch.distributed

from alfbuf.envs.seeds import is_distributed
from alfbuf.system.memory import Array


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeStats:
    """Finished episodes, in the order in which they ended. ``len()`` counts them.

    Attributes:
        lengths: int64 ``[episodes]``, in steps.
        returns: float64 ``[episodes]``, the sums of the rewards.
        discounted_returns: float64 ``[episodes]``, discounted from each episode's first step.
    """

    lengths: torch.Tensor
    returns: torch.Tensor
    discounted_returns: torch.Tensor

    def __len__(self) -> int:
        return len(self.lengths)

    def merged(self, group: "torch.distributed.ProcessGroup | None" = None) -> "EpisodeStats":
        """Gathers the episodes of all ranks. Every rank of the group must call it.

        Args:
            group: a process group of torch.distributed; by default the group of all ranks.

        Returns:
            The episodes of all ranks, with rank 0's first. Without torch.distributed, this object.
        """
        if not is_distributed():
            return self
        by_rank = [self] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(by_rank, self, group)  # replaces every item
        return EpisodeStats(
            lengths=torch.cat([stats.lengths for stats in by_rank]),
            returns=torch.cat([stats.returns for stats in by_rank]),
            discounted_returns=torch.cat([stats.discounted_returns for stats in by_rank]),
        )


class EpisodeTracker:
    """Follows each env's open episode, and keeps the finished ones until they are taken."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self._gamma = gamma
        # These three arrays describe the open episodes, by env id.
        self._lengths = np.zeros(num_envs, np.int64)
        self._returns = np.zeros(num_envs)
        self._discounted_returns = np.zeros(num_envs)
        self._clear_finished()

    def add_step(self, env_ids: Array, reward: Array, ended: Array) -> None:
        """Counts one step of each of `env_ids`. `reward` and `ended` are ``[len(env_ids)]``."""
        self._discounted_returns[env_ids] += self._gamma ** self._lengths[env_ids] * reward
        self._returns[env_ids] += reward
        self._lengths[env_ids] += 1
        if not ended.any():
            return
        ended_ids = env_ids[ended]
        self._finished_lengths += self._lengths[ended_ids].tolist()
        self._finished_returns += self._returns[ended_ids].tolist()
        self._finished_discounted_returns += self._discounted_returns[ended_ids].tolist()
        self._lengths[ended_ids] = 0
        self._returns[ended_ids] = 0
        self._discounted_returns[ended_ids] = 0

    def take_finished(self) -> EpisodeStats:
        """Returns the episodes that have ended since the last call, and forgets them."""
        stats = EpisodeStats(
            lengths=torch.tensor(self._finished_lengths, dtype=torch.int64),
            returns=torch.tensor(self._finished_returns, dtype=torch.float64),
            discounted_returns=torch.tensor(self._finished_discounted_returns, dtype=torch.float64),
        )
        self._clear_finished()
        return stats

    def _clear_finished(self) -> None:
        self._finished_lengths: list[int] = []
        self._finished_returns: list[float] = []
        self._finished_discounted_returns: list[float] = []
