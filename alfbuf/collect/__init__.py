"""Collecting experience: on-policy rollouts, and actors that fill a shared buffer."""

from alfbuf.collect.episodes import EpisodeStats
from alfbuf.collect.rollout import Rollout
from alfbuf.collect.sampler import RolloutSampler

__all__ = ["EpisodeStats", "Rollout", "RolloutSampler"]
