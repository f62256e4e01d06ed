"""Who writes to each env, so that no episode joins the steps of two writers.

A *writer* is one buffer object in one process. append.c applies the same rules.
"""

import os
import weakref

import numpy as np

from alfbuf.errors import StateError
from alfbuf.system.memory import Array

# An env with this writer goes on with its open episode, whoever writes next.
ANYONE = 0

# A writer's id holds its pid, under random bits.
_PID_BITS = 32


class Writers:
    """Use it under the store's lock. Each array has one int64 for each env.

    Attributes:
        own_id: private: one int64, the id of this writer.
        last: shared: the id of the env's last writer, or `ANYONE`.
        doubts: shared: whether the env's next row may be a final row whose episode was cut off.
            Such a row is stored as an episode with no steps, so no transition touches it.
        left_open: private: whether this writer's last write left the env's episode open.
    """

    def __init__(self, last: Array, may_get_final_row: Array) -> None:
        self.last = last
        self.may_get_final_row = may_get_final_row
        self.left_open = np.zeros(len(last), np.int64)
        self.own_id = np.zeros(1, np.int64)
        self.become_new()
        _in_this_process.add(self)

    def become_new(self) -> None:
        """Takes an id that has written nothing."""
        self.own_id[0] = int.from_bytes(os.urandom(4)) >> 1 << _PID_BITS | os.getpid()
        self.left_open[:] = False

    def are_others(self, env_ids: Array) -> Array:
        """Which of the envs another writer wrote to last."""
        last = self.last[env_ids]
        return np.asarray((last != ANYONE) & (last != self.own_id))

    def refuse_turns(self, env_ids: Array) -> None:
        """Raises if another writer has written into an episode that this one left open."""
        taken = env_ids[self.are_others(env_ids) & (self.left_open[env_ids] != 0)]
        if taken.size:
            env = taken[0]
            raise StateError(
                f"process {self.last[env] % 2**_PID_BITS} wrote to env {env} in the middle of "
                "this buffer's episode. Give each writer its own env_ids, or have all use "
                f"add_episode. If this step begins a new episode, call end_episodes([{env}]) first"
            )

    def release(self, env_ids: Array) -> None:
        """For a caller who has said how the envs go on: their next rows are taken as they come."""
        self.last[env_ids] = ANYONE
        self.may_get_final_row[env_ids] = False
        self.left_open[env_ids] = False

    def copy_from(self, other: "Writers") -> None:
        """For a store that takes the place of `other`'s, as the same writer."""
        self.own_id[:] = other.own_id
        self.last[:] = other.last
        self.may_get_final_row[:] = other.may_get_final_row
        self.left_open[:] = other.left_open


_in_this_process: weakref.WeakSet[Writers] = weakref.WeakSet()


def _renew_after_fork() -> None:
    for writers in _in_this_process:
        writers.become_new()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_after_fork)
