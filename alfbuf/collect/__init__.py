"""Collecting experience: on-policy rollouts and their advantages, and actors that fill a buffer."""

from alfbuf.collect.actors import Actors
from alfbuf.collect.advantages import gae, vtrace
from alfbuf.collect.episode_stats import EpisodeStats
from alfbuf.collect.rollout import Rollout
from alfbuf.collect.rollout_sampler import RolloutSampler
from alfbuf.collect.weights import SharedWeights

__all__ = ["Actors", "EpisodeStats", "Rollout", "RolloutSampler", "SharedWeights", "gae", "vtrace"]
