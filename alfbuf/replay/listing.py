"""Lists the episodes that a store holds, and finds the ones that a user names.

Users see episodes as an `EpisodeList` of tensors. Inside alfbuf they are a `StoredEpisodes`, which
holds arrays.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np
import torch

from alfbuf.byte_specs import is_ragged_or_text
from alfbuf.errors import DTypeError, InvalidValueError, OutOfRangeError, ShapeError
from alfbuf.replay.episodes import needs_episodes_error
from alfbuf.store.index import EPISODE, PHASE, RESTART, EpisodeBounds, Runs, positions_between
from alfbuf.store.inputs import as_env_ids, as_integers, as_row_indices, widen_bfloat16
from alfbuf.store.record import Record
from alfbuf.store.store import Store
from alfbuf.store.tensors import as_array
from alfbuf.system.memory import Array
from alfbuf.typing import Integers

# Advice that several error messages give.
WHAT_CUTS = (
    "An episode is cut if end_episodes, a restore or another writer closes it with no flag. For a "
    "complete one, flag its last step, or use add_episode or end_episodes(cut=False)"
)
HOW_TO_SELECT = "buffer.list_episodes().select(3) names the fourth episode"

_MORE_THAN_A_RING = 2**31  # No env can hold this many rows.


class _EpisodeColumns(NamedTuple):
    """The seven attributes that unpacking an `EpisodeList` gives. Users' programs rely on them."""

    env_ids: torch.Tensor
    begins: torch.Tensor
    lengths: torch.Tensor
    returns: torch.Tensor
    terminated: torch.Tensor
    is_whole: torch.Tensor
    is_closed: torch.Tensor


class EpisodeList(_EpisodeColumns):
    """The episodes that `list_episodes` found, env by env and oldest first.

    Each attribute is a tensor with one value for each of the N episodes, and `len` gives N. Every
    call that takes episodes takes such a list. To get some of the episodes, use `select`.

    It is a named tuple, so looping over it or unpacking it gives its attributes, all but `is_cut`,
    and not its episodes. Indexing it raises.

    Attributes:
        env_ids: the env of each episode.
        begins: the position of its first stored row.
        lengths: the number of its stored steps, which does not count a final row.
        returns: the sum of those steps' rewards, as float64. It is NaN if there is no reward field.
        terminated: whether its last step terminated.
        is_whole: whether its first step is still stored.
        is_closed: whether it will get no more rows.
        is_cut: whether it was closed or interrupted before its end came,
            so that its return is partial.
    """

    is_cut: torch.Tensor

    def __len__(self) -> int:
        return len(self.begins)

    def __getitem__(self, index: object) -> NoReturn:
        # A tuple's own would give attributes. ``listed[:2]`` would be the env ids and the begins,
        # which name all episodes, where the caller meant two of them.
        raise DTypeError(
            f"an EpisodeList cannot be indexed: for some episodes, call select({index!r:.80}), "
            "and for a column, use its name, such as begins"
        )

    @classmethod
    def _make(cls, columns: Iterable[torch.Tensor]) -> "EpisodeList":  # type: ignore[override]
        # A named tuple's `_make` checks that `len` is the number of columns, which here it is not.
        return cls(*columns)

    def select(self, which: Integers | slice) -> "EpisodeList":
        """Returns a list of some of these episodes, in the order given.

        Args:
            which: an index, a slice, indices ``[n]``, or a mask of bools ``[N]``. A negative
                index counts from the end.

        Raises:
            OutOfRangeError: if an index is out of range.
            ShapeError: if the indices have several axes, or the mask has another length than N.
            DTypeError: if `which` holds neither integers nor bools, or is a mask of integers.
        """
        indices = torch.from_numpy(_as_indices(which, len(self.begins)))
        chosen = EpisodeList(*(column[indices] for column in self))
        for name, column in vars(self).items():  # These columns are not in the tuple.
            setattr(chosen, name, column[indices])
        return chosen

    def __repr__(self) -> str:
        columns = self._asdict() | vars(self)
        arguments = ", ".join(f"{name}={column}" for name, column in columns.items())
        return f"EpisodeList({arguments})"


# How a user names episodes: by a list, or by the env ids and positions of any of their rows.
NamedEpisodes: TypeAlias = EpisodeList | tuple[Integers, Integers]


def _as_indices(which: Integers | slice, count: int) -> Array:
    """Converts the argument of `select` to int64 indices ``[n]``, each from 0 to ``count - 1``."""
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
    # As indices, such labels would name the first two episodes, which a drop would then lose.
    looks_like_mask = len(indices) == count > 2 and np.isin(indices, (0, 1)).all()
    if looks_like_mask:
        raise DTypeError(
            f"select: got an integer 0 or 1 for each of the {count:,} episodes. "
            "A mask must hold bools, so pass `labels == 1`"
        )
    outside = indices[(indices < -count) | (indices >= count)]
    if outside.size:
        raise OutOfRangeError(f"select: there is no index {outside[0]} among {count:,} episodes")
    return np.where(indices < 0, indices + count, indices)


