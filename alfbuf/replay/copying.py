"""Copying one buffer's episodes into another, whatever their layouts and numbers of envs."""

import heapq
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from alfbuf.buffers.ring_buffer import RingBuffer
from alfbuf.buffers.writes import require_fit
from alfbuf.engine.byte_fields import ByteField
from alfbuf.engine.interface import CONVERTED
from alfbuf.engine.reading import read_as_written
from alfbuf.errors import InvalidValueError, StateError, StructureError
from alfbuf.replay.episodes import Episodes
from alfbuf.replay.listing import Stored, stored_episodes
from alfbuf.replay.transforms.transform import next_paths
from alfbuf.store import index
from alfbuf.store.byte_ring import never_fits
from alfbuf.store.index import Runs
from alfbuf.store.record import Record
from alfbuf.store.store import Store
from alfbuf.system.memory import Array

# Gives the values of the target's leaf at a path, for some rows of the source: ``[N, *shape]``.
Fetch: TypeAlias = Callable[[str, Array, Array], Any]

_HEADER_BYTES = 1024  # more than any codec's


class Route(NamedTuple):
    """Where some episodes go. Each array is ``[N]``, and `episodes` are in the order of writing.

    Attributes:
        targets: the env that each goes to.
        counts: how many rows it has there.
        ends: whether it is closed there.
    """

    episodes: Stored
    targets: Array
    counts: Array
    ends: Array


def copy_episodes(
    source: RingBuffer,
    target: RingBuffer,
    fetch: Fetch | None = None,
    must_fit: bool = False,
    keeps_own_rows: bool = False,
) -> None:
    """All that can be refused is refused before the first write.

    Args:
        fetch: for a target whose fields differ from the source's.
        must_fit: refuse rows that would overwrite one another. Otherwise the newest are kept.
        keeps_own_rows: with `must_fit`, also refuse to overwrite the target's rows.
    """
    target.internals.store.runtime.require_writable()
    old, new = (getattr(buffer, "episodes", None) for buffer in (source, target))
    if source.internals.store.identity == target.internals.store.identity:
        raise InvalidValueError("a buffer cannot copy from itself")
    if (old is None) != (new is None):
        raise InvalidValueError("to copy rows, both buffers need episodes=, or neither")
    if fetch is None:
        _require_same_fields(source.internals.store.record, old, target.internals.store.record, new)
    fetch = fetch or fetch_from(source, target.internals.store.record)
    # In one order for everybody, so that two who copy from each other cannot hang.
    first, second = sorted(
        [source.internals.store, target.internals.store], key=lambda it: it.identity
    )
    with (
        first.lock_when_no_write_is_open(),
        second.lock_when_no_write_is_open(),
        source.internals.store.copying_out(),
    ):
        copier = _Copier(source, target, fetch, must_fit, keeps_own_rows)
        if old and new:
            copier.copy_episodes(old, new)
        else:
            copier.copy_rows()
        if rate_limiter := target.internals.engine.rate_limiter:
            rate_limiter.rebalance(int(target.internals.store.next.sum()))


def fetch_from(buffer: RingBuffer, target: Record) -> Fetch:
    def fetch(path: str, env_ids: Array, positions: Array) -> Any:
        leaf = buffer.internals.store.record.indices[path]
        spec = target.specs[target.indices[path]] if path in target.indices else None
        return read_as_written(buffer.internals.engine, leaf, env_ids, positions, spec)

    return fetch


