"""Which episodes a store holds."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from alfbuf.byte_specs import is_object
from alfbuf.errors import DTypeError, InvalidValueError, OutOfRangeError, ShapeError
from alfbuf.replay.episodes import needs_episodes
from alfbuf.store.index import EPISODE, PHASE, RESTART, EpisodeBounds, Runs, positions_between
from alfbuf.store.inputs import as_env_ids, as_integers, as_row_indices, widen_bfloat16
from alfbuf.store.record import Record
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array

WHAT_CUTS = (
    "An episode is cut if end_episodes, a restore or another writer closes it with no flag. For a "
    "complete one, flag its last step, or use add_episode or end_episodes(cut=False)"
)
HOW_TO_SELECT = "buffer.list_episodes().select(3) names the fourth episode"
_MORE_THAN_A_RING = 2**31


class _EpisodeColumns(NamedTuple):
    env_ids: torch.Tensor
    begins: torch.Tensor
    lengths: torch.Tensor
    returns: torch.Tensor
    terminated: torch.Tensor
    is_whole: torch.Tensor
    is_closed: torch.Tensor


class EpisodeList(_EpisodeColumns):
    """What `list_episodes` gives: tensors ``[N]``, env by env and oldest first.

    It is taken wherever episodes are named, and its `len` is their number. Unpacking it gives the
    first seven attributes.

    Attributes:
        env_ids: of the episodes.
        begins: the first stored position of each.
        lengths: its stored steps, without a final row.
        returns: the sum of their rewards, as float64; NaN if there is no reward field.
        terminated: whether its last step terminated.
        is_whole: whether its start is stored.
        is_closed: whether no more rows will come.
        is_cut: whether it was closed or interrupted before its end came,
            so that its return is partial.
    """

    is_cut: torch.Tensor

    def __len__(self) -> int:
        return len(self.begins)

    @classmethod
    def _make(cls, columns: Iterable[torch.Tensor]) -> "EpisodeList":  # type: ignore[override]
        """A named tuple's own would take `len` for the number of columns."""
        return cls(*columns)

    def select(self, which: Any) -> "EpisodeList":
        """Some of these episodes, in the order given.

        Args:
            which: an index, a slice, indices ``[n]``, or a mask of bools ``[N]``. A negative
                index counts from the end.
        """
        indices = torch.from_numpy(_as_indices(which, len(self.begins)))
        chosen = EpisodeList(*(column[indices] for column in self))
        for name, column in vars(self).items():
            setattr(chosen, name, column[indices])
        return chosen

    def __repr__(self) -> str:
        columns = self._asdict() | vars(self)
        return f"EpisodeList({', '.join(f'{name}={value}' for name, value in columns.items())})"


def _as_indices(which: Any, count: int) -> Array:
    """int64 ``[n]``: the indices, from 0, that the argument of `select` stands for."""
    try:
        if isinstance(which, slice):
            return np.arange(count, dtype=np.int64)[which].copy()
        given = as_array(which) if isinstance(which, torch.Tensor) else np.asanyarray(which)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(f"select: expected indices, a slice or a mask: {error}") from None
    if given.dtype == bool:
        if given.shape != (count,):
            raise ShapeError(
                f"select: a mask needs one bool for each of the {count:,} episodes, "
                f"got shape {given.shape}"
            )
        return np.flatnonzero(given).astype(np.int64)
    indices = np.atleast_1d(as_integers("select", which))
    if indices.ndim != 1:
        raise ShapeError(f"select: expected indices with one axis, got shape {indices.shape}")
    outside = indices[(indices < -count) | (indices >= count)]
    if outside.size:
        raise OutOfRangeError(f"select: there is no index {outside[0]} among {count:,} episodes")
    return np.where(indices < 0, indices + count, indices)


class Stored(NamedTuple):
    """Some episodes. Each array is ``[N]``, and `firsts` has their first stored positions."""

    env_ids: Array
    firsts: Array
    extent: EpisodeBounds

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
        extent = EpisodeBounds(*(each[which] for each in self.extent))
        return Stored(self.env_ids[which], self.firsts[which], extent)


