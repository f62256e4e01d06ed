"""Copies one buffer's episodes into another, whatever their layouts and numbers of envs.

`copy_from` uses this, and so does `load` when the new buffer differs from the saved one. The rows
go through the target's engine as ordinary writes, a few megabytes at a time.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.buffers.writes import require_fit
from alfbuf.engine.byte_fields import ByteField
from alfbuf.engine.interface import CONVERTED, DONE
from alfbuf.engine.reading import read_as_written
from alfbuf.errors import InvalidValueError, StateError, StructureError
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.listing import StoredEpisodes, stored_episodes
from alfbuf.replay.transforms.next_observation import next_paths
from alfbuf.store import index
from alfbuf.store.byte_ring import never_fits_error
from alfbuf.store.index import Runs
from alfbuf.store.record import Record
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

# ``fetch(path, env_ids, positions)`` reads N rows of the source. It returns the values
# ``[N, *shape]`` that the target's leaf at `path` is to get for them.
Fetch: TypeAlias = Callable[[str, Array, Array], Array]

_MAX_HEADER_BYTES = 1024  # No codec puts more than this before a value.
# A codec can make a value larger, and a row can gain a next observation, but not by this factor.
_MAX_ROW_GROWTH = 4


class Route(NamedTuple):
    """Where the episodes of a copy go. Each array has one value for each episode.

    Attributes:
        episodes: the source's episodes, in the order in which they are written.
        targets: the env of the target that each goes to.
        counts: how many rows it has there.
        is_closed: whether it is closed there.
    """

    episodes: StoredEpisodes
    targets: Array
    counts: Array
    is_closed: Array

    def subset(self, which: Array | slice) -> "Route":
        """Returns the route of the episodes that a mask or a slice selects."""
        return Route(
            self.episodes.subset(which),
            self.targets[which],
            self.counts[which],
            self.is_closed[which],
        )


class _Rows(NamedTuple):
    """N rows that are ready to be written to the target.

    Attributes:
        leaves: their values ``[N, *shape]``, for each leaf of the target.
        targets: the env of the target that each row goes to.
        env_ids: the env of the source that each row comes from.
        positions: its position there. A new final row has that of its episode's last step.
    """

    leaves: list[Array]
    targets: Array
    env_ids: Array
    positions: Array


def copy_episodes(
    source: RingBuffer,
    target: RingBuffer,
    fetch: Fetch | None = None,
    must_fit: bool = False,
    keeps_own_rows: bool = False,
) -> None:
    """Adds the rows of `source` to `target`, with their priorities, while both are locked.

    Everything that can be refused is refused before the first write.

    Args:
        fetch: reads the rows, for a target whose fields differ from the source's. Without it, the
            two must have the same fields.
        must_fit: whether to refuse a copy whose rows would overwrite one another. Otherwise the
            newest rows are kept.
        keeps_own_rows: with `must_fit`, whether to refuse to overwrite the target's rows too.
    """
    source_store = source.internals.store
    target_store = target.internals.store
    target_store.runtime.require_writable()
    old: Episodes | None = getattr(source, "episodes", None)
    new: Episodes | None = getattr(target, "episodes", None)
    if source_store.identity == target_store.identity:
        raise InvalidValueError("a buffer cannot copy from itself")
    if (old is None) != (new is None):
        raise InvalidValueError("to copy rows, both buffers need episodes=, or neither")
    if fetch is None:
        _require_same_fields(source_store.record, old, target_store.record, new)
        fetch = _fetch_from(source, target_store.record)

    # Everybody takes the locks in the same order, so two who copy from each other cannot hang.
    first, second = sorted([source_store, target_store], key=lambda store: store.identity)
    with (
        first.lock_when_no_write_is_open(),
        second.lock_when_no_write_is_open(),
        source_store.copying_all_rows(),
    ):
        copier = _Copier(source, target, fetch, must_fit, keeps_own_rows)
        if old and new:
            copier.copy_episodes(old, new)
        else:
            copier.copy_rows()
        rate_limiter = target.internals.engine.rate_limiter
        if rate_limiter:
            rate_limiter.rebalance(int(target_store.next.sum()))


def route(store: Store, old: Episodes, new: Episodes, envs: int) -> Route:
    """Works out where a store's episodes go in a buffer with `envs` envs and the layout `new`.

    `old` is the store's own layout. If the store has as many envs, each episode keeps its env.
    The caller must hold the store's lock.
    """
    found = stored_episodes(store, np.arange(store.envs, dtype=np.int64))
    targets = found.env_ids
    if envs != store.envs:
        found, targets = _spread_over_envs(store, found, envs)
    # An open episode has to be closed if another follows it in the same env.
    is_followed = np.zeros(len(targets), bool)
    is_followed[:-1] = targets[1:] == targets[:-1]
    is_closed = found.bounds.is_closed | is_followed
    counts = _rows_in_new_layout(found, is_closed, old, new)
    return Route(found, targets, counts, is_closed).subset(counts > 0)


def _spread_over_envs(
    store: Store, found: StoredEpisodes, envs: int
) -> tuple[StoredEpisodes, Array]:
    """Chooses an env for each episode. Returns the episodes and their envs, in writing order."""
    # An env can hold an episode that lacks its start only as its first, and an open one only as its
    # last. The others go from oldest to newest, so that a full ring keeps the newest.
    ages = store.next[found.env_ids] - found.bounds.stop
    is_open = ~found.bounds.is_closed
    found = found.subset(np.lexsort((-ages, found.is_whole, is_open)))  # The last key counts most.
    targets = _emptiest_envs(found, envs)
    by_env = np.argsort(targets, kind="stable")
    return found.subset(by_env), targets[by_env]


def _emptiest_envs(found: StoredEpisodes, envs: int) -> Array:
    """Returns, for each episode in turn, the env that has been given the fewest steps so far.

    An open episode keeps its env id instead, if the target has that env, so that it can go on.
    """
    targets = found.env_ids.copy()
    moves = found.bounds.is_closed | (found.env_ids >= envs)
    steps_and_envs = [(0, env) for env in range(envs)]  # a heap
    for episode, length in zip(np.flatnonzero(moves), found.lengths[moves].tolist(), strict=True):
        steps, env = steps_and_envs[0]
        targets[episode] = env
        heapq.heapreplace(steps_and_envs, (steps + length, env))
    return targets


def _rows_in_new_layout(
    found: StoredEpisodes, is_closed: Array, old: Episodes, new: Episodes
) -> Array:
    """Returns how many rows each episode takes in the layout `new`."""
    counts: Array = found.bounds.stop - found.firsts
    if old.stores_next:
        if new.has_final_rows:  # A closed episode's last next observation becomes a final row.
            counts[is_closed] += 1
    elif new.stores_next:  # The last row has no next observation. Only a termination needs none.
        counts[found.bounds.has_final_row | ~found.bounds.is_terminated] -= 1
    elif not new.has_final_rows:
        counts[found.bounds.has_final_row] -= 1
    return counts


def _fetch_from(source: RingBuffer, target: Record) -> Fetch:
    """Returns the `Fetch` that reads the source's leaves as they are stored."""

    def fetch(path: str, env_ids: Array, positions: Array) -> Array:
        leaf = source.internals.store.record.indices[path]
        spec = target.spec_at(path) if path in target.indices else None
        return read_as_written(source.internals.engine, leaf, env_ids, positions, spec)

    return fetch


