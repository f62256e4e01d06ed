"""Which episodes a store holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.byte_specs import is_object
from alfbuf.errors import InvalidValueError
from alfbuf.replay.episodes import needs_episodes
from alfbuf.store.index import EPISODE, Extent, Runs, positions_between
from alfbuf.store.inputs import as_handles, widen_bfloat16
from alfbuf.store.record import Record
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array


class EpisodeList(NamedTuple):
    """What `list_episodes` gives: tensors ``[N]``, env by env and oldest first.

    Attributes:
        env_ids: of the episodes.
        begins: the first stored position of each.
        lengths: its stored steps, without a final row.
        returns: the sum of their rewards, as float64; NaN if there is no reward field.
        terminated: whether its last step terminated.
        is_whole: whether its start is stored.
        is_closed: whether no more rows will come.
    """

    env_ids: torch.Tensor
    begins: torch.Tensor
    lengths: torch.Tensor
    returns: torch.Tensor
    terminated: torch.Tensor
    is_whole: torch.Tensor
    is_closed: torch.Tensor


class Stored(NamedTuple):
    """Some episodes. Each array is ``[N]``, and `firsts` has their first stored positions."""

    env_ids: Array
    firsts: Array
    extent: Extent

    @classmethod
    def holding(cls, store: Store, env_ids: Array, positions: Array) -> "Stored":
        extent = store.index.extent(env_ids, positions)
        return cls(env_ids, np.maximum(extent.begin, store.oldest[env_ids]), extent)

    @property
    def lengths(self) -> Array:
        return self.extent.stop - self.extent.has_final_row - self.firsts  # type: ignore[no-any-return]

    @property
    def is_whole(self) -> Array:
        return self.firsts == self.extent.begin  # type: ignore[no-any-return]

    def only(self, which: Array | slice) -> "Stored":
        extent = Extent(*(each[which] for each in self.extent))
        return Stored(self.env_ids[which], self.firsts[which], extent)


def stored_episodes(store: Store, env_ids: Array) -> Stored:
    """Under the lock: those of some envs that have a stored step, and are not dropped."""
    index, env_ids = store.index, env_ids[store.sizes(env_ids) > 0]
    stop = store.cursors[EPISODE, env_ids] + 1
    oldest = index.extent(env_ids, store.oldest[env_ids]).number
    which, numbers = positions_between(np.maximum(oldest, stop - store.sizes(env_ids)), stop)
    env_ids = env_ids[which]
    firsts = np.maximum(index.start_of(env_ids, numbers), store.oldest[env_ids])
    found = Stored.holding(store, env_ids, firsts)
    return found.only(~found.extent.is_dropped & (found.lengths > 0))


def rows_naming(store: Store, env_ids: Array, positions: Array) -> tuple[Array, Array]:
    """Under the lock: a stored row of each position's episode, and whether there is one."""
    is_stored = store.find_stored(env_ids, positions, may_be_gone=True)
    oldest = store.oldest[env_ids]
    is_cut = (store.index.extent(env_ids, oldest).begin <= positions) & (positions < oldest)
    return np.maximum(positions, oldest), is_stored | is_cut & (store.sizes(env_ids) > 0)


def runs_of(store: Store, episodes: Any) -> tuple[Array, Array, Array]:
    """Under the lock: the env ids, first positions and ends of the episodes that a caller names."""
    if not store.schema.endings:
        raise needs_episodes("episodes=")
    # A list is refused, since one of two (env, position) pairs would name other episodes.
    is_pair = isinstance(episodes, tuple) and len(episodes) == 2
    if not (is_pair or isinstance(episodes, EpisodeList)):
        raise InvalidValueError(
            f"episodes: expected the tuple (env_ids, positions), got {episodes!r:.80}"
        )
    env_ids, positions = (each.ravel() for each in as_handles(episodes[0], episodes[1]))
    rows, is_there = rows_naming(store, env_ids, positions)
    found = Stored.holding(store, env_ids[is_there], rows[is_there])
    env_ids, firsts, stops = np.unique([found.env_ids, found.firsts, found.extent.stop], axis=1)
    return env_ids, firsts, stops


def returns_of(
    record: Record, reward: str, found: Stored, read: Callable[[int, Array, Array], Any]
) -> Array:
    """float64 ``[N, *shape]``. ``read(leaf, env_ids, positions)`` gives stored values."""
    leaf = record.indices.get(reward)
    if leaf is None or record.specs[leaf].dtype.is_complex or is_object(record.specs[leaf]):
        return np.full(len(found.firsts), np.nan)
    spec = record.specs[leaf]
    sums = np.zeros((len(found.firsts), *spec.shape))
    for which, positions in Runs(found.firsts, found.firsts + found.lengths).in_chunks(spec.numel):
        rewards = as_array(read(leaf, found.env_ids[which], positions))
        rewards = widen_bfloat16(rewards) if spec.dtype is torch.bfloat16 else rewards
        starts = np.flatnonzero(np.diff(which, prepend=-1))
        with np.errstate(invalid="ignore", over="ignore"):
            sums[which[starts]] += np.add.reduceat(rewards, starts, dtype=float)
    return sums