def stored_episodes(store: Store, env_ids: Array) -> Stored:
    """Under the lock: those of some envs that have a stored step, and are not dropped."""
    index = store.index
    env_ids = env_ids[store.sizes(env_ids) > 0]
    stop = store.cursors[EPISODE, env_ids] + 1
    oldest = index.extent(env_ids, store.oldest[env_ids]).number
    which, numbers = positions_between(np.maximum(oldest, stop - store.sizes(env_ids)), stop)
    env_ids = env_ids[which]
    firsts = np.maximum(index.start_of(env_ids, numbers), store.oldest[env_ids])
    found = Stored.holding(store, env_ids, firsts)
    return found.only(~found.extent.is_dropped & (found.lengths > 0))


def are_interrupted(store: Store, found: Stored) -> Array:
    """Under the lock: which a restore has left open, for the env's next row to cut."""
    restarts = store.cursors[PHASE, found.env_ids] & RESTART != 0
    return restarts & ~found.extent.is_closed & ~found.extent.is_terminated  # type: ignore[no-any-return]


def cut_episodes_in(store: Store, envs: slice) -> str:
    """For the end of an error: a sentence on the envs' cut episodes, if there are any."""
    with store.lock:
        found = stored_episodes(store, np.arange(store.envs, dtype=np.int64)[envs])
    count = found.extent.is_cut.sum()
    if not count:
        return ""
    return (
        f". Cut episodes are not drawn, and {count:,} of {len(found.firsts):,} are cut. {WHAT_CUTS}"
    )


def named_rows(method: str, env_ids: Any, positions: Any) -> tuple[Array, Array]:
    """The env ids and positions ``[N]`` of a method's `EpisodeList`, or of its two arguments."""
    is_list = isinstance(env_ids, EpisodeList)
    if is_list != (positions is None):
        raise InvalidValueError(
            f"{method} takes an EpisodeList alone, or env ids and positions of rows. "
            + HOW_TO_SELECT
        )
    if is_list:
        env_ids, positions = env_ids.env_ids, env_ids.begins
    env_ids, positions = as_row_indices(env_ids, positions)
    return env_ids.ravel(), positions.ravel()


def rows_naming(store: Store, env_ids: Array, positions: Array) -> tuple[Array, Array]:
    """Under the lock: a stored row of each position's episode, and whether there is one."""
    as_env_ids(env_ids, store.envs)
    try:
        is_stored = store.find_stored(env_ids, positions, may_be_gone=True)
    except OutOfRangeError as error:
        raise OutOfRangeError(f"{error}. A position is that of a row; {HOW_TO_SELECT}") from None
    oldest = store.oldest[env_ids]
    was_evicted = (store.index.extent(env_ids, oldest).begin <= positions) & (positions < oldest)
    return np.maximum(positions, oldest), is_stored | was_evicted & (store.sizes(env_ids) > 0)


def runs_of(store: Store, episodes: Any) -> tuple[Array, Array, Array]:
    """Under the lock: the env ids, first positions and ends of the episodes that a caller names."""
    if not store.schema.endings:
        raise needs_episodes("episodes=")
    # A list is refused, since one of two (env, position) pairs would name other episodes.
    is_pair = isinstance(episodes, tuple) and len(episodes) == 2
    if not (is_pair or isinstance(episodes, EpisodeList)):
        raise InvalidValueError(
            "episodes: expected an EpisodeList or the tuple (env_ids, positions), "
            f"got {episodes!r:.80}. {HOW_TO_SELECT}"
        )
    env_ids, positions = (each.ravel() for each in as_row_indices(episodes[0], episodes[1]))
    rows, is_there = rows_naming(store, env_ids, positions)
    found = Stored.holding(store, env_ids[is_there], rows[is_there])
    found = found.only(np.unique(keys_of(store, found.env_ids, found.firsts), return_index=True)[1])
    return found.env_ids, found.firsts, found.extent.stop


def keys_of(store: Store, env_ids: Array, positions: Array) -> Array:
    """Under the lock: one number for each row, which sorts stored rows env by env."""
    offsets = np.clip(positions - store.oldest[env_ids], -1, _MORE_THAN_A_RING)
    return env_ids * 2 * _MORE_THAN_A_RING + offsets  # type: ignore[no-any-return]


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