def _require_same_fields(
    source: Record, old: Episodes | None, target: Record, new: Episodes | None
) -> None:
    """Raises unless both have the same fields. Only one need store a next observation."""
    converts_next = old is not None and new is not None and old.stores_next != new.stores_next

    def compared_fields(
        record: Record, episodes: Episodes | None
    ) -> set[tuple[str, object, object]]:
        """Returns the path, the shape and the dtype of each leaf that the other must have too."""
        left_out = []
        if converts_next and episodes and episodes.stores_next:
            # The copy makes the next observation from the observation, or the other way round.
            record.require_alike(episodes.observation, episodes.next_observation)
            left_out = record.paths_in(episodes.next_observation)
        fields = record.shapes("")
        return {(path, shape, dtype) for path, shape, dtype in fields if path not in left_out}

    differing = {path for path, _, _ in compared_fields(source, old) ^ compared_fields(target, new)}
    if differing:
        raise StructureError(
            f"the buffers differ in the fields {sorted(differing)}. alfbuf.load(file, data_spec=, "
            "fill=) can add, drop and retype fields"
        )
    if old and new:
        for role in ("observation", "terminated", "truncated"):
            if getattr(old, role) != getattr(new, role):
                raise StructureError(f"the buffers' Episodes differ in their {role}")