class StoredEpisodes(NamedTuple):
    """Some episodes of a store, as arrays with one value for each.

    Attributes:
        env_ids: the env of each episode.
        firsts: the position of its first row that is still stored.
        bounds: where it began and stops, and how it ended.
    """

    env_ids: Array
    firsts: Array
    bounds: EpisodeBounds

    @classmethod
    def holding(cls, store: Store, env_ids: Array, positions: Array) -> "StoredEpisodes":
        """Returns the episode of each of some stored rows. The caller must hold the lock."""
        bounds = store.index.episode_bounds(env_ids, positions)
        firsts = np.maximum(bounds.begin, store.oldest[env_ids])
        return cls(env_ids, firsts, bounds)

    @property
    def lengths(self) -> Array:
        """The number of stored steps in each episode. A final row is not a step."""
        lengths: Array = self.bounds.stop - self.firsts - self.bounds.has_final_row
        return lengths

    @property
    def is_whole(self) -> Array:
        """Whether each episode's first row is still stored."""
        is_whole: Array = self.firsts == self.bounds.begin
        return is_whole

    def subset(self, which: Array | slice) -> "StoredEpisodes":
        """Returns the episodes that a mask, some indices or a slice selects."""
        bounds = EpisodeBounds(*(column[which] for column in self.bounds))
        return StoredEpisodes(self.env_ids[which], self.firsts[which], bounds)


def stored_episodes(store: Store, env_ids: Array) -> StoredEpisodes:
    """Returns the envs' episodes that have a stored step and are not dropped, oldest first.

    The caller must hold the store's lock.
    """
    index = store.index
    env_ids = env_ids[store.sizes(env_ids) > 0]
    # Each env numbers its episodes. It cannot hold more of them than it holds rows.
    stop_numbers = store.cursors[EPISODE, env_ids] + 1
    oldest_numbers = index.episode_bounds(env_ids, store.oldest[env_ids]).number
    first_numbers = np.maximum(oldest_numbers, stop_numbers - store.sizes(env_ids))
    env_indices, numbers = positions_between(first_numbers, stop_numbers)
    episode_envs = env_ids[env_indices]
    firsts = np.maximum(index.start_of(episode_envs, numbers), store.oldest[episode_envs])
    found = StoredEpisodes.holding(store, episode_envs, firsts)
    return found.subset(~found.bounds.is_dropped & (found.lengths > 0))


def are_interrupted(store: Store, found: StoredEpisodes) -> Array:
    """Returns which of the episodes a restore has left open, so that the env's next row cuts them.

    The caller must hold the store's lock.
    """
    will_restart = (store.cursors[PHASE, found.env_ids] & RESTART) != 0
    is_interrupted: Array = will_restart & ~found.bounds.is_closed & ~found.bounds.is_terminated
    return is_interrupted


def note_on_cut_episodes(store: Store, envs: slice) -> str:
    """Returns text to append to an error, which counts the envs' cut episodes, or "" if none is."""
    with store.lock:
        found = stored_episodes(store, np.arange(store.envs, dtype=np.int64)[envs])
    count = found.bounds.is_cut.sum()
    if not count:
        return ""
    return (
        f". Cut episodes are not drawn, and {count:,} of {len(found.firsts):,} are cut. {WHAT_CUTS}"
    )


def as_episode_rows(
    method: str, env_ids: EpisodeList | Integers, positions: Integers | None
) -> tuple[Array, Array]:
    """Checks the arguments by which a user names episodes to a method such as `drop_episodes`.

    The user gives either an `EpisodeList` alone, or env ids and positions. This returns the env ids
    and the positions ``[N]`` of one row of each episode. That row need not be stored any more.
    """
    if isinstance(env_ids, EpisodeList) and positions is None:
        env_id_array, position_array = as_row_indices(env_ids.env_ids, env_ids.begins)
    elif not isinstance(env_ids, EpisodeList) and positions is not None:
        env_id_array, position_array = as_row_indices(env_ids, positions)
    else:
        raise InvalidValueError(
            f"{method} takes an EpisodeList alone, or env ids and positions of rows. "
            + HOW_TO_SELECT
        )
    return env_id_array.ravel(), position_array.ravel()


def find_stored_rows(store: Store, env_ids: Array, positions: Array) -> tuple[Array, Array]:
    """Finds a stored row in the episode of each given row, which may itself have been evicted.

    The caller must hold the store's lock.

    Returns:
        The position of that stored row, and whether there is one. Where the whole episode is gone,
        the position means nothing.

    Raises:
        OutOfRangeError: if there is no such env, or a position has not been written yet.
    """
    as_env_ids(env_ids, store.envs)
    try:
        is_stored = store.find_stored(env_ids, positions, may_be_gone=True)
    except OutOfRangeError as error:
        raise OutOfRangeError(f"{error}. A position is that of a row; {HOW_TO_SELECT}") from None
    # Only an env's oldest episode can have both evicted rows and stored ones.
    oldest = store.oldest[env_ids]
    oldest_episode = store.index.episode_bounds(env_ids, oldest)
    was_evicted_from_it = (oldest_episode.begin <= positions) & (positions < oldest)
    has_rows = store.sizes(env_ids) > 0
    return np.maximum(positions, oldest), is_stored | (was_evicted_from_it & has_rows)


