"""Who writes to each env, so that no episode joins the steps of two writers.

A *writer* is one buffer object in one process. The C engine applies the same rules in append.c.
"""

import os
import weakref

import numpy as np

from alfbuf.errors import StateError
from alfbuf.system.memory import Array

# If this is an env's last writer, its open episode goes on, whoever writes next.
ANYONE = 0

# A writer's id has its process id in these low bits, and random bits above them.
_PID_BITS = 32


class Writers:
    """One writer's record of who wrote to each env. Use it under the store's lock.

    Attributes:
        own_id: int64 ``[1]``, the id of this writer. It is private to this object.
        left_open: int64 ``[envs]``, whether this writer's last write left the env's episode open.
            It is private to this object.
        last: int64 ``[envs]``, the id of the env's last writer, or `ANYONE`. All writers share it.
        may_get_final_row: int64 ``[envs]``, whether the env's next row may be the final row of an
            episode that was cut off. Such a row is stored as an episode with no steps, so that no
            transition includes it. All writers share this array.
    """

    def __init__(self, last: Array, may_get_final_row: Array) -> None:
        self.last = last
        self.may_get_final_row = may_get_final_row
        self.left_open = np.zeros(len(last), np.int64)
        self.own_id = np.zeros(1, np.int64)
        self.take_new_id()
        _in_this_process.add(self)

    def take_new_id(self) -> None:
        """Makes this a new writer, which has written nothing."""
        random_bits = int.from_bytes(os.urandom(4)) >> 1  # 31 of them, so that the id is positive
        self.own_id[0] = (random_bits << _PID_BITS) | os.getpid()
        self.left_open[:] = False

    def were_written_by_others(self, env_ids: Array) -> Array:
        """Returns a mask of the envs that another writer wrote to last."""
        last = self.last[env_ids]
        return np.asarray((last != ANYONE) & (last != self.own_id))

    def refuse_interleaved_writes(self, env_ids: Array) -> None:
        """Raises a `StateError` if another writer wrote into an episode that this one left open."""
        taken = env_ids[self.were_written_by_others(env_ids) & (self.left_open[env_ids] != 0)]
        if taken.size:
            env = taken[0]
            raise StateError(
                f"process {self.last[env] % 2**_PID_BITS} wrote to env {env} in the middle of "
                "this buffer's episode. Give each writer its own env_ids, or have all use "
                f"add_episode. If this step begins a new episode, call end_episodes([{env}]) first"
            )

    def release(self, env_ids: Array) -> None:
        """Lets any writer go on in these envs, with no special treatment of their next rows.

        Call it when the user has said whether their episodes go on or end.
        """
        self.last[env_ids] = ANYONE
        self.may_get_final_row[env_ids] = False
        self.left_open[env_ids] = False

    def copy_from(self, other: "Writers") -> None:
        """Becomes the same writer as `other`, for a store that replaces the store of `other`."""
        self.own_id[:] = other.own_id
        self.last[:] = other.last
        self.may_get_final_row[:] = other.may_get_final_row
        self.left_open[:] = other.left_open


_in_this_process: weakref.WeakSet[Writers] = weakref.WeakSet()


def _renew_after_fork() -> None:
    for writers in _in_this_process:
        writers.take_new_id()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_after_fork)
