"""The native engine on the host: it lays a store and its plans out as the structs of host.h."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from alfbuf.byte_specs import CompressedSpec, RaggedSpec, TextSpec
from alfbuf.engine.anchors import COUNTING_VIEWS
from alfbuf.engine.byte_fields import with_handles
from alfbuf.engine.interface import Engine, Program
from alfbuf.engine.native import _host
from alfbuf.engine.native.words import (
    Words,
    column_words,
    ending_words,
    index_words,
    level_words,
    program_words,
    row_bytes,
)
from alfbuf.engine.pace import Pace
from alfbuf.engine.plan import Plan, Setting, Weighting
from alfbuf.errors import UnsupportedError
from alfbuf.specs import CARRIERS, TensorSpec
from alfbuf.store import byte_ring
from alfbuf.store.codecs import codec_for
from alfbuf.store.index import CURSORS
from alfbuf.store.live import view_words
from alfbuf.store.schema import BYTES_KEY, JOURNAL_KEYS, reference_key
from alfbuf.store.store import Store
from alfbuf.system.memory import Array, private_memory

# As in host.h. Every other leaf is FIXED, which is 0.
_PACKINGS = {CompressedSpec: 1, RaggedSpec: 2, TextSpec: 3}


def _checked(words: Array, size: int) -> Array:
    if words.nbytes != size:
        raise UnsupportedError("the C core was built from other sources: install alfbuf again")
    return words


class HostEngine(_host.Driver, Engine):
    def __init__(self, store: Store, weighting: Weighting | None, pace: Pace | None) -> None:
        Engine.__init__(self, store, weighting, pace)
        self._words, record, endings = Words(), store.schema.stored, store.schema.endings
        observation = (
            record.part(endings.observation)
            if endings and endings.observation is not None
            else None
        )
        self._objects = (
            record.outline(),
            observation and observation.outline(),
            (*(weighting or ()),),
            tuple(
                codec_for(s) if isinstance(s, CompressedSpec) else None for s in store.record.specs
            ),
        )
        state, live, extras = store.state, store.live.arrays, store.initial_rows()
        pack = self._words.pack
        formats = [self._format(spec) for spec in store.record.specs]
        words = pack(
            *index_words(store),
            *self._byte_ring_words(),
            *(len(record.specs), sum(map(row_bytes, record.specs)), bool(store.home)),
            self._words.pack_each([*map(column_words, [*store.columns, *map(state.get, extras)])]),
            self._words.pack_each(formats),
            *(len(extras), pack(*extras.values())),
            *ending_words(store),
            *(*column_words(state.get("priorities")), *column_words(store.checksums)),
            *(
                state.get("largest_priority"),
                state["generator"],
                *map(store.arrays.get, JOURNAL_KEYS),
            ),
            *map(
                live.get, ["lock", "signals", "horizon", "edits", "claims", "reserved", "tickets"]
            ),
            *(store.live.writers.own_id, store.live.writers.last, store.live.writers.left_open),
            store.untouched,
            *(
                (float(pace.ratio), float(pace.tolerance), pace.min_size, pace.drawn, pace.notes)
                if pace
                else [0] * 5
            ),
            *level_words(store.max_length),
            *(view_words(store.schema), live.get("views")),
            private_memory(8 * COUNTING_VIEWS * view_words(store.schema)),
            *(
                live.get("weights"),
                live.get("weighting"),
                np.empty((CURSORS + 1, store.envs), np.int64),
            ),
        )
        self.bind(_checked(words, _host.STORE_BYTES).tobytes(), *self._objects)

    def _format(self, spec: TensorSpec) -> tuple[Any, ...]:
        kind = "x" if spec.dtype is torch.bfloat16 else CARRIERS[spec.dtype].kind
        shape = spec.item_shape if isinstance(spec, RaggedSpec) else spec.shape
        packing = sum(code for each, code in _PACKINGS.items() if isinstance(spec, each))
        return ord(kind), spec.dtype.itemsize, len(shape), self._words.pack(*shape), packing

    def _byte_ring_words(self) -> tuple[Any, ...]:
        store, schema = self.store, self.store.schema
        references = [store.arrays.get(reference_key(at)) for at in range(len(store.columns))]
        return (
            store.arrays.get(BYTES_KEY),
            schema.room,
            schema.is_room_given,
            len(schema.byte_leaves),
            self._words.pack(*schema.byte_leaves),
            self._words.pack(*references),
            store.live.arrays["stalls"],
            store.live.arrays["first_claimed_byte"],
            store.live.arrays["reserved_bytes"],
        )

    def refuse_size(self, needed: int, is_whole_write: bool) -> NoReturn:
        """The C calls this for a row or a write that the ring of bytes could never hold."""
        raise byte_ring.never_fits(self.store.schema, needed, is_whole_write)

    def refuse_eviction(self, env: int, rows: int, needed: int) -> NoReturn:
        """The C calls this for a write that would cost rows under the default max_bytes."""
        raise byte_ring.default_used_up(self.store.schema, env, rows, needed)

    def prepare(self, plan: Plan) -> Program:
        handles: dict[int, int] = {}
        if self.store.bytes:
            plan, handles = with_handles(self.store.schema, plan)
        words, masses, settings = Words(), np.zeros(plan.groups), []

        def index_of(setting: Setting | None) -> int:
            settings.extend([setting] if setting else [])
            return len(settings) - 1 if setting else -1

        program, filled, _ = program_words(
            words, plan, self.store.schema.stored.specs, index_of, masses
        )
        address = _checked(program, _host.PROGRAM_BYTES).ctypes.data
        return Program(plan, filled, masses, (address, (*settings,), program, words), handles)

    def read_values(
        self,
        leaves: list[int],
        handles: list[Array],
        outputs: list[Array],
        env_ids: Array,
        positions: Array,
        edits: Array | None,
    ) -> bool:
        env_ids = np.ascontiguousarray(env_ids, np.int64).reshape(-1)
        positions = np.ascontiguousarray(positions, np.int64)
        handles = [*map(np.ascontiguousarray, handles)]
        return bool(self.copy_values(leaves, handles, outputs, env_ids, positions, edits))

    def gather(
        self, leaves: Sequence[int], env_ids: Array, positions: Array, outputs: Any, edits: Any
    ) -> bool:
        env_ids = np.ascontiguousarray(env_ids, np.int64)
        positions = np.ascontiguousarray(positions, np.int64)
        return bool(self.copy_rows([*leaves], env_ids, positions, outputs, edits))
