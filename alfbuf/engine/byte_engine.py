"""Fields of no fixed size, round an engine that sees only their handles.

Values are encoded before the lock is taken, and decoded once their bytes are copied and rechecked.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from alfbuf.byte_specs import is_object
from alfbuf.engine import interface as words
from alfbuf.engine import plan, writing
from alfbuf.engine.interface import BUSY, DONE, Engine, Program
from alfbuf.engine.native.host import HostEngine
from alfbuf.engine.outputs import blanks_for
from alfbuf.engine.reading import OverrunError, Reading
from alfbuf.errors import InvalidValueError, NoSpaceError
from alfbuf.specs import TensorSpec
from alfbuf.store import stalls
from alfbuf.store.byte_ring import ADDRESS, WORD, lengths_of
from alfbuf.store.byte_values import ByteField, Fetched
from alfbuf.store.index import OLDEST
from alfbuf.store.live import LOADS
from alfbuf.store.schema import HANDLE
from alfbuf.system import lock
from alfbuf.system.memory import Array


class ByteEngine(Engine):
    """In a converted write, an array of objects holds values that are encoded already."""

    def __init__(self, fixed: Engine) -> None:
        super().__init__(fixed.store, fixed.weighting, fixed.pace)
        assert fixed.store.bytes
        self._fixed, self._ring = fixed, fixed.store.bytes
        specs = self.store.record.specs
        self.blanks = blanks_for(specs)
        self._fields = {
            leaf: ByteField(specs[leaf], self._ring.reference(leaf))
            for leaf in self.store.schema.byte_leaves
        }

    @property
    def fixed(self) -> Engine:
        return self._fixed

    @property
    def driver(self) -> HostEngine:
        return self._fixed.driver

    def draw(self, program: Program, picks: Array, mode: int) -> int:
        return self._fixed.draw(program, picks, mode)

    def read(self, program: Program, picks: Array, spans: Array, outputs: Any, mode: int) -> int:
        return self._fixed.read(program, picks, spans, outputs, mode)

    def sample(self, program: Program, picks: Array, spans: Array, outputs: Any, mode: int) -> int:
        return self._fixed.sample(program, picks, spans, outputs, mode)

    def update(self, env_ids: Any, positions: Any, priorities: Any, mode: int) -> int:
        return self._fixed.update(env_ids, positions, priorities, mode)

    def prepare(self, whole: plan.Plan) -> Program:
        """Outputs that only copy one field of bytes are read as handles, for `resolve`."""
        specs, nodes, handles = [*whole.record.specs], [*whole.outputs], {}
        for index, node in enumerate(nodes):
            leaves = plan.leaves_copied_by(node)
            if is_object(specs[index]):
                handles[index], axes = -1, specs[index].shape
            elif len(leaves) == 1 and (leaf := min(leaves)) in self._fields:
                added = specs[index].ndim - self.store.record.specs[leaf].ndim
                handles[index], axes = leaf, specs[index].shape[:added]
            else:
                if leaves & self._fields.keys():  # each field has to be decoded by itself
                    nodes[index] = plan.Computed(functools.partial(_value, node))
                continue
            specs[index] = TensorSpec(axes + HANDLE.shape, HANDLE.dtype)
        changed = whole._replace(record=whole.record._replace(specs=specs), outputs=nodes)
        return self._fixed.prepare(changed)._replace(handles=handles)

    def resolve(
        self, program: Program, spans: Array, handles: dict[int, Array], outputs: dict[int, Array]
    ) -> None:
        """Fills `outputs` from the `handles` that were read for them, each value decoded once."""
        spans = spans.reshape(-1, words.SPAN_WORDS)
        env_ids, jobs = spans[:, words.ENV].copy(), []
        for leaf in {*program.handles.values()}:
            own = [index for index, each in program.handles.items() if each == leaf]
            rows = [handles[index].reshape(len(spans), -1, 2) for index in own]
            ids = np.concatenate([env_ids.repeat(each.shape[1]) for each in rows])
            found = np.concatenate([each.reshape(-1, 2) for each in rows])
            jobs.append((self._fetch(leaf, ids, found), [outputs[index] for index in own]))
        behind = np.maximum(spans[:, words.TO_FIRST], -program.plan.rule.before)
        lowest, edits = spans[:, words.POSITION] + behind, spans[:, words.EDITS].copy()
        if not self._fixed.gather([], env_ids, lowest, [], edits):
            raise OverrunError
        for fetched, filled in jobs:
            fetched.fill(filled, self._fixed.spread)

    def gather(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any
    ) -> bool:
        """A position that is not stored reads as empty."""
        jobs = self._fetch_rows(leaves, env_ids, positions, outputs, edits)
        if jobs is None or (edits is not None and not self._is_intact(env_ids, positions, edits)):
            return False
        for fetched, output in jobs:
            fetched.fill([output], self._fixed.spread)
        return True

    def take(self, count: int, outputs: Sequence[Array]) -> int:
        store, env = self.store, np.zeros(1, np.int64)
        jobs: list[tuple[Fetched, Array]] = []

        def locked() -> int:
            if store.sizes(0) < count:
                return words.EMPTY
            positions = store.oldest[0] + np.arange(count, dtype=np.int64)[None]
            jobs[:] = self._fetch_rows(range(len(outputs)), env, positions, outputs, None) or []
            store.set_cursor(OLDEST, env, store.oldest + count)
            return DONE

        status = store.lock.call(locked, words.PATIENCE, BUSY)
        for fetched, output in jobs:
            fetched.fill([output], self._fixed.spread)
        return status

    def append(
        self, record: Any, env_ids: Any, mode: int, final: Any, priorities: Any, extents: Any
    ) -> int:
        if not mode & words.CONVERTED:
            return words.REFUSED
        store, steps, is_whole = self.store, record[0].shape[1], bool(mode & words.WHOLE_EPISODE)
        extents = words.extents_of(store, [steps] * len(env_ids)) if extents is None else extents
        leaves, priorities, lengths = writing.with_final_rows(
            store, record, final, priorities, extents[words.LENGTHS], is_whole
        )
        leaves = [*leaves]
        is_written = np.arange(leaves[0].shape[1], dtype=np.int64) < lengths[:, None]
        loads = self._fix_references(leaves, is_written)
        if loads is None:
            return BUSY
        handles, pieces = self._encode(leaves, is_written)
        sizes = lengths_of(handles).sum(axis=2)
        self._require_room(sizes, keeps_all=bool(mode & (words.NO_OVERWRITE | words.WHOLE_EPISODE)))
        # Of a write that is larger than the room, the newest rows are kept.
        fits = sizes[:, ::-1].cumsum(axis=1)[:, ::-1] <= self._ring.room
        own = words.extents_of(store, lengths)
        joined = [b"".join(values.flat)[-self._ring.room :] for values in pieces]
        own[words.MOST_KEPT] = np.where(fits.all(1), store.max_length, (fits & is_written).sum(1))
        own[words.MOST_KEPT].clip(1, store.max_length, out=own[words.MOST_KEPT])

        def locked() -> int:
            if store.live.signals[LOADS] != loads:  # which may have brought other references
                return BUSY
            low, high = self._ring.extent(env_ids)
            ends = high + sizes.sum(axis=1)
            lowest_kept = ends - self._ring.room
            if status := self.admit_write(env_ids, lengths, steps, mode):
                return status
            if (is_short := lowest_kept > low).any():
                short = env_ids[is_short]
                if mode & words.NO_OVERWRITE:
                    stalls.note(store, short, stalls.stamps(store, short))
                    return words.FULL
                self.refuse_early_eviction(env_ids, lengths, self._bytes_kept(sizes, lengths))
                self._retire(short, lowest_kept[is_short])
            each = lengths_of(handles).reshape(len(env_ids), -1)
            addresses = high[:, None] + each.cumsum(axis=1) - each
            handles[..., ADDRESS] = addresses.reshape(handles.shape[:3])
            for env, end, data in zip(env_ids.tolist(), ends.tolist(), joined, strict=True):
                self._ring.put(env, end - len(data), data)
            for at, leaf in enumerate(self._fields):
                leaves[leaf] = np.ascontiguousarray(handles[:, :, at])
            unlimited = mode & ~words.LIMITED
            status = self._fixed.append(leaves, env_ids, unlimited, None, priorities, own)
            extents[words.FIRSTS] = own[words.FIRSTS]
            return status

        return store.lock.call(locked, words.PATIENCE, BUSY) if is_written.any() else DONE

    def _fix_references(self, leaves: list[Any], is_written: Array) -> int | None:
        """A field's first value becomes its reference, which only a load changes after that.

        Gives the count of loads, read while none is under way; None if the lock is not to be had.
        """

        def locked() -> int | None:
            for leaf, field in self._fields.items():
                if field.lacks_reference:
                    field.set_reference(leaves[leaf][is_written][:1])
            return int(self.store.live.signals[LOADS])

        return self.store.lock.call(locked, words.PATIENCE, None)

    def _encode(self, leaves: list[Any], is_written: Array) -> tuple[Array, Array]:
        """The handles ``[envs, time, fields, 2]``, with no addresses yet, and their bytes."""
        shape = (*is_written.shape, len(self._fields))
        handles, pieces = np.zeros((*shape, 2), np.int64), np.full(shape, b"", object)
        for at, (leaf, field) in enumerate(self._fields.items()):
            values = leaves[leaf].reshape(-1, *leaves[leaf].shape[2:])
            encoded, found = field.encode(
                values if is_written.all() else values[is_written.ravel()]
            )
            pieces[is_written, at], handles[is_written, at, WORD] = encoded, found
        return handles, pieces

    def measure(self, leaves: list[Any]) -> Array:
        """The bytes ``[envs, time]`` of a converted write's rows. Raises if one could never fit."""
        is_written = np.ones(leaves[0].shape[:2], bool)
        self._fix_references(leaves, is_written)
        handles, _ = self._encode(leaves, is_written)
        sizes: Array = lengths_of(handles).sum(axis=2)
        self._require_room(sizes, keeps_all=False)
        return sizes

    def refuse_early_eviction(self, env_ids: Array, rows: Array, new_bytes: Array) -> None:
        """Under the lock: raises if the default room is too small for the envs' newest rows.

        Args:
            rows: how many each env is about to get.
            new_bytes: of those among them that `max_length` keeps.
        """
        store = self.store
        if store.schema.is_room_given:
            return
        end = store.next[env_ids]
        first_kept = np.maximum(store.oldest[env_ids], end + rows - store.max_length)
        old_bytes = self._ring.end_of(env_ids, end - 1) - self._ring.start_of(env_ids, first_kept)
        needed = np.where(first_kept < end, old_bytes, 0) + new_bytes
        if (needed > self._ring.room).any():
            worst = needed.argmax()
            rows_kept = min(end[worst] + rows[worst] - first_kept[worst], store.max_length)
            estimate = int(needed[worst]) * store.max_length // int(rows_kept) * store.envs
            raise NoSpaceError(
                f"the default max_bytes, {store.schema.max_bytes:,}, is used up by {rows_kept:,} "
                f"rows of env {env_ids[worst]}. To keep all {store.max_length:,}, pass a max_bytes "
                f"above {estimate:,}; with any that you pass, the oldest rows go when it runs out. "
                "alfbuf.load(file, max_bytes=) takes over the rows of a saved buffer"
            )

    def _bytes_kept(self, sizes: Array, lengths: Array) -> Array:
        """Of each env's rows ``[envs, time]``, the bytes of the last `max_length`."""
        steps = np.arange(sizes.shape[1], dtype=np.int64)
        is_kept = steps >= (lengths - self.store.max_length)[:, None]
        return (sizes * is_kept).sum(axis=1)  # type: ignore[no-any-return]

    def _require_room(self, sizes: Array, keeps_all: bool) -> None:
        room = self._ring.room
        if (needed := int((sizes.sum(axis=1) if keeps_all else sizes).max(initial=0))) > room:
            raise InvalidValueError(
                f"{'this write' if keeps_all else 'a row'} needs {needed:,} bytes, and so can "
                f"never fit in {room:,}: pass a max_bytes of at least {needed * self.store.envs:,}"
            )

    def _retire(self, ids: Array, lowest_kept: Array) -> None:
        """Moves the envs `ids` on to their first row whose bytes stay."""
        store = self.store
        firsts = np.array([*map(self._ring.first_from, ids.tolist(), lowest_kept.tolist())])
        store.lock.notify()
        store.oldest[ids] = firsts
        lock.fence()

    def _is_intact(self, env_ids: Array, positions: Array, edits: Any) -> bool:
        return self._fixed.gather([], env_ids, positions, [], edits)

    def _fetch(self, leaf: int, env_ids: Array, handles: Array) -> Fetched:
        """`leaf` is -1 for values that need no decoding."""
        field = self._fields.get(leaf) or ByteField(None, None)
        return field.fetch(env_ids, handles, functools.partial(self._ring.get, cut=self._fixed.cut))

    def _fetch_rows(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any
    ) -> list[tuple[Fetched, Array]] | None:
        """Fills the outputs of fixed size, and fetches the bytes of the others."""
        store, pairs = self.store, [*zip(leaves, outputs, strict=True)]
        shape = (positions.size, 2)
        arrays = [np.empty(shape, np.int64) if leaf in self._fields else out for leaf, out in pairs]
        if not self._fixed.gather(leaves, env_ids, positions, arrays, edits):
            return None
        ids, positions = env_ids.ravel().repeat(shape[0] // max(env_ids.size, 1)), positions.ravel()
        is_stored = (store.oldest[ids] <= positions) & (positions < store.next[ids])
        return [
            (
                self._fetch(-1 if out.dtype.hasobject else leaf, ids, handles * is_stored[:, None]),
                out,
            )
            for (leaf, out), handles in zip(pairs, arrays, strict=True)
            if leaf in self._fields
        ]


def _value(node: plan.Node, reading: Reading, offsets: Array) -> Any:
    return reading.value(node, offsets)