def route(store: Store, old: Episodes, new: Episodes, envs: int) -> Route:
    """Under the lock: the way of a store's episodes into `envs` envs of the layout `new`."""
    found = stored_episodes(store, np.arange(store.envs, dtype=np.int64))
    targets = found.env_ids
    if envs != store.envs:
        # Those that lack their start come first, and open ones last, since only there can an env
        # hold them as they are. The others go by age, so that a full ring keeps the newest.
        ages = store.next[found.env_ids] - found.extent.stop
        found = found.only(np.lexsort((-ages, found.is_whole, ~found.extent.is_closed)))
        targets = _balanced(found, envs)
        order = np.argsort(targets, kind="stable")
        found = found.only(order)
        targets = targets[order]
    ends = found.extent.is_closed | np.append(targets[1:] == targets[:-1], False)[: len(targets)]
    counts = found.extent.stop - found.firsts
    has_final_row = found.extent.has_final_row
    if old.stores_next:
        counts += ends * new.has_final_rows
    elif new.stores_next:  # the last row is no transition, unless it terminated
        counts -= has_final_row | ~found.extent.is_terminated
    elif not new.has_final_rows:
        counts -= has_final_row
    return Route(found.only(counts > 0), *(each[counts > 0] for each in (targets, counts, ends)))


def _balanced(found: Stored, envs: int) -> Array:
    """Each goes to the env with the fewest rows so far. Open ones keep their env, if they can."""
    fills = [(0, env) for env in range(envs)]
    targets = found.env_ids.copy()
    moves = found.extent.is_closed | (found.env_ids >= envs)
    for at, length in zip(np.flatnonzero(moves), found.lengths[moves].tolist(), strict=True):
        rows, targets[at] = fills[0]
        heapq.heapreplace(fills, (rows + length, fills[0][1]))
    return targets


def _require_same_fields(
    source: Record, old: Episodes | None, target: Record, new: Episodes | None
) -> None:
    is_converted = old and new and old.stores_next != new.stores_next

    def fields(record: Record, episodes: Episodes | None) -> set[Any]:
        """Without a next observation that can be made from the observation."""
        if episodes and episodes.stores_next and is_converted:
            record.require_alike(episodes.observation, episodes.next_observation)
            following = record.paths_in(episodes.next_observation)
            return {field for field in record.shapes("") if field[0] not in following}
        return set(record.shapes(""))

    if differ := sorted({path for path, *_ in fields(source, old) ^ fields(target, new)}):
        raise StructureError(
            f"the buffers differ in the fields {differ}. alfbuf.load(file, data_spec=, fill=) can "
            "add, drop and retype fields"
        )
    for role in ("observation", "terminated", "truncated") if old and new else ():
        if getattr(old, role) != getattr(new, role):
            raise StructureError(f"the buffers' Episodes differ in their {role}")


def _bits(values: Array) -> Any:
    return values.tolist() if values.dtype.hasobject else values.tobytes()


