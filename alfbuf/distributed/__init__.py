"""Replay and actors on a Ray cluster. Ray is imported only when one of these is made."""

from alfbuf.distributed.remote_actors import RemoteActors
from alfbuf.distributed.sharded_replay import ShardedReplay

__all__ = ["RemoteActors", "ShardedReplay"]