def require_listed_here(store: Store, named: NamedEpisodes | Integers) -> None:
    """Raises if `named` is an `EpisodeList` whose episodes begin or end elsewhere than the store's.

    Such a list is another buffer's, and its positions would name the wrong episodes. The caller
    must hold the store's lock.
    """
    if not isinstance(named, EpisodeList):
        return
    env_ids, begins = as_row_indices(named.env_ids, named.begins)
    rows, is_stored = find_stored_rows(store, env_ids, begins)
    found = StoredEpisodes.holding(store, env_ids, rows)
    # An episode may have lost its first rows since it was listed, and an open one may have grown.
    begins_elsewhere = as_array(named.is_whole) & (found.bounds.begin != begins)
    ends_elsewhere = as_array(named.is_closed) & (
        found.firsts + found.lengths != begins + as_array(named.lengths)
    )
    is_misfit = is_stored & ~found.bounds.is_dropped & (begins_elsewhere | ends_elsewhere)
    if is_misfit.any():
        raise InvalidValueError(
            f"the list's episode at position {begins[is_misfit][0]} of env {env_ids[is_misfit][0]} "
            "is not one of this buffer's. A list holds only for the buffer that gave it, so call "
            "this one's list_episodes"
        )


def episode_ranges(store: Store, episodes: NamedEpisodes) -> tuple[Array, Array, Array]:
    """Checks a user's ``episodes=``, and finds the stored rows of those episodes.

    The caller must hold the store's lock.

    Returns:
        For each episode, its env id, its first stored position and the position after its last.
        They are sorted, each episode comes once, and those that are gone are left out.
    """
    if not store.schema.endings:
        raise needs_episodes_error("episodes=")
    if isinstance(episodes, EpisodeList):
        env_ids, positions = as_row_indices(episodes.env_ids, episodes.begins)
    # Only a tuple is taken. A list might hold two (env, position) pairs, which would be misread.
    elif isinstance(episodes, tuple) and len(episodes) == 2:
        env_ids, positions = as_row_indices(*episodes)
    else:
        raise InvalidValueError(
            "episodes: expected an EpisodeList or the tuple (env_ids, positions), "
            f"got {episodes!r:.80}. {HOW_TO_SELECT}"
        )
    require_listed_here(store, episodes)
    env_ids = env_ids.ravel()
    stored_positions, is_stored = find_stored_rows(store, env_ids, positions.ravel())
    found = StoredEpisodes.holding(store, env_ids[is_stored], stored_positions[is_stored])
    _, distinct = np.unique(sort_keys_of(store, found.env_ids, found.firsts), return_index=True)
    found = found.subset(distinct)
    return found.env_ids, found.firsts, found.bounds.stop


def sort_keys_of(store: Store, env_ids: Array, positions: Array) -> Array:
    """Returns one int64 for each row, by which stored rows sort by env and then by position.

    The keys hold only while the caller holds the store's lock.
    """
    offsets = np.clip(positions - store.oldest[env_ids], -1, _MORE_THAN_A_RING)
    keys: Array = env_ids * 2 * _MORE_THAN_A_RING + offsets
    return keys


def returns_of(
    record: Record,
    reward: str,
    found: StoredEpisodes,
    read: Callable[[int, Array, Array], torch.Tensor | Array],
) -> Array:
    """Sums the rewards of the stored steps of each episode.

    Args:
        reward: the path of the reward in `record`.
        read: ``read(leaf, env_ids, positions)`` returns the stored values of a leaf at some rows.

    Returns:
        float64 ``[N, *reward_shape]``, or N times NaN if the record has no reward of real numbers.
    """
    leaf = record.indices.get(reward)
    if leaf is None or record.specs[leaf].dtype.is_complex or is_ragged_or_text(record.specs[leaf]):
        return np.full(len(found.firsts), np.nan)
    spec = record.specs[leaf]
    sums = np.zeros((len(found.firsts), *spec.shape))
    steps = Runs(found.firsts, found.firsts + found.lengths)
    for episode_of_row, positions in steps.in_chunks(spec.numel):
        rewards = as_array(read(leaf, found.env_ids[episode_of_row], positions))
        if spec.dtype is torch.bfloat16:
            rewards = widen_bfloat16(rewards)
        first_rows = np.flatnonzero(np.diff(episode_of_row, prepend=-1))
        with np.errstate(invalid="ignore", over="ignore"):
            sums[episode_of_row[first_rows]] += np.add.reduceat(rewards, first_rows, dtype=float)
    return sums