class _Copier:
    def __init__(
        self,
        source: RingBuffer,
        target: RingBuffer,
        fetch: Fetch,
        must_fit: bool,
        keeps_own_rows: bool,
    ) -> None:
        self._must_fit = must_fit
        self._keeps_own_rows = keeps_own_rows
        self._source = source.internals.store
        self._fetch = fetch
        self._store = target.internals.store
        self._engine = target.internals.engine
        self._priorities = source.internals.store.state.get("priorities")
        if "priorities" not in target.internals.store.state:
            self._priorities = None
        elif self._priorities is not None:
            target.selector.check_priorities(source.internals.store.state["largest_priority"])  # type: ignore[union-attr, operator]

    def copy_rows(self) -> None:
        source = self._source
        if source.envs > self._store.envs:
            raise InvalidValueError(
                f"without episodes, the rows of {source.envs} envs cannot go into fewer: a window "
                "would run from one env's rows into another's"
            )

        def pieces() -> Iterator[tuple[int, list[Any], Array, Array]]:
            for env in range(source.envs):
                for _, positions in self._chunks(source.oldest[env, None], source.next[env, None]):
                    env_ids = np.full(len(positions), env, np.int64)
                    leaves = [self._fetch(p, env_ids, positions) for p in self._store.record.paths]
                    yield env, leaves, env_ids, positions

        rows = np.bincount(np.arange(source.envs, dtype=np.int64), source.sizes(), self._store.envs)
        self._require_room(
            rows, ((np.full(len(ids), env, np.int64), leaves) for env, leaves, ids, _ in pieces())
        )
        for piece in pieces():
            self._append(*piece)

    def copy_episodes(self, old: Episodes, new: Episodes) -> None:
        store = self._store
        way = route(self._source, old, new, store.envs)
        found = way.episodes
        if old.stores_next and not new.stores_next:
            self._require_chained(old, found)

        def pieces() -> Iterator[tuple[Array, list[Any]]]:
            for which, positions in self._chunks(found.firsts, found.firsts + way.counts):
                last = found.extent.stop[which] - 1
                leaves = self._rows(old, new, found.env_ids[which], positions, last)
                yield way.targets[which], leaves

        self._require_room(np.bincount(way.targets, way.counts, store.envs), pieces())
        env_ids = np.unique(way.targets)
        writers = store.runtime.writers
        store.restart_episodes(env_ids)
        may_get_final_row = writers.may_get_final_row[env_ids]
        try:
            writers.release(env_ids)
            self._write_episodes(old, new, way)
        finally:
            # The envs' own next rows follow neither the copied ones, nor a part of them.
            store.restart_episodes(env_ids)
            writers.may_get_final_row[env_ids] |= may_get_final_row
            store.publish()

    def _write_episodes(self, old: Episodes, new: Episodes, way: Route) -> None:
        found, targets, counts, ends = way
        # Episodes that their own flags close are written together. After any other comes a break.
        last_steps = found.firsts + counts - 1 - new.has_final_rows
        is_flagged = last_steps >= found.firsts
        is_flagged &= self._flags(old, found.env_ids, np.maximum(last_steps, found.firsts))
        breaks = np.flatnonzero(~is_flagged | (np.diff(targets, append=-1) != 0)) + 1
        for first, stop in zip([0, *breaks], breaks, strict=False):
            env = int(targets[first])
            some = found.only(slice(first, stop))
            self._begin(env, is_whole=some.is_whole[0])
            for which, positions in self._chunks(some.firsts, some.firsts + counts[first:stop]):
                last = some.extent.stop[which] - 1
                leaves = self._rows(old, new, some.env_ids[which], positions, last)
                self._append(env, leaves, some.env_ids[which], np.minimum(positions, last))
            if ends[stop - 1]:
                self._close(env, is_cut=some.extent.is_cut[-1] or not some.extent.is_closed[-1])

    def _close(self, env: int, is_cut: bool) -> None:
        """Closes the env's episode, if it is open."""
        env_ids = np.array([env], np.int64)
        with self._store.lock:  # which fetches the rows that a device has just written
            if is_cut:
                self._store.index.mark_cut(env_ids)
            self._store.set_cursor(index.PHASE, env_ids, index.CLOSED)

    def _begin(self, env: int, is_whole: bool) -> None:
        """Cuts the env's open episode. An empty env can also say that the next began earlier."""
        store = self._store
        if store.cursors[index.PHASE, env] != index.CLOSED:
            self._close(env, is_cut=True)
        if not (is_whole or store.sizes(env)):
            _, end, episode, *_ = store.cursors[:, env]
            cursors = np.array([end + 1, end + 1, episode + 1, end, index.OPEN], np.int64)
            store.commit(np.arange(index.CURSORS, dtype=np.int64) * store.envs + env, cursors)

    def _rows(
        self, old: Episodes, new: Episodes, env_ids: Array, positions: Array, last: Array
    ) -> list[Any]:
        """The target's leaves. A position after its episode's `last` is a new final row."""
        leaves = []
        here = np.minimum(positions, last)
        is_new = positions > last
        following = self._store.record.paths_in(new.next_observation)
        twins = next_paths(self._source.record, old)
        for path in self._store.record.paths:
            if new.stores_next and not old.stores_next and path in following:
                # After a termination with no final row, the observation before it stands in.
                path = old.observation + path.removeprefix(new.next_observation)
                leaves.append(self._fetch(path, env_ids, np.minimum(positions + 1, last)))
                continue
            leaves.append(self._fetch(path, env_ids, here))
            if is_new.any() and (twin := twins.get(path)):
                leaves[-1][is_new] = self._fetch(twin, env_ids[is_new], here[is_new])
            elif is_new.any():
                leaves[-1][is_new] = 0
        return leaves

    def _flags(self, episodes: Episodes, env_ids: Array, positions: Array) -> Array:
        paths = [path for path in (episodes.terminated, episodes.truncated) if path is not None]
        return np.any([self._fetch(path, env_ids, positions) for path in paths], axis=0)  # type: ignore[no-any-return]

    def _require_chained(self, old: Episodes, found: Stored) -> None:
        for which, positions in self._chunks(found.firsts, found.extent.stop - 1):
            env_ids = found.env_ids[which]
            for path in self._source.record.part(old.observation).paths:
                stored = self._fetch(old.next_path(path) or path, env_ids, positions)
                if _bits(stored) != _bits(self._fetch(path, env_ids, positions + 1)):
                    raise InvalidValueError(
                        f"the next value of {path!r} is not always that of the following row, so "
                        "only the layout 'transitions' can hold these rows"
                    )

    def _require_room(self, rows: Array, pieces: Iterator[tuple[Array, list[Any]]]) -> None:
        """Encodes the rows on trial, unless the target has ample room for them.

        Args:
            rows: how many each of the target's envs gets.
            pieces: some rows at a time: the env that each goes to, and their leaves.
        """
        target = self._store
        rows = rows.astype(np.int64)
        if self._must_fit:
            own_rows = target.sizes() * (rows > 0) if self._keeps_own_rows else 0
            require_fit(target, int((own_rows + rows).max()))
        if not target.bytes or target.schema.room_grows:
            return
        plain = target.row_bytes + _HEADER_BYTES * len(target.schema.byte_leaves)
        # A codec can make a value larger, and a row can gain a next observation.
        largest_row = 4 * (plain + (self._source.bytes.row_bound() if self._source.bytes else 0))
        largest_copy = largest_row * (int(rows.max()) if self._must_fit else 1)
        if largest_copy + target.bytes.in_use() <= target.schema.room:
            return
        needed = np.zeros(target.envs, np.int64)
        fields = {
            leaf: ByteField(target.record.specs[leaf], target.bytes.reference(leaf))
            for leaf in target.schema.byte_leaves
        }
        for env_ids, leaves in pieces:
            each = [field.sizes(leaves[leaf]) for leaf, field in fields.items()]
            sizes = np.sum(each, axis=0, dtype=np.int64)
            if (largest := int(sizes.max(initial=0))) > target.schema.room:
                raise never_fits(target.schema, largest, is_whole_write=False)
            np.add.at(needed, env_ids, sizes)
        if not self._must_fit:
            return
        if needed.max() > target.schema.room:
            raise InvalidValueError(
                f"the rows for env {needed.argmax()} take {needed.max():,} bytes, and it has "
                f"{target.schema.room:,}: pass a max_bytes of at least "
                f"{needed.max() * target.envs:,}"
            )

    def _chunks(self, low: Array, high: Array) -> Iterator[tuple[Array, Array]]:
        source = self._source
        row_bytes = max(source.row_bytes, self._store.row_bytes)
        if source.bytes:
            row_bytes += source.bytes.in_use() // max(int(source.sizes().sum()), 1)
        return Runs(low, high).in_chunks(row_bytes)

    def _append(self, env: int, leaves: list[Any], env_ids: Array, positions: Array) -> None:
        priorities = None
        if self._priorities is not None:
            priorities = self._priorities[env_ids, positions % self._source.max_length][None]
        target = np.array([env], np.int64)
        write = [leaf[None] for leaf in leaves], target, CONVERTED, None, priorities
        self._store.mark_dirty()
        if self._engine.retry(lambda _: self._engine.append(*write, None), None)[0]:
            raise StateError("the rows changed while they were being copied")