def _are_identical(one: Array, other: Array) -> bool:
    """Compares two arrays bit by bit, so that a NaN equals itself."""
    one_bits = one.tolist() if one.dtype.hasobject else one.tobytes()
    other_bits = other.tolist() if other.dtype.hasobject else other.tobytes()
    return bool(one_bits == other_bits)


class _Copier:
    """Makes one copy. The arguments are those of `copy_episodes`, which holds both locks.

    In its methods, `old` is the layout of the source and `new` is the layout of the target.
    """

    def __init__(
        self,
        source: RingBuffer,
        target: RingBuffer,
        fetch: Fetch,
        must_fit: bool,
        keeps_own_rows: bool,
    ) -> None:
        self._source = source.internals.store
        self._target = target.internals.store
        self._target_engine = target.internals.engine
        self._fetch = fetch
        self._must_fit = must_fit
        self._keeps_own_rows = keeps_own_rows
        self._priorities = None
        if "priorities" in self._source.state and "priorities" in self._target.state:
            self._priorities = self._source.state["priorities"]
            largest = self._source.state["largest_priority"]
            target.selector.check_priorities(largest)  # type: ignore[union-attr, operator]

    def copy_rows(self) -> None:
        """Copies between buffers that have no episodes. Each row keeps its env id."""
        source = self._source
        if source.envs > self._target.envs:
            raise InvalidValueError(
                f"without episodes, the rows of {source.envs} envs cannot go into fewer: a window "
                "would run from one env's rows into another's"
            )
        rows_per_env = np.zeros(self._target.envs, np.int64)
        rows_per_env[: source.envs] = source.sizes()
        self._require_room(rows_per_env, self._read_envs())
        for rows in self._read_envs():
            self._append(rows)

    def copy_episodes(self, old: Episodes, new: Episodes) -> None:
        """Copies between buffers that have episodes, and converts the layout."""
        target = self._target
        whole_route = route(self._source, old, new, target.envs)
        if old.stores_next and not new.stores_next:
            self._require_chained(old, whole_route.episodes)
        rows_per_env = np.bincount(whole_route.targets, whole_route.counts, target.envs)
        self._require_room(
            rows_per_env.astype(np.int64), self._read_episodes(old, new, whole_route)
        )

        env_ids = np.unique(whole_route.targets)
        writers = target.runtime.writers
        target.restart_episodes(env_ids)
        may_get_final_row = writers.may_get_final_row[env_ids]
        try:
            writers.release(env_ids)
            self._write_episodes(old, new, whole_route)
        finally:
            # The envs' own next rows must not continue a copied episode, or a part of one.
            target.restart_episodes(env_ids)
            writers.may_get_final_row[env_ids] |= may_get_final_row
            target.publish()

    def _read_envs(self) -> Iterator[_Rows]:
        """Yields all the source's rows, in chunks that each lie in one env."""
        source = self._source
        for env in range(source.envs):
            for _, positions in self._chunks(source.oldest[env, None], source.next[env, None]):
                env_ids = np.full(len(positions), env, np.int64)
                leaves = [
                    self._fetch(path, env_ids, positions) for path in self._target.record.paths
                ]
                yield _Rows(leaves, targets=env_ids, env_ids=env_ids, positions=positions)

    def _read_episodes(self, old: Episodes, new: Episodes, routed: Route) -> Iterator[_Rows]:
        """Yields the rows of some episodes in chunks, converted to the layout `new`."""
        found = routed.episodes
        for episode_of_row, positions in self._chunks(found.firsts, found.firsts + routed.counts):
            env_ids = found.env_ids[episode_of_row]
            last_positions = found.bounds.stop[episode_of_row] - 1
            leaves = self._converted_leaves(old, new, env_ids, positions, last_positions)
            stored_positions = np.minimum(positions, last_positions)
            yield _Rows(leaves, routed.targets[episode_of_row], env_ids, stored_positions)

    def _converted_leaves(
        self, old: Episodes, new: Episodes, env_ids: Array, positions: Array, last_positions: Array
    ) -> list[Array]:
        """Returns the target's leaves for N rows of the source.

        `last_positions` has the last stored position of each row's episode. A position after that
        stands for a final row that only the target has.
        """
        stored_positions = np.minimum(positions, last_positions)
        is_new_final_row = positions > last_positions
        gains_next_observation = new.stores_next and not old.stores_next
        next_observation_paths = self._target.record.paths_in(new.next_observation)
        next_path_of = next_paths(self._source.record, old)
        leaves = []
        for path in self._target.record.paths:
            if gains_next_observation and path in next_observation_paths:
                # After a termination with no final row, the observation before it stands in.
                observation_path = old.observation + path.removeprefix(new.next_observation)
                next_positions = np.minimum(positions + 1, last_positions)
                leaves.append(self._fetch(observation_path, env_ids, next_positions))
                continue
            values = self._fetch(path, env_ids, stored_positions)
            if is_new_final_row.any():
                # A final row has the last step's next observation, and zeros in all other fields.
                if path in next_path_of:
                    values[is_new_final_row] = self._fetch(
                        next_path_of[path],
                        env_ids[is_new_final_row],
                        stored_positions[is_new_final_row],
                    )
                else:
                    values[is_new_final_row] = 0
            leaves.append(values)
        return leaves

    def _write_episodes(self, old: Episodes, new: Episodes, whole_route: Route) -> None:
        """Writes the episodes, as many at a time as one stream of steps can hold.

        The engine closes an episode whose last step has a flag set, so the next can follow in the
        same write. Any other episode has to be closed here, before the next is written.
        """
        closes_itself = self._ends_in_flag(old, new, whole_route)
        is_last_in_env = np.diff(whole_route.targets, append=-1) != 0
        stops = np.flatnonzero(~closes_itself | is_last_in_env) + 1
        for first, stop in itertools.pairwise([0, *stops]):
            routed = whole_route.subset(slice(first, stop))
            env = int(routed.targets[0])
            self._begin_episode(env, is_whole=routed.episodes.is_whole[0])
            for rows in self._read_episodes(old, new, routed):
                self._append(rows)
            if routed.is_closed[-1]:
                in_source = routed.episodes.bounds
                self._close_episode(env, is_cut=in_source.is_cut[-1] or not in_source.is_closed[-1])

    def _ends_in_flag(self, old: Episodes, new: Episodes, routed: Route) -> Array:
        """Returns whether the last step that the target gets of each episode has a flag set."""
        found = routed.episodes
        last_steps = found.firsts + routed.counts - 1
        if new.has_final_rows:
            last_steps -= 1
        has_step = last_steps >= found.firsts
        positions = np.maximum(last_steps, found.firsts)
        flag_paths = [path for path in (old.terminated, old.truncated) if path is not None]
        flags = [self._fetch(path, found.env_ids, positions) for path in flag_paths]
        ends_in_flag: Array = has_step & np.any(flags, axis=0)
        return ends_in_flag

    def _begin_episode(self, env: int, is_whole: bool) -> None:
        """Prepares an env of the target for a new episode, by cutting the one that is open there.

        If the new episode lacks its start and the env is empty, the env skips a position and notes
        that the episode began there. So the episode is known to lack its start in the target too.
        """
        target = self._target
        if target.cursors[index.PHASE, env] != index.CLOSED:
            self._close_episode(env, is_cut=True)
        if is_whole or target.sizes(env):
            return
        skipped = target.cursors[index.NEXT, env]
        cursors = np.empty(index.CURSORS, np.int64)
        cursors[index.OLDEST] = skipped + 1
        cursors[index.NEXT] = skipped + 1
        cursors[index.EPISODE] = target.cursors[index.EPISODE, env] + 1
        cursors[index.OPENED_AT] = skipped
        cursors[index.PHASE] = index.OPEN
        flat_indices = np.arange(index.CURSORS, dtype=np.int64) * target.envs + env
        target.commit(flat_indices, cursors)

    def _close_episode(self, env: int, is_cut: bool) -> None:
        """Closes the newest episode of an env of the target, if it is open."""
        env_ids = np.array([env], np.int64)
        # The lock is held already, but taking it fetches the rows that a device has just written.
        with self._target.lock:
            if is_cut:
                self._target.index.mark_cut(env_ids)
            self._target.set_cursor(index.PHASE, env_ids, index.CLOSED)

    def _append(self, rows: _Rows) -> None:
        """Writes rows that all go to one env of the target. The limiter does not hold them back."""
        leaves = [leaf[None] for leaf in rows.leaves]
        env_ids = np.array([rows.targets[0]], np.int64)
        priorities = None
        if self._priorities is not None:
            slots = rows.positions % self._source.max_length
            priorities = self._priorities[rows.env_ids, slots][None]

        def attempt(is_stopped: bool) -> int:
            return self._target_engine.append(leaves, env_ids, CONVERTED, None, priorities, None)

        self._target.mark_dirty()
        status, _ = self._target_engine.retry(attempt, None)
        if status != DONE:
            raise StateError("the rows changed while they were being copied")

    def _require_chained(self, old: Episodes, found: StoredEpisodes) -> None:
        """Raises unless each step's stored next observation is the observation of the next step."""
        for episode_of_row, positions in self._chunks(found.firsts, found.bounds.stop - 1):
            env_ids = found.env_ids[episode_of_row]
            for path in self._source.record.part(old.observation).paths:
                stored_next = self._fetch(old.next_path(path) or path, env_ids, positions)
                if not _are_identical(stored_next, self._fetch(path, env_ids, positions + 1)):
                    raise InvalidValueError(
                        f"the next value of {path!r} is not always that of the following row, so "
                        "only the layout 'transitions' can hold these rows"
                    )

    def _require_room(self, rows_per_env: Array, chunks: Iterator[_Rows]) -> None:
        """Raises if the target has too few slots for the copy, or too little room for its bytes.

        Args:
            rows_per_env: how many rows each env of the target gets.
            chunks: all those rows. They are read only if the room for bytes is in doubt.
        """
        target = self._target
        if self._must_fit:
            slots_needed = rows_per_env
            if self._keeps_own_rows:
                slots_needed = np.where(rows_per_env > 0, rows_per_env + target.sizes(), 0)
            require_fit(target, int(slots_needed.max()))
        if self._surely_has_room_for_bytes(int(rows_per_env.max())):
            return
        needed = self._encoded_bytes_per_env(chunks)
        if self._must_fit and needed.max() > target.schema.room:
            raise InvalidValueError(
                f"the rows for env {needed.argmax()} take {needed.max():,} bytes, and it has "
                f"{target.schema.room:,}: pass a max_bytes of at least "
                f"{needed.max() * target.envs:,}"
            )

    def _surely_has_room_for_bytes(self, most_rows: int) -> bool:
        """Returns True if a generous bound shows that the byte fields fit, without encoding any."""
        target = self._target
        if not target.bytes or target.schema.room_grows:
            return True
        row_bytes = target.row_bytes + _MAX_HEADER_BYTES * len(target.schema.byte_leaves)
        if self._source.bytes:
            row_bytes += self._source.bytes.row_bound()
        rows_at_once = most_rows if self._must_fit else 1
        largest_copy = _MAX_ROW_GROWTH * row_bytes * rows_at_once
        return largest_copy + target.bytes.in_use() <= target.schema.room

    def _encoded_bytes_per_env(self, chunks: Iterator[_Rows]) -> Array:
        """Encodes the rows on trial, and returns the bytes that each env of the target would get.

        It raises if a single row is larger than all the room of an env.
        """
        target = self._target
        assert target.bytes
        byte_fields = {
            leaf: ByteField(target.record.specs[leaf], target.bytes.reference(leaf))
            for leaf in target.schema.byte_leaves
        }
        needed = np.zeros(target.envs, np.int64)
        for rows in chunks:
            sizes_by_field = [field.sizes(rows.leaves[leaf]) for leaf, field in byte_fields.items()]
            row_sizes = np.sum(sizes_by_field, axis=0, dtype=np.int64)
            largest = int(row_sizes.max(initial=0))
            if largest > target.schema.room:
                raise never_fits_error(target.schema, largest, is_whole_write=False)
            np.add.at(needed, rows.targets, row_sizes)
        return needed

    def _chunks(self, firsts: Array, stops: Array) -> Iterator[tuple[Array, Array]]:
        """Yields the positions of some runs of the source's rows, a few megabytes at a time.

        Each chunk is a pair of arrays: the index of each row's run, and each row's position.
        """
        source = self._source
        row_bytes = max(source.row_bytes, self._target.row_bytes)
        if source.bytes:
            row_bytes += source.bytes.in_use() // max(int(source.sizes().sum()), 1)
        return Runs(firsts, stops).in_chunks(row_bytes)
