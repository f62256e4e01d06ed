"""Replay and actors on a Ray cluster. Ray is imported only when one of these is made.

`ShardedReplay` (sharded_replay.py) lives in the learner's process, and each `Shard` (shard.py) in a
Ray actor. Writes collect in an outbox (outbox.py), batches are drawn in rounds (rounds.py), and
both go over the connections to the shards (connections.py). Only cluster.py calls Ray.
"""

from alfbuf.distributed.remote_actors import RemoteActors
from alfbuf.distributed.sharded_replay import ShardedReplay

__all__ = ["RemoteActors", "ShardedReplay"]
