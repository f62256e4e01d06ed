"""The lengths and returns of episodes."""

import dataclasses
from typing import Any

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

    def merged(self, group: Any = None) -> "EpisodeStats":
        """The episodes of all ranks, rank 0's first. Every rank of `group` must call it.

        Without torch.distributed it returns these episodes.
        """
        if not is_distributed():
            return self
        ranks: list[Any] = [None] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(ranks, list(vars(self).values()), group)
        return EpisodeStats(*map(torch.cat, zip(*ranks, strict=True)))


class EpisodeTracker:
    """Follows each env's open episode, and keeps the finished ones until they are taken."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self._gamma = gamma
        self._open = np.zeros((3, num_envs))  # length, return, discounted return
        self._finished = [np.zeros((3, 0))]

    def add(self, env_ids: Array, reward: Array, ended: Array) -> None:
        totals = self._open[:, env_ids]
        totals[2] += self._gamma ** totals[0] * reward
        totals[1] += reward
        totals[0] += 1
        if ended.any():
            self._finished.append(totals[:, ended])
            totals[:, ended] = 0
        self._open[:, env_ids] = totals

    def take(self) -> EpisodeStats:
        lengths, returns, discounted = map(torch.tensor, np.concatenate(self._finished, axis=1))
        del self._finished[1:]
        return EpisodeStats(lengths.long(), returns, discounted)
